"""Weights from memory to registers, a few steps ahead of their use.

They are stored in register order, so each warp fetches its own tiles and waits for no other. For the `mma` kernel's
smallest tiles the queue is in registers. Otherwise it is in shared memory: the assembler waits for all loads to
registers at once, so only asynchronous copies overlap a long loop. Gluon would put block-wide barriers around those,
hence the PTX.

Values here are one scalar for each thread and tile: in the `mma` kernel, tensors of [tiles, 32 lanes].
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .codec import Codec
from .intrinsics import along, codec_of, execute, repeat, spare_shared
from .variant import Tile


@gluon.constexpr_function
def _lanes_layout(tile: Tile) -> gl.DistributedLinearLayout:
    """The first axis is (warp along K, row, warp along N), as the tensor cores' layouts order it."""

    def bases(size: int, stride: int) -> list[list[int]]:
        return [[stride << bit, 0] for bit in range(size.bit_length() - 1)]

    warps = bases(tile.warps_n, 1) + bases(tile.warps_k, tile.rows * tile.warps_n)
    lanes = [[0, 1 << bit] for bit in range(5)]
    return gl.DistributedLinearLayout(bases(tile.rows, tile.warps_n), lanes, warps, [], [tile.warps * tile.rows, 32])


@gluon.jit
def locate_tile(packed: gl.tensor, run: gl.tuple, tile: gl.tensor, CODEC: gl.constexpr) -> gl.tuple:
    """The addresses of a tile's codes and table."""
    codes_at, table_at, steps = run
    rows = 1 if CODEC.steps_per_row == 0 else gl.cdiv(steps, CODEC.steps_per_row)
    codes = packed.to(gl.int64) + codes_at + tile.to(gl.int64) * steps * CODEC.step_bytes
    return codes, packed.to(gl.int64) + table_at + tile.to(gl.int64) * rows * CODEC.row_bytes


