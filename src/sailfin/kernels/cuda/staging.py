"""Brings whole rows of x into the resident kernel's shared memory, once the previous kernel is over.

Within 128 bytes, row r has its 16-byte pieces at their index ^ r, so that `ldmatrix` finds each row in other banks.
Padding the rows would do that too, but asynchronous copies to such addresses take a microsecond longer.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .intrinsics import barrier, evaluate, execute
from .residence import LEAST_WARPS

MOST_COPIERS = gl.constexpr(LEAST_WARPS)


class Rows(NamedTuple):
    arrived: gl.tensor  # a barrier
    released: gl.tensor  # one that says the previous kernel is over
    ordered: gl.tensor  # and one that says the sources are there
    start: gl.tensor
    row_bytes: gl.tensor
    tokens: gl.tensor
    inputs: gl.tensor


_OPEN = gl.constexpr("mbarrier.init.shared::cta.b64 [$1], $2;")
# Operands: the barrier, the target, the source and the bytes.
_BULK = """{{ .reg .pred p; elect.sync _|p, -1; @!p bra done; mbarrier.arrive.expect_tx.shared::cta.b64 _, [$1], $4; {}
cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [$2], [$3], $4, [$1]; done: }}"""
_COPY_SOURCES = gl.constexpr(_BULK.format(""))
_COPY_ONLY_ROW = gl.constexpr(_BULK.format("griddepcontrol.wait;"))
_COPY_FOUR = "".join(
    f"setp.gt.s32 p, left, {at}; @p cp.async.cg.shared.global [target+{at}], [source+{at}], 16;"
    for at in range(0, 2048, 512)
)
# Operands: the lane's target, its source, and the row's bytes from there.
_COPY_ROW = gl.constexpr(f"""{{ .reg .pred p; .reg .b32 target, left; .reg .b64 source;
mov.b32 target, $1; mov.b64 source, $2; mov.b32 left, $3; griddepcontrol.wait;
again: {_COPY_FOUR} setp.gt.s32 p, left, 2048;
add.s32 target, target, 2048; add.s64 source, source, 2048; sub.s32 left, left, 2048; @p bra again; }}""")
_PICK = gl.constexpr(" ".join(f"ld.shared.u16 ${index}, [${4 + index}];" for index in range(4)))
_PLACE = gl.constexpr("st.shared.v4.b16 [$1], {$2, $3, $4, $5};")


@gluon.jit
def copiers(rows: Rows) -> gl.tensor:
    """How many warps wait for the previous kernel, rather than for their weights."""
    return gl.minimum(rows.tokens, MOST_COPIERS)


@gluon.jit
def open_rows(rows: Rows, thread: gl.tensor, GATHERS: gl.constexpr) -> None:
    """Sets up the barriers, and clears the padding."""
    if thread == 0:
        execute(_OPEN, ",r,r", (rows.arrived, gl.where(rows.tokens == 1, 1, 32 * copiers(rows))))
        execute(_OPEN, ",r,r", (rows.released, gl.to_tensor(32)))
        if GATHERS:
            execute(_OPEN, ",r,r", (rows.ordered, gl.to_tensor(1)))
    if (rows.row_bytes > 2 * rows.inputs) & (thread < 32 * MOST_COPIERS):
        for token in range(rows.tokens):
            for at in range(2 * rows.inputs + 16 * thread, rows.row_bytes, 512 * MOST_COPIERS):
                execute("st.shared.v4.b32 [$1], {0, 0, 0, 0};", ",r", (rows.start + token * rows.row_bytes + at,))
    barrier()


@gluon.jit
def start_copy(rows: Rows, x: gl.tensor, stride: gl.tensor, rank: gl.tensor, lane: gl.tensor) -> None:
    """A copier's wait for the previous kernel is in its PTX, so that no address comes after it."""
    if rank < copiers(rows):
        if rows.tokens == 1:
            execute(_COPY_ONLY_ROW, ",r,r,l,r", (rows.arrived, rows.start, x, 2 * rows.inputs))
        else:
            for token in range(rank, rows.tokens, MOST_COPIERS):
                target = rows.start + token * rows.row_bytes + 16 * (lane ^ token)
                execute(_COPY_ROW, ",r,l,r", (target, x + token * stride + 16 * lane, 2 * rows.inputs - 16 * lane))
            execute("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$1];", ",r", (rows.arrived,))
        if rank == 0:
            execute("bar.warp.sync -1; mbarrier.arrive.shared::cta.b64 _, [$1];", ",r", (rows.released,))


@gluon.jit
def copy_sources(rows: Rows, sources: gl.tensor) -> None:
    """They lie past the last row. Read from memory in each step, they would queue behind the weights."""
    target = rows.start + rows.tokens * rows.row_bytes
    execute(_COPY_SOURCES, ",r,r,l,r", (rows.ordered, target, sources, rows.row_bytes))


@gluon.jit
def load_sources(rows: Rows, step: gl.tensor, lane: gl.tensor) -> gl.tuple:
    own = rows.start + rows.tokens * rows.row_bytes + 256 * step + 8 * lane
    return evaluate("ld.shared.v2.b32 {$0, $1}, [$2];", 2, ",r", (own,))


@gluon.jit
def pick(rows: Rows, sources: gl.tuple, token: gl.tensor) -> gl.tuple:
    """A lane's four inputs of a step, in the order of the weights."""
    row = rows.start + token * rows.row_bytes
    addresses: gl.tuple = ()
    for pair in gl.static_range(2):
        both = (sources[pair] ^ 0x100010 * token).to(gl.uint32)
        addresses += (row + (both & 0xFFFF), row + (both >> 16))
    return evaluate(_PICK, 4, ",r,r,r,r", addresses)


@gluon.jit
def place(rows: Rows, step: gl.tensor, picked: gl.tuple, target: gl.tensor, lane: gl.tensor) -> None:
    """A warp puts one step of every row in the order of the weights. It has already picked the first row's."""
    execute(_PLACE, ",r,r,r,r,r", (target + 8 * lane,) + picked)
    if rows.tokens > 1:
        sources = load_sources(rows, step, lane)
        for token in range(1, rows.tokens):
            own = target + 256 * token + (8 * lane ^ 16 * token)
            execute(_PLACE, ",r,r,r,r,r", (own,) + pick(rows, sources, token))
