"""The emitter for the product of a tile of prepared rows and one panel."""

import functools
import itertools
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ... import bits
from . import triples
from .codes import PANEL
from .spans import FINE, HEADER_BYTES, OFFSET, UNIT, Variant, span_field
from .vectors import CACHE_LINE, F32, I32, I64, Address, Code, Value, Variable

TILE_ROWS = 4
TABLE_LOOKAHEAD = 1024  # bytes

Cell = tuple[int, int]  # one vector of sums: its row and its first output
Sums = dict[Cell, Variable]
Columns = dict[int, Address]  # the codes of each vector of outputs, by its first output


def multiply(
    variant: Variant,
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
    tile, coding = _Tile(variant, height, code, row_bytes), variant.coding
    tables = ((scales, variant.scales), (zeros, variant.zeros))
    previous = tile.no_products(prepared, sums) if tile.overlaps else None
    with code.loop(count) as index:
        words = codes.address() + span_field(spans, index, "codes")
        header, group = prepared + index * span_bytes, span_field(spans, index, "group").to(I64)
        for start, table in tables:
            if table:
                (start.address() + group * table.row_bytes + TABLE_LOOKAHEAD).prefetch()

        with code.loop(PANEL // tile.width) as part:
            first = part * tile.width
            part_words = coding.locate(words, strand_stride, first)
            columns = {n: coding.locate(part_words, strand_stride, n) for n in tile.outputs}
            span = _Span(tile, header, columns, variant.blocks(spans, index))
            totals = span.totals(tile.scaling(previous) if previous else iter(()))
            scale, zero = (
                {n: Variable(variant.table(start, table, group, first + n)) for n in tile.outputs}
                for start, table in tables
            )
            products = _Products(totals, scale, zero, Variable(header), sums.address() + first * 4)
            if variant.triples:
                span.add_fourth_bytes(products)
            if previous:
                previous.take(products)
            else:
                list(tile.scaling(products))
    if previous:
        list(tile.scaling(previous))


@dataclass(frozen=True)
class _Products:
    """A span's sums, and what turns them into floats."""

    totals: Sums
    scale: dict[int, Variable]
    zero: dict[int, Variable]
    header: Variable
    destination: Address

    def _variables(self) -> list[Variable]:
        return [*self.totals.values(), *self.scale.values(), *self.zero.values(), self.header]

    def take(self, other: "_Products") -> None:
        for own, new in zip(self._variables(), other._variables(), strict=True):
            own.value = new.value


class _Tile:
    def __init__(self, variant: Variant, height: int, code: Code, row_bytes: Value) -> None:
        self.variant, self.height, self.code, self.row_bytes = variant, height, code, row_bytes
        self.coding, self.target = variant.coding, variant.coding.target
        # The weight in bits of each sum that an output has.
        self.shifts = (triples.MASKED_SHIFTS if height == 1 else (0,)) if variant.triples else (0, 8)[: variant.planes]
        # As many vectors of outputs as keep the multipliers busy, if their sums fit in half of the registers.
        room = self.target.registers // (2 * height * len(self.shifts))
        self.width = min(PANEL, self.target.lanes * min(4 if height == 1 else 2, 1 << room.bit_length() - 1))
        self.outputs = range(0, self.width, self.target.lanes)
        self.cells = list(itertools.product(range(height), self.outputs))
        # Scaling a span all at once idles the multipliers. With registers to spare, it goes between the next products.
        self.overlaps = variant.small_group and height > 1 and self.width == PANEL
        self.zeros = code.constant(F32 if self.coding.uses_floats else I32, [0] * self.target.lanes)

    def headers(self, first: Value) -> list[Address]:
        return [first.address() + self.row_bytes * row for row in range(self.height)]

    def no_products(self, header: Value, sums: Value) -> _Products:
        scale, zero = ({n: Variable(self.zeros.view(F32)) for n in self.outputs} for _ in range(2))
        totals = {cell: Variable(self.zeros) for cell in self.cells}
        return _Products(totals, scale, zero, Variable(header), sums.address())

    def scaling(self, products: _Products) -> Iterator[None]:
        """Each turn adds one cell to its float32 sum."""
        headers = self.headers(products.header.value)
        for row, n in self.cells:
            product, place = products.totals[row, n].value, products.destination + (row * PANEL + n) * 4
            if not self.coding.uses_floats:
                product = (self.target.pin(product) if self.overlaps else product).to(F32)
                unit, offset = ((headers[row] + field).load(F32) for field in (UNIT, OFFSET))
                if self.variant.zeros:
                    zero = products.zero[n].value + self.coding.offset if self.coding.offset else products.zero[n].value
                    product = zero.times_plus(offset, product) * unit
                else:
                    product = product * unit if self.variant.starts_at_offset else product.times_plus(unit, offset)
            place.store(product.times_plus(products.scale[n].value, place.load(F32, self.target.lanes)))
            yield


class _Span:
    """The inner loops."""

    def __init__(self, tile: _Tile, header: Value, columns: Columns, blocks: Value | int) -> None:
        self.tile, self.variant, self.coding, self.target = tile, tile.variant, tile.coding, tile.target
        self.headers, self.columns, self.blocks = tile.headers(header), columns, blocks

    def totals(self, other_work: Iterator[None]) -> Sums:
        tile, has_offset = self.tile, self.variant.starts_at_offset
        starts = [tile.zeros.like((header + OFFSET).load(I32)) if has_offset else tile.zeros for header in self.headers]
        planes = [
            {(row, n): Variable(tile.zeros if shift else starts[row]) for row, n in tile.cells} for shift in tile.shifts
        ]
        with self._blocks() as (x, words):
            if self.variant.triples:
                self._add_triples(planes, x, words, other_work)
            else:
                self._add_products(planes, x, words, other_work)
        list(other_work)
        totals = planes[tile.shifts.index(0)]
        for (plane, shift), cell in itertools.product(zip(planes, tile.shifts, strict=True), tile.cells):
            if shift:
                totals[cell].value += (
                    plane[cell].value << shift if shift > 0 else plane[cell].value.shift_in_sign(-shift)
                )
        return totals

    def add_fourth_bytes(self, products: _Products) -> None:
        """If any row has them. The sums then count in 256ths."""
        marks, steps = [(header + FINE).load(I32) for header in self.headers], self.variant.block // 8
        with self.tile.code.when((functools.reduce(operator.or_, marks) & 1).equals(1)):
            for (row, _), total in products.totals.items():
                total.value = total.value << 8 | total.value.like(marks[row]) >> 24
            for n in self.tile.outputs:
                products.scale[n].value *= 1 / 256
                products.zero[n].value *= 256
            with self._blocks() as (x, words):
                for step in range(steps):
                    self._add(products.totals, {n: self.coding.row(words[n], step) for n in words}, x, 3 * steps + step)

    @contextmanager
    def _blocks(self) -> Iterator[tuple[list[Address], Columns]]:
        """Gives each block of every row, and of the codes."""
        with self.tile.code.loop(self.blocks) as block:
            x = [header + HEADER_BYTES + block * self.variant.block_bytes for header in self.headers]
            offset = block * self.coding.strand_bytes(self.variant.block)
            yield x, {n: words + offset for n, words in self.columns.items()}

    def _add_products(self, planes: list[Sums], x: list[Address], words: Columns, other_work: Iterator[None]) -> None:
        """Each step decodes one code from every slot, and multiplies it into every row."""
        target, block = self.target, self.variant.block
        for step in self._steps(words, block // self.coding.slots):
            weights = {n: self.coding.decode(words[n], step) for n in words}
            for row, (plane, totals) in itertools.product(range(len(x)), enumerate(planes)):
                terms, inputs = weights, target.broadcast(x[row] + plane * block, step)
                if target.ratios:
                    terms = {n: target.add_pairs(weights[n], inputs) for n in words}
                    inputs = target.broadcast(x[row] + block, step)
                for n in words:
                    totals[row, n].value = target.dot(totals[row, n].value, terms[n], inputs)
            next(other_work, None)

    def _add_triples(self, planes: list[Sums], x: list[Address], words: Columns, other_work: Iterator[None]) -> None:
        """Each step multiplies one row of words."""
        steps, factors = self.variant.block // 8, triples.masked_factors if len(planes) > 1 else triples.factors
        for step in self._steps(words, steps):
            codes = {n: self.coding.row(words[n], step) for n in words}
            for plane in range(3):
                terms = {n: factors(codes[n], plane) for n in words}
                self._add(planes[plane % len(planes)], terms, x, plane * steps + step)
                next(other_work, None)

    def _add(self, totals: Sums, terms: dict[int, Value], x: list[Address], word: int) -> None:
        for row, place in enumerate(x):
            inputs = self.target.broadcast(place, word)
            for n, weights in terms.items():
                totals[row, n].value = self.target.dot(totals[row, n].value, weights, inputs)

    def _steps(self, words: Columns, count: int) -> Iterator[int]:
        """Spreads a block's prefetches over its steps, since a burst of them overflows the cache's queue of misses."""
        for step in range(count):
            start, end = (self.coding.strand_bytes(self.variant.block * index // count) for index in (step, step + 1))
            for line, n in itertools.product(range(bits.round_up(start, CACHE_LINE), end, CACHE_LINE), words):
                if n % self.coding.strand == 0:
                    (words[n] + (self.variant.lookahead + line)).prefetch()
            yield step
