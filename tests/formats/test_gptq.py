import pytest
import torch

import sailfin
from sailfin import bits
from sailfin.formats import FORMATS, obstacle, plan
from tests.formats.varied import assert_same_values
from tests.weights import assert_same_tensors, random_weight


def words(value, *shape):
    return torch.full(shape, value - (value >> 31 << 32), dtype=torch.int32)


def layer(qzeros, code=8, format="gptq", **options):
    """8 outputs of 8 inputs, with scale 1."""
    tensors = {"qweight": words(code * 0x11111111, 1, 8), "qzeros": words(qzeros, 1, 1), "scales": torch.ones(1, 8)}
    return sailfin.from_tensors(format, tensors, bits=4, group_size=-1, **options)


def test_version_1_stores_one_less(caplog):
    for format, stored in (("gptq", 0x77777777), ("gptq_v2", 0x88888888)):
        weight = layer(stored, format=format)
        assert not weight.dequantize().any() and weight.zeros is None
        assert torch.equal(weight.to_tensors(format)["qzeros"], words(stored, 1, 1))
    assert not caplog.records


@pytest.mark.parametrize(("stored", "zero_wrap"), [(0x7777771F, "word"), (0x7777772F, "field"), (0x7777771F, None)])
def test_a_zero_point_of_0_wraps_as_its_producer_did(stored, zero_wrap, caplog):
    weight = layer(stored, zero_wrap=zero_wrap)
    assert weight.zeros[:, 0].tolist() == [0, 3, 8, 8, 8, 8, 8, 8]
    assert ("all-ones fields" in caplog.text) == (zero_wrap is None)
    assert torch.equal(weight.to_tensors("gptq")["qzeros"], words(0x7777771F, 1, 1))


@pytest.mark.parametrize("zero_wrap", [None, "field"])
def test_lost_zero_points_are_reported(zero_wrap, caplog):
    layer(0xFFFFFFFF, zero_wrap=zero_wrap)
    assert "lost" in caplog.text


@pytest.mark.parametrize(("format", "stored", "labelled"), [("gptq", 0x88888888, 9), ("gptq_v2", 0x77777777, 7)])
def test_wrong_label(format, stored, labelled, caplog):
    assert not layer(stored, format=format, sym=True).dequantize().any()
    assert "using the symmetric zero point" in caplog.text
    assert (layer(stored, format=format, sym=False).zeros == labelled).all()


def test_three_bit_codes_cross_words():
    codes = (torch.arange(8)[:, None] + torch.arange(128)).remainder(8).repeat(4, 1).to(torch.uint8)
    tensors = {"qweight": bits.pack(codes, 3).T, "scales": torch.ones(1, 32)}
    weight = sailfin.from_tensors("gptq", tensors, bits=3, group_size=128)
    assert torch.equal(weight.dequantize(), codes - 4.0)
    qweight = weight.to_tensors("gptq")["qweight"].long() & 0xFFFFFFFF
    assert qweight.shape == (12, 32)
    assert torch.equal(qweight[0] >> 30 | (qweight[1] & 1) << 2, codes[:, 10].long())
    assert torch.equal(qweight[1] >> 31 | (qweight[2] & 3) << 1, codes[:, 21].long())


@pytest.mark.parametrize("width", [2, 3, 4, 8])
@pytest.mark.parametrize("format", ["gptq", "gptq_v2"])
def test_every_zero_point_survives(width, format):
    weight = random_weight(256, 256, f"int{width}", 16, zeros="int", shuffled=True)
    assert len(weight.zeros.unique()) == 1 << width
    back = sailfin.from_tensors(format, weight.to_tensors(format), bits=width, group_size=16)
    assert torch.equal(back.zeros, weight.zeros)
    assert_same_values(back, weight)


@pytest.mark.parametrize(("k", "group_size", "rows"), [(4544, 128, 36), (192, 128, 2), (4096, -1, 1), (4096, 128, 32)])
def test_number_of_groups(k, group_size, rows):
    weight = random_weight(128, k, groups=group_size)
    for format in ("gptq", "awq"):
        tensors = weight.to_tensors(format)
        assert tensors["scales"].shape == (rows, 128)
        assert_same_values(sailfin.from_tensors(format, tensors, bits=4, group_size=group_size), weight)


def test_negative_scales_survive_every_conversion():
    scales = torch.tensor([[0.01, -0.01]]).half().repeat(1, 128)
    weight = sailfin.from_tensors(
        "gptq", {"qweight": words(0x99999999, 16, 256), "scales": scales}, bits=4, group_size=128
    )
    targets = [format for format in FORMATS if not obstacle(weight, format)]
    assert len(targets) == 9
    for planned in (plan(weight, format) for format in targets):
        back = sailfin.from_tensors(planned.format, planned.tensors(), **planned.options)
        assert torch.equal(back.dequantize(), scales.T.float().expand(256, 128))


def test_a_slice_of_an_act_order_layer_keeps_every_scale_row():
    weight = random_weight(16, 256, groups=32, zeros="int", shuffled=True)
    tensors = weight.to_tensors("gptq_v2")
    half = tensors | {"qweight": tensors["qweight"][16:], "g_idx": tensors["g_idx"][128:]}
    part = sailfin.from_tensors("gptq_v2", half, bits=4, group_size=32)
    assert torch.equal(part.dequantize(), weight.dequantize()[:, 128:])
    assert_same_tensors(part.to_tensors("gptq_v2"), half)
