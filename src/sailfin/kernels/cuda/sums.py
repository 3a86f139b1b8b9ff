"""A thread's sums in the `wgmma` kernel, and the products that add to them.

They are named PTX registers, not Gluon's tensors, whose sizes are powers of two. A quad is the four sums of 8 tokens:
the even output for the lane's two tokens, and then the odd one. If a warp has several rows of 16 outputs, their quads
alternate.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .intrinsics import await_phase_ptx, evaluate, execute, repeat
from .variant import Matmul

_KINDS = {None: "k16.f32.{0}.{0}", "fp8": "k32.f32.e4m3.e4m3", "int8": "k32.s32.s8.s8"}
_SWITCHES = {None: "1, 1, 1, 0", "fp8": "1, 1, 1", "int8": "1"}  # add to the sums; negate and transpose nothing
_SWIZZLED_ROWS = 0x40000040  # the upper half of a descriptor: 128-byte rows, 1024 bytes to the next eight


@gluon.constexpr_function
def _declare_ptx(variant: Matmul) -> str:
    return f".reg .b32 sum<{variant.tile.rows * variant.tile.tokens // 2}>;"


@gluon.jit
def declare(V: gl.constexpr) -> None:
    execute(_declare_ptx(V), "", ())


@gluon.constexpr_function
def _clear_ptx(variant: Matmul) -> str:
    return " ".join(f"mov.b32 sum{index}, 0;" for index in range(variant.tile.rows * variant.tile.tokens // 2))


@gluon.jit
def clear(V: gl.constexpr) -> None:
    execute(_clear_ptx(V), "", ())


@gluon.constexpr_function
def parts_of(variant: Matmul) -> int:
    """The warp's rows take turns."""
    return variant.tile.rows * variant.tile.parts


@gluon.constexpr_function
def _multiply_ptx(variant: Matmul, run: int, turn: int) -> str:
    """Operands: x's barrier, its phase, its address and a box's size in units of 16 bytes, and the words.

    Each comes once for every row.
    """
    tile, eight_bit = variant.tile, variant.eight_bit
    part, row = divmod(turn, tile.rows)
    barrier, phase, address, box_size = (f"${operand * tile.rows}" for operand in range(1, 5))
    decoder, count = variant.decoder(run, 5 * tile.rows + row, tile.rows), 4 * variant.operand_bytes // tile.parts
    name = f"wgmma.mma_async.sync.aligned.m64n{tile.narrowest}{_KINDS[eight_bit].format(variant.activation.name)}"
    sums = ", ".join(f"sum{row * tile.tokens // 2 + index}" for index in range(tile.narrowest // 2))
    lines = [await_phase_ptx(barrier, phase)] * (turn == 0)
    lines.append(f".reg .b32 at; .reg .b64 box, x; mad.lo.u32 at, {box_size}, {part * count // 4}, {address};")
    lines.append(f"mov.b64 box, {{at, {_SWIZZLED_ROWS}}}; wgmma.fence.sync.aligned;")
    for product in range(part * count, (part + 1) * count):
        weights = ", ".join(
            decoder.four_bytes(index // 2 * 4 + index % 2, eight_bit)
            if eight_bit
            else decoder.weight(index, decoder.codec.scaled)
            for index in range(4 * product, 4 * product + 4)
        )
        lines.append(f"add.u64 x, box, {product % 4 * 2}; {name} {{{sums}}}, {{{weights}}}, x, {_SWITCHES[eight_bit]};")
    return decoder.text([], [*lines, "wgmma.commit_group.sync.aligned;"])


@gluon.jit
def multiply(words: gl.tuple, x: gl.tuple, PART: gl.constexpr, V: gl.constexpr, RUN: gl.constexpr) -> None:
    """Decodes a part of a step, and starts its products at the tile's narrowest width."""
    ROWS: gl.constexpr = V.tile.rows
    CONSTRAINTS: gl.constexpr = repeat("=r,", ROWS) + repeat("r,", ROWS * (len(x) + len(words)) - 1) + "r"
    gl.inline_asm_elementwise(_multiply_ptx(V, RUN, PART), CONSTRAINTS, x + words, gl.int32, False, ROWS)


@gluon.jit
def await_products(LEFT: gl.constexpr) -> None:
    execute("wgmma.wait_group.sync.aligned " + ("1;" if LEFT else "0;"), "", ())


@gluon.constexpr_function
def quad_ptx(variant: Matmul, quad: int, targets: list[str]) -> str:
    move = "cvt.rn.f32.s32" if variant.eight_bit == "int8" else "mov.b32"
    first = quad // variant.tile.rows * 4 + quad % variant.tile.rows * variant.tile.tokens // 2
    return " ".join(f"{move} {target}, sum{first + index};" for index, target in enumerate(targets))


@gluon.constexpr_function
def _read_ptx(variant: Matmul, quad: int) -> str:
    return quad_ptx(variant, quad, ["$0", "$1", "$2", "$3"])


@gluon.jit
def read(QUAD: gl.constexpr, V: gl.constexpr) -> gl.tuple:
    return evaluate(_read_ptx(V, QUAD), 4, "", (), gl.float32)
