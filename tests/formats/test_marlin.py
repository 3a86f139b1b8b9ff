import pytest
import torch

import sailfin
from sailfin import ConversionError, WeightError
from sailfin.formats import marlin
from tests.formats.vectors import FOLDER, each_vector, load, pick
from tests.weights import assert_same_tensors, random_weight


def marlin_tensors(tensors):
    return {name.removeprefix("marlin_"): tensor for name, tensor in tensors.items() if name.startswith("marlin_")}


def read_marlin(tensors, meta, scheme):
    options = {"group_size": meta["group_size"], "shape": (meta["N"], meta["K"]), "dtype": meta["dtype"]}
    return sailfin.from_tensors("marlin", marlin_tensors(tensors), scheme=scheme, **options)


@each_vector("marlin/gptq*", "marlin/awq*")
def test_integer_vectors(path, device):
    tensors, meta = load(path, device)
    kind, source = meta["kind"], pick(tensors, "qweight", "qzeros", "scales", "g_idx", "bias")
    weight = sailfin.from_tensors(kind, source, bits=meta["bits"], group_size=meta["group_size"])
    assert torch.equal(weight.dequantize(meta["dtype"]).T, tensors["dense"])
    if meta.get("stable_perm", 1):
        assert_same_tensors(weight.to_tensors("marlin"), marlin_tensors(tensors))

    back = read_marlin(tensors, meta, f"int{meta['bits']}")
    assert torch.equal(back.dequantize(), weight.dequantize())
    assert_same_tensors(pick(back.to_tensors(kind), *source), source)
    assert_same_tensors(back.to_tensors("marlin"), weight.to_tensors("marlin"))


