"""Emitters that round a row of x to the integers that the tiles multiply, span by span."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from . import ratios
from .rows import power_of_two
from .tiles import CORRECTION, HEADER_BYTES, LONGEST_SPAN, NOISE, START, UNIT, Variant, span_field
from .vectors import F32, I8, I16, I32, ROUNDING, Address, Code, Value, Variable

FIXED_POINT_BITS = 15  # of a magnitude
SMALLEST_STEP_EXPONENT = -80  # keeps denormals, which are slow and may be flushed, out of the sums


def prepare(
    variant: Variant, code: Code, spans: Value, count: Value, row: Value, prepared: Value, span_bytes: Value
) -> None:
    """Writes these spans of a normalised row as `Variant.multiply` reads them, and leaves in the row what was lost."""
    # In one loop the stages would be too long a chain for the CPU to overlap with the next span's.
    stages = [_Span.measure, *[_Span.look_up] * variant.coding.target.ratios, _Span.round]
    for stage in [_Span.copy] if variant.coding.uses_floats else stages:
        with code.loop(count) as index:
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
        """Leaves the step, a power of two, in the place of the unit."""
        top = Variable(self.code.constant(I32, [0] * self.variant.block))
        with self._blocks() as (values, _, place):
            top.value = top.value.max(abs(values).view(I32))
            if self.variant.coding.target.ratios:
                place.store(ratios.bins(values, self._order))
        # The margin of 1/64 keeps the rounded high byte under 128, and a pair's factor under 2^15.
        exponent = (top.value.reduce("smax") + (1 << 17) >> 23) - (self._magnitude_bits - 1)
        (self.header + UNIT).store(power_of_two(exponent.max(127 + SMALLEST_STEP_EXPONENT)))

    def look_up(self) -> None:
        with self._blocks() as (values, _, place):
            ratios.look_up(place, values.lanes // 2)

    def round(self) -> None:
        variant, coding, header = self.variant, self.variant.coding, self.header
        step, zeros = (header + UNIT).load(F32), self.code.constant(I32, [0] * variant.block)
        inverse = (zeros.like(254 << 23) - step.view(I32)).view(F32)
        total, noise = Variable(zeros), Variable(zeros.view(F32))
        with self._blocks() as (values, source, place):
            whole, planes = self._nearest(values * inverse, place)
            for index, plane in enumerate(planes):
                (place + index * variant.block).store(plane)
            lost = (whole * -1).times_plus(step, values)
            source.store(source.load(F32, variant.block) - whole * step if variant.pairs_groups else lost)
            total.value += whole.rounded()
            noise.value = lost.times_plus(lost, noise.value)

        span_sum = total.value.reduce("add")
        (header + NOISE).store(noise.value.total())
        (header + UNIT).store(step * coding.unit)
        (header + START).store(span_sum * -coding.offset)
        negated_sum = (span_sum * -1).to(F32)
        (header + CORRECTION).store(negated_sum if variant.zeros else negated_sum * step * coding.scalar.default_zero)

    def _nearest(self, values: Value, place: Address) -> tuple[Value, list[Value]]:
        """The whole numbers that stand for a block's values, and the parts in which the tiles read them."""
        if self.variant.coding.target.ratios:
            return ratios.approximate(values, place, self._order)
        ordered = values.rounded().to(I16).pick(self._order)
        planes = [ordered] if self.variant.planes == 1 else [ordered.to(I8), (ordered + 128 >> 8).to(I8)]
        return values + ROUNDING - ROUNDING, planes
