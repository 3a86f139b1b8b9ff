import copy
import pickle
import shutil

import pytest
import torch
import transformers

import sailfin
from sailfin import Checkpoint, CheckpointError, ConversionError, InputError, SailfinError
from sailfin.checkpoint.convert import convert, find_target
from tests.folders import (
    GPTQ,
    K_PROJ,
    SHARDED,
    all_tensors,
    config_of,
    copy_of,
    dense_logits,
    edit_config,
    edit_tensors,
    logits,
    relative_error,
    sample,
    write_dense_model,
)
from tests.weights import assert_same_tensors, random_weight

EXPERTS = {"num_experts_per_tok": 2, "num_local_experts": 4}
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "qwen2": {},
    "gpt2": {},
    "falcon": {},
    "mamba": {},
    "mixtral": EXPERTS,
    "qwen3_moe": {"num_experts_per_tok": 2, "num_experts": 4, "moe_intermediate_size": 64},
}


def quantized_layers(model):
    return {name: module for name, module in model.named_modules() if isinstance(module, sailfin.Linear)}


@pytest.mark.parametrize("family", FAMILIES)
def test_quantize_save_and_reload(family, device, tmp_path):
    source = write_dense_model(tmp_path / "source", family, torch.float32, **FAMILIES[family])
    model = sailfin.load(source, device, quantize="int4")
    assert type(model).__name__ == config_of(source)["architectures"][0] and not model.training
    assert [run.scalar.name for run in model.get_output_embeddings().export().runs] == ["int8"]
    assert {layer.export().runs[0].scalar.name for layer in quantized_layers(model).values()} == {"int4", "int8"}
    assert any(isinstance(module, sailfin.Experts) for module in model.modules()) == (
        family in ("mixtral", "qwen3_moe")
    )
    left = [name for name, p in model.named_parameters() if p.ndim > 1 and p.numel() > 8192]
    assert all("embed" in name or ".w" in name for name in left), left

    model.save_pretrained(tmp_path / "saved")
    assert Checkpoint(tmp_path / "saved").format == "compressed-tensors"
    assert torch.equal(logits(sailfin.load(tmp_path / "saved", device)), logits(model))
    assert relative_error(logits(model), dense_logits(tmp_path / "saved", tmp_path)) < 3e-3


def test_names_that_differ_between_checkpoint_and_model(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        text_config=sizes | {"model_type": "llama", "vocab_size": 256},
        vision_config=sizes | {"model_type": "clip_vision_model", "image_size": 28, "patch_size": 14},
        image_token_index=255,
    )
    transformers.LlavaForConditionalGeneration(config).save_pretrained(tmp_path / "source")
    model = sailfin.load(tmp_path / "source", "cpu", quantize="int8")
    model.save_pretrained(tmp_path / "saved")
    stored = Checkpoint(tmp_path / "saved")
    assert "language_model.model.layers.0.mlp.up_proj" in stored and "multi_modal_projector.linear_1" in stored
    assert set(stored.dense_names) < all_tensors(tmp_path / "source").keys()
    assert torch.equal(logits(sailfin.load(tmp_path / "saved", "cpu")), logits(model))


@pytest.mark.parametrize("to", ["exl2", "eetq", "marlin_legacy", "awq", "gptq"])
def test_folders_of_each_target_load_and_save(to, device, tmp_path):
    sizes = {"hidden_size": 256, "num_key_value_heads": 4, "vocab_size": 300 if to == "exl2" else 256}
    source = write_dense_model(tmp_path / "source", "qwen2", **sizes)
    sailfin.load(source, "cpu", quantize="int4", symmetric=True).save_pretrained(tmp_path / "first")
    convert(Checkpoint(tmp_path / "first"), tmp_path / to, find_target(to), lossy=True)
    model = sailfin.load(tmp_path / to, device)
    assert relative_error(logits(model), dense_logits(tmp_path / to, tmp_path)) < 5e-3
    model.save_pretrained(tmp_path / "saved")
    assert Checkpoint(tmp_path / "saved").format == to
    assert_same_tensors(all_tensors(tmp_path / "saved"), all_tensors(tmp_path / to))


def test_a_dense_expert_among_quantized_ones(tmp_path):
    source = write_dense_model(tmp_path / "source", "mixtral", **EXPERTS)
    sailfin.load(source, "cpu", quantize="int8").save_pretrained(folder := tmp_path / "mixed")
    expert = "model.layers.0.block_sparse_moe.experts.2.w3"
    gone = {name: None for name in all_tensors(folder) if name.startswith(expert)}
    edit_tensors(folder, gone)
    with pytest.raises(CheckpointError, match="does not hold exactly its 4 experts"):
        sailfin.load(folder, "cpu")
    edit_tensors(folder, {f"{expert}.weight": all_tensors(source)[f"{expert}.weight"]})
    model = sailfin.load(folder, "cpu")
    assert relative_error(logits(model), dense_logits(folder, tmp_path)) < 5e-3
    model.save_pretrained(tmp_path / "saved")
    assert_same_tensors(all_tensors(tmp_path / "saved"), all_tensors(folder))


