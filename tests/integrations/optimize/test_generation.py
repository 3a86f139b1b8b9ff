import copy
import functools
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AttentionInterface, DynamicCache, GenerationConfig, pipeline

import sailfin
from sailfin.integrations.transformers.conversation import read_tokenizer
from sailfin.integrations.transformers.optimize import blocks, context, graphs
from sailfin.integrations.transformers.optimize.generation import CACHE
from tests import folders
from tests.integrations.optimize.models import (
    KNOWN,
    OTHERS,
    assert_close,
    assert_generates_alike,
    generate,
    pair,
    prompts,
    tiny,
)


@pytest.fixture
def little_room(monkeypatch):
    monkeypatch.setattr(context, "ROOM_IN_SEQUENCE", 5)
    monkeypatch.setattr(context, "LEAST_ROOM", 5)


class MockGraph:
    def __init__(self, step):
        self.step, self.results = step, []

    def start(self):
        assert not self.results
        self.results.append(self.step())

    def finish(self):
        return self.results.pop()


@pytest.fixture
def mock_graphs(device, monkeypatch):
    """On the CPU, a graph is its step run again."""
    if device == "cpu":
        monkeypatch.setattr(graphs, "DEVICE_TYPES", ("cpu",))
        monkeypatch.setattr(graphs.Lane, "__init__", lambda self, device: setattr(self, "_device", device))
        monkeypatch.setattr(graphs.Lane, "capture", lambda self, step: MockGraph(step))


def test_every_known_family_is_tested():
    assert {type(tiny(name, quantize=None)).__name__ for name in KNOWN} == blocks.FAMILIES.keys()


@pytest.mark.parametrize("model_type", KNOWN)
def test_known_families_step_on_blocks(model_type, device, counts, little_room):
    expected, found = assert_generates_alike(*pair(model_type, device), max_new_tokens=14)
    assert (counts["steps"], counts["contexts"]) == (13, 3)
    assert counts["graphs"] == 3 * (device == "cuda") or "moe" in model_type or model_type in ("mixtral", "gpt_oss")
    for ours, theirs in zip(found[CACHE].layers, expected[CACHE].layers, strict=True):
        assert ours.get_seq_length() == theirs.get_seq_length()
        assert_close(ours.keys[0], theirs.keys[0])
        assert_close(ours.values[0], theirs.values[0])


@pytest.mark.parametrize("model_type", OTHERS)
def test_other_families_are_graphed_on_a_static_cache(model_type, device, mock_graphs, counts, little_room):
    assert_generates_alike(*pair(model_type, device), max_new_tokens=14)
    assert (counts["steps"], counts["graphs"]) == (13, 3)


def test_other_families_keep_their_own_cache_on_the_cpu(counts):
    assert_generates_alike(*pair("olmo2"))
    assert not counts


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("options", [{}, {"quantize": None, "attention_bias": True, "mlp_bias": True}], ids=str)
def test_16_bit_and_dense_models(device, dtype, options, counts):
    assert_generates_alike(*pair("llama", device, dtype, **options), tolerance=8 * torch.finfo(dtype).eps)
    assert (counts["steps"], counts["graphs"]) == (7, device == "cuda")


@pytest.mark.parametrize("name", folders.SAMPLES)
def test_samples(name, device, counts):
    model = sailfin.load(folders.sample(name), device, torch.float32)
    assert_generates_alike(model, sailfin.optimize(copy.deepcopy(model)), eos_token_id=None, pad_token_id=0)
    assert (counts["steps"], counts["graphs"]) == (7, device == "cuda")


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "top_k": 5, "num_return_sequences": 2},
        {"num_beams": 3},
        {"repetition_penalty": 2.0, "eos_token_id": list(range(1, 20))},
        {"guidance_scale": 1.5},
        {"use_cache": False},
        {"cache_implementation": "static", "disable_compile": True},
        {"output_hidden_states": True},
    ],
    ids=lambda options: next(iter(options)),
)
def test_ways_to_generate(device, mock_graphs, options):
    model, optimized = pair("qwen2", device)
    with torch.inference_mode():
        expected, found = generate(model, **options), generate(optimized, **options)
    assert torch.equal(found.sequences, expected.sequences)
    assert found.keys() == expected.keys()
    assert_generates_alike(model, optimized)  # Inference mode has left nothing behind.


def test_steps_start_before_their_token_is_streamed(device, mock_graphs, counts):
    assert_generates_alike(*pair("llama", device))
    assert (counts["steps"], counts["guesses"]) == (7, 5)


