"""Compiles kernels ahead of their first call, in parallel."""

import contextlib
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed

import torch

from ...weight import QuantizedWeight
from ..segments import segment
from . import GRANULARITY, cache, tiles
from .dispatch import paths_for
from .gpu import Gpu, gpu_at
from .layout import Layout, describe
from .variant import Kernel

CHAT_TOKENS = (1, 16, 32, 64, 128)


def layout_of(weight: QuantizedWeight) -> Layout:
    """How a weight on any device would be packed for a GPU."""
    return describe(segment(weight, GRANULARITY)[0])[0]


def needed(layouts: Iterable[Layout], dtype: torch.dtype, gpu: Gpu, tokens: Iterable[int] | None = None) -> set[Kernel]:
    """The kernels for calls with these token counts, or with any."""
    found: set[Kernel] = set()
    for layout in set(layouts):
        candidates = next(filter(None, (tiles.variants(layout, dtype, gpu, path) for path in paths_for(gpu))), ())
        if candidates:
            found.add(candidates[0].prepare(bool(layout.gather_at)))
            found.update(
                candidates if tokens is None else (tiles.choose(candidates, layout, m, gpu)[0] for m in tokens)
            )
    return found


def compile_all(variants: Iterable[Kernel], capability: int, progress: Callable[[int, int], None] | None = None) -> int:
    """Puts the variants in the cache, and returns how many it had to compile."""

    def build(variant: Kernel) -> None:
        cache.write(variant, capability, cache.build(variant, capability))

    missing = [variant for variant in variants if cache.read(variant, capability) is None]
    # The first one imports Triton, which threads must not do at once.
    for variant in missing[:1]:
        build(variant)
    pool = ThreadPoolExecutor(os.cpu_count())
    try:
        for done, job in enumerate(as_completed([pool.submit(build, variant) for variant in missing[1:]]), 2):
            job.result()
            if progress:
                progress(done, len(missing))
    finally:
        pool.shutdown(cancel_futures=True)
    return len(missing)


def warm_model(model: torch.nn.Module, dtype: torch.dtype) -> None:
    """Compiles what a short chat with a model on a GPU needs."""
    layouts = [layout for module in model.modules() if isinstance(layout := getattr(module, "layout", None), Layout)]
    for index in {buffer.get_device() for buffer in model.buffers() if buffer.is_cuda}:
        gpu = gpu_at(index)
        variants = needed(layouts, dtype, gpu, CHAT_TOKENS)
        # The first call meets any failure again, and reports it as it falls back.
        with contextlib.suppress(Exception):
            compile_all(variants if gpu.capability else (), gpu.capability)
