"""Emitters that round a row of x to the integers that the tiles multiply, span by span."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from . import ratios, triples
from .rows import power_of_two
from .spans import FINE, HEADER_BYTES, LONGEST_SPAN, MEASURE, NOISE, OFFSET, ROUND, UNIT, Variant, span_field
from .vectors import F32, I8, I16, I32, ROUNDING, Address, Code, Value, Variable

FIXED_POINT_BITS = 15  # of a magnitude
SMALLEST_STEP_EXPONENT = -80  # keeps denormals, which are slow and may be flushed, out of the sums


def prepare(
    variant: Variant,
    code: Code,
    spans: Value,
    count: Value,
    row: Value,
    prepared: Value,
    span_bytes: Value,
    passes: Value,
) -> None:
    """Writes these spans of a normalised row as `tiles.multiply` reads them, and leaves in the row what was lost.

    Measuring triples gives the noise to expect of three bytes. A span whose noise is then set to zero gets a fourth.
    """
    # In one loop the stages would be too long a chain for the CPU to overlap with the next span's.
    stages = [(MEASURE, _Span.measure), *[(ROUND, _Span.look_up)] * variant.coding.target.ratios, (ROUND, _Span.round)]
    for bit, stage in [(ROUND, _Span.copy)] if variant.coding.uses_floats else stages:
        with code.when((passes & bit).equals(bit)), code.loop(count) as index:
            stage(_Span(variant, code, spans, index, row, prepared.address() + index * span_bytes))


@dataclass(frozen=True)
class _Span:
    variant: Variant
    code: Code
    spans: Value
    index: Value
    row: Value
    header: Address

    @contextmanager
    def _blocks(self) -> Iterator[tuple[Value, Address, Address]]:
        """Gives each block's inputs, where they are in the row, and where they go."""
        variant = self.variant
        with self.code.loop(variant.blocks(self.spans, self.index)) as block:
            source = self.row.address() + span_field(self.spans, self.index, "column") * 4 + block * (4 * variant.block)
            values = source.load(F32, variant.block)
            if variant.pairs_groups:
                half = span_field(self.spans, self.index, "group") & 1
                values = values.where(self.code.constant(I32, [0] * 16 + [1] * 16).equals(half), 0)
            yield values, source, self.header + HEADER_BYTES + block * variant.block_bytes

    @property
    def _order(self) -> list[int]:
        return self.variant.coding.input_order(self.variant.block)

    @property
    def _magnitude_bits(self) -> int:
        """Ratios take as many as leave a span's sum within 32 bits."""
        coding, inputs = self.variant.coding, self.variant.small_group or LONGEST_SPAN
        room = 31 - (coding.largest_decoded * inputs).bit_length()
        return min(ratios.MOST_BITS, room) if coding.target.ratios else FIXED_POINT_BITS

    def copy(self) -> None:
        (self.header + NOISE).store(self.code.constant(F32, [0]))
        with self._blocks() as (values, _, place):
            place.store(values * self.variant.coding.unit)

    def measure(self) -> None:
        """Leaves the step in the place of the unit."""
        variant, top = self.variant, Variable(self.code.constant(I32, [0] * self.variant.block))
        with self._blocks() as (values, _, place):
            top.value = top.value.max(abs(values).view(I32))
            if variant.coding.target.ratios:
                place.store(ratios.bins(values, self._order))
        largest = top.value.reduce("smax")
        if variant.triples:
            step = triples.step(largest.view(F32)).max(2.0**SMALLEST_STEP_EXPONENT)
            inputs = (largest.like(variant.blocks(self.spans, self.index)) * variant.block).to(F32)
            (self.header + NOISE).store(triples.expected_noise(step) * inputs)
        else:
            # The margin of 1/64 keeps the rounded high byte under 128, and a pair's factor under 2^15.
            exponent = (largest + (1 << 17) >> 23) - (self._magnitude_bits - 1)
            step = power_of_two(exponent.max(127 + SMALLEST_STEP_EXPONENT))
        (self.header + UNIT).store(step)

    def look_up(self) -> None:
        with self._blocks() as (values, _, place):
            ratios.look_up(place, values.lanes // 2)

    def round(self) -> None:
        variant, coding, header = self.variant, self.variant.coding, self.header
        step, zeros = (header + UNIT).load(F32), self.code.constant(I32, [0] * variant.block)
        inverse, fine = step.like(1) / step, (header + NOISE).load(I32).equals(0)
        total, noise = Variable(zeros), Variable(zeros.view(F32))
        with self._blocks() as (values, source, place):
            whole, planes = self._nearest(values * inverse, place, fine)
            for index, plane in enumerate(planes):
                (place + index * 2 * variant.block // len(planes)).store(plane)
            lost = (whole * -1).times_plus(step, values)
            source.store(source.load(F32, variant.block) - whole * step if variant.pairs_groups else lost)
            total.value += whole.rounded()
            noise.value = lost.times_plus(lost, noise.value)

        negated_sum, unit = total.value.reduce("add") * -1, step * coding.unit
        offset = negated_sum * (coding.offset + coding.scalar.default_zero if variant.starts_at_offset else 0)
        correction = negated_sum.to(F32) if variant.zeros else negated_sum.to(F32) * step * coding.scalar.default_zero
        if variant.triples:  # whose sums count in whole steps until a fourth byte comes
            (header + FINE).store((offset << 24 | 1).where(fine, 0))
            offset, correction, unit = offset.shift_in_sign(8), correction * (1 / 256), unit * 256
        (header + NOISE).store(noise.value.total())
        (header + UNIT).store(unit)
        (header + OFFSET).store(offset if variant.starts_at_offset else correction)

    def _nearest(self, values: Value, place: Address, fine: Value) -> tuple[Value, list[Value]]:
        """The whole numbers that stand for a block's values, and the parts in which the tiles read them."""
        if self.variant.triples:
            return triples.approximate(values, fine)
        if self.variant.coding.target.ratios:
            return ratios.approximate(values, place, self._order)
        ordered = values.rounded().to(I16).pick(self._order)
        planes = [ordered] if self.variant.planes == 1 else [ordered.to(I8), (ordered + 128 >> 8).to(I8)]
        return values + ROUNDING - ROUNDING, planes
