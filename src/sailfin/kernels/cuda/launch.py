"""From a variant, a grid and arguments to a function that launches them on the current stream."""

import functools
import math
from collections.abc import Callable, Sequence
from ctypes import c_void_p
from typing import Any

import torch

from ...bits import round_up
from . import cache, capture, driver
from .gpu import Gpu
from .variant import Kernel

Launcher = Callable[..., None]
MOST_PLACES = 8  # for the blocks of a kernel that leaves its sizes open, on one processor


def launcher(
    variant: Kernel, gpu: Gpu, grid: tuple[int, ...], arguments: tuple, block: tuple[int, int] | None = None
) -> Launcher:
    """`grid` has three axes. Arguments are integers, addresses too, and a call replaces the leading ones.

    `block` is the warps and the shared bytes, for the resident kernel, which leaves them open.
    """
    if not gpu.capability:
        return launcher_of_triton(variant, gpu, grid, arguments)
    binary, function = load(variant, gpu)
    if block:
        sizes = _with_spread(block, gpu, grid, 1)
    else:
        sizes = driver.Block(binary.threads // 32, round_up(binary.shared_bytes, 128) + variant.spare_bytes)
    return driver.Launch(variant, function, gpu.index, grid, sizes, _flat(arguments))


def tensor_map_launcher(
    variant: Kernel, gpu: Gpu, grid: tuple[int, ...], arguments: tuple, block: tuple[int, int], matrix: tuple[int, ...]
) -> Launcher:
    """Blocks along the first axis are a cluster."""
    function, sizes = load(variant, gpu)[1], _with_spread(block, gpu, grid, grid[0])
    launch = driver.TensorMapLaunch(variant, function, gpu.index, grid, sizes, _flat(arguments), cluster=grid[0])
    return launch.describe(*matrix)


def launcher_of_triton(variant: Kernel, gpu: Gpu, grid: tuple[int, ...], arguments: tuple) -> Launcher:
    """For GPUs that the CUDA driver does not run."""
    with torch.cuda.device(gpu.index):
        run = _kernel_of_triton(variant, gpu)[grid]

    def launch(*leading: int) -> None:
        with torch.cuda.device(gpu.index):
            run(*leading, *arguments[len(leading) :], variant)

    return launch


@functools.cache
def _kernel_of_triton(variant: Kernel, gpu: Gpu) -> Any:
    """Kept for good. Newer Tritons unload a freed kernel, which breaks graphs that hold it and any capture."""
    from .compiler import compile_variant

    return compile_variant(variant, gpu.arch)


@functools.cache
def load(variant: Kernel, gpu: Gpu) -> tuple[cache.Binary, c_void_p]:
    binary = cache.binary_of(variant, gpu.capability)
    function = driver.load(binary, gpu.index, gpu.shared_bytes)
    capture.own_functions[function.value] = gpu.index
    return binary, function


def _with_spread(block: tuple[int, int], gpu: Gpu, grid: tuple[int, ...], cluster: int) -> driver.Block:
    """Another kernel frees processors unevenly, and blocks would crowd onto the first ones."""
    warps, shared_bytes = block
    share = gpu.places_for(math.prod(grid) // cluster, cluster, MOST_PLACES)
    return driver.Block(warps, shared_bytes, max(shared_bytes, gpu.shared_bytes_for_at_most(share or MOST_PLACES)))


def _flat(arguments: Sequence) -> list[int]:
    return [leaf for item in arguments for leaf in (_flat(item) if isinstance(item, tuple) else [item])]
