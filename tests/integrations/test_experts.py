"""Models with experts."""

import copy
import pickle
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

import sailfin
from sailfin import Checkpoint, ConversionError, Experts, Gate, WeightError
from sailfin.integrations.transformers.layers import LoopedExperts
from tests.folders import (
    SAMPLE_ROOT,
    all_tensors,
    dense_logits,
    logits,
    quantized_experts,
    relative_error,
    sample,
    write_dense_model,
)
from tests.weights import assert_same_tensors, random_weight

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True, "meta": {"quantizer": "gptqmodel"}}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4"}
FP8 = {"quant_method": "fp8"}
BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def experts_of(model):
    return model.model.layers[0].mlp.experts


def gptq(module, n, k):
    """Gate and up share an expert's act-order. One expert has no zero points, and one no act-order."""
    expert = int(module.split(".")[-2])
    weight = random_weight(n, k, groups=32, zeros="int" if expert else None)
    order = torch.randperm(k, generator=torch.Generator().manual_seed(expert)).int()
    return replace(weight, order=None if expert == 1 else order.view(-1, 32).sort().values.flatten())


def nvfp4(module, n, k):
    return sailfin.quantize(torch.randn(n, k) * 0.05, "nvfp4")


def fp8(groups, block_rows):
    return lambda module, n, k: random_weight(
        n, k, "e4m3", groups, block_rows=block_rows or n, scale_dtype=torch.float32
    )


def check_logits_and_saving(folder, device, tmp_path, kind):
    model = sailfin.load(folder, device, torch.float32)
    assert isinstance(experts_of(model), kind)
    assert relative_error(logits(model), dense_logits(folder, tmp_path)) < 3e-3
    model.save_pretrained(tmp_path / "saved")
    assert_same_tensors(all_tensors(tmp_path / "saved"), all_tensors(folder))


@pytest.mark.parametrize(
    ("family", "settings", "make"),
    [
        ("qwen3_moe", GPTQ, gptq),
        ("mixtral", GPTQ, gptq),
        ("qwen3_moe", NVFP4, nvfp4),
        ("qwen3_moe", FP8, fp8(-1, None)),
        ("qwen3_moe", BLOCKS, fp8(128, 128)),
    ],
)
def test_experts_that_are_stored_apart_join_and_part_again(family, settings, make, device, tmp_path):
    check_logits_and_saving(quantized_experts(tmp_path / "source", family, settings, make), device, tmp_path, Experts)


@pytest.mark.parametrize("odd", [{"scalar": "int8"}, {"groups": 32, "shuffled": True}, {"groups": 32, "bias": True}])
def test_one_odd_matrix_leaves_a_layer_for_each(odd, device, tmp_path):
    def make(module, n, k):
        weight = random_weight(n, k, **odd) if module.endswith("2.up_proj") else gptq(module, n, k)
        return weight if weight.bias is None else replace(weight, bias=weight.bias * 0)

    rule = {r"+:.*2\.up_proj": {"bits": 8, "group_size": 128}} if "scalar" in odd else {}
    folder = quantized_experts(tmp_path / "source", "qwen3_moe", GPTQ | {"dynamic": rule}, make)
    model = sailfin.load(folder, device, torch.float32)
    assert isinstance(experts_of(model), LoopedExperts)
    model.save_pretrained(tmp_path / "saved")
    assert Checkpoint(tmp_path / "saved").keys() == Checkpoint(folder).keys()
    assert torch.equal(logits(sailfin.load(tmp_path / "saved", device)), logits(model))


@pytest.mark.parametrize(
    ("activation", "gate"),
    [("gelu_pytorch_tanh", Gate("gelu_tanh")), ("quick_gelu", Gate("silu", 1.702)), ("relu2", None)],
)
def test_the_gate_is_found_by_what_it_computes(activation, gate, tmp_path):
    folder = quantized_experts(tmp_path / "source", "mixtral", GPTQ, gptq, hidden_act=activation)
    check_logits_and_saving(folder, "cpu", tmp_path, Experts if gate else LoopedExperts)
    assert gate is None or experts_of(sailfin.load(folder, "cpu")).gate_up.mode.gate == gate


