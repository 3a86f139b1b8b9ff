"""The cost model that picks a call's kernel and plan.

Constants are microseconds on an H100, fitted to timings of all plans on real layers' shapes. Only their ratios matter.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from statistics import NormalDist
from typing import NamedTuple

from ...bits import ceil_div
from .call import reads_x
from .codec import STEP, TILE, Codec
from .decoder import Activation, Decoder
from .gpu import Gpu
from .layout import Layout
from .plans import Plan, plans, tile_rows
from .residence import Residence
from .tiling import Tiling
from .variant import Matmul

Choice = tuple[Matmul, Plan]
MOST_BLOCKS = 65535  # along a grid's second and third axes
PREPARE, PREPARE_PER_INPUT = 0.792, 8.12e-7
BYTES_PER_MICROSECOND = 3.54e6


class ResidentCosts:
    start = 0.182
    warp = 0.0403
    block = 0.352
    read_x = 6.71e-6  # for each input of each block
    no_head_start = 0.427
    crowding = 0.0321  # for each spare place
    doubling = 0.153  # how often a processor with room takes twice its share, behind another layer's kernel
    decode = 0.0492  # for each step of 16 int4 outputs, and then for each token that is gathered:
    gather = 0.0262
    gather_one = 0.014  # in the tile for one token, which has no loop over them
    latency = 0.409  # of a step, and then of a whole queue:
    queue = 0.42
    starving = 0.014  # for each KB on its way to a processor past enough: more lets some starve others
    enough = 76.6
    most_starving = 0.6


class WgmmaCosts:
    start = 1.2
    next_wave = 0.702
    no_head_start = 1.24
    crowding = 0.147  # blocks that each spare place adds to the busiest processor
    cluster = 0.0893
    shared_inboxes = 0.143
    store = 0.00408  # for each token of 64 outputs, and then for each other block that they are sent to:
    send = 0.00905
    decode = 0.109  # for each step of 64 int4 outputs, and then for each of their tokens:
    multiply = 0.00237
    group_step = 0.00798
    block_step = 0.0134
    read_x = 0.00177  # for each step of one token
    latency = 0.158  # of a step, and then of a whole ring:
    ring = 0.539


class MmaCosts(NamedTuple):
    start: float
    latency: float  # for each queue of steps
    decode: float  # for each step of 16 int4 outputs, and then for each of the tile's tokens:
    multiply: float
    read_x: float  # for each step of one token
    next_wave: float = 0.718
    no_head_start: float = 0.612
    crowding: float = 0.166
    bytes_per_microsecond: float = 4.01e6


DIRECT = MmaCosts(1.38, 0.85, 0.0101, 0.0, 0.00279)
STAGED = MmaCosts(1.9, 0.514, 0.0128, 0.00087, 0.000384)


def choose(candidates: Sequence[Matmul], layout: Layout, rows: int, gpu: Gpu) -> Choice:
    half_full = [variant for variant in candidates if variant.tile.narrowest < max(2 * rows, 32)]
    return min(weighed(half_full or candidates, layout, rows, gpu), key=lambda pair: pair[0])[1]


def weighed(candidates: Sequence[Matmul], layout: Layout, rows: int, gpu: Gpu) -> Iterator[tuple[float, Choice]]:
    for variant in candidates:
        for plan in plans(variant, layout, rows, gpu):
            yield microseconds(variant, plan, layout, rows, gpu), (variant, plan)


class _Job(NamedTuple):
    tiles: float
    steps: int
    rows: float  # in a tile
    effort: float
    bytes_read: float


def microseconds(variant: Matmul, plan: Plan, layout: Layout, rows: int, gpu: Gpu) -> float:
    """The busiest processor's time, blended with the time to read the weights."""
    tile, token_tiles = variant.tile, expected_tiles(rows, tile_rows(variant, plan), layout.experts)
    if tile.kernel == "triton":
        return token_tiles * (tile.tokens + 64)
    output_tiles = ceil_div(layout.outputs, (plan if isinstance(plan, Tiling) else tile).outputs)
    if not tile.persistent and output_tiles > MOST_BLOCKS:
        return math.inf
    effort, matrices = (
        _effort(layout.codecs[-1], variant.activation, tile.tokens),
        expected_tiles(rows, rows, layout.experts),
    )
    job = _Job(token_tiles * output_tiles, layout.width // STEP, rows / token_tiles, effort, matrices * layout.size)
    if isinstance(plan, Residence):
        time = _resident(variant, plan, job, gpu)
    else:
        time = _wgmma(variant, plan, job, gpu) if plan else _mma(variant, job, rows / matrices, gpu)
    return time + (not reads_x(layout, variant)) * (PREPARE + PREPARE_PER_INPUT * rows * layout.width)


def _slowest(*times: float) -> float:
    """Of things that overlap, though never quite."""
    return sum(time**3 for time in times) ** (1 / 3)


def _lack_of_room(places: int, blocks: float) -> float:
    """The share of the next call's blocks that do not fit beside this many on each processor."""
    return min(max(2 - places / blocks, 0), 1)


def _resident(variant: Matmul, plan: Residence, job: _Job, gpu: Gpu) -> float:
    costs, blocks = ResidentCosts, ceil_div(plan.blocks, gpu.processors)
    places = variant.places(plan.warps, plan.shared_bytes, gpu)
    at_once = min(blocks, places)
    gather = variant.gathers * (costs.gather_one if variant.tile.tokens == 1 else costs.gather * job.rows)
    decode = ceil_div(at_once * plan.warps, 4) * (costs.decode * job.effort + gather)
    decode *= 1 + costs.doubling * min(places / at_once - 1, 1)
    latency = costs.latency + costs.queue / variant.tile.depth
    busy = ceil_div(blocks, places) * plan.rounds * _slowest(decode, latency)
    fixed = costs.start + costs.warp * plan.warps + blocks * (costs.block + costs.read_x * job.rows * job.steps * STEP)
    fixed += costs.no_head_start * _lack_of_room(places, plan.blocks / gpu.processors)
    excess = max(at_once * plan.warps * plan.queue_bytes / 1000 - costs.enough, 0)
    fixed += min(costs.starving * excess, costs.most_starving)
    fixed += costs.crowding * min(places - at_once, at_once + 1) * (places != 2 * blocks)
    return fixed + _slowest(busy, job.bytes_read / BYTES_PER_MICROSECOND)


def _wgmma(variant: Matmul, plan: Tiling, job: _Job, gpu: Gpu) -> float:
    costs, tile, split, places, groups = WgmmaCosts, variant.tile, plan.split, plan.places, plan.outputs / 64
    width = tile.width_for(plan.height)
    if variant.grouped:  # an expert's last tile takes a narrower loop
        width = min(width, round(job.rows + tile.narrowest / 2))
    decode = groups * (costs.decode * job.effort + costs.group_step / tile.rows) + costs.block_step
    multiply, read_x = (
        variant.operand_bytes / 2 * time for time in (groups * width * costs.multiply, plan.height * costs.read_x)
    )
    latency = costs.latency * tile.rows + costs.ring / plan.memory.stages
    finish = groups * job.rows * (costs.store + costs.send * (split - 1)) / split

    def wave(blocks: float) -> float:
        return (
            ceil_div(job.steps, split) * _slowest(blocks * _slowest(decode, multiply, read_x), latency)
            + blocks * finish
        )

    earlier, left = divmod(math.ceil(job.tiles) - 1, gpu.clusters(split, places))
    last: float = gpu.places_for(left + 1, split, places)
    share = job.tiles * split / gpu.processors
    if not earlier and places > last and share > 0.5:
        last += costs.crowding * (places - share)  # blocks go wherever the previous call leaves room
    busy = earlier * (wave(places) + costs.next_wave * (not tile.persistent)) + wave(last)
    fixed = costs.start + costs.no_head_start * _lack_of_room(places, share) / places
    fixed += (split > 1) * (costs.cluster + costs.shared_inboxes * (not plan.memory.inboxes_at))
    return fixed + _slowest(busy, job.bytes_read / BYTES_PER_MICROSECOND)


def _mma(variant: Matmul, job: _Job, rows: float, gpu: Gpu) -> float:
    tile = variant.tile
    costs, places = STAGED if tile.stages else DIRECT, variant.places(tile.warps, variant.shared_bytes, gpu)
    blocks: float = math.ceil(job.tiles / gpu.processors)
    waves = math.ceil(blocks / places)
    fixed = costs.start + costs.next_wave * (waves - 1)
    fixed += costs.no_head_start * (2 * blocks > places and not variant.grouped)
    blocks += costs.crowding * max(0, places - blocks) * (2 * job.tiles > gpu.processors)
    work = tile.warps * tile.rows * (costs.decode * job.effort + costs.multiply * tile.tokens)
    work += tile.warps_k * min(rows, tile.tokens) * costs.read_x
    busy = ceil_div(job.steps, tile.warps_k) * (waves * costs.latency / tile.depth + blocks * work)
    return fixed + math.hypot(busy, job.bytes_read / costs.bytes_per_microsecond)


@functools.lru_cache(256)
def expected_tiles(rows: int, tokens: int, experts: int) -> float:
    """For rows that fall at random among the experts, each of which fills its own tiles."""
    if not experts:
        return ceil_div(rows, tokens)
    mean = rows / experts
    if mean > 4 * tokens:
        return experts * (mean / tokens + 0.5)
    count = NormalDist(mean, mean**0.5)
    return experts * (1 - (1 - 1 / experts) ** rows + sum(1 - count.cdf(tokens * more + 0.5) for more in range(1, 9)))


@functools.cache
def _effort(codec: Codec, activation: Activation, tokens: int) -> float:
    """A step's instructions, relative to int4's. About 88 do not decode."""
    decoder = Decoder(codec, activation, [f"w{word}" for word in range(codec.code_words + codec.table_words)])
    for pair in range(TILE * STEP // 64):
        decoder.weight(pair, codec.scaled and not (tokens == 8 and codec.scales_sums(tokens)))
    return (88 + len(decoder)) / 168
