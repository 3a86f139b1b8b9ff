import pytest
import torch

import sailfin
from sailfin import WeightError
from sailfin.formats import plan
from tests.formats.varied import assert_same_values
from tests.weights import random_weight

NAME = "compressed-tensors"


def test_zero_points_are_packed_down_the_columns():
    tensors = {
        "weight_packed": torch.tensor([[0x0000_0321], [0x0000_0FED]], dtype=torch.int32),
        "weight_shape": torch.tensor([2, 3]),
        "weight_scale": torch.tensor([[1.0, 2], [4, 8]]),
        "weight_zero_point": torch.tensor([[0xC0, 0xD1]], dtype=torch.int32),
    }
    weight = sailfin.from_tensors(NAME, tensors, num_bits=4, symmetric=False, strategy="group", group_size=2)
    assert weight.dequantize().tolist() == [[1, 2, 4], [4, 8, 16]]


def test_unpacked_integers_are_signed():
    codes, zeros = torch.randint(-8, 8, (2, 6, 10), dtype=torch.int8)
    tensors = {"weight": codes, "weight_scale": torch.rand(6, 1), "weight_zero_point": zeros[:, :1]}
    weight = sailfin.from_tensors(NAME, tensors, num_bits=4, type="int", strategy="channel", observer="minmax")
    assert torch.equal(weight.dequantize(), (codes - zeros[:, :1]) * tensors["weight_scale"])
    with pytest.raises(WeightError, match="out of range for int3"):
        sailfin.from_tensors(NAME, tensors, num_bits=3)


@pytest.mark.parametrize(
    ("options", "config"),
    [
        ({"groups": -1}, {"strategy": "channel", "symmetric": True, "format": "pack-quantized"}),
        ({"zeros": "int", "shuffled": True}, {"group_size": 128, "actorder": "group", "symmetric": False}),
        ({"groups": -1, "block_rows": 16, "zeros": "int"}, {"strategy": "tensor"}),
        ({"scalar": "e4m3", "block_rows": 8}, {"block_structure": [8, 128], "type": "float"}),
        ({"scalar": "e4m3", "groups": 32, "scale_dtype": torch.float8_e8m0fnu}, {"format": "mxfp8-quantized"}),
        ({"scalar": "e2m1", "groups": 64, "scale_dtype": torch.float8_e8m0fnu}, {"format": "mxfp4-pack-quantized"}),
    ],
)
def test_the_plan_has_the_config(options, config):
    weight = random_weight(16, 256, **options)
    planned = plan(weight, NAME)
    assert planned.options.items() >= config.items()
    assert_same_values(sailfin.from_tensors(NAME, planned.tensors(), **planned.options), weight)


@pytest.mark.parametrize(
    ("zeros", "change", "reason"),
    [
        ("int", {"symmetric": True}, "says symmetric"),
        (None, {"symmetric": False}, "weight_zero_point is missing"),
        (None, {"actorder": "group"}, "weight_g_idx is missing"),
        (None, {"num_bits": 8}, "weight_shape"),
        (None, {"group_size": 64}, "weight_scale has shape"),
        (None, {"format": "marlin-24"}, "marlin-24"),
    ],
)
def test_the_config_must_agree_with_the_tensors(zeros, change, reason):
    planned = plan(random_weight(16, 256, zeros=zeros), NAME)
    with pytest.raises(WeightError, match=reason):
        sailfin.from_tensors(NAME, planned.tensors(), **planned.options | change)
