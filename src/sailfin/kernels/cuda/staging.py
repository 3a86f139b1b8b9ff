"""Brings whole rows of x into the resident kernel's shared memory, once the previous kernel is over.

Within 128 bytes, row r has its 16-byte pieces at their index ^ r, so that `ldmatrix` finds each row in other banks.
Padding the rows would do that too, but asynchronous copies to such addresses take a microsecond longer.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language.extra.cuda import gdc_wait

from .intrinsics import barrier, evaluate, execute
from .residence import LEAST_WARPS

COPYING_WARPS, ARRIVALS = gl.constexpr(LEAST_WARPS), gl.constexpr(32 * LEAST_WARPS)


class Rows(NamedTuple):
    arrived: gl.tensor  # a barrier
    start: gl.tensor
    row_bytes: gl.tensor
    tokens: gl.tensor
    inputs: gl.tensor


_OPEN = gl.constexpr("{ .reg .pred p; setp.eq.s32 p, $2, 0; @p mbarrier.init.shared::cta.b64 [$1], $3; }")
_COPY_WHOLE = gl.constexpr("""{ .reg .pred p; elect.sync _|p, -1; @p mbarrier.expect_tx.shared::cta.b64 [$1], $4;
@p cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [$2], [$3], $4, [$1]; }""")
_ARRIVE = gl.constexpr("{ .reg .pred p; elect.sync _|p, -1; @p mbarrier.arrive.shared::cta.b64 _, [$1], $2; }")
_COPY_FOUR = gl.constexpr(
    "".join(
        f"{{ .reg .pred p; setp.gt.s32 p, $3, {at}; @p cp.async.cg.shared.global [$1+{at}], [$2+{at}], 16; }}"
        for at in range(0, 64 * ARRIVALS.value, 16 * ARRIVALS.value)
    )
)
_GATHER = gl.constexpr("""{ .reg .b16 a, b, c, d;
ld.shared.b16 a, [$2]; ld.shared.b16 b, [$3]; ld.shared.b16 c, [$4]; ld.shared.b16 d, [$5];
st.shared.v4.b16 [$1], {a, b, c, d}; }""")


@gluon.jit
def open_rows(rows: Rows, thread: gl.tensor) -> None:
    """Sets up the barrier, and clears the padding."""
    execute(_OPEN, ",r,r,r", (rows.arrived, thread, gl.to_tensor(ARRIVALS)))
    if (rows.row_bytes > 2 * rows.inputs) & (thread < ARRIVALS):
        for token in range(rows.tokens):
            for at in range(2 * rows.inputs + 16 * thread, rows.row_bytes, 16 * ARRIVALS):
                execute("st.shared.v4.b32 [$1], {0, 0, 0, 0};", ",r", (rows.start + token * rows.row_bytes + at,))
    barrier()


@gluon.jit
def copiers(rows: Rows) -> gl.tensor:
    """How many warps wait for the previous kernel, rather than for their weights."""
    return gl.where(rows.tokens == 1, 1, COPYING_WARPS)


@gluon.jit
def start_copy(rows: Rows, x: gl.tensor, stride: gl.tensor, warp: gl.tensor, thread: gl.tensor) -> None:
    gdc_wait()
    if warp < copiers(rows):
        if rows.tokens == 1:
            execute(_COPY_WHOLE, ",r,r,l,r", (rows.arrived, rows.start, x, 2 * rows.inputs))
            execute(_ARRIVE, ",r,r", (rows.arrived, gl.to_tensor(ARRIVALS)))
        else:
            for token in range(rows.tokens):
                for at in range(16 * thread, 2 * rows.inputs, 4 * 16 * ARRIVALS):
                    target = rows.start + token * rows.row_bytes + (at ^ 16 * token)
                    execute(_COPY_FOUR, ",r,l,r", (target, x + token * stride + at, 2 * rows.inputs - at))
            execute("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$1];", ",r", (rows.arrived,))


@gluon.jit
def copy_sources(rows: Rows, sources: gl.tensor) -> None:
    """They lie past the last row. Read from memory in each step, they would queue behind the weights."""
    execute(_COPY_WHOLE, ",r,r,l,r", (rows.arrived, rows.start + rows.tokens * rows.row_bytes, sources, rows.row_bytes))


@gluon.jit
def _gather_row(rows: Rows, sources: gl.tuple, target: gl.tensor, token: gl.tensor, lane: gl.tensor) -> None:
    row = rows.start + token * rows.row_bytes
    addresses: gl.tuple = (target + 256 * token + (8 * lane ^ 16 * token),)
    for pair in gl.static_range(2):
        both = (sources[pair] ^ 0x100010 * token).to(gl.uint32)
        addresses += (row + (both & 0xFFFF), row + (both >> 16))
    execute(_GATHER, ",r,r,r,r,r", addresses)


@gluon.jit
def gather(rows: Rows, step: gl.tensor, target: gl.tensor, lane: gl.tensor) -> None:
    """A warp puts one step of every row in the order of the weights."""
    own = rows.start + rows.tokens * rows.row_bytes + 256 * step + 8 * lane
    sources = evaluate("ld.shared.v2.b32 {$0, $1}, [$2];", 2, ",r", (own,))
    _gather_row(rows, sources, target, gl.to_tensor(0), lane)
    for token in range(1, rows.tokens):
        _gather_row(rows, sources, target, token, lane)
    execute("bar.warp.sync -1;", "", ())
