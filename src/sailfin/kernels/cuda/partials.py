"""Adds the sums of the resident kernel's warps that took turns at a tile, and stores them.

Every call waits for this, so it is as few instructions as can be. A warp leaves its sums as [token][pair of outputs],
and each token has one warp of the tile that adds them, in a fixed order.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from . import epilogue, variant
from .intrinsics import evaluate, execute, shuffle

AFFINE = gl.constexpr(variant.AFFINE_BYTES)
_LOAD_PART = gl.constexpr(
    "{ .reg .pred p; setp.gt.s32 p, $3, $4; mov.b32 $0, 0; mov.b32 $1, 0; @p ld.shared.v2.b32 {$0, $1}, [$2]; }"
)
_LOAD_PAIR = gl.constexpr("ld.shared.v2.b32 {$0, $1}, [$2];")


@gluon.jit
def copy_affine(target: gl.tensor, packed: gl.tensor, bias_at: gl.tensor, tile: gl.tensor, lane: gl.tensor) -> None:
    """Not to registers, which the loop needs. With no bias, that half fills with zeros."""
    if lane < 8:
        source = packed.to(gl.int64) + gl.where(lane < 4, 0, bias_at) + 16 * (4 * tile + (lane & 3))
        size = gl.where((lane < 4) | (bias_at != 0), 16, 0)
        execute("cp.async.cg.shared.global [$1], [$2], 16, $3;", ",r,l,r", (target + 16 * lane, source, size))


@gluon.jit
def leave(target: gl.tensor, tokens: gl.tuple, lane: gl.tensor) -> None:
    for index in gl.static_range(len(tokens)):
        address = target + 64 * ((lane & 3) * len(tokens) + index) + 8 * (lane >> 2)
        execute("st.shared.v2.b32 [$1], {$2, $3};", ",r,r,r", (address,) + tokens[index])


@gluon.jit
def locate(first_part: gl.tensor, stride: gl.tensor, token: gl.tensor, lane: gl.tensor) -> gl.tensor:
    """The first that this lane adds. The four lanes of a pair of outputs share the turns."""
    return first_part + (lane >> 3) * stride + 64 * token + 8 * (lane & 7)


@gluon.jit
def _add_four(part: gl.tensor, stride: gl.tensor, turns: gl.tensor, FIRST: gl.constexpr) -> gl.tuple:
    loaded: gl.tuple = ()
    for turn in gl.static_range(FIRST, FIRST + 16, 4):
        loaded += (evaluate(_LOAD_PART, 2, ",r,r,r", (part + turn * stride, turns, gl.to_tensor(turn)), gl.float32),)
    a, b, c, d = loaded
    return a[0] + b[0] + (c[0] + d[0]), a[1] + b[1] + (c[1] + d[1])


@gluon.jit
def finish(part: gl.tensor, token: gl.tensor, tile: gl.tuple, lane: gl.tensor, V: gl.constexpr) -> None:
    stride, turns, affine, y, row_scales, first_output, N = tile
    pair, share = lane & 7, lane >> 3
    even, odd = _add_four(part, stride, turns - share, 0)
    if turns > 16:
        more = _add_four(part, stride, turns - share, 16)
        even, odd = even + more[0], odd + more[1]
    factors = evaluate(_LOAD_PAIR, 2, ",r", (affine + 8 * pair,), gl.float32)
    biases = evaluate(_LOAD_PAIR, 2, ",r", (affine + 8 * pair + AFFINE // 2,), gl.float32)
    for bit in gl.static_range(3, 5):
        even, odd = even + shuffle(even, lane ^ 1 << bit), odd + shuffle(odd, lane ^ 1 << bit)
    affines = (factors[0], biases[0]), (factors[1], biases[1])
    even, odd = epilogue.apply_affine(even, odd, affines, epilogue.load_row_scale(row_scales, token, V), V)
    epilogue.store(
        y, even, odd, gl.to_tensor(0), token, first_output + 2 * pair, gl.where(share == 0, token + 1, 0), N, V
    )
