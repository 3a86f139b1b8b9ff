import pytest
import torch

import sailfin
from sailfin import ConversionError, WeightError
from sailfin.formats.exl2 import load_time_tensors
from tests.formats.vectors import FOLDER, each_vector, load, pick
from tests.weights import assert_same_tensors, random_weight

ON_DISK = ("q_weight", "q_scale", "q_scale_max", "q_groups", "q_invperm")


@each_vector("exl2/*")
@pytest.mark.parametrize("shuffled", [False, True])
def test_vectors(path, shuffled, device):
    tensors, meta = load(path, device)
    n, disk = meta["N"], pick(tensors, *ON_DISK)
    loaded = disk | {"q_weight": tensors["q_weight_shuffled"]}
    weight = sailfin.from_tensors("exl2", loaded if shuffled else disk, out_features=n, shuffled=shuffled)
    assert torch.equal(torch.cat([run.unpacked() for run in weight.runs], 1).T, tensors["codes"])
    assert torch.equal(weight.scales.T, tensors["scale_codes"])
    assert torch.equal(weight.group_scales().T, tensors["scales"][:, :n].float())
    assert torch.equal(weight.to("cpu").dequantize(torch.float16).T, tensors["dense"][:, :n].cpu())
    assert_same_tensors(weight.to_tensors("exl2"), disk)
    assert_same_tensors(weight.to_tensors("exl2", shuffled=True), loaded)
    loaded |= pick(tensors, "q_perm", "q_group_map") | {"q_scale_max": tensors["q_scale_max_loaded"]}
    assert_same_tensors(load_time_tensors(weight), loaded)


def test_scale_codes_are_found_again():
    tensors, _ = load(FOLDER / "exl2" / "b4.safetensors", "cpu")
    whole = sailfin.from_tensors("exl2", pick(tensors, *ON_DISK))
    # Few outputs, so that most groups lack the largest code.
    for weight in (whole, *(whole.shard(0, rank, 8) for rank in range(8))):
        plain = sailfin.from_tensors("gptq", weight.to_tensors("gptq"), bits=4, group_size=128)
        back = sailfin.from_tensors("exl2", plain.to_tensors("exl2"), out_features=weight.shape[0])
        assert torch.equal(back.dequantize(), weight.dequantize())


def test_other_scales_need_lossy():
    weight = sailfin.quantize(torch.randn(32, 128), "int4", 64, symmetric=True)
    with pytest.raises(ConversionError, match="16 fixed fractions"):
        weight.to_tensors("exl2")
    rounded = sailfin.from_tensors("exl2", weight.to_tensors("exl2", lossy=True)).dequantize()
    assert (rounded - weight.dequantize()).norm() < 0.06 * rounded.norm()
    with pytest.raises(ConversionError, match="no sign"):
        random_weight(32, 128).to_tensors("exl2", lossy=True)


@pytest.mark.parametrize(
    ("groups", "reason"),
    [
        ([4, 0, 7, 16], "width of group 1"),
        ([4, 0, 4, 40], "rows 0 to 40 of 32"),
        ([4, 0, 4, 15], "not a multiple of 32"),
        ([4, 4, 4, 16], "starting at row 0"),
        ([4, 0, 8, 16], "never increase"),
        ([4, 0, 4], "pairs"),
    ],
)
def test_bad_groups(groups, reason):
    tensors, _ = load(FOLDER / "exl2" / "b4.safetensors", "cpu")
    with pytest.raises(WeightError, match=reason):
        sailfin.from_tensors("exl2", pick(tensors, *ON_DISK) | {"q_groups": torch.tensor(groups, dtype=torch.int16)})
