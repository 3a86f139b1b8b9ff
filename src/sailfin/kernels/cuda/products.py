"""One step of the resident kernel: 16 outputs by 128 inputs, for up to 8 tokens.

A product has 8 columns. With up to 4 tokens, each token takes two, for different inputs: x is then read in half the
loads, and products alternate between two sets of sums, so that fewer wait for each other. Set s is right in column s
of a token's two, and its other column is never read.

`inputs` is the address of the lane's row of x for `ldmatrix`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .intrinsics import evaluate, repeat
from .variant import Matmul


@gluon.constexpr_function
def _sets(variant: Matmul) -> int:
    return 2 if variant.tile.tokens <= 4 else 1


@gluon.constexpr_function
def _product_ptx(variant: Matmul, j: int, weights: list[str], sums: str) -> str:
    """Of 16 inputs. `sums` is the names of the sums without their index."""
    kind, sets = variant.activation.name, _sets(variant)
    lines = [f".reg .b32 x<4>, row<2>; mov.b32 row0, ${4 * sets}; xor.b32 row1, row0, 64;"] * (j == 0)
    if j % (2 * sets) == 0:
        lines.append(f"ldmatrix.sync.aligned.m8n8.x4.shared.b16 {{x0, x1, x2, x3}}, [row{j // 2 % 2}+{j // 4 * 128}];")
    totals = ", ".join(f"{sums}{j // 2 % sets * 4 + index}" for index in range(4))
    operands = f"{{{totals}}}, {{{', '.join(weights)}}}, {{x{j % 2 * 2}, x{j % 2 * 2 + 1}}}, {{{totals}}}"
    return "\n".join([*lines, f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 {operands};"])


@gluon.constexpr_function
def _multiply_ptx(variant: Matmul, run: int) -> str:
    """Operands: the sums, the row of x, and the words."""
    sets = _sets(variant)
    codec, decoder = variant.codecs[run], variant.decoder(run, 4 * sets + 1)
    scales_sums = codec.scales_sums(8)
    per_group = 8 // codec.groups_per_row
    lines = [".reg .f32 g<8>;"]
    for first in range(0, 8, per_group):
        group = range(first, first + per_group)
        touched = sorted({j // 2 % sets for j in group}) if scales_sums else []
        lines += [f"mov.b32 g{4 * own + index}, 0;" for own in touched for index in range(4)]
        for j in group:
            weights = [decoder.weight(4 * j + pair, codec.scaled and not scales_sums) for pair in range(4)]
            lines.append(_product_ptx(variant, j, weights, "g" if scales_sums else "$"))
        for index in (4 * own + column for own in touched for column in range(own, 4, sets)):
            scale = decoder.entry_float(decoder.scale_entry(4 * first + index // 2 % 2))
            lines.append(f"fma.rn.f32 ${index}, g{index}, {scale}, ${index};")
    return decoder.text([], lines)


@gluon.constexpr_function
def _decode_ptx(variant: Matmul, run: int) -> str:
    decoder = variant.decoder(run, 32)
    return decoder.text([decoder.weight(pair, decoder.codec.scaled) for pair in range(32)])


@gluon.constexpr_function
def _multiply_decoded_ptx(variant: Matmul) -> str:
    weights = [[f"${4 * (_sets(variant) + j) + 1 + pair}" for pair in range(4)] for j in range(8)]
    return "\n".join(["{", *(_product_ptx(variant, j, weights[j], "$") for j in range(8)), "}"])


@gluon.constexpr_function
def _constraints(sums: int, words: int) -> str:
    return "=r," * sums + "r" + ",r" * words + "".join(f",{index}" for index in range(sums))


@gluon.jit
def _accumulate(PTX: gl.constexpr, sums: gl.tuple, inputs: gl.tensor, words: gl.tuple) -> gl.tuple:
    CONSTRAINTS: gl.constexpr = _constraints(len(sums), len(words))
    return gl.inline_asm_elementwise(
        PTX, CONSTRAINTS, (inputs,) + words + sums, repeat(gl.float32, len(sums)), False, 1
    )


@gluon.jit
def locate_row(
    start: gl.tensor, row_bytes: gl.tensor, tokens: gl.tensor, lane: gl.tensor, V: gl.constexpr
) -> gl.tensor:
    """`inputs`, for a step whose first row is at `start`."""
    row = gl.minimum((lane & 7) // _sets(V), tokens - 1)
    return start + row * row_bytes + 16 * ((lane >> 3 | (lane & _sets(V) - 1) << 2) ^ row)


@gluon.jit
def multiply(sums: gl.tuple, inputs: gl.tensor, words: gl.tuple, V: gl.constexpr, RUN: gl.constexpr) -> gl.tuple:
    return _accumulate(_multiply_ptx(V, RUN), sums, inputs, words)


@gluon.jit
def decode(words: gl.tuple, V: gl.constexpr, RUN: gl.constexpr) -> gl.tuple:
    return evaluate(_decode_ptx(V, RUN), 32, repeat(",r", len(words)), words)


@gluon.jit
def multiply_decoded(inputs: gl.tensor, weights: gl.tuple, V: gl.constexpr) -> gl.tuple:
    zeros: gl.tuple = ()
    for _ in gl.static_range(4 * _sets(V)):
        zeros += (gl.to_tensor(0.0),)
    return _accumulate(_multiply_decoded_ptx(V), zeros, inputs, weights)


@gluon.jit
def by_token(sums: gl.tuple) -> gl.tuple:
    """The even and the odd output of each of the lane's tokens."""
    if len(sums) == 4:
        return (sums[0], sums[2]), (sums[1], sums[3])
    else:
        return ((sums[0] + sums[5], sums[2] + sums[7]),)
