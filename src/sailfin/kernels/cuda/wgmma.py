"""The Hopper kernel for many tokens.

It computes y^T = W x^T: weights are decoded into the register operand of `wgmma`, and a producer keeps a ring of x
filled through TMA. A block either works through many tiles, or shares one tile with the other blocks of its cluster.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from . import cluster, epilogue
from .fragments import decode
from .intrinsics import along, await_phase, codec_of, execute, spare_shared, tma_load
from .stream import fill_queue, open_stream, sweep
from .variant import Tile

_INIT = gl.constexpr("""{ .reg .pred p; .reg .b32 thread; mov.u32 thread, %tid.x; setp.eq.s32 p, thread, 0;
@p mbarrier.init.shared::cta.b64 [$1], $2; }""")
_RELEASE = gl.constexpr("""{ .reg .pred p; elect.sync _|p, -1; setp.ge.and.s32 p, $2, 0, p;
@p mbarrier.arrive.shared::cta.b64 _, [$1]; }""")


@gluon.constexpr_function
def _sums_layout(tile: Tile) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [tile.warps_n, 1], [16, tile.tokens, 16])


@gluon.constexpr_function
def _pairs_layout(tile: Tile) -> gl.DistributedLinearLayout:
    """The sums where they lie, seen as [tokens, pairs of outputs]."""
    tokens = [[1, 0]] + [[8 << bit, 0] for bit in range((tile.tokens // 8).bit_length() - 1)]
    tiles = [[0, 8 << bit] for bit in range((tile.rows * tile.warps_n).bit_length() - 1)]
    lanes, warp_bits = [[2, 0], [4, 0], [0, 1], [0, 2], [0, 4]], tile.warps_n.bit_length() - 1
    shape = [tile.tokens, 8 * tile.rows * tile.warps_n]
    return gl.DistributedLinearLayout(tokens + tiles[warp_bits:], lanes, tiles[:warp_bits], [], shape)


@gluon.jit
def _share(M: gl.tensor, N: gl.tensor, K: gl.tensor, reciprocal: gl.tensor, TILE: gl.constexpr) -> gl.tuple:
    """The range of this block's tiles, and of its steps.

    Persistent blocks stride over all tiles. Otherwise the grid is (split of K, tokens, outputs).
    """
    steps = gl.cdiv(K, 128)
    if TILE.persistent:
        tiles = gl.cdiv(M, TILE.tokens) * gl.cdiv(N, TILE.outputs)
        return (gl.program_id(0), tiles, gl.num_programs(0)), gl.to_tensor(0), steps
    else:
        start = steps * gl.program_id(0)
        return (0, 1, 1), cluster.over_split(start, reciprocal), cluster.over_split(start + steps, reciprocal)


@gluon.jit
def _origin(tile: gl.tensor, M: gl.tensor, N: gl.tensor, TILE: gl.constexpr) -> gl.tuple:
    """A tile's first token and output. Bands of tokens sweep over the outputs, so a band's x stays in L2."""
    if TILE.persistent:
        per_band = TILE.band * gl.cdiv(N, TILE.outputs)
        top = tile // per_band * TILE.band
        height = gl.minimum(gl.cdiv(M, TILE.tokens) - top, TILE.band)
        return (top + tile % per_band % height) * TILE.tokens, tile % per_band // height * TILE.outputs
    else:
        return gl.program_id(1) * TILE.tokens, gl.program_id(2) * TILE.outputs


@gluon.jit
def _empty(slot: gl.tensor, V: gl.constexpr) -> gl.tensor:
    """The barrier that says a slot is free. Each warp arrives by itself, where Gluon's would make all warps meet."""
    return spare_shared(V.barriers_from_end) + 8 * slot


@gluon.jit
def _release(slot: gl.tensor, V: gl.constexpr) -> None:
    execute(_RELEASE, ",r,r", (_empty(slot, V), slot))


@gluon.jit
def _advance(slot: gl.tensor, phase: gl.tensor, STAGES: gl.constexpr) -> gl.tuple:
    wraps = slot == STAGES - 1
    return gl.where(wraps, 0, slot + 1), phase ^ wraps.to(gl.int32)


@gluon.jit
def _produce(
    x: tma.tensor_descriptor,
    ring: gl.shared_memory_descriptor,
    full: gl.shared_memory_descriptor,
    M: gl.tensor,
    N: gl.tensor,
    K: gl.tensor,
    reciprocal: gl.tensor,
    V: gl.constexpr,
) -> None:
    TILE: gl.constexpr = V.tile
    tiles, first, last = _share(M, N, K, reciprocal, TILE)
    cluster.arrive(V)
    slot, phase = gl.to_tensor(0), gl.to_tensor(1)
    for tile in range(tiles[0], tiles[1], tiles[2]):
        first_token = _origin(tile, M, N, TILE)[0]
        gdc_wait()
        for step in range(first, last):
            await_phase(_empty(slot, V), phase)
            mbarrier.expect(full.index(slot), x.block_type.nbytes)
            tma_load(x, [first_token, step * 128], full.index(slot), ring.index(slot))
            slot, phase = _advance(slot, phase, TILE.stages)


