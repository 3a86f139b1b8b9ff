"""`Experts`: its results, and its life as a torch module."""

import copy
import pickle

import pytest
import safetensors.torch
import torch

import sailfin
from sailfin import Experts, Gate, InputError, WeightError
from sailfin.kernels import panels
from tests.weights import (
    DTYPES,
    ERROR_LIMITS,
    KINDS,
    assert_same_weight,
    experts_reference,
    random_routing,
    random_stack,
)

SILU, GPT_OSS = Gate("silu"), Gate("silu", 1.702, 7.0, 1.0)


def make(device, kind="int4-g32-zeros", experts=4, hidden=256, inner=128, gate=SILU):
    stacks = random_stack(kind, experts, 2 * inner, hidden, device), random_stack(kind, experts, hidden, inner, device)
    return Experts(*stacks, gate), stacks


def inputs(layer, rows, top_k=2, dtype=torch.float16):
    device = layer.down.packed.device
    x = torch.randn(rows, layer.in_features, device=device).to(dtype)
    return x, *random_routing(rows, layer.num_experts, top_k, device, dtype)


def check(layer, stacks, x, ids, weights, y=None):
    """Two products with a rounding between them get twice the error of one."""
    y = layer(x, ids, weights) if y is None else y
    expected = experts_reference(*stacks, layer.gate_up.mode.gate, x, ids, weights)
    assert y.shape == expected.shape and y.dtype == x.dtype
    error, limit = y.double() - expected, 2 * ERROR_LIMITS[x.dtype]
    assert error.norm() <= limit * expected.norm(), f"relative error {error.norm() / expected.norm():.2e}"
    assert error.abs().max() <= 4 * limit * expected.abs().max()


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_weight_at_odd_sizes(device, kind):
    layer, stacks = make(device, kind, experts=3, hidden=328, inner=171)
    for rows in (1, 37):
        check(layer, stacks, *inputs(layer, rows))
    for exported, given in zip(layer.export(), stacks, strict=True):
        assert_same_weight(exported, given)


@pytest.mark.parametrize("dtype", DTYPES)
def test_token_counts(each_path, dtype):
    layer, stacks = make(each_path, experts=16)
    for rows in (1, 2, 5, 16, 17, 130, 600, 3001):
        check(layer, stacks, *inputs(layer, rows, 4, dtype))


@pytest.mark.parametrize("gate", [Gate("gelu"), Gate("gelu_tanh"), Gate("relu"), Gate("silu", 1.702, 1.5, 1)], ids=str)
def test_gates(device, gate):
    layer, stacks = make(device, gate=gate)
    check(layer, stacks, *inputs(layer, 9))


@pytest.mark.parametrize(
    ("kind", "experts", "hidden", "inner", "top_k"),
    [
        ("mxfp4", 4, 2880, 288, 4),
        ("int4", 300, 128, 128, 8),
        ("int4-act-order", 8, 1024, 384, 1),
        ("int8-channel", 1, 3, 1, 1),
    ],
)
def test_shapes(device, kind, experts, hidden, inner, top_k):
    layer, stacks = make(device, kind, experts, hidden, inner, GPT_OSS)
    for rows in (1, 7, 200):
        check(layer, stacks, *inputs(layer, rows, top_k, torch.bfloat16))


def test_two_types_a_shared_order_and_another_output_size(device):
    shared = sailfin.stack([KINDS["int4-act-order"](96, 256, device)] * 3)
    stacks = shared, random_stack("nvfp4", 3, 50, 48, device)
    assert shared.order.ndim == 1
    layer = Experts(*stacks)
    check(layer, stacks, *inputs(layer, 20))


