"""From float32 sums to y. Sums come as two tensors, `even` and `odd`: outputs n and n + 1 of token m."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .gating import gated
from .intrinsics import execute
from .variant import Matmul


@gluon.jit
def load_affine(packed: gl.tensor, bias_at: gl.tensor, n: gl.tensor, N: gl.tensor) -> gl.tuple:
    """The factors and biases of outputs n and n + 1. They are packed with the weights, so they may load as early."""
    factors = packed.to(gl.pointer_type(gl.float32)) + n
    biases = (packed + bias_at).to(gl.pointer_type(gl.float32)) + n
    biased = (n < N) & (bias_at != 0)
    even = gl.load(factors, n < N), gl.load(biases, biased, other=0.0)
    odd = gl.load(factors + 1, n < N), gl.load(biases + 1, biased, other=0.0)
    return even, odd


@gluon.jit
def load_row_scale(row_scales: gl.tensor, token: gl.tensor, V: gl.constexpr) -> gl.tensor:
    """They are padded to whole tiles."""
    return gl.load(row_scales + token) if V.has_row_scales else gl.to_tensor(1.0)


@gluon.jit
def apply_affine(even: gl.tensor, odd: gl.tensor, affine: gl.tuple, row_scale: gl.tensor, V: gl.constexpr) -> gl.tuple:
    even_factor, even_bias = affine[0]
    odd_factor, odd_bias = affine[1]
    # In this order nothing overflows on the way to a finite result, even for a factor near the end of float32.
    if V.has_row_scales:
        even_factor, odd_factor = even_factor * row_scale, odd_factor * row_scale
    return even * V.gain * even_factor + even_bias, odd * V.gain * odd_factor + odd_bias


@gluon.constexpr_function
def _store_ptx(variant: Matmul) -> str:
    """Operands: address in the first row, even, odd, rows left, outputs left, row, bytes of a row."""
    size = variant.dtype.itemsize
    lines = [
        "{ .reg .pred p, q; .reg .b64 at; .reg .b32 pair; .reg .b16 a, b;",
        "setp.gt.s32 p, $4, $6; setp.gt.and.s32 p, $5, 0, p; mad.wide.s32 at, $6, $7, $1;",
    ]
    if size == 2:
        lines.append(f"cvt.rn.{variant.result_name}x2.f32 pair, $3, $2; mov.b32 {{a, b}}, pair;")
    even, odd = ("a", "b") if size == 2 else ("$2", "$3")
    if variant.gate:
        lines.append(f"@p st.global.b{8 * size} [at], {even};")
    elif variant.paired:
        lines.append("@p st.global.b32 [at], pair;" if size == 2 else "@p st.global.v2.b32 [at], {$2, $3};")
    else:
        lines.append(f"@p st.global.b{8 * size} [at], {even}; setp.gt.and.s32 q, $5, 1, p;")
        lines.append(f"@q st.global.b{8 * size} [at+{size}], {odd};")
    return "\n".join([*lines, "}"])


@gluon.jit
def store(
    y: gl.tensor,
    even: gl.tensor,
    odd: gl.tensor,
    first_token: gl.tensor,
    token: gl.tensor,
    n: gl.tensor,
    M: gl.tensor,
    N: gl.tensor,
    V: gl.constexpr,
) -> None:
    """The row's offset is added in PTX, or it would be hoisted out of a persistent loop, into too many registers."""
    if V.gate is not None:
        even, n, N = gated(even, odd, V), n >> 1, N >> 1
        odd = even
    first_row = (y + first_token.to(gl.int64) * N + n).to(gl.int64)
    operands = first_row, even, odd, M - first_token, N - n, token, N * V.dtype.itemsize
    execute(_store_ptx(V), ",l,r,r,r,r,r,r", operands)


@gluon.jit
def store_quad(sums: gl.tuple, row_scales: gl.tuple, token: gl.tensor, target: gl.tuple, V: gl.constexpr) -> None:
    """One thread's even output for two tokens, and then its odd one."""
    y, affine, first_token, n, M, N = target
    for second in gl.static_range(2):
        even, odd = apply_affine(sums[second], sums[2 + second], affine, row_scales[second], V)
        store(y, even, odd, first_token, token + second, n, M, N, V)