@each_vector("marlin/gptq*", "marlin/awq*")
def test_engine_functions(path, device):
    tensors, meta = load(path, device)
    k, n, width, pad = meta["padded_K"], meta["padded_N"], meta["bits"], sailfin.bits.pad
    groups = len(tensors["marlin_scales"])
    made = {
        "scales": marlin.marlin_permute_scales(pad(tensors["scales"], groups, n), k, n, k // groups),
        "bias": marlin.marlin_permute_bias(pad(tensors["bias"][None], 1, n)[0]),
    }
    if meta["kind"] == "gptq":
        perm = tensors.get("marlin_perm", torch.empty(0, dtype=torch.int32, device=device))
        made["qweight"] = marlin.gptq_marlin_repack(pad(tensors["qweight"], k * width // 32, n), perm, k, n, width)
    else:
        made["qweight"] = marlin.awq_marlin_repack(pad(tensors["qweight"], k, n * width // 32), k, n, width)
        zeros = pad(tensors["qzeros"], groups, n * width // 32)
        made["zeros"] = marlin.awq_to_marlin_zero_points(zeros, groups, n, width)
    assert_same_tensors(made, pick(marlin_tensors(tensors), *made))


@each_vector("marlin/fp8*", "marlin/mx*", "marlin/nv*")
def test_float_vectors(path, device):
    tensors, meta = load(path, device)
    kind, source = meta["kind"], pick(tensors, "weight", "weight_scale", "global_scale", "bias")
    options = {"block_size": (128, 128)} if meta.get("scale_mode") == "block" else {}
    weight = sailfin.from_tensors(kind, source, **options)
    # Marlin's FP8 scales are 16-bit, and these files have float32 ones.
    lossy = kind == "fp8" or not meta["lossless"]
    assert_same_tensors(weight.to_tensors("marlin", lossy, dtype=meta["dtype"]), marlin_tensors(tensors))
    if lossy:
        with pytest.raises(ConversionError, match="scales"):
            weight.to_tensors("marlin", dtype=meta["dtype"])
    if kind != "fp8":
        assert torch.equal(weight.dequantize().T, tensors["dense"])
    written = weight.to_tensors(kind)
    assert_same_tensors({name: tensor.view(source[name].dtype) for name, tensor in written.items()}, source)

    back = read_marlin(tensors, meta, kind)
    assert torch.equal(back.dequantize().T, tensors["dense"]) == bool(meta["lossless"])
    assert torch.equal(back.to_tensors(kind, **options)["weight"].view(torch.uint8), source["weight"])
    assert_same_tensors(back.to_tensors("marlin", dtype=meta["dtype"]), marlin_tensors(tensors))


@each_vector("marlin/legacy*")
def test_legacy_vectors(path, device):
    tensors, meta = load(path, device)
    source, legacy = pick(tensors, "qweight", "scales", "bias"), pick(tensors, "B", "s", "bias")
    weight = sailfin.from_tensors("gptq", source, bits=4, group_size=meta["group_size"])
    assert_same_tensors(weight.to_tensors("marlin_legacy"), legacy)
    back = sailfin.from_tensors("marlin_legacy", legacy, group_size=meta["group_size"])
    assert torch.equal(back.dequantize(torch.float16).T, tensors["dense"])
    assert_same_tensors(pick(back.to_tensors("gptq"), *source), source)


def test_padding_table():
    tensors, _ = load(FOLDER / "marlin" / "padding_table.safetensors", "cpu")
    padded = [list(marlin.marlin_padded_nk(*row)) for row in tensors["n_k_group"].tolist()]
    assert padded == tensors["padded_n_k"].tolist()


def test_float_zero_points_are_ordered_like_grouped_scales():
    weight = random_weight(64, 256, groups=128, zeros="float")
    tensors = weight.to_tensors("marlin")
    position = torch.arange(64)
    assert torch.equal(tensors["zeros"], weight.zeros.T.repeat_interleave(2, 0)[:, position // 8 + 8 * (position % 8)])
    back = sailfin.from_tensors("marlin", tensors, scheme="int4", group_size=64)
    assert torch.equal(back.dequantize(), weight.dequantize())


@pytest.mark.parametrize(
    ("weight", "options", "reason"),
    [
        ({"n": 72, "k": 128, "groups": 32, "shuffled": True}, {}, "cannot pad an act-order"),
        ({"n": 64, "k": 128, "groups": 32, "shuffled": True, "zeros": "int"}, {}, "only for symmetric"),
        ({"n": 64, "k": 128, "groups": 16}, {}, "groups of 16"),
        ({"n": 64, "k": 128, "groups": 32, "zeros": "float"}, {}, "float zero points only"),
        ({"n": 64, "k": 128}, {"dtype": torch.bfloat16}, "bfloat16 does not hold its scales"),
        ({"n": 64, "k": 128, "scalar": "int3"}, {}, "bits=4 widens"),
    ],
)
def test_refuses_what_the_kernel_lacks(weight, options, reason):
    with pytest.raises(ConversionError, match=reason):
        random_weight(**weight).to_tensors("marlin", **options)


def test_fp8_scale_that_would_overflow_is_refused():
    weight = sailfin.quantize(torch.full((64, 128), 448.0 * 256), "fp8")
    with pytest.raises(ConversionError, match="under 256"):
        weight.to_tensors("marlin", lossy=True)


def test_engine_functions_check_their_arguments():
    words, none = torch.zeros(4, 64, dtype=torch.int32), torch.empty(0)
    for call, reason in [
        (lambda: marlin.gptq_marlin_repack(words, none, 64, 64, 4), "b_q_weight must be"),
        (lambda: marlin.gptq_marlin_repack(words, none, 32, 72, 4), "multiples of 16 and 64"),
        (lambda: marlin.gptq_marlin_repack(words, none, 32, 64, 3), "num_bits"),
        (lambda: marlin.gptq_marlin_repack(words, torch.arange(32) + 1, 32, 64, 4), "perm"),
        (lambda: marlin.awq_marlin_repack(words, 32, 64, 4), "b_q_weight must be"),
        (lambda: marlin.marlin_permute_scales(torch.ones(2, 32), 64, 32, 32), "multiple of 64"),
        (lambda: marlin.marlin_permute_bias(torch.ones(40)), "multiple of 32"),
    ]:
        with pytest.raises(WeightError, match=reason):
            call()
