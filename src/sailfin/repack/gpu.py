"""The repacker for GPUs. A block loads a tile as a cube with sides of 2, swaps bits in registers, and stores it."""

import functools
import math
from typing import Any

import torch
import triton
import triton.language as tl

from .route import Route

LINE_WORDS, TILE_WORDS = 32, 2048
VECTOR_WORDS = 4
TAKEN_COLUMNS = 512


def move(source: torch.Tensor, out: torch.Tensor, route: Route) -> Any:
    blocks, arguments = _schedule(route)
    return _move_tiles[(blocks,)](source, out, *arguments)


def take_rows(source: torch.Tensor, out: torch.Tensor, width: int, index: torch.Tensor) -> Any:
    # Rows vary fastest, so that blocks which run together find the same columns in the cache.
    blocks = len(out) * triton.cdiv(out.shape[1], TAKEN_COLUMNS)
    return _take_rows[(blocks,)](source, out, index, len(index), *out.shape, width, TAKEN_COLUMNS)


@functools.lru_cache(maxsize=64)
def _schedule(route: Route) -> tuple[int, tuple[Any, ...]]:
    tile, outer = route.split(LINE_WORDS, TILE_WORDS, odd=False)
    axes = [*tile.pairs, *tile.axes]
    # A thread holds the slowest sides of the cube and one vector, so pairs that load as the slowest stay in it.
    loaded = sorted(axes, key=lambda axis: (axis not in tile.pairs or axis.source < VECTOR_WORDS, -axis.source))
    stored = sorted(axes, key=lambda axis: -axis.target)
    swaps = route.pair_swaps + route.word_swaps
    wide = max(route.source_span, math.prod(route.shape)) >= 1 << 31
    return math.prod(axis.size for axis in outer), (
        tuple(tuple(axis) for axis in reversed(outer)),
        tuple(axis.source for axis in reversed(loaded)),
        tuple(axis.target for axis in reversed(stored)),
        _vector([axis.source for axis in loaded], [axis.source for axis in outer]),
        _vector([axis.target for axis in stored], [axis.target for axis in outer]),
        tuple(1 << loaded.index(pair) for pair in tile.pairs),
        tuple(swap.shift for swap in swaps),
        tuple(swap.mask for swap in swaps),
        tuple(tl.constexpr(loaded.index(axis)) for axis in stored),
        tl.int64 if wide else tl.int32,
    )


def _vector(tile_strides: list[int], outer_strides: list[int]) -> int:
    """How many words one aligned access can move."""
    vectorised = tile_strides[-2:] == [2, 1] and math.gcd(*tile_strides[:-2], *outer_strides) % VECTOR_WORDS == 0
    return VECTOR_WORDS if vectorised else 1


@triton.jit
def _offsets(start: tl.tensor, strides: tl.tuple, vector: tl.constexpr) -> tl.tensor:
    index = tl.arange(0, 1 << len(strides)).to(start.dtype)
    offsets = start + index % vector
    for side in tl.static_range(vector // 2, len(strides)):
        offsets += (index >> side & 1) * strides[side]
    return tl.max_contiguous(tl.multiple_of(offsets, vector), vector)


@triton.jit
def _move_tiles(
    source: tl.tensor,
    out: tl.tensor,
    outer: tl.tuple,
    load_strides: tl.tuple,
    store_strides: tl.tuple,
    load_vector: tl.constexpr,
    store_vector: tl.constexpr,
    above_pair: tl.constexpr,
    shifts: tl.constexpr,
    masks: tl.constexpr,
    store_order: tl.tuple,
    index_type: tl.constexpr,
) -> None:
    block = tl.program_id(0).to(index_type)
    load_start, store_start = block * 0, block * 0
    for axis in tl.static_range(len(outer)):
        load_start += block % outer[axis][0] * outer[axis][1]
        store_start += block % outer[axis][0] * outer[axis][2]
        block //= outer[axis][0]
    words = tl.load(source + _offsets(load_start, load_strides, load_vector))
    size: tl.constexpr = words.shape[0]
    for swap in tl.static_range(len(shifts)):
        if swap < len(above_pair):
            first, second = words.reshape(above_pair[swap], 2, size // 2 // above_pair[swap]).permute(0, 2, 1).split()
            change = (first >> shifts[swap] ^ second) & masks[swap]
            words = tl.join(first ^ change << shifts[swap], second ^ change).permute(0, 2, 1).reshape(size)
        else:
            moved = (words >> shifts[swap] ^ words) & masks[swap]
            words ^= moved ^ moved << shifts[swap]
    words = words.reshape([2 for _ in store_order]).permute(store_order).reshape(size)
    tl.store(out + _offsets(store_start, store_strides, store_vector), words)


@triton.jit
def _take_rows(
    source: tl.tensor,
    out: tl.tensor,
    index: tl.tensor,
    count: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    width: tl.constexpr,
    span: tl.constexpr,
) -> None:
    """Streams run down the columns. A block builds part of a row from each value that has bits in it."""
    row = (tl.program_id(0) % rows).to(tl.int64)
    column = tl.program_id(0) // rows * span + tl.arange(0, span)
    words = tl.zeros((span,), tl.uint32)
    for step in tl.static_range(32 // width + 2 * (32 % width > 0)):
        value = row * 32 // width + step
        place = (value * width - row * 32).to(tl.int32)
        present = (value < count) & (place < 32)
        origin = tl.load(index + value, present, 0) * width
        line, shift = source + origin // 32 * columns + column, (origin % 32).to(tl.uint32)
        field = tl.load(line, column < tl.where(present, columns, 0), 0).to(tl.uint32) >> shift
        if 32 % width > 0:
            spans = column < tl.where(present & (shift + width > 32), columns, 0)
            field |= tl.load(line + columns, spans, 0).to(tl.uint32) << 1 << 31 - shift
        field = (field & (1 << width) - 1) >> tl.maximum(-place, 0).to(tl.uint32)
        words |= field << (tl.maximum(place, 0) % 32).to(tl.uint32)
    tl.store(out + row * columns + column, words.to(tl.int32), column < columns)