@pytest.mark.parametrize("id_dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("rows", [3, 300])
def test_idle_repeated_and_absent_experts(each_path, id_dtype, rows):
    layer, stacks = make(each_path, experts=6)
    x, _, weights = inputs(layer, rows, 3)
    far = 2**32 + 1 if id_dtype == torch.int64 else 2**31 - 1
    choices = torch.tensor([5, 5, 2, -1, 6, far, -far], dtype=id_dtype, device=each_path)
    ids = choices[torch.randint(len(choices), (rows, 3), device=each_path)]
    ids[0], ids[1] = 5, choices[3:6]
    y = layer(x, ids, weights.masked_fill((ids < 0) | (ids > 5), torch.nan))
    check(layer, stacks, x, ids, weights, y)
    assert not y[1].any() and not layer(x, torch.full_like(ids, -1), weights).any()
    check(layer, stacks, x, torch.zeros_like(ids), weights)


def test_any_strides_leading_axes_and_types_of_weights(device):
    layer, stacks = make(device)
    x, ids, weights = inputs(layer, 12)
    y = layer(x, ids, weights)
    assert torch.equal(layer(*(t.T.contiguous().T for t in (x, ids, weights))), y)
    shifted = [torch.cat([t.flatten()[:1], t.flatten()])[1:].view_as(t) for t in (x, ids, weights)]
    assert torch.equal(layer(*shifted), y)
    assert torch.equal(layer(*(t.view(3, 4, -1) for t in (x, ids, weights))), y.view(3, 4, -1))
    check(layer, stacks, x[:1], ids[:1], weights[:1], layer(x[0], ids[0], weights[0])[None])
    for dtype in DTYPES:
        check(layer, stacks, x, ids, weights.to(dtype))


def test_no_tokens_and_no_choices(device):
    layer, _ = make(device)
    x, ids, weights = inputs(layer, 3)
    assert layer(x[:0], ids[:0], weights[:0]).shape == (0, 256)
    assert layer(x[None, :0], ids[None, :0], weights[None, :0]).shape == (1, 0, 256)
    assert torch.equal(layer(x, ids[:, :0], weights[:, :0]), torch.zeros_like(x))


def test_calls_repeat_and_nan_stays_in_its_row(each_path):
    layer, _ = make(each_path)
    x, ids, weights = inputs(layer, 200, 3)
    y = layer(x, ids, weights)
    x[7, 3] = torch.nan
    again, others = layer(x, ids, weights), torch.arange(200) != 7
    assert again[7].isnan().all() and torch.equal(again[others], y[others])


def test_the_product_in_torch_alone(device, monkeypatch):
    monkeypatch.setattr(panels, "PANEL_WEIGHTS", 3000)
    layer, stacks = make(device, "int4-act-order", hidden=200, inner=37)
    x, ids, weights = inputs(layer, 9, 3)
    ids[0], ids[1, 0], y = 2, -1, torch.empty_like(x)
    panels.multiply_experts(*(part.layout.unpack(part.packed) for part in layer.children()), x, ids, weights, y)
    check(layer, stacks, x, ids, weights, y)


@pytest.mark.parametrize("kind", ["int4-act-order", "mxfp4"])
@pytest.mark.parametrize("needed", [(0, 1), (0,), (1,)])
def test_gradients_of_x_and_of_the_routing_weights(device, kind, needed):
    layer, stacks = make(device, kind, hidden=200, inner=37, gate=Gate("silu", 1.702, 1.5, 1))
    x, ids, weights = inputs(layer, 9, 3, torch.float32)
    ids[0], ids[1, 0] = 2, -1
    leaves, grad = [(x, weights)[index].requires_grad_() for index in needed], torch.randn_like(x)
    expected = experts_reference(*stacks, layer.gate_up.mode.gate, x, ids, weights)
    actual = torch.autograd.grad(layer(x, ids, weights), leaves, grad)
    torch.testing.assert_close(actual, torch.autograd.grad(expected, leaves, grad.double()), rtol=1e-4, atol=1e-4)


def test_compiles_as_one_graph_with_its_gradients(device):
    layer, _ = make(device)
    compiled = torch.compile(layer, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    for rows in (1, 5, 70):
        arguments = inputs(layer, rows)
        assert torch.equal(compiled(*arguments), layer(*arguments))
    leaves = arguments[0].requires_grad_(), arguments[2].requires_grad_()
    torch.testing.assert_close(*(torch.autograd.grad(f(*arguments).sum(), leaves) for f in (compiled, layer)))


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 16, 700])
def test_a_graph_follows_new_routing_and_new_weights(gpu_path, rows):
    layer, _ = make("cuda", "int4-act-order", experts=8)
    static, graph = inputs(layer, rows), torch.cuda.CUDAGraph()
    torch.ones(2, 2, device="cuda").mm(torch.ones(2, 2, device="cuda"))  # cuBLAS cannot start inside a capture.
    with torch.cuda.graph(graph):
        y = layer(*static)
    for _ in range(3):
        other, stacks = make("cuda", "int4-act-order", experts=8)
        layer.load_state_dict(other.state_dict())
        for tensor, values in zip(static, inputs(layer, rows), strict=True):
            tensor.copy_(values)
        static[1][1::3] = 7
        graph.replay()
        check(layer, stacks, *static, y)
    with pytest.raises(WeightError, match="capture again"):
        layer.load_state_dict(make("cuda", "int8-channel", experts=8)[0].state_dict())


