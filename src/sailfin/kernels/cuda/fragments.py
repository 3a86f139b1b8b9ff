"""A lane's words as operands of the tensor cores. The reshapes here only rename registers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .intrinsics import repeat, stack
from .variant import Matmul


@gluon.constexpr_function
def _decode_ptx(variant: Matmul, run: int, words: int, part: int, parts: int, scaled: bool) -> str:
    count = 16 * variant.operand_bytes // parts
    decoder = variant.decoder(run, [f"${count + 4 // variant.operand_bytes * word}" for word in range(words)])
    # `stack` makes the lowest bit of an index the first axis, so the order is reversed here to come out natural.
    order = [part * count + int(f"{index:0{count.bit_length() - 1}b}"[::-1], 2) for index in range(count)]
    if variant.eight_bit:
        return decoder.text([decoder.four_bytes(index // 2 * 4 + index % 2, variant.eight_bit) for index in order])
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
    PACK: gl.constexpr = 4 // V.operand_bytes
    COUNT: gl.constexpr = 64 // PACK // PARTS
    # With PACK elements to a call, each result register holds that many weights.
    copies: gl.tuple = ()
    for word in gl.static_range(len(words)):
        twice = gl.join(words[word], words[word])
        copies += (twice if PACK == 2 else gl.join(twice, twice).reshape(TILES, 32, 4),)
    registers = gl.inline_asm_elementwise(
        _decode_ptx(V, RUN, len(words), PART, PARTS, SCALED),
        repeat("=r,", COUNT) + repeat("r,", PACK * len(words) - 1) + "r",
        copies,
        dtype=repeat(operand_type(V), COUNT),
        is_pure=False,  # keeps it behind the wait for the `wgmma` that last read these registers
        pack=PACK,
    )
    weights = stack(registers).reshape(TILES, 8, 4, PACK, COUNT // 2, 2)  # tile, g, t, place in register, register, h
    return weights.permute(0, 5, 1, 4, 2, 3).reshape(TILES * 16, 128 // PARTS)


@gluon.constexpr_function
def _scales_ptx(variant: Matmul, run: int, words: int, group: int) -> str:
    decoder = variant.decoder(run, [f"${2 + word}" for word in range(words)])
    return decoder.text([decoder.entry_float(2 * decoder.codec.fields * group + h) for h in range(2)])


@gluon.jit
def group_scales(words: gl.tuple, GROUP: gl.constexpr, V: gl.constexpr, RUN: gl.constexpr) -> gl.tensor:
    """A group's float32 scales, repeated to the sums' shape [tiles * 16, tokens]."""
    TILES: gl.constexpr = words[0].shape[0]
    TOKENS: gl.constexpr = V.tile.tokens
    even, odd = gl.inline_asm_elementwise(
        _scales_ptx(V, RUN, len(words), GROUP),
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