@gluon.jit
def open_stream(
    packed: gl.tensor, runs: gl.tuple, first_output: gl.tensor, N: gl.tensor, V: gl.constexpr, RUN: gl.constexpr
) -> gl.tuple:
    """Each tile's codes and table, its warp's turn at the steps, its first slot in the queue, and the lanes."""
    TILE: gl.constexpr = V.tile
    index = along(TILE.warps * TILE.rows, 0, _lanes_layout(TILE))
    # Warps past the last tile repeat it, and store nothing.
    tile = gl.minimum(first_output // 16 + index % (TILE.rows * TILE.warps_n), (N - 1) // 16)
    codes, table = locate_tile(packed, runs[RUN], tile, codec_of(V, RUN))
    slots = spare_shared(V.spare_bytes) + index * (TILE.depth * V.slot_bytes) if TILE.stages > 0 else index
    turn = index // (TILE.rows * TILE.warps_n) % TILE.warps_k
    return codes, table, turn, slots, along(32, 1, _lanes_layout(TILE))


@gluon.jit
def _table_row(step: gl.tensor, CODEC: gl.constexpr) -> gl.tensor:
    return step.to(gl.uint32) // CODEC.steps_per_row if CODEC.steps_per_row > 0 else gl.to_tensor(0)


@gluon.jit
def _locate(
    stream: gl.tuple,
    code_offset: gl.tensor,
    table_offset: gl.tensor,
    step: gl.tensor,
    AHEAD: gl.constexpr,
    CODEC: gl.constexpr,
) -> gl.tuple:
    """Addresses within step + AHEAD. The constant is added last, so that it becomes an offset in the load."""
    turn = stream[2]
    codes = stream[0] + (code_offset + turn * CODEC.step_bytes)
    codes = codes + step.to(gl.int64) * CODEC.step_bytes + AHEAD * CODEC.step_bytes
    table = stream[1] + table_offset
    if CODEC.steps_per_row == 1:
        table = table + turn * CODEC.row_bytes + step.to(gl.int64) * CODEC.row_bytes + AHEAD * CODEC.row_bytes
    elif CODEC.steps_per_row > 1:
        table += _table_row(step + turn + AHEAD, CODEC).to(gl.int64) * CODEC.row_bytes
    return codes, table, step + turn + AHEAD


@gluon.constexpr_function
def _loads(codec: Codec, codes_load: str, table_load: str) -> list[str]:
    """Loads a lane's words to $0 onwards. The next operands address its whole vectors, half vector and entries."""
    count = codec.code_words + codec.table_words
    loads = []
    for first, total, load in ((0, codec.code_words, codes_load), (codec.code_words, codec.table_words, table_load)):
        for word in range(0, total, 4):
            size = min(4, total - word)
            address = f"${count + 2}+{word * 4}" if first else f"${count + (size < 4)}+{word * 128}"
            targets = ", ".join(f"${first + word + index}" for index in range(size))
            loads.append(f"{load}{f'.v{size}' * (size > 1)}.b32 {{{targets}}}, [{address}];")
    return loads


@gluon.constexpr_function
def _fetch_ptx(codec: Codec) -> str:
    count = codec.code_words + codec.table_words
    loads = _loads(codec, "@p ld.global.nc.L1::no_allocate", "@p ld.global.nc")
    return "\n".join([f"{{ .reg .pred p; setp.lt.s32 p, ${count + 3}, ${count + 4};", *loads, "}"])


@gluon.constexpr_function
def _fetch_constraints(words: int) -> str:
    return "=r," * words + "l,l,l,r,r" + "".join(f",{word}" for word in range(words))


@gluon.jit
def _fetch(
    words: gl.tuple, stream: gl.tuple, step: gl.tensor, AHEAD: gl.constexpr, last: gl.tensor, CODEC: gl.constexpr
) -> gl.tuple:
    """Past the last step the old words stay, in their registers: they are finite, and can only meet zeros in x."""
    lane = stream[4]
    codes, table, step = _locate(stream, lane * 16, lane // 4 * (4 * CODEC.table_words), step, AHEAD, CODEC)
    return gl.inline_asm_elementwise(
        _fetch_ptx(CODEC),
        _fetch_constraints(len(words)),
        (codes, codes - lane * 8, table, step, last) + words,
        dtype=repeat(gl.int32, len(words)),
        is_pure=False,
        pack=1,
    )


@gluon.constexpr_function
def _copy_ptx(codec: Codec, may_be_past: bool) -> str:
    """Copies a step to a slot as it is, 16 bytes a lane. Operands: codes, table, step, last, slot, lane, row."""
    lines = [
        "{ .reg .pred past, p; .reg .b64 codes, table; setp.ge.s32 past, $3, $4;",
        f"mad.wide.u32 codes, $3, {codec.step_bytes}, $1; mad.wide.u32 table, $7, {codec.row_bytes}, $2;",
    ]
    for source, size, target in (("codes", codec.step_bytes, 0), ("table", codec.row_bytes, codec.step_bytes)):
        for at in range(0, size, 512):
            guard = f"setp.lt.s32 p, $6, {(size - at) // 16}; @p " * (size - at < 512)
            lines.append(
                f"{guard}cp.async.cg.shared.global [$5+{target + at}], [{source}+{at}], 16{', past' * may_be_past};"
            )
    return "\n".join([*lines, "}"])


@gluon.jit
def copy_step(
    slot_offset: gl.tensor, stream: gl.tuple, step: gl.tensor, AHEAD: gl.constexpr, last: gl.tensor, CODEC: gl.constexpr
) -> None:
    """Past the last step a slot fills with zeros. With None for it, the caller has checked."""
    codes, table, turn, slots, lane = stream
    step += turn + AHEAD
    row = _table_row(step, CODEC)
    source = codes + lane * 16, table + lane * 16, step, step if last is None else last
    execute(_copy_ptx(CODEC, last is not None), ",l,l,r,r,r,r,r", source + (slots + lane * 16 + slot_offset, lane, row))


@gluon.constexpr_function
def _take_ptx(codec: Codec) -> str:
    return "\n".join(_loads(codec, "ld.shared", "ld.shared"))


@gluon.constexpr_function
def _wait_ptx(tile: Tile) -> str:
    # The `mma` kernel's copies of x travel in the same groups, one step less ahead.
    return f"cp.async.wait_group {tile.depth - 1 - (tile.kernel == 'mma')}; bar.warp.sync -1;"


@gluon.jit
def commit() -> None:
    execute("cp.async.commit_group;", "", ())


@gluon.jit
def sync_warp() -> None:
    execute("bar.warp.sync -1;", "", ())


@gluon.jit
def await_step(V: gl.constexpr) -> None:
    """The oldest in the queue."""
    execute(_wait_ptx(V.tile), "", ())


@gluon.jit
def take_step(slot_offset: gl.tensor, stream: gl.tuple, CODEC: gl.constexpr) -> gl.tuple:
    WORDS: gl.constexpr = CODEC.code_words + CODEC.table_words
    slots, lane = stream[3], stream[4]
    entries = slots + CODEC.step_bytes + lane // 4 * (4 * CODEC.table_words)
    return gl.inline_asm_elementwise(
        _take_ptx(CODEC),
        repeat("=&r,", WORDS) + "r,r,r",
        (slots + lane * 16 + slot_offset, slots + lane * 8 + slot_offset, entries + slot_offset),
        dtype=repeat(gl.int32, WORDS),
        is_pure=False,
        pack=1,
    )


@gluon.constexpr_function
def _pace_ptx(tile: Tile) -> str:
    return f"""{{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [$1], $2;
@!p cp.async.wait_group {tile.window - 1}; }}"""


@gluon.jit
def pace(released: gl.tensor, phase: gl.tensor, V: gl.constexpr) -> None:
    """Keeps few copies on their way until a barrier says that the previous kernel is over: more would delay it.

    Asking for the phase before the barrier's current one turns this off.
    """
    execute(_pace_ptx(V.tile), ",r,r", (released, phase))


@gluon.jit
def top_up(
    stream: gl.tuple, first: gl.tensor, last: gl.tensor, released: gl.tensor, phase: gl.tensor, V: gl.constexpr
) -> None:
    """Fills the first run's queue past its window."""
    TILE: gl.constexpr = V.tile
    for slot in gl.static_range(gl.constexpr(TILE.window or TILE.depth), gl.constexpr(TILE.depth)):
        if first + slot < last:
            pace(released, phase, V)
            copy_step(slot * V.slot_bytes, stream, first, slot, last, codec_of(V, 0))
        commit()


@gluon.jit
def fill_queue(stream: gl.tuple, first: gl.tensor, last: gl.tensor, V: gl.constexpr, RUN: gl.constexpr) -> gl.tuple:
    """Start the first loads. Packed weights never change, so this may come before the wait for earlier kernels."""
    TILE: gl.constexpr = V.tile
    DEPTH: gl.constexpr = TILE.depth
    CODEC: gl.constexpr = codec_of(V, RUN)
    blank: gl.tuple = ()
    queue: gl.tuple = ()
    for _ in gl.static_range(CODEC.code_words + CODEC.table_words):
        blank += (gl.to_tensor(0),)
    for slot in gl.static_range(DEPTH if RUN > 0 else gl.constexpr(TILE.window or DEPTH)):
        if TILE.queues_in_shared:
            copy_step(slot * V.slot_bytes, stream, first, slot * TILE.warps_k, last, CODEC)
            commit()
        else:
            queue += (_fetch(blank, stream, first, slot * TILE.warps_k, last, CODEC),)
    return first if TILE.queues_in_shared else queue


@gluon.jit
def sweep(
    multiply: gl.constexpr,
    state: gl.tuple,
    context: gl.tuple,
    queue: gl.tuple,
    stream: gl.tuple,
    first: gl.tensor,
    last: gl.tensor,
    V: gl.constexpr,
    RUN: gl.constexpr,
) -> gl.tuple:
    """`state = multiply(state, context, words, step, V, RUN)` for each step from `first` up to `last`."""
    TILE: gl.constexpr = V.tile
    DEPTH: gl.constexpr = TILE.depth
    STRIDE: gl.constexpr = TILE.warps_k
    CODEC: gl.constexpr = codec_of(V, RUN)
    if TILE.queues_in_shared:
        SLOT: gl.constexpr = V.slot_bytes
        offset = 0
        for step in range(first, last, STRIDE):
            await_step(V)
            state = multiply(state, context, take_step(offset, stream, CODEC), step, V, RUN)
            sync_warp()  # lanes read table entries that other lanes copy
            copy_step(offset, stream, step, DEPTH * STRIDE, last, CODEC)
            commit()
            offset = gl.where(offset == (DEPTH - 1) * SLOT, 0, offset + SLOT)
        execute("cp.async.wait_all; bar.warp.sync -1;", "", ())  # in the next run, other lanes copy to these places
    else:
        # Unrolled over the queue: to rotate it would move registers whose loads are still in flight.
        step = first
        while step + (DEPTH - 1) * STRIDE < last:
            refilled: gl.tuple = ()
            for slot in gl.static_range(DEPTH):
                state = multiply(state, context, queue[slot], step + slot * STRIDE, V, RUN)
                refilled += (_fetch(queue[slot], stream, step, (slot + DEPTH) * STRIDE, last, CODEC),)
            step += DEPTH * STRIDE
            queue = refilled
        for slot in gl.static_range(DEPTH - 1):
            if step + slot * STRIDE < last:
                state = multiply(state, context, queue[slot], step + slot * STRIDE, V, RUN)
    return state
