"""The tiles that each path has, and the cost model that picks one for a call."""

import functools
import math
from dataclasses import replace
from typing import NamedTuple

import torch

from ...bits import ceil_div
from .codec import STEP, Codec
from .gpu import Gpu
from .layout import Layout
from .variant import MAX_SPLIT, Matmul, Tile, activation_of

_FEW_TOKENS = (
    Tile("mma", 8, warps_n=1, rows=2, warps_k=8, registers=128),
    Tile("mma", 8, warps_n=1, rows=2, warps_k=2, registers=128),
    Tile("mma", 8, warps_n=1, warps_k=8, stages=4, depth=4, registers=128),
    Tile("mma", 8, warps_n=2, warps_k=4, stages=5, depth=5, registers=128),
    Tile("mma", 8, warps_n=1, rows=2, warps_k=4, stages=3, depth=3, registers=128),
    Tile("mma", 16, warps_n=2, warps_k=4, stages=4, depth=4, registers=128),
    Tile("mma", 16, warps_n=2, rows=4, warps_k=2, stages=4, depth=4),
)
TILES = {
    "wgmma": (
        *_FEW_TOKENS,
        Tile("wgmma", 16, warps_n=8, stages=8, depth=3, registers=104),
        Tile("wgmma", 32, warps_n=4, stages=4, depth=3, registers=104),
        Tile("wgmma", 64, warps_n=4, stages=3, depth=3, registers=104),
        Tile("wgmma", 128, warps_n=4, stages=3, depth=3, registers=200),
        Tile("wgmma", 128, warps_n=8, stages=4, depth=3, registers=232),
        Tile("wgmma", 128, warps_n=8, stages=5, depth=4, registers=232, persistent=True),
        Tile("wgmma", 256, warps_n=8, stages=3, depth=3, registers=232, persistent=True),
    ),
    "mma": (
        *_FEW_TOKENS,
        Tile("mma", 32, warps_n=2, rows=2, warps_k=4, stages=2, depth=2),
        Tile("mma", 32, warps_n=4, warps_k=2, stages=4, depth=4, registers=128),
        Tile("mma", 64, warps_n=4, rows=2, stages=3, depth=3),
        Tile("mma", 64, warps_n=8, rows=2, stages=3, depth=3),
    ),
    "triton": (Tile("triton", 16, warps_n=4), Tile("triton", 64, warps_n=4)),
    "torch": (),
}
NOMINAL_WORDS = 12  # the most that a lane's share of a step may be at the depths above
MOST_BLOCKS = 65535  # along a grid's second or third axis


class Costs(NamedTuple):
    """Microseconds on an H100, fitted to timings of all tiles on real layers' shapes. Only their ratios matter."""

    start: float  # for each wave of blocks
    latency: float  # for each wave's round of steps
    decode: float  # for each step of 16 outputs, and then for each of the tile's tokens:
    multiply: float
    read_x: float  # for each step of one token


DIRECT = Costs(1.93, 0.26, 0.00855, 0.0, 0.0051)
STAGED = Costs(2.21, 0.081, 0.0113, 0.0012, 0.0004)
WGMMA = Costs(2.39, 0.074, 0.0233, 0.00041, 0.0)
EXCHANGE_PER_QUAD = 0.028
BYTES_PER_MICROSECOND = 3.4e6
# Large clusters leave some processors of each group unused.
USABLE_BY_LARGE_CLUSTERS = 0.88
# Blocks go wherever the previous call leaves room, so each spare place adds this many to the busiest processor.
CROWDING = 0.24


def is_wide(layout: Layout, dtype: torch.dtype) -> bool:
    return activation_of(dtype).dtype in layout.wide_for


def variants(layout: Layout, dtype: torch.dtype, gpu: Gpu, path: str) -> tuple[Matmul, ...]:
    """Every matmul kernel that this path may use for a layout."""
    wide = is_wide(layout, dtype)
    if wide and path != "triton":
        return ()
    fitted = (fit(tile, layout.codecs, dtype, layout.outputs % 2 == 0, wide, gpu) for tile in TILES[path])
    return tuple(filter(None, fitted))


@functools.cache
def fit(tile: Tile, codecs: tuple[Codec, ...], dtype: torch.dtype, paired: bool, wide: bool, gpu: Gpu) -> Matmul | None:
    """Wider types get a shorter queue: the same bytes are on their way, in the same registers or shared memory."""
    widths = sorted(codec.code_words + codec.table_words for codec in codecs)
    words = sum(widths[-1 if tile.stages else -2 :])
    shortest = 2 if tile.stages else 1
    dependent = gpu.capability >= 90 and tile.kernel != "triton"
    for depth in range(max(shortest, min(tile.depth, tile.depth * NOMINAL_WORDS // words)), shortest - 1, -1):
        stages = depth if tile.kernel == "mma" and tile.stages else tile.stages
        variant = Matmul(replace(tile, depth=depth, stages=stages), codecs, dtype, paired, dependent, wide)
        if variant.shared_bytes(1) <= gpu.shared_bytes:
            return variant
    return None


def choose(candidates: tuple[Matmul, ...], layout: Layout, rows: int, gpu: Gpu) -> tuple[Matmul, int]:
    """The variant, and how many blocks split K."""
    if candidates[0].tile.kernel == "triton":
        return candidates[rows > candidates[0].tile.tokens], 1
    steps = layout.width // STEP
    options = [
        (variant, split)
        for variant in candidates
        for split in range(1, min(MAX_SPLIT, ceil_div(steps, 2)) + 1 if variant.splits_on(gpu) else 2)
    ]
    return min(options, key=lambda option: microseconds(option[0], option[1], rows, layout.outputs, steps, gpu))


def microseconds(variant: Matmul, split: int, rows: int, outputs: int, steps: int, gpu: Gpu) -> float:
    """The busiest processor's time, blended with the time to read the weights."""
    tile = variant.tile
    token_tiles, output_tiles = ceil_div(rows, tile.tokens), ceil_div(outputs, tile.outputs)
    if not tile.persistent and max(token_tiles * tile.splits, output_tiles) > MOST_BLOCKS:
        return math.inf
    costs = WGMMA if tile.kernel == "wgmma" else STAGED if tile.stages else DIRECT
    processors = gpu.processors * (USABLE_BY_LARGE_CLUSTERS if split > 2 else 1)
    total = token_tiles * output_tiles * split
    blocks = math.ceil(total / processors)
    registers = 32 * tile.warps * tile.registers + 128 * 24 * (tile.kernel == "wgmma")
    resident = min(65536 // registers, (gpu.shared_bytes + 1024) // (variant.shared_bytes(split) + 1024))
    waves = ceil_div(blocks, resident)
    crowd = CROWDING * max(0, resident - blocks) * (2 * total > gpu.processors)

    work = tile.warps * tile.rows * (costs.decode + costs.multiply * tile.tokens)
    work += tile.warps_k * min(rows, tile.tokens) * costs.read_x
    busy = ceil_div(ceil_div(steps, split), tile.warps_k) * (waves * costs.latency + (blocks + crowd) * work)
    busy += costs.start * (1 if tile.persistent else waves)
    busy += (split > 1) * waves * EXCHANGE_PER_QUAD * tile.quads
    return math.hypot(busy, outputs / 16 * steps * variant.slot_bytes / BYTES_PER_MICROSECOND)
