"""Emitters for a row's way in and out: any float type to normalised float32, and sums back to that type."""

import torch

from ...gates import Gate
from . import gating
from .codes import PANEL
from .targets import Target
from .vectors import F32, I16, I32, Address, Code, Value, Variable

DTYPES = (torch.float32, torch.bfloat16, torch.float16)  # kernels take a dtype as its index here
MAGNITUDE, INFINITY = 0x7FFFFFFF, 0x7F800000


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

    `summary` gets two floats: the factor that undoes this, and the geometric mean of the row's nonzero magnitudes.
    """
    lanes, zeros = target.lanes, code.constant(I32, [0] * target.lanes)
    top, exponents, nonzero = Variable(zeros), Variable(zeros), Variable(zeros)
    for index, kind in enumerate(DTYPES):
        with code.when(dtype.equals(index)), code.loop(inputs // lanes) as step:
            values = load(target, x.address() + step * (lanes * kind.itemsize), kind, lanes)
            (row.address() + step * (lanes * 4)).store(values)
            magnitudes = values.view(I32) & MAGNITUDE  # as integers these order NaN above infinity
            top.value = top.value.max(magnitudes)
            exponents.value += magnitudes >> 23
            nonzero.value += (magnitudes >> 23).min(1)

    largest = top.value.reduce("smax")
    finite, exponent = largest < INFINITY, (largest >> 23).max(1).min(253)
    with code.loop(inputs // lanes) as step:
        place = row.address() + step * (lanes * 4)
        values = place.load(F32, lanes)
        # Beside an infinity nothing else counts: keep its sign, and leave the infinity or NaN to the factor.
        wide = values.view(I32)
        signs = (wide & 1 << 31 | 127 << 23).where((wide & MAGNITUDE).equals(INFINITY), 0).view(F32)
        place.store((values * power_of_two(exponent.like(254) - exponent)).where(finite, signs))

    summary.address().store(power_of_two(exponent).where(finite, largest.view(F32)))
    count = nonzero.value.reduce("add").max(1)
    mean = (exponents.value.reduce("add") + (count >> 1)) // count
    (summary.address() + 4).store(power_of_two((mean - exponent + 127).max(1)))


def finish(
    target: Target,
    gate: Gate | None,
    code: Code,
    sums: Value,
    row_factor: Value,
    factors: Value,
    bias: Value,
    out: Value,
    dtype: Value,
) -> None:
    """One row of one panel: `sums * factors * row_factor + bias`, through the gate. The sums are left at zero."""
    values = sums.address().load(F32, PANEL)
    sums.address().store(values.like(0))
    result = Variable(values * factors.address().load(F32, PANEL) * row_factor.address().load(F32))
    with code.when(bias.like(0) < bias):
        result.value += bias.address().load(F32, PANEL)
    values = gating.apply(gate, result.value) if gate else result.value
    for index, kind in enumerate(DTYPES):
        with code.when(dtype.equals(index)):
            store(target, values, out.address(), kind)
