"""Scales in fewer bits than a float16's."""

import pytest
import torch

from sailfin import Linear, QuantizedWeight, quantize
from sailfin.kernels.cpu import dense, tables
from tests.weights import assert_matches, assert_same_weight, make_run

pytestmark = pytest.mark.parametrize("isa", ["avx512"], indirect=True)


def scale_bits(layer):
    return layer.layout.parts[0].variant.scales.bits


@pytest.mark.parametrize(
    ("scheme", "dtype", "bits"),
    [
        ("mxfp4", torch.float16, 8),
        ("nvfp4", torch.float16, 8),
        ("int4", torch.bfloat16, 12),
        ("int4", torch.float16, 16),
    ],
)
def test_scales_take_the_bits_that_they_have(isa, scheme, dtype, bits):
    weight = quantize(torch.randn(70, 320).to(dtype), scheme)
    layer = Linear(weight)
    assert scale_bits(layer) == bits
    assert_same_weight(layer.export(), weight)
    for x in (torch.randn(1, 320), torch.randn(6, 320), torch.randn(70, 320).bfloat16()):
        assert_matches(layer(x), weight, x)


@pytest.mark.parametrize("table", tables.CUT_HALVES, ids=lambda table: str(table.bits))
def test_only_what_is_cut_off_rules_a_value_out(isa, table):
    for bit in range(16):
        value = torch.tensor([[1 << bit]]).short().view(torch.float16).float()
        assert table.holds(value) == (15 - table.bits <= bit < 15)
    assert not table.holds(torch.tensor([[1 + 2**-20]]))


@pytest.mark.parametrize("bits", [8, 12])
def test_every_cut_scale_is_exact(isa, monkeypatch, bits):
    """Each row's first scale is its largest, which leaves the others every smaller value down to zero."""
    top = Linear(QuantizedWeight((make_run("int4", torch.full((1, 64), 9), 32),), torch.ones(1, 2).half()))
    largest = top.layout.unpack(top.packed).segments[0].scales[0, :1].half()
    smaller = torch.arange(0, int(largest.view(torch.int16)), 1 << 15 - bits).short().view(torch.float16)
    smaller = smaller[torch.randperm(len(smaller))]
    scales = torch.stack([largest.expand_as(smaller), smaller], 1)
    weight = QuantizedWeight((make_run("int4", torch.full((len(scales), 64), 9), 32),), scales)
    layer, x, expected = Linear(weight), torch.eye(64), weight.dequantize().T
    assert scale_bits(layer) == bits
    assert_same_weight(layer.export(), weight)
    assert torch.equal(layer(x), expected) and torch.equal(layer(x[63]), expected[63])
    monkeypatch.setattr(dense, "LEAST_ROWS", 1)
    monkeypatch.setattr(dense, "is_faster", lambda _: True)
    assert torch.equal(layer(x), expected)
