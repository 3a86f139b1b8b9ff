"""The outer loops, compiled once for all layers: one parallel loop prepares each row of x and runs tiles over panels.

An output is always summed by one thread in one order, so neither the thread count nor the other rows change its bits.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from . import jit
from .codes import PANEL
from .jit import at, call, claim, copy, free, malloc, observe, prefetch, stack
from .spans import MEASURE, ROUND, SPAN, Variant
from .threads import give_way, parallel_for, worthwhile
from .tiles import TILE_ROWS
from .vectors import CACHE_LINE

# A layout in numbers. Sections are offsets into the packed buffer, or -1; `*_stride` is bytes from panel to panel.
# `panels` and `width`, that of a result, are those of one expert. A panel gives `panel_width` columns of it.
PLAN = jit.record(
    "inputs columns panels width panel_width gather gather_bytes factors bias row_bytes segment_count segments "
    "tile_rows run_rows team normalise finish prepare_rows multiply_panels"
)
SEGMENT = jit.record(
    "inputs spans span_count span_bytes prepared triples prepare multiply_row multiply_tile "
    "codes codes_stride strands strand_stride scales scales_stride zeros zeros_stride"
)
# `sources` and `experts` are 0, or list for each row its place in x and its expert. `tasks` is for each thread.
# `taken` and `done` point to counts of the preparers' shares of the rows.
JOB = jit.record(
    "plan weights x dtype sources rows experts out out_dtype precision prepared staging preparers taken done run_rows "
    "threads tasks"
)
SPAN_BYTES, SEGMENT_BYTES, JOB_BYTES = SPAN.itemsize, SEGMENT.itemsize, JOB.itemsize

# A prepared row starts with the two floats of `rows.normalise`. Each segment then has the count of its refined spans,
# room to list them, its prepared spans, and room for as many again.
ROW_HEADER_BYTES = COUNT_BYTES = 16
SUMS_BYTES = 4 * PANEL
BATCH_BYTES = 16 * SUMS_BYTES

CHUNK_BYTES = 4 << 20  # of prepared rows at a time; about half of it is touched
RUN_BYTES = 1 << 20  # of prepared rows that meet each panel in turn; their half stays in the second-level cache
TASK_WORK, MOST_TASKS = 100_000, 64  # about the multiply-adds in a thread's last task, and its most tasks
LEAST_PANELS = 8  # for each thread; with fewer, the rows are shared out too
LEAST_PARALLEL_INPUTS = 1 << 12
EARLY_STEP, MOST_EARLY_BYTES = 1024, 1 << 19  # of codes that a thread fetches while it waits for x

# Rounding noise allowed in x, relative to the norm from `rows.normalise`, which is at most 0.53 of the true one.
NOISE_LIMITS = (8e-4, 3e-3, 8e-4)  # by `rows.DTYPES`
EXPECTED_SHARE = 0.92  # of the allowed noise that triples plan to use, since what they do lose varies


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
def _list_noisy_spans(segment: Any, prepared: int, allowed: float, listing: int) -> int:
    """Lists the spans that lost the most, until the squared loss of the rest is allowed. Returns how many.

    An outlier coarsens its neighbours, which shows wherever its own weight is small.
    """
    count = 0
    while True:
        total, largest = 0.0, 0.0
        for index in range(segment.span_count):
            loss = at(prepared + index * segment.span_bytes, np.float32)[0]
            total, largest = total + loss, max(largest, loss)
        if total <= allowed:
            return count
        for index in range(segment.span_count):
            noise = at(prepared + index * segment.span_bytes, np.float32)
            loss = noise[0]
            if 2 * loss >= largest and total > allowed:
                copy(listing + count * SPAN_BYTES, segment.spans + index * SPAN_BYTES, SPAN_BYTES)
                count, total, noise[0] = count + 1, total - loss, 0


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
def finish_rows(
    plan: Any,
    weights: int,
    expert: int,
    panel: int,
    sums: int,
    count: int,
    summaries: int,
    summary_stride: int,
    out: int,
    dtype: int,
) -> None:
    """Writes one panel's columns of `count` rows of the result, which start at `out`."""
    item_bytes, column, entry = 2 if dtype else 4, panel * plan.panel_width, (expert * plan.panels + panel) * SUMS_BYTES
    tables = (weights + plan.factors + entry, weights + plan.bias + entry if plan.bias >= 0 else 0)
    out, out_stride = out + column * item_bytes, plan.width * item_bytes
    if column + plan.panel_width <= plan.width:
        call(plan.finish, (sums, count, summaries, summary_stride, *tables, out, out_stride, dtype))
        return
    ragged = stack(SUMS_BYTES)
    for row in range(count):
        call(plan.finish, (sums + row * SUMS_BYTES, 1, summaries + row * summary_stride, 0, *tables, ragged, 0, dtype))
        copy(out + row * out_stride, ragged, (plan.width - column) * item_bytes)


