"""From a variant, a grid and arguments to a function that launches them on the current stream."""

import functools
from collections.abc import Callable, Sequence
from ctypes import c_void_p

import torch

from . import cache, driver
from .gpu import Gpu
from .variant import Kernel

Launcher = Callable[..., None]


def launcher(variant: Kernel, gpu: Gpu, grid: tuple[int, ...], arguments: tuple, spare_bytes: int = 0) -> Launcher:
    """`grid` has three axes. Arguments are integers, addresses too, and a call replaces the leading ones."""
    if not gpu.capability:
        return launcher_of_triton(variant, gpu, grid, arguments)
    kernel, spare_bytes = load(variant, gpu), spare_bytes or variant.spare_bytes(1)
    return driver.Launch(*kernel, gpu.index, grid, _flat(arguments), variant.dependent, spare_bytes=spare_bytes)


def tensor_map_launcher(
    variant: Kernel, gpu: Gpu, grid: tuple[int, ...], arguments: tuple, split: int, matrix: tuple[int, ...]
) -> Launcher:
    spare_bytes = variant.spare_bytes(split)
    launch = driver.TensorMapLaunch(*load(variant, gpu), gpu.index, grid, _flat(arguments), True, split, spare_bytes)
    return launch.describe(*matrix)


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
    return binary, driver.load(binary, gpu.index, variant.most_spare_bytes(gpu))


def _flat(arguments: Sequence) -> list[int]:
    return [leaf for item in arguments for leaf in (_flat(item) if isinstance(item, tuple) else [item])]
