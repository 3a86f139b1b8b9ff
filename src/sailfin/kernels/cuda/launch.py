"""From a variant, a grid and arguments to a function that launches them on the current stream."""

import functools
from collections.abc import Callable, Sequence
from ctypes import c_void_p

import torch

from ...bits import round_up
from . import cache, driver
from .gpu import Gpu
from .variant import Kernel

Launcher = Callable[..., None]


def launcher(
    variant: Kernel, gpu: Gpu, grid: tuple[int, ...], arguments: tuple, block: tuple[int, int] | None = None
) -> Launcher:
    """`grid` has three axes. Arguments are integers, addresses too, and a call replaces the leading ones.

    `block` is the warps and the shared bytes, for a kernel that leaves them open.
    """
    if not gpu.capability:
        return launcher_of_triton(variant, gpu, grid, arguments)
    binary, function = load(variant, gpu)
    block = block or (binary.threads // 32, round_up(binary.shared_bytes, 128) + variant.spare_bytes)
    return driver.Launch(function, gpu.index, grid, block, _flat(arguments), variant.dependent)


def tensor_map_launcher(
    variant: Kernel, gpu: Gpu, grid: tuple[int, ...], arguments: tuple, block: tuple[int, int], matrix: tuple[int, ...]
) -> Launcher:
    """Blocks along the first axis are a cluster."""
    function = load(variant, gpu)[1]
    return driver.TensorMapLaunch(function, gpu.index, grid, block, _flat(arguments), True, grid[0]).describe(*matrix)


def launcher_of_triton(variant: Kernel, gpu: Gpu, grid: tuple[int, ...], arguments: tuple) -> Launcher:
    """For GPUs that the CUDA driver does not run."""
    from .compiler import compile_variant

    with torch.cuda.device(gpu.index):
        run = compile_variant(variant, gpu.arch)[grid]

    def launch(*leading: int) -> None:
        with torch.cuda.device(gpu.index):
            run(*leading, *arguments[len(leading) :], variant)

    return launch


@functools.cache
def load(variant: Kernel, gpu: Gpu) -> tuple[cache.Binary, c_void_p]:
    binary = cache.binary_of(variant, gpu.capability)
    return binary, driver.load(binary, gpu.index, gpu.shared_bytes)


def _flat(arguments: Sequence) -> list[int]:
    return [leaf for item in arguments for leaf in (_flat(item) if isinstance(item, tuple) else [item])]
