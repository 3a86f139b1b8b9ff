"""The GPU's layout is plain torch, so both layouts are tested on any machine."""

import random
from dataclasses import replace

import pytest
import torch

from sailfin import Gate
from sailfin.kernels import packed
from sailfin.kernels.segments import Mode
from tests.weights import KINDS, assert_same_weight, random_stack, random_weight


@pytest.fixture(params=["cpu", "cuda"], autouse=True)
def layout_of(request, monkeypatch):
    monkeypatch.setitem(packed.BACK_ENDS, "cpu", packed.BACK_ENDS[request.param])


@pytest.mark.parametrize("kind", KINDS)
def test_packing_keeps_every_bit_and_every_weight(kind):
    sizes = random.Random(kind)
    for n, k in [(32, 512), (1, 1), *((sizes.randint(1, 150), sizes.randint(1, 700)) for _ in range(4))]:
        weight = KINDS[kind](n, k, "cpu")
        layout, buffer, remainder = packed.pack(weight)
        segmented = layout.unpack(buffer)
        assert_same_weight(remainder.restore(segmented), weight)
        torch.testing.assert_close(segmented.dequantize(), weight.dequantize(), rtol=1e-6, atol=0)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("gate", [None, Gate("silu")])
def test_stacks_and_gates_come_back(kind, gate):
    weight = random_stack(kind, 3, 2 * 69, 200)
    layout, buffer, remainder = packed.pack(weight, Mode(gate))
    segmented = layout.unpack(buffer)
    assert_same_weight(remainder.restore(segmented), weight)
    rows = torch.arange(138).view(2, -1).T.flatten() if gate else slice(None)
    torch.testing.assert_close(segmented.expert(2).dequantize(), weight.dequantize()[2, rows], rtol=1e-6, atol=0)


def test_extreme_scales_come_back():
    weight = random_weight(4, 128, groups=32)
    scales = torch.tensor([[0.0, -0.0, 1e-45, 3e38], [0, 0, 0, 0], [1e-30, 1, 1e30, -1], [1e-40, 1e-41, 0, 1e-39]])
    layout, buffer, remainder = packed.pack(replace(weight, scales=scales))
    assert_same_weight(remainder.restore(layout.unpack(buffer)), replace(weight, scales=scales))


@pytest.mark.parametrize("zeros", [None, "int"])
def test_int4_holds_little_more_than_it_stored(zeros):
    weight = random_weight(256, 2048, zeros=zeros)
    _, buffer, remainder = packed.pack(weight)
    assert (
        buffer.nbytes + remainder.exponents.nbytes + sum(t.nbytes for t in remainder.kept.values())
        <= 1.05 * weight.nbytes
    )


@pytest.mark.parametrize(
    "kind", ["int1-g16", "int3-g256", "int4-g64-float-zeros", "int7-zeros", "int8-channel", "nvfp4"]
)
def test_codes_have_no_waste_and_a_group_costs_at_most_four_bytes(kind):
    weight = KINDS[kind](128, 2048, "cpu")
    _, buffer, _ = packed.pack(weight)
    assert buffer.nbytes <= weight.runs[0].codes.nbytes + 4 * weight.scales.numel() + 8 * 128 + 1024
