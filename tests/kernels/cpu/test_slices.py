"""Each bfloat16 unit where there is one, and otherwise its instructions written out in plain IR."""

import pytest
import torch

from sailfin import Linear, ops
from sailfin.gates import Gate
from sailfin.kernels.cpu import slices, targets, units
from sailfin.kernels.cpu.vectors import F32, I32
from tests.weights import ERROR_LIMITS, assert_matches, random_run, random_weight, reference, weight_of_runs

pytestmark = pytest.mark.parametrize("isa", ["avx512"], indirect=True)


def add_pairs(total, left, right):
    total += (right << 16).view(F32) * (left << 16).view(F32)
    return total + (right >> 16 << 16).view(F32) * (left >> 16 << 16).view(F32)


class EmulatedRounding:
    def round_pairs(self, first, second):
        low, high = (value.view(I32) + 0x7FFF + (value.view(I32) >> 16 & 1) >> 16 for value in (first, second))
        return low | high << 16


class EmulatedVectorUnit(EmulatedRounding, units.VectorUnit):
    dot = staticmethod(add_pairs)

    def pin(self, value):
        return value  # this CPU may have no register so wide


class EmulatedMatrixUnit(EmulatedRounding, units.MatrixUnit):
    def start(self):
        self.registers = self.code.stack(8 * 1024)

    def end(self):
        pass

    def _row(self, tile, row):
        return self.registers + (row * 64 + tile * 1024)

    def load(self, tile, source, stride, passing=False):
        with self.code.loop(16) as row:
            self._row(tile, row).store((source + row * stride).load(I32, 16))

    def store(self, tile, destination, stride):
        with self.code.loop(16) as row:
            (destination + row * stride).store(self._row(tile, row).load(I32, 16))

    def multiply_add(self, sums, x, weights):
        with self.code.loop(16) as row, self.code.loop(16) as pair:
            left, right = (self._row(x, row) + pair * 4).load(I32), self._row(weights, pair).load(I32, 16)
            self._row(sums, row).store(add_pairs(self._row(sums, row).load(F32, 16), left, right))


@pytest.fixture(autouse=True, params=[EmulatedMatrixUnit, EmulatedVectorUnit], ids=["matrix", "vector"])
def unit(request, isa, monkeypatch):
    own = units.choose(targets.choose())
    chosen = own if own and issubclass(request.param, own) else request.param
    monkeypatch.setattr(units, "choose", lambda _: chosen)
    monkeypatch.setattr(chosen, "least_rows", lambda _: 5)
    monkeypatch.setattr(ops, "_layouts", {})  # which remember whether the unit serves them
    count = torch.get_num_threads()
    yield
    torch.set_num_threads(count)


@pytest.mark.parametrize(
    ("scalar", "group", "zeros", "scale_dtype"),
    [
        ("int4", 96, "int", torch.float16),
        ("int3", 16, "float", torch.float32),
        ("int8", -1, None, torch.float16),
        ("e2m1", 16, None, torch.float8_e4m3fn),
        ("e4m3", 32, None, torch.float8_e8m0fnu),
    ],
)
def test_each_kind_of_weight(scalar, group, zeros, scale_dtype):
    for n, k, rows in ((300, 1100, 5), (33, 530, 49), (64, 200, slices.CHUNK_ROWS + 17)):
        weight = random_weight(n, k, scalar, group, zeros=zeros, scale_dtype=scale_dtype, bias=n < 100)
        layer, x = Linear(weight), torch.randn(rows, k).bfloat16()
        assert_matches(layer(x), weight, x)
        assert "_sliced" in vars(layer.layout)


def test_runs_and_order_give_the_rounded_weights_at_any_thread_count():
    runs = [random_run("int8", 150, 256, 128), random_run("int4", 150, 600, 32)]
    weight = weight_of_runs(runs, shuffled=True)
    layer, x = Linear(weight), torch.randn(40, 856).bfloat16()
    torch.set_num_threads(1)
    assert torch.equal(layer(torch.eye(856).bfloat16()), weight.dequantize(torch.bfloat16).T)
    alone = layer(x)
    torch.set_num_threads(3)
    assert torch.equal(layer(x), alone)


def test_rows_keep_their_range_and_their_nans():
    weight, x = random_weight(40, 100, "int4", 32), torch.randn(20, 100).bfloat16()
    x[0] *= 1e36
    x[1] *= 1e-30
    x[18, 99], x[19, 0] = float("nan"), float("inf")
    y = Linear(weight)(x)
    for row in range(18):
        assert_matches(y[row], weight, x[row])
    assert y[18].isnan().all() and not y[19].isfinite().any()


def test_wider_inputs_never_meet_rounded_weights():
    weight, x = random_weight(40, 100, "int4", 32), torch.randn(20, 100)
    assert_matches(Linear(weight)(x), weight, x)


def test_a_gate():
    weight, x = random_weight(2 * 147, 100, "int4", 32, bias=True), torch.randn(21, 100).bfloat16()
    layer, room = Linear(weight, gate="silu"), torch.full((22, 147), 7, dtype=torch.bfloat16)
    expected = Gate("silu")(*reference(weight, x).chunk(2, 1))
    assert (layer(x, out=room[:-1]) - expected).norm() <= ERROR_LIMITS[x.dtype] * expected.norm()
    assert "_sliced" in vars(layer.layout) and (room[-1] == 7).all()
