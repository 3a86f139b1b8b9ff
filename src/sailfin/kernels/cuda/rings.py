"""The ring of x in shared memory that TMA fills and `wgmma` reads.

No warp is set aside to fill it: the last one to release a slot starts the copy of the slot's next step. So a slot has
a barrier that says when its bytes are there, and a count of the warps that are done with them.

Rows are 128 bytes wide, so a step of 16-bit inputs is two boxes.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .intrinsics import evaluate, execute
from .variant import SLOT_SYNC_BYTES, Matmul

SYNC = gl.constexpr(SLOT_SYNC_BYTES)


class Ring(NamedTuple):
    slots: gl.tensor
    barriers: gl.tensor
    stages: gl.tensor
    box_bytes: gl.tensor
    height: gl.tensor  # rows that a copy brings. Stale rows past them only reach sums that are dropped.
    counts: gl.tensor  # Every lane has its own, which saves a branch. Only the first lane's matters.
    last_count: gl.tensor  # or -1 in the other lanes


class Course(NamedTuple):
    """What the ring carries: a range of steps for this tile's tokens, and then for the next tile's."""

    first: gl.tensor
    last: gl.tensor
    token: gl.tensor
    next_token: gl.tensor  # -1: none


_MAP = ".reg .b64 map; mov.b64 map, wgmma_kernel_param_0; cvta.param.u64 map, map;"
_OPEN = gl.constexpr(f"""{{ {_MAP} .reg .pred p; elect.sync _|p, -1;
@p prefetch.tensormap [map]; @p mbarrier.init.shared::cta.b64 [$1], 1; }}""")
_ANY_EQUAL = gl.constexpr("{ .reg .pred p; setp.eq.s32 p, $1, $2; vote.sync.any.pred p, p, -1; selp.b32 $0, 1, 0, p; }")


@gluon.jit
def open_ring(
    slots: gl.tensor, syncs: gl.tensor, shape: gl.tuple, warp: gl.tensor, lane: gl.tensor, warps: gl.tensor
) -> Ring:
    """A block's barrier must follow. Slot -1 has a count too, so that releasing it needs no branch."""
    stages, box_bytes, height = shape
    barriers, last_count = syncs + SYNC, gl.where(lane == 0, warps - 1, -1)
    ring = Ring(slots, barriers, stages, box_bytes, height, barriers + 16 + 4 * lane, last_count)
    for slot in range(warp - 1, stages, warps):
        execute("st.shared.b32 [$1], 0;", ",r", (ring.counts + SYNC * slot,))
        execute(_OPEN, ",r", (barriers + SYNC * slot,))
    return ring


@gluon.constexpr_function
def _fill_ptx(variant: Matmul, waits: bool) -> str:
    """Operands: the barrier, the slot's address, the first input, the first token, the rows, and a box's bytes."""
    load = "@p cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [at], [map, {k, $4}], [$1];"
    lines = [
        f"{{ {_MAP} .reg .pred p; .reg .b32 at, k, size; elect.sync _|p, -1; mov.b32 at, $2; mov.b32 k, $3;",
        f"mul.lo.u32 size, $5, {128 * variant.operand_bytes};",
        "@p mbarrier.arrive.expect_tx.shared::cta.b64 _, [$1], size;",
        "griddepcontrol.wait;" * waits,
        *[f"{load} add.u32 at, at, $6; add.u32 k, k, 64;"] * variant.operand_bytes,
    ]
    return "\n".join([*lines, "}"])


@gluon.jit
def barrier_of(ring: Ring, slot: gl.tensor) -> gl.tensor:
    return ring.barriers + SYNC * slot


@gluon.jit
def locate(ring: Ring, slot: gl.tensor, V: gl.constexpr) -> gl.tuple:
    """A slot's barrier; and its address and a box's size as `wgmma` takes them, in units of 16 bytes."""
    box_size = ring.box_bytes >> 4
    return barrier_of(ring, slot), ((ring.slots & 0x3FFFF) >> 4) + slot * (box_size * V.operand_bytes), box_size


@gluon.jit
def _fill(ring: Ring, slot: gl.tensor, step: gl.tensor, token: gl.tensor, WAITS: gl.constexpr, V: gl.constexpr) -> None:
    address = ring.slots + slot * (ring.box_bytes * V.operand_bytes)
    operands = barrier_of(ring, slot), address, 128 * step, token, ring.height, ring.box_bytes
    execute(_fill_ptx(V, WAITS), ",r,r,r,r,r,r", operands)


@gluon.jit
def prime(ring: Ring, course: Course, V: gl.constexpr) -> None:
    """One warp starts the first copies. It waits for the previous kernel as late as it can."""
    for slot in range(gl.minimum(ring.stages, course.last - course.first)):
        _fill(ring, slot, course.first + slot, course.token, True, V)


@gluon.jit
def release(ring: Ring, slot: gl.tensor) -> gl.tensor:
    """Returns a receipt for `refill`, which takes a while to come. Slot -1 is none."""
    return evaluate("atom.shared.inc.u32 $0, [$1], $2;", 1, ",r,r", (ring.counts + SYNC * slot, ring.last_count))[0]


@gluon.jit
def refill(ring: Ring, course: Course, receipt: gl.tensor, slot: gl.tensor, step: gl.tensor, V: gl.constexpr) -> None:
    """`step` is what the slot held. A block with several tiles has at least as many steps as stages."""
    if evaluate(_ANY_EQUAL, 1, ",r,r", (receipt, ring.last_count))[0] != 0:
        step += ring.stages
        wraps = step >= course.last
        token = gl.where(wraps, course.next_token, course.token)
        if (token | slot) >= 0:
            _fill(ring, slot, gl.where(wraps, step - course.last, step), token, False, V)


@gluon.jit
def advance(ring: Ring, slot: gl.tensor, phase: gl.tensor) -> gl.tuple:
    wraps = slot + 1 == ring.stages
    return gl.where(wraps, 0, slot + 1), phase ^ wraps.to(gl.int32)
