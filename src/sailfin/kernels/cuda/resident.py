"""The Hopper kernel for up to 8 tokens whose x fits in shared memory.

There is about one block for each processor, with as many tiles of 16 outputs as balance needs, and its warps share
them out. Much of a small layer arrives while the previous kernel still runs. x is loaded once; for act-order and EXL2,
a warp can gather each step from it, so they need no kernel before this one.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from . import partials, products, staging, variant
from .block import locate, open_block, pin
from .intrinsics import await_phase, barrier, codec_of, evaluate, exit_if
from .stream import await_step, commit, copy_step, locate_tile, pace, sync_warp, take_step

HEADER, AFFINE = gl.constexpr(variant.RESIDENT_HEADER), gl.constexpr(variant.AFFINE_BYTES)


class Share(NamedTuple):
    """A warp's work: every `turns`-th step of a tile."""

    streams: gl.tuple
    runs: gl.tuple
    turns: gl.tensor
    steps: gl.tensor


@gluon.jit
def _queue(offset: gl.tensor, share: Share, step: gl.tensor, V: gl.constexpr, RUN: gl.constexpr) -> None:
    """Starts the copy of a step, counted from this run's first. It may lie in a later run, or past the last."""
    if step < share.runs[RUN][2]:
        copy_step(offset, share.streams[RUN], step, 0, None, codec_of(V, RUN))
    elif len(share.runs) > RUN + 1:
        _queue(offset, share, step - share.runs[RUN][2], V, RUN + 1)


@gluon.jit
def _top_up(share: Share, step: gl.tensor, released: gl.tensor, hurries: gl.tensor, V: gl.constexpr) -> None:
    """Fills the queue past its first slot. A wait counts groups, so slots with nothing to hold get empty ones."""
    slot = gl.to_tensor(1)
    while (slot < V.tile.depth) & (step + slot * share.turns < share.steps):
        pace(released, hurries.to(gl.int32), V)
        _queue(slot * V.slot_bytes, share, step + slot * share.turns, V, 0)
        commit()
        slot += 1
    for later in gl.static_range(1, gl.constexpr(V.tile.depth)):
        if slot + later <= V.tile.depth:
            commit()


@gluon.jit
def _refill(offset: gl.tensor, share: Share, step: gl.tensor, V: gl.constexpr, RUN: gl.constexpr) -> None:
    sync_warp()  # lanes read table entries that other lanes copy
    _queue(offset, share, step + V.tile.depth * share.turns, V, RUN)
    commit()


@gluon.jit
def _decode_first(share: Share, step: gl.tensor, V: gl.constexpr, RUN: gl.constexpr) -> gl.tuple:
    """While x is on its way. Any sooner, it would slow the end of the previous kernel."""
    if len(share.runs) == RUN + 1 or step < share.runs[RUN][2]:
        words = take_step(gl.to_tensor(0), share.streams[RUN], codec_of(V, RUN))
        gdc_wait()
        weights = products.decode(words, V, RUN)
    else:
        weights = _decode_first(share, step - share.runs[RUN][2], V, RUN + 1)
    return weights


@gluon.jit
def _sweep(sums: gl.tuple, share: Share, feed: gl.tuple, step: gl.tensor, V: gl.constexpr) -> gl.tuple:
    """Adds the steps from the queue's second slot on."""
    rows, inputs, gathered, lane = feed
    SLOT: gl.constexpr = V.slot_bytes
    offset, start = gl.to_tensor(SLOT), gl.to_tensor(0)
    for run in gl.static_range(len(share.runs)):
        while step < share.runs[run][2]:
            await_step(V)
            words = take_step(offset, share.streams[run], codec_of(V, run))
            if V.gathers:  # The next step's inputs load while this one is decoded. The last is gathered twice.
                following = gl.minimum(start + step + share.turns, share.steps - 1)
                picked = staging.pick(rows, staging.load_sources(rows, following, lane), gl.to_tensor(0))
            sums = products.multiply(sums, inputs + 256 * (start + step) * (not V.gathers), words, V, run)
            _refill(offset, share, step, V, run)
            if V.gathers:
                staging.place(rows, following, picked, gathered, lane)
            step, offset = step + share.turns, gl.where(offset == (V.tile.depth - 1) * SLOT, 0, offset + SLOT)
        step, start = step - share.runs[run][2], start + share.runs[run][2]
    return sums


