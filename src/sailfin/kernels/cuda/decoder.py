"""Writes the PTX that turns a lane's packed words into pairs of 16-bit floats, for any number type."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ..eight_bit import weight_gain
from .codec import BYTE_SHIFT, Codec

Operand = str | int
SIGNS = 0x80008000
# Truth tables of lop3(a, b, c).
AND_OR, AND_XOR, SELECT = 0xEA, 0x6A, 0xE4  # a & b | c;  a & b ^ c;  c ? a : b


@dataclass(frozen=True)
class Activation:
    """A 16-bit type that the tensor cores multiply."""

    name: str
    dtype: torch.dtype
    mantissa_bits: int
    exponent_bias: int

    def pair(self, value: float) -> int:
        return both_halves(int(torch.tensor(value, dtype=self.dtype).view(torch.uint16)))


FLOAT16 = Activation("f16", torch.float16, 10, 15)
BFLOAT16 = Activation("bf16", torch.bfloat16, 7, 127)


def both_halves(pattern: int) -> int:
    return pattern * 0x10001


def shortfall(codec: Codec, activation: Activation) -> int:
    """Decoded weights are too small by this power of two, which the epilogue restores.

    A small float's bits, moved into a wider float, lack the difference of the two exponent biases. The scale makes up
    as much of that as it can without overflow. So it does for an integer that is read as a subnormal float.
    """
    if codec.lift:
        return (24 if activation == FLOAT16 else 22) - codec.lift
    return min(activation.exponent_bias - codec.scalar.exponent_bias, 15) if codec.scalar.is_float else 0


class Program:
    """Straight-line PTX on 32-bit registers. An instruction that was written before is not written again."""

    def __init__(self) -> None:
        self._results: dict[str, str] = {}

    def __len__(self) -> int:
        return len(self._results)

    def emit(self, template: str) -> str:
        """`template` has a # where its result goes."""
        return self._results.setdefault(template, f"r{len(self._results)}")

    def op(self, name: str, *operands: Operand) -> str:
        return self.emit(f"{name} #, {', '.join(map(self.register, operands))};")

    def register(self, operand: Operand) -> str:
        return operand if isinstance(operand, str) else self.emit(f"mov.b32 #, {operand:#x};")

    def logic(self, table: int, a: Operand, b: Operand, c: Operand) -> str:
        return self.emit(f"lop3.b32 #, {', '.join(map(self.register, (a, b, c)))}, {table:#x};")

    def shift_left(self, word: str, distance: int) -> str:
        if distance == 0:
            return word
        return self.op("shl.b32", word, distance) if distance > 0 else self.op("shr.u32", word, -distance)

    def on_half(self, template: str, word: str, half: int) -> str:
        return self.emit(f"mov.b32 {{h0, h1}}, {word}; " + template.replace("@", f"h{half}"))

    def text(self, outputs: list[str], ending: Sequence[str] = ()) -> str:
        lines = [template.replace("#", result) for template, result in self._results.items()]
        # Outputs come last: the compiler may give one the register of an input.
        lines += [f"mov.b32 ${index}, {result};" for index, result in enumerate(outputs)]
        return "\n".join([f"{{ .reg .b32 r<{len(self._results) + 1}>; .reg .b16 h<2>;", *lines, *ending, "}"])


