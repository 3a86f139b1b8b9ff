import copy
import io
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

import sailfin
from sailfin.integrations.transformers.optimize import multiplying_layers, small_kernels
from sailfin.integrations.transformers.optimize.blocks import Plan
from sailfin.integrations.transformers.optimize.fusion import gate_of
from sailfin.integrations.transformers.optimize.joined import Joined, Part
from tests import folders
from tests.integrations.optimize.models import assert_close, assert_generates_alike, pair, prompts, tiny
from tests.weights import KINDS


def parts(model):
    return {name.rpartition(".")[2] for name, module in model.named_modules() if type(module) is Part}


def assert_same(found, expected):
    assert list(found) == list(expected)
    for name, tensor in expected.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(*(t.flatten().cpu().view(torch.uint8) for t in (found[name], tensor))), name


ALL = {"q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"}


def test_siblings_multiply_once_from_one_copy(device, monkeypatch):
    model, optimized = pair("qwen2", device)
    assert parts(optimized) == ALL
    assert optimized.get_memory_footprint() <= model.get_memory_footprint()
    calls, forward = [], Joined.forward
    monkeypatch.setattr(Joined, "forward", lambda self, x: (calls.append(self.mode.gate), forward(self, x))[1])
    assert_close(folders.logits(optimized), folders.logits(model), 1e-2)
    assert calls == [None, sailfin.Gate("silu")] * 2


def test_it_is_idempotent_and_in_place(device):
    model = tiny(device=device)
    layer = model.model.layers[0].self_attn.k_proj
    assert sailfin.optimize(model) is model
    joined, generate = layer.joined, model.generate
    sailfin.optimize(model)
    assert model.model.layers[0].self_attn.k_proj is layer
    assert (layer.joined, model.generate) == (joined, generate)


@pytest.mark.parametrize("thing", [None, "model", torch.nn.Linear(2, 2)], ids=str)
def test_it_takes_only_models(thing):
    with pytest.raises(sailfin.InputError, match="transformers model"):
        sailfin.optimize(thing)


def test_a_part_is_still_a_layer(device):
    model, optimized = pair("llama", device, mlp_bias=True)
    x = torch.randn(2, 3, 64, device=device)
    for name in ("self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj"):
        layer, part = (each.model.layers[0].get_submodule(name) for each in (model, optimized))
        assert_close(part(x), layer(x))
        assert_close(part(x, out=torch.empty_like(layer(x))), layer(x))
        assert torch.equal(part.weight + 0, layer.weight + 0)
        assert repr(part).removeprefix("Part") == repr(layer).removeprefix("ModelLinear")
        with pytest.raises(sailfin.InputError, match="takes 64 inputs"):
            part(x[..., :5])
        with pytest.raises(sailfin.InputError, match="must be float16"):
            part(x.double())


def test_an_input_that_a_hook_changes_in_place_is_not_shared():
    model, optimized = pair()
    for each in (model, optimized):
        each.model.layers[0].self_attn.k_proj.register_forward_pre_hook(lambda _, inputs: inputs[0].mul_(2))
    assert_close(folders.logits(optimized), folders.logits(model))


@pytest.mark.parametrize("kind", KINDS)
def test_every_type_keeps_its_state(kind):
    model = tiny(quantize=lambda name, dense: KINDS[kind](*dense.shape, "cpu"), hidden_size=256, num_hidden_layers=1)
    expected = model.state_dict()
    assert_same(sailfin.optimize(model).state_dict(), expected)


def test_tables_that_joining_rewrites_come_back(device):
    def unlike(name, dense):
        weight = sailfin.quantize(dense, "int4", group_size=64 if "v_" in name else 32, symmetric="k_" in name)
        return replace(weight, bias=torch.ones(len(dense), device=device)) if "up_" in name else weight

    model, optimized = pair(device=device, quantize=unlike)
    assert parts(optimized) == ALL
    assert_same(optimized.state_dict(), model.state_dict())
    assert_generates_alike(model, optimized)


