"""A `Gate` as vector code. The JIT may have no maths library, so this brings its own exponential."""

import math
from collections.abc import Sequence

from ...gates import Gate
from .vectors import F32, I32, ROUNDING, Value

_POWER_SERIES = [math.log(2) ** order / math.factorial(order) for order in range(7)]
# Abramowitz and Stegun's formula 7.1.26, which is within 1.5e-7 of erfc.
_ERFC_RATE, _ERFC_SERIES = 0.3275911, [0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429]


def _polynomial(coefficients: Sequence[float], x: Value) -> Value:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.times_plus(x, coefficient)
    return total


def _exp(x: Value) -> Value:
    """Zero and infinity outside the range of normal floats."""
    power = (x * math.log2(math.e)).max(-127).min(128)
    shifted = power + ROUNDING
    return _polynomial(_POWER_SERIES, power - (shifted - ROUNDING)) * (shifted.view(I32) + 127 << 23).view(F32)


def _activate(gate: Gate, g: Value) -> Value:
    if gate.function == "relu":
        return g.max(0)
    if gate.function == "gelu":
        magnitude = g.max(g * -1)
        series = _polynomial(_ERFC_SERIES, g.like(1) / magnitude.times_plus(_ERFC_RATE / math.sqrt(2), 1))
        tail = series * _exp(g * g * -0.5) * 0.5
        return g * tail.where(g < 0, g.like(1) - tail)
    # 1 + tanh(z) is 2 * sigmoid(2 * z).
    slope = gate.alpha if gate.function == "silu" else (g * g).times_plus(0.044715, 1) * math.sqrt(8 / math.pi)
    return g / (_exp(g * slope * -1) + 1)


def apply(gate: Gate, pairs: Value) -> Value:
    """Even lanes hold gates, and odd lanes what they multiply."""
    g, up = (pairs.pick(range(start, pairs.lanes, 2)) for start in (0, 1))
    return _activate(gate, g.min(gate.limit)) * (up.min(gate.limit).max(-gate.limit) + gate.offset)
