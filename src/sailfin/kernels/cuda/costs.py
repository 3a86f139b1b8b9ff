"""The cost model that picks a call's tile, and how many blocks share its work."""

import functools
import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

from ...bits import ceil_div
from .call import reads_x
from .codec import STEP, TILE, Codec
from .decoder import Activation, Decoder
from .gpu import Gpu
from .layout import Layout
from .residence import Residence
from .variant import MAX_SPLIT, SCATTERED_ROWS, Matmul

Choice = tuple[Matmul, int]
MOST_BLOCKS = 65535  # along a grid's second or third axis


class Costs(NamedTuple):
    """Microseconds on an H100, fitted to timings of all tiles on real layers' shapes. Only their ratios matter."""

    start: float
    latency: float  # for each queue of steps
    decode: float  # for each step of 16 int4 outputs, and then for each of the tile's tokens:
    multiply: float
    read_x: float  # for each step of one token


DIRECT = Costs(1.38, 0.85, 0.0101, 0.0, 0.00279)
STAGED = Costs(1.9, 0.514, 0.0128, 0.00087, 0.000384)
WGMMA = Costs(1.57, 0.254, 0.0189, 0.000363, 0.00014)
RESIDENT = Costs(1.46, 0.865, 0.0158, 0.0, 0.00195)
SCATTER = 0.01  # for each step of one token
NEXT_WAVE = 0.718
NO_HEAD_START = 0.612  # if the next call's blocks do not fit beside these
EXCHANGE_PER_QUAD = 0.0212
PREPARE, PREPARE_PER_INPUT = 1.33, 8.12e-7
BYTES_PER_MICROSECOND = 4.01e6
# Blocks go wherever the previous call leaves room, so each spare place adds this many to the busiest processor.
CROWDING = 0.166
CLUSTER_SLACK = 28  # large clusters spread as unevenly as this many more blocks would


def choose(candidates: Sequence[Matmul], layout: Layout, rows: int, gpu: Gpu) -> Choice:
    half_full = [variant for variant in candidates if variant.tile.tokens < max(2 * rows, 32)]
    return fastest(half_full or candidates, layout, rows, gpu)[1]


def fastest(candidates: Sequence[Matmul], layout: Layout, rows: int, gpu: Gpu) -> tuple[float, Choice]:
    options = [(variant, split) for variant in candidates for split in splits(variant, layout, rows, gpu)]
    return min(((microseconds(*option, layout, rows, gpu), option) for option in options), key=lambda pair: pair[0])


def splits(variant: Matmul, layout: Layout, rows: int, gpu: Gpu) -> Sequence[int]:
    """How many blocks may share a tile; for the resident kernel, a processor."""
    if variant.tile.kernel == "resident":
        options = (1, 2) if rows <= (SCATTERED_ROWS if variant.scatters else variant.tile.tokens) else ()
        return [count for count in options if Residence.of(variant, layout, rows, count, gpu).fits(gpu)]
    if layout.mode.batch_invariant or not variant.splits_on(gpu):
        return (1,)
    return range(1, min(MAX_SPLIT, ceil_div(layout.width // STEP, 2)) + 1)


def microseconds(variant: Matmul, split: int, layout: Layout, rows: int, gpu: Gpu) -> float:
    """The busiest processor's time, blended with the time to read the weights."""
    tile, steps, matrices = variant.tile, layout.width // STEP, expected_tiles(rows, rows, layout.experts)
    token_tiles = expected_tiles(rows, tile.tokens, layout.experts)
    if tile.kernel == "triton":
        return token_tiles * (tile.tokens + 64)
    if tile.kernel == "resident":
        own = Residence.of(variant, layout, rows, split, gpu)
        costs, split, total, shared_bytes = RESIDENT, 1, float(own.blocks), own.shared_bytes
        rounds, tiles, turns = own.rounds, own.tiles * own.turns, steps / own.rounds
    else:
        output_tiles = ceil_div(layout.outputs, tile.outputs)
        if not tile.persistent and max(token_tiles * tile.splits, output_tiles) > MOST_BLOCKS:
            return math.inf
        costs = WGMMA if tile.kernel == "wgmma" else STAGED if tile.stages else DIRECT
        total, shared_bytes = token_tiles * output_tiles * split, variant.shared_bytes(split)
        rounds, tiles, turns = ceil_div(steps, split * tile.warps_k), tile.warps * tile.rows, tile.warps_k

    places = variant.places(shared_bytes, gpu)
    waves = math.ceil(total / (gpu.processors * places * _usable(split, places)))
    blocks: float = min(math.ceil((total + CLUSTER_SLACK * (split > 2)) / gpu.processors), waves * places)
    if costs is WGMMA and waves > 1:
        blocks = waves * places
    fixed = costs.start + NEXT_WAVE * (waves - 1) * (not tile.persistent)
    fixed += NO_HEAD_START * (2 * blocks > places and not variant.grouped)
    fixed += (split > 1) * waves * EXCHANGE_PER_QUAD * tile.quads
    fixed += (not reads_x(layout, variant)) * (PREPARE + PREPARE_PER_INPUT * rows * layout.width)
    fixed += variant.scatters * blocks * SCATTER * rows * steps
    blocks += CROWDING * max(0, places - blocks) * (2 * total > gpu.processors and costs is not RESIDENT)

    decode = costs.decode * _effort(layout.codecs[-1], variant.activation, tile.tokens)
    work = tiles * (decode + costs.multiply * tile.tokens * variant.operand_bytes / 2)
    work += turns * min(rows / matrices, tile.tokens) * costs.read_x
    busy = rounds * (waves * costs.latency / tile.depth + blocks * work)
    return fixed + math.hypot(busy, matrices * layout.size / BYTES_PER_MICROSECOND)


def expected_tiles(rows: int, tokens: int, experts: int) -> float:
    """For rows that fall at random among the experts, each of which fills its own tiles."""
    if not experts:
        return ceil_div(rows, tokens)
    mean = rows / experts
    if mean > 4 * tokens:
        return experts * (mean / tokens + 0.5)
    count = NormalDist(mean, mean**0.5)
    return experts * (1 - (1 - 1 / experts) ** rows + sum(1 - count.cdf(tokens * more + 0.5) for more in range(1, 9)))


def _usable(split: int, places: int) -> float:
    """The share of all places that clusters can fill. Each lies within a group of about 16 processors."""
    if split <= 2:
        return 1
    divides = split <= 4 or (16 * places % split == 0 and split <= 2 * places)
    return 0.97 if places > 1 and divides else 0.84


@functools.cache
def _effort(codec: Codec, activation: Activation, tokens: int) -> float:
    """A step's instructions, relative to int4's. About 88 do not decode."""
    decoder = Decoder(codec, activation, [f"w{word}" for word in range(codec.code_words + codec.table_words)])
    for pair in range(TILE * STEP // 64):
        decoder.weight(pair, codec.scaled and not (tokens == 8 and codec.scales_sums(tokens)))
    return (88 + len(decoder)) / 168