@pytest.mark.gpu
def test_a_call_never_waits_for_the_device():
    layer, _ = make("cuda", experts=8)
    calls = [inputs(layer, rows) for rows in (1, 500)]
    expected = [layer(*arguments) for arguments in calls]
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = [layer(*arguments) for arguments in calls]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(map(torch.equal, results, expected))


@pytest.mark.gpu
def test_moves_repack():
    layer, stacks = make("cpu", "int4-act-order", hidden=200, inner=37)
    check(layer.cuda(), stacks, *inputs(layer, 5))
    for exported, given in zip(layer.cpu().export(), stacks, strict=True):
        assert_same_weight(exported, given)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_copies_casts_and_states(device, clone):
    layer, stacks = make(device, "int4-act-order", gate=GPT_OSS)
    other, other_stacks = make(device, "int4-act-order")
    twin, arguments, address = clone(layer).half().double(), inputs(layer, 3), layer.down.packed.data_ptr()
    assert torch.equal(twin(*arguments), layer(*arguments))
    layer.load_state_dict(safetensors.torch.load(safetensors.torch.save(other.state_dict())))
    assert layer.down.packed.data_ptr() == address
    check(layer, other_stacks, *arguments)
    check(twin, stacks, *arguments)
    with pytest.raises(WeightError, match=r"gate_up: the stored weight is \(5, 256, 256\)"):
        layer.load_state_dict(make(device, experts=5)[0].state_dict())


def test_an_emptied_module_gives_shapes_but_never_values(device):
    layer, stacks = make(device)
    state, arguments = layer.state_dict(), inputs(layer, 2)
    assert layer.to("meta")(*(t.to("meta") for t in arguments)).shape == (2, 256)
    layer.to_empty(device=device).load_state_dict({k: v for k, v in state.items() if "down" not in k}, strict=False)
    with pytest.raises(WeightError, match="holds no weights"):
        layer(*arguments)
    layer.load_state_dict(state)
    check(layer, stacks, *arguments)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, i, w: (x.double(), i, w), "x must be"),
        (lambda x, i, w: (x[:, 1:], i, w), "takes 256 inputs"),
        (lambda x, i, w: (x, w, i), "expert_ids must be int32 or int64"),
        (lambda x, i, w: (x, i, w.double()), "weights must be"),
        (lambda x, i, w: (x[1:], i, w), r"must both be \(2, top_k\)"),
        (lambda x, i, w: (x, i, w[:, 1:]), "must both be"),
        (lambda x, i, w: (x, i[:, 0], w[:, 0]), "must both be"),
        (lambda x, i, w: (x, i.to("meta"), w), "expert_ids is on meta"),
    ],
)
def test_bad_calls_name_their_cause(change, message):
    layer, _ = make("cpu")
    with pytest.raises(InputError, match=message):
        layer(*change(*inputs(layer, 3)))


def test_bad_stacks_name_their_cause():
    first, down = make("cpu")[1]
    for stacks, message in [
        ((torch.zeros(2, 4, 4), down), "not Tensor"),
        ((first, sailfin.unstack(down)[0]), "of shape"),
        ((first, first), "must be"),
        ((first, down.shard(0, 0, 2)), "must be"),
    ]:
        with pytest.raises(WeightError, match=message):
            Experts(*stacks)
    with pytest.raises(InputError, match="not 'swiglu'"):
        Experts(first, down, "swiglu")
