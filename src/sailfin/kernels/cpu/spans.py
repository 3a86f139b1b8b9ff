"""The spans that every emitter walks, and the variants of their code.

A span is up to 128 inputs of one group, and x has one step in it, so its products add up exactly in 32 bits and only
then meet the scale and the zero point.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from .codes import PANEL, Coding
from .tables import Table
from .vectors import CACHE_LINE, F32, I32, I64, Code, Value

LONGEST_SPAN = 128
SPAN = np.dtype([(name, np.int32) for name in ("column", "codes", "group", "blocks")])

# A span of a prepared row has a header and then its blocks. NOISE is the squared norm of what rounding lost, and UNIT
# what 1 stands for in an integer sum. OFFSET cancels the zero point: see `Variant.starts_at_offset`. FINE is odd where
# triples have a fourth byte, and its top byte is then the offset's fraction.
NOISE, UNIT, OFFSET, FINE, HEADER_BYTES = 0, 4, 8, 12, 16
MEASURE, ROUND = 1, 2  # the passes of `rounding.prepare`, as bits


def span_field(spans: Value, index: Value, name: str) -> Value:
    return (spans.address() + index * SPAN.itemsize + 4 * (SPAN.names or ()).index(name)).load(I32)


@dataclass(frozen=True)
class Variant:
    """All that compiled code depends on. Shapes, group sizes and x's dtype are arguments."""

    coding: Coding
    small_group: int | None  # 16 or 32, where a span is one block; larger groups are multiples of 32
    scales: Table | None
    zeros: Table | None
    triples: bool = False  # x comes in the form of `triples.py`

    @property
    def block(self) -> int:
        """Inputs in one pass of the inner loop."""
        return max(self.small_group or 32, self.coding.period * self.coding.slots)

    @property
    def pairs_groups(self) -> bool:
        """Odd widths interleave two groups of 16, so each runs the whole block with zeros for the other."""
        return self.small_group == 16 and self.block == 32

    @property
    def block_bytes(self) -> int:
        """Of a prepared row."""
        return self.block * (4 if self.coding.uses_floats else 2)

    @property
    def planes(self) -> int:
        """Where `dot` takes bytes, x goes in as its low bytes and its high bytes."""
        return 1 if self.coding.target.ratios else 16 // self.coding.slot_bits

    @property
    def starts_at_offset(self) -> bool:
        """Whether OFFSET is an integer for sums to begin at, which is exact even if they wrap around on the way.

        Otherwise it is the float that the default zero point adds, or each unit of a stored one.
        """
        return not self.zeros and bool(self.triples or self.coding.offset)

    @property
    def lookahead(self) -> int:
        """How many bytes ahead to prefetch in each strand. Wider vectors go through a panel sooner."""
        return 3072 if self.coding.strand == 16 else 1024

    def blocks(self, spans: Value, index: Value) -> Value | int:
        return 1 if self.small_group else span_field(spans, index, "blocks")

    @contextmanager
    def walk(
        self, code: Code, spans: Value, count: Value, codes: Value, strand_stride: Value, scales: Value, zeros: Value
    ) -> Iterator[tuple[Value, Value, Iterator[tuple[int, Value, Value]]]]:
        """Loops over each block and vector of outputs. Gives its first column, its first output, and its weights.

        Each of those is a column of the block, a float32 vector without the outputs' factors, and whether to keep it.
        """
        coding, lanes, order = self.coding, self.coding.target.lanes, self.coding.input_order(self.block)
        with (
            code.loop(count) as index,
            code.loop(self.blocks(spans, index)) as block,
            code.loop(PANEL // lanes) as part,
        ):
            group, first = span_field(spans, index, "group").to(I64), part * lanes
            words = codes.address() + span_field(spans, index, "codes") + block * coding.strand_bytes(self.block)
            words = coding.locate(words, strand_stride, first)
            for line in range(0, coding.strand_bytes(self.block), CACHE_LINE):
                (words + (self.lookahead + line)).prefetch()
            scale = self.table(scales, self.scales, group, first)
            zero = self.table(zeros, self.zeros, group, first) if self.zeros else coding.scalar.default_zero
            decoded = (values for step in range(self.block // coding.slots) for values in coding.values(words, step))
            half = group & 1 if self.pairs_groups else group.like(0)
            weights = (
                (column, (values - zero) * scale, half.equals(column // 16 if self.pairs_groups else 0))
                for column, values in zip(order, decoded, strict=True)
            )
            yield span_field(spans, index, "column").to(I64) + block * self.block, first, weights

    def table(self, start: Value, table: Table | None, group: Value, first: Value) -> Value:
        """One vector of scales or zero points as float32; ones if there is no such table."""
        target = self.coding.target
        if table is None:
            return start.code.constant(F32, [1] * target.lanes)
        return table.load(target, start.address() + group * table.row_bytes, first)