def test_layers_of_unlike_types_or_orders_stay_apart(device, counts):
    shared = torch.randperm(64, device=device).int()

    def quantize(name, dense):
        weight = sailfin.quantize(dense, "int8" if "0.self_attn.v" in name else "int4", group_size=32)
        if "0.mlp.up" in name or "1.self_attn" in name:
            return replace(weight, order=shared)
        return weight

    model, optimized = pair(device=device, quantize=quantize)
    assert [parts(layer) for layer in optimized.model.layers] == [set(), ALL]
    assert_generates_alike(model, optimized)
    assert counts["steps"] == 7


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_pytorch_tanh", "relu", "tanh", "relu2"])
def test_a_gate_is_known_by_its_behaviour(activation):
    model, optimized = pair(hidden_act=activation)
    gate = optimized.model.layers[0].mlp.up_proj.joined.mode.gate
    assert (gate and gate.function) == {"gelu_pytorch_tanh": "gelu_tanh", "tanh": None, "relu2": None}.get(
        activation, activation
    )
    assert_generates_alike(model, optimized)


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x)) * 2,
        lambda self, x: self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x)).mul_(2),
        lambda self, x: self.down_proj(self.act_fn(self.gate_proj(x + 1)) * self.up_proj(x)),
        lambda self, x: self.down_proj(self.act_fn(self.up_proj(x)) * self.gate_proj(x)),
        lambda self, x, more: self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x)),
    ],
)
def test_an_mlp_that_does_anything_else_has_no_gate(forward):
    mlp = tiny(quantize=None).model.layers[0].mlp
    assert gate_of(mlp) == sailfin.Gate("silu")
    mlp.__class__ = type("Other", (type(mlp),), {"forward": forward})
    assert gate_of(mlp) is None


def test_an_activation_that_is_replaced_later_is_used():
    model, optimized = pair()
    for each in (model, optimized):
        each.model.layers[0].mlp.act_fn = torch.nn.Tanh()
    assert_generates_alike(model, optimized)


@pytest.mark.parametrize("name", [folders.GPTQ, "awq-gemm-4bit-g128", "gptoss-mxfp4"])
def test_saving_gives_the_same_folder(name, device, tmp_path):
    model = sailfin.load(folders.sample(name), device)
    model.save_pretrained(tmp_path / "before")
    sailfin.optimize(model).save_pretrained(tmp_path / "after")
    assert_same(folders.all_tensors(tmp_path / "after"), folders.all_tensors(tmp_path / "before"))
    assert folders.config_of(tmp_path / "after") == folders.config_of(tmp_path / "before")


def test_a_dense_model_saves_and_trains(tmp_path):
    model, optimized = pair("qwen2", quantize=None)
    attention = optimized.model.layers[0].self_attn
    assert attention.k_proj.weight.data_ptr() + attention.k_proj.weight.nbytes == attention.v_proj.weight.data_ptr()
    optimized.save_pretrained(tmp_path)
    assert_same(AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), model.state_dict())
    for each in (model, optimized):
        each.requires_grad_()(**prompts("cpu")).logits.square().mean().backward()
        torch.optim.SGD(each.parameters(), 0.1).step()
    assert_generates_alike(model, optimized)
    assert_generates_alike(model.half(), optimized.half(), tolerance=1e-2)


def test_copies_and_pickles_are_fused_and_independent(device, counts):
    model, optimized = pair("llama", device)
    torch.save(optimized, file := io.BytesIO())
    copies = [copy.deepcopy(optimized), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    other = tiny("llama", device)
    optimized.load_state_dict(other.state_dict())
    for expected, found in [(model, copies[0]), (model, copies[1]), (other, optimized)]:
        assert parts(found) == ALL
        assert_same(found.state_dict(), expected.state_dict())
        assert_generates_alike(expected, found)
    assert counts["steps"] == 21


def test_a_part_that_loads_another_type_leaves():
    optimized = pair()[1]
    other = tiny(quantize=lambda name, dense: sailfin.quantize(dense, "int8"))
    optimized.load_state_dict(other.state_dict())
    assert not parts(optimized)
    assert_generates_alike(other, optimized)
    assert parts(sailfin.optimize(optimized)) == ALL
    assert_generates_alike(other, optimized)


def test_moves_and_casts(device, counts):
    model, optimized = pair()
    state = model.state_dict()
    assert_generates_alike(model.to(device, torch.float16), optimized.to(device, torch.float16), tolerance=1e-2)
    assert (parts(optimized), counts["steps"]) == (ALL, 7)
    assert optimized.model.layers[0].mlp.up_proj.weight.dtype == torch.float16
    optimized.to("meta", torch.float32).to_empty(device="cpu").load_state_dict(state)
    assert_same(optimized.state_dict(), state)


def test_torch_compile_takes_a_fused_model_whole():
    model, optimized = pair(num_hidden_layers=1)
    graphs = []
    compiled = torch.compile(optimized, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    assert_close(folders.logits(compiled), folders.logits(model))
    assert sum("sailfin" in str(node.target) for node in graphs[0].graph.nodes) == 4


@pytest.mark.parametrize("model_type", ["llama", "gemma3_text", "olmo2"])
def test_the_kernels_that_it_needs_can_be_listed(model_type):
    model = sailfin.optimize(tiny(model_type))
    assert [layer.out_features for layer in multiplying_layers(model.modules())] == [128, 64, 128, 64] * 2
    specs = small_kernels(model, torch.float16)
    assert specs == (set() if model_type == "olmo2" else Plan.of(model.half()).specs)