def test_unsupported_experts_are_named(tmp_path, caplog):
    folder = write_dense_model(tmp_path, "llama4_text", intermediate_size_mlp=64, head_dim=32, **EXPERTS)
    sailfin.load(folder, "cpu", quantize="int8")
    assert "stay dense" in caplog.text
    stack = "model.layers.0.feed_forward.experts"
    parts = {f"{stack}.0.up_proj.{part}": t for part, t in random_weight(256, 128).to_tensors("gptq").items()}
    edit_tensors(folder, parts | {f"{stack}.gate_up_proj": None})
    edit_config(folder, quantization_config={"quant_method": "gptq", "bits": 4, "group_size": 128})
    with pytest.raises(CheckpointError, match="not supported for Llama4TextExperts"):
        sailfin.load(folder, "cpu")


@pytest.mark.parametrize("stored", [("lm_head", "model.embed_tokens"), ("model.embed_tokens",), ("lm_head",)])
def test_tied_head(stored, tmp_path):
    table = all_tensors(sample(GPTQ))["model.embed_tokens.weight"]
    folder = copy_of(GPTQ, tmp_path)
    dense = write_dense_model(tmp_path / "dense", hidden_size=256, tie_word_embeddings=True)
    edit_config(folder, tie_word_embeddings=True)
    for path in (folder, dense):
        edit_tensors(
            path, {f"{m}.weight": table.clone() if m in stored else None for m in ("lm_head", "model.embed_tokens")}
        )
    model = sailfin.load(folder, "cpu")
    assert model.lm_head.weight is model.model.embed_tokens.weight and torch.equal(model.lm_head.weight, table)
    model = sailfin.load(dense, "cpu", quantize="int4")
    model.tie_weights()
    assert torch.equal(model.model.embed_tokens.weight, table)
    assert relative_error(model.lm_head.export().dequantize(), table.float()) < 0.02


def test_a_quantized_head_wins_over_a_tie(tmp_path):
    folder = copy_of(SHARDED, tmp_path)
    edit_config(folder, tie_word_embeddings=True)
    assert torch.equal(logits(sailfin.load(folder, "cpu")), logits(sailfin.load(sample(SHARDED), "cpu")))


def test_an_ordinary_model(device, tmp_path):
    model = sailfin.load(folder := copy_of(GPTQ, tmp_path), device, torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    shutil.rmtree(folder)
    ids = torch.arange(3, 9, device=device)[None]
    tokens = model.generate(ids, max_new_tokens=3, min_new_tokens=3, do_sample=False)
    assert tokens[0, -1] == logits(model, tokens[:, :-1])[0, -1].argmax()
    prompt = tokenizer.decode([5, 6])
    [answer] = transformers.pipeline("text-generation", model, tokenizer=tokenizer, device=device)(
        prompt, max_new_tokens=2
    )
    assert answer["generated_text"].startswith(prompt)
    for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(logits(clone), logits(model))
    assert relative_error(logits(copy.deepcopy(model).to("cpu")), logits(model)) < 3e-3


def test_model_code_can_read_a_weight_but_not_change_it():
    layer = sailfin.load(sample("awq-gemm-4bit-g128"), "cpu").get_submodule(K_PROJ)
    assert (layer.weight.dtype, layer.weight.shape, layer.float().weight.dtype) == (
        torch.float16,
        (128, 256),
        torch.float32,
    )
    assert torch.equal(layer.weight + 0, layer.export().dequantize())
    assert torch.equal(layer.bias + 0, layer.export().bias.float())
    for change in (lambda: layer.weight.zero_(), lambda: layer.weight.data.mul_(2)):
        with pytest.raises(InputError, match="in place"):
            change()


@pytest.mark.parametrize("prefix", ["model.norm.", f"{K_PROJ}.", "lm_head.", "model.layers.0.mlp."])
def test_a_weight_that_is_not_stored_is_an_error(prefix, tmp_path):
    folder = copy_of(GPTQ, tmp_path)
    edit_tensors(folder, {name: None for name in all_tensors(folder) if name.startswith(prefix)})
    with pytest.raises(CheckpointError, match=f"lacks {prefix}"):
        sailfin.load(folder, "cpu")


def test_entries_that_are_not_weights_and_zero_biases(tmp_path):
    folder = copy_of(GPTQ, tmp_path)
    inv_freq = "model.layers.0.self_attn.rotary_emb.inv_freq"
    edit_tensors(folder, {f"{K_PROJ}.bias": torch.zeros(128).half(), inv_freq: torch.ones(32)})
    assert torch.equal(logits(sailfin.load(folder, "cpu")), logits(sailfin.load(sample(GPTQ), "cpu")))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"intermediate_size": 512}, r"mlp\.down_proj: the stored matrix is \(256, 384\)"),
        ({"vocab_size": 10**12}, r"lm_head\.weight has shape \(256, 256\)"),
        ({"num_hidden_layers": 2}, r"lacks model\.layers\.1\."),
        ({"num_hidden_layers": 10**9}, "`num_hidden_layers` is 1000000000, and the limit is 4096"),
        ({"attention_bias": True}, "describes a bias, but none is stored"),
        ({"hidden_size": "wide"}, r"config\.json: transformers cannot use this"),
        ({"model_type": "custom", "auto_map": {"AutoConfig": "own.Config"}}, "never runs a checkpoint's own code"),
    ],
)
def test_a_config_that_contradicts_the_tensors(changes, message, tmp_path):
    edit_config(folder := copy_of(GPTQ, tmp_path), **changes)
    with pytest.raises(CheckpointError, match=message):
        sailfin.load(folder, "cpu")


