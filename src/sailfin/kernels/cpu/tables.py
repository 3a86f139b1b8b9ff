"""How a panel stores its scales or its zero points: for each group a row of entries, in the fewest bits that are exact.

A positive float16 can leave out its sign and its last bits. Scales that were 8-bit floats keep 8, and those that were
bfloat16 keep 12. A row then has a byte for each output, and after those any half bytes, of outputs n and n + 16:

    float16    sign | exponent (5), mantissa (3) | mantissa (4) | mantissa (3)
               none | the byte                   | the half     | none
"""

from dataclasses import dataclass

import torch

from . import rows
from .codes import PANEL, from_panels, to_panels
from .targets import Target
from .vectors import F32, I8, I16, I32, Address, Value

HALF_PANEL = PANEL // 2


@dataclass(frozen=True)
class Table:
    dtype: torch.dtype
    bits: int

    @property
    def row_bytes(self) -> int:
        return PANEL * self.bits // 8

    @property
    def _is_cut(self) -> bool:
        return self.bits < 8 * self.dtype.itemsize

    def holds(self, values: torch.Tensor) -> bool:
        stored = values.to(self.dtype)
        if self._is_cut and (stored.view(torch.int16) & ~(0x8000 - (0x8000 >> self.bits))).any():
            return False
        return torch.equal(stored.float(), values)

    def pack(self, values: torch.Tensor, section: torch.Tensor) -> None:
        """`values` is [N, groups]."""
        stored = section.view(-1, 1, values.shape[1], self.row_bytes)
        if not self._is_cut:
            to_panels(values, stored.view(self.dtype).mT)
            return
        halves = stored.new_empty(*stored.shape[:3], PANEL, dtype=torch.int16)
        to_panels(values, halves.view(self.dtype).mT)
        stored[..., :PANEL] = halves >> 7
        if self.bits > 8:
            stored[..., PANEL:] = halves[..., :HALF_PANEL] >> 3 & 0x0F | halves[..., HALF_PANEL:] << 1 & 0xF0

    def unpack(self, section: torch.Tensor, outputs: int, groups: int) -> torch.Tensor:
        stored = section.view(-1, 1, groups, self.row_bytes)
        if self._is_cut:
            stored, rest = stored[..., :PANEL].short() << 7, stored[..., PANEL:]
            if self.bits > 8:
                stored |= torch.cat([rest << 3, rest >> 1], -1) & 0x78
        return from_panels(stored.view(self.dtype).mT, outputs).float()

    def load(self, target: Target, row: Address, first: Value) -> Value:
        """One vector of a row's entries, from this output on, as float32."""
        if self.dtype == torch.uint8:
            return (row + first).load(I8, target.lanes).to(I32, signed=False).to(F32)
        if not self._is_cut:
            return rows.load(target, row + first * self.dtype.itemsize, self.dtype, target.lanes)
        halves = (row + first).load(I8, target.lanes).to(I16, signed=False) << 7
        if self.bits > 8:
            rest = (row + PANEL + (first & HALF_PANEL - 1)).load(I8, target.lanes).to(I16, signed=False)
            halves |= rest << 3 >> (first // HALF_PANEL * 4).to(I16) & 0x78
        return target.from_half(halves)


BYTES, HALVES, FLOATS = Table(torch.uint8, 8), Table(torch.float16, 16), Table(torch.float32, 32)
CUT_HALVES = (Table(torch.float16, 8), Table(torch.float16, 12))


def narrowest(values: torch.Tensor | None, *tables: Table) -> Table | None:
    """The first of `tables` that holds these values exactly, or else float32."""
    return None if values is None else next((table for table in tables if table.holds(values)), FLOATS)
