"""Moving packed codes: between layouts written as named axes, and into another order of columns."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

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
        out = tensor.new_empty(route.shape)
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
    words = bits.word_count(len(index), width)
    if codes.ndim > 2:
        return torch.stack([take_columns(matrix, width, index) for matrix in codes])
    if codes.numel() >= SMALLEST_COMPILED:
        out = codes.new_empty(words, len(codes))
        if _run_compiled("take_rows", contiguous(codes.T), out, width, index.long().contiguous()):
            return out.T
    return recode(codes, width, codes.shape[-1] * 32 // width, width, lambda values: values[..., index])


def recode(
    codes: torch.Tensor, width: int, count: int, new_width: int, change: Callable[[torch.Tensor], torch.Tensor]
) -> torch.Tensor:
    """Bit streams of `change(values)`, which works on rows of uint8, a slab at a time."""
    slabs = bits.slabs(codes.shape[-2], count * math.prod(codes.shape[:-2]), codes.device)
    parts = [bits.pack(change(bits.unpack(codes[..., rows, :], width, count)), new_width) for rows in slabs]
    return torch.cat(parts, -2)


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
