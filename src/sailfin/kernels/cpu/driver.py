"""The outer loops, compiled once for all layers: prepare each row of x, then run tiles over the panels.

An output is always summed by one thread in one order, so neither the thread count nor the other rows change its bits.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from . import jit
from .codes import PANEL
from .jit import at, call, copy, free, malloc, stack
from .threads import parallel_for, worthwhile
from .tiles import CACHE_LINE, SMALLEST_STEP_EXPONENT, SPAN, TILE_ROWS, Variant

# A layout in numbers. Sections are offsets into the packed buffer, or -1; `*_stride` is bytes from panel to panel.
# `panels` and `width`, that of a result, are those of one expert. A panel gives `panel_width` columns of it.
PLAN = jit.record(
    "inputs columns panels width panel_width gather gather_bytes factors bias row_bytes segment_count segments "
    "team normalise finish prepare_rows multiply_panels"
)
SEGMENT = jit.record(
    "spans span_count span_bytes prepared prepare multiply_row multiply_tile "
    "codes codes_stride strand_stride scales scales_stride zeros zeros_stride"
)
# `sources` and `experts` are 0, or list for each row its place in x and its expert.
JOB = jit.record("plan weights x dtype sources rows experts out out_dtype prepared staging preparers run_rows tasks")
SPAN_BYTES, SEGMENT_BYTES, JOB_BYTES = SPAN.itemsize, SEGMENT.itemsize, JOB.itemsize

# A prepared row starts with the two floats of `rows.normalise`. Each segment then has the count of its refined spans,
# room to list them, its prepared spans, and room for as many again.
ROW_HEADER_BYTES = COUNT_BYTES = 16
SUMS_BYTES = 4 * PANEL
TILE_SUMS_BYTES = TILE_ROWS * SUMS_BYTES

SMALLEST_STEP = 2.0**SMALLEST_STEP_EXPONENT
CHUNK_BYTES = 4 << 20  # of prepared rows at a time; about half of it is touched
ROW_TASKS, TILE_TASKS = 3, 8  # for each thread; a task starts with cold streams, which matters most to single rows
LEAST_PARALLEL_INPUTS = 1 << 14

# Rounding noise allowed in x, relative to the geometric mean of its magnitudes (about 0.4 of a Gaussian's deviation).
NOISE_LIMITS = (1e-3, 4e-3, 1e-3)  # by `rows.DTYPES`


@dataclass(frozen=True)
class Program:
    """A layout's compiled kernels. The plan points into the other arrays, so hold all of this while it runs."""

    run: Callable[..., int]
    plan_address: int
    plan: np.ndarray
    segments: np.ndarray
    spans: list[np.ndarray]
    variants: list[Variant]


def prepared_bytes(span_count: int, span_bytes: int) -> int:
    return COUNT_BYTES + span_count * (SPAN_BYTES + 2 * span_bytes)


@jit.helper
def _list_coarse_spans(segment: Any, prepared: int, allowed_noise: float, listing: int) -> int:
    """Lists the spans with the largest steps, until the rest are fine enough. Returns how many.

    An outlier makes its span's step coarse for its neighbours, which shows wherever its own weight is small.
    """
    limit = np.inf
    while True:
        variance, inputs, largest = 0.0, 0, 0.0
        for index in range(segment.span_count):
            step = np.float64(at(prepared + index * segment.span_bytes, np.float32)[0])
            # A span of zeros has no noise, and no signal to hide noise in.
            size = at(segment.spans + index * SPAN_BYTES, SPAN).blocks if step > SMALLEST_STEP else 0
            inputs += size
            if step < limit:
                variance += size * step * step
                largest = step if step > largest else largest
        if variance <= 12 * inputs * allowed_noise * allowed_noise:
            break
        limit = largest

    count = 0
    if limit < np.inf:
        for index in range(segment.span_count):
            if at(prepared + index * segment.span_bytes, np.float32)[0] >= limit:
                copy(listing + count * SPAN_BYTES, segment.spans + index * SPAN_BYTES, SPAN_BYTES)
                count += 1
    return count


