"""Finds the fastest kernel that works here, on a layout's first call with each token count."""

import functools
import logging
import os
from collections.abc import Callable

import torch

from ...errors import KernelError, last_line
from .. import panels
from . import tiles
from .call import Call
from .gpu import Gpu, gpu_at
from .layout import Layout

logger = logging.getLogger(__name__)
FORCE = "SAILFIN_GPU_KERNEL"
Multiply = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], None]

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
    if not os.environ.get(FORCE) and "mma" not in gpu.paths:
        _say_once(f"Using the plain Triton kernel: the fast ones need an NVIDIA GPU from sm80, not {gpu.arch}")
    if tiles.is_wide(layout, x.dtype):
        _say_once(f"Using a slower float32 kernel for some layers: their scales are too far apart for {x.dtype} input")
    chosen: Multiply | None = None
    failures = []
    for path in paths_for(gpu):
        if candidates := tiles.variants(layout, x.dtype, gpu, path):
            try:
                call = Call(layout, rows, gpu, *tiles.choose(candidates, layout, rows, gpu))
                call(buffer, x, out)
                chosen = call
                break
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                reason = last_line(error)
                if os.environ.get(FORCE):
                    raise KernelError(f"the {path} kernel cannot run: {reason}") from error
                failed_paths.add((gpu, path))
                failures.append(f"the {path} kernel failed: {reason}")
    if failures:
        _say_once(f"Using the slower {path} path, because {failures[-1]}")
    if chosen is None:
        chosen = functools.partial(_in_torch, layout)
        chosen(buffer, x, out)
    return chosen


def _in_torch(layout: Layout, buffer: torch.Tensor, x: torch.Tensor, out: torch.Tensor) -> None:
    panels.multiply(layout.unpack(buffer), x, out)


@functools.cache
def _say_once(message: str) -> None:
    logger.warning(message)
