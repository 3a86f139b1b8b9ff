"""One step of the resident kernel: 16 outputs by 128 inputs, for up to 8 tokens.

`inputs` is the address of the lane's row of x for `ldmatrix`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .intrinsics import evaluate, repeat
from .variant import Matmul


@gluon.constexpr_function
def _product_ptx(variant: Matmul, j: int, weights: list[str], totals: str) -> str:
    """Of 16 inputs. Operand 4 is the row of x."""
    kind = variant.activation.name
    lines = [".reg .b32 x<4>, row<2>; mov.b32 row0, $4; xor.b32 row1, $4, 64;"] * (j == 0)
    if j % 2 == 0:
        lines.append(f"ldmatrix.sync.aligned.m8n8.x4.shared.b16 {{x0, x1, x2, x3}}, [row{j // 2 % 2}+{j // 4 * 128}];")
    operands = f"{totals}, {{{', '.join(weights)}}}, {{x{j % 2 * 2}, x{j % 2 * 2 + 1}}}, {totals}"
    return "\n".join([*lines, f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 {operands};"])


@gluon.constexpr_function
def _multiply_ptx(variant: Matmul, run: int) -> str:
    """Operands: four sums, the row of x, and the words."""
    codec, decoder = variant.codecs[run], variant.decoder(run, 5)
    per_group = 8 // codec.groups_per_row if codec.scales_sums(8) else 0
    lines = [".reg .f32 g<4>;"]
    for j in range(8):
        if per_group and j % per_group == 0:
            lines += [f"mov.b32 g{index}, 0;" for index in range(4)]
        weights = [decoder.weight(4 * j + pair, codec.scaled and not per_group) for pair in range(4)]
        lines.append(_product_ptx(variant, j, weights, "{g0, g1, g2, g3}" if per_group else "{$0, $1, $2, $3}"))
        if per_group and (j + 1) % per_group == 0:
            scales = [decoder.entry_float(decoder.scale_entry(4 * j + index // 2)) for index in range(4)]
            lines += [f"fma.rn.f32 ${index}, g{index}, {scales[index]}, ${index};" for index in range(4)]
    return decoder.text([], lines)


@gluon.constexpr_function
def _decode_ptx(variant: Matmul, run: int) -> str:
    decoder = variant.decoder(run, 32)
    return decoder.text([decoder.weight(pair, decoder.codec.scaled) for pair in range(32)])


@gluon.constexpr_function
def _multiply_decoded_ptx(variant: Matmul) -> str:
    weights = [[f"${5 + 4 * j + pair}" for pair in range(4)] for j in range(8)]
    return "\n".join(["{", *(_product_ptx(variant, j, weights[j], "{$0, $1, $2, $3}") for j in range(8)), "}"])


@gluon.jit
def _accumulate(PTX: gl.constexpr, sums: gl.tuple, inputs: gl.tensor, words: gl.tuple) -> gl.tuple:
    CONSTRAINTS: gl.constexpr = "=r,=r,=r,=r,r" + repeat(",r", len(words)) + ",0,1,2,3"
    return gl.inline_asm_elementwise(PTX, CONSTRAINTS, (inputs,) + words + sums, repeat(gl.float32, 4), False, 1)


@gluon.jit
def multiply(sums: gl.tuple, inputs: gl.tensor, words: gl.tuple, V: gl.constexpr, RUN: gl.constexpr) -> gl.tuple:
    return _accumulate(_multiply_ptx(V, RUN), sums, inputs, words)


@gluon.jit
def decode(words: gl.tuple, V: gl.constexpr, RUN: gl.constexpr) -> gl.tuple:
    return evaluate(_decode_ptx(V, RUN), 32, repeat(",r", len(words)), words)


@gluon.jit
def multiply_decoded(inputs: gl.tensor, weights: gl.tuple, V: gl.constexpr) -> gl.tuple:
    zero = gl.to_tensor(0.0)
    return _accumulate(_multiply_decoded_ptx(V), (zero, zero, zero, zero), inputs, weights)
