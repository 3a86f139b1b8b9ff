"""Everything about a call that its layout, token count, dtype and GPU decide, worked out once."""

import functools

import torch

from ...bits import ceil_div
from . import launch
from .gpu import Gpu
from .launch import Launcher
from .layout import Layout
from .residence import Residence
from .variant import RECIPROCAL_BITS, Matmul


def reads_x(layout: Layout, variant: Matmul) -> bool:
    """Whether the kernel can read an aligned x where it lies. It masks by half steps, and TMA follows no routes."""
    if variant.grouped and variant.gate and variant.tile.kernel != "mma":
        return False
    gathers = layout.gather_at and not variant.scatters
    return not (variant.scales_rows or variant.eight_bit or gathers or layout.inputs % 64)


class Call:
    """A grouped call's `rows` are (token, slot) pairs. Its `routing` is (routes, top_k, 32-bit words of an id)."""

    def __init__(
        self,
        layout: Layout,
        rows: int,
        gpu: Gpu,
        variant: Matmul,
        split: int = 1,
        routing: tuple[int, int, int] = (0, 0, 0),
    ) -> None:
        self.layout, self.rows, self.gpu, self.variant, self.split = layout, rows, gpu, variant, split
        self.stack = layout.experts, *routing[1:]
        self.token_tiles = routing[0] or ceil_div(rows, variant.tile.tokens)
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

    def run(
        self, packed: torch.Tensor, x: int, stride: int, column_stride: int, y: int, routes: int = 0, origins: int = 0
    ) -> None:
        layout, weights = self.layout, packed.data_ptr()
        aligned = column_stride == 1 and stride >= layout.inputs and not (x | 2 * stride) % 16
        if self.reads_x and aligned:
            self.matmul(x, stride, y, 0, weights, routes, origins)
            return

        # The copy of x, then a float32 scale for each row and for a tile more.
        copy_bytes = self.rows * layout.width * self.variant.operand_bytes
        scratch = packed.new_empty(copy_bytes + 4 * (self.rows + self.variant.tile.frame))
        copy = scratch.data_ptr()
        prepare = self.prepare(aligned and not layout.inputs % 8)
        prepare(x, stride, column_stride, copy, copy + copy_bytes, weights + layout.gather_at, origins)
        self.matmul(copy, layout.width, y, copy + copy_bytes, weights, routes, 0)

    def _prepare(self, aligned: bool) -> Launcher:
        layout, variant = self.layout, self.variant.prepare(bool(self.layout.gather_at), aligned)
        shares = min(ceil_div(layout.width, variant.block), ceil_div(2 * self.gpu.processors, self.rows))
        arguments = (0,) * 7 + (layout.inputs, layout.width, shares, layout.size)
        return launch.launcher(variant, self.gpu, (self.rows * shares, 1, 1), arguments)

    def _matmul(self, inputs: int) -> Launcher:
        layout, variant, tile, gpu = self.layout, self.variant, self.variant.tile, self.gpu
        arguments: tuple = (0,) * 7 + (self.rows, layout.outputs, inputs, layout.bias_at, layout.places, layout.size)
        if tile.kernel == "resident":
            own = Residence.of(variant, layout, self.rows, self.split, gpu)
            reciprocal = ceil_div(1 << 16, own.turns)
            arguments += (layout.scatter_at, own.tiles, own.turns, reciprocal, own.queue_bytes, 2 * layout.width)
            blocks = self._filled(own.blocks, gpu.processors)
            return launch.launcher(variant, gpu, (blocks, 1, 1), arguments, own.shared_bytes)
        grid = self._grid()
        if tile.kernel != "wgmma":
            return launch.launcher(variant, gpu, grid, arguments + (self.stack,) * (tile.kernel == "mma"))
        height = min(self.rows, tile.tokens) if variant.grouped else ceil_div(self.rows, self.token_tiles)
        arguments += (ceil_div(1 << RECIPROCAL_BITS, self.split), height)
        matrix = self.rows, inputs, height, variant.operand_bytes
        return launch.tensor_map_launcher(variant, gpu, grid, arguments, self.split, matrix)

    @staticmethod
    def _filled(blocks: int, places: int) -> int:
        """Blocks of the next call take every free place. Unless each call has one on every processor, two of the same
        call end up sharing one, and finish late."""
        return places if places // 2 < blocks < places else blocks

    def _grid(self) -> tuple[int, int, int]:
        """Blocks past the last output store nothing."""
        tile, token_tiles = self.variant.tile, self.token_tiles
        output_tiles = ceil_div(self.layout.outputs, tile.outputs)
        if tile.kernel == "triton":
            return token_tiles * output_tiles, 1, 1
        if tile.persistent:
            return min(token_tiles * output_tiles, self.gpu.processors), 1, 1
        if self.variant.grouped:
            return self.split, output_tiles, token_tiles
        if self.split <= 2:
            output_tiles = self._filled(output_tiles, self.gpu.processors // (token_tiles * self.split))
        if tile.kernel == "mma":
            bands = ceil_div(token_tiles, tile.band)
            return ceil_div(token_tiles, bands), output_tiles, bands
        return self.split, token_tiles, output_tiles
