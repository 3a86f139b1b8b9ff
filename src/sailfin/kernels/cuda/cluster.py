"""Adds the sums of the blocks that split K, through the shared memory of their cluster.

A quad is four sums in each lane of one warp. Quad q belongs to block q % split: every block sends its part there, and
the owner adds the parts in rank order and stores them. The hardware runs a cluster's blocks together, so none can wait
for ever, and there is no scratch memory for streams or graphs to share.

Gluon has no remote shared memory, hence the PTX. An inbox is a barrier, then [q // split][sender][lane][4 floats].
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from . import epilogue, variant
from .intrinsics import along, await_phase, execute, spare_shared

HEADER, QUAD = gl.constexpr(variant.INBOX_HEADER), gl.constexpr(variant.QUAD_BYTES)
RECIPROCAL_BITS = gl.constexpr(variant.RECIPROCAL_BITS)

_OPEN = gl.constexpr("""{ .reg .pred p; setp.eq.s32 p, $3, 0;
@p mbarrier.init.shared::cta.b64 [$1], 1;
@p mbarrier.arrive.expect_tx.shared::cta.b64 _, [$1], $2;
fence.mbarrier_init.release.cluster; }""")
_SEND = gl.constexpr("""{ .reg .b32 inbox, at;
mapa.shared::cluster.u32 inbox, $1, $2; add.u32 at, inbox, $3;
st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [at], {$4, $5, $6, $7}, [inbox]; }""")


@gluon.constexpr_function
def _add_ptx() -> str:
    """Operands: four sums; the first part's address, and how many parts. All loads start before the first addition."""
    senders, four = range(variant.MAX_SPLIT), range(4)
    lines = [f"{{ .reg .pred p; .reg .f32 part<{4 * len(senders)}>;"]
    for sender in senders:
        parts = [f"part{4 * sender + index}" for index in four]
        lines += [f"mov.b32 {part}, 0;" for part in parts]
        address = f"$4+{sender * variant.QUAD_BYTES}"
        lines.append(f"setp.gt.s32 p, $5, {sender}; @p ld.shared.v4.f32 {{{', '.join(parts)}}}, [{address}];")
    lines += [f"add.f32 part{i}, part{i}, part{4 * sender + i};" for sender in senders[1:] for i in four]
    return "\n".join([*lines, *(f"mov.b32 ${index}, part{index};" for index in four), "}"])


@gluon.jit
def over_split(count: gl.tensor, reciprocal: gl.tensor) -> gl.tensor:
    """count // split, exact below 2^27. The host passes the reciprocal, since a division delays a short kernel."""
    return (count.to(gl.int64) * reciprocal >> RECIPROCAL_BITS).to(gl.int32)


@gluon.constexpr_function
def _warps_layout(tile: variant.Tile) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, 1], [1, 32], [tile.warps_n, 1], [1, 0])


@gluon.jit
def _threads(TILE: gl.constexpr) -> gl.tuple:
    return along(TILE.warps_n, 0, _warps_layout(TILE)), along(32, 1, _warps_layout(TILE))


@gluon.jit
def arrive(V: gl.constexpr) -> None:
    """Every warp of a cluster calls this once, to say that its block can be sent to."""
    if V.tile.splits and gl.num_programs(0) > 1:
        execute("barrier.cluster.arrive.relaxed;", "", ())


@gluon.jit
def open_inbox(reciprocal: gl.tensor, V: gl.constexpr) -> None:
    TILE: gl.constexpr = V.tile
    rank, split = gl.program_id(0), gl.num_programs(0)
    if TILE.splits and split > 1:
        warp, lane = _threads(TILE)
        expected = over_split(TILE.quads - rank + split - 1, reciprocal) * split * QUAD
        execute(_OPEN, ",r,r,r", (spare_shared(V.inbox_from_end), expected, warp * 32 + lane))
    arrive(V)


@gluon.jit
def _quads(pairs: gl.tensor, TILE: gl.constexpr) -> gl.tuple:
    """[tokens, pairs of outputs] -> each lane's first and second token, as [quads, 32]."""
    lanes = pairs.reshape(TILE.frame // 8, 4, 2, TILE.rows * TILE.warps_n, 8).permute(0, 3, 4, 1, 2)
    first, second = gl.split(lanes.reshape(TILE.quads, 32, 2))
    first = gl.convert_layout(first, _warps_layout(TILE), assert_trivial=True)
    return first, gl.convert_layout(second, _warps_layout(TILE), assert_trivial=True)


@gluon.jit
def add_and_store(
    y: gl.tensor,
    even: gl.tensor,
    odd: gl.tensor,
    first_token: gl.tensor,
    first_output: gl.tensor,
    M: gl.tensor,
    N: gl.tensor,
    reciprocal: gl.tensor,
    V: gl.constexpr,
) -> None:
    TILE: gl.constexpr = V.tile
    TILES: gl.constexpr = TILE.rows * TILE.warps_n
    rank, split = gl.program_id(0), gl.num_programs(0)
    inbox = spare_shared(V.inbox_from_end)
    warp, lane = _threads(TILE)
    even0, even1 = _quads(even, TILE)
    odd0, odd1 = _quads(odd, TILE)
    quads = along(TILE.quads, 0, _warps_layout(TILE))
    rounded = over_split(quads, reciprocal) * split
    execute("barrier.cluster.wait;", "", ())
    offsets = HEADER + (rounded + rank) * QUAD + lane * 16
    execute(_SEND, ",r,r,r,r,r,r,r", (inbox, quads - rounded, offsets, even0, odd0, even1, odd1))
    await_phase(inbox, gl.to_tensor(0))

    for first_quad in range(rank, TILE.quads, TILE.warps_n * split):
        quad = first_quad + warp * split
        owned = quad < TILE.quads
        sums = gl.inline_asm_elementwise(
            _add_ptx(),
            "=r,=r,=r,=r,r,r",
            (inbox + HEADER + (quad - rank) * QUAD + lane * 16, gl.where(owned, split, 0)),
            dtype=(gl.float32, gl.float32, gl.float32, gl.float32),
            is_pure=False,
            pack=1,
        )
        n = gl.where(owned, first_output + quad % TILES * 16 + lane // 4 * 2, N)
        token = quad // TILES * 8 + lane % 4 * 2
        epilogue.store(y, sums[0], sums[1], first_token, token, n, M, N, V)
        epilogue.store(y, sums[2], sums[3], first_token, token + 1, n, M, N, V)
