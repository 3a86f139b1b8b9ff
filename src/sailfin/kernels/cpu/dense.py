"""Many rows at once through torch's dense matmul, on slabs of the weight that are decoded one at a time."""

import functools
from collections.abc import Sequence

import numpy as np
import torch

from ... import bits
from . import jit, targets, threads
from .codes import PANEL
from .driver import PLAN, SEGMENT, SEGMENT_BYTES, SUMS_BYTES, panel_streams
from .jit import at, call
from .tiles import Variant

LEAST_ROWS = 128  # where the faster products have paid for writing the weights out and reading them again
SLAB_BYTES = 8 << 20  # stays in cache, and the allocator reuses it without page faults
LEAST_SLAB_OUTPUTS = 256

SLAB = jit.record("plan weights decoders places matrix stride panel_bytes first_panel")


@functools.cache
def _has_matrix_unit() -> bool:
    if "amx-bf16" not in targets.cpu_features() or not torch.backends.mkldnn.is_available():
        return False
    return torch.cpu._init_amx() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def faster_dtype(variants: Sequence[Variant], dtype: torch.dtype) -> torch.dtype | None:
    """The dtype in which torch beats these kernels at many rows, if any. Only bfloat16 x may meet rounded weights."""
    if threads.forked:
        return None
    target, floats = variants[0].coding.target, all(variant.coding.uses_floats for variant in variants)
    if dtype == torch.bfloat16 and target.name == "avx512" and torch.backends.mkldnn.enabled and _has_matrix_unit():
        return dtype
    return torch.float32 if floats or target.name == "generic" else None


def _decode_panel(address: int, task: int) -> int:
    slab = at(address, SLAB)
    plan, panel = at(slab.plan, PLAN), slab.first_panel + task
    factors, matrix = slab.weights + plan.factors + panel * SUMS_BYTES, slab.matrix + task * slab.panel_bytes
    for index in range(plan.segment_count):
        segment = at(plan.segments + index * SEGMENT_BYTES, SEGMENT)
        source = (segment.spans, segment.span_count, *panel_streams(segment, slab.weights, panel), factors)
        call(at(slab.decoders, np.int64)[index], (*source, slab.places, matrix, slab.stride))
    return 0


def _decode_slab(team: int, thread_count: int, decode_panel: int, slab: int, panels: int) -> int:
    threads.parallel_for(team, threads.worthwhile(team, thread_count, 1 << 62), decode_panel, slab, panels)
    return 0


def multiply(
    plan: int,
    variants: Sequence[Variant],
    buffer: torch.Tensor,
    places: torch.Tensor,
    bias: torch.Tensor | None,
    x: torch.Tensor,
    out: torch.Tensor,
) -> None:
    """x is [M, K] in the dtype to multiply in. `places` has each packed column's input, or -1 for padding."""
    inputs, outputs = x.shape[1], out.shape[1]
    width = bits.round_up(min(outputs, max(LEAST_SLAB_OUTPUTS, SLAB_BYTES // x[0].nbytes)), PANEL)
    # Row -1 takes the padding. The odd number of panels keeps a panel's rows in different cache sets.
    matrix = x.new_empty(1 + inputs, width | PANEL)[1:]
    decoders = np.array([jit.native(Variant.expand, variant, x.dtype).address for variant in variants], np.int64)
    sources = (plan, buffer.data_ptr(), decoders.ctypes.data, places.data_ptr())
    slab = np.array([(*sources, matrix.data_ptr(), matrix[0].nbytes, PANEL * x.itemsize, 0)], SLAB)
    team = (threads.team(), torch.get_num_threads(), jit.task(_decode_panel).address)
    with torch.autocast("cpu", enabled=False), torch.no_grad():
        for first in range(0, outputs, width):
            count, slab["first_panel"] = min(width, outputs - first), first // PANEL
            jit.entry(_decode_slab)(*team, slab.ctypes.data, bits.ceil_div(count, PANEL))
            part = None if bias is None else bias[first : first + count].to(x.dtype)
            out[:, first : first + count] = torch.nn.functional.linear(x, matrix[:, :count].T, part)
