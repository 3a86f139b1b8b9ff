"""Many rows at once through torch's dense matmul, on slabs of the weight that are decoded one at a time."""

from collections.abc import Sequence

import numpy as np
import torch

from ... import bits
from ...gates import Gate
from . import jit, targets, threads
from .codes import PANEL
from .driver import PLAN, SEGMENT, SEGMENT_BYTES, SUMS_BYTES, Program, panel_streams
from .jit import at, call
from .spans import Variant
from .vectors import F32, I32, I64, Code, Value

LEAST_ROWS = 192  # where the faster products have paid for writing the weights out and reading them again
SLAB_BYTES = 8 << 20  # stays in cache, and the allocator reuses it without page faults
LEAST_SLAB_OUTPUTS = 256

SLAB = jit.record("plan weights decoders places matrix stride first_panel")


def is_faster(variants: Sequence[Variant]) -> bool:
    """Whether torch's float32 matmul beats the kernels at many rows. In a forked child its threads would hang."""
    target, floats = variants[0].coding.target, all(variant.coding.uses_floats for variant in variants)
    # torch's BLAS keeps up with AVX-512 only on Intel's CPUs, which their matrix unit gives away.
    keeps_up = target.name != "avx512" or "amx-tile" in targets.cpu_features()
    return not threads.forked and (target.name == "generic" or (floats and keeps_up))


def decode(
    variant: Variant,
    code: Code,
    spans: Value,
    count: Value,
    codes: Value,
    strand_stride: Value,
    scales: Value,
    zeros: Value,
    factors: Value,
    places: Value,
    matrix: Value,
    stride: Value,
) -> None:
    """Writes one panel's weights, those of packed column j to row `places[j]` of a matrix."""
    with variant.walk(code, spans, count, codes, strand_stride, scales, zeros) as (column, first, weights):
        factor = (factors.address() + first * 4).load(F32, variant.coding.target.lanes)
        for index, values, wanted in weights:
            row = (places.address() + (column + index) * 4).load(I32).to(I64).where(wanted, -1)
            (matrix.address() + row * stride + first * 4).store(values * factor)


def _decode_panel(address: int, task: int) -> int:
    slab = at(address, SLAB)
    plan, panel = at(slab.plan, PLAN), slab.first_panel + task
    factors, matrix = slab.weights + plan.factors + panel * SUMS_BYTES, slab.matrix + task * SUMS_BYTES
    for index in range(plan.segment_count):
        segment = at(plan.segments + index * SEGMENT_BYTES, SEGMENT)
        source = (segment.spans, segment.span_count, *panel_streams(segment, slab.weights, panel), factors)
        call(at(slab.decoders, np.int64)[index], (*source, slab.places, matrix, slab.stride))
    return 0


def multiply(
    program: Program,
    buffer: torch.Tensor,
    places: torch.Tensor,
    bias: torch.Tensor | None,
    gate: Gate | None,
    x: torch.Tensor,
    out: torch.Tensor,
) -> None:
    """x is a float32 matrix. `places` has each packed column's input, or -1 for padding."""
    merged = 2 if gate else 1
    inputs, outputs = x.shape[1], merged * out.shape[1]
    width = bits.round_up(min(outputs, max(LEAST_SLAB_OUTPUTS, SLAB_BYTES // (4 * inputs))), PANEL)
    # Row -1 takes the padding. The odd number of panels keeps a panel's rows in different cache sets.
    matrix = x.new_empty(1 + inputs, width | PANEL)[1:]
    decoders = np.array([jit.native(decode, variant).address for variant in program.variants], np.int64)
    sources = (program.plan_address, buffer.data_ptr(), decoders.ctypes.data, places.data_ptr())
    with torch.autocast("cpu", enabled=False), torch.no_grad():
        for first in range(0, outputs, width):
            count = min(width, outputs - first)
            slab = np.array([(*sources, matrix.data_ptr(), matrix[0].nbytes, first // PANEL)], SLAB)
            threads.run_tasks(_decode_panel, slab, bits.ceil_div(count, PANEL))
            part = None if bias is None else bias[first : first + count]
            sums = torch.nn.functional.linear(x, matrix[:, :count].T, part)
            out[:, first // merged : (first + count) // merged] = gate(sums[:, ::2], sums[:, 1::2]) if gate else sums
