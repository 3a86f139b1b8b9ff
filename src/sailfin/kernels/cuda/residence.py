"""How a call of the resident kernel divides its work and its shared memory."""

from typing import NamedTuple

from ...bits import ceil_div
from .codec import STEP, TILE
from .gpu import Gpu
from .layout import Layout
from .variant import QUAD_BYTES, RESIDENT_HEADER, Matmul


class Residence(NamedTuple):
    blocks: int
    tiles: int  # in each block
    turns: int  # warps for each tile
    rounds: int  # steps for each warp
    queue_bytes: int  # of each warp
    shared_bytes: int  # past the header

    @classmethod
    def of(cls, variant: Matmul, layout: Layout, rows: int, per_processor: int, gpu: Gpu) -> "Residence":
        """With a multiple of this many blocks for each processor, if that few cannot take all tiles."""
        tile, steps, all_tiles = variant.tile, layout.width // STEP, ceil_div(layout.outputs, TILE)
        blocks = per_processor * gpu.processors
        tiles = ceil_div(all_tiles, blocks * ceil_div(all_tiles, blocks * tile.warps))
        rounds = ceil_div(steps, tile.warps // tiles)
        queue_bytes = max(min(rounds, tile.depth) * variant.slot_bytes, QUAD_BYTES)
        shared_bytes = tile.warps * queue_bytes + rows * 2 * layout.width
        return cls(ceil_div(all_tiles, tiles), tiles, ceil_div(steps, rounds), rounds, queue_bytes, shared_bytes)

    def fits(self, gpu: Gpu) -> bool:
        return RESIDENT_HEADER + self.shared_bytes <= gpu.shared_bytes
