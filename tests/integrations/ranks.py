"""Checks that each of two processes runs. test_parallel.py starts them, and reads what they found."""

import copy
import json
import sys
import traceback
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import sailfin
from sailfin.integrations.parallel import ColumnParallel, ExpertParallel, RowParallel, ShardedLinear
from tests.folders import GPTQ, SHARDED, act_order_copy, logits, relative_error, sample
from tests.weights import DTYPES, KINDS, assert_matches, random_input, random_weight

MADE_UP = {
    "qwen3": {"head_dim": 32, "tie_word_embeddings": True},
    "qwen2": {"num_key_value_heads": 1},
    "phi3": {},
    "gpt2": {},
    "mixtral": {"num_local_experts": 3},
}
WHOLE = ColumnParallel(gather_output=True), RowParallel(split_input=True)


def every_type(mesh, folder):
    """The cut at 168 inputs falls inside a group, and inside a word for most widths."""
    for name, make in KINDS.items():
        weight = make(80, 336, "cpu")
        for style in WHOLE:
            # Compiling a kernel for each shard would take minutes, so torch multiplies what was packed.
            layer, x = style.layer(weight, mesh), random_input(weight, 3, torch.float32)
            part = layer.local.export()
            assert part.shape[style.dim] * 2 == weight.shape[style.dim], name
            layer.local.forward = partial(
                nn.functional.linear, weight=part.dequantize(), bias=None if part.bias is None else part.bias.float()
            )
            assert_matches(layer(x), weight, x)


def kernels_on(mesh, folder, inputs, groups, **options):
    weight = random_weight(64, inputs, "int4", groups, **options)
    for style in WHOLE:
        layer = parallelize_module(sailfin.Linear(weight), mesh, style)
        for dtype in DTYPES:
            x = random_input(weight, 5, dtype)
            assert_matches(layer(x), weight, x)
        assert layer(x[:0]).shape == (0, 64)


def bias_is_added_once(mesh, folder):
    bias = torch.arange(128.0)
    weight, dense = replace(random_weight(128, 256), bias=bias), nn.Linear(256, 128)
    dense.bias.data = bias
    for style in WHOLE:
        for layer in (sailfin.Linear(weight), copy.deepcopy(dense)):
            assert torch.equal(parallelize_module(layer, mesh, style)(torch.zeros(1, 256))[0], bias)


def gradients_pass_through(mesh, folder):
    for first, second in [(ColumnParallel(), RowParallel()), WHOLE]:
        up = sailfin.Linear(random_weight(256, 128, shuffled=True, bias=True))
        whole = nn.Sequential(up, nn.ReLU(inplace=True), nn.Linear(256, 32), nn.ReLU(inplace=True))
        sharded = parallelize_module(copy.deepcopy(whole), mesh, {"0": first, "2": second})
        x, grad = torch.randn(2, 3, 128, requires_grad=True), torch.randn(2, 3, 32)
        actual, wanted = (torch.autograd.grad(model(x), x, grad)[0] for model in (sharded, whole))
        assert relative_error(actual, wanted) < 1e-3


def same_logits(mesh, path, **options):
    whole, sharded = (sailfin.load(path, "cpu", torch.float32, mesh=each, **options) for each in (None, mesh))
    assert relative_error(logits(sharded), logits(whole)) < 1e-3
    ids = torch.arange(3, 9)[None]
    assert torch.equal(*(model.generate(ids, max_new_tokens=4, do_sample=False) for model in (sharded, whole)))
    assert isinstance(sharded.lm_head, ShardedLinear)
    return sharded


def sample_model(mesh, folder, name):
    same_logits(mesh, sample(name))


def act_order_model(mesh, folder):
    path = act_order_copy(folder)
    assert same_logits(mesh, path).model.layers[0].mlp.down_proj.local.export().order is not None


def made_up_model(mesh, folder, name, paired):
    model = same_logits(mesh, folder.parent / name, quantize="int4")
    assert (model.model.layers[0].self_attn.o_proj._before is None) == paired


