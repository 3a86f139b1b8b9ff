import pytest
import torch

import sailfin
from sailfin import WeightError, bits
from sailfin.formats import obstacle
from sailfin.quantize import SCHEMES
from sailfin.scalars import E2M1, E4M3
from tests.weights import assert_same_weight

each_scheme = pytest.mark.parametrize("scheme", SCHEMES)


def relative_error(weight, dense):
    return float((weight.dequantize().double() - dense.double()).norm() / dense.double().norm())


def test_defaults():
    dense = torch.randn(8, 128)
    int4, int8 = sailfin.quantize(dense), sailfin.quantize(dense, "int8")
    assert (int4.runs[0].scalar.name, int4.group_sizes, int4.zeros.dtype) == ("int4", (32,) * 4, torch.uint8)
    assert (int8.group_sizes, int8.zeros, int8.scales.dtype) == ((128,), None, torch.float16)


@pytest.mark.parametrize("width", range(1, 9))
@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_integers_are_within_half_a_step(width, symmetric, dtype):
    dense = (torch.randn(12, 200) * torch.logspace(-3, 1, 12)[:, None]).to(dtype)
    dense[0], dense[1] = dense[0].abs(), -dense[1].abs()
    weight = sailfin.quantize(dense, f"int{width}", 64, symmetric)
    steps = weight.group_scales().abs().repeat_interleave(64, 1)[:, :200]
    limit = 1 if (width, symmetric) == (1, True) else 0.501
    assert ((weight.dequantize() - dense).abs() <= limit * steps).all()
    assert (weight.zeros is None) == symmetric


@pytest.mark.parametrize("scalar", [E2M1, E4M3])
def test_float_codes_are_the_nearest_with_ties_to_even(scalar):
    grid = scalar.decode(torch.arange(1 << scalar.bits - 1)).nan_to_num(scalar.largest).unique()
    assert scalar.encode(grid).tolist() == list(range(len(grid)))
    assert scalar.encode((grid[1:] + grid[:-1]) / 2).tolist() == [code + code % 2 for code in range(len(grid) - 1)]
    values = torch.randn(2000) * (3 * torch.randn(2000)).exp()
    nearest = grid[(values.abs().double()[:, None] - grid).abs().argmin(1)] * values.sign()
    assert torch.equal(scalar.decode(scalar.encode(values)), nearest)


@pytest.mark.parametrize(
    ("scheme", "limit"),
    [("int4", 0.09), ("int8", 0.01), ("fp8", 0.03), ("mxfp8", 0.03), ("mxfp4", 0.13), ("nvfp4", 0.1)],
)
@pytest.mark.parametrize("size", [1e-20, 1e-6, 0.02, 1e7, 1e30])
def test_error_does_not_depend_on_the_size_of_the_weights(scheme, limit, size):
    dense = torch.randn(64, 256) * size
    assert relative_error(sailfin.quantize(dense, scheme), dense) < limit


@each_scheme
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_zero_and_tiny_rows(scheme, dtype):
    dense = torch.zeros(256, 256, dtype=dtype)
    assert not sailfin.quantize(dense, scheme).dequantize().any()
    dense[0, 0], dense[5] = 1, 1e-6
    back = sailfin.quantize(dense, scheme).dequantize()
    assert not back[dense == 0].any()
    assert abs(back[0, 0] - 1) < 0.07 and (back[5] - 1e-6).abs().max() <= 4e-6


@each_scheme
def test_stacks_slabs_and_devices_change_nothing(scheme, device, monkeypatch):
    dense, bias = torch.randn(3, 10, 100) * torch.tensor([1, 0.1, 5])[:, None, None], torch.randn(3, 10)
    alone = [sailfin.quantize(dense[e : e + 1], scheme, bias=bias[e : e + 1]) for e in range(3)]
    monkeypatch.setattr(bits, "CPU_SLAB", 700)
    strided = dense.to(device).mT.contiguous().mT.requires_grad_()
    stack = sailfin.quantize(strided, scheme, bias=bias.to(device))
    assert torch.equal(strided.cpu(), dense) and not stack.scales.requires_grad
    for expert, weight in enumerate(alone):
        assert_same_weight(stack.shard(0, expert, 3), weight)


def test_results_fit_the_usual_formats_exactly():
    dense = (torch.randn(64, 256) * torch.logspace(-6, -1, 64)[:, None]).bfloat16()
    for format in ("gptq", "awq"):
        assert obstacle(sailfin.quantize(dense), format, scale_dtype=torch.float16) is None
    for format in ("nvfp4", "compressed-tensors", "marlin"):
        assert obstacle(sailfin.quantize(dense, "nvfp4"), format) is None


@pytest.mark.parametrize(
    ("dense", "options", "reason"),
    [
        (torch.ones(4, 32), {"scheme": "int9"}, "unknown scheme"),
        (torch.ones(4, 32), {"group_size": 0}, "group_size"),
        (torch.ones(4, 32), {"group_size": 1.5}, "group_size"),
        (torch.ones(4, 32), {"scheme": "mxfp4", "group_size": 64}, "groups of 32"),
        (torch.ones(4, 32), {"scheme": "fp8", "symmetric": False}, "no zero points"),
        (torch.ones(4, 32), {"bias": torch.ones(5)}, "bias has shape"),
        (torch.ones(4, 32) * 1e9, {"scale_dtype": torch.float16}, "too large"),
        (torch.tensor([[1, torch.nan]]), {}, "NaN"),
        (torch.tensor([[1, -torch.inf]]), {}, "infinity"),
        (torch.ones(32), {}, "matrix"),
        (torch.ones(0, 32), {}, "matrix"),
        (torch.ones(4, 32, dtype=torch.int8), {}, "int8"),
        ([[1.0]], {}, "tensor"),
    ],
)
def test_bad_input(dense, options, reason):
    with pytest.raises(WeightError, match=reason):
        sailfin.quantize(dense, **options)
