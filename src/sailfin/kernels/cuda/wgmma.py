"""The Hopper kernel for more than a few tokens.

It computes y^T = W x^T: each warp decodes its outputs into the register operand of `wgmma`, and TMA fills a ring of x.
A block either works through many tiles, or shares one tile with the other blocks of its cluster.

The launch chooses the number of warps, and a tile takes the narrowest of the kernel's loops that holds its tokens. So
one kernel has many shapes of tile. Each phase locates its warp anew, so that its addresses hold no registers during
the others.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from . import cluster, epilogue, rings, schedule, sums
from .block import locate, open_block
from .intrinsics import barrier, codec_of, exit_if, shuffle
from .schedule import Origin
from .stream import fill_queue, locate_tile, sweep, top_up


class Weights(NamedTuple):
    packed: gl.tensor
    expert_bytes: gl.tensor
    N: gl.tensor
    warps: gl.tensor
    queues_at: gl.tensor
    first: gl.tensor  # of this block's steps
    last: gl.tensor


@gluon.jit
def _open_run(weights: Weights, runs: gl.tuple, origin: Origin, V: gl.constexpr, RUN: gl.constexpr) -> gl.tuple:
    """A run's stream, and its part of the block's steps. Warps past the last tile repeat it, and store nothing."""
    ROWS: gl.constexpr = V.tile.rows
    warp, lane, shared = locate()
    own = warp * ROWS + gl.arange(0, ROWS, layout=gl.BlockedLayout([ROWS], [32], [4], [0]))  # all in each thread
    queue = shared + weights.queues_at + own * (V.tile.depth * V.slot_bytes)
    first, last = weights.first, weights.last
    for run in gl.static_range(RUN):
        first, last = first - runs[run][2], last - runs[run][2]
    tile = gl.minimum(origin.column * weights.warps * ROWS + own, (weights.N - 1) >> 4)
    source = locate_tile(weights.packed + origin.expert * weights.expert_bytes, runs[RUN], tile, codec_of(V, RUN))
    return source + (gl.to_tensor(0), queue, lane), gl.maximum(first, 0), gl.minimum(last, runs[RUN][2])


@gluon.jit
def _queue_tile(weights: Weights, runs: gl.tuple, origin: Origin, V: gl.constexpr) -> None:
    if origin.token >= 0:
        stream, begin, end = _open_run(weights, runs, origin, V, 0)
        fill_queue(stream, begin, end, V, 0)


@gluon.jit
def _multiply(
    state: gl.tuple, context: gl.tuple, words: gl.tuple, step: gl.tensor, V: gl.constexpr, RUN: gl.constexpr
) -> gl.tuple:
    """Each part is decoded while the tensor cores work on the one before, which may belong to the last step."""
    slot, phase, held = state
    ring, course, start = context
    full, address, box_size = rings.locate(ring, slot, V)
    x = full, phase, address, box_size
    sums.multiply(words, x, 0, V, RUN)
    sums.await_products(1)
    receipt = rings.release(ring, held)
    for part in gl.static_range(1, sums.parts_of(V)):
        sums.multiply(words, x, part, V, RUN)
        if part == 1:
            rings.refill(ring, course, receipt, held, start + step - 1, V)
        sums.await_products(1)
    return rings.advance(ring, slot, phase) + (slot,)


@gluon.jit
def _sweep_tile(
    cursor: gl.tuple, feed: gl.tuple, weights: Weights, runs: gl.tuple, origin: Origin, V: gl.constexpr
) -> gl.tuple:
    """`cursor` is the ring's next slot and its phase."""
    if V.tile.narrowest == V.tile.tokens or origin.rows <= V.tile.narrowest:
        ring, course = feed
        start = gl.to_tensor(0)
        for run in gl.static_range(len(runs)):
            stream, begin, end = _open_run(weights, runs, origin, V, run)
            if run > 0:
                fill_queue(stream, begin, end, V, run)
            state = cursor + (gl.to_tensor(-1),)
            slot, phase, held = sweep(_multiply, state, (ring, course, start), begin, stream, begin, end, V, run)
            sums.await_products(0)
            if V.tile.persistent or run + 1 < len(runs):  # otherwise nothing is left to copy
                rings.refill(ring, course, rings.release(ring, held), held, start + end - 1, V)
            cursor, start = (slot, phase), start + runs[run][2]
    else:
        cursor = _sweep_tile(cursor, feed, weights, runs, origin, gl.constexpr(V.wider))
    return cursor


