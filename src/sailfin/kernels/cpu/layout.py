"""A weight as the CPU kernels read it: one buffer of sections, each a stream that runs panel after panel."""

import contextlib
import math
import mmap
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import get_num_threads

from ... import bits
from ...errors import KernelError
from .. import eight_bit
from ..segments import Mode, Segment, Segmented
from . import dense, driver, experts, jit, rounding, rows, slices, tables, targets, threads, tiles, units
from .codes import PANEL, Coding
from .driver import Program
from .spans import HEADER_BYTES, LONGEST_SPAN, SPAN, Variant
from .tables import Table
from .tiles import TILE_ROWS
from .vectors import CACHE_LINE

HUGE_PAGE = 2 << 20
MOST_COLUMNS = 1 << 23  # the kernels' offsets and sums of exponents have 32 bits
LEAST_SHORT_FORM_OUTPUTS = 256  # where the faster products have paid for turning x into ratios or triples

_DTYPE_INDEX = {dtype: index for index, dtype in enumerate(rows.DTYPES)}
_NO_MEMORY = "no memory for the CPU kernel's copy of x"


@dataclass(frozen=True)
class Part:
    """One segment."""

    variant: Variant
    inputs: int
    group_size: int
    float_zeros: bool

    @property
    def groups(self) -> int:
        return bits.ceil_div(self.inputs, self.group_size)

    @property
    def tables(self) -> dict[str, Table]:
        return {name: table for name in ("scales", "zeros") if (table := getattr(self.variant, name))}

    def panel_bytes(self) -> dict[str, int]:
        sizes = {name: self.groups * table.row_bytes for name, table in self.tables.items()}
        return sizes | {"codes": PANEL * self.inputs * self.variant.coding.scalar.bits // 8}

    def spans(self, first_column: int, block: int) -> np.ndarray:
        found = []
        for group, start in enumerate(range(0, self.inputs, self.group_size)):
            end = min(start + self.group_size, self.inputs)
            for column in range(start - start % block, end, LONGEST_SPAN):
                blocks = bits.ceil_div(min(LONGEST_SPAN, end - column), block)
                found.append((first_column + column, self.variant.coding.strand_bytes(column), group, blocks))
        return np.array(found, SPAN)


@dataclass(frozen=True)
class Layout:
    outputs: int
    inputs: int
    parts: tuple[Part, ...]
    orders: int  # of the inputs: none for their own, one, or one for each expert
    has_bias: bool
    mode: Mode
    experts: int

    @property
    def panels(self) -> int:
        """Of all experts."""
        return bits.ceil_div(self.outputs, PANEL) * max(self.experts, 1)

    @property
    def columns(self) -> int:
        return sum(part.inputs for part in self.parts)

    @property
    def _variants(self) -> list[Variant]:
        return [part.variant for part in self.parts]

    @cached_property
    def sections(self) -> dict[str, slice]:
        """Decoders read a byte to either side of the codes, so codes come neither first nor last."""
        sizes = {"gather": 4 * self.columns * self.orders, "bias": 4 * PANEL * self.panels * self.has_bias}
        for index, part in enumerate(self.parts):
            sizes |= {f"{name}{index}": self.panels * size for name, size in part.panel_bytes().items()}
        sizes["factors"] = 4 * PANEL * self.panels
        sections, end = {}, 0
        for name, size in sizes.items():
            if size:
                start = bits.round_up(max(end, name.startswith("codes")), CACHE_LINE)
                end = start + size
                sections[name] = slice(start, end)
        return sections

    def multiply(self, buffer: torch.Tensor, x: torch.Tensor, out: torch.Tensor, rows: int) -> None:
        x, dtype = x.contiguous(), _DTYPE_INDEX[x.dtype]
        if rows > TILE_ROWS and self._multiply_many(buffer, x, out, rows):
            return
        program = self._programs.get(rows) or self._program(rows)
        if not program.run(
            program.plan_address, buffer.data_ptr(), x.data_ptr(), out.data_ptr(), rows, dtype, get_num_threads()
        ):
            raise MemoryError(_NO_MEMORY)

    def _multiply_many(self, buffer: torch.Tensor, x: torch.Tensor, out: torch.Tensor, rows: int) -> bool:
        """False where the tiles are the way for this many rows."""
        if eight_bit.applies(self.mode, rows, self.inputs):
            eight_bit.multiply(self.unpack(buffer), x, out)
        elif self.mode.batch_invariant:
            return False
        elif x.dtype == torch.bfloat16 and rows >= self._least_sliced_rows:
            self._sliced.multiply(buffer, x.view(rows, -1), out.view(rows, -1))
        elif rows >= dense.LEAST_ROWS and dense.is_faster(self._variants):
            self._multiply_densely(buffer, x.view(rows, -1), out.view(rows, -1))
        else:
            return False
        return True

    def multiply_experts(
        self,
        buffer: torch.Tensor,
        down: "Layout",
        down_buffer: torch.Tensor,
        x: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
        out: torch.Tensor,
    ) -> None:
        first, second = self._program(TILE_ROWS), down._program(TILE_ROWS)
        ids, weights = ids.long(), weights.float()
        totals = out.zero_() if out.dtype == torch.float32 else torch.zeros_like(out, dtype=torch.float32)
        stacks = (first.plan_address, buffer.data_ptr(), second.plan_address, down_buffer.data_ptr())
        choices = (ids.data_ptr(), weights.data_ptr(), ids.numel(), ids.shape[1])
        source = (jit.task(experts.add_results).address, self.experts, x.data_ptr(), _DTYPE_INDEX[x.dtype])
        if not jit.entry(experts.run)(*stacks, *source, *choices, totals.data_ptr(), get_num_threads()):
            raise MemoryError(_NO_MEMORY)
        if totals is not out:
            out.copy_(totals)

    def _multiply_densely(self, buffer: torch.Tensor, x: torch.Tensor, out: torch.Tensor) -> None:
        if self.orders:
            places = self._vector(buffer, "gather", torch.int32)
        else:
            places = torch.arange(self.columns, dtype=torch.int32, device="cpu")
            places[self.inputs :] = -1
        bias = self._vector(buffer, "bias") if self.has_bias else None
        dense.multiply(self._program(1), buffer, places, bias, self.mode.gate, x.float(), out)

    def unpack(self, buffer: torch.Tensor) -> Segmented:
        height = self.panels * PANEL if self.experts else self.outputs
        segments = []
        for index, part in enumerate(self.parts):
            coding = part.variant.coding
            codes = coding.unpack(buffer[self.sections[f"codes{index}"]], height, part.inputs)
            found = {
                name: table.unpack(buffer[self.sections[f"{name}{index}"]], height, part.groups)
                for name, table in part.tables.items()
            }
            scales, zeros = found.get("scales"), found.get("zeros")
            segments.append(
                Segment(coding.scalar, part.inputs, part.group_size, codes, scales, zeros, part.float_zeros)
            )
        gather = self._vector(buffer, "gather", torch.int32).clone() if self.orders else None
        if gather is not None and self.orders > 1:
            gather = gather.view(self.orders, -1)
        bias = self._vector(buffer, "bias")[:height].clone() if self.has_bias else None
        factors = self._vector(buffer, "factors")[:height].clone()
        padding = -self.outputs % PANEL if self.experts else 0
        return Segmented(self.inputs, tuple(segments), gather, factors, bias, self.mode, self.experts, padding)

    def fill(self, weight: Segmented) -> torch.Tensor:
        buffer = _zeroed_bytes(self.sections["factors"].stop)
        for index, (part, segment) in enumerate(zip(self.parts, weight.segments, strict=True)):
            part.variant.coding.pack(segment.codes, buffer[self.sections[f"codes{index}"]])
            for name, table in part.tables.items():
                table.pack(getattr(segment, name), buffer[self.sections[f"{name}{index}"]])
        for name in ("gather", "factors", "bias"):
            if (values := getattr(weight, name)) is not None:
                self._vector(buffer, name, values.dtype)[: values.numel()] = values.flatten()
        return buffer

    def _vector(self, buffer: torch.Tensor, name: str, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return buffer[self.sections[name]].view(dtype)

    @cached_property
    def _least_sliced_rows(self) -> float:
        unit = units.choose(self._variants[0].coding.target)
        return unit.least_rows(self._variants) if unit else math.inf

    @cached_property
    def _sliced(self) -> slices.Multiplier:
        unit = units.choose(self._variants[0].coding.target)
        assert unit is not None
        return slices.Multiplier(self._program(1), unit)

    @cached_property
    def _programs(self) -> dict[int, Program]:
        return {}

    def _program(self, rows: int) -> Program:
        height = min(rows, TILE_ROWS)
        return self._programs.get(height) or self._programs.setdefault(height, self._compile(height))

    def _compile(self, height: int) -> Program:
        """Compiles the kernels for tiles up to this height, or loads them from disk, and describes this layout."""
        variants = self._variants
        starts = {name: section.start for name, section in self.sections.items()}
        segments, span_lists = np.zeros(len(self.parts), driver.SEGMENT), []
        column, row_bytes = 0, driver.ROW_HEADER_BYTES
        for index, (part, variant, segment) in enumerate(zip(self.parts, variants, segments, strict=True)):
            spans = part.spans(column, variant.block)
            span_bytes = HEADER_BYTES + int(spans["blocks"].max()) * variant.block_bytes
            segment["spans"], segment["span_count"], segment["span_bytes"] = spans.ctypes.data, len(spans), span_bytes
            segment["inputs"], segment["prepared"], segment["triples"] = part.inputs, row_bytes, variant.triples
            segment["prepare"] = jit.native(rounding.prepare, variant).address
            segment["multiply_row"] = jit.native(tiles.multiply, variant, 1).address
            segment["multiply_tile"] = jit.native(tiles.multiply, variant, height).address
            for name, size in part.panel_bytes().items():
                segment[name], segment[f"{name}_stride"] = starts[f"{name}{index}"], size
            segment["codes_stride"] = variant.coding.strand_bytes(part.inputs)
            segment["strands"] = PANEL // variant.coding.strand
            segment["strand_stride"] = self.panels * segment["codes_stride"]
            span_lists.append(spans)
            column += part.inputs
            row_bytes += driver.prepared_bytes(len(spans), span_bytes)

        target, merged = self._variants[0].coding.target, 2 if self.mode.gate else 1
        fields = {name: starts.get(name, -1) for name in ("gather", "factors", "bias")}
        fields |= {
            "inputs": self.inputs,
            "columns": self.columns,
            "panels": bits.ceil_div(self.outputs, PANEL),
            "width": self.outputs // merged,
            "panel_width": PANEL // merged,
            "gather_bytes": 4 * self.columns * (self.orders > 1),
            "normalise": jit.native(rows.normalise, target).address,
            "finish": jit.native(rows.finish, target, self.mode.gate).address,
            "prepare_rows": jit.task(driver.prepare_rows).address,
            "multiply_panels": jit.task(driver.multiply_panels).address,
            "tile_rows": height,
            "run_rows": bits.round_up(driver.RUN_BYTES // row_bytes + 1, TILE_ROWS),
            "team": threads.team(),
            # An odd number of cache lines, so that a tile's rows fall in different cache sets.
            "row_bytes": bits.round_up(row_bytes, CACHE_LINE) | CACHE_LINE,
            "segment_count": len(segments),
            "segments": segments.ctypes.data,
        }
        plan = np.array([tuple(fields[name] for name in driver.PLAN.names or ())], driver.PLAN)
        return Program(jit.entry(driver.run), plan.ctypes.data, plan, segments, span_lists, variants)


def _zeroed_bytes(size: int) -> torch.Tensor:
    """On as many huge pages as it fills, which torch does not ask for: they fill faster, and stream 5 to 15% faster."""
    if size < HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.zeros(size, dtype=torch.uint8, device="cpu")
    memory = mmap.mmap(-1, size + HUGE_PAGE, mmap.MAP_PRIVATE)
    room = np.frombuffer(memory, np.uint8)
    start = -room.ctypes.data % HUGE_PAGE
    with contextlib.suppress(OSError):  # a kernel without them
        memory.madvise(mmap.MADV_NOHUGEPAGE)
        memory.madvise(mmap.MADV_HUGEPAGE, start, size - size % HUGE_PAGE)
    return torch.from_numpy(room[start : start + size])


def _variant(target: targets.Target, segment: Segment, outputs: int) -> Variant:
    scalar, short = segment.scalar, outputs >= LEAST_SHORT_FORM_OUTPUTS
    if short and target.name == "avx2" and scalar.bits < 8:
        target = targets.AVX2_RATIOS
    small_group = segment.group_size if segment.group_size <= 32 else None
    # Fewer bytes pay for more decoding only where scales are many and vectors are wide.
    cut = tables.CUT_HALVES if small_group and target.lanes == 16 else ()
    scales = tables.narrowest(segment.scales, *cut, tables.HALVES)
    zeros = tables.narrowest(segment.zeros, *[tables.BYTES] * (not segment.float_zeros), tables.HALVES)
    triples = short and scalar.name == "int4" and target.multiplies_unsigned_bytes
    return Variant(Coding(target, scalar), small_group, scales, zeros, triples)


def pack(weight: Segmented) -> tuple[Layout, torch.Tensor]:
    target, parts = targets.choose(), []
    for segment in weight.segments:
        variant = _variant(target, segment, weight.outputs)
        parts.append(Part(variant, segment.inputs, segment.group_size, segment.float_zeros))
    orders = 0 if weight.gather is None else weight.gather[..., 0].numel()
    layout = Layout(
        weight.outputs, weight.inputs, tuple(parts), orders, weight.bias is not None, weight.mode, weight.experts
    )
    if layout.columns > MOST_COLUMNS:
        raise KernelError(f"the CPU kernels take at most {MOST_COLUMNS} inputs, not {layout.columns}")
    return layout, layout.fill(weight)
