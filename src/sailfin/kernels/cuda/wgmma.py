"""The Hopper kernel for many tokens.

It computes y^T = W x^T: weights are decoded into the register operand of `wgmma`, and a producer keeps a ring of x
filled through TMA. A block either works through many tiles, or shares one tile with the other blocks of its cluster.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from . import cluster, epilogue, ring
from .fragments import decode
from .intrinsics import along, codec_of
from .routing import read_route, take_route
from .stream import fill_queue, open_stream, sweep, top_up
from .variant import Matmul, Tile


@gluon.constexpr_function
def _sums_layout(variant: Matmul) -> gl.NVMMADistributedLayout:
    tile = variant.tile
    tokens = min(tile.frame, 128) if variant.eight_bit == "int8" else tile.frame  # Triton has no wider one
    return gl.NVMMADistributedLayout([3, 0], [tile.warps_n, 1], [16, tokens, 32 // variant.operand_bytes])


@gluon.constexpr_function
def _pairs_layout(tile: Tile) -> gl.DistributedLinearLayout:
    """The sums where they lie, seen as [tokens, pairs of outputs]."""
    tokens = [[1, 0]] + [[8 << bit, 0] for bit in range((tile.frame // 8).bit_length() - 1)]
    tiles = [[0, 8 << bit] for bit in range((tile.rows * tile.warps_n).bit_length() - 1)]
    lanes, warp_bits = [[2, 0], [4, 0], [0, 1], [0, 2], [0, 4]], tile.warps_n.bit_length() - 1
    shape = [tile.frame, 8 * tile.rows * tile.warps_n]
    return gl.DistributedLinearLayout(tokens + tiles[warp_bits:], lanes, tiles[:warp_bits], [], shape)


@gluon.jit
def _share(sizes: gl.tuple, V: gl.constexpr) -> gl.tuple:
    """The range of this block's tiles, and of its steps. Persistent blocks stride over all tiles."""
    TILE: gl.constexpr = V.tile
    M, N, K, reciprocal, _, _, _ = sizes
    steps = gl.cdiv(K, 128)
    if TILE.persistent:
        tiles = (M if V.grouped else gl.cdiv(M, TILE.tokens)) * gl.cdiv(N, TILE.outputs)
        return (gl.program_id(0), tiles, gl.num_programs(0)), gl.to_tensor(0), steps
    else:
        start = steps * gl.program_id(0)
        first, last = cluster.over_split(start, reciprocal), cluster.over_split(start + steps, reciprocal)
        return (0, gl.minimum(M, 1) if V.grouped else 1, 1), first, last


