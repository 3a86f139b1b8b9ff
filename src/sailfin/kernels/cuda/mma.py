"""The `mma.sync` kernel: for any number of tokens from sm80, and on Hopper for a few long rows or for experts.

It computes y^T = W x^T, so that decoded weights are the wide operand. A block owns its outputs over all of K; its warps
take turns at the steps and add their sums at the end, so it needs no scratch memory.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from . import epilogue
from .codec import Codec
from .fragments import decode, group_scales, operand_type
from .intrinsics import admit_next, along, async_load, await_previous, barrier, codec_of, exit_if
from .pairs import find_pairs, nth_pair
from .routing import take_route
from .stream import fill_queue, open_stream, sweep
from .variant import Tile


@gluon.constexpr_function
def _sums_layout(tile: Tile) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([2, 0], [tile.warps_k, tile.warps_n, 1], [1, 16, 8])


@gluon.constexpr_function
def _copy_layout(tile: Tile) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, 1, 8], [1, 2, 16], [tile.warps_k, tile.warps_n, 1], [2, 1, 0])


@gluon.constexpr_function
def _output_layout(tile: Tile) -> gl.BlockedLayout:
    """[turns, tokens, pairs of outputs, 2], with the turns and each pair in one thread."""
    lanes = min(32, tile.outputs // 2)
    return gl.BlockedLayout([tile.warps_k, 1, 1, 2], [1, 32 // lanes, lanes, 1], [1, tile.warps, 1, 1], [3, 2, 1, 0])


@gluon.constexpr_function
def _scales_sums(tile: Tile, codec: Codec) -> bool:
    return codec.scales_sums(tile.tokens)


@gluon.constexpr_function
def _parts(tile: Tile, codec: Codec) -> int:
    return max(tile.parts, codec.groups_per_row if _scales_sums(tile, codec) else 1)


@gluon.jit
def _rows_of_x(x: gl.tensor, x_stride: gl.tensor, origins: gl.tensor, tokens: gl.tuple, V: gl.constexpr) -> gl.tuple:
    """Each token's row, and whether there is one, laid out as x is loaded. Routed rows may lie elsewhere in x."""
    TILE: gl.constexpr = V.tile
    first_token, M, pairs, top_k = tokens
    if TILE.stages > 0:
        token = first_token + along(TILE.tokens, 1, _copy_layout(TILE))
    else:
        token = first_token + along(TILE.tokens, 2, gl.DotOperandLayout(1, _sums_layout(TILE), 2))
    if V.self_routed:
        token = nth_pair(pairs, token)
    present = token < M
    if V.grouped and V.gate is not None:
        if V.self_routed:
            token //= top_k
        else:
            token = gl.load(origins + 2 * token, present & (origins.to(gl.int64) != 0), other=token)
    return x + token.to(gl.int64) * x_stride, present


