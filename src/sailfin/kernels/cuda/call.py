"""Everything about a call that its layout, token count, dtype and GPU decide, worked out once."""

import functools

import torch

from ...bits import ceil_div
from . import launch
from .gpu import Gpu
from .launch import Launcher
from .layout import Layout
from .plans import Plan, tile_rows
from .residence import Residence
from .variant import RECIPROCAL_BITS, Matmul

BAND_TOKENS = 1024


def reads_x(layout: Layout, variant: Matmul) -> bool:
    """Whether the kernel can read an aligned x where it lies. It masks by half steps, and TMA follows no routes."""
    if variant.grouped and variant.gate and variant.tile.kernel != "mma":
        return False
    gathers = layout.gather_at and not variant.gathers
    return not (variant.has_row_scales or gathers or layout.inputs % 64)


class Call:
    """A grouped call's `rows` are (token, slot) pairs. Its `routing` is (routes, top_k, 32-bit words of an id)."""

    def __init__(
        self,
        layout: Layout,
        rows: int,
        gpu: Gpu,
        variant: Matmul,
        plan: Plan = None,
        routing: tuple[int, int, int] = (0, 0, 0),
    ) -> None:
        self.layout, self.rows, self.gpu, self.variant, self.plan = layout, rows, gpu, variant, plan
        self.stack = layout.experts, *routing[1:]
        self.token_tiles = routing[0] or ceil_div(rows, tile_rows(variant, plan))
        self.store_bytes = variant.dtype.itemsize * (1 + (variant.paired and not variant.gate))
        self.reads_x = reads_x(layout, variant)
        self.matmul = self._matmul(layout.inputs if self.reads_x else layout.width)
        self.prepare = functools.cache(self._prepare)

    def __call__(self, packed: torch.Tensor, x: torch.Tensor, out: torch.Tensor) -> None:
        y, stride, column_stride = out.data_ptr(), self.layout.inputs, 1
        if y % self.store_bytes:
            aligned = torch.empty_like(out)
            self(packed, x, aligned)
            out.copy_(aligned)
            return
        if not x.is_contiguous():
            x = x.reshape(self.rows, stride)
            stride, column_stride = x.stride()
        self.run(packed, x.data_ptr(), stride, column_stride, y)

    def run(self, packed: torch.Tensor, x: int, stride: int, column_stride: int, y: int, *routing: int) -> None:
        """A grouped call's `routing` is the addresses of its routes and of its rows' origins."""
        layout, weights = self.layout, packed.data_ptr()
        aligned = column_stride == 1 and stride >= layout.inputs and not (x | 2 * stride) % 16
        if self.reads_x and aligned:
            self.matmul(x, stride, y, 0, weights, *routing)
            return

        # The copy of x, then a float32 scale for each row and for a tile more.
        copy_bytes = self.rows * layout.width * self.variant.operand_bytes
        scratch = packed.new_empty(copy_bytes + 4 * (self.rows + self.variant.tile.tokens))
        copy = scratch.data_ptr()
        prepare = self.prepare(aligned and not layout.inputs % 8)
        prepare(x, stride, column_stride, copy, copy + copy_bytes, weights + layout.gather_at, *routing[1:])
        self.matmul(copy, layout.width, y, copy + copy_bytes, weights, *((routing[0], 0) if routing else ()))

    def _prepare(self, aligned: bool) -> Launcher:
        layout, variant = self.layout, self.variant.prepare(bool(self.layout.gather_at), aligned)
        shares = min(ceil_div(layout.width, variant.block), ceil_div(2 * self.gpu.processors, self.rows))
        arguments = (0,) * 7 + (layout.inputs, layout.width, shares, layout.size)
        return launch.launcher(variant, self.gpu, (self.rows * shares, 1, 1), arguments)

    def _matmul(self, inputs: int) -> Launcher:
        layout, variant, tile, gpu, plan = self.layout, self.variant, self.variant.tile, self.gpu, self.plan
        sizes = self.rows, layout.outputs, inputs
        if isinstance(plan, Residence):
            shares = plan.tiles, plan.turns, ceil_div(1 << 16, plan.turns), plan.queue_bytes, 2 * layout.width
            arguments: tuple = (0,) * 5 + (layout.places, sizes, shares, layout.bias_at, layout.sources_at)
            grid = max(plan.blocks, gpu.processors), 1, 1
            return launch.launcher(variant, gpu, grid, arguments, (plan.warps, plan.shared_bytes))
        arguments = (0,) * 7 + (*sizes, layout.bias_at, layout.places, layout.size)
        output_tiles = ceil_div(layout.outputs, (plan or tile).outputs)
        if plan is None:
            arguments += (self.stack,) * (tile.kernel == "mma")
            return launch.launcher(variant, gpu, self._grid(output_tiles, 1), arguments)
        places = plan.places * gpu.processors
        stride = places * (tile.persistent and plan.split == 1 and self.token_tiles * output_tiles > places)
        reciprocal = ceil_div(1 << RECIPROCAL_BITS, plan.split)
        arguments += (plan.height, self.token_tiles, output_tiles, stride, reciprocal, plan.memory)
        grid = (1, stride, 1) if stride else self._grid(output_tiles, plan.split)
        matrix = self.rows, inputs, plan.height, variant.operand_bytes
        return launch.tensor_map_launcher(variant, gpu, grid, arguments, (plan.warps, plan.shared_bytes), matrix)

    def _grid(self, output_tiles: int, split: int) -> tuple[int, int, int]:
        """Blocks past the last output store nothing."""
        tile, token_tiles = self.variant.tile, self.token_tiles
        if tile.kernel == "triton":
            return token_tiles * output_tiles, 1, 1
        if self.variant.grouped:
            return split, output_tiles, token_tiles
        if split <= 2:
            output_tiles = _filled(output_tiles, self.gpu.processors // (token_tiles * split))
        if tile.kernel == "mma":
            bands = ceil_div(token_tiles, BAND_TOKENS // tile.tokens)
            return ceil_div(token_tiles, bands), output_tiles, bands
        return split, token_tiles, output_tiles


def _filled(blocks: int, places: int) -> int:
    """Blocks of the next call take every free place. Unless each call has one on every processor, two of the same call
    end up sharing one, and finish late."""
    return places if places // 2 < blocks < places else blocks
