"""Moving packed codes: between layouts written as named axes, and into another order of columns."""

import functools
import math
from dataclasses import dataclass

import numpy as np
import torch

from .. import bits, triton_guard
from .route import Route, Side, find_route, merge

# Below this many words, torch is done before a compiled kernel has loaded.
SMALLEST_COMPILED = 1 << 17
SMALLEST_GPU_TILE = 128  # a GPU's tile is a power of two that divides the tensor


@dataclass(frozen=True)
class Layout:
    """Two orders of the same axes. `Layout.of("n, k pair", "k, n pair", bits=4, pair=2)` transposes pairs.

    Commas part a tensor's dimensions, and the axes of each go from slowest to fastest. One axis of a dimension may
    have no size. With `bits` of 1, 2, 4 or 8, the last dimension counts the fields of int32 words; with 32 it counts
    elements of any type. Leading dimensions that are not named stay as they are.
    """

    source: Side
    target: Side
    bits: int
    sizes: tuple[tuple[str, int], ...]

    @classmethod
    def of(cls, source: str, target: str, bits: int = 32, **sizes: int) -> "Layout":
        first, second = (tuple(tuple(names.split()) for names in side.split(",")) for side in (source, target))
        return cls(first, second, bits, tuple(sizes.items()))

    @property
    def inverse(self) -> "Layout":
        return Layout(self.target, self.source, self.bits, self.sizes)

    def __call__(self, tensor: torch.Tensor) -> torch.Tensor:
        """A new contiguous tensor, from one with any strides."""
        route = self.route(tensor.shape, tensor.stride())
        out = _empty(route.shape, tensor)
        tiles_well = tensor.is_cpu or tensor.numel() % SMALLEST_GPU_TILE == 0
        if not (tiles_well and _run_compiled("move", tensor, out, route)):
            _move(tensor, out, route)
        return out

    @functools.lru_cache(maxsize=256)  # noqa: B019 (layouts are small constants)
    def route(self, shape: tuple[int, ...], strides: tuple[int, ...]) -> Route:
        stack = tuple((f"stack{index}",) for index in range(len(shape) - len(self.source)))
        sizes = dict(self.sizes)
        for names, length in zip(stack + self.source, (*shape[:-1], shape[-1] * 32 // self.bits), strict=True):
            rest = length // math.prod(sizes.get(name, 1) for name in names)
            sizes = dict.fromkeys(names, rest) | sizes
            assert math.prod(sizes[name] for name in names) == length, f"{shape} does not fit {self}"
        return find_route(stack + self.source, stack + self.target, sizes, strides, self.bits)


_COPY = Layout.of("rows, columns", "rows, columns")


def contiguous(tensor: torch.Tensor) -> torch.Tensor:
    """As `Tensor.contiguous`, which is slow on a transposed matrix."""
    if tensor.dtype != torch.int32 or tensor.ndim < 2 or tensor.is_contiguous():
        return tensor.contiguous()
    return _COPY(tensor)


def take_columns(codes: torch.Tensor, width: int, index: torch.Tensor) -> torch.Tensor:
    """Bit streams [..., N, words] of the values at `index`, which the caller has checked."""
    words, index = bits.word_count(len(index), width), index.long().contiguous()
    if codes.ndim > 2:
        return torch.stack([take_columns(matrix, width, index) for matrix in codes])
    if codes.numel() >= SMALLEST_COMPILED:
        out = _empty((words, len(codes)), codes)
        if _run_compiled("take_rows", contiguous(codes.T), out, width, index):
            return out.T
    count = codes.shape[-1] * 32 // width
    slabs = (bits.unpack(codes[rows], width, count) for rows in bits.slabs(len(codes), count, codes.device))
    return torch.cat([bits.pack(values.gather(1, index.expand(len(values), -1)), width) for values in slabs])


def _empty(shape: tuple[int, ...], like: torch.Tensor) -> torch.Tensor:
    """NumPy asks for huge pages and torch does not. Faulting in small ones takes longer than the repacking."""
    if like.is_cpu and like.dtype == torch.int32 and like.numel() >= SMALLEST_COMPILED:
        return torch.from_numpy(np.empty(shape, np.int32))
    return like.new_empty(shape)


def _run_compiled(kernel: str, source: torch.Tensor, out: torch.Tensor, *arguments: object) -> bool:
    if source.dtype != torch.int32 or source.numel() < SMALLEST_COMPILED:
        return False
    if not source.is_cpu:
        return triton_guard.attempt("repack.gpu", kernel, source, out, *arguments)
    from . import cpu

    getattr(cpu, kernel)(source, out, *arguments)
    return True


def _move(source: torch.Tensor, out: torch.Tensor, route: Route) -> None:
    axes = [*route.pairs, *merge(list(route.axes))]
    sizes = [axis.size for axis in axes]
    words = out.as_strided(sizes, [axis.target for axis in axes])
    words.copy_(source.as_strided(sizes, [axis.source for axis in axes]))
    for dimension, (shift, mask) in enumerate(route.pair_swaps):
        first, second = words.unbind(dimension)
        change = (first >> shift).bitwise_xor_(second).bitwise_and_(mask)
        second ^= change
        first ^= change.bitwise_left_shift_(shift)
    for shift, mask in route.word_swaps:
        change = (out >> shift).bitwise_xor_(out).bitwise_and_(mask)
        out ^= change
        out ^= change.bitwise_left_shift_(shift)
