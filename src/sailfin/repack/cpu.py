"""The repacker for the CPU: two Numba loops, compiled once for all layouts. They release the GIL."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any

import numba
import numpy as np
import torch

from .route import Axis, Route

LINE_WORDS, TILE_WORDS = 64, 1 << 13
PANEL_COLUMNS = 1024  # a gather reads each word once for every value in it, so it works on panels that stay cached


def _compiled(function: Callable[..., None]) -> Callable[..., None]:
    cached = functools.cache(lambda: numba.njit(nogil=True, cache=True)(function))
    uncached = numba.njit(nogil=True)(function)

    def call(*arguments: Any) -> None:
        # No writable folder, a full disk and a damaged entry all raise differently. A fault of ours raises again.
        if not uncached.signatures:
            with contextlib.suppress(Exception):
                return cached()(*arguments)
        return uncached(*arguments)

    return call


def move(source: torch.Tensor, out: torch.Tensor, route: Route) -> None:
    flat = source.as_strided((route.source_span,), (1,))
    _move_tiles(flat.numpy().view(np.uint32), out.view(-1).numpy().view(np.uint32), *_schedule(route))


def take_rows(source: torch.Tensor, out: torch.Tensor, width: int, index: torch.Tensor) -> None:
    _take_rows(source.numpy().view(np.uint32), out.numpy().view(np.uint32), width, index.numpy())


def _offsets(axes: Iterable[tuple[int, int]]) -> np.ndarray:
    """Every sum of multiples of the strides, from (size, stride) pairs with the slowest first."""
    offsets = np.zeros(1, np.uint64)
    for size, stride in axes:
        offsets = np.add.outer(offsets, np.arange(size, dtype=np.uint64) * np.uint64(stride)).ravel()
    return offsets


@functools.lru_cache(maxsize=64)
def _schedule(route: Route) -> tuple[np.ndarray, ...]:
    """For each side: where the tiles start, where a tile's lines start, and each word's slot in the buffer."""
    tile, outer = route.split(LINE_WORDS, TILE_WORDS, odd=True)
    # Pairs are slowest in the buffer, so that their swaps run over long vectors.
    axes: list[Axis] = [*tile.pairs, *sorted(tile.axes, key=lambda axis: -axis.source)]
    slots = np.cumprod([1] + [axis.size for axis in reversed(axes)])[-2::-1].tolist()
    tables: list[np.ndarray] = []
    for side in (1, 2):
        ordered = sorted(((axis[side], axis.size, slot) for axis, slot in zip(axes, slots, strict=True)), reverse=True)
        across, line = list(ordered), 1
        while across and across[-1][0] == line:
            line *= across.pop()[1]
        tables += [
            _offsets((axis.size, axis[side]) for axis in outer),
            _offsets((size, stride) for stride, size, _ in across),
            _offsets((size, slot) for _, size, slot in ordered).astype(np.uint16).reshape(-1, line),
        ]
    return *tables, *(np.array(swaps, np.uint32).reshape(-1, 2) for swaps in (route.pair_swaps, route.word_swaps))


@_compiled
def _move_tiles(
    source: np.ndarray,
    out: np.ndarray,
    read_tiles: np.ndarray,
    read_lines: np.ndarray,
    read_slots: np.ndarray,
    write_tiles: np.ndarray,
    write_lines: np.ndarray,
    write_slots: np.ndarray,
    pair_swaps: np.ndarray,
    word_swaps: np.ndarray,
) -> None:
    buffer = np.empty(read_slots.size, np.uint32)
    for tile in range(len(read_tiles)):
        for line in range(len(read_lines)):
            words, slots = source[read_tiles[tile] + read_lines[line] :], read_slots[line]
            for i in range(len(slots)):
                buffer[slots[i]] = words[i]
        for pair in range(len(pair_swaps)):
            shift, mask = pair_swaps[pair, 0] & 31, pair_swaps[pair, 1]
            half = len(buffer) >> pair + 1
            for start in range(0, len(buffer), 2 * half):
                first, second = buffer[start:], buffer[start + half :]
                for i in range(half):
                    change = np.uint32((first[i] >> shift ^ second[i]) & mask)
                    second[i] ^= change
                    first[i] ^= change << shift
        for swap in range(len(word_swaps)):
            shift, mask = word_swaps[swap, 0] & 31, word_swaps[swap, 1]
            for i in range(len(buffer)):
                change = np.uint32((buffer[i] >> shift ^ buffer[i]) & mask)
                buffer[i] ^= change ^ change << shift
        for line in range(len(write_lines)):
            words, slots = out[write_tiles[tile] + write_lines[line] :], write_slots[line]
            for i in range(len(slots)):
                words[i] = buffer[slots[i]]


@_compiled
def _take_rows(source: np.ndarray, out: np.ndarray, width: int, index: np.ndarray) -> None:
    """Streams run down the columns. A value that spans two words on either side moves in pieces."""
    for panel, row in np.ndindex(-(-out.shape[1] // PANEL_COLUMNS), len(out)):
        start = panel * PANEL_COLUMNS
        words = out[row, start : start + PANEL_COLUMNS]
        words[:] = 0
        bit, end = 32 * row, min(32 * row + 32, len(index) * width)
        while bit < end:
            origin = index[bit // width] * width + bit % width
            count = min(width - bit % width, 32 - origin % 32, end - bit)
            line, down, up, mask = source[origin // 32, start:], origin & 31, bit & 31, np.uint32((1 << count) - 1)
            for i in range(len(words)):
                words[i] |= np.uint32(line[i] >> down & mask) << up
            bit += count
