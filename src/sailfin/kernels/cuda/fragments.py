"""A lane's words as operands of `mma.sync`. The reshapes here only rename registers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .intrinsics import repeat, stack
from .variant import Matmul


@gluon.constexpr_function
def _decode_ptx(variant: Matmul, run: int, part: int, parts: int, scaled: bool) -> str:
    count = 32 // parts
    decoder = variant.decoder(run, count, 2)
    # `stack` makes the lowest bit of an index the first axis, so the order is reversed here to come out natural.
    order = [part * count + int(f"{index:0{count.bit_length() - 1}b}"[::-1], 2) for index in range(count)]
    return decoder.text([decoder.weight(index, scaled) for index in order])


@gluon.constexpr_function
def operand_type(variant: Matmul) -> gl.dtype:
    return gl.dtype(variant.operand_name)


@gluon.jit
def decode(
    words: gl.tuple, PART: gl.constexpr, PARTS: gl.constexpr, SCALED: gl.constexpr, V: gl.constexpr, RUN: gl.constexpr
) -> gl.tensor:
    """One part of a step as [tiles * 16, 128 / PARTS]. Row 8h + g of a tile is its output 2g + h."""
    TILES: gl.constexpr = words[0].shape[0]
    COUNT: gl.constexpr = 32 // PARTS
    # With two elements to a call, each result register holds two weights.
    copies: gl.tuple = ()
    for word in gl.static_range(len(words)):
        copies += (gl.join(words[word], words[word]),)
    registers = gl.inline_asm_elementwise(
        _decode_ptx(V, RUN, PART, PARTS, SCALED),
        repeat("=r,", COUNT) + repeat("r,", 2 * len(words) - 1) + "r",
        copies,
        dtype=repeat(operand_type(V), COUNT),
        is_pure=False,
        pack=2,
    )
    weights = stack(registers).reshape(TILES, 8, 4, 2, COUNT // 2, 2)  # tile, g, t, place in register, register, h
    return weights.permute(0, 5, 1, 4, 2, 3).reshape(TILES * 16, 128 // PARTS)


@gluon.constexpr_function
def _scales_ptx(variant: Matmul, run: int, group: int) -> str:
    decoder = variant.decoder(run, 2)
    return decoder.text([decoder.entry_float(2 * decoder.codec.fields * group + h) for h in range(2)])


@gluon.jit
def group_scales(words: gl.tuple, GROUP: gl.constexpr, V: gl.constexpr, RUN: gl.constexpr) -> gl.tensor:
    """A group's float32 scales, repeated to the sums' shape [tiles * 16, tokens]."""
    TILES: gl.constexpr = words[0].shape[0]
    TOKENS: gl.constexpr = V.tile.tokens
    even, odd = gl.inline_asm_elementwise(
        _scales_ptx(V, RUN, GROUP),
        "=r,=r" + repeat(",r", len(words)),
        words,
        dtype=(gl.float32, gl.float32),
        is_pure=True,
        pack=1,
    )
    copies: gl.tuple = ()
    for _ in gl.static_range(TOKENS // 4):
        copies += (gl.join(even, odd),)
    scales = stack(copies).reshape(TILES, 8, 4, 2, TOKENS // 8, 2)  # tile, g, t, h, block of 8 tokens, e
    return scales.permute(0, 3, 1, 4, 2, 5).reshape(TILES * 16, TOKENS)