@jit.helper
def stage_row(plan: Any, weights: int, expert: int, x: int, row: int, dtype: int, staging: int, summary: int) -> int:
    """Normalises a row of x and puts it in the packed order, using 8 bytes of `staging` a column. Returns where."""
    item_bytes, padded, spare = 2 if dtype else 4, (plan.inputs + 31) & -32, staging + 4 * plan.columns
    x += row * plan.inputs * item_bytes
    if padded > plan.inputs:
        copy(spare, x, plan.inputs * item_bytes)
        for byte in range(plan.inputs * item_bytes, padded * item_bytes):
            at(spare, np.uint8)[byte] = 0
        x = spare
    call(plan.normalise, (x, dtype, padded, staging, summary))
    natural, gathered = at(staging, np.float32), at(spare, np.float32)
    if plan.gather < 0:
        for column in range(padded, plan.columns):
            natural[column] = 0
        return staging
    sources = at(weights + plan.gather + expert * plan.gather_bytes, np.int32)
    for column in range(plan.columns):
        gathered[column] = natural[sources[column]] if sources[column] >= 0 else np.float32(0)
    return spare


@jit.helper
def finish_row(plan: Any, weights: int, panel: int, sums: int, summary: int, out: int, row: int, dtype: int) -> None:
    """Panels count through all experts."""
    item_bytes, column, ragged = 2 if dtype else 4, panel * plan.panel_width, stack(SUMS_BYTES)
    if panel >= plan.panels:
        column = panel % plan.panels * plan.panel_width
    factors = weights + plan.factors + panel * SUMS_BYTES
    bias = weights + plan.bias + panel * SUMS_BYTES if plan.bias >= 0 else 0
    out += (row * plan.width + column) * item_bytes
    whole = column + plan.panel_width <= plan.width
    call(plan.finish, (sums, summary, factors, bias, out if whole else ragged, dtype))
    if not whole:
        copy(out, ragged, (plan.width - column) * item_bytes)


@jit.helper
def _expert(job: Any, row: int) -> int:
    return at(job.experts, np.int64)[row] if job.experts else 0