def test_an_early_step_past_the_end_leaves_no_trace(device, mock_graphs, counts):
    stop = [lambda ids, scores, **_: torch.tensor([ids.shape[1] > 13] * 3, device=device)]
    expected, found = assert_generates_alike(*pair("mistral", device), stopping_criteria=stop)
    assert (counts["steps"], counts["guesses"]) == (4, 3)
    assert found[CACHE].get_seq_length() == expected[CACHE].get_seq_length()
    assert_close(found[CACHE].layers[1].keys[0], expected[CACHE].layers[1].keys[0])


@pytest.mark.parametrize("changed", ["input_ids", "position_ids", "attention_mask", CACHE])
def test_an_early_step_on_other_inputs_is_taken_again(device, mock_graphs, changed, counts, monkeypatch):
    model, optimized = pair("llama", device)
    prepare = type(model).prepare_inputs_for_generation

    @functools.wraps(prepare)
    def prepare_otherwise(self, ids, **options):
        inputs = prepare(self, ids, **options)
        if ids.shape[1] == 13 and changed == CACHE:
            inputs[CACHE].layers[0].values = -inputs[CACHE].layers[0].values
        elif ids.shape[1] == 13:
            inputs[changed] = inputs[changed] * (torch.arange(inputs[changed].shape[1], device=device) > 10)
        return inputs

    monkeypatch.setattr(type(model), "prepare_inputs_for_generation", prepare_otherwise)
    assert_generates_alike(model, optimized)
    assert (counts["steps"], counts["guesses"]) == (7, 2)


def test_beams_keep_one_context(device, counts):
    generate(pair("llama", device)[1], num_beams=2)
    assert (counts["steps"], counts["contexts"]) == (7, 1)


def test_assisted_generation_and_embeddings(device):
    model, optimized = pair("llama", device)
    inputs = {name: tensor[:1] for name, tensor in prompts(device).items()}
    expected = generate(model, inputs).sequences
    assert torch.equal(generate(optimized, inputs, assistant_model=pair("llama", device)[1]).sequences, expected)
    assert torch.equal(generate(optimized, inputs, prompt_lookup_num_tokens=2).sequences, expected)
    embedded = {"inputs_embeds": model.get_input_embeddings()(inputs["input_ids"])}
    assert torch.equal(generate(optimized, embedded).sequences, expected[:, -8:])


@pytest.mark.parametrize("knows_config", [True, False])
def test_a_cache_goes_on_through_turns(device, knows_config, counts):
    model, optimized = pair("mistral", device)
    cache, ids = DynamicCache(config=model.config if knows_config else None), prompts(device)["input_ids"][:1]
    for extra in (3, 0, 1):
        saved = copy.deepcopy(cache)
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        found = generate(optimized, inputs, **{CACHE: cache})
        assert found[CACHE] is cache
        assert_close(torch.stack(found.logits), torch.stack(generate(model, inputs).logits))
        # A copy made earlier is a cache like any other, and does not share this one's memory.
        assert torch.equal(generate(optimized, inputs, **{CACHE: saved}).sequences, found.sequences)
        ids = torch.cat([found.sequences, ids[:, :extra]], 1)
    assert counts["steps"] >= 6 * 7


def test_a_returned_cache_outlives_later_calls(device):
    optimized = pair("llama", device)[1]
    keys = generate(optimized)[CACHE].layers[0].keys
    kept = keys.clone()
    generate(optimized, prompts(device, 5))
    assert torch.equal(keys, kept)


def test_memory_follows_the_tokens_made_and_not_the_limit(device):
    stop = [lambda ids, scores, **_: torch.tensor([ids.shape[1] > 12] * 3, device=device)]
    keys = generate(pair("llama", device)[1], max_new_tokens=10**9, stopping_criteria=stop)[CACHE].layers[0].keys
    assert keys.untyped_storage().nbytes() < 3 * 2 * 600 * 16 * 4


def test_a_growing_cache_is_never_held_twice(device, little_room, monkeypatch):
    buffers, most, make = [], [], context.History

    def noting(keys, *others):
        most.append(sum(buffer() is not None for buffer in buffers))
        buffers.append(weakref.ref(keys.untyped_storage()))
        return make(keys, *others)

    monkeypatch.setattr(context, "History", noting)
    generate(pair("llama", device, num_hidden_layers=4)[1], max_new_tokens=14, return_dict_in_generate=False)
    assert max(most) == 4
    assert not any(buffer() for buffer in buffers)


