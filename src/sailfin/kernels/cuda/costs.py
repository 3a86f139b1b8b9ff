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
from .variant import Matmul, Tile

Choice = tuple[Matmul, Plan]
MOST_BLOCKS = 65535  # along a grid's second and third axes
BYTES_PER_MICROSECOND = 3.54e6


class PrepareCosts:
    """Of the kernel that rewrites x."""

    start = 0.792
    rewrite = 8.12e-7  # for each input of each token
    resident_wait = 7.88e-5  # for each input
    held_back = 0.341  # by a processor that has more resident warps than this:
    most_warps = 28


class ResidentCosts:
    start = 0.815
    next_wave = 1.42
    no_head_start = 0.909
    crowding = 0.836  # pairs of blocks with places to spare spread unevenly
    warp = 0.00832
    read_x = 7.04e-6  # for each input of each block
    round = 0.0612  # and then for each one that finds the queue run dry:
    dry_round = 0.0899
    fed_rounds = 2  # past the queue's depth, before it runs dry
    decode = 0.0213  # for each step of 16 int4 outputs, and then for each token that is gathered:
    gather = 0.00865
    gathering_loop = 0.381
    gathering_warp = 0.032  # when all gather one token at once after a head start, for each past these:
    free_gathering_warps = 12
    bytes_per_microsecond = 4.31e6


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
    suited = [variant for variant in candidates if _suits(variant.tile, rows, candidates)]
    return min(weighed(suited or candidates, layout, rows, gpu), key=lambda pair: pair[0])[1]


def _suits(tile: Tile, rows: int, candidates: Sequence[Matmul]) -> bool:
    """The narrowest resident tile that holds the rows does, and any other tile that they do not leave mostly empty."""
    if tile.kernel != "resident":
        return tile.narrowest < max(2 * rows, 32)
    widths = (other.tile.tokens for other in candidates if other.tile.kernel == "resident")
    return tile.tokens == min((width for width in widths if width >= rows), default=0)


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
    prepared = not reads_x(layout, variant)
    if isinstance(plan, Residence):
        time = _resident(variant, plan, job, prepared, gpu)
    else:
        time = _wgmma(variant, plan, job, gpu) if plan else _mma(variant, job, rows / matrices, gpu)
    return time + prepared * _prepare(plan, rows, layout.width, gpu)


def _prepare(plan: Plan, rows: int, width: int, gpu: Gpu) -> float:
    costs = PrepareCosts
    time = costs.start + costs.rewrite * rows * width
    if isinstance(plan, Residence):
        warps = min(ceil_div(plan.blocks, gpu.processors), plan.places) * plan.warps
        time += costs.resident_wait * width + costs.held_back * (warps > costs.most_warps)
    return time


def _slowest(*times: float) -> float:
    """Of things that overlap, though never quite."""
    return sum(time**3 for time in times) ** (1 / 3)


def _lack_of_room(places: int, blocks: float) -> float:
    """The share of the next call's blocks that do not fit beside this many on each processor."""
    return min(max(2 - places / blocks, 0), 1)


def _resident(variant: Matmul, plan: Residence, job: _Job, prepared: bool, gpu: Gpu) -> float:
    costs, tile, blocks = ResidentCosts, variant.tile, ceil_div(plan.blocks, gpu.processors)
    waves, lack = ceil_div(blocks, plan.places), _lack_of_room(plan.places, plan.blocks / gpu.processors)
    fixed = costs.start + costs.next_wave * (waves - 1) + costs.no_head_start * lack / plan.places
    fixed += costs.warp * plan.warps + costs.read_x * blocks * job.rows * job.steps * STEP
    fixed += waves * (costs.round * plan.rounds + costs.dry_round * max(plan.rounds - tile.depth - costs.fed_rounds, 0))
    fixed += costs.crowding * (not prepared and 1 < blocks < plan.places)
    if variant.gathers:
        fixed += costs.gathering_loop * (plan.rounds > 1)
        extra_warps = max(plan.warps - costs.free_gathering_warps, 0)
        fixed += costs.gathering_warp * extra_warps * (1 - lack) * (tile.tokens == 1)
    step = costs.decode * job.effort + costs.gather * job.rows * variant.gathers
    return fixed + max(blocks * plan.tiles * job.steps * step, job.bytes_read / costs.bytes_per_microsecond)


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