@gluon.jit
def _origin(tile: gl.tensor, sizes: gl.tuple, V: gl.constexpr) -> gl.tuple:
    """A tile's expert, its first and end token, and its first output.

    Bands of tokens sweep over the outputs, so a band's x stays in L2.
    """
    TILE: gl.constexpr = V.tile
    M, N, _, _, height, route, routes = sizes
    if TILE.persistent and V.grouped:
        across = gl.cdiv(N, TILE.outputs)
        expert, first_token, end, _ = read_route(routes, tile // across)
        return expert, first_token, gl.minimum(end, first_token + height), tile % across * TILE.outputs
    elif TILE.persistent:
        per_band = TILE.band * gl.cdiv(N, TILE.outputs)
        top = tile // per_band * TILE.band
        down = gl.minimum(gl.cdiv(M, TILE.tokens) - top, TILE.band)
        first_token = (top + tile % per_band % down) * height
        return 0, first_token, gl.minimum(M, first_token + height), tile % per_band // down * TILE.outputs
    else:
        return route[0], route[1], gl.minimum(M, route[1] + height), gl.program_id(1 if V.grouped else 2) * TILE.outputs


@gluon.jit
def _produce(sizes: gl.tuple, V: gl.constexpr) -> None:
    tiles, first, last = _share(sizes, V)
    cluster.arrive(V)
    barriers = ring.locate_barriers(V)
    slot, phase = gl.to_tensor(0), gl.to_tensor(1)
    for tile in range(tiles[0], tiles[1], tiles[2]):
        first_token = _origin(tile, sizes, V)[1]
        gdc_wait()
        if not V.grouped:
            gdc_launch_dependents()  # no sooner: a pile of waiting calls slows small ones
        for step in range(first, last):
            ring.fill(barriers, slot, phase, (step * 128, first_token, sizes[4]), V)
            slot, phase = ring.advance(slot, phase, V)


@gluon.jit
def _multiply(
    state: gl.tuple,
    context: gl.tuple,
    words: gl.tuple,
    step: gl.tensor,
    V: gl.constexpr,
    RUN: gl.constexpr,
) -> gl.tuple:
    """Each part is decoded while the tensor cores work on the one before, which may belong to the last step."""
    PARTS: gl.constexpr = V.parts
    WIDTH: gl.constexpr = 128 // PARTS
    sums, slot, phase, held = state
    slots, barriers = context
    for part in gl.static_range(PARTS):
        w = decode(words, part, PARTS, codec_of(V, RUN).scaled, V, RUN)
        w = gl.convert_layout(w, gl.DotOperandLayout(0, _sums_layout(V), 4 // V.operand_bytes), assert_trivial=True)
        if part == 0:
            ring.await_full(barriers, slot, phase)
        x = slots.index(slot).slice(part * WIDTH, WIDTH, dim=1).permute((1, 0))
        sums = hopper.warpgroup_mma(w, x, sums, is_async=True)
        sums = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, deps=(sums,)))
        if part == 0:
            ring.release(barriers, held)
    next_slot, phase = ring.advance(slot, phase, V)
    return sums, next_slot, phase, slot


@gluon.jit
def _start_run(
    packed: gl.tensor,
    runs: gl.tuple,
    first_output: gl.tensor,
    N: gl.tensor,
    steps: gl.tuple,
    V: gl.constexpr,
    RUN: gl.constexpr,
) -> gl.tuple:
    """A run's stream, and its part of these steps."""
    first, last = steps
    for run in gl.static_range(RUN):
        first, last = first - runs[run][2], last - runs[run][2]
    stream = open_stream(packed, runs, first_output, N, V, RUN)
    return stream, gl.maximum(first, 0), gl.minimum(last, runs[RUN][2])


@gluon.jit
def _queue_tile(stack: gl.tuple, runs: gl.tuple, tile: gl.tensor, sizes: gl.tuple, V: gl.constexpr) -> None:
    tiles, first, last = _share(sizes, V)
    if tile < tiles[1]:
        expert, _, _, first_output = _origin(tile, sizes, V)
        stream, begin, end = _start_run(stack[0] + expert * stack[1], runs, first_output, sizes[1], (first, last), V, 0)
        fill_queue(stream, begin, end, V, 0)


@gluon.jit
def _consume(
    slots: gl.shared_memory_descriptor,
    y: gl.tensor,
    row_scales: gl.tensor,
    stack: gl.tuple,
    bias_at: gl.tensor,
    runs: gl.tuple,
    sizes: gl.tuple,
    V: gl.constexpr,
) -> None:
    TILE: gl.constexpr = V.tile
    TOKENS: gl.constexpr = TILE.frame
    TILES: gl.constexpr = TILE.rows * TILE.warps_n
    PAIRS: gl.constexpr = _pairs_layout(TILE)
    SUM: gl.constexpr = gl.int32 if V.eight_bit == "int8" else gl.float32
    N, reciprocal = sizes[1], sizes[3]
    tiles, first, last = _share(sizes, V)
    cluster.open_inbox(reciprocal, V)
    barriers = ring.locate_barriers(V)
    slot, phase = gl.to_tensor(0), gl.to_tensor(0)
    for tile in range(tiles[0], tiles[1], tiles[2]):
        expert, first_token, M, first_output = _origin(tile, sizes, V)
        packed = stack[0] + expert * stack[1]
        n = first_output + 2 * along(TILES * 8, 1, PAIRS)
        affine = epilogue.load_affine(packed, bias_at, n, N, first == 0, V)

        sums = gl.zeros([TILES * 16, TOKENS], SUM, _sums_layout(V))
        # Opaque zeros: were they rewritten on the path around the loop, the assembler would serialise every `wgmma`.
        sums = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", (sums,), dtype=sums.dtype, is_pure=False, pack=1)
        state = hopper.warpgroup_mma_init(sums), slot, phase, gl.to_tensor(-1)
        for run in gl.static_range(len(runs)):
            stream, begin, end = _start_run(packed, runs, first_output, N, (first, last), V, run)
            if run > 0:
                fill_queue(stream, begin, end, V, run)
            elif TILE.window > 0:
                top_up(stream, begin, end, barriers, V)
            state = sweep(_multiply, state, (slots, barriers), begin, stream, begin, end, V, run)
        if TILE.persistent:
            _queue_tile(stack, runs, tile + tiles[2], sizes, V)
        in_flight, slot, phase, held = state
        sums = hopper.warpgroup_mma_wait(0, deps=(in_flight,)).to(gl.float32)
        ring.release(barriers, held)

        # x has arrived, so this returns at once; it orders this thread's stores after the previous kernel.
        gdc_wait()
        even, odd = gl.split(sums.reshape(TILES, 2, 8, TOKENS).permute(3, 0, 2, 1).reshape(TOKENS, TILES * 8, 2))
        even = gl.convert_layout(even, PAIRS, assert_trivial=True)
        odd = gl.convert_layout(odd, PAIRS, assert_trivial=True)
        token = along(TOKENS, 0, PAIRS)
        # Apart, a lane's share of the index is one register and the rest is a constant.
        lane_token, token = first_token + (token & 6), token & -7
        even, odd = epilogue.apply_affine(even, odd, affine, row_scales, lane_token, token, V)
        if TILE.splits and gl.num_programs(0) > 1:
            cluster.add_and_store(y, even, odd, first_token, first_output, M, N, reciprocal, V)
        else:
            epilogue.store(y, even, odd, lane_token, token, n, M, N, V)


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
    reciprocal: gl.tensor,
    height: gl.tensor,
    V: gl.constexpr,
) -> None:
    """The grid is (split of K, tokens, outputs), or (split of K, outputs, routes), or persistent blocks.

    Tiles have `height` rows of x, since TMA is slow to fill in missing ones. The ring's stale rows only reach sums that
    are dropped. For a grouped product, M becomes the route's end row, or in persistent blocks the number of routes.
    """
    TOKENS: gl.constexpr = V.tile.frame
    STAGES: gl.constexpr = V.tile.stages
    expert, first_token = gl.to_tensor(0), gl.program_id(1) * height
    if V.grouped:
        expert, first_token, end, entries = take_route(routes, gl.program_id(2), V)
        M = entries if V.tile.persistent else end
    sizes, stack = (M, N, K, reciprocal, height, (expert, first_token), routes), (packed, expert_bytes)
    _queue_tile(stack, runs, gl.to_tensor(_share(sizes, V)[0][0]), sizes, V)
    slots = gl.allocate_shared_memory(x.dtype, [STAGES, TOKENS, 128], x.layout)
    ring.open_ring(V)
    # Warps outside every partition could not arrive at the cluster's barrier, so idle ones fill the warpgroup.
    gl.warp_specialize(
        [
            (_consume, (slots, y, row_scales, stack, bias_at, runs, sizes, V)),
            (_produce, (sizes, V)),
            (cluster.arrive, (V,)),
            (cluster.arrive, (V,)),
        ],
        [1, 1, 2],
        [24, 24, 24],
    )
