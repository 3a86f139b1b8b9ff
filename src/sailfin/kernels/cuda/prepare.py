"""Rewrites an x that the matmul kernels cannot read as it is: gathered, padded, aligned and in 16 bits."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from . import variant

BLOCK = tl.constexpr(variant.PREPARE_BLOCK)


@triton.jit
def _row_exponent(row: tl.tensor, column_stride: tl.tensor, K: tl.tensor) -> tl.tensor:
    """The biased exponent of the row's largest value, within the range where both powers of two are normal."""
    largest = tl.zeros([BLOCK], tl.int32)
    for start in range(0, K, BLOCK):
        k = start + tl.arange(0, BLOCK)
        values = tl.load(row + k.to(tl.int64) * column_stride, k < K, other=0.0)
        largest = tl.maximum(largest, values.to(tl.int32, bitcast=True) & 0x7FFFFFFF)
    return tl.maximum(tl.max(largest, 0) >> 23, 15)


@triton.jit
def _sources(gather: tl.tensor, start: tl.tensor, K: tl.tensor, width: tl.tensor, V: tl.constexpr) -> tl.tensor:
    columns = start + tl.arange(0, BLOCK)
    return tl.load(gather + columns, columns < width, other=-1) if V.gathers else tl.where(columns < K, columns, -1)


@triton.jit
def prepare_kernel(
    x: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    prepared: tl.tensor,
    row_scales: tl.tensor,
    gather: tl.tensor,
    K: tl.tensor,
    width: tl.tensor,
    shares: tl.tensor,
    V: tl.constexpr,
) -> None:
    """`shares` blocks work on each row."""
    m, first = (tl.program_id(0) // shares).to(tl.int64), tl.program_id(0) % shares * BLOCK
    if V.dependent:
        gdc_launch_dependents()
    sources = _sources(gather, first, K, width, V)
    if V.dependent:
        gdc_wait()
    row = x + m * row_stride
    if V.scales_rows:
        # The row's largest value goes just under 2^15, so that float16 keeps the most of the rest.
        exponent = _row_exponent(row, column_stride, K)
        tl.store(row_scales + m, (exponent - 14 << 23).to(tl.float32, bitcast=True), first == 0)
        lift = (268 - exponent << 23).to(tl.float32, bitcast=True)
    for start in range(first, width, shares * BLOCK):
        values = tl.load(row + sources.to(tl.int64) * column_stride, sources >= 0, other=0.0)
        sources = _sources(gather, start + shares * BLOCK, K, width, V)
        if V.scales_rows:
            values = (values * lift).to(tl.float16)
        columns = start + tl.arange(0, BLOCK)
        tl.store(prepared + m * width + columns, values, columns < width)
