"""The Hopper kernel for up to 8 tokens whose x fits in shared memory.

There is about one block for each processor, with as many tiles of 16 outputs as balance needs, and its warps share
them out. Much of a small layer arrives while the previous kernel still runs. x is loaded once; for act-order and EXL2,
a warp can gather each step from it, so they need no kernel before this one.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language.extra.cuda import gdc_launch_dependents

from . import epilogue, products, staging
from .block import locate, open_block
from .intrinsics import add_parts, await_phase, barrier, codec_of, evaluate, execute, exit_if, shuffle
from .stream import copy_step, locate_tile, pace, take_step
from .variant import RESIDENT_HEADER, Tile

HEADER = gl.constexpr(RESIDENT_HEADER)
SHALLOW = gl.constexpr(3)  # steps on their way. With no head start, more only let some processors starve others.
_HAS_ARRIVED = gl.constexpr(
    "{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [$1], 0; selp.b32 $0, 1, 0, p; }"
)


@gluon.constexpr_function
def _wait_ptx(tile: Tile) -> str:
    return f"""{{ .reg .pred deep; setp.eq.s32 deep, $1, {tile.depth}; cp.async.wait_group {tile.depth - 1};
@!deep cp.async.wait_group {SHALLOW.value - 1}; bar.warp.sync -1; }}"""


@gluon.jit
def _queue(
    offset: gl.tensor, streams: gl.tuple, runs: gl.tuple, step: gl.tensor, V: gl.constexpr, RUN: gl.constexpr
) -> None:
    """Starts the copy of a step, counted from this run's first. It may lie in a later run, or past the last."""
    if step < runs[RUN][2]:
        copy_step(offset, streams[RUN], step, 0, None, codec_of(V, RUN))
    elif len(runs) > RUN + 1:
        _queue(offset, streams, runs, step - runs[RUN][2], V, RUN + 1)


@gluon.jit
def _top_up(
    rows: staging.Rows,
    streams: gl.tuple,
    runs: gl.tuple,
    step: gl.tensor,
    turns: gl.tensor,
    warp: gl.tensor,
    V: gl.constexpr,
) -> gl.tensor:
    """Fills the queue past its first slot. Returns how many steps it holds."""
    ahead = gl.to_tensor(gl.constexpr(V.tile.depth))
    for slot in gl.static_range(1, gl.constexpr(V.tile.depth)):
        hurries = (warp < staging.copiers(rows)) | (step + slot * turns >= rows.row_bytes >> 8)
        pace(rows.arrived, hurries.to(gl.int32), V)
        if slot == SHALLOW:
            ahead = gl.where(shuffle(evaluate(_HAS_ARRIVED, 1, ",r", (rows.arrived,))[0], 0) != 0, slot, ahead)
        if slot < ahead:
            _requeue(gl.to_tensor(slot * V.slot_bytes), streams, runs, step + slot * turns, V, 0)
    return ahead


@gluon.jit
def _requeue(
    offset: gl.tensor, streams: gl.tuple, runs: gl.tuple, step: gl.tensor, V: gl.constexpr, RUN: gl.constexpr
) -> None:
    execute("bar.warp.sync -1;", "", ())  # lanes read table entries that other lanes copy
    _queue(offset, streams, runs, step, V, RUN)
    execute("cp.async.commit_group;", "", ())


@gluon.jit
def _decode_first(streams: gl.tuple, runs: gl.tuple, step: gl.tensor, V: gl.constexpr, RUN: gl.constexpr) -> gl.tuple:
    if len(runs) == RUN + 1 or step < runs[RUN][2]:
        weights = products.decode(take_step(gl.to_tensor(0), streams[RUN], codec_of(V, RUN)), V, RUN)
    else:
        weights = _decode_first(streams, runs, step - runs[RUN][2], V, RUN + 1)
    return weights


@gluon.jit
def _inputs(feed: gl.tuple, step: gl.tensor, V: gl.constexpr) -> gl.tensor:
    """The lane's row of a step of x, for `ldmatrix`."""
    rows, gathered, lane = feed
    row = gl.minimum(lane & 7, rows.tokens - 1)
    if V.gathers:
        staging.gather(rows, step, gathered, lane)
        return gathered + 256 * row + 16 * (lane >> 3 ^ row)
    else:
        return rows.start + row * rows.row_bytes + 16 * (lane >> 3 ^ row) + 256 * step


@gluon.jit
def _sweep(
    sums: gl.tuple,
    feed: gl.tuple,
    streams: gl.tuple,
    runs: gl.tuple,
    step: gl.tensor,
    turns: gl.tensor,
    ahead: gl.tensor,
    V: gl.constexpr,
) -> gl.tuple:
    """Adds every `turns`-th step, from the queue's second slot on. The queue is `ahead` steps long."""
    last_slot, offset, start = (ahead - 1) * V.slot_bytes, gl.to_tensor(gl.constexpr(V.slot_bytes)), gl.to_tensor(0)
    for run in gl.static_range(len(runs)):
        while step < runs[run][2]:
            inputs = _inputs(feed, start + step, V)
            execute(_wait_ptx(V.tile), ",r", (ahead,))
            sums = products.multiply(sums, inputs, take_step(offset, streams[run], codec_of(V, run)), V, run)
            _requeue(offset, streams, runs, step + ahead * turns, V, run)
            step, offset = step + turns, gl.where(offset == last_slot, 0, offset + V.slot_bytes)
        step, start = step - runs[run][2], start + runs[run][2]
    return sums


