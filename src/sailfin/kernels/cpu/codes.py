"""How a panel of 32 outputs stores its codes, and the decoder that reads them.

A panel is two or four strands of outputs. Each strand runs through all panels as a stream of its own, since one core
reads several streams faster than one. It is rows of words, one for each output, cut into the slots that `dot` takes.
Each slot carries a piece of the output's bit stream, and continues in the same slot of the next row until a code
ends with it. For 3 bits in 16-bit slots, with codes numbered as inputs:

              slot 0                    slot 1
    row 0     0  1  2  3  4  5..        16 17 18 19 20 21..
    row 1     ..5  6  7  8  9  10..     ..21 22 23 24 25 26..
    row 2     ..10 11 12 13 14 15       ..26 27 28 29 30 31

So packing only moves whole slots, one shift and mask decodes a code from every slot, and x is reordered to match.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import torch

from ... import bits
from ...scalars import Scalar
from .targets import Target
from .vectors import F32, I8, I16, I32, Address, Value

PANEL = 32
INTEGER_DTYPES = {8: torch.uint8, 16: torch.int16, 32: torch.int32}


def to_panels(rows: torch.Tensor, panels: torch.Tensor) -> None:
    """Copies [N, ...] into a view with the axes [panel, strand, output, ...]."""
    if padding := -len(rows) % PANEL:
        rows = torch.cat([rows, rows.new_zeros(padding, *rows.shape[1:])])
    panels.copy_(rows.unflatten(0, panels.shape[:3]))


def from_panels(panels: torch.Tensor, outputs: int) -> torch.Tensor:
    return panels.clone(memory_format=torch.contiguous_format).flatten(0, 2)[:outputs]


@dataclass(frozen=True)
class Coding:
    """One number type on one target."""

    target: Target
    scalar: Scalar

    @property
    def uses_floats(self) -> bool:
        """8-bit floats span 18 bits, too many for the integer multipliers."""
        return self.scalar.is_float and self.scalar.bits > 4

    @property
    def slot_bits(self) -> int:
        return 16 if self.uses_floats else self.target.slot_bits

    @property
    def slots(self) -> int:
        return 1 if self.uses_floats else 32 // self.slot_bits

    @property
    def word_bytes(self) -> int:
        return self.slots * self.slot_bits // 8

    @property
    def strand(self) -> int:
        """Outputs in a strand."""
        return max(self.target.lanes, 8)

    @property
    def period(self) -> int:
        """The fewest codes that fill whole slots."""
        return self.slot_bits // math.gcd(self.scalar.bits, self.slot_bits)

    def input_order(self, inputs: int) -> list[int]:
        """The input in each slot of each result of `decode`."""
        return torch.arange(inputs, device="cpu").view(-1, self.slots, self.period).mT.flatten().tolist()

    def strand_bytes(self, inputs: int) -> int:
        return self.strand * inputs * self.scalar.bits // 8

    def pack(self, codes: torch.Tensor, section: torch.Tensor) -> None:
        panels = self._named_axes(section, codes.shape[1])
        to_panels(bits.reinterpret(codes, panels.dtype).unflatten(1, panels.shape[3:]), panels)

    def unpack(self, section: torch.Tensor, outputs: int, inputs: int) -> torch.Tensor:
        panels = self._named_axes(section, bits.word_count(inputs, self.scalar.bits))
        return bits.reinterpret(from_panels(panels, outputs).flatten(1), torch.int32)

    def _named_axes(self, section: torch.Tensor, words: int) -> torch.Tensor:
        """[panel, strand, output, period, slot, row]. Where a period is one row, its slots move faster as one."""
        rows = self.period * self.scalar.bits // self.slot_bits
        slots, width = (1, 8 * self.word_bytes) if rows == 1 else (self.slots, self.slot_bits)
        stored = (PANEL // self.strand, -1, words * 32 // (rows * slots * width), rows, self.strand, slots)
        return section.view(INTEGER_DTYPES[width]).view(stored).permute(1, 0, 4, 2, 5, 3)

    def locate(self, words: Address, strand_stride: Value, output: Value | int) -> Address:
        """From a row's first word to that of another output of the panel."""
        return words + strand_stride * (output // self.strand) + (output & self.strand - 1) * self.word_bytes

    @cached_property
    def _table(self) -> list[int]:
        """A small float's values as unsigned integers."""
        values = [self.scalar.value(code) for code in range(1 << self.scalar.bits)]
        return [int((value + self.scalar.largest) / self.unit) for value in values]

    @property
    def unit(self) -> float:
        """A code's value is `(decode() - offset) * unit`."""
        if self.uses_floats:
            return 2.0 ** (15 - self.scalar.exponent_bias)
        return self.scalar.value(1)

    @property
    def offset(self) -> int:
        if self.uses_floats:
            return 0
        if self.scalar.is_float:
            # The empty high byte of a 16-bit slot is looked up too.
            return self._table[0] * (0x101 if self.slot_bits == 16 else 1)
        return -128 if self.scalar.bits == 8 and self.target.signed_bytes else 0

    @property
    def largest_decoded(self) -> int:
        return int(self.scalar.largest / self.unit) + self.offset

    def row(self, words: Address, index: int) -> Value:
        """A row of words as it is stored, for one vector of outputs."""
        return (words + index * self.strand * 4).load(I32, self.target.lanes)

    def decode(self, words: Address, index: int) -> Value:
        """Code `index` of every slot, for one vector of outputs whose first row is at `words`."""
        if self.uses_floats:
            # The sign stays on top, and the rest moves under the unused high bits of a float16's exponent.
            row, byte = divmod(index, 2)
            halves = (words + (row * self.strand * 2 + byte - 1)).load(I16, self.target.lanes)
            spare = 5 - self.scalar.exponent_bits
            return self.target.from_half(halves.shift_in_sign(spare) & (0x8000 | 0x7F00 >> spare))
        row, start = divmod(index * self.scalar.bits, self.slot_bits)
        width = min(self.scalar.bits, self.slot_bits - start)
        codes = self._field(words + row * self.strand * 4, start, width, 0)
        if width < self.scalar.bits:
            codes |= self._field(words + (row + 1) * self.strand * 4, 0, self.scalar.bits - width, width)
        if self.scalar.is_float:
            return self.target.lookup(self._table, codes)
        return codes.view(I8) ^ 0x80 if self.offset else codes

    def values(self, words: Address, index: int) -> list[Value]:
        """What `decode` finds, as a float32 vector for each slot."""
        decoded = self.decode(words, index)
        if self.uses_floats:
            return [decoded * self.unit]
        slots = self.target.slots(decoded, self.target.signed_bytes)
        return [(slot - self.offset).to(F32) * self.unit for slot in slots]

    def _field(self, words: Address, start: int, width: int, to: int) -> Value:
        """Moves `width` bits of every slot from bit `start` to bit `to`, and clears the rest."""
        wide = self.slot_bits == 16
        if wide and 0 < start < 16 - width and 8 in (start, start + width):
            # Loading a byte off puts the field at one end of the slot, where it takes one instruction and not two.
            words, start = (words + 1, 0) if start == 8 else (words + -1, start + 8)
        slots = words.load(I16, 2 * self.target.lanes)
        moved = slots >> start - to if start >= to else slots << to - start
        return moved if wide and start + width == 16 else moved & ((1 << width) - 1 << to) * (1 if wide else 0x101)
