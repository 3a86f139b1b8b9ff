"""The Hopper kernel for up to 8 tokens whose x fits in shared memory.

There is about one block for each processor, with as many tiles of 16 outputs as balance needs, and its 16 warps share
them out. Much of a small layer arrives while the previous kernel still runs. x is loaded once, straight into the order
of the weights, so act-order and EXL2 need no kernel before this one.

Warps go their own ways, so every value here is a scalar of one thread.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mbarrier
from triton.language.extra.cuda import gdc_wait

from . import epilogue, staging
from .intrinsics import admit_next, barrier, codec_of, evaluate, execute, load_four, repeat, shuffle
from .stream import copy_step, locate_tile, pace, take_step
from .variant import RESIDENT_HEADER, Matmul, Tile

HEADER = gl.constexpr(RESIDENT_HEADER)
SHALLOW = gl.constexpr(3)  # steps on their way, if x was there at once
_HAS_ARRIVED = gl.constexpr(
    "{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [$1], 0; selp.b32 $0, 1, 0, p; }"
)


@gluon.constexpr_function
def _multiply_ptx(variant: Matmul, run: int) -> str:
    """Operands: four sums, the lane's row of x for `ldmatrix`, and the words."""
    codec, kind, sums = variant.codecs[run], variant.activation.name, ["$0", "$1", "$2", "$3"]
    decoder = variant.decoder(run, [f"${5 + word}" for word in range(codec.code_words + codec.table_words)])
    per_group = 8 // codec.groups_per_row if codec.scales_sums(8) else 0
    totals = "{g0, g1, g2, g3}" if per_group else "{$0, $1, $2, $3}"
    lines = [".reg .b32 x<4>, row<2>; .reg .f32 g<4>; mov.b32 row0, $4; xor.b32 row1, $4, 64;"]
    for j in range(8):
        if j % 2 == 0:
            lines.append(
                f"ldmatrix.sync.aligned.m8n8.x4.shared.b16 {{x0, x1, x2, x3}}, [row{j // 2 % 2}+{j // 4 * 128}];"
            )
        if per_group and j % per_group == 0:
            lines += [f"mov.b32 g{index}, 0;" for index in range(4)]
        weights = ", ".join(decoder.weight(4 * j + pair, codec.scaled and not per_group) for pair in range(4))
        operands = f"{totals}, {{{weights}}}, {{x{j % 2 * 2}, x{j % 2 * 2 + 1}}}, {totals}"
        lines.append(f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 {operands};")
        if per_group and (j + 1) % per_group == 0:
            scales = [decoder.entry_float(decoder.scale_entry(4 * j + index // 2)) for index in range(4)]
            lines += [f"fma.rn.f32 {sums[index]}, g{index}, {scales[index]}, {sums[index]};" for index in range(4)]
    return decoder.text([], lines)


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
        copy_step(offset, streams[RUN], step, 0, step + 1, codec_of(V, RUN))
    elif len(runs) > RUN + 1:
        _queue(offset, streams, runs, step - runs[RUN][2], V, RUN + 1)


@gluon.jit
def _sweep(
    streams: gl.tuple,
    runs: gl.tuple,
    step: gl.tensor,
    turns: gl.tensor,
    inputs: gl.tensor,
    ahead: gl.tensor,
    V: gl.constexpr,
) -> gl.tuple:
    """The sums over every `turns`-th step. The queue is `ahead` steps long."""
    last_slot = (ahead - 1) * V.slot_bytes
    sums, offset = (gl.to_tensor(0.0), gl.to_tensor(0.0), gl.to_tensor(0.0), gl.to_tensor(0.0)), 0
    for run in gl.static_range(len(runs)):
        while step < runs[run][2]:
            execute(_wait_ptx(V.tile), ",r", (ahead,))
            words = take_step(offset, streams[run], codec_of(V, run))
            sums = gl.inline_asm_elementwise(
                _multiply_ptx(V, run),
                "=r,=r,=r,=r,r" + repeat(",r", len(words)) + ",0,1,2,3",
                (inputs + 256 * step,) + words + sums,
                dtype=repeat(gl.float32, 4),
                is_pure=False,
                pack=1,
            )
            execute("bar.warp.sync -1;", "", ())  # lanes read table entries that other lanes copy
            _queue(offset, streams, runs, step + ahead * turns, V, run)
            execute("cp.async.commit_group;", "", ())
            step, offset = step + turns, gl.where(offset == last_slot, 0, offset + V.slot_bytes)
        step, inputs = step - runs[run][2], inputs + 256 * runs[run][2]
    return sums


@gluon.jit
def _add_turns(sums: gl.tuple, own_part: gl.tensor, stride: gl.tensor, turns: gl.tensor) -> gl.tuple:
    for first in range(1, turns, 4):
        parts: gl.tuple = ()
        for other in gl.static_range(4):
            parts += (load_four(own_part + (first + other) * stride, turns - first - other, gl.float32),)
        added: gl.tuple = ()
        for index in gl.static_range(4):
            added += (sums[index] + ((parts[0][index] + parts[1][index]) + (parts[2][index] + parts[3][index])),)
        sums = added
    return sums


@gluon.jit
def resident_kernel(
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
    scatter_at: gl.tensor,
    tiles: gl.tensor,
    turns: gl.tensor,
    reciprocal: gl.tensor,
    queue_bytes: gl.tensor,
    row_bytes: gl.tensor,
    V: gl.constexpr,
) -> None:
    """Each of a block's `tiles` has `turns` warps. Shared memory is a barrier, each warp's queue, and the rows of x."""
    TILE: gl.constexpr = V.tile
    admit_next()
    thread, arrived = evaluate("mov.u32 $0, %tid.x; mov.u32 $1, global_smem;", 2, "", ())
    warp, lane = shuffle(thread >> 5, 0), thread & 31  # the shuffle shows the assembler that lanes agree
    own = warp * reciprocal >> 16
    tile, turn, queue = gl.program_id(0) * tiles + own, warp - own * turns, arrived + HEADER + warp * queue_bytes
    busy = (own < tiles) & (tile * 16 < N)
    step = gl.where(busy, turn, 1 << 30)
    streams: gl.tuple = ()
    for run in gl.static_range(len(runs)):
        streams += (locate_tile(packed, runs[run], tile, codec_of(V, run)) + (gl.to_tensor(0), queue, lane),)
    staged = arrived + HEADER + TILE.warps * queue_bytes
    source, target = (x.to(gl.int64), 2 * x_stride, M, K), (staged, row_bytes)
    ahead = gl.to_tensor(gl.constexpr(TILE.depth))
    for slot in gl.static_range(gl.constexpr(TILE.depth)):
        if slot == TILE.window:
            mbarrier.init(gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout()), staging.ARRIVALS)
            staging.clear_padding(source, target, thread, V)
            barrier()
        if slot >= TILE.window:
            pace(arrived, (warp < staging.copiers(M, V)).to(gl.int32), V)
        if slot == SHALLOW:
            # With no head start, a deep queue only lets some processors starve others.
            ahead = gl.where(shuffle(evaluate(_HAS_ARRIVED, 1, ",r", (arrived,))[0], 0) != 0, slot, ahead)
        if slot < ahead:
            _queue(gl.to_tensor(slot * V.slot_bytes), streams, runs, step + slot * turns, V, 0)
            execute("cp.async.commit_group;", "", ())

    n = gl.where(busy & (turn == 0), tile * 16 + lane // 4 * 2, N)
    affine = epilogue.load_affine(packed, bias_at, n, N, True, V)
    if V.scatters:
        staging.scatter_rows(source, target, packed.to(gl.int64) + scatter_at, arrived, warp, thread, V)
    else:
        staging.copy_rows(source, target, arrived, warp, thread, V)

    row = gl.minimum(lane & 7, M - 1)
    sums = _sweep(streams, runs, step, turns, staged + row * row_bytes + 16 * (lane >> 3 ^ row), ahead, V)
    execute("st.shared.v4.b32 [$1], {$2, $3, $4, $5};", ",r,r,r,r,r", (queue + 16 * lane,) + sums)
    barrier()
    if busy & (turn == 0):
        sums = _add_turns(sums, queue + 16 * lane, queue_bytes, turns)
        gdc_wait()  # returns at once, and orders this thread's stores after the previous kernel
        for second in gl.static_range(2):
            token = lane % 4 * 2 + second
            even, odd = epilogue.apply_affine(sums[second], sums[2 + second], affine, row_scales, 0, token, V)
            epilogue.store(y, even, odd, gl.to_tensor(0), token, n, M, N, V)
