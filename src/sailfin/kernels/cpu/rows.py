"""Emitters for a row's way in and out: any float type to normalised float32, and sums back to that type."""

import torch

from ...gates import Gate
from . import gating
from .codes import PANEL
from .targets import Target
from .vectors import F32, I16, I32, I64, Address, Code, Value, Variable

DTYPES = (torch.float32, torch.bfloat16, torch.float16)  # kernels take a dtype as its index here
MAGNITUDE, INFINITY = 0x7FFFFFFF, 0x7F800000
LANES = 16
LOGARITHM_SHIFT = 20  # leaves a float's exponent and three more bits, which is near enough to its logarithm
GAUSSIAN_SHARE = 0.28  # a Gaussian's squared geometric mean, over its variance


def power_of_two(biased_exponent: Value) -> Value:
    return (biased_exponent << 23).view(F32)


def load(target: Target, source: Address, dtype: torch.dtype, lanes: int) -> Value:
    if dtype == torch.float32:
        return source.load(F32, lanes)
    if dtype == torch.float16:
        return target.from_half(source.load(I16, lanes))
    return (source.load(I16, lanes).to(I32, signed=False) << 16).view(F32)


def store(target: Target, values: Value, destination: Address, dtype: torch.dtype) -> None:
    if dtype == torch.float16:
        values = target.to_half(values)
    elif dtype == torch.bfloat16:
        # Arithmetic on bfloat16 input leaves no NaN with low bits that rounding could carry out of.
        wide = values.view(I32)
        values = (wide + 0x7FFF + (wide >> 16 & 1) >> 16).to(I16)
    destination.store(values)


def normalise(target: Target, code: Code, x: Value, dtype: Value, inputs: Value, row: Value, summary: Value) -> None:
    """Writes x as float32 with its largest magnitude near 1, so that no sum overflows or vanishes.

    `summary` gets two floats: the factor that undoes this, and a squared norm that outliers hardly move: the row's if
    each nonzero magnitude were their geometric mean, but at most a Gaussian's share of the true one.
    """
    zeros = code.constant(I32, [0] * LANES)
    top, logarithms, nonzero, squares = Variable(zeros), Variable(zeros), Variable(zeros), Variable(zeros.view(F32))
    for index, kind in enumerate(DTYPES):
        with code.when(dtype.equals(index)), code.loop(inputs // LANES) as step:
            values = load(target, x.address() + step * (LANES * kind.itemsize), kind, LANES)
            (row.address() + step * (LANES * 4)).store(values)
            magnitudes = abs(values).view(I32)  # as integers these order NaN above infinity
            top.value = top.value.max(magnitudes)
            logarithms.value += magnitudes >> LOGARITHM_SHIFT
            nonzero.value += (magnitudes >> LOGARITHM_SHIFT).min(1)

    largest = top.value.reduce("smax")
    finite, exponent = largest < INFINITY, (largest >> 23).max(1).min(253)
    with code.loop(inputs // LANES) as step:
        place = row.address() + step * (LANES * 4)
        values = place.load(F32, LANES)
        # Beside an infinity nothing else counts: keep its sign, and leave the infinity or NaN to the factor.
        wide = values.view(I32)
        signs = (wide & 1 << 31 | 127 << 23).where((wide & MAGNITUDE).equals(INFINITY), 0).view(F32)
        values = (values * power_of_two(exponent.like(254) - exponent)).where(finite, signs)
        place.store(values)
        squares.value = values.times_plus(values, squares.value)

    summary.address().store(power_of_two(exponent).where(finite, largest.view(F32)))
    count = nonzero.value.reduce("add").max(1)
    logarithm = (logarithms.value.to(I64).total() << LOGARITHM_SHIFT) // count.to(I64) - (exponent - 127 << 23).to(I64)
    mean = logarithm.max(127 - 60 << 23).min(129 << 23).to(I32).view(F32)
    most = (squares.value.total() * GAUSSIAN_SHARE).view(I32)
    typical = (mean * mean * count.to(F32)).view(I32).min(most)
    # Outliers lift even a geometric mean. An eighth root of the gap undoes that for up to a tenth of the inputs.
    (summary.address() + 4).store((typical - (most - typical >> 3)).max(0))


def finish(
    target: Target,
    gate: Gate | None,
    code: Code,
    sums: Value,
    count: Value,
    summaries: Value,
    summary_stride: Value,
    factors: Value,
    bias: Value,
    out: Value,
    out_stride: Value,
    dtype: Value,
) -> None:
    """Rows of one panel: `sums * factors * row factor + bias`, through the gate. The sums are left at zero."""
    with code.loop(count) as row:
        source, place = sums.address() + row * (4 * PANEL), out.address() + row * out_stride
        row_factor = (summaries.address() + row * summary_stride).load(F32)
        result = Variable(source.load(F32, PANEL) * factors.address().load(F32, PANEL) * row_factor)
        source.store(result.value.like(0))
        with code.when(bias.like(0) < bias):
            result.value += bias.address().load(F32, PANEL)
        values = gating.apply(gate, result.value) if gate else result.value
        for index, kind in enumerate(DTYPES):
            with code.when(dtype.equals(index)):
                store(target, values, place, kind)
