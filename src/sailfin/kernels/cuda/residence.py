"""How a call of the resident kernel divides its work and its shared memory."""

from typing import NamedTuple

from ...bits import ceil_div
from .codec import STEP, TILE
from .gpu import Gpu
from .layout import Layout
from .variant import AFFINE_BYTES, QUAD_BYTES, RESIDENT_HEADER, Matmul

LEAST_WARPS, MOST_WARPS = 4, 32


class Residence(NamedTuple):
    blocks: int
    tiles: int  # in each block
    turns: int  # warps for each tile
    rounds: int  # steps for each warp
    warps: int
    queue_bytes: int  # of each warp
    places: int  # blocks that fit on a processor
    shared_bytes: int

    @classmethod
    def of(cls, variant: Matmul, layout: Layout, rows: int, tiles: int, turns: int, gpu: Gpu) -> "Residence | None":
        """None if it does not fit. A processor has room for two calls at most: with more, blocks spread unevenly."""
        rounds, warps = ceil_div(layout.width // STEP, turns), max(tiles * turns, LEAST_WARPS)
        queue_bytes = max(min(rounds, variant.tile.depth) * variant.slot_bytes, QUAD_BYTES)
        gathering = 2 * (layout.width + rows * warps * STEP) * variant.gathers
        shared_bytes = (
            RESIDENT_HEADER + AFFINE_BYTES * tiles + 2 * rows * layout.width + gathering + warps * queue_bytes
        )
        blocks = ceil_div(layout.outputs, TILE * tiles)
        if not (places := min(variant.places(warps, shared_bytes, gpu), 2 * ceil_div(blocks, gpu.processors))):
            return None
        shared_bytes = max(shared_bytes, gpu.shared_bytes_for_at_most(places))
        return cls(blocks, tiles, turns, rounds, warps, queue_bytes, places, shared_bytes)
