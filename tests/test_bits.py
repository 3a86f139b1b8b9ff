import pytest
import torch

from sailfin import bits


@pytest.mark.parametrize("width", range(1, 9))
@pytest.mark.parametrize("count", [1, 31, 32, 77])
def test_streams_are_little_endian(width, count, device):
    values = torch.randint(0, 1 << width, (3, count), dtype=torch.uint8)
    words = bits.pack(values.to(device), width)
    for row, packed in zip(values.tolist(), words.tolist(), strict=True):
        stream = sum(value << index * width for index, value in enumerate(row))
        assert sum((word & 0xFFFFFFFF) << 32 * index for index, word in enumerate(packed)) == stream
    assert torch.equal(bits.unpack(words.T.contiguous().T, width, count).cpu(), values)
    kept = bits.ceil_div(count, 2)
    assert torch.equal(bits.first(words, width, kept).cpu(), bits.pack(values[:, :kept], width))


@pytest.mark.parametrize("width", [4, 8])
def test_packing_leaves_its_input_alone(width):
    values = torch.randint(0, 1 << width, (2, 64), dtype=torch.uint8)
    before, words = values.clone(), bits.pack(values, width)
    bits.unpack(words, width, 64).zero_()
    assert torch.equal(values, before) and torch.equal(bits.unpack(words, width, 64), before)
