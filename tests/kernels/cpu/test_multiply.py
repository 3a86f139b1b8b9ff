"""Products on every instruction set. Each new variant compiles, so the cases share as few as they can."""

import random

import pytest
import torch

from sailfin import Linear, QuantizedWeight
from sailfin.kernels.cpu import driver, targets
from sailfin.scalars import SCALARS
from tests.weights import (
    DTYPES,
    assert_matches,
    assert_same_weight,
    make_run,
    random_run,
    random_weight,
    weight_of_runs,
)

# Type, the groups to draw from, zero points and the scales' dtype. Each line is one variant.
KINDS = [
    ("int4", [32], None, torch.float16),
    ("int4", [64, 96, 128, 320], "int", torch.float16),
    ("int3", [16], "float", torch.float32),
    ("int8", [-1], None, torch.float16),
    ("e2m1", [16], None, torch.float8_e4m3fn),
    ("e4m3", [32], None, torch.float8_e8m0fnu),
]
kinds = pytest.mark.parametrize("kind", KINDS, ids=lambda kind: f"{kind[0]}-{kind[1][0]}")


def weight_of_kind(kind, n, k, rng=random, **options):
    scalar, groups, zeros, scale_dtype = kind
    return random_weight(n, k, scalar, rng.choice(groups), zeros=zeros, scale_dtype=scale_dtype, **options)


@kinds
def test_random_shapes_orders_and_dtypes(isa, kind):
    rng = random.Random(repr(kind))
    for _ in range(12):
        n, k = rng.choice([1, 32, rng.randint(2, 130)]), rng.choice([640, rng.randint(330, 900)])
        weight = weight_of_kind(kind, n, k, rng, shuffled=rng.random() < 0.5, bias=rng.random() < 0.5)
        layer = Linear(weight)
        x = torch.randn(rng.randint(3, 14) if n == 1 else rng.randint(1, 14), k).to(rng.choice(DTYPES))
        assert_matches(layer(x), weight, x)
        assert_same_weight(layer.export(), weight)


@pytest.mark.parametrize("name", SCALARS)
def test_every_type_in_drawn_groups(name):
    """On this CPU's own instruction set only, since each draw compiles."""
    rng = random.Random(name)
    for group in (16, rng.choice([64, 160, -1])):
        zeros = None if SCALARS[name].is_float else rng.choice([None, "int", "float"])
        weight = random_weight(rng.randint(20, 70), rng.randint(200, 500), name, group, zeros=zeros, outer=True)
        for rows in (2, 7):
            x = torch.randn(rows, weight.shape[1]).to(rng.choice(DTYPES))
            assert_matches(Linear(weight)(x), weight, x)


@pytest.mark.parametrize("inputs", [1, 15, 16, 17, 31, 33])
def test_fewer_inputs_than_a_block(inputs):
    for groups in (16, -1):
        weight, x = random_weight(40, inputs, "int4", groups, bias=True), torch.randn(5, inputs)
        assert_matches(Linear(weight)(x), weight, x)


def test_mixed_runs_with_unequal_groups(isa):
    rng = random.Random(0)
    for _ in range(6):
        runs = [random_run("int4", 50, 32 * rng.randint(2, 5), 32), random_run("int8", 50, 256, 128)]
        runs += [random_run("int4", 50, 117, [30, 0, 32, 55])]
        rng.shuffle(runs)
        weight = weight_of_runs(runs, shuffled=rng.random() < 0.5, bias=True)
        layer, x = Linear(weight), torch.randn(6, weight.shape[1]).to(rng.choice(DTYPES))
        assert_matches(layer(x), weight, x)
        assert_same_weight(layer.export(), weight)


def every_code_everywhere(name):
    """Each code in each of a block's 32 places, between changing neighbours."""
    scalar = SCALARS[name]
    codes = (torch.arange(256)[:, None] + torch.randint(256, (64,))) % (1 << scalar.bits)
    if scalar.has_nan:
        codes[codes & 127 == 127] = 0
    return QuantizedWeight((make_run(name, codes, 32),), torch.tensor([[0.5, -2.0]] * 256).half())


@pytest.mark.parametrize("name", SCALARS)
def test_every_code_decodes_exactly(isa, name):
    weight = every_code_everywhere(name)
    layer, identity = Linear(weight), torch.eye(64)
    assert torch.equal(layer(identity), weight.dequantize().T)
    assert torch.equal(torch.stack([layer(row) for row in identity]), weight.dequantize().T)


