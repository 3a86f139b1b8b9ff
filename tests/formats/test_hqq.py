import pytest
import torch

import sailfin
from sailfin import WeightError
from sailfin.formats import hqq

# The bits of a field, and the fields in a word.
PACKINGS = {1: (1, 8), 1.58: (2, 4), 2: (2, 4), 3: (3, 10), 4: (4, 2), 5: (8, 1), 6: (8, 1), 8: (8, 1)}


def layer(nbits, axis, shape=(16, 48), size=32):
    """Tensors, their config, and the dense matrix. Groups of 32 run on from one output to the next."""
    codes = torch.randint(0, round(2**nbits), shape).view((-1, size) if axis == 1 else (size, -1))
    scale, zero = torch.rand(2, *codes.sum(axis, keepdim=True).shape).half()
    width, fields = PACKINGS[nbits]
    overlaid = 0
    for slab in torch.nn.functional.pad(codes, (0, 0, 0, -len(codes) % fields)).chunk(fields):
        overlaid = overlaid << width | slab
    tensors = {"W_q": overlaid.to(torch.int32 if nbits == 3 else torch.uint8), "scale": scale, "zero": zero}
    config = {"nbits": nbits, "group_size": size, "axis": axis, "shape": shape}
    return tensors, config, ((codes - zero.float()) * scale.float()).view(shape)


@pytest.mark.parametrize("nbits", PACKINGS)
def test_every_width(nbits):
    tensors, config, dense = layer(nbits, axis=1)
    weight = sailfin.from_tensors("hqq", tensors, **config)
    assert torch.equal(weight.dequantize(), dense)
    assert torch.equal(sailfin.from_tensors("hqq", weight.to_tensors("hqq")).dequantize(), dense)

    tensors, config, dense = layer(nbits, axis=1, size=16)
    as_floats = tensors | {"W_q": tensors["W_q"].view(torch.float16)}
    assert torch.equal(sailfin.from_tensors("hqq", as_floats, **config).to_tensors("hqq")["W_q"], tensors["W_q"])


@pytest.mark.parametrize("nbits", [3, 4])
def test_axis_0_is_only_dequantized(nbits):
    tensors, config, dense = layer(nbits, axis=0)
    assert torch.equal(hqq.dequantize(tensors, **config), dense)
    with pytest.raises(WeightError, match="axis 0"):
        sailfin.from_tensors("hqq", tensors, **config)


def test_the_layer_and_its_config_must_agree():
    tensors = sailfin.quantize(torch.randn(8, 64)).to_tensors("hqq")
    with pytest.raises(WeightError, match="group_size is 32, but the config says 64"):
        sailfin.from_tensors("hqq", tensors, group_size=64)
    with pytest.raises(WeightError, match="quant_zero"):
        sailfin.from_tensors("hqq", tensors | {"quant_zero": torch.tensor(1, dtype=torch.uint8)})
