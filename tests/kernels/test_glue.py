"""The small kernels against float64. With no GPU, Triton's interpreter runs the GPU's."""

import os
import subprocess
import sys

import pytest
import torch

from sailfin.kernels.glue import Heads, HeadWeights, History, Norm, Routing, Silu, glue_for

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
TOLERANCE = {F32: 1e-5, F16: 2e-3, BF16: 1.5e-2}
INTERPRETS = os.environ.get("TRITON_INTERPRET") == "1"


def interpret(monkeypatch):
    from sailfin.kernels.cuda import glue
    from sailfin.kernels.cuda.gpu import Gpu

    def launch(variant, gpu, grid, *arguments):
        source = variant.source()
        dtype = next(value.dtype for value in arguments if value is not None)
        source.function[grid](
            *(torch.empty(1, dtype=dtype) if value is None else value for value in arguments), variant
        )

    monkeypatch.setattr(glue, "gpu_at", lambda index: Gpu(80, processors=42))
    monkeypatch.setattr(glue, "_launch", launch)
    return glue


@pytest.fixture
def glue(device, dtype, monkeypatch):
    if not INTERPRETS:
        return glue_for(torch.device(device))
    if dtype == BF16:
        pytest.skip("the interpreter has no bfloat16 arithmetic")
    return interpret(monkeypatch)


@pytest.fixture
def gpu_glue(glue, device):
    if device == "cpu" and not INTERPRETS:
        pytest.skip("only GPUs have this kernel")
    return glue


def assert_close(found, expected, dtype):
    assert found.shape == expected.shape
    assert (found.double() - expected).norm() <= TOLERANCE[dtype] * expected.norm()


def normed(x, norm, weight):
    x = x.double()
    return x * (x.square().mean(-1, keepdim=True) + norm.epsilon).rsqrt() * (weight.double() + norm.offset)


@pytest.mark.parametrize(("dtype", "width", "offset"), [(F32, 72, 0.0), (F16, 2880, 1.0), (BF16, 4096, 0.0)])
def test_add_norm(glue, device, dtype, width, offset):
    norm, weight = Norm(dtype, width, 0.1, offset), torch.randn(width, dtype=dtype, device=device)
    x, residual = torch.randn(2, 3, 2, width, dtype=dtype, device=device)
    x[..., 5] = 3000  # Its square is past float16.
    total, out = glue.add_norm(norm, weight)(x, residual)
    assert torch.equal(total, x + residual)
    assert_close(out, normed(total, norm, weight), dtype)
    total, out = glue.add_norm(norm, weight)(residual, None)
    assert total is residual
    assert_close(out, normed(residual, norm, weight), dtype)


def rotated(x, heads, weight, cos, sin):
    x = x.double() if heads.norm is None else normed(x, heads.norm, weight)
    cos, sin = (t[..., : heads.turned].double() for t in (cos, sin))
    a, b, rest = x.split([heads.turned, heads.turned, heads.size - 2 * heads.turned], -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1)


HEADS = [
    Heads(BF16, 128, 4, 64, 0.1, None, False),
    Heads(F16, 64, 8, 32, 0.125, None, True),
    Heads(F32, 24, 3, 8, 0.3, Norm(F32, 24, 0.01, 1.0), True),
    Heads(F16, 256, 1, 128, 0.06, Norm(F16, 256, 1e-6, 0.0), False),
]


# Length, start and window. The last two give a GPU's blocks all of a head each, and more shares than one round merges.
HISTORIES = [(0, 0, 999), (64, 0, 999), (190, 37, 70), (90, 0, 30), (1090, 0, 9999)]