def test_a_dense_stack_is_quantized_expert_by_expert(device, tmp_path):
    sizes = {"head_dim": 32, "num_local_experts": 2, "num_experts_per_tok": 2}
    source = write_dense_model(tmp_path / "source", "gpt_oss", torch.float32, **sizes)
    model = sailfin.load(source, device, quantize="int8")
    assert experts_of(model).gate_up.mode.gate == Gate("silu", 1.702, 7, 1)
    assert relative_error(logits(model), logits(sailfin.load(source, "cpu"))) < 0.03
    with pytest.raises(ConversionError, match=r"cannot save .*experts\.down_proj"):
        model.save_pretrained(tmp_path / "saved")


@pytest.mark.parametrize("family", ["gpt_oss", "mixtral"])
def test_states_and_pickles_with_a_layer_for_each_expert_open(family, device, tmp_path):
    folder = sample("gptoss-mxfp4") if family == "gpt_oss" else quantized_experts(tmp_path / "a", family, GPTQ, gptq)
    model = sailfin.load(folder, device, torch.float32)
    looped = pickle.loads(pickle.dumps(sailfin.load(folder, device, torch.float32, separate_experts=True)))
    state, emptied = looped.state_dict(), copy.deepcopy(model)
    assert "model.layers.0.mlp.experts.first.1.0.header" in state
    experts_of(emptied).to("meta").to_empty(device=device)
    emptied.load_state_dict(state)
    assert_same_tensors(emptied.state_dict(), model.state_dict())
    assert torch.equal(logits(emptied), logits(model)) and relative_error(logits(looped), logits(model)) < 3e-3
    looped.save_pretrained(tmp_path / "looped")
    model.save_pretrained(tmp_path / "stacked")
    assert_same_tensors(all_tensors(tmp_path / "looped"), all_tensors(tmp_path / "stacked"))
    with pytest.raises(WeightError, match=r"mlp\.experts: .*lacks 'header'"):
        emptied.load_state_dict({name: tensor for name, tensor in state.items() if ".first.0.0." not in name})


@pytest.mark.parametrize("separate", [False, True])
def test_the_first_releases_state_of_experts_loads(separate, tmp_path):
    stored = load_file(SAMPLE_ROOT.parent / "state" / "separate_experts.safetensors")
    *arguments, y = map(stored.pop, ("x", "ids", "weights", "y"))
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_local_experts": 2}
    model = sailfin.load(
        write_dense_model(tmp_path, "mixtral", **sizes), "cpu", None, "int4", separate_experts=separate
    )
    experts_of(model).load_state_dict(stored)
    assert relative_error(experts_of(model)(*arguments), y) < 1e-3


def test_generating_copying_and_replacing(device, tmp_path):
    model = sailfin.load(sample("gptoss-mxfp4"), device, torch.float32)
    tokens = model.generate(
        torch.arange(3, 9, device=device)[None], max_new_tokens=3, min_new_tokens=3, do_sample=False
    )
    assert tokens[0, -1] == logits(model, tokens[:, :-1])[0, -1].argmax()
    assert torch.equal(logits(pickle.loads(pickle.dumps(model))), logits(model))
    model.model.layers[0].mlp.experts = torch.nn.Identity()
    with pytest.raises(ConversionError, match="has been replaced"):
        model.save_pretrained(tmp_path)


def test_batch_invariance_takes_separate_layers():
    model = sailfin.load(sample("gptoss-mxfp4"), "cpu", torch.float32, batch_invariant=True)
    x, ids, weights = torch.randn(40, model.config.hidden_size), torch.randint(2, (40, 2)), torch.rand(40, 2)
    assert torch.equal(experts_of(model)(x, ids, weights)[5:6], experts_of(model)(x[5:6], ids[5:6], weights[5:6]))
