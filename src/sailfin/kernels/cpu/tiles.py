"""Emitters for the product of a tile of rounded rows and one panel.

They walk a list of spans. A span is up to 128 inputs of one group, and x has one power-of-two step in it, so its
products add up exactly in 32 bits and only then meet the scale and the zero point.
"""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch

from ... import bits
from . import rows
from .codes import PANEL, Coding
from .vectors import CACHE_LINE, F32, I8, I32, I64, Address, Code, Value, Variable

TILE_ROWS = 4
LONGEST_SPAN = 128
SPAN = np.dtype([(name, np.int32) for name in ("column", "codes", "group", "blocks")])

# A span of a prepared row has a header and then its blocks. NOISE is the squared norm of what rounding lost, and UNIT
# what 1 stands for in an integer sum. Sums begin at START, which cancels the coding's offset even if they wrap around
# on the way. CORRECTION is what the default zero point adds, or each unit of a stored zero point.
NOISE, UNIT, START, CORRECTION, HEADER_BYTES = 0, 4, 8, 12, 16

TABLE_LOOKAHEAD = 1024  # bytes

Cell = tuple[int, int, int]  # one vector of sums: its row, its first output and its plane of x
Columns = dict[int, Address]  # the codes of each vector of outputs, by its first output


def span_field(spans: Value, index: Value, name: str) -> Value:
    return (spans.address() + index * SPAN.itemsize + 4 * (SPAN.names or ()).index(name)).load(I32)