def test_settings_in_a_side_file_are_saved_in_the_config(tmp_path):
    folder = copy_of(GPTQ, tmp_path)
    edit_config(folder, quantization_config=None)
    (folder / "quantize_config.json").write_text('{"wbits": 4, "group_size": 128, "model_file_base_name": "old"}')
    (folder / "model.safetensors").rename(folder / "old.safetensors")
    sailfin.load(folder, "cpu").save_pretrained(tmp_path / "saved")
    settings = config_of(tmp_path / "saved")["quantization_config"]
    assert (settings["quant_method"], settings["bits"]) == ("gptq", 4) and "model_file_base_name" not in settings


def test_saving_refuses_what_the_config_does_not_describe(tmp_path):
    model = sailfin.load(sample(GPTQ), "cpu")
    model.set_submodule(K_PROJ, sailfin.Linear(random_weight(128, 256, "int8")))
    with pytest.raises(SailfinError, match=f"cannot save {K_PROJ}"):
        model.save_pretrained(tmp_path)
    model.set_submodule(K_PROJ, torch.nn.Linear(256, 128))
    with pytest.raises(ConversionError, match=f"cannot save {K_PROJ}"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


def test_quantized_embeddings_are_decoded(tmp_path, caplog):
    folder = copy_of(GPTQ, tmp_path)
    weight = random_weight(256, 256)
    parts = {f"model.embed_tokens.{part}": tensor for part, tensor in weight.to_tensors("gptq").items()}
    edit_tensors(folder, parts | {"model.embed_tokens.weight": None})
    model = sailfin.load(folder, "cpu", torch.float32)
    assert torch.equal(model.model.embed_tokens.weight, weight.dequantize()) and "decoded" in caplog.text
    with pytest.raises(ConversionError, match=r"model\.embed_tokens was decoded"):
        model.save_pretrained(tmp_path / "saved")


def test_options_reach_the_layers():
    layers = quantized_layers(sailfin.load(sample(SHARDED), "cpu", activations="int8"))
    assert layers.pop("lm_head").mode.activations is None
    assert {layer.mode.activations for layer in layers.values()} == {"int8"}
    layers = quantized_layers(sailfin.load(sample(SHARDED), "cpu", batch_invariant=True))
    assert {layer.mode.batch_invariant for layer in layers.values()} == {True}


def test_a_dense_model_stays_dense(tmp_path):
    source = write_dense_model(tmp_path / "source")
    model = sailfin.load(source, "cpu")
    model.save_pretrained(tmp_path / "saved")
    assert not quantized_layers(model) and "quantization_config" not in config_of(tmp_path / "saved")
    assert_same_tensors(all_tensors(tmp_path / "saved"), all_tensors(source))
    with pytest.raises(InputError, match="apply to quantized layers"):
        sailfin.load(source, "cpu", activations="fp8")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "gpu"}, "not a device"),
        ({"device": "cuda:99"}, "no device cuda:99"),
        ({"dtype": torch.int8}, "dtype must be"),
        ({"quantize": "int9"}, "unknown scheme"),
        ({"quantize": "int4"}, "already quantized"),
        ({"activations": "fp4"}, "fp8 or int8"),
        ({"group_size": 64}, "only together with a scheme"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(SailfinError, match=message):
        sailfin.load(sample(GPTQ), **options)