@gluon.jit
def _add_turns(first_part: gl.tensor, stride: gl.tensor, turns: gl.tensor, lane: gl.tensor) -> gl.tuple:
    """For one pair of tokens. The four lanes of an output share the turns."""
    sums = add_parts(first_part + (lane & 3) * stride, 4 * stride, turns - (lane & 3) + 3 >> 2, 4)
    for bit in gl.static_range(2):
        added: gl.tuple = ()
        for index in gl.static_range(4):
            added += (sums[index] + shuffle(sums[index], lane ^ 1 << bit),)
        sums = added
    return sums


@gluon.jit
def resident_kernel(
    x: gl.tensor,
    x_stride: gl.tensor,
    y: gl.tensor,
    row_scales: gl.tensor,
    packed: gl.tensor,
    runs: gl.tuple,
    M: gl.tensor,
    N: gl.tensor,
    K: gl.tensor,
    tiles: gl.tensor,
    turns: gl.tensor,
    reciprocal: gl.tensor,
    queue_bytes: gl.tensor,
    row_bytes: gl.tensor,
    bias_at: gl.tensor,
    sources_at: gl.tensor,
    V: gl.constexpr,
) -> None:
    """Each of a block's `tiles` has `turns` warps.

    Shared memory is a barrier, the rows of x, their sources, each warp's gathered step of them, and each warp's queue.
    """
    warps = open_block()
    gdc_launch_dependents()
    warp, lane, shared = locate()
    rows = staging.Rows(shared, shared + HEADER, row_bytes, M, K)
    gathered = rows.start + (M + 1) * row_bytes + 256 * M * warp
    queue = rows.start + M * row_bytes + (row_bytes + 256 * M * warps) * V.gathers + warp * queue_bytes
    own = warp * reciprocal >> 16
    tile, turn = gl.program_id(0) * tiles + own, warp - own * turns
    busy = (own < tiles) & (tile * 16 < N)
    step = gl.where(busy, turn, 1 << 30)
    streams: gl.tuple = ()
    for run in gl.static_range(len(runs)):
        streams += (locate_tile(packed, runs[run], tile, codec_of(V, run)) + (gl.to_tensor(0), queue, lane),)
    _requeue(gl.to_tensor(0), streams, runs, step, V, 0)
    n = gl.where(busy & (2 * turn < M), tile * 16 + lane // 4 * 2, N)
    affine = epilogue.load_affine(packed, bias_at, n, N)
    staging.open_rows(rows, 32 * warp + lane)
    if V.gathers and warp == 0:
        staging.copy_sources(rows, packed.to(gl.int64) + sources_at)
    ahead = _top_up(rows, streams, runs, step, turns, warp, V)
    staging.start_copy(rows, x.to(gl.int64), 2 * x_stride, warp, 32 * warp + lane)

    # The first step is decoded while x is on its way.
    weights = evaluate("", 32, "", ())
    if step < row_bytes >> 8:  # if this said `busy`, the assembler would put off the decoding until its use
        execute(_wait_ptx(V.tile), ",r", (ahead,))
        weights = _decode_first(streams, runs, step, V, 0)
        _requeue(gl.to_tensor(0), streams, runs, step + ahead * turns, V, 0)
    await_phase(rows.arrived, gl.to_tensor(0))
    exit_if(busy == 0)

    feed = rows, gathered, lane
    sums = products.multiply_decoded(_inputs(feed, step, V), weights, V)
    execute("bar.warp.sync -1;", "", ())  # before the next step is gathered over this one
    sums = _sweep(sums, feed, streams, runs, step + turns, turns, ahead, V)
    execute("st.shared.v4.b32 [$1], {$2, $3, $4, $5};", ",r,r,r,r,r", (queue + 16 * lane,) + sums)
    barrier()
    for pair in range(turn, M + 1 >> 1, turns):
        sums = _add_turns(queue - turn * queue_bytes + 16 * ((lane & 28) + pair), queue_bytes, turns, lane)
        token, second = 2 * pair + (lane & 3), lane & 1 == 1  # two of an output's lanes store a token each
        even, odd = gl.where(second, sums[1], sums[0]), gl.where(second, sums[3], sums[2])
        even, odd = epilogue.apply_affine(even, odd, affine, epilogue.load_row_scale(row_scales, token, V), V)
        epilogue.store(y, even, odd, gl.to_tensor(0), token, n, gl.minimum(M, 2 * pair + 2), N, V)
