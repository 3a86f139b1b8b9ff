"""Many bfloat16 rows on Intel's matrix unit: slices of a panel are decoded into cache, and multiplied as tiles.

A tile is 16 rows of 64 bytes: 16 rows of x by 32 inputs, or 16 pairs of inputs by 16 outputs, or 16 by 16 sums.
"""

import itertools
from collections.abc import Sequence

import numpy as np
import torch

from ... import bits
from . import jit, rows, targets, threads
from .codes import PANEL
from .driver import PLAN, SEGMENT, SUMS_BYTES, Program, finish_rows, panel_streams, stage_row
from .jit import at, call
from .tiles import Variant, span_field
from .vectors import I8, I16, I32, I64, VOID, Address, Code, Value, vector

LEAST_ROWS = 20  # where the tiles have paid for decoding to bfloat16

TILE_HEIGHT, TILE_WIDTH, TILE_BYTES, TILE_INPUTS = 16, 64, 1024, 32
SLICE_INPUTS = 512  # a decoded slice stays in the first-level cache
CHUNK_ROWS, GROUP_PANELS = 256, 8  # a chunk's slice of x and its sums for a group stay in the second-level cache
DECODED_BYTES = 2 * PANEL * SLICE_INPUTS + TILE_WIDTH  # the last line takes what is to be discarded
BFLOAT16 = rows.DTYPES.index(torch.bfloat16)

SLICE = jit.record("segment decode spans span_count column inputs")
SLICE_BYTES = SLICE.itemsize
JOB = jit.record(
    "plan slices slice_count narrow products weights tasks x out rows tiles factors scratch task_bytes sums_bytes"
)


def serves(target: targets.Target) -> bool:
    """The last check asks the operating system for the use of the tiles."""
    present = targets.cpu_features() >= {"amx-tile", "amx-bf16", "avx512bf16"}
    return target.name == "avx512" and present and torch.cpu._init_amx()


class Unit:
    """The instructions, on eight tile registers."""

    def __init__(self, code: Code) -> None:
        self.code = code

    def _emit(self, name: str, tiles: Sequence[int], *arguments: Value | Address) -> None:
        self.code.call(f"x86.{name}", VOID, *(self.code.constant(I8, [tile]) for tile in tiles), *arguments)

    def start(self) -> None:
        palette, widths, heights = [1] + [0] * 15, [TILE_WIDTH, 0] * 8 + [0] * 16, [TILE_HEIGHT] * 8 + [0] * 8
        shapes = self.code.stack(64)
        shapes.store(self.code.constant(I8, palette + widths + heights))
        self._emit("ldtilecfg", [], shapes)

    def end(self) -> None:
        self._emit("tilerelease", [])

    def load(self, tile: int, source: Address, stride: int, passing: bool = False) -> None:
        """Data that is `passing` does not displace the first-level cache."""
        self._emit("tileloaddt164" if passing else "tileloadd64", [tile], source, self.code.constant(I64, [stride]))

    def store(self, tile: int, destination: Address, stride: int) -> None:
        self._emit("tilestored64", [tile], destination, self.code.constant(I64, [stride]))

    def multiply_add(self, sums: int, x: int, weights: int) -> None:
        self._emit("tdpbf16ps", [sums, x, weights])

    def round_pairs(self, first: Value, second: Value) -> Value:
        """Each lane gets both vectors' values as bfloat16."""
        halves = self.code.call("x86.avx512bf16.cvtne2ps2bf16.512", vector(I16, 32), second, first)
        return halves.pick(lane // 2 + 16 * (lane % 2) for lane in range(32))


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
    """Adds blocks of 32 rows times a slice to their sums, with two tiles of each operand in registers."""
    tiles, corners = unit(code), list(itertools.product(range(2), range(2)))
    tiles.start()
    with code.loop(blocks) as block:
        block_sums = sums.address() + block * (2 * TILE_HEIGHT * SUMS_BYTES)
        places = [block_sums + (down * TILE_HEIGHT * SUMS_BYTES + across * TILE_WIDTH) for down, across in corners]
        for tile, place in enumerate(places):
            tiles.load(tile, place, SUMS_BYTES, passing=True)
        with code.loop(steps) as step:
            for tile, (down, across) in enumerate(corners):
                if across == 0:
                    source = x.address() + (block * 2 + down) * x_stride + step * TILE_BYTES
                    tiles.load(4 + down, source, TILE_WIDTH, passing=True)
                if down == 0:
                    tiles.load(6 + across, weights.address() + (step * 2 + across) * TILE_BYTES, TILE_WIDTH)
                tiles.multiply_add(tile, 4 + down, 6 + across)
        for tile, place in enumerate(places):
            tiles.store(tile, place, SUMS_BYTES)
    tiles.end()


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
    panels, blocks = plan.panels, (job.rows + 2 * TILE_HEIGHT - 1) // (2 * TILE_HEIGHT)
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
    """Cuts a layout's spans into slices, each a multiple of 32 inputs, and runs them."""

    def __init__(self, program: Program) -> None:
        self.program, self.columns, found = program, int(program.plan["columns"][0]), []
        for index, (spans, variant) in enumerate(zip(program.spans, program.variants, strict=True)):
            source = (program.segments[index:].ctypes.data, jit.native(decode, Unit, variant).address)
            per_slice = SLICE_INPUTS // (variant.small_group or int(spans["blocks"].max()) * variant.block)
            for taken in np.split(spans, range(per_slice, len(spans), per_slice)):
                start, end = taken["column"][0], taken["column"][-1] + taken["blocks"][-1] * variant.block
                found.append((*source, taken.ctypes.data, len(taken), start, end - start))
        self.slices = np.array(found, SLICE)
        kernels = (jit.native(narrow).address, jit.native(products, Unit).address)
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