@pytest.mark.parametrize("path", ["", "model.layers.0", "model.layers.1.mlp.up_proj", "model.layers.1.mlp.act_fn"])
def test_hooks_run_for_every_token_until_they_are_removed(device, path, counts):
    model, optimized = pair("llama", device)
    generate(optimized)
    calls = []

    def hook(module, arguments, output):
        calls.append(path)
        return output * 2 if path else None

    handles = [each.get_submodule(path).register_forward_hook(hook) for each in (model, optimized)]
    assert_generates_alike(model, optimized)
    assert len(calls) == 16
    for handle in handles:
        handle.remove()
    counts.clear()
    generate(optimized, output_hidden_states=True)
    assert_generates_alike(model, optimized)
    assert counts["steps"] == 7


def test_a_hook_that_is_added_midway_runs(device):
    optimized, calls = pair("llama", device)[1], []

    def add_hook(ids, scores):
        if ids.shape[1] == 13:
            optimized.model.norm.register_forward_pre_hook(lambda *_: calls.append(1))
        return scores

    generate(optimized, logits_processor=[add_hook])
    assert len(calls) == 3


def test_a_patched_or_replaced_module_is_not_skipped(device):
    model, optimized = pair("llama", device)
    for each in (model, optimized):
        each.model.layers[0].input_layernorm = torch.nn.LayerNorm(64, device=device)
    assert_generates_alike(model, optimized)
    model, optimized = pair("llama", device)
    for each in (model, optimized):
        each.model.norm.forward = torch.tanh
    assert_generates_alike(model, optimized)


@pytest.mark.parametrize("optimize_first", [True, False])
def test_adapters(device, optimize_first, counts):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(0)
        settings = {"target_modules": ["q_proj", "v_proj", "up_proj"], "init_lora_weights": False}
        return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **settings)).eval()

    model = tiny("llama", device)
    twin = copy.deepcopy(model)
    optimized = adapted(sailfin.optimize(twin)) if optimize_first else sailfin.optimize(adapted(twin))
    model = adapted(model)
    with_adapter, _ = assert_generates_alike(model, optimized)
    with model.disable_adapter(), optimized.disable_adapter():
        without, _ = assert_generates_alike(model, optimized)
    assert not torch.allclose(with_adapter.logits[0], without.logits[0], atol=0.1)
    assert (counts["steps"], counts["graphs"]) == (14, 2 * (device == "cuda"))

    gradients = []
    for each in (model, optimized):
        each.train()(**prompts(device)).logits.square().mean().backward()
        gradients.append(torch.cat([p.grad.flatten() for p in each.parameters() if p.requires_grad]))
    assert_close(*gradients)


@pytest.mark.parametrize("method", ["PromptTuningConfig", "PrefixTuningConfig"])
@pytest.mark.filterwarnings("ignore:Position ids")
def test_learned_prompts(method):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(0)
        return peft.get_peft_model(model, getattr(peft, method)(task_type="CAUSAL_LM", num_virtual_tokens=3)).eval()

    assert_generates_alike(*map(adapted, pair()))


def test_threads_share_a_model(device):
    optimized, barrier = pair("llama", device)[1], threading.Barrier(3, timeout=60)
    jobs = [prompts(device, length) for length in (5, 9, 12)]
    expected = [generate(optimized, inputs).sequences for inputs in jobs]

    def in_step(ids, scores):
        barrier.wait()
        return scores

    with ThreadPoolExecutor(3) as pool:
        together = pool.map(functools.partial(generate, optimized, logits_processor=[in_step]), jobs)
        assert all(torch.equal(found.sequences, wanted) for found, wanted in zip(together, expected, strict=True))
        assert torch.equal(pool.submit(generate, optimized, jobs[0]).result().sequences, expected[0])


def test_pipeline_and_streamer(device, counts):
    class Streamer(list):
        put, end = list.append, lambda self: None

    folder, streamer = folders.sample(folders.GPTQ), Streamer()
    model, tokenizer = sailfin.load(folder, device, torch.float32), read_tokenizer(sailfin.Checkpoint(folder))
    write = pipeline("text-generation", model, tokenizer=tokenizer, max_new_tokens=5, min_new_tokens=5, do_sample=False)
    expected = write("hello")
    sailfin.optimize(model)
    assert write("hello", streamer=streamer) == expected
    assert (len(streamer), counts["steps"]) == (6, 4)


def test_kernels_that_fail_are_given_up_with_one_note(device, monkeypatch, caplog):
    def fail(*arguments):
        raise RuntimeError("no compiler")

    monkeypatch.setattr(blocks.glue_for(torch.device(device)), "prepare", fail)
    model, optimized = pair("llama", device)
    for _ in range(2):
        assert_generates_alike(model, optimized)
    assert caplog.text.count("no compiler") == 1


