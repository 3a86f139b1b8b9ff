"""Compiles kernels ahead of their first call, in parallel."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace

import torch

from ...weight import QuantizedWeight
from ..segments import PLAIN, Mode, segment
from . import GRANULARITY, cache, costs, experts, tiles
from .dispatch import paths_for
from .gpu import Gpu, gpu_at
from .layout import Layout, describe
from .variant import Kernel, Matmul

CHAT_TOKENS = (1, 16, 32, 64, 128)
USUAL_TOP_K = 8


def layout_of(weight: QuantizedWeight, mode: Mode = PLAIN) -> Layout:
    """How a weight on any device would be packed for a GPU."""
    return describe(segment(weight, GRANULARITY, mode)[0])


def needed(layouts: Iterable[Layout], dtype: torch.dtype, gpu: Gpu, tokens: Iterable[int] | None = None) -> set[Kernel]:
    """The kernels for calls with these token counts, or with any."""
    found: set[Kernel] = set()
    for layout in set(layouts):
        for eight_bit in {False, tokens is None and layout.mode.activations is not None}:
            families = (tiles.variants(layout, dtype, gpu, path, eight_bit) for path in paths_for(gpu))
            candidates = next(filter(None, families), ())
            if candidates and tokens is not None:
                rows = (count * (USUAL_TOP_K if layout.experts else 1) for count in tokens)
                candidates = tuple(costs.choose(candidates, layout, count, gpu)[0] for count in rows)
            found.update(kernel for variant in candidates for kernel in _with_helpers(layout, variant))
    return found


def _with_helpers(layout: Layout, variant: Matmul) -> Iterator[Kernel]:
    yield variant
    yield from (variant.prepare(bool(layout.gather_at), aligned) for aligned in (False, True))
    if layout.experts:
        if experts.can_route_itself(layout, variant):
            yield replace(variant, self_routed=True)
        if variant.gate:
            yield from (experts.route_variant(layout.experts, n, variant.dependent) for n in (1, experts.MOST_PAIRS))
        else:
            yield from (experts.combine_variant(layout, variant, dtype) for dtype in (torch.float32, variant.dtype))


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


def warm_model(model: torch.nn.Module, dtype: torch.dtype, also: Iterable[Kernel] = ()) -> None:
    """Compiles what a short chat with a model on a GPU needs."""
    layouts = [layout for module in model.modules() if isinstance(layout := getattr(module, "layout", None), Layout)]
    for index in {buffer.get_device() for buffer in model.buffers() if buffer.is_cuda}:
        gpu = gpu_at(index)
        variants = needed(layouts, dtype, gpu, CHAT_TOKENS).union(also)
        # The first call meets any failure again, and reports it as it falls back.
        with contextlib.suppress(Exception):
            compile_all(variants if gpu.capability else (), gpu.capability)
