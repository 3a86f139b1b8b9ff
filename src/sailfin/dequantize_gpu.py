"""`QuantizedWeight.dequantize` as one plain Triton kernel, with the float32 steps of the torch path in their order."""

from typing import Any

import torch
import triton
import triton.language as tl

from . import repack
from .weight import QuantizedWeight, column_groups, inverse_order

TILE_ROWS, TILE_COLUMNS = 8, 256


def dequantize(weight: QuantizedWeight, out: torch.Tensor) -> Any:
    """Fill `out`, a run at a time. Threads follow its columns, so stores coalesce whatever the order of the inputs."""
    inputs = weight.shape[-1]
    rows, start = out.numel() // inputs, 0
    scales = weight.plain_scales()
    scales = weight.per_output(scales.float() if scales.dtype.itemsize == 1 else scales).contiguous()
    zeros = None if weight.zeros is None else weight.per_output(weight.zeros).contiguous()
    outer = None if weight.outer_scale is None else weight.outer_scale.expand(weight.shape[:-1]).contiguous()
    positions = None if weight.order is None else inverse_order(weight.order)
    for run, run_scales, run_zeros in zip(weight.runs, weight.by_run(scales), weight.by_run(zeros), strict=True):
        scalar, size = run.scalar, run.group_size
        # Neighbours that share a scale are decoded together, from 32 bits at most.
        span = 8 if scalar.bits <= 4 else 4
        if positions is not None or size is None or (size | start | run.inputs | inputs) % span:
            span = 1
        covered = run.inputs if positions is None else inputs
        kernel = _dequantize[(triton.cdiv(rows, TILE_ROWS) * triton.cdiv(covered, TILE_COLUMNS),)](
            *(out, repack.contiguous(run.codes), run_scales, run_zeros, outer, positions),
            column_groups(run.group_sizes, weight.device) if size is None else None,
            *(rows, inputs, covered, start, run.inputs, run.codes.shape[-1], scales.shape[-1], size or 0),
            *(scalar.bits, scalar.exponent_bits, weight.outer_divides, span, TILE_ROWS, TILE_COLUMNS),
        )
        start += run.inputs
    return kernel


@triton.jit
def _value(code: tl.tensor, width: tl.constexpr, exponent_bits: tl.constexpr) -> tl.tensor:
    if exponent_bits == 0:
        # As the low bits of 2^23, which is faster than converting.
        value = (code | 0x4B000000).to(tl.float32, bitcast=True) - 8388608.0
    else:
        # With its fields in float16's places, the code is its value over a power of two, subnormal or not.
        magnitude = (code & (1 << width - 1) - 1) << 11 + exponent_bits - width
        half = (code >> width - 1 << 15 | magnitude).to(tl.uint16).to(tl.float16, bitcast=True)
        value = half.to(tl.float32) * (1 << 16 - (1 << exponent_bits - 1))
    return value


@triton.jit(do_not_specialize=["rows", "covered", "words", "groups", "group_size"])
def _dequantize(
    out: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    outer: tl.tensor,
    positions: tl.tensor,
    column_group: tl.tensor,
    rows: tl.tensor,
    inputs: tl.tensor,
    covered: tl.tensor,
    start: tl.tensor,
    run_inputs: tl.tensor,
    words: tl.tensor,
    groups: tl.tensor,
    group_size: tl.tensor,
    width: tl.constexpr,
    exponent_bits: tl.constexpr,
    divides: tl.constexpr,
    span: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
) -> None:
    across = tl.cdiv(covered, tile_columns)
    row = (tl.program_id(0) // across).to(tl.int64) * tile_rows + tl.arange(0, tile_rows)[:, None, None]
    first = tl.program_id(0) % across * tile_columns + tl.arange(0, tile_columns // span)[None, :, None] * span
    if positions is None:
        column, first = first, first + start
    else:
        column = tl.load(positions + first, first < inputs, -1).to(tl.int32) - start
    inside = (column >= 0) & (column < run_inputs)
    group = column // group_size if column_group is None else tl.load(column_group + column, inside, 0)
    live = inside & (row < rows)

    address, shift = codes + row * words + (column * width >> 5), (column * width & 31).to(tl.uint32)
    window = tl.load(address, live, 0).to(tl.uint32) >> shift
    if 32 % width > 0:
        window |= tl.load(address + 1, live & (shift + span * width > 32), 0).to(tl.uint32) << 1 << 31 - shift
    step = tl.arange(0, span)[None, None, :]
    values = _value(window >> (step * width).to(tl.uint32) & (1 << width) - 1, width, exponent_bits)
    if zeros is not None:
        values -= tl.load(zeros + row * groups + group, live, 0).to(tl.float32)
    elif exponent_bits == 0:
        values -= 1 << width - 1
    values *= tl.load(scales + row * groups + group, live, 0).to(tl.float32)
    if outer is not None:
        factor = tl.load(outer + row, row < rows, 1)
        values = tl.div_rn(values, tl.broadcast_to(factor, values.shape)) if divides else values * factor
    tl.store(out + row * inputs + first + step, values.to(out.dtype.element_ty), live)