def test_a_model_that_differs_on_a_static_cache_keeps_its_own(device, mock_graphs, monkeypatch, caplog):
    monkeypatch.setattr(context._StaticLayer, "update", lambda self, *_, **__: (self.keys, -self.values))
    assert_generates_alike(*pair("olmo2", device))
    assert "the logits differ" in caplog.text


DYNAMIC = {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 100.0}
LONG = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [5.0] * 8, "rope_theta": 100.0}


@pytest.mark.parametrize("rope", [DYNAMIC, LONG | {"original_max_position_embeddings": 12}], ids=["dynamic", "long"])
def test_frequencies_that_follow_the_length(device, mock_graphs, rope, counts):
    assert_generates_alike(*pair("llama", device, rope_parameters=rope, max_position_embeddings=12))
    assert (counts["steps"], counts["graphs"]) == (7, 1)


def test_an_attention_function_of_the_users_is_used(device, monkeypatch):
    def negated(*arguments, **options):
        return -AttentionInterface()["sdpa"](*arguments, **options)[0], None

    monkeypatch.setitem(AttentionInterface._global_mapping, "negated", negated)
    model, optimized = pair("llama", device)
    model.config._attn_implementation = optimized.config._attn_implementation = "negated"
    assert_generates_alike(model, optimized, {"input_ids": prompts(device)["input_ids"][:1]})


@pytest.mark.parametrize(("cache", "steps"), [("hybrid", 7), ("dynamic", 7), ("static", 0)])
def test_the_cache_that_a_checkpoint_asks_for(cache, steps, counts):
    optimized = pair("gemma3_text")[1]
    optimized.generation_config.cache_implementation = cache
    optimized.generate(prompts("cpu")["input_ids"], GenerationConfig(max_new_tokens=8))
    assert counts["steps"] == steps


def test_guidance_keeps_one_graph(device, mock_graphs, counts):
    generate(pair("llama", device)[1], guidance_scale=1.5)
    assert (counts["contexts"], counts["graphs"]) == (1, 1)


def test_what_a_graph_cannot_hold():
    aten, host, away = torch.ops.aten, torch.ones(2), torch.ones(2, device="meta")
    assert graphs._needs_host(aten._to_copy.default, [host], [away])
    assert graphs._needs_host(aten._local_scalar_dense.default, [away], [1.0])
    assert not graphs._needs_host(aten.mul.Tensor, [away, host[0]], [away])
    assert not graphs._needs_host(torch.ops.sailfin.linear.default, [away, host], [away])


@pytest.mark.gpu
def test_a_step_that_waits_for_the_gpu_is_not_captured(counts):
    assert_generates_alike(*pair("olmo2", "cuda", rope_parameters=DYNAMIC), do_sample=True)
    assert counts["graphs"] == 0


@pytest.mark.gpu
def test_a_capture_that_fails_does_no_harm(caplog):
    class Waiting(torch.nn.Module):
        def forward(self, x):
            torch.cuda.current_stream().synchronize()
            return x

    model, optimized = pair("llama", "cuda")
    optimized.lm_head = torch.nn.Sequential(optimized.lm_head, Waiting())
    assert_generates_alike(model, optimized, do_sample=True)
    assert caplog.text.count("could not be captured") == 1
    assert_generates_alike(*pair("llama", "cuda"), do_sample=True)
    torch.cuda.empty_cache()
    assert caplog.text.count("could not be captured") == 1


@pytest.mark.gpu
@pytest.mark.parametrize("on_cpu", ["model.layers.0", "model.embed_tokens", "lm_head"])
def test_a_model_on_several_devices(on_cpu):
    model = sailfin.load(folders.sample(folders.GPTQ), dtype=torch.float32, device_map={"": "cuda", on_cpu: "cpu"})
    assert_generates_alike(model, sailfin.optimize(copy.deepcopy(model)), eos_token_id=None, pad_token_id=0)


@pytest.mark.gpu
def test_graphs_leave_no_memory_behind():
    optimized, reserved = pair("llama", "cuda")[1], []
    for _ in range(8):
        generate(optimized, do_sample=True)
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] == reserved[2]
    optimized.model.layers[0].mlp.down_proj.load_state_dict(
        sailfin.Linear(sailfin.quantize(torch.randn(64, 128), "int8")).state_dict()
    )
    assert generate(optimized).logits[-1].isfinite().all()