@dataclass(frozen=True)
class Variant:
    """All that compiled code depends on. Shapes, group sizes and x's dtype are arguments."""

    coding: Coding
    small_group: int | None  # 16 or 32, where a span is one block; larger groups are multiples of 32
    scales: torch.dtype | None
    zeros: torch.dtype | None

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
        """Sums for each output. Where `dot` takes bytes, x goes in as its low bytes and its high bytes."""
        return 1 if self.coding.target.ratios else 16 // self.coding.slot_bits

    @property
    def _lookahead(self) -> int:
        """How many bytes ahead to prefetch in each strand. Wider vectors go through a panel sooner."""
        return 512 * self.coding.strand // (PANEL // self.coding.strand)

    def blocks(self, spans: Value, index: Value) -> Value | int:
        return 1 if self.small_group else span_field(spans, index, "blocks")

    def multiply(
        self,
        height: int,
        code: Code,
        spans: Value,
        count: Value,
        prepared: Value,
        span_bytes: Value,
        row_bytes: Value,
        codes: Value,
        strand_stride: Value,
        scales: Value,
        zeros: Value,
        sums: Value,
    ) -> None:
        """Adds `height` prepared rows times these spans of one panel to float32 `sums` [height, PANEL]."""
        lanes = self.coding.target.lanes
        # As many vectors of outputs as keep the multipliers busy, if their sums fit in half of the registers.
        vectors = min(4 if height == 1 else 2, self.coding.target.registers // (2 * height * self.planes))
        width = min(PANEL, lanes * vectors)
        outputs = range(0, width, lanes)
        with code.loop(count) as index:
            headers = [prepared.address() + index * span_bytes + row_bytes * row for row in range(height)]
            words = codes.address() + span_field(spans, index, "codes")
            blocks, group = self.blocks(spans, index), span_field(spans, index, "group")
            for table, dtype in ((scales, self.scales), (zeros, self.zeros)):
                if dtype:
                    (table.address() + group * (PANEL * dtype.itemsize) + TABLE_LOOKAHEAD).prefetch()

            with code.loop(PANEL // width) as part:
                first = part * width
                part_words = self.coding.locate(words, strand_stride, first)
                columns = {n: self.coding.locate(part_words, strand_stride, n) for n in outputs}
                products = self._span_products(code, headers, columns, blocks)
                entry = group.to(I64) * PANEL + first
                scale = {n: self._table(scales, self.scales, entry + n) for n in outputs}
                zero = {n: self._table(zeros, self.zeros, entry + n) for n in outputs}
                for row, header in enumerate(headers):
                    unit, correction = (header + UNIT).load(F32), (header + CORRECTION).load(F32)
                    for n in outputs:
                        product, place = products[row, n], sums.address() + (first + (row * PANEL + n)) * 4
                        if self.zeros:
                            product = zero[n].times_plus(correction, product) * unit
                        elif not self.coding.uses_floats:
                            product = product.times_plus(unit, correction)
                        place.store(product.times_plus(scale[n], place.load(F32, lanes)))

    def _span_products(
        self, code: Code, headers: list[Address], columns: Columns, blocks: Value | int
    ) -> dict[tuple[int, int], Value]:
        """The inner loop. Returns float32 vectors by row and first output."""
        coding, lanes = self.coding, self.coding.target.lanes
        element = F32 if coding.uses_floats else I32
        totals = {}
        for row, n, plane in itertools.product(range(len(headers)), columns, range(self.planes)):
            starts = coding.offset and plane == 0
            start = (headers[row] + START).load(I32) if starts else code.constant(element, [0])
            totals[row, n, plane] = Variable(start.spread(lanes))

        with code.loop(blocks) as block:
            x = [header + HEADER_BYTES + block * self.block_bytes for header in headers]
            block_words = {n: words + block * coding.strand_bytes(self.block) for n, words in columns.items()}
            sums = self._add_products({cell: total.value for cell, total in totals.items()}, x, block_words)
            for cell, total in totals.items():
                total.value = sums[cell]

        products = {}
        for row, n in itertools.product(range(len(headers)), columns):
            product = totals[row, n, 0].value
            if self.planes == 2:
                product += totals[row, n, 1].value << 8
            products[row, n] = product if coding.uses_floats else product.to(F32)
        return products

    def _add_products(self, sums: dict[Cell, Value], x: list[Address], words: Columns) -> dict[Cell, Value]:
        """Each step decodes one code from every slot, and multiplies it into every row."""
        coding, target = self.coding, self.coding.target
        for step in range(self.block // coding.slots):
            # Spread over the steps, since a burst of prefetches overflows the cache's queue of misses.
            start, end = (coding.strand_bytes(coding.slots * index) for index in (step, step + 1))
            for line, n in itertools.product(range(bits.round_up(start, CACHE_LINE), end, CACHE_LINE), words):
                if n % coding.strand == 0:
                    (words[n] + (self._lookahead + line)).prefetch()
            weights = {n: coding.decode(words[n], step) for n in words}
            for row, plane in itertools.product(range(len(x)), range(self.planes)):
                terms, inputs = weights, target.broadcast(x[row] + plane * self.block, step)
                if target.ratios:
                    terms = {n: target.add_pairs(weights[n], inputs) for n in words}
                    inputs = target.broadcast(x[row] + self.block, step)
                for n in words:
                    sums[row, n, plane] = target.dot(sums[row, n, plane], terms[n], inputs)
        return sums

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
                (words + (self._lookahead + line)).prefetch()
            scale = self._table(scales, self.scales, group * PANEL + first)
            zero = self._table(zeros, self.zeros, group * PANEL + first) if self.zeros else coding.scalar.default_zero
            decoded = (values for step in range(self.block // coding.slots) for values in coding.values(words, step))
            half = group & 1 if self.pairs_groups else group.like(0)
            weights = (
                (column, (values - zero) * scale, half.equals(column // 16 if self.pairs_groups else 0))
                for column, values in zip(order, decoded, strict=True)
            )
            yield span_field(spans, index, "column").to(I64) + block * self.block, first, weights

    def _table(self, table: Value, dtype: torch.dtype | None, entry: Value) -> Value:
        """One vector of scales or zero points as float32; ones if there is no such table."""
        target = self.coding.target
        if dtype is None:
            return table.code.constant(F32, [1] * target.lanes)
        place = table.address() + entry * dtype.itemsize
        if dtype == torch.uint8:
            return place.load(I8, target.lanes).to(I32, signed=False).to(F32)
        return rows.load(target, place, dtype, target.lanes)
