"""The grouped call, and the gate in its epilogue."""

import pytest
import torch

import sailfin
from sailfin import Experts, Linear, QuantizedWeight
from sailfin.gates import FUNCTIONS, Gate
from sailfin.kernels.cpu import dense, slices, threads
from tests.weights import DTYPES, ERROR_LIMITS, make_run, random_weight, reference

SILU = Gate("silu")


def stacks(count, hidden, inner):
    shapes = ((count, 2 * inner, hidden), (count, hidden, inner))
    return [sailfin.quantize(torch.randn(shape).half() / 8, "int4", group_size=32, symmetric=True) for shape in shapes]


def assert_close(y, expected):
    assert (y.double() - expected).norm() <= ERROR_LIMITS[y.dtype] * expected.norm()


def routed(first, down, x, ids, weights):
    total = torch.zeros(len(x), down.shape[1], dtype=torch.float64)
    for expert, (a, b) in enumerate(zip(first.dequantize().double(), down.dequantize().double(), strict=True)):
        total += SILU(*(x.double() @ a.T).chunk(2, 1)) @ b.T * (weights.double() * (ids == expert)).sum(1, keepdim=True)
    return total


@pytest.mark.parametrize("gate", [*map(Gate, FUNCTIONS), Gate("silu", 1.702, 7.0, 1.0)], ids=str)
def test_gates_over_the_whole_range(gate):
    codes = torch.tensor([[9] + [8] * 63, [8] * 32 + [9] + [8] * 31])
    layer = Linear(QuantizedWeight((make_run("int4", codes, 32),), torch.ones(2, 2).half()), gate=gate)
    sizes = torch.cat([torch.arange(0, 12, 1 / 64), 2.0 ** torch.arange(-40, 40)])
    x = torch.zeros(2 * len(sizes), 64)
    x[:, 0], x[:, 32] = torch.cat([sizes, -sizes]), torch.randint(-9, 10, (len(x),))
    expected = gate(x[:, :1].double(), x[:, 32:33].double()).float()
    torch.testing.assert_close(layer(x), expected, rtol=1e-5, atol=5e-6)
    assert layer(torch.full((1, 64), float("nan"))).isnan().all()


@pytest.mark.parametrize("rows", [1, 7, dense.LEAST_ROWS])
def test_a_gate_on_every_path(isa, rows, monkeypatch):
    monkeypatch.setattr(dense, "is_faster", lambda _: True)
    monkeypatch.setattr(dense, "SLAB_BYTES", 1)
    weight = random_weight(2 * 147, 96, "int4", 32, bias=True)
    for dtype in DTYPES:
        x, room = torch.randn(rows, 96).to(dtype), torch.full((rows + 1, 147), 7, dtype=dtype)
        assert_close(Linear(weight, gate=SILU)(x, out=room[:-1]), SILU(*reference(weight, x).chunk(2, 1)))
        assert (room[-1] == 7).all()


def test_batch_invariance_leaves_out_the_paths_for_many_rows(monkeypatch):
    monkeypatch.setattr(dense, "is_faster", lambda _: True)
    monkeypatch.setattr(slices, "Multiplier", None)
    layer = Linear(random_weight(40, 512, "int4", 32), batch_invariant=True)
    for dtype in DTYPES:
        x = torch.randn(dense.LEAST_ROWS + 3, 512).to(dtype)
        assert torch.equal(layer(x), torch.stack([layer(row) for row in x]))


@pytest.mark.parametrize(("tokens", "dtype"), list(zip([1, 5, 70], DTYPES, strict=True)))
def test_ragged_experts_with_repeated_and_absent_ids(isa, tokens, dtype):
    first, down = stacks(6, 100, 41)
    x, ids, weights = torch.randn(tokens, 100).to(dtype), torch.randint(-1, 8, (tokens, 4)), torch.rand(tokens, 4)
    ids[0] = torch.tensor([5, 2, 5, 1 << 40])
    weights[ids == -1] = float("nan")
    layer = Experts(first, down)
    assert_close(layer(x, ids, weights), routed(first, down, x, ids, weights.nan_to_num()))
    assert not layer(x, torch.full_like(ids, -1), weights).any()


def test_few_tokens_can_fill_an_experts_tiles(isa):
    first, down = stacks(6, 100, 41)
    x, ids, weights = torch.randn(2, 100), torch.tensor([[4] * 6, [4] * 5 + [0]]), torch.rand(2, 6)
    assert_close(Experts(first, down)(x, ids, weights), routed(first, down, x, ids, weights))


def test_neither_threads_nor_chunks_nor_other_tokens_change_the_bits():
    first, down = stacks(5, 2048, 32)
    x, ids, weights = torch.randn(700, 2048), torch.randint(5, (700, 3)).int(), torch.rand(700, 3).bfloat16()
    layer, count = Experts(first, down), torch.get_num_threads()
    together = layer(x, ids, weights)
    assert_close(together, routed(first, down, x, ids, weights))
    team = threads._team.copy()
    try:
        threads._team["least_work"] = 0
        for team_size, tokens in ((1, slice(699, 700)), (2, slice(1)), (3, slice(9)), (3, slice(700))):
            torch.set_num_threads(team_size)
            assert torch.equal(layer(x[tokens], ids[tokens], weights[tokens]), together[tokens])
    finally:
        threads._team[:] = team
        torch.set_num_threads(count)