@jit.helper
def _expert(job: Any, row: int) -> int:
    return at(job.experts, np.int64)[row] if job.experts else 0


@jit.helper
def _prepare_segment(segment: Any, values: int, listing: int, allowed: float) -> None:
    prepared = listing + segment.span_count * SPAN_BYTES
    spans = (segment.spans, segment.span_count, values, prepared, segment.span_bytes)
    call(segment.prepare, (*spans, MEASURE))
    if segment.triples:
        _list_noisy_spans(segment, prepared, allowed * EXPECTED_SHARE, listing)
    call(segment.prepare, (*spans, ROUND))
    count = _list_noisy_spans(segment, prepared, allowed, listing)
    at(listing - COUNT_BYTES, np.int64)[0] = count
    if count:
        # What rounding lost in these spans goes through the same kernels a second time.
        refined = prepared + segment.span_count * segment.span_bytes
        call(segment.prepare, (listing, count, values, refined, segment.span_bytes, MEASURE | ROUND))


def prepare_rows(address: int, task: int) -> int:
    job = at(address, JOB)
    plan = at(job.plan, PLAN)
    for row in range(job.rows * task // job.preparers, job.rows * (task + 1) // job.preparers):
        summary, staging = job.prepared + row * plan.row_bytes, job.staging + task * 8 * plan.columns
        source = at(job.sources, np.int64)[row] if job.sources else row
        values = stage_row(plan, job.weights, _expert(job, row), job.x, source, job.dtype, staging, summary)
        allowed = NOISE_LIMITS[job.precision] ** 2 * at(summary, np.float32)[1] / plan.columns
        for index in range(plan.segment_count):
            segment = at(plan.segments + index * SEGMENT_BYTES, SEGMENT)
            _prepare_segment(segment, values, summary + segment.prepared + COUNT_BYTES, allowed * segment.inputs)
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
def _fetch(start: int, size: int) -> None:
    for line in range(start, start + size, CACHE_LINE):
        prefetch(line)


@jit.helper
def _multiply_batch(job: Any, plan: Any, expert: int, first: int, count: int, row: int, end: int, sums: int) -> None:
    """Some panels, whose results are written together: a trickle of them would keep interrupting the weights."""
    stacked, item_bytes = expert * plan.panels + first, 2 if job.out_dtype else 4
    for table in (plan.factors, plan.bias):
        if table >= 0:
            _fetch(job.weights + table + stacked * SUMS_BYTES, count * SUMS_BYTES)
    while row < end:
        height, summary = plan.tile_rows if row + plan.tile_rows <= end else 1, job.prepared + row * plan.row_bytes
        for member in range(count):
            for index in range(plan.segment_count):
                segment, place = at(plan.segments + index * SEGMENT_BYTES, SEGMENT), sums + member * height * SUMS_BYTES
                _add_segment(plan, segment, job.weights, stacked + member, summary, height, place)
        out = job.out + row * plan.width * item_bytes
        for member in range(count):
            source = (sums + member * height * SUMS_BYTES, height, summary, plan.row_bytes)
            finish_rows(plan, job.weights, expert, first + member, *source, out, job.out_dtype)
        row += height
        # The next tile's rows of the result lie too far apart for the CPU to foresee.
        panel_bytes = plan.panel_width * item_bytes
        for ahead in range(row, min(row + height, end)):
            _fetch(job.out + ahead * plan.width * item_bytes + first * panel_bytes, panel_bytes)


@jit.helper
def _await_rows(address: int, panel: int) -> None:
    """Prepares the rows that no thread has taken. Until the others are done, keeps memory busy from this panel on."""
    job = at(address, JOB)
    plan, taken, done = at(job.plan, PLAN), job.taken, job.done
    while observe(taken) < job.preparers:
        share = claim(taken)
        if share < job.preparers:
            call(plan.prepare_rows, (address, share))
            claim(done)
    segment, offset = at(plan.segments, SEGMENT), 0
    codes, strand_stride, scales, zeros = panel_streams(segment, job.weights, panel)
    while observe(done) < job.preparers:
        if offset * segment.strands >= MOST_EARLY_BYTES:
            give_way(plan.team)
            continue
        for strand in range(segment.strands):
            _fetch(codes + strand * strand_stride + offset, EARLY_STEP)
        for table, stride in ((scales, segment.scales_stride), (zeros, segment.zeros_stride)):
            _fetch(table + offset * stride // segment.codes_stride, EARLY_STEP * stride // segment.codes_stride)
        offset += EARLY_STEP


@jit.helper
def _task_start(job: Any, total: int, task: int) -> int:
    """A thread's tasks shrink steadily, so that few of them suffice and the threads still end together."""
    share, left, whole = task // job.tasks, job.tasks - task % job.tasks, job.tasks * job.tasks
    return total * ((share + 1) * whole - left * left) // (job.threads * whole)


def multiply_panels(address: int, task: int) -> int:
    """The work is runs of rows with one expert, each panel after panel. A panel goes to the task that it starts in."""
    job = at(address, JOB)
    plan, sums, first = at(job.plan, PLAN), stack(BATCH_BYTES), 0
    start, stop = _task_start(job, job.rows * plan.panels, task), _task_start(job, job.rows * plan.panels, task + 1)
    while first * plan.panels < stop:
        expert, rows, most = _expert(job, first), 1, min(job.run_rows, job.rows - first)
        while rows < most and _expert(job, first + rows) == expert:
            rows += 1
        before = first * plan.panels - rows + 1  # so that the divisions round up
        # With more than one tile, a panel has to stay in cache until the last.
        batch = BATCH_BYTES // (rows * SUMS_BYTES) if rows == 1 or rows == plan.tile_rows else 1
        end = min(plan.panels, (stop - before) // rows)
        for panel in range(max(0, (start - before) // rows), end, batch):
            if observe(job.done) < job.preparers:
                _await_rows(address, expert * plan.panels + panel)
            _multiply_batch(job, plan, expert, panel, min(batch, end - panel), first, first + rows, sums)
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
    precision: int,
    threads: int,
) -> bool:
    """`precision` is the dtype whose error limit holds. False if memory ran out."""
    address = stack(JOB_BYTES)
    plan, job = at(plan_address, PLAN), at(address, JOB)
    chunk = min(rows, (CHUNK_BYTES // (plan.row_bytes * TILE_ROWS) + 1) * TILE_ROWS)
    work = chunk * plan.columns * plan.panels * PANEL
    threads = worthwhile(plan.team, threads, work)
    preparers = threads if chunk > 1 and chunk * plan.columns >= LEAST_PARALLEL_INPUTS else 1
    scratch = malloc(2 * CACHE_LINE + chunk * plan.row_bytes + preparers * 8 * plan.columns)
    if not scratch:
        return False

    job.plan, job.weights, job.dtype, job.out_dtype = plan_address, weights, dtype, out_dtype
    job.taken, job.preparers, job.precision = (scratch + CACHE_LINE - 1) & -CACHE_LINE, preparers, precision
    job.done, job.prepared, job.threads = job.taken + 8, job.taken + CACHE_LINE, threads
    job.staging = job.prepared + chunk * plan.row_bytes
    job.tasks = 1 if threads == 1 else min(int(np.sqrt(work // (threads * TASK_WORK))) + 1, MOST_TASKS)
    job.run_rows = min(plan.run_rows, (chunk * plan.panels // (threads * LEAST_PANELS * TILE_ROWS) + 1) * TILE_ROWS)
    for first in range(0, rows, chunk):
        job.rows, job.experts = min(chunk, rows - first), experts + 8 * first if experts else 0
        job.x = x if sources else x + first * plan.inputs * (2 if dtype else 4)
        job.sources = sources + 8 * first if sources else 0
        job.out = out + first * plan.width * (2 if out_dtype else 4)
        at(job.taken, np.int64)[0] = at(job.done, np.int64)[0] = 0
        parallel_for(plan.team, threads, plan.multiply_panels, address, threads * job.tasks)
    free(scratch)
    return True


def run(plan_address: int, weights: int, x: int, out: int, rows: int, dtype: int, threads: int) -> int:
    return multiply_rows(plan_address, weights, x, dtype, 0, rows, 0, out, dtype, dtype, threads)
