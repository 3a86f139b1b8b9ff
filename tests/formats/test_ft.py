import pytest
import torch

import sailfin
from sailfin import ConversionError, WeightError
from sailfin.formats.ft import symmetric_quantize
from tests.formats.vectors import each_vector, load
from tests.weights import assert_same_tensors, random_weight

NAMES = {None: "unprocessed", 70: "processed_sm70", 75: "processed_sm75", 80: "processed_sm80"}


@each_vector("ft/*")
def test_vectors(path, device):
    tensors, meta = load(path, device)
    scales = tensors.get("scales", torch.ones(meta["N"], device=device))
    forms = {arch: {"weight": tensors[name], "weight_scales": scales} for arch, name in NAMES.items()}
    weights = [sailfin.from_tensors("ft", form, bits=meta["bits"], arch=arch) for arch, form in forms.items()]
    if meta["kind"] == "quantize":
        weights.append(symmetric_quantize(tensors["weight"], meta["bits"], meta["scale_dtype"]))
    for weight in weights:
        if "dense" in tensors:
            assert torch.equal(weight.dequantize(scales.dtype).mT, tensors["dense"])
        for arch, form in forms.items():
            assert_same_tensors(weight.to_tensors("ft", arch=arch), form)


@pytest.mark.parametrize(("n", "arch"), [(6, None), (8, 70)])
def test_plain_layouts_take_any_number_of_inputs(n, arch):
    weight = random_weight(n, 13, groups=-1)
    tensors = weight.to_tensors("ft", arch=arch)
    assert tensors["weight"].shape == (13, n // 2)
    assert torch.equal(sailfin.from_tensors("ft", tensors, bits=4, arch=arch).dequantize(), weight.dequantize())


def test_refuses_what_the_original_gets_wrong():
    with pytest.raises(ConversionError, match="multiple of 64 inputs, not 96"):
        random_weight(64, 96, "int8", groups=-1).to_tensors("ft")
    with pytest.raises(WeightError, match="arch must be"):
        random_weight(64, 64, "int8", groups=-1).to_tensors("ft", arch=90)
    with pytest.raises(WeightError, match="NaN"):
        symmetric_quantize(torch.full((64, 64), torch.nan), 8)
