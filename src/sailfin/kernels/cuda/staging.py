"""Brings whole rows of x into the resident kernel's shared memory, once the previous kernel is over.

A source is (address, bytes between rows, rows, inputs), and a target (address, bytes between rows). Within 128 bytes,
row r has its 16-byte pieces at their index ^ r, so that `ldmatrix` finds each row in other banks. Padding the rows
would do that too, but asynchronous copies to such addresses take a microsecond longer.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .intrinsics import await_phase, await_previous, barrier, execute, load_four
from .variant import SCATTERED_ROWS

ROWS = gl.constexpr(SCATTERED_ROWS)
COPYING_WARPS = gl.constexpr(4)
ARRIVALS = gl.constexpr(32 * COPYING_WARPS.value)

_COPY_WHOLE = gl.constexpr("""{ .reg .pred p; elect.sync _|p, -1; @p mbarrier.expect_tx.shared::cta.b64 [$1], $4;
@p cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [$2], [$3], $4, [$1]; }""")
_ARRIVE = gl.constexpr("{ .reg .pred p; elect.sync _|p, -1; @p mbarrier.arrive.shared::cta.b64 _, [$1], $2; }")
_SCATTER = gl.constexpr("{ .reg .b16 a, b; mov.b32 {a, b}, $1; st.shared.b16 [$2], a; st.shared.b16 [$3], b; }")


@gluon.jit
def clear_padding(source: gl.tuple, target: gl.tuple, thread: gl.tensor, V: gl.constexpr) -> None:
    """Scattered rows may have padding anywhere."""
    _, _, tokens, K = source
    staged, row_bytes = target
    if row_bytes > 2 * K:
        for token in range(tokens):
            for at in range(16 * thread + (0 if V.scatters else 2 * K), row_bytes, 16 * 32 * V.tile.warps):
                execute("st.shared.v4.b32 [$1], {0, 0, 0, 0};", ",r", (staged + token * row_bytes + at,))


@gluon.jit
def copiers(tokens: gl.tensor, V: gl.constexpr) -> gl.tensor:
    """How many warps wait for the previous kernel, rather than for their weights."""
    return gl.where((tokens == 1) | V.scatters, 1, COPYING_WARPS)


@gluon.jit
def copy_rows(
    source: gl.tuple, target: gl.tuple, arrived: gl.tensor, warp: gl.tensor, thread: gl.tensor, V: gl.constexpr
) -> None:
    x, stride, tokens, K = source
    staged, row_bytes = target
    if warp < copiers(tokens, V):
        await_previous()
        if tokens == 1:
            execute(_COPY_WHOLE, ",r,r,l,r", (arrived, staged, x, 2 * K))
            execute(_ARRIVE, ",r,r", (arrived, gl.to_tensor(ARRIVALS)))
        else:
            for token in range(tokens):
                for at in range(16 * thread, 2 * K, 16 * ARRIVALS):
                    operands = staged + token * row_bytes + (at ^ 16 * token), x + token * stride + at
                    execute("cp.async.cg.shared.global [$1], [$2], 16;", ",r,l", operands)
            execute("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$1];", ",r", (arrived,))
    await_phase(arrived, gl.to_tensor(0))


@gluon.jit
def _places(scatter: gl.tensor, k: gl.tensor, K: gl.tensor) -> gl.tuple:
    return load_four(scatter + 4 * k, K - k) + load_four(scatter + 4 * k + 16, K - k)


@gluon.jit
def scatter_rows(
    source: gl.tuple,
    target: gl.tuple,
    scatter: gl.tensor,
    released: gl.tensor,
    warp: gl.tensor,
    thread: gl.tensor,
    V: gl.constexpr,
) -> None:
    """Each thread takes 8 inputs of every row at a time to their columns."""
    STRIDE: gl.constexpr = 8 * 32 * V.tile.warps
    x, stride, tokens, K = source
    staged, row_bytes = target
    places = _places(scatter, 8 * thread, K)
    await_previous()
    if warp == 0:
        execute(_ARRIVE, ",r,r", (released, gl.to_tensor(ARRIVALS)))
    for k in range(8 * thread, K, STRIDE):
        loaded: gl.tuple = ()
        for token in gl.static_range(ROWS):
            loaded += (load_four(x + token * stride + 2 * k, tokens - token),)
        for token in gl.static_range(ROWS):
            if token < tokens:
                row = staged + token * row_bytes
                for pair in gl.static_range(4):
                    low, high = 2 * places[2 * pair] ^ 16 * token, 2 * places[2 * pair + 1] ^ 16 * token
                    execute(_SCATTER, ",r,r,r", (loaded[token][pair], row + low, row + high))
        places = _places(scatter, k + STRIDE, K)
    barrier()