@gluon.jit
def _multiply(
    state: gl.tuple, context: gl.tuple, words: gl.tuple, step: gl.tensor, V: gl.constexpr, RUN: gl.constexpr
) -> gl.tuple:
    """Each part is decoded while the tensor cores work on the one before, which may belong to the last step."""
    TILE: gl.constexpr = V.tile
    PARTS: gl.constexpr = TILE.parts
    WIDTH: gl.constexpr = 128 // PARTS
    sums, slot, phase, held = state
    ring, full = context
    for part in gl.static_range(PARTS):
        w = decode(words, part, PARTS, codec_of(V, RUN).scaled, V, RUN)
        w = gl.convert_layout(w, gl.DotOperandLayout(0, _sums_layout(TILE), 2), assert_trivial=True)
        if part == 0:
            mbarrier.wait(full.index(slot), phase)
        x = ring.index(slot).slice(part * WIDTH, WIDTH, dim=1).permute((1, 0))
        sums = hopper.warpgroup_mma(w, x, sums, is_async=True)
        sums = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, deps=(sums,)))
        if part == 0:
            _release(held, V)
    next_slot, phase = _advance(slot, phase, TILE.stages)
    return sums, next_slot, phase, slot


@gluon.jit
def _consume(
    ring: gl.shared_memory_descriptor,
    full: gl.shared_memory_descriptor,
    y: gl.tensor,
    row_scales: gl.tensor,
    packed: gl.tensor,
    M: gl.tensor,
    N: gl.tensor,
    K: gl.tensor,
    bias_at: gl.tensor,
    runs: gl.tuple,
    reciprocal: gl.tensor,
    V: gl.constexpr,
) -> None:
    TILE: gl.constexpr = V.tile
    TOKENS: gl.constexpr = TILE.tokens
    TILES: gl.constexpr = TILE.rows * TILE.warps_n
    PAIRS: gl.constexpr = _pairs_layout(TILE)
    tiles, first, last = _share(M, N, K, reciprocal, TILE)
    cluster.open_inbox(reciprocal, V)
    slot, phase = gl.to_tensor(0), gl.to_tensor(0)
    for tile in range(tiles[0], tiles[1], tiles[2]):
        first_token, first_output = _origin(tile, M, N, TILE)
        n = first_output + 2 * along(TILES * 8, 1, PAIRS)
        affine = epilogue.load_affine(packed, bias_at, n, N, first == 0, V)

        sums = gl.zeros([TILES * 16, TOKENS], gl.float32, _sums_layout(TILE))
        # Opaque zeros: were they rewritten on the path around the loop, the assembler would serialise every `wgmma`.
        sums = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", (sums,), dtype=gl.float32, is_pure=False, pack=1)
        state = hopper.warpgroup_mma_init(sums), slot, phase, gl.to_tensor(-1)
        start = gl.to_tensor(0)
        for run in gl.static_range(len(runs)):
            begin, end = gl.maximum(first - start, 0), gl.minimum(last - start, runs[run][2])
            stream = open_stream(packed, runs, first_output, N, V, run)
            queue = fill_queue(stream, begin, end, V, run)
            state = sweep(_multiply, state, (ring, full), queue, stream, begin, end, V, run)
            start += runs[run][2]
        in_flight, slot, phase, held = state
        sums = hopper.warpgroup_mma_wait(0, deps=(in_flight,))
        _release(held, V)

        # x has arrived, so this returns at once; it orders this thread's stores after the previous kernel.
        gdc_wait()
        even, odd = gl.split(sums.reshape(TILES, 2, 8, TOKENS).permute(3, 0, 2, 1).reshape(TOKENS, TILES * 8, 2))
        even = gl.convert_layout(even, PAIRS, assert_trivial=True)
        odd = gl.convert_layout(odd, PAIRS, assert_trivial=True)
        token = along(TOKENS, 0, PAIRS)
        # Apart, a lane's share of the index is one register and the rest is a constant.
        lane_token, token = first_token + (token & 6), token & -7
        even, odd = epilogue.apply_affine(even, odd, affine, row_scales, lane_token + token, M, V)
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
    M: gl.tensor,
    N: gl.tensor,
    K: gl.tensor,
    bias_at: gl.tensor,
    runs: gl.tuple,
    reciprocal: gl.tensor,
    V: gl.constexpr,
) -> None:
    TILE: gl.constexpr = V.tile
    TOKENS: gl.constexpr = TILE.tokens
    STAGES: gl.constexpr = TILE.stages
    gdc_launch_dependents()
    ring = gl.allocate_shared_memory(x.dtype, [STAGES, TOKENS, 128], x.layout)
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(STAGES):
        mbarrier.init(full.index(slot), 1)
        execute(_INIT, ",r,r", (_empty(slot, V), gl.to_tensor(TILE.warps)))
    # Warps outside every partition could not arrive at the cluster's barrier, so idle ones fill the warpgroup.
    gl.warp_specialize(
        [
            (_consume, (ring, full, y, row_scales, packed, M, N, K, bias_at, runs, reciprocal, V)),
            (_produce, (x, ring, full, M, N, K, reciprocal, V)),
            (cluster.arrive, (V,)),
            (cluster.arrive, (V,)),
        ],
        [1, 1, 2],
        [24, 24, 24],
    )