class Decoder(Program):
    """Decodes one step. `words` name a lane's code words, then its table words."""

    def __init__(self, codec: Codec, activation: Activation, words: list[str]) -> None:
        super().__init__()
        self.codec, self.activation = codec, activation
        self.codes, self.table = words[: codec.code_words], words[codec.code_words :]

    def weight(self, pair: int, scaled: bool) -> str:
        codec, scalar = self.codec, self.codec.scalar
        scale_entry = self.scale_entry(pair)
        zero_entry = scale_entry + 2 * codec.scaled
        if scalar.is_float:
            value = self.float_value(pair)
            lift = self.activation.exponent_bias - scalar.exponent_bias - shortfall(codec, self.activation)
            if scaled:
                return self.multiply(value, self.entry_pair(scale_entry, 2.0**lift))
            return self.multiply(value, self.activation.pair(2.0**lift)) if lift else value

        if codec.lift:
            return self.subnormal_weight(pair)
        value = self.integer_value(pair, self.entry_pair(zero_entry) if codec.zeros == "int" else None)
        if codec.zeros == "float":
            # The value is centred, so what is left of the zero point is small and rounds well.
            rest = self.op("sub.f32", _float_bits(scalar.default_zero), self.entry_float(zero_entry))
            offset = self.to_pair(self.op("mul.f32", rest, self.entry_float(scale_entry)))
            return self.fma(value, self.entry_pair(scale_entry), offset)
        return self.multiply(value, self.entry_pair(scale_entry)) if scaled else value

    def four_bytes(self, pair: int, activations: str) -> str:
        """This pair and the next of its output, as 8-bit operands. The activation is float16."""
        codec, scalar = self.codec, self.codec.scalar
        gain = weight_gain(activations, scalar, codec.scaled, codec.zeros != "none") * 2 ** shortfall(codec, FLOAT16)
        halves = []
        for index in (pair, pair + 2):
            value = self.weight(index, codec.scaled and not codec.exact_values)
            scale: Operand = FLOAT16.pair(gain)
            if codec.exact_values:
                scale = self.multiply(self.entry_pair(self.scale_entry(index)), scale)
            if activations == "int8":
                halves.append(self.fma(value, scale, FLOAT16.pair(1536)))  # its low byte is the rounded product
            else:
                halves.append(self.multiply(value, scale) if codec.scaled or gain != 1 else value)
        if activations == "int8":
            return self.op("prmt.b32", halves[0], halves[1], 0x6420)
        converted = (f"cvt.rn.satfinite.e4m3x2.f16x2 h{index}, {half};" for index, half in enumerate(halves))
        return self.emit(" ".join([*converted, "mov.b32 #, {h0, h1};"]))

    def scale_entry(self, pair: int) -> int:
        return 2 * self.codec.fields * (pair * self.codec.groups_per_row // 32) + pair % 2

    def field(self, pair: int, room: int) -> tuple[str, int]:
        """A word with this pair's codes in the lowest `room` bits of its halves, and their offset there."""
        width = self.codec.scalar.bits
        index, offset = divmod(pair * width, 16)
        # One shift serves all the codes that it brings into the room.
        shift = 0
        for start in range(offset % width, offset + 1, width):
            shift = start if start - shift + width > room else shift
        word = self.shift_left(self.codes[index], -shift)
        if offset + width > 16:
            rest = self.shift_left(self.codes[index + 1], 16 - shift)
            word = self.logic(SELECT, word, rest, both_halves((1 << 16 - shift) - 1))
        return word, offset - shift

    def subnormal_weight(self, pair: int) -> str:
        """A bare code is a subnormal float, and so linear. One fma scales it and subtracts the middle code."""
        scalar, activation, entry = self.codec.scalar, self.activation, self.scale_entry(pair)
        word, offset = self.field(pair, activation.mantissa_bits + 1)
        code = self.op("and.b32", word, both_halves((1 << scalar.bits) - 1 << offset))
        short, last_place = shortfall(self.codec, activation), activation.exponent_bias + activation.mantissa_bits - 1
        middle = self.entry_pair(entry, -scalar.default_zero * 0.5**short)
        return self.fma(code, self.entry_pair(entry, 2.0 ** (last_place - offset - short)), middle)

    def integer_value(self, pair: int, zero: str | None) -> str:
        """Exactly code - zero: a code in the mantissa of a power of two, with the right exponent, is their sum."""
        scalar, activation = self.codec.scalar, self.activation
        word, offset = self.field(pair, activation.mantissa_bits)
        base = 2.0 ** (activation.mantissa_bits - offset)
        if scalar.bits > activation.mantissa_bits:
            # The top bit does not fit: it picks between subtracting the base once and twice.
            top = both_halves(1 << activation.mantissa_bits)
            low = self.logic(AND_OR, word, top - both_halves(1), activation.pair(base))
            value, base = self.add(low, self.logic(AND_XOR, word, top, activation.pair(-2 * base))), -base
            if zero is None:
                return value
        else:
            value = self.logic(AND_OR, word, both_halves((1 << scalar.bits) - 1 << offset), activation.pair(base))
        if zero is None:
            return self.add(value, activation.pair(-base - scalar.default_zero))
        return self.add(value, self.fma(zero, activation.pair(-1), activation.pair(-base)))

    def float_value(self, pair: int) -> str:
        scalar = self.codec.scalar
        word, offset = self.field(pair, 16)
        lowest = self.activation.mantissa_bits - scalar.mantissa_bits
        magnitude = (1 << scalar.bits - 1) - 1
        if scalar.bits != 4:
            signs = self.op("and.b32", self.shift_left(word, 16 - scalar.bits - offset), SIGNS)
            return self.logic(AND_OR, self.shift_left(word, lowest - offset), both_halves(magnitude << lowest), signs)
        # Two codes at a time get their signs as far from their magnitudes as the wider float has them.
        gap = 16 - scalar.bits - lowest
        magnitudes = magnitude << offset | magnitude << (offset ^ (8 if gap < 4 else 4))
        drop = gap * (magnitudes & (1 << gap) - 1 == 0)
        parted = self.logic(
            SELECT, self.shift_left(word, -drop), self.shift_left(word, gap - drop), both_halves(magnitudes >> drop)
        )
        return self.op(
            "and.b32", self.shift_left(parted, lowest - offset + drop), SIGNS | both_halves(magnitude << lowest)
        )

    def entry_halves(self, entry: int) -> str:
        """A table entry of one or two bytes and its neighbour, as two float16."""
        if self.codec.entry_bytes == 2:
            return self.table[entry // 2]
        return self.shift_left(self.entry_bytes(entry), BYTE_SHIFT)

    def entry_bytes(self, entry: int) -> str:
        return self.op("prmt.b32", self.table[entry // 4], 0, 0x4342 if entry & 2 else 0x4140)

    def entry_float(self, entry: int) -> str:
        if self.codec.entry_bytes == 4:
            return self.table[entry]
        return self.on_half("cvt.f32.f16 #, @;", self.entry_halves(entry), entry % 2)

    def entry_pair(self, entry: int, factor: float = 1) -> str:
        """A table entry times a factor, in both halves."""
        activation = self.activation
        if self.codec.entry_bytes < 4 and activation == FLOAT16:
            neighbours = self.entry_halves(entry)
        elif self.codec.entry_bytes == 1:
            # Its three mantissa bits fit bfloat16 as they are; only the exponent's bias differs.
            neighbours = self.shift_left(self.entry_bytes(entry), activation.mantissa_bits - 3)
            neighbours = self.multiply(neighbours, activation.pair(2.0 ** (activation.exponent_bias - 15)))
        else:
            neighbours = self.to_pair(self.entry_float(entry | 1), self.entry_float(entry & ~1))
        if factor != 1:
            neighbours = self.multiply(neighbours, activation.pair(factor))
        return self.on_half("mov.b32 #, {@, @};", neighbours, entry % 2)

    def to_pair(self, high: str, low: str | None = None) -> str:
        return self.op(f"cvt.rn.{self.activation.name}x2.f32", high, low or high)

    # Before sm90, bfloat16 has no other arithmetic than fma.
    def fma(self, a: Operand, b: Operand, c: Operand) -> str:
        return self.op(f"fma.rn.{self.activation.name}x2", a, b, c)

    def add(self, a: Operand, b: Operand) -> str:
        return self.op("add.rn.f16x2", a, b) if self.activation == FLOAT16 else self.fma(a, self.activation.pair(1), b)

    def multiply(self, a: Operand, b: Operand) -> str:
        return self.op("mul.rn.f16x2", a, b) if self.activation == FLOAT16 else self.fma(a, b, SIGNS)


def _float_bits(value: float) -> int:
    return int(torch.tensor(value, dtype=torch.float32).view(torch.uint32))