@gluon.jit
def _locate_x(
    context: gl.tuple,
    step: gl.tensor,
    PART: gl.constexpr,
    PARTS: gl.constexpr,
    AXIS: gl.constexpr,
    LAYOUT: gl.constexpr,
    TILE: gl.constexpr,
) -> gl.tuple:
    """Pointers to a part of each warp's step of x, with the inputs along AXIS, and where they are in range."""
    rows, present, start, end, _ = context
    turn = along(TILE.warps_k, 0, LAYOUT) * 128
    k = PART * (128 // PARTS) + along(128 // PARTS, AXIS, LAYOUT)
    first_k = start + step * 128
    # K is a multiple of 64, so a mask is the same for half a step.
    return rows + turn + k + first_k, (first_k + turn + k // 64 * 64 < end) & present


@gluon.jit
def _load_x(context: gl.tuple, step: gl.tensor, PARTS: gl.constexpr, TILE: gl.constexpr) -> gl.tuple:
    parts: gl.tuple = ()
    for part in gl.static_range(PARTS):
        pointers, mask = _locate_x(context, step, part, PARTS, 1, gl.DotOperandLayout(1, _sums_layout(TILE), 2), TILE)
        parts += (gl.load(pointers, mask, other=0.0),)
    return parts


@gluon.jit
def _stage_x(context: gl.tuple, step: gl.tensor, slot: gl.tensor, TILE: gl.constexpr) -> None:
    pointers, mask = _locate_x(context, step, 0, 1, 2, _copy_layout(TILE), TILE)
    async_load(context[-1].index(slot), pointers, mask, cache_modifier=".cg")


@gluon.jit
def _multiply(
    state: gl.tuple, context: gl.tuple, words: gl.tuple, step: gl.tensor, V: gl.constexpr, RUN: gl.constexpr
) -> gl.tuple:
    TILE: gl.constexpr = V.tile
    CODEC: gl.constexpr = codec_of(V, RUN)
    LAYOUT: gl.constexpr = _sums_layout(TILE)
    SCALES_SUMS: gl.constexpr = _scales_sums(TILE, CODEC)
    PARTS: gl.constexpr = _parts(TILE, CODEC)
    WIDTH: gl.constexpr = 128 // PARTS
    PER_GROUP: gl.constexpr = PARTS // CODEC.groups_per_row
    sums, cursor = state
    if TILE.stages > 0:
        barrier()  # `sweep` has waited for this thread's copies; the barrier adds everyone else's
        staged = context[-1].index(cursor)
        stale = gl.where(cursor == 0, TILE.stages - 1, cursor - 1)
        _stage_x(context, step + (TILE.stages - 1) * TILE.warps_k, stale, TILE)
        cursor = gl.where(cursor == TILE.stages - 1, 0, cursor + 1)
    else:
        loaded = _load_x(context, step, PARTS, TILE)

    group_sums = gl.zeros_like(sums)
    for part in gl.static_range(PARTS):
        if TILE.stages > 0:
            x = staged.slice(part * WIDTH, WIDTH, dim=2).permute((0, 2, 1)).load(gl.DotOperandLayout(1, LAYOUT, 2))
        else:
            x = loaded[part]
        w = decode(words, part, PARTS, CODEC.scaled and not SCALES_SUMS, V, RUN)
        w = w.reshape(TILE.warps_k, TILE.outputs, WIDTH)
        w = gl.convert_layout(w, gl.DotOperandLayout(0, LAYOUT, 2), assert_trivial=True)
        if SCALES_SUMS:
            group_sums = mma_v2(w, x, group_sums)
            if (part + 1) % PER_GROUP == 0:
                scales = group_scales(words, part // PER_GROUP, V, RUN).reshape(sums.shape)
                sums += group_sums * gl.convert_layout(scales, LAYOUT, assert_trivial=True)
                group_sums = gl.zeros_like(sums)
        else:
            sums = mma_v2(w, x, sums)
    return sums, cursor


@gluon.jit
def _multiply_run(
    sums: gl.tensor,
    context: gl.tuple,
    queue: gl.tuple,
    stream: gl.tuple,
    steps: gl.tensor,
    V: gl.constexpr,
    RUN: gl.constexpr,
) -> gl.tensor:
    TILE: gl.constexpr = V.tile
    first = gl.to_tensor(0)
    if TILE.stages > 0:
        for slot in gl.static_range(TILE.stages - 1):
            _stage_x(context, first + slot * TILE.warps_k, slot, TILE)
            async_copy.commit_group()
    sums, _ = sweep(_multiply, (sums, first), context, queue, stream, first, steps, V, RUN)
    if TILE.stages > 0:
        barrier()  # the ring's memory is about to be reused
    return sums


@gluon.jit
def mma_kernel(
    x: gl.tensor,
    x_stride: gl.tensor,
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
    stack: gl.tuple,
    V: gl.constexpr,
) -> None:
    TILE: gl.constexpr = V.tile
    TOKENS: gl.constexpr = TILE.tokens
    OUTPUTS: gl.constexpr = TILE.outputs
    WARPS_K: gl.constexpr = TILE.warps_k
    OUT: gl.constexpr = _output_layout(TILE)
    PAIRS: gl.constexpr = gl.SliceLayout(2, gl.SliceLayout(0, OUT))
    pairs = M
    if V.self_routed:
        expert, pairs = find_pairs(routes, gl.program_id(2), M, stack, V)
        packed, first_token = packed + expert * expert_bytes, gl.to_tensor(0)
    elif V.grouped:
        expert, first_token, M, _ = take_route(routes, gl.program_id(2), V)
        packed += expert * expert_bytes
        exit_if(M == 0)
    else:
        if V.dependent:
            admit_next()
        # The grid is (tokens within a band, outputs, bands), so that a band's x stays in L2.
        first_token = (gl.program_id(2) * gl.num_programs(0) + gl.program_id(0)) * TOKENS
    rows, present = _rows_of_x(x, x_stride, origins, (first_token, M, pairs, stack[1]), V)
    first_output = gl.program_id(1) * OUTPUTS
    n = first_output + 2 * gl.arange(0, OUTPUTS // 2, layout=gl.SliceLayout(0, PAIRS))[None, :]
    token = gl.arange(0, TOKENS, layout=gl.SliceLayout(1, PAIRS))[:, None]
    if V.self_routed:
        token = nth_pair(pairs, token)
    affine = epilogue.load_affine(packed, bias_at, n, N)
    if TILE.stages > 0:
        STAGES: gl.constexpr = TILE.stages
        ring = gl.allocate_shared_memory(
            operand_type(V), [STAGES, WARPS_K, TOKENS, 128], gl.SwizzledSharedLayout(8, 1, 8, [2, 1, 0])
        )
    else:
        ring = x

    sums = gl.zeros([WARPS_K, OUTPUTS, TOKENS], gl.float32, _sums_layout(TILE))
    start = gl.to_tensor(0)
    opened: gl.tuple = ()
    for run in gl.static_range(len(runs)):
        # Registers can queue the next run beside this one; shared memory has one queue for all.
        for coming in gl.static_range(len(opened), min(run + 1 + (TILE.stages == 0), len(runs))):
            stream = open_stream(packed, runs, first_output, N, V, coming)
            opened += ((stream, fill_queue(stream, gl.to_tensor(0), runs[coming][2], V, coming)),)
        if V.dependent and run == 0:
            await_previous()
        stream, queue = opened[run]
        steps = runs[run][2]
        context = rows, present, start, gl.minimum(start + steps * 128, K), ring
        sums = _multiply_run(sums, context, queue, stream, steps, V, run)
        start += steps * 128

    sums = sums.reshape(WARPS_K, OUTPUTS // 16, 2, 8, TOKENS).permute(0, 4, 1, 3, 2)
    sums = gl.convert_layout(sums.reshape(WARPS_K, TOKENS, OUTPUTS // 2, 2), OUT)
    even, odd = gl.split(gl.sum(sums, 0))
    even, odd = gl.convert_layout(even, PAIRS), gl.convert_layout(odd, PAIRS)
    # The last band may have whole tiles past the last row, where the rows' scales end.
    row_scale = epilogue.load_row_scale(row_scales + gl.minimum(first_token, M), token, V)
    even, odd = epilogue.apply_affine(even, odd, affine, row_scale, V)
    epilogue.store(y, even, odd, first_token, token, n, M, N, V)
