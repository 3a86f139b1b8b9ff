"""Adds the sums of the blocks that split K, through the shared memory of their cluster.

Each warp deals with the same warp of the other blocks. Quad q of warp w belongs to block (q + w) % split: every block
sends its part there, and the owner adds the parts in rank order. The hardware runs a cluster's blocks together, so none
can wait for ever, and there is no scratch memory for streams or graphs to share.

A warp's inbox is [q // split][sender][lane][4 floats].
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from . import sums, variant
from .intrinsics import await_phase, evaluate, execute

QUAD, RECIPROCAL_BITS = gl.constexpr(variant.QUAD_BYTES), gl.constexpr(variant.RECIPROCAL_BITS)


class Inboxes(NamedTuple):
    at: gl.tensor
    bytes_each: gl.tensor
    barriers_at: gl.tensor
    reciprocal: gl.tensor  # of the split. The host works it out, since a division delays a short kernel.


class Inbox(NamedTuple):
    parts: gl.tensor  # the lane's first
    barrier: gl.tensor
    quads: gl.tensor
    first_owner: gl.tensor
    first_quad: gl.tensor  # that this block owns


_OPEN = gl.constexpr("""{ .reg .pred p; elect.sync _|p, -1; @p mbarrier.init.shared::cta.b64 [$1], 1; bar.warp.sync -1;
@p mbarrier.arrive.expect_tx.shared::cta.b64 _, [$1], $2; fence.mbarrier_init.release.cluster; }""")
_LOAD_PART = gl.constexpr("""{ .reg .pred p; setp.gt.s32 p, $5, 0;
mov.b32 $0, 0; mov.b32 $1, 0; mov.b32 $2, 0; mov.b32 $3, 0; @p ld.shared.v4.b32 {$0, $1, $2, $3}, [$4]; }""")


@gluon.jit
def _over_split(count: gl.tensor, reciprocal: gl.tensor) -> gl.tensor:
    """count // split, exact below 2^27."""
    return (count.to(gl.int64) * reciprocal >> RECIPROCAL_BITS).to(gl.int32)


@gluon.jit
def own_steps(steps: gl.tensor, reciprocal: gl.tensor) -> gl.tuple:
    start = steps * gl.program_id(0)
    return _over_split(start, reciprocal), _over_split(start + steps, reciprocal)


@gluon.jit
def locate_inbox(
    inboxes: Inboxes, tokens: gl.tensor, warp: gl.tensor, lane: gl.tensor, shared: gl.tensor, V: gl.constexpr
) -> Inbox:
    rank, split = gl.program_id(0), gl.num_programs(0)
    first_owner = warp - _over_split(warp, inboxes.reciprocal) * split
    first_quad = rank - first_owner + gl.where(rank < first_owner, split, 0)
    parts, quads = shared + inboxes.at + warp * inboxes.bytes_each + 16 * lane, ((tokens + 7) >> 3) * V.tile.rows
    return Inbox(parts, shared + inboxes.barriers_at + 8 * warp, quads, first_owner, first_quad)


@gluon.jit
def open_inbox(inbox: Inbox, inboxes: Inboxes) -> None:
    """Also says that this warp needs the memory of the block's inboxes for nothing else."""
    others = gl.num_programs(0) - 1
    owned = _over_split(inbox.quads - inbox.first_quad + others, inboxes.reciprocal)
    execute(_OPEN, ",r,r", (inbox.barrier, owned * others * QUAD))
    execute("barrier.cluster.arrive.relaxed;", "", ())


@gluon.constexpr_function
def _send_ptx(matmul: variant.Matmul) -> str:
    """Operands: the lane's first part, the barrier, the first owner, the quads, this block's rank, and the split."""
    lines = [
        "{ .reg .pred p; .reg .b32 at, owner, far, barrier, a, b, c, d; barrier.cluster.wait;",
        f"mad.lo.u32 at, $5, {variant.QUAD_BYTES}, $1; mov.b32 owner, $3;",
    ]
    for quad in range(matmul.tile.rows * matmul.tile.tokens // 8):
        lines += [
            f"setp.le.s32 p, $4, {quad}; @p bra sent; {sums.quad_ptx(matmul, quad, list('abcd'))}",
            "mapa.shared::cluster.u32 far, at, owner; mapa.shared::cluster.u32 barrier, $2, owner;",
            "setp.eq.s32 p, owner, $5; @p st.shared.v4.b32 [at], {a, b, c, d};",
            "@!p st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [far], {a, b, c, d}, [barrier];",
            "add.u32 owner, owner, 1; setp.eq.s32 p, owner, $6; @p mov.b32 owner, 0;",
            f"setp.eq.s32 p, owner, $3; @p mad.lo.u32 at, $6, {variant.QUAD_BYTES}, at;",
        ]
    return "\n".join([*lines, "sent: }"])


@gluon.jit
def exchange(inbox: Inbox, V: gl.constexpr) -> None:
    operands = inbox.parts, inbox.barrier, inbox.first_owner, inbox.quads, gl.program_id(0), gl.num_programs(0)
    execute(_send_ptx(V), ",r,r,r,r,r,r", operands)
    await_phase(inbox.barrier, gl.to_tensor(0))


@gluon.jit
def add_quad(inbox: Inbox, quad: gl.tensor) -> gl.tuple:
    """Two parts are loaded at a time."""
    parts, split = inbox.parts + (quad - inbox.first_quad) * QUAD, gl.num_programs(0)
    total = gl.to_tensor(0.0), gl.to_tensor(0.0), gl.to_tensor(0.0), gl.to_tensor(0.0)
    for rank in range(0, split, 2):
        a = evaluate(_LOAD_PART, 4, ",r,r", (parts + rank * QUAD, split - rank), gl.float32)
        b = evaluate(_LOAD_PART, 4, ",r,r", (parts + (rank + 1) * QUAD, split - rank - 1), gl.float32)
        total = total[0] + a[0] + b[0], total[1] + a[1] + b[1], total[2] + a[2] + b[2], total[3] + a[3] + b[3]
    return total