def test_extreme_codes_and_inputs_do_not_overflow_the_sums(isa):
    x = torch.tensor([1.96, 1.98, 1.9999999, -1.968, -1.9999999, 1 + 2**-7, 1 + 127 * 2**-14])[:, None].expand(7, 1024)
    for name, group, codes in (("int8", -1, (0, 255)), ("int4", 32, (0, 15)), ("e2m1", 32, (7, 15))):
        run = make_run(name, torch.tensor(codes)[:, None].expand(2, 1024), group)
        weight = QuantizedWeight((run,), torch.ones(2, len(run.group_sizes)).half())
        layer = Linear(weight)
        assert_matches(layer(x), weight, x)
        assert_matches(torch.stack([layer(row) for row in x]), weight, x)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [100, 1000, 10_000])
def test_outliers_that_meet_zero_weights(isa, dtype, size):
    """The worst case for fixed point: the outliers set the step, and add nothing to the result."""
    for name, group, every in (("int4", 32, 400), ("int4", 32, 20), ("int8", -1, 97)):
        codes = torch.randint(1 << SCALARS[name].bits, (64, 2048))
        codes[:, ::every] = SCALARS[name].default_zero
        weight = weight_of_runs([make_run(name, codes, group)])
        x = torch.randn(7, 2048)
        x[1:, ::every] *= size
        x[2, 32:] = 0
        x = x.to(dtype)
        y = Linear(weight)(x)
        for row in range(len(x)):
            assert_matches(y[row], weight, x[row])


def test_a_row_does_not_depend_on_its_neighbours(isa):
    layer, x = Linear(random_weight(64, 512, "int4", 32)), torch.randn(9, 512)
    x[1, 7], x[2, 300], x[6, 0] = 5e3, -1e4, float("nan")
    torch.testing.assert_close(layer(x), torch.stack([layer(row) for row in x]), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("size", [1e-36, 1e-20, 1e20, 1e36])
def test_the_whole_range_of_x(isa, size):
    for kind in (KINDS[0], KINDS[-1]):
        weight, x = weight_of_kind(kind, 32, 256), torch.randn(5, 256) * size
        assert_matches(Linear(weight)(x), weight, x)


@kinds
@pytest.mark.parametrize("dtype", DTYPES)
def test_nan_and_infinity_propagate_within_their_rows(isa, kind, dtype):
    weight, x = weight_of_kind(kind, 40, 650, bias=True), torch.randn(6, 650).to(dtype)
    x[0, 649], x[1, 3], x[4, 200] = float("nan"), float("inf"), -float("inf")
    y, matrix = Linear(weight)(x), weight.dequantize()
    expected = torch.stack([matrix[:, 649] * x[0, 649], matrix[:, 3] * x[1, 3], matrix[:, 200] * x[4, 200]])
    torch.testing.assert_close(y[[0, 1, 4]].float(), expected, equal_nan=True)
    assert_matches(y[[2, 3, 5]], weight, x[[2, 3, 5]])


@pytest.mark.parametrize("isa", list(targets.TARGETS), indirect=True)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_value_goes_in_and_rounds_on_the_way_out(isa, dtype):
    codes = torch.full((3, 64), 8)
    codes[:, 0] = torch.tensor([9, 11, 15])
    weight = QuantizedWeight((make_run("int4", codes, 32),), torch.tensor([[1.0] * 2, [0.5] * 2, [2**-4] * 2]).half())
    x = torch.zeros(1 << 16, 64, dtype=dtype)
    x[:, 0] = torch.arange(1 << 16).short().view(dtype)
    y = Linear(weight, batch_invariant=True)(x)
    expected = (x[:, :1].float() * weight.dequantize()[:, 0]).to(dtype)
    torch.testing.assert_close(y, expected, rtol=0, atol=0, equal_nan=True)


def test_more_rows_than_one_chunk():
    weight = random_weight(33, 4096, "int4", 32)
    x = torch.randn(2 * driver.CHUNK_BYTES // (4 * 4096) + 3, 4096)
    assert_matches(Linear(weight)(x), weight, x)


def test_nothing_is_written_past_the_result(isa):
    weight, x = random_weight(33, 64, "int4", 32), torch.randn(5, 64)
    room = torch.full((7, 33), 7.0)
    Linear(weight)(x, out=room[1:6])
    assert_matches(room[1:6], weight, x)
    assert (room[[0, 6]] == 7).all()
