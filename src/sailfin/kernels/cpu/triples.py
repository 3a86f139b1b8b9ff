"""A pair of inputs as three bytes, which meet a byte of int4 codes in three products and not four.

    w0 * x0 + w1 * x1  =  (16 * w0) * a  +  (w0 + 16 * w1) * b  +  w1 * c,    x0 = 16 * a + b,    x1 = 16 * b + c

The middle factor is the byte as it is stored. Every pair of 12-bit numbers has such bytes. Where 12 bits are too few,
a fourth byte adds `(w0 + 16 * w1) * d / 256`, which gives both inputs four more. Rows that do not need it hold a zero
there, so they have the same bits in a tile that takes the fourth product and in one that skips it.
"""

from .vectors import F32, I8, I16, I32, Value

LARGEST = 1910 * 256  # of an input in 256ths, so that `b` is a byte whatever `c` and `d` are
MASKED_SHIFTS = (4, 0, -4)  # what `masked_factors` leaves to be done


def factors(codes: Value, plane: int) -> Value:
    """What multiplies `a`, `b` or `c`."""
    halves = codes.view(I16)
    return {0: halves << 4 & 0xF0F0, 2: halves >> 4 & 0x0F0F}.get(plane, codes)


def masked_factors(codes: Value, plane: int) -> Value:
    """The same without their shifts, for a tile with room to sum each plane apart."""
    return codes.view(I16) & (0x0F0F, 0xFFFF, 0xF0F0)[plane]


def step(largest: Value) -> Value:
    """Uses the whole range, except that a power of two stays exact."""
    return (largest * 2.0**-18).where((largest.view(I32) << 9).equals(0), largest * (1 / LARGEST))


def expected_noise(step: Value) -> Value:
    """The variance of rounding an input to three bytes."""
    step = step.max(2.0**-60)  # its square is no denormal
    return step * step * (256**2 / 12)


def _low_byte(values: Value) -> Value:
    return (values << 24).shift_in_sign(24)


def approximate(values: Value, fine: Value) -> tuple[Value, list[Value]]:
    """The whole numbers that stand for `values`, which are in 256ths, and the four planes of their bytes."""
    pairs = values.lanes // 2
    first, second = (values.pick(range(start, values.lanes, 2)) for start in (0, 1))
    # The low half of `d` is the second input's fraction, and the high half is left to suit the first.
    low = (second * (1 / 16)).rounded() & 15
    d = _low_byte(((first - low.to(F32)) * (1 / 16)).rounded() << 4 | low).where(fine, 0)
    x0, x1 = (((each - part.to(F32)) * (1 / 256)).rounded() for each, part in ((first, d), (second, d << 4)))
    c = _low_byte(x1 - (x0 << 4))
    b = (x1 - c).shift_in_sign(4)
    whole = ((x0 << 8) + d).join((x1 << 8) + (d << 4)).pick(lane // 2 + lane % 2 * pairs for lane in range(2 * pairs))
    return whole.to(F32), [plane.to(I8) for plane in (x0 - b >> 4, b, c, d)]
