"""x as pairs of bytes that share a 16-bit factor, which AVX2 multiplies in three instructions and not four.

    w0 * x0 + w1 * x1  ~  (w0 * a0 + w1 * a1) * factor

One instruction gives the bracket for 32 weights. The next would only widen it, and applies the factors for free.
Fractions of bytes lie so close together that `a0 : a1` gives a pair about 12 bits, whatever its size.
"""

import functools

import numpy as np

from .vectors import F32, I16, I32, I64, ROUNDING, Address, Value

BINS = 1 << 13
LARGEST, LEAST = 127, 64  # of a pair's larger byte
MOST_BITS = 21  # of an input, so that its factor fits in 16


@functools.cache
def _nearest() -> bytes:
    """For each share `x0 / (x0 + x1)`, the best `a0` and `a1`. Of equal ratios the smallest has the finest factor."""
    pairs = np.indices((LARGEST + 1, LARGEST + 1), np.uint8).reshape(2, -1).T
    pairs = pairs[pairs.max(1) >= LEAST]
    shares, firsts = np.unique(pairs[:, 0] / pairs.sum(1), return_index=True)
    return pairs[firsts[np.searchsorted((shares[:-1] + shares[1:]) / 2, np.arange(BINS + 1) / BINS)]].tobytes()


def _members(order: list[int]) -> list[list[int]]:
    """The first and the second of each pair, arranged so that they seldom move between a register's halves."""
    return [sorted(order[start::2], key=lambda lane: (lane // 16, lane & 4, lane)) for start in (0, 1)]


def bins(values: Value, order: list[int]) -> Value:
    """Neighbours in `order` form pairs."""
    first, second = (abs(values.pick(lanes)) for lanes in _members(order))
    return (first / (first + second + 2.0**-100) * BINS).rounded().to(I16)


def look_up(found: Address, pairs: int) -> None:
    """Replaces each of the `bins` with its two bytes."""
    table = found.code.table("nearest_ratios", _nearest())
    for pair in range(pairs):
        (found + 2 * pair).store((table + (found + 2 * pair).load(I16).to(I64, signed=False) * 2).load(I16))


def approximate(values: Value, found: Address, order: list[int]) -> tuple[Value, list[Value]]:
    """The whole numbers that stand for `values`, and their signed bytes and their factors."""
    members = _members(order)
    x, words = [values.pick(lanes) for lanes in members], found.load(I16, values.lanes // 2).to(I32, signed=False)
    sizes = [(words & 0xFF).to(F32), (words >> 8).to(F32)]
    a = [(size.view(I32) | each.view(I32) & 1 << 31).view(F32) for size, each in zip(sizes, x, strict=True)]
    factors = x[0].times_plus(a[0], x[1] * a[1]) / a[0].times_plus(a[0], a[1] * a[1])
    products = [each * (factors + ROUNDING - ROUNDING) for each in a]
    places = [members[0].index(first) for first in order[::2]]
    planes = [plane.to(I16).pick(places) for plane in (a[0].rounded() & 0xFF | a[1].rounded() << 8, factors.rounded())]
    return products[0].join(products[1]).pick(map((members[0] + members[1]).index, range(values.lanes))), planes
