"""The ring of x in shared memory that TMA fills and `wgmma` reads, with a full and an empty barrier for each slot.

It is PTX, because Gluon makes all warps meet at each of its barriers. The ring is the kernel's only allocation, so it
starts shared memory.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .intrinsics import await_phase, execute, shuffle, spare_shared
from .variant import Matmul, Tile

_MAP = ".reg .b64 map; mov.b64 map, wgmma_kernel_param_0; cvta.param.u64 map, map;"
_RELEASE = gl.constexpr("""{ .reg .pred p; elect.sync _|p, -1; setp.ge.and.s32 p, $2, 0, p;
@p mbarrier.arrive.shared::cta.b64 _, [$1+8]; }""")


@gluon.jit
def locate_barriers(V: gl.constexpr) -> gl.tensor:
    """The shuffle keeps the assembler from working this out again in each step, from a slow special register."""
    return shuffle(spare_shared(V.barriers_from_end), 0)


@gluon.constexpr_function
def _open_ptx(tile: Tile) -> str:
    return f"""{{ {_MAP} .reg .pred p; .reg .b32 slot, at; mov.u32 slot, %tid.x; mad.lo.u32 at, slot, 16, $1;
setp.eq.s32 p, slot, 32; @p prefetch.tensormap [map]; setp.lt.s32 p, slot, {tile.stages};
@p mbarrier.init.shared::cta.b64 [at], 1; @p mbarrier.init.shared::cta.b64 [at+8], {tile.warps}; }}"""


@gluon.jit
def open_ring(V: gl.constexpr) -> None:
    execute(_open_ptx(V.tile), ",r", (spare_shared(V.barriers_from_end),))


@gluon.jit
def advance(slot: gl.tensor, phase: gl.tensor, V: gl.constexpr) -> gl.tuple:
    wraps = slot == V.tile.stages - 1
    return gl.where(wraps, 0, slot + 1), phase ^ wraps.to(gl.int32)


@gluon.constexpr_function
def _fill_ptx(variant: Matmul) -> str:
    """Operands: the barrier, the slot, the first input, the first token and the rows. A box is 128 bytes wide."""
    boxes, box_bytes = variant.operand_bytes, 128 * variant.tile.frame
    load = "@p cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
    lines = [
        f"{{ {_MAP} .reg .pred p; .reg .b32 at, k, size; elect.sync _|p, -1;",
        f"mov.u32 at, global_smem; mad.lo.u32 at, $2, {boxes * box_bytes}, at;",
        f"mul.lo.u32 size, $5, {128 * boxes}; @p mbarrier.arrive.expect_tx.shared::cta.b64 _, [$1], size;",
        *(f"add.u32 k, $3, {64 * box}; {load} [at+{box * box_bytes}], [map, {{k, $4}}], [$1];" for box in range(boxes)),
    ]
    return "\n".join([*lines, "}"])


@gluon.jit
def fill(barriers: gl.tensor, slot: gl.tensor, phase: gl.tensor, box: gl.tuple, V: gl.constexpr) -> None:
    """Waits until the slot is empty. `box` is the first input, the first token and the number of rows."""
    await_phase(barriers + 16 * slot + 8, phase)
    execute(_fill_ptx(V), ",r,r,r,r,r", (barriers + 16 * slot, slot) + box)


@gluon.jit
def await_full(barriers: gl.tensor, slot: gl.tensor, phase: gl.tensor) -> None:
    await_phase(barriers + 16 * slot, phase)


@gluon.jit
def release(barriers: gl.tensor, slot: gl.tensor) -> None:
    """Each warp arrives by itself. Slot -1 is none."""
    execute(_RELEASE, ",r,r", (barriers + 16 * slot, slot))