@gluon.jit
def _store_whole(targets: gl.tuple, row_scales: gl.tensor, tokens: gl.tensor, lane: gl.tensor, V: gl.constexpr) -> None:
    """The warp loads all scales of rows first, since a load among the stores would wait for memory each time."""
    ROWS: gl.constexpr = V.tile.rows
    loaded: gl.tuple = ()
    for first in gl.static_range(0, gl.constexpr(V.tile.tokens), 32):
        loaded += (epilogue.load_row_scale(row_scales, first + lane, V),)
    for first in gl.static_range(0, gl.constexpr(V.tile.tokens), 16):
        if first < tokens:
            for token in gl.static_range(first, first + 16, 8):
                held, holder = loaded[token // 32], token % 32 + 2 * (lane & 3)
                scales = (shuffle(held, holder), shuffle(held, holder + 1)) if V.has_row_scales else (held, held)
                for row in gl.static_range(ROWS):
                    quad = sums.read(token // 8 * ROWS + row, V)
                    epilogue.store_quad(quad, scales, gl.to_tensor(token), targets[row], V)


@gluon.jit
def _store_tile(target: gl.tuple, affines: gl.tuple, origin: Origin, post: gl.tuple, V: gl.constexpr) -> None:
    ROWS: gl.constexpr = V.tile.rows
    y, row_scales, n, N = target
    inboxes, inbox = post
    gdc_wait()  # x has arrived, so this returns at once; it orders this thread's stores after the previous kernel
    warp, lane, shared = locate()
    first_token, end = origin.token + 2 * (lane & 3), origin.token + origin.rows
    targets: gl.tuple = ()
    for row in gl.static_range(ROWS):
        targets += ((y, affines[row], first_token, n + 16 * row, end, N),)
    if gl.num_programs(0) > 1:
        if V.tile.tokens > 64:  # smaller tiles have the registers to keep it, and notice the delay
            inbox = cluster.locate_inbox(inboxes, origin.rows, warp, lane, shared, V)
        if inboxes.at == 0:
            cluster.open_inbox(inbox, inboxes)
        cluster.exchange(inbox, V)
        for quad in range(inbox.first_quad, inbox.quads, gl.num_programs(0)):
            token, own = quad // ROWS * 8, row_scales + first_token
            scales = epilogue.load_row_scale(own, token, V), epilogue.load_row_scale(own, token + 1, V)
            added = cluster.add_quad(inbox, quad)
            for row in gl.static_range(ROWS):
                if quad % ROWS == row:
                    epilogue.store_quad(added, scales, token, targets[row], V)
    else:
        _store_whole(targets, row_scales + origin.token, origin.rows, lane, V)


@gluon.jit
def wgmma_kernel(
    x: tma.tensor_descriptor,
    y: gl.tensor,
    row_scales: gl.tensor,
    packed: gl.tensor,
    routes: gl.tensor,
    origins: gl.tensor,
    M: gl.tensor,
    N: gl.tensor,
    K: gl.tensor,
    bias_at: gl.tensor,
    runs: gl.tuple,
    expert_bytes: gl.tensor,
    tiling: gl.tuple,
    reciprocal: gl.tensor,
    memory: gl.tuple,
    V: gl.constexpr,
) -> None:
    stages, box_bytes, queues_at, inboxes_at, inbox_bytes, barriers_at = memory
    warps = open_block()
    sums.declare(V)
    work, origin = schedule.begin(M, routes, tiling, V)
    exit_if(origin.token < 0)
    first, last = cluster.own_steps((K + 127) >> 7, reciprocal)
    weights = Weights(packed, expert_bytes, N, warps, queues_at, first, last)
    _queue_tile(weights, runs, origin, V)

    warp, lane, shared = locate()
    inboxes = cluster.Inboxes(inboxes_at, inbox_bytes, barriers_at, reciprocal)
    ring = rings.open_ring(
        shared, shared + barriers_at + 8 * warps, (stages, box_bytes, work.height), warp, lane, warps
    )
    inbox = cluster.locate_inbox(inboxes, origin.rows, warp, lane, shared, V)
    if (gl.num_programs(0) > 1) & (inboxes_at > 0):
        cluster.open_inbox(inbox, inboxes)
    barrier()

    cursor, tile, more = (gl.to_tensor(0), gl.to_tensor(0)), gl.program_id(1), gl.to_tensor(True)
    while more:
        warp, lane, _ = locate()
        n = 16 * V.tile.rows * (origin.column * warps + warp) + 2 * (lane >> 2)
        affines: gl.tuple = ()
        for row in gl.static_range(gl.constexpr(V.tile.rows)):
            affines += (epilogue.load_affine(packed + origin.expert * expert_bytes, bias_at, n + 16 * row, N),)
        following = schedule.nth_origin(work, tile + work.stride, V)
        course = rings.Course(first, last, origin.token, following.token)
        primes = (tile == gl.program_id(1)) & (warp == 0)
        stream, begin, end = _open_run(weights, runs, origin, V, 0)
        top_up(stream, begin, end, rings.barrier_of(ring, cursor[0]), cursor[1] ^ primes.to(gl.int32), V)
        sums.clear(V)
        if primes:
            rings.prime(ring, course, V)
            gdc_launch_dependents()  # no sooner: a pile of waiting calls slows small ones
        cursor = _sweep_tile(cursor, (ring, course), weights, runs, origin, V)
        _queue_tile(weights, runs, following, V)
        _store_tile((y, row_scales, n, N), affines, origin, (inboxes, inbox), V)
        origin, tile, more = following, tile + work.stride, following.token >= 0