@pytest.mark.parametrize(
    ("heads", "dtype", "history"),
    [(heads, heads.dtype, history) for heads in HEADS for history in HISTORIES[: 4 + heads.has_sinks]],
)
def test_attention(glue, device, dtype, heads, history):
    def random(*shape):
        return torch.randn(*shape, dtype=dtype, device=device)

    length, start, window = history
    batch, key_heads, capacity, slot = 3, 2, length + 70, length - start
    keys, values = random(2, batch, key_heads, capacity, heads.size)
    keys[:, :, slot:] = values[:, :, slot:] = torch.nan
    mask = torch.ones(batch, start + capacity, dtype=torch.bool, device=device)
    mask[1, : length // 2] = mask[2, :length] = False
    norms = [heads.norm and random(heads.size) for _ in range(2)]
    weights = HeadWeights(*norms, random(key_heads * heads.group) if heads.has_sinks else None)
    qkv, angles = random(batch, 1, key_heads * (heads.group + 2) * heads.size), random(batch, 1, heads.turned + 8)
    before = keys.clone()
    history = History(keys, values, start, torch.tensor(length, device=device), mask)
    out = glue.attention(heads, weights, history, window)(qkv, angles.cos(), angles.sin())

    q, k, v = qkv.view(batch, -1, heads.size).split([key_heads * heads.group, key_heads, key_heads], 1)
    assert_close(keys[:, :, slot], rotated(k, heads, weights.key_norm, angles.cos(), angles.sin()), dtype)
    assert torch.equal(values[:, :, slot], v)
    assert torch.equal(keys[:, :, :slot], before[:, :, :slot])
    assert keys[:, :, slot + 1 :].isnan().all()
    seen = slice(max(slot + 1 - window, 0), slot + 1)
    q = rotated(q, heads, weights.query_norm, angles.cos(), angles.sin()).unflatten(1, (key_heads, -1))
    scores = q @ keys[:, :, seen].double().mT * heads.scale
    scores = scores.masked_fill(~mask[:, None, None, start:][..., seen], -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if heads.has_sinks:
        total = total.logaddexp(weights.sinks.double().view(key_heads, -1, 1))
    assert_close(out, ((scores - total).exp() @ values[:, :, seen].double()).view(batch, 1, -1), dtype)


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_silu_gate(gpu_glue, device, dtype):
    x = 4 * torch.randn(3, 1, 2 * 1096, dtype=dtype, device=device)
    gate, up = x.double().chunk(2, -1)
    assert_close(gpu_glue.silu_gate(Silu(dtype, 1096), x), torch.nn.functional.silu(gate) * up, dtype)


@pytest.mark.parametrize(("dtype", "experts", "top_k", "normalises"), [(F32, 60, 4, False), (F16, 128, 8, True)])
def test_route(gpu_glue, device, dtype, experts, top_k, normalises):
    logits = torch.stack([torch.randperm(experts, device=device) / 16 for _ in range(5)]).to(dtype)
    logits[3], logits[4] = 1, torch.nan
    ids, weights = gpu_glue.route(Routing(dtype, experts, top_k, normalises), logits)
    shares, expected = logits.double().softmax(-1).topk(top_k)
    assert torch.equal(ids[:3], expected[:3])
    assert all(len(set(row) & set(range(experts))) == top_k for row in ids.tolist())
    assert_close(weights[:4], (shares / shares.sum(-1, keepdim=True) if normalises else shares)[:4], F32)


def test_the_gpu_kernels_in_the_interpreter():
    pytest.importorskip("triton")
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        __file__,
        "-m",
        "not gpu and not compiles",
        "-k",
        "not interpreter",
    ]
    result = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.mark.compiles
@pytest.mark.parametrize("arch", [90, 75, "gfx942"])
def test_the_gpu_kernels_compile(arch):
    from sailfin.kernels.cuda import glue
    from sailfin.kernels.cuda.compiler import compile_variant
    from sailfin.kernels.cuda.gpu import Gpu
    from tests.sass import spilled_bytes

    specs = [Norm(F16, 2880, 1e-5, 0.0), HEADS[1], Silu(F16, 14336), Routing(F16, 128, 8, True)]
    for variant in glue.needed(specs + [HEADS[0], HEADS[3]] * (arch == 90), Gpu(arch)):
        compiled = compile_variant(variant, arch)
        assert compiled.metadata.shared <= 64 * 1024
        if arch == 90:
            assert spilled_bytes(compiled.asm["cubin"]) == 0, variant
            before_wait = compiled.asm["ptx"].partition("griddepcontrol.wait")[0]
            assert "griddepcontrol.launch_dependents" in before_wait
            assert "st.global" not in before_wait
