"""`device_map`."""

import copy

import pytest
import torch
import transformers

import sailfin
from sailfin import InputError
from sailfin.integrations.transformers import devices
from tests.folders import GPTQ, logits, relative_error, sample, write_dense_model


def answer(model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(sample(GPTQ))
    pipeline = transformers.pipeline("text-generation", model, tokenizer=tokenizer)
    return pipeline(tokenizer.decode([5, 6]), max_new_tokens=4, do_sample=False)[0]["generated_text"]


@pytest.mark.parametrize("form", [lambda d: d, lambda d: {"": d}, lambda d: {"model": d, "lm_head": torch.device(d)}])
def test_one_device_in_any_spelling(form, device):
    model, plain = sailfin.load(sample(GPTQ), device_map=form(device)), sailfin.load(sample(GPTQ), device)
    assert model.device.type == device and torch.equal(logits(model), logits(plain))


def test_a_strategy_and_a_pipeline():
    pytest.importorskip("accelerate")
    model, plain = sailfin.load(sample(GPTQ), device_map="auto"), sailfin.load(sample(GPTQ))
    assert model.hf_device_map and torch.equal(logits(model), logits(plain)) and answer(model) == answer(plain)
    with pytest.raises(InputError, match=r"does not fit .* offloading to disk"):
        sailfin.load(sample(GPTQ), device_map="auto", max_memory={"cpu": "100KB"})


def test_a_strategy_counts_quantized_sizes(tmp_path):
    pytest.importorskip("accelerate")
    folder = write_dense_model(tmp_path, num_hidden_layers=8)
    limit = {"cpu": (folder / "model.safetensors").stat().st_size * 3 // 5}
    assert sailfin.load(folder, quantize="int4", device_map="sequential", max_memory=limit).hf_device_map == {"": "cpu"}
    with pytest.raises(InputError, match="does not fit"):
        sailfin.load(folder, quantize="int8", device_map="sequential", max_memory=limit)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "device_map",
    [
        {"": 0, "model.layers.1": "cpu"},
        {"": "cpu", "model.layers": 0},
        {"": 0, "model.layers.0.mlp.experts": "cpu", "model.layers.1.self_attn.q_proj": "cpu"},
        "auto",
    ],
)
def test_each_part_runs_where_it_lies(device_map, tmp_path):
    if device_map == "auto":
        pytest.importorskip("accelerate")
    # accelerate keeps a layer's worth of the GPU free, so only a third layer can be the one that does not fit.
    layers, limits = (3, {0: "1000KB", "cpu": "1GB"}) if device_map == "auto" else (2, None)
    sizes = {"num_local_experts": 4, "num_hidden_layers": layers, "tie_word_embeddings": True}
    folder = write_dense_model(tmp_path / "source", "mixtral", torch.float32, **sizes)
    model = sailfin.load(folder, quantize="int4", device_map=device_map, max_memory=limits)
    plain = sailfin.load(folder, "cpu", quantize="int4")
    wanted = logits(plain)  # A pipeline moves a model that has no map to the GPU.
    assert {buffer.device.type for name, buffer in model.named_buffers() if "packed" in name} == {"cpu", "cuda"}
    assert relative_error(logits(model), wanted) < 3e-3 and answer(model) == answer(plain)
    on_cpu = logits(copy.deepcopy(model).to("cpu"))
    assert relative_error(on_cpu, wanted) < 3e-3
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(sailfin.load(tmp_path / "saved", "cpu")), on_cpu)


def test_tensors_cross_between_parts_without_a_second_device():
    """The meta device stands in: it takes tensors from the CPU and refuses to mix with them."""
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Linear(4, 2)))
    placed = {"": torch.device("meta")} | {"1.1": torch.device("meta", 1)}
    assert [path for path, _ in devices._units(model, "", placed)] == ["0", "1.0", "1.1"]
    cache = transformers.DynamicCache()
    args, kwargs = devices._moved(((torch.ones(2),), {"pair": (torch.ones(2), 3), "cache": cache}), model.to("meta"))
    assert args[0].is_meta and kwargs["pair"][0].is_meta and kwargs["cache"] is cache


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device_map": {"": "cpu", "lm_head": "disk"}}, "offloading to disk is not supported"),
        ({"device_map": {"": "cpu", "model.layers.7": "cpu"}}, "'model.layers.7', which is no module"),
        ({"device_map": {"model": "cpu"}}, "no device for lm_head"),
        ({"device_map": {}}, "no device for"),
        ({"device_map": {"": 99}}, "no device cuda:99"),
        ({"device_map": "fastest"}, "not a device"),
        ({"device_map": "auto", "device": "cpu"}, "cannot be combined"),
        ({"max_memory": {"cpu": "1GB"}}, "max_memory applies only"),
    ],
)
def test_bad_maps_name_their_cause(options, message):
    with pytest.raises(InputError, match=message):
        sailfin.load(sample(GPTQ), **options)
