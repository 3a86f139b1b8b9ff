"""How a call of the `wgmma` kernel divides its work and its shared memory."""

from typing import NamedTuple

from ...bits import ceil_div, round_up
from .codec import STEP, TILE
from .gpu import Gpu
from .layout import Layout
from .variant import QUAD_BYTES, SLOT_SYNC_BYTES, Matmul

MOST_STAGES = 6


class Memory(NamedTuple):
    """In the order of the kernel's parameters. The ring comes first."""

    stages: int
    box_bytes: int
    queues_at: int
    inboxes_at: int  # 0: over the ring, once the whole cluster is done with it
    inbox_bytes: int
    barriers_at: int


class Tiling(NamedTuple):
    height: int  # tokens in a tile
    warps: int
    split: int  # blocks that share a tile
    places: int  # blocks that fit on one processor
    outputs: int
    memory: Memory
    shared_bytes: int

    @classmethod
    def of(
        cls, variant: Matmul, layout: Layout, height: int, warps: int, split: int, places: int, gpu: Gpu
    ) -> "Tiling | None":
        """With as long a ring as fits, and so much memory that no more blocks do. None if these do not."""
        tile, steps = variant.tile, ceil_div(layout.width // STEP, split)
        box_bytes = 128 * tile.width_for(height)
        slot_bytes, queues = box_bytes * variant.operand_bytes, warps * tile.rows * tile.depth * variant.slot_bytes
        inbox_bytes = round_up(ceil_div(height, 8) * tile.rows, split) * QUAD_BYTES * (split > 1)
        room, inboxes = gpu.shared_bytes_each(places), warps * inbox_bytes
        barriers, stage_bytes = 8 * warps + SLOT_SYNC_BYTES, slot_bytes + SLOT_SYNC_BYTES
        apart = (room - barriers - queues - inboxes) // stage_bytes >= min(steps, 4)
        stages = min((room - barriers - queues - inboxes * apart) // stage_bytes, steps, MOST_STAGES)
        barriers += stages * SLOT_SYNC_BYTES
        if stages < min(steps, 3) or inboxes + barriers > room or places > variant.places(warps, 0, gpu):
            return None
        end = stages * slot_bytes + queues
        memory = Memory(stages, box_bytes, end - queues, end * apart, inbox_bytes, max(end, end * apart + inboxes))
        shared_bytes = max(memory.barriers_at + barriers, gpu.shared_bytes_for_at_most(places))
        return cls(height, warps, split, places, warps * tile.rows * TILE, memory, shared_bytes)
