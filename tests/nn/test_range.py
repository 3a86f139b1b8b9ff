"""Scales and inputs at the ends of their range, on every kernel path."""

import pytest
import torch

import sailfin
from tests.weights import DTYPES, assert_matches, make_run, random_input, random_weight

HALVES = [torch.float16, torch.bfloat16]
E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
SIX, HALF, ONE = 7, 1, 2  # E2M1 codes


def uniform(scalar, code, scales, group, device, **options):
    """Every code is the same."""
    run = make_run(scalar, torch.full((len(scales), scales.shape[1] * group), code), group)
    return sailfin.QuantizedWeight((run,), scales, **options).to(device)


def weights_through(weight, dtype, value=1.0):
    """One weight of each group, as the kernels for a few tokens and for many both compute it."""
    layer = sailfin.Linear(weight)
    x = (torch.eye(weight.shape[1], device=weight.device) * value).to(dtype)
    group = weight.runs[0].group_size
    few, many = layer(x[::group]), layer(x)[::group]
    assert torch.equal(few, many)
    return few.t().double().cpu()


def test_the_outer_scale_comes_before_the_rounding(each_path):
    weight = uniform("e2m1", SIX, torch.full((16, 16), 448).to(E4M3), 16, each_path, outer_scale=torch.tensor([1e-4]))
    y = sailfin.Linear(weight)(torch.ones(1, 256, dtype=torch.float16, device=each_path))
    assert torch.equal(y, torch.full_like(y, 256 * 6 * 448 * 1e-4))


@pytest.mark.parametrize("dtype", HALVES)
def test_tiny_block_scales_beside_large_ones(each_path, dtype):
    scales = torch.tensor([[2.0**-9, 2.0**-7, 448, 3 * 2.0**-9]] * 2)
    for code, value in ((HALF, 0.5), (SIX, 6)):
        weight = uniform("e2m1", code, scales.to(E4M3), 16, each_path, outer_scale=torch.ones(1))
        assert torch.equal(weights_through(weight, dtype), scales.double() * value)


@pytest.mark.parametrize("dtype", HALVES)
def test_negative_scales(each_path, dtype):
    scales = torch.tensor([[0.01, -0.01], [-0.01, -0.01]]).half()
    assert torch.equal(weights_through(uniform("int4", 9, scales, 128, each_path), dtype), scales.to(dtype).double())


@pytest.mark.parametrize("dtype", DTYPES)
def test_powers_of_two_beyond_float16_in_one_row(each_path, dtype):
    codes = torch.tensor([[HALF] * 32 + [SIX] * 32] * 2)
    scales = torch.tensor([[143, 102]] * 2, dtype=torch.uint8).view(E8M0)
    weight = sailfin.QuantizedWeight((make_run("e2m1", codes, 32),), scales).to(each_path)
    assert weights_through(weight, dtype).tolist() == [[32768, 3 * 2**-24]] * 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_ends_of_e8m0(each_path, dtype):
    smallest, largest = (torch.tensor([pair] * 2, dtype=torch.uint8).view(E8M0) for pair in ([0, 1], [253, 254]))
    assert weights_through(uniform("e2m1", ONE, smallest, 32, each_path), dtype, 2.0**27)[0].tolist() == [
        2**-100,
        2**-99,
    ]
    assert weights_through(uniform("e2m1", ONE, largest, 32, each_path), dtype, 2.0**-27)[0].tolist() == [2**99, 2**100]
    with pytest.raises(sailfin.WeightError, match="NaN"):
        uniform("e2m1", ONE, torch.tensor([[255]], dtype=torch.uint8).view(E8M0), 32, each_path)


@pytest.mark.parametrize("stored_as", [torch.uint8, E8M0])
def test_e8m0_bytes_are_reinterpreted(each_path, stored_as):
    scales = torch.tensor([[120, 125, 127, 130, 140]] * 2, dtype=torch.uint8).view(stored_as)
    codes = torch.full((2, 80), ONE * 0x11, dtype=torch.uint8)
    weight = sailfin.from_tensors("mxfp4", {"weight": codes, "weight_scale": scales}).to(each_path)
    assert weights_through(weight, torch.float16)[0].tolist() == [2**-7, 0.25, 1, 8, 8192]


@pytest.mark.parametrize("scheme", ["int4", "mxfp4"])
def test_zero_weights_give_exact_zeros(each_path, scheme):
    dense = torch.zeros(256, 256, dtype=torch.float16, device=each_path)
    dense[0, 0], dense[5] = 1, 1e-6
    weight = sailfin.quantize(dense, scheme)
    x = random_input(weight, 3)
    y = sailfin.Linear(weight)(x)
    assert_matches(y, weight, x)
    assert not y[:, 1:5].any() and not y[:, 6:].any()


def test_a_divisor_equals_its_inverse_as_a_multiplier(each_path):
    weight = random_weight(16, 256, "e2m1", 16, scale_dtype=E4M3)
    x = random_input(weight, 3).to(each_path)
    for outer, divides in ((3584, True), (1 / 3584, False)):
        options = {"outer_scale": torch.tensor([float(outer)]), "outer_divides": divides}
        y = sailfin.Linear(sailfin.QuantizedWeight(weight.runs, weight.scales, **options).to(each_path))(x)
        assert_matches(y, sailfin.QuantizedWeight(weight.runs, weight.scales.float() / 3584), x)


def test_fused_layers_keep_their_own_outer_scales(each_path):
    parts = [sailfin.quantize(torch.randn(32, 256, device=each_path) * size, "nvfp4") for size in (0.1, 1)]
    x = random_input(parts[0], 3)
    joined = torch.cat([sailfin.Linear(part)(x) for part in parts], 1)
    assert torch.equal(sailfin.Linear(sailfin.concat(parts))(x), joined)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows", [2, 70])
def test_long_sums_and_outliers(each_path, dtype, rows):
    weight = random_weight(32, 32768, device=each_path)
    layer, x = sailfin.Linear(weight), random_input(weight, rows, dtype)
    assert_matches(layer(x.abs()), weight, x.abs())
    x[:, ::100] *= 100
    assert_matches(layer(x), weight, x)


def test_float32_rows_of_any_size(each_path):
    weight = random_weight(48, 1280, device=each_path)
    sizes = torch.tensor([1e-30, 1e-8, 1, 1e6, 1e30], device=each_path)
    x = random_input(weight, 5, torch.float32) * sizes[:, None]
    for row, y in zip(x, sailfin.Linear(weight)(x), strict=True):
        assert_matches(y, weight, row)