@gluon.jit
def _pin_addresses(
    rows: staging.Rows,
    gathered: gl.tensor,
    queue: gl.tensor,
    queue_bytes: gl.tensor,
    turn: gl.tensor,
    own: gl.tensor,
    lane: gl.tensor,
    V: gl.constexpr,
) -> gl.tuple:
    """The lane's row of x and first part. Its tile too: what follows from that then holds no registers in the loop."""
    if V.gathers:
        inputs = products.locate_row(gathered, gl.to_tensor(256), rows.tokens, lane, V)
    else:
        inputs = products.locate_row(rows.start, rows.row_bytes, rows.tokens, lane, V)
    part = partials.locate(queue - turn * queue_bytes, queue_bytes, turn, lane)
    return pin(inputs, lane), pin(part, lane), pin(own, lane)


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

    Shared memory is three barriers, the tiles' factors and biases, the rows of x, their sources, each warp's gathered
    step of them, and each warp's queue.
    """
    warps = open_block()
    gdc_launch_dependents()
    if V.tile.tokens == 1:
        M = gl.to_tensor(1)
    warp, lane, shared = locate()
    rows = staging.Rows(shared, shared + 8, shared + 16, shared + HEADER + AFFINE * tiles, row_bytes, M, K)
    gathered = rows.start + (M + 1) * row_bytes + 256 * M * warp
    queue = rows.start + M * row_bytes + (row_bytes + 256 * M * warps) * V.gathers + warp * queue_bytes
    own = warp * reciprocal >> 16
    tile, turn = gl.program_id(0) * tiles + own, warp - own * turns
    busy = (own < tiles) & (tile * 16 < N)
    step = gl.where(busy, turn, 1 << 30)
    streams: gl.tuple = ()
    for run in gl.static_range(len(runs)):
        streams += (locate_tile(packed, runs[run], tile, codec_of(V, run)) + (gl.to_tensor(0), queue, lane),)
    share = Share(streams, runs, turns, row_bytes >> 8)
    _queue(gl.to_tensor(0), share, step, V, 0)
    if step == 0:
        partials.copy_affine(shared + HEADER + AFFINE * own, packed, bias_at, tile, lane)
    commit()
    staging.open_rows(rows, 32 * warp + lane, V.gathers)
    rank = warps - 1 - warp  # the last warps copy x: they have the fewest steps, and are the last to get sums to add
    if V.gathers and rank == 0:
        staging.copy_sources(rows, packed.to(gl.int64) + sources_at)
    _top_up(share, step, rows.released, rank < staging.copiers(rows), V)

    # Later addresses are worked out before the wait for the previous kernel, if there are registers to keep them.
    if V.tile.tokens == 1:
        inputs, part, own = _pin_addresses(rows, gathered, queue, queue_bytes, turn, own, lane, V)
    staging.start_copy(rows, x.to(gl.int64), 2 * x_stride, rank, lane)
    if V.gathers:
        await_phase(rows.ordered, gl.to_tensor(0))
        sources = staging.load_sources(rows, turn, lane)
    weights = evaluate("", 32, "", ())
    if step < share.steps:  # if this said `busy`, the assembler would put off the decoding until its use
        await_step(V)
        weights = _decode_first(share, step, V, 0)
        if step + V.tile.depth * turns < share.steps:  # one test for a small layer, rather than one for each run
            _refill(gl.to_tensor(0), share, step, V, 0)
        else:
            commit()
    if V.tile.tokens > 1:
        inputs, part, own = _pin_addresses(rows, gathered, queue, queue_bytes, turn, own, lane, V)
    await_phase(rows.arrived, gl.to_tensor(0))
    exit_if(busy == 0)

    if V.gathers:
        staging.place(rows, step, staging.pick(rows, sources, gl.to_tensor(0)), gathered, lane)
        sync_warp()
    sums = products.multiply_decoded(inputs + 256 * step * (not V.gathers), weights, V)
    step += turns
    if step < share.steps:
        if V.gathers:
            picked = staging.pick(rows, staging.load_sources(rows, step, lane), gl.to_tensor(0))
            sync_warp()  # the first step is about to be overwritten
            staging.place(rows, step, picked, gathered, lane)
        sums = _sweep(sums, share, (rows, inputs, gathered, lane), step, V)
    sync_warp()  # the sums overwrite the first slot, which other lanes have read
    partials.leave(queue, products.by_token(sums), lane)
    barrier()
    if turn == 0 if V.tile.tokens == 1 else turn < M:
        first_output = 16 * (gl.program_id(0) * tiles + own)
        own_tile = queue_bytes, turns, shared + HEADER + AFFINE * own, y, row_scales, first_output, N
        partials.finish(part, turn, own_tile, lane, V)  # apart from the loop, whose setup would delay it
        if V.tile.tokens > 1:
            for token in range(turn + turns, M, turns):
                partials.finish(part + 64 * (token - turn), token, own_tile, lane, V)
