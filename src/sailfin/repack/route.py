"""From two orders of named axes to word moves and bit swaps, which every device runs in its own way.

Each axis is cut into factors of two and an odd rest. The last factors of a side number the fields in a word; the
others number the words. A factor that enters the word trades places with one that leaves it, which is a masked swap
between two words. Masked swaps inside each word then put its factors in order.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

Factor = tuple[str, int, int]  # axis, the step along it, size
Side = tuple[tuple[str, ...], ...]  # the axes of each dimension, slowest first


class Axis(NamedTuple):
    size: int
    source: int  # strides, in words
    target: int


class Swap(NamedTuple):
    """The bits under `mask` trade places with those `shift` higher."""

    shift: int
    mask: int


@dataclass(frozen=True, eq=False)
class Route:
    shape: tuple[int, ...]  # of the contiguous result
    axes: tuple[Axis, ...]  # that only move words
    pairs: tuple[Axis, ...]  # of size 2: the words that trade fields
    pair_swaps: tuple[Swap, ...]  # for each pair: the second word's masked bits against the first word's higher ones
    word_swaps: tuple[Swap, ...]

    @property
    def source_span(self) -> int:
        return 1 + sum((axis.size - 1) * axis.source for axis in self.axes + self.pairs)

    def split(self, line: int, limit: int, odd: bool) -> tuple["Route", list[Axis]]:
        """A tile of at most `limit` words, with lines of about `line` words on both sides, and the axes over tiles."""
        inner: set[Axis] = set()
        size = 1 << len(self.pairs)
        by_source = sorted(self.axes, key=lambda axis: axis.source)
        by_target = sorted(self.axes, key=lambda axis: axis.target)
        wanted = [axis for axis in by_source if axis.source < line] + [axis for axis in by_target if axis.target < line]
        for axis in wanted + [axis for both in zip(by_source, by_target, strict=True) for axis in both]:
            if axis not in inner and (axis.size == 2 or (odd and axis in wanted)) and size * axis.size <= limit:
                inner.add(axis)
                size *= axis.size
        tile = replace(self, axes=tuple(axis for axis in self.axes if axis in inner))
        return tile, merge([axis for axis in self.axes if axis not in inner])


def merge(axes: list[Axis]) -> list[Axis]:
    """Join neighbours that are one axis on both sides."""
    merged: list[Axis] = []
    for axis in axes:
        if merged and merged[-1][1:] == (axis.size * axis.source, axis.size * axis.target):
            axis = axis._replace(size=axis.size * merged.pop().size)
        merged.append(axis)
    return merged


def find_route(source: Side, target: Side, sizes: dict[str, int], strides: tuple[int, ...], bits: int) -> Route:
    """`strides` are the source's. The last dimension of each side is packed in words of 32 // bits fields."""
    depth = (32 // bits).bit_length() - 1
    source_words, fields = _factors(source, sizes, depth)
    target_words, wanted = _factors(target, sizes, depth)
    shape = tuple(math.prod(size for *_, size in dimension) for dimension in target_words)
    read = _strides(source_words, strides)
    written = _strides(target_words, tuple(math.prod(shape[index + 1 :]) for index in range(len(shape))))

    pairs, pair_swaps, word_swaps = [], [], []
    leaving = [place for place, factor in enumerate(fields) if factor not in wanted]
    # A factor that can enter at its final place saves a swap.
    for place in sorted(leaving, key=lambda place: wanted[place] in fields):
        entering = next(factor for factor in (wanted[place], *wanted) if factor not in fields)
        pairs.append(Axis(2, read[entering], written[fields[place]]))
        pair_swaps.append(Swap(bits << place, _bits_without(bits << place)))
        fields[place] = entering
    for low, factor in enumerate(wanted):
        if (high := fields.index(factor)) != low:
            mask = _bits_without(bits << high) & ~_bits_without(bits << low)
            word_swaps.append(Swap((bits << high) - (bits << low), mask))
            fields[low], fields[high] = fields[high], fields[low]
    axes = [Axis(factor[2], read[factor], stride) for factor, stride in written.items() if factor in read]
    axes.sort(key=lambda axis: -axis.target)
    return Route(shape, tuple(axes), tuple(pairs), tuple(pair_swaps), tuple(word_swaps))


def _factors(side: Side, sizes: dict[str, int], depth: int) -> tuple[list[list[Factor]], list[Factor]]:
    """The factors of each dimension and of the word, fastest first."""
    dimensions = []
    for names in side:
        factors: list[Factor] = []
        for name in reversed(names):
            even = sizes[name] & -sizes[name]
            factors += [(name, 1 << power, 2) for power in range(even.bit_length() - 1)]
            factors += [(name, even, sizes[name] // even)] * (sizes[name] != even)
        dimensions.append(factors)
    fields, dimensions[-1] = dimensions[-1][:depth], dimensions[-1][depth:]
    assert [size for *_, size in fields] == [2] * depth, f"{side} with {sizes} does not fill whole words"
    return dimensions, fields


def _strides(dimensions: list[list[Factor]], strides: tuple[int, ...]) -> dict[Factor, int]:
    found = {}
    for factors, stride in zip(dimensions, strides, strict=True):
        for factor in factors:
            found[factor], stride = stride, stride * factor[2]
    return found


def _bits_without(power: int) -> int:
    """The bits of a word whose position lacks this power of two."""
    return sum(1 << position for position in range(32) if not position & power)
