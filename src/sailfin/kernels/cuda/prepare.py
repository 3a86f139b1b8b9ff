"""Rewrites an x that the matmul kernels cannot read as it is: gathered, padded, aligned, and in 16 or 8 bits."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ..eight_bit import SMALLEST_ROW

_SMALLEST_ROW = tl.constexpr(SMALLEST_ROW)


@triton.jit
def _largest_bits(row: tl.tensor, column_stride: tl.tensor, K: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """The row's largest magnitude, as the bits of a float32, so that a NaN wins."""
    largest = 0
    for start in range(0, K, BLOCK):
        k = start + tl.arange(0, BLOCK)
        values = tl.load(row + k.to(tl.int64) * column_stride, k < K, other=0.0).to(tl.float32)
        largest = tl.maximum(largest, tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 0))
    return largest


@triton.jit
def _sources(gather: tl.tensor, start: tl.tensor, K: tl.tensor, width: tl.tensor, V: tl.constexpr) -> tl.tensor:
    BLOCK: tl.constexpr = V.block
    columns = start + tl.arange(0, BLOCK)
    return tl.load(gather + columns, columns < width, other=-1) if V.gathers else columns


@triton.jit
def _to_bytes(values: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Input 8u + 2t + e of each 16 goes to place 4t + 2u + e, where the packed weights have it."""
    BLOCK: tl.constexpr = V.block
    if V.eight_bit == "int8":
        values = (values + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)  # adding 1.5 * 2^23 rounds
    else:
        values = values.to(tl.float8e4nv).to(tl.int8, bitcast=True)
    return values.reshape(BLOCK // 16, 2, 4, 2).permute(0, 2, 1, 3).reshape(BLOCK)


@triton.jit
def prepare_kernel(
    x: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    prepared: tl.tensor,
    row_scales: tl.tensor,
    gather: tl.tensor,
    origins: tl.tensor,
    K: tl.tensor,
    width: tl.tensor,
    shares: tl.tensor,
    expert_bytes: tl.tensor,
    V: tl.constexpr,
) -> None:
    """`shares` blocks work on each row."""
    BLOCK: tl.constexpr = V.block
    m, first = (tl.program_id(0) // shares).to(tl.int64), tl.program_id(0) % shares * BLOCK
    stride, token = 1 if V.aligned else column_stride, m
    if V.dependent:
        gdc_launch_dependents()
    if V.routed is not None:
        if V.dependent:
            gdc_wait()
        gather += tl.load(origins + 2 * m + 1) * (expert_bytes // 4)
        if V.routed == "tokens":
            token = tl.load(origins + 2 * m).to(tl.int64)
    sources = _sources(gather, first, K, width, V)
    if V.dependent:
        gdc_wait()
    row = x + token * row_stride
    if V.eight_bit is not None:
        largest = _largest_bits(row, stride, K, BLOCK).to(tl.float32, bitcast=True)
        largest = tl.maximum(largest, _SMALLEST_ROW, tl.PropagateNan.ALL)
        tl.store(row_scales + m, largest * (1 / V.largest), first == 0)
        lift = V.largest / largest
    elif V.scales_rows:
        # The row's largest value goes just under 2^15, so that float16 keeps the most of the rest. From this exponent
        # up, both powers of two are normal.
        exponent = tl.maximum(_largest_bits(row, stride, K, BLOCK) >> 23, 15)
        tl.store(row_scales + m, (exponent - 14 << 23).to(tl.float32, bitcast=True), first == 0)
        lift = (268 - exponent << 23).to(tl.float32, bitcast=True)
    for start in range(first, width, shares * BLOCK):
        if not V.gathers:
            start = tl.multiple_of(start, BLOCK)
            sources = _sources(gather, start, K, width, V)
        values = tl.load(row + sources.to(tl.int64) * stride, sources >= 0 if V.gathers else sources < K, other=0.0)
        sources = _sources(gather, start + shares * BLOCK, K, width, V)
        if V.eight_bit is not None:
            values = _to_bytes(values.to(tl.float32) * lift, V)
        elif V.scales_rows:
            values = (values * lift).to(tl.float16)
        columns = start + tl.arange(0, BLOCK)
        tl.store(prepared + m * width + columns, values, columns < width)
