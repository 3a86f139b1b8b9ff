"""Launches the small kernels that lie between a decoder's linear layers."""

import contextlib
import functools
from collections.abc import Iterable

import torch

from ....bits import ceil_div
from ...glue import AddNorm, Attend, Heads, HeadWeights, History, Norm, Routing, Silu, Spec
from ..gpu import Gpu, gpu_at
from ..launch import Launcher, launcher
from ..variant import Kernel
from ..warmup import compile_all
from . import variants

SHORT_HISTORY = 1024  # Up to here, a second block on each processor is not worth a merge.


def needed(wanted: Iterable[Spec], gpu: Gpu) -> set[Kernel]:
    return {variant for spec in wanted for variant in _variants(spec, gpu)}


def prepare(wanted: Iterable[Spec], device: torch.device) -> None:
    gpu = gpu_at(device.index)
    _load_all(frozenset(needed(wanted, gpu)), gpu)


@functools.cache
def _load_all(kernels: frozenset[Kernel], gpu: Gpu) -> None:
    if gpu.capability:
        with contextlib.suppress(OSError):  # The cache folder may be read-only.
            compile_all(kernels, gpu.capability)
    for variant in kernels:
        _launcher(variant, gpu, (1, 1, 1), 0)


def add_norm(norm: Norm, weight: torch.Tensor) -> AddNorm:
    gpu = gpu_at(weight.get_device())
    (variant,) = _variants(norm, gpu)

    def apply(x: torch.Tensor, residual: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
        out, adds = torch.empty_like(x), residual is not None
        total = torch.empty_like(x) if adds else x
        _launch(variant, gpu, (x.numel() // norm.width, 1, 1), x, residual, weight, total, out, adds * norm.width)
        return total, out

    return apply


def attention(heads: Heads, weights: HeadWeights, history: History, window: int) -> Attend:
    gpu, (batch, key_heads, capacity, _) = gpu_at(history.keys.get_device()), history.keys.shape
    first, merge = _variants(heads, gpu)
    tasks, query_heads = batch * key_heads, key_heads * heads.group
    visible = min(capacity, window)
    blocks = gpu.processors * (1 if visible <= SHORT_HISTORY else 2)
    splits = min(ceil_div(visible, first.tokens), max(blocks // tasks, 1), variants.MAX_SPLITS)
    fixed = *history, *weights, capacity, key_heads, window, splits

    def apply(qkv: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        parts = qkv.new_empty(batch * query_heads * splits * first.part_floats, dtype=torch.float32)
        out = qkv.new_empty(batch, 1, query_heads * heads.size)
        _launch(first, gpu, (tasks, splits, 1), qkv, cos, sin, cos.stride(0), parts, out, *fixed)
        if splits > 1:
            _launch(merge, gpu, (batch * query_heads, 1, 1), parts, out, splits)
        return out

    return apply


def silu_gate(silu: Silu, x: torch.Tensor) -> torch.Tensor:
    gpu, out = gpu_at(x.get_device()), x.new_empty(*x.shape[:-1], silu.width)
    grid = out.numel() // silu.width, ceil_div(silu.width, variants.GATE_BLOCK), 1
    _launch(_variants(silu, gpu)[0], gpu, grid, x, out)
    return out


def route(routing: Routing, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The ids and the weights of each row's experts."""
    gpu, shape = gpu_at(logits.get_device()), (len(logits), routing.top_k)
    ids, weights = logits.new_empty(shape, dtype=torch.int64), logits.new_empty(shape, dtype=torch.float32)
    _launch(_variants(routing, gpu)[0], gpu, (len(logits), 1, 1), logits, ids, weights)
    return ids, weights


@functools.cache
def _variants(spec: Spec, gpu: Gpu) -> list:
    kinds: dict = {
        Norm: [variants.AddNorm],
        Heads: [variants.Attention, variants.Merge],
        Silu: [variants.SiluGate],
        Routing: [variants.Route],
    }
    return [kind(spec, gpu.capability >= 90) for kind in kinds[type(spec)]]


@functools.lru_cache(256)
def _launcher(variant: Kernel, gpu: Gpu, grid: tuple[int, ...], count: int) -> Launcher:
    return launcher(variant, gpu, grid, (0,) * count)


def _launch(variant: Kernel, gpu: Gpu, grid: tuple[int, ...], *arguments: torch.Tensor | int | None) -> None:
    numbers = [value.data_ptr() if isinstance(value, torch.Tensor) else value or 0 for value in arguments]
    _launcher(variant, gpu, grid, len(numbers))(*numbers)