def prepare_rows(address: int, task: int) -> int:
    job = at(address, JOB)
    plan = at(job.plan, PLAN)
    for row in range(job.rows * task // job.preparers, job.rows * (task + 1) // job.preparers):
        summary, staging = job.prepared + row * plan.row_bytes, job.staging + task * 8 * plan.columns
        source = at(job.sources, np.int64)[row] if job.sources else row
        values = stage_row(plan, job.weights, _expert(job, row), job.x, source, job.dtype, staging, summary)
        allowed_noise = NOISE_LIMITS[job.dtype] * at(summary, np.float32)[1]
        for index in range(plan.segment_count):
            segment = at(plan.segments + index * SEGMENT_BYTES, SEGMENT)
            listing = summary + segment.prepared + COUNT_BYTES
            prepared = listing + segment.span_count * SPAN_BYTES
            call(segment.prepare, (segment.spans, segment.span_count, values, prepared, segment.span_bytes))
            count = _list_coarse_spans(segment, prepared, allowed_noise, listing)
            at(listing - COUNT_BYTES, np.int64)[0] = count
            if count:
                # What rounding lost in these spans goes through the same kernels a second time.
                refined = prepared + segment.span_count * segment.span_bytes
                call(segment.prepare, (listing, count, values, refined, segment.span_bytes))
    return 0


@jit.helper
def panel_streams(segment: Any, weights: int, panel: int) -> tuple[int, int, int, int]:
    return (
        weights + segment.codes + panel * segment.codes_stride,
        segment.strand_stride,
        weights + segment.scales + panel * segment.scales_stride,
        weights + segment.zeros + panel * segment.zeros_stride,
    )


@jit.helper
def _add_segment(plan: Any, segment: Any, weights: int, panel: int, summary: int, height: int, sums: int) -> None:
    rest = (segment.span_bytes, plan.row_bytes, *panel_streams(segment, weights, panel))
    listing = summary + segment.prepared + COUNT_BYTES
    prepared = listing + segment.span_count * SPAN_BYTES
    multiply = segment.multiply_row if height == 1 else segment.multiply_tile
    call(multiply, (segment.spans, segment.span_count, prepared, *rest, sums))
    refined = prepared + segment.span_count * segment.span_bytes
    for row in range(height):
        offset = row * plan.row_bytes
        count = at(listing + offset - COUNT_BYTES, np.int64)[0]
        if count:
            call(segment.multiply_row, (listing + offset, count, refined + offset, *rest, sums + row * SUMS_BYTES))


@jit.helper
def _multiply_panel(job: Any, plan: Any, panel: int, row: int, end: int, sums: int) -> None:
    while row < end:
        height = TILE_ROWS if row + TILE_ROWS <= end else 1
        for index in range(plan.segment_count):
            segment = at(plan.segments + index * SEGMENT_BYTES, SEGMENT)
            _add_segment(plan, segment, job.weights, panel, job.prepared + row * plan.row_bytes, height, sums)
        for offset in range(height):
            summary = job.prepared + row * plan.row_bytes
            finish_row(plan, job.weights, panel, sums + offset * SUMS_BYTES, summary, job.out, row, job.out_dtype)
            row += 1


@jit.helper
def _cut(work: int, part: int, parts: int) -> int:
    """Where a part starts. Parts shrink towards the end, so that threads finish together."""
    return work - work * (parts - part) ** 2 // parts**2


def multiply_panels(address: int, task: int) -> int:
    """The work is runs of rows with one expert, each panel after panel. A panel goes to the task that it starts in."""
    job = at(address, JOB)
    plan, sums, first = at(job.plan, PLAN), stack(TILE_SUMS_BYTES), 0
    start, stop = _cut(job.rows * plan.panels, task, job.tasks), _cut(job.rows * plan.panels, task + 1, job.tasks)
    while first * plan.panels < stop:
        expert, rows, most = _expert(job, first), 1, min(job.run_rows, job.rows - first)
        while rows < most and _expert(job, first + rows) == expert:
            rows += 1
        before = first * plan.panels - rows + 1  # so that the divisions round up
        for panel in range(max(0, (start - before) // rows), min(plan.panels, (stop - before) // rows)):
            _multiply_panel(job, plan, expert * plan.panels + panel, first, first + rows, sums)
        first += rows
    return 0


@jit.helper
def multiply_rows(
    plan_address: int,
    weights: int,
    x: int,
    dtype: int,
    sources: int,
    rows: int,
    experts: int,
    out: int,
    out_dtype: int,
    threads: int,
) -> bool:
    """False if memory ran out."""
    address = stack(JOB_BYTES)
    plan, job = at(plan_address, PLAN), at(address, JOB)
    threads = worthwhile(plan.team, threads, rows * plan.columns * plan.panels * PANEL)
    chunk = min(rows, (CHUNK_BYTES // (plan.row_bytes * TILE_ROWS) + 1) * TILE_ROWS)
    preparers = threads if chunk > 1 and chunk * plan.columns >= LEAST_PARALLEL_INPUTS else 1
    scratch = malloc(CACHE_LINE + chunk * plan.row_bytes + preparers * 8 * plan.columns)
    if not scratch:
        return False

    job.plan, job.weights, job.dtype, job.out_dtype = plan_address, weights, dtype, out_dtype
    job.prepared, job.preparers = (scratch + CACHE_LINE - 1) & -CACHE_LINE, preparers
    job.staging = job.prepared + chunk * plan.row_bytes
    job.tasks = 1 if threads == 1 else threads * (ROW_TASKS if rows < TILE_ROWS or experts else TILE_TASKS)
    # With fewer panels than tasks, the rows are shared out too.
    job.run_rows = min(chunk, (chunk * plan.panels // (job.tasks * TILE_ROWS) + 1) * TILE_ROWS)
    for first in range(0, rows, chunk):
        job.rows, job.experts = min(chunk, rows - first), experts + 8 * first if experts else 0
        job.x = x if sources else x + first * plan.inputs * (2 if dtype else 4)
        job.sources = sources + 8 * first if sources else 0
        job.out = out + first * plan.width * (2 if out_dtype else 4)
        parallel_for(plan.team, preparers, plan.prepare_rows, address, preparers)
        parallel_for(plan.team, threads, plan.multiply_panels, address, job.tasks)
    free(scratch)
    return True


def run(plan_address: int, weights: int, x: int, out: int, rows: int, dtype: int, threads: int) -> int:
    return multiply_rows(plan_address, weights, x, dtype, 0, rows, 0, out, dtype, threads)