def experts_are_shared_out(mesh, folder):
    first = sailfin.stack(random_weight(128, 96, groups=32, shuffled=True, bias=True) for _ in range(4))
    down = sailfin.stack(random_weight(96, 64, groups=32, shuffled=True, bias=True) for _ in range(4))
    whole = sailfin.Experts(first, down, "gelu")
    sharded = parallelize_module(copy.deepcopy(whole), mesh, ExpertParallel())
    assert (sharded.num_experts, sharded.local.num_experts) == (4, 2)
    x, weights = torch.randn(7, 96, requires_grad=True), torch.rand(7, 3, requires_grad=True)
    ids, grad = torch.randint(-1, 5, (7, 3)), torch.randn(7, 96)
    results = [layer(x, ids, weights) for layer in (sharded, whole)]
    for actual, wanted in zip(*([y, *torch.autograd.grad(y, (x, weights), grad)] for y in results), strict=True):
        assert relative_error(actual.detach(), wanted.detach()) < 1e-3
    with pytest.raises(sailfin.InputError, match=r"shards a sailfin\.Experts"):
        parallelize_module(nn.Linear(4, 4), mesh, ExpertParallel())


def model_with_experts(mesh, folder, name):
    assert same_logits(mesh, sample(name)).model.layers[0].mlp.experts.local.num_experts == 2


def experts_that_do_not_divide(mesh, folder):
    model = same_logits(mesh, folder.parent / "mixtral", quantize="int4")
    assert isinstance(model.model.layers[0].mlp.experts, sailfin.Experts)


def plan_for_a_loaded_model(mesh, folder):
    model = sailfin.load(sample(GPTQ), "cpu", torch.float32)
    wanted, calls = logits(model), []
    model.model.layers[0].mlp.up_proj.register_forward_hook(lambda *_: calls.append(1))
    plan = {"gate_proj": ColumnParallel(), "up_proj": ColumnParallel(), "down_proj": RowParallel()}
    parallelize_module(model, mesh, {f"model.layers.*.mlp.{name}": style for name, style in plan.items()})
    assert relative_error(logits(model), wanted) < 1e-3 and calls == [1]


def refusals(mesh, folder):
    for layer in (sailfin.Linear(random_weight(33, 128)), nn.Linear(128, 33)):
        with pytest.raises(sailfin.WeightError, match="size 33, which 2 ranks"):
            parallelize_module(layer, mesh, ColumnParallel())
        assert layer(torch.zeros(128)).shape == (33,)
    with pytest.raises(sailfin.InputError, match="ShardedLinear"):
        parallelize_module(parallelize_module(layer, mesh, RowParallel()), mesh, RowParallel())
    with pytest.raises(sailfin.WeightError, match="one rank's shard"):
        layer.state_dict()
    with pytest.raises(sailfin.SailfinError, match="one rank's shard"):
        sailfin.load(sample(GPTQ), mesh=mesh).save_pretrained(folder / "saved")
    with pytest.raises(sailfin.InputError, match="one dimension"):
        sailfin.load(sample(GPTQ), "cpu", mesh=2)
    with pytest.raises(sailfin.InputError, match="tp_plan"):
        sailfin.load(folder.parent / "gpt2", quantize="int4", mesh=mesh)
    layer = sailfin.load(sample(GPTQ), "cpu").model.layers[0].mlp.up_proj
    with pytest.raises(sailfin.InputError, match="ColumnParallel"):
        parallelize_module(layer, mesh, ColwiseParallel())(torch.zeros(1, layer.in_features))


CHECKS = {
    "every type": every_type,
    "act-order in two halves": partial(kernels_on, inputs=256, groups=32, shuffled=True, bias=True),
    "a cut inside the only group": partial(kernels_on, inputs=128, groups=128),
    "bias is added once": bias_is_added_once,
    "gradients pass through": gradients_pass_through,
    **{name: partial(sample_model, name=name) for name in (GPTQ, SHARDED)},
    "experts are shared out": experts_are_shared_out,
    **{name: partial(model_with_experts, name=name) for name in ("gptoss-mxfp4", "gptq-4bit-qwen3moe")},
    "experts that do not divide": experts_that_do_not_divide,
    "a model with act-order": act_order_model,
    "norms on each head": partial(made_up_model, name="qwen3", paired=True),
    "one key head": partial(made_up_model, name="qwen2", paired=False),
    "fused projections": partial(made_up_model, name="phi3", paired=False),
    "a plan for a loaded model": plan_for_a_loaded_model,
    "refusals": refusals,
}


def main(rank, scratch):
    dist.init_process_group("gloo", f"file://{scratch}/store", rank=rank, world_size=2)
    mesh, faults = init_device_mesh("cpu", (2,)), {}
    for index, (name, check) in enumerate(CHECKS.items()):
        torch.manual_seed(0)
        try:
            check(mesh, scratch / f"{rank}-{index}")
            faults[name] = ""
        except (Exception, pytest.fail.Exception):
            faults[name] = traceback.format_exc()
    (scratch / f"{rank}.json").write_text(json.dumps(faults))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
