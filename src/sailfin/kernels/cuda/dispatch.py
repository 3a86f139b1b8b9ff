"""Finds the fastest kernel that works here, on a layout's first call with each token count."""

import functools
import logging
import os
from collections.abc import Callable

import torch

from ...errors import InputError, KernelError, last_line
from .. import eight_bit, panels
from . import costs, experts, tiles
from .call import Call
from .gpu import Gpu, gpu_at
from .layout import Layout

logger = logging.getLogger(__name__)
FORCE = "SAILFIN_GPU_KERNEL"
Multiply = Callable[..., None]

failed_paths: set[tuple[Gpu, str]] = set()


def paths_for(gpu: Gpu) -> tuple[str, ...]:
    forced = os.environ.get(FORCE)
    if not forced:
        return tuple(path for path in gpu.paths if (gpu, path) not in failed_paths)
    if forced not in gpu.paths:
        raise KernelError(f"{FORCE} is {forced!r}, but this GPU runs {', '.join(gpu.paths)}")
    # A forced path never falls back because it failed, only for weights that it cannot hold.
    return gpu.paths[gpu.paths.index(forced) :]


def first_call(layout: Layout, buffer: torch.Tensor, x: torch.Tensor, out: torch.Tensor, rows: int) -> Multiply:
    """Runs the call, and returns what will run the next ones like it."""
    gpu = gpu_at(buffer.get_device())

    def build(path: str) -> Multiply | None:
        candidates = tiles.variants(layout, x.dtype, gpu, path, eight_bit.applies(layout.mode, rows, layout.inputs))
        return Call(layout, rows, gpu, *costs.choose(candidates, layout, rows, gpu)) if candidates else None

    def in_torch(buffer: torch.Tensor, x: torch.Tensor, out: torch.Tensor) -> None:
        panels.multiply(layout.unpack(buffer), x, out)

    if layout.mode.activations and paths_for(gpu)[0] != "wgmma":
        _say_once("Using 16-bit activations: only the Hopper kernels have 8-bit ones")
    return _first_that_runs(build, in_torch, (buffer, x, out), tiles.is_wide(layout, x.dtype))


def first_experts_call(first: Layout, down: Layout, *operands: torch.Tensor) -> Multiply:
    """The operands are the two buffers, x, ids, weights and out."""
    _, _, x, ids, weights, _ = operands
    gpu, layouts = gpu_at(x.get_device()), (first, down)

    def build(path: str) -> Multiply | None:
        candidates = [tiles.variants(layout, x.dtype, gpu, path) for layout in layouts]
        return experts.plan(layouts, candidates, ids, weights, gpu) if all(candidates) else None

    def in_torch(buffer: torch.Tensor, down_buffer: torch.Tensor, *rest: torch.Tensor) -> None:
        panels.multiply_experts(first.unpack(buffer), down.unpack(down_buffer), *rest)

    return _first_that_runs(build, in_torch, operands, any(tiles.is_wide(layout, x.dtype) for layout in layouts))


def _first_that_runs(
    build: Callable[[str], Multiply | None], in_torch: Multiply, operands: tuple[torch.Tensor, ...], wide: bool
) -> Multiply:
    gpu, dtype = gpu_at(operands[0].get_device()), operands[-1].dtype
    if not os.environ.get(FORCE) and "mma" not in gpu.paths:
        _say_once(f"Using the plain Triton kernel: the fast ones need an NVIDIA GPU from sm80, not {gpu.arch}")
    if wide:
        _say_once(f"Using a slower float32 kernel for some layers: their scales are too far apart for {dtype} input")
    chosen, failure = None, None
    for path in paths_for(gpu):
        try:
            if call := build(path):
                call(*operands)
                chosen = call
                break
        except (torch.OutOfMemoryError, InputError):
            raise
        except Exception as error:
            if os.environ.get(FORCE):
                raise KernelError(f"the {path} kernel cannot run: {last_line(error)}") from error
            failed_paths.add((gpu, path))
            failure = f"the {path} kernel failed: {last_line(error)}"
    if failure:
        _say_once(f"Using the slower {path} path, because {failure}")
    if chosen is None:
        in_torch(*operands)
    return chosen or in_torch


@functools.cache
def _say_once(message: str) -> None:
    logger.warning(message)
