"""The ways to launch a kernel that are worth weighing."""

import math
from collections.abc import Iterator

from ...bits import ceil_div
from .codec import STEP, TILE
from .gpu import Gpu
from .layout import Layout
from .residence import MOST_WARPS, Residence
from .tiling import Tiling
from .variant import MAX_SPLIT, Matmul

Plan = Residence | Tiling | None  # the `mma` and Triton kernels leave nothing open
MOST_UNBANDED = 16  # tiles of tokens. Only persistent blocks take them in bands that keep x in L2.


def tile_rows(variant: Matmul, plan: Plan) -> int:
    return plan.height if isinstance(plan, Tiling) else variant.tile.tokens


def plans(variant: Matmul, layout: Layout, rows: int, gpu: Gpu) -> Iterator[Plan]:
    if variant.tile.kernel == "resident":
        yield from _residences(variant, layout, rows, gpu) if rows <= variant.tile.tokens else ()
    elif variant.tile.kernel == "wgmma":
        for height in _heights(variant, layout, rows):
            for warps in range(4, variant.tile.warps_n + 1, 4):
                yield from _tilings(variant, layout, rows, height, warps, gpu)
    else:
        yield None


def _residences(variant: Matmul, layout: Layout, rows: int, gpu: Gpu) -> Iterator[Residence]:
    steps, all_tiles = layout.width // STEP, ceil_div(layout.outputs, TILE)
    waves = ceil_div(all_tiles, gpu.processors * MOST_WARPS)
    for tiles in {ceil_div(all_tiles, blocks * waves * gpu.processors) for blocks in (1, 2)}:
        for rounds in {ceil_div(steps, max(warps // tiles, 1)) for warps in range(8, MOST_WARPS + 1, 2)}:
            if plan := Residence.of(variant, layout, rows, tiles, ceil_div(steps, rounds), gpu):
                yield plan


def _heights(variant: Matmul, layout: Layout, rows: int) -> set[int]:
    """Experts' tiles are as high as a loop is wide. Others share the rows evenly."""
    widths = variant.tile.widths
    if layout.experts:
        return set(widths)
    most_tiles = math.inf if variant.tile.persistent else MOST_UNBANDED
    return {ceil_div(rows, tiles) for width in widths if (tiles := ceil_div(rows, width)) <= most_tiles}


def _tilings(variant: Matmul, layout: Layout, rows: int, height: int, warps: int, gpu: Gpu) -> Iterator[Tiling]:
    """A processor has room for just its own blocks, or for those of the next call too. With any other room, the next
    call's blocks spread unevenly, as they do behind a kernel that rewrites x."""
    tiles = ceil_div(rows, height) * ceil_div(layout.outputs, warps * variant.tile.rows * TILE)
    most_places = variant.places(warps, 0, gpu)
    fitting = (Tiling.of(variant, layout, height, warps, 1, places, gpu) for places in range(most_places, 0, -1))
    if (fullest := next(filter(None, fitting), None)) is None:
        return
    if layout.experts or tiles > gpu.clusters(1, fullest.places):
        yield fullest
        return
    calls = (1,) if variant.has_row_scales or layout.gather_at else (1, 2)
    most_split = 1 if layout.mode.batch_invariant else min(MAX_SPLIT, max(layout.width // STEP // 2, 1))
    for split in range(min(ceil_div(gpu.processors, 2 * tiles), most_split), most_split + 1):
        if own := gpu.places_for(tiles, split, fullest.places):
            yield from filter(None, (Tiling.of(variant, layout, height, warps, split, n * own, gpu) for n in calls))
