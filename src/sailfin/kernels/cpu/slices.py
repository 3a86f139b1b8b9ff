"""Many bfloat16 rows: slices of a panel are decoded to bfloat16 in cache, and multiplied by one of `units.py`."""

from typing import Any

import numpy as np
import torch

from ... import bits
from . import jit, rows, threads
from .codes import PANEL
from .driver import PLAN, SEGMENT, SUMS_BYTES, Program, finish_rows, panel_streams, stage_row
from .jit import at, call
from .spans import Variant, span_field
from .units import TILE_BYTES, TILE_HEIGHT, TILE_INPUTS, TILE_WIDTH, Unit
from .vectors import I16, I32, I64, Code, Value

SLICE_INPUTS = 512  # a decoded slice stays in the first-level cache
CHUNK_ROWS, GROUP_PANELS = 256, 8  # a chunk's slice of x and its sums for a group stay in the second-level cache
DECODED_BYTES = 2 * PANEL * SLICE_INPUTS + TILE_WIDTH  # the last line takes what is to be discarded
BFLOAT16 = rows.DTYPES.index(torch.bfloat16)

SLICE = jit.record("segment decode spans span_count column inputs")
SLICE_BYTES = SLICE.itemsize
JOB = jit.record(
    "plan slices slice_count narrow products block_rows "
    "weights tasks x out rows tiles factors scratch task_bytes sums_bytes"
)


def narrow(code: Code, row: Value, inputs: Value, tiles: Value) -> None:
    """Writes a normalised row, which came from bfloat16 and so is exact in it, into its place in each tile of x."""
    with code.loop(inputs // TILE_INPUTS) as step:
        values = (row.address() + step * (4 * TILE_INPUTS)).load(I32, TILE_INPUTS)
        (tiles.address() + step * TILE_BYTES).store((values >> 16).to(I16))


def decode(
    unit: type[Unit],
    variant: Variant,
    code: Code,
    spans: Value,
    count: Value,
    codes: Value,
    strand_stride: Value,
    scales: Value,
    zeros: Value,
    tiles: Value,
) -> None:
    """Writes a slice's spans as tiles of weights, two for each 32 inputs."""
    start = span_field(spans, count.like(0), "column").to(I64)
    with variant.walk(code, spans, count, codes, strand_stride, scales, zeros) as (column, first, weights):
        pair = column - start >> 1
        place = (pair >> 4) * (2 * TILE_BYTES) + (pair & 15) * TILE_WIDTH + (first >> 4) * TILE_BYTES
        waiting: dict[int, Value] = {}
        for index, values, wanted in weights:
            waiting[index] = values
            if index ^ 1 in waiting:
                offset = (place + index // 2 * TILE_WIDTH).where(wanted, DECODED_BYTES - TILE_WIDTH)
                (tiles.address() + offset).store(unit(code).round_pairs(waiting[index & ~1], waiting[index | 1]))


def products(
    unit: type[Unit], code: Code, x: Value, x_stride: Value, blocks: Value, weights: Value, steps: Value, sums: Value
) -> None:
    unit(code).add_products(x, x_stride, blocks, weights, steps, sums)


def _prepare_tiles(address: int, task: int) -> int:
    job = at(address, JOB)
    plan, staging = at(job.plan, PLAN), job.scratch + task * job.task_bytes + job.sums_bytes
    for row in range(job.rows * task // job.tasks, job.rows * (task + 1) // job.tasks):
        values = stage_row(plan, job.weights, 0, job.x, row, BFLOAT16, staging, job.factors + 8 * row)
        place = row // TILE_HEIGHT * TILE_HEIGHT * 2 * plan.columns + row % TILE_HEIGHT * TILE_WIDTH
        call(job.narrow, (values, plan.columns, job.tiles + place))
    return 0


def _multiply_tiles(address: int, task: int) -> int:
    job = at(address, JOB)
    plan, sums = at(job.plan, PLAN), job.scratch + task * job.task_bytes
    decoded, panel_sums = sums + job.sums_bytes, job.sums_bytes // GROUP_PANELS
    panels, blocks = plan.panels, (job.rows + job.block_rows - 1) // job.block_rows
    for index in range(job.sums_bytes // 8):
        at(sums, np.int64)[index] = 0
    end = panels * (task + 1) // job.tasks
    for group in range(panels * task // job.tasks, end, GROUP_PANELS):
        members = min(GROUP_PANELS, end - group)
        for index in range(job.slice_count):
            piece = at(job.slices + index * SLICE_BYTES, SLICE)
            x = (job.tiles + piece.column // TILE_INPUTS * TILE_BYTES, TILE_HEIGHT * 2 * plan.columns, blocks)
            for member in range(members):
                streams = panel_streams(at(piece.segment, SEGMENT), job.weights, group + member)
                call(piece.decode, (piece.spans, piece.span_count, *streams, decoded))
                call(job.products, (*x, decoded, piece.inputs // TILE_INPUTS, sums + member * panel_sums))
        for member in range(members):
            source = (sums + member * panel_sums, job.rows, job.factors, 8)
            finish_rows(plan, job.weights, 0, group + member, *source, job.out, BFLOAT16)
    return 0


class Multiplier:
    """Cuts a layout's spans into slices, each a multiple of 32 inputs, and runs them on a class of `Unit`."""

    def __init__(self, program: Program, unit: Any) -> None:
        self.program, self.columns, found = program, int(program.plan["columns"][0]), []
        for index, (spans, variant) in enumerate(zip(program.spans, program.variants, strict=True)):
            source = (program.segments[index:].ctypes.data, jit.native(decode, unit, variant).address)
            per_slice = SLICE_INPUTS // (variant.small_group or int(spans["blocks"].max()) * variant.block)
            for taken in np.split(spans, range(per_slice, len(spans), per_slice)):
                start, end = taken["column"][0], taken["column"][-1] + taken["blocks"][-1] * variant.block
                found.append((*source, taken.ctypes.data, len(taken), start, end - start))
        self.slices = np.array(found, SLICE)
        kernels = (jit.native(narrow).address, jit.native(products, unit).address, unit.BLOCK_ROWS)
        self.constants = (program.plan_address, self.slices.ctypes.data, len(self.slices), *kernels)

    def multiply(self, buffer: torch.Tensor, x: torch.Tensor, out: torch.Tensor) -> None:
        """x and `out` are contiguous bfloat16 matrices."""
        (count, inputs), outputs = x.shape, out.shape[1]
        tasks = min(torch.get_num_threads(), int(self.program.plan["panels"][0]))
        height = bits.round_up(min(count, CHUNK_ROWS), 2 * TILE_HEIGHT)
        sums_bytes = GROUP_PANELS * height * SUMS_BYTES
        task_bytes = sums_bytes + max(DECODED_BYTES, 8 * self.columns)  # first to stage rows, and then for a slice
        tiles, factors = x.new_empty(height, self.columns), x.new_empty(height, 4)
        scratch = buffer.new_empty(tasks, task_bytes)
        memory = (tiles.data_ptr(), factors.data_ptr(), scratch.data_ptr(), task_bytes, sums_bytes)
        for first in range(0, count, CHUNK_ROWS):
            chunk = (
                x.data_ptr() + 2 * first * inputs,
                out.data_ptr() + 2 * first * outputs,
                min(CHUNK_ROWS, count - first),
            )
            job = np.array([(*self.constants, buffer.data_ptr(), tasks, *chunk, *memory)], JOB)
            threads.run_tasks(_prepare_tiles, job, tasks)
            threads.run_tasks(_multiply_tiles, job, tasks)
