import copy
from functools import partial

import pytest
import torch

import sailfin
from tests.folders import GPTQ, SHARDED, logits, relative_error, sample, write_dense_model
from tests.weights import experts_reference

peft = pytest.importorskip("peft")
IDS = torch.arange(3, 35).view(2, 16)
MOE = {"num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "initializer_range": 0.1}


def adapted(model, **options):
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "target_modules": "all-linear"} | options))


def dense_experts(*arguments):
    return experts_reference(*arguments).float()


def dense_twin(model):
    twin = copy.deepcopy(model)
    for name, layer in model.named_modules():
        if isinstance(layer, sailfin.Linear):
            weight = layer.export()
            dense = torch.nn.Linear(layer.in_features, layer.out_features, weight.bias is not None)
            dense.weight.data = weight.dequantize()
            if weight.bias is not None:
                dense.bias.data = weight.bias.float()
            twin.set_submodule(name, dense)
        elif isinstance(layer, sailfin.Experts):
            twin.get_submodule(name).forward = partial(dense_experts, *layer.export(), layer.gate_up.mode.gate)
    return twin


def loss_of(model):
    ids = IDS.to(model.device)
    return model(input_ids=ids, labels=ids).loss


def gradients(model):
    loss_of(model).backward()
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        (GPTQ, {}),
        (GPTQ, {"use_dora": True}),
        (SHARDED, {"target_modules": ["q_proj", "lm_head"]}),
        ("awq-gemm-4bit-g128", {"target_modules": None}),
        ("ct-mixed-w4-w8-fp8-h192", {}),
        ("gptoss-mxfp4", {}),
    ],
)
def test_gradients_match_the_dense_model(name, options, device):
    model = sailfin.load(sample(name), device, torch.float32)
    wanted = gradients(adapted(dense_twin(model), init_lora_weights=False, **options))
    actual = gradients(adapted(model, init_lora_weights=False, **options))
    assert actual.keys() == wanted.keys() and actual
    for key, gradient in wanted.items():
        assert (gradient is None and actual[key] is None) or relative_error(actual[key], gradient) < 1e-2, key


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "v_proj"]])
def test_gradients_pass_through_experts_and_their_routing(family, targets, device, tmp_path):
    model = sailfin.load(write_dense_model(tmp_path, family, torch.float32, **MOE), device, quantize="int4")
    wanted = gradients(adapted(dense_twin(model), init_lora_weights=False, target_modules=targets))
    actual = gradients(adapted(model, init_lora_weights=False, target_modules=targets))
    assert actual.keys() == wanted.keys() and any("q_proj" in key for key in actual)
    assert max(relative_error(actual[key], gradient) for key, gradient in wanted.items()) < 1e-2


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_adapters_on_separate_experts_train_and_reload(family, tmp_path):
    folder = write_dense_model(tmp_path / "dense", family, torch.float32, **MOE)
    load = partial(sailfin.load, folder, "cpu", quantize="int4")
    model = load(separate_experts=True)
    names = [name for name, layer in model.model.named_modules(prefix="model") if isinstance(layer, sailfin.Linear)]
    wanted = gradients(adapted(dense_twin(model), init_lora_weights=False, target_modules=names))
    actual = gradients(model := adapted(model, init_lora_weights=False, target_modules=names))
    assert any(".experts." in key and gradient is not None for key, gradient in actual.items())
    assert max(relative_error(actual[key], each) for key, each in wanted.items() if each is not None) < 1e-2

    model.save_pretrained(saved := tmp_path / "adapter")
    assert torch.equal(logits(peft.PeftModel.from_pretrained(load(separate_experts=True), saved)), logits(model))
    with pytest.raises(sailfin.InputError, match="separate_experts=True"):
        peft.PeftModel.from_pretrained(load(), saved)


@pytest.mark.parametrize("separate", [False, True])
def test_an_adapter_for_dense_experts_is_refused(separate, tmp_path):
    folder = write_dense_model(tmp_path / "dense", "mixtral", torch.float32, **MOE)
    adapted(sailfin.load(folder, "cpu")).save_pretrained(saved := tmp_path / "adapter")
    for attach in (peft.PeftModel.from_pretrained, lambda model, path: model.load_adapter(path)):
        with pytest.raises(sailfin.InputError, match=r"mlp\.experts\..* no place in quantized experts"):
            attach(sailfin.load(folder, "cpu", quantize="int4", separate_experts=separate), str(saved))


