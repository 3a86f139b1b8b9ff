import pytest
import torch

import sailfin
from sailfin import ConversionError, WeightError
from tests.formats.varied import assert_same_values

E4M3 = torch.float8_e4m3fn


def fp4(code, *shape):
    return torch.full(shape, code * 0x11, dtype=torch.uint8)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e8m0fnu])
def test_e8m0_bytes_are_reinterpreted(dtype):
    scales = torch.tensor([[120, 125, 127, 130, 140, 143, 102, 0]], dtype=torch.uint8).T
    weight = sailfin.from_tensors("mxfp4", {"weight": fp4(2, 8, 16), "weight_scale": scales.view(dtype)})
    assert weight.dequantize()[:, 0].tolist() == [2**-7, 0.25, 1, 8, 8192, 65536, 2**-25, 2**-127]
    with pytest.raises(WeightError, match="NaN"):
        sailfin.from_tensors("mxfp4", {"weight": fp4(2, 8, 16), "weight_scale": (scales | 255).view(dtype)})


def test_tiny_nvfp4_scales_decode_exactly():
    scales = torch.tensor([[2**-9, 2**-7, 448]])
    tensors = {"weight": fp4(7, 1, 24), "weight_scale": scales.to(E4M3), "global_scale": torch.tensor(1.0)}
    assert torch.equal(sailfin.from_tensors("nvfp4", tensors).dequantize(), 6 * scales.repeat_interleave(16, 1))


def test_nvfp4_global_scale_divides_or_multiplies():
    codes, scales = torch.randint(0, 256, (16, 64), dtype=torch.uint8), (torch.rand(16, 8) * 448).to(E4M3)
    tensors = {"weight_packed": codes, "weight_scale": scales, "weight_global_scale": torch.tensor([3584.0])}
    divided = sailfin.from_tensors("compressed-tensors", tensors, num_bits=4, strategy="tensor_group", group_size=16)
    tensors = {"weight": codes, "weight_scale": scales, "global_scale": torch.tensor([1 / 3584])}
    multiplied = sailfin.from_tensors("nvfp4", tensors)
    torch.testing.assert_close(divided.dequantize(), multiplied.dequantize(), rtol=2e-7, atol=0)
    with pytest.raises(ConversionError, match="reciprocal"):
        divided.to_tensors("nvfp4")
    assert_same_values(sailfin.from_tensors("nvfp4", divided.to_tensors("nvfp4", lossy=True)), multiplied)


def test_partial_fp8_blocks_take_their_size_from_the_options():
    codes, scales = torch.randn(576, 7168 // 8).to(E4M3).repeat(1, 8), torch.rand(5, 56)
    tensors = {"weight": codes, "weight_scale": scales}
    expected = codes.float() * scales.repeat_interleave(128, 0)[:576].repeat_interleave(128, 1)
    assert torch.equal(sailfin.from_tensors("fp8", tensors, block_size=[128, 128]).dequantize(), expected)
    with pytest.raises(WeightError, match="block_size"):
        sailfin.from_tensors("fp8", tensors)


@pytest.mark.parametrize("shape", [(), (1,), (1, 1), (6,), (6, 1)])
def test_fp8_scale_shapes(shape):
    codes, scales = torch.randn(6, 10).to(E4M3), torch.rand(shape)
    weight = sailfin.from_tensors("fp8", {"weight": codes, "weight_scale": scales, "input_scale": torch.ones(1)})
    assert torch.equal(weight.dequantize(), codes.float() * scales.view(-1, 1))


@pytest.mark.parametrize("byte", [0x7F, 0xFF])
def test_nan_codes_are_refused(byte):
    codes = torch.tensor([[1, 0x7E, 0xFE, byte, 3]], dtype=torch.uint8)
    with pytest.raises(WeightError, match="NaN"):
        sailfin.from_tensors("fp8", {"weight": codes, "weight_scale": torch.ones(1)})