def test_checkpointed_activations_give_the_same_gradients():
    plain, saving = (sailfin.load(sample(GPTQ), "cpu", torch.float32).train() for _ in range(2))
    saving.gradient_checkpointing_enable()
    wanted, actual = (gradients(adapted(model, init_lora_weights=False)) for model in (plain, saving))
    torch.testing.assert_close(actual, wanted)


def test_no_dense_weight_is_kept_for_the_backward_pass():
    model = adapted(sailfin.load(sample(GPTQ), "cpu", torch.float32))
    layers = [layer for layer in model.modules() if isinstance(layer, sailfin.Linear)]
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.shape), lambda _: None):
        model.get_base_model().model(IDS[:1, :3])
    assert kept and not {shape.numel() for shape in kept} & {layer.in_features * layer.out_features for layer in layers}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_trainer_lowers_the_loss_and_the_adapter_reloads(tmp_path, dtype):
    from transformers import Trainer, TrainingArguments

    folder = write_dense_model(tmp_path / "dense")
    model = adapted(sailfin.load(folder, "cpu", dtype, "int4"), task_type="CAUSAL_LM")
    before, untrained = loss_of(model).item(), logits(model)
    arguments = TrainingArguments(tmp_path / "run", max_steps=8, learning_rate=1e-2, use_cpu=True, report_to=[])
    Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in IDS]).train()
    assert loss_of(model.eval()).item() < before - 0.3

    saved = tmp_path / "run" / "checkpoint-8"
    assert torch.equal(
        logits(peft.PeftModel.from_pretrained(sailfin.load(folder, "cpu", dtype, "int4"), saved)), logits(model)
    )
    direct = sailfin.load(folder, "cpu", dtype, "int4")
    direct.load_adapter(str(saved))
    assert relative_error(logits(direct), logits(model)) < 2e-2
    with model.disable_adapter():
        assert torch.equal(logits(model), untrained)


def test_an_adapter_merges_into_the_dense_model(tmp_path):
    from transformers import AutoModelForCausalLM

    from sailfin.cli import main

    model = adapted(sailfin.load(sample(GPTQ), "cpu", torch.float32), init_lora_weights=False)
    model.save_pretrained(tmp_path / "adapter")
    with pytest.raises(SystemExit, match="0"):
        main(["convert", str(sample(GPTQ)), str(tmp_path / "dense"), "--to", "dense"])
    dense = AutoModelForCausalLM.from_pretrained(tmp_path / "dense", dtype=torch.float32)
    merged = peft.PeftModel.from_pretrained(dense, tmp_path / "adapter").merge_and_unload()
    assert relative_error(logits(merged), logits(model)) < 2e-3


@pytest.mark.parametrize("safe", [False, True])
@pytest.mark.parametrize("dora", [False, True])
def test_merging_is_refused_and_changes_nothing(safe, dora):
    model = adapted(sailfin.load(sample(GPTQ), "cpu"), init_lora_weights=False, use_dora=dora)
    before = logits(model)
    with pytest.raises(sailfin.InputError, match="To merge an adapter"):
        model.merge_and_unload(safe_merge=safe)
    assert torch.equal(logits(model), before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"init_lora_weights": "pissa"}, "PiSSA"),
        ({"init_lora_weights": "olora"}, "OLoRA"),
        ({"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"target_modules": ["q_proj"], "modules_to_save": ["mlp"]}, "modules_to_save"),
    ],
)
def test_options_that_would_change_a_quantized_weight_are_refused(options, message):
    with pytest.raises(sailfin.InputError, match=message):
        adapted(sailfin.load(sample(SHARDED), "cpu"), **options)


def test_dense_modules_train_in_full():
    model = adapted(sailfin.load(sample(SHARDED), "cpu", torch.float32), modules_to_save=["embed_tokens"])
    assert any("embed_tokens" in name and gradient.any() for name, gradient in gradients(model).items())


def test_a_quantized_weight_cannot_ask_for_a_gradient():
    weight = sailfin.load(sample(SHARDED), "cpu").lm_head.weight
    with pytest.raises(sailfin.InputError, match="trained"):
        weight.requires_grad_()
    assert not weight.requires_grad_(False).requires_grad
