"""Everything about a call that its layout, token count, dtype and GPU decide, worked out once."""

import functools
from collections.abc import Callable

import torch

from ...bits import ceil_div
from . import launch
from .gpu import Gpu
from .layout import Layout
from .variant import PREPARE_BLOCK, RECIPROCAL_BITS, Matmul


class Call:
    def __init__(self, layout: Layout, rows: int, gpu: Gpu, variant: Matmul, split: int = 1) -> None:
        self.layout, self.rows, self.gpu, self.variant, self.split = layout, rows, gpu, variant, split
        self.store_bytes = variant.dtype.itemsize * (1 + variant.paired)
        # The kernels mask x by half steps.
        self.reads_x = not variant.scales_rows and not layout.gather_at and layout.inputs % 64 == 0
        self.matmul = self._matmul(layout.inputs if self.reads_x else layout.width)

    def __call__(self, packed: torch.Tensor, x: torch.Tensor, out: torch.Tensor) -> None:
        y, stride = out.data_ptr(), self.layout.inputs
        if y % self.store_bytes:
            aligned = torch.empty_like(out)
            self(packed, x, aligned)
            out.copy_(aligned)
            return
        column_stride = 1
        if not x.is_contiguous():
            x = x.reshape(self.rows, stride)
            stride, column_stride = x.stride()
        address = x.data_ptr()
        if self.reads_x and column_stride == 1 and stride >= self.layout.inputs and not (address | 2 * stride) % 16:
            self.matmul(address, stride, y, 0, packed.data_ptr())
            return

        width, weights = self.layout.width, packed.data_ptr()
        # The 16-bit copy of x, then a float32 scale for each row.
        scratch = packed.new_empty(self.rows * (2 * width + 4))
        prepared = scratch.data_ptr()
        row_scales = prepared + 2 * width * self.rows
        self.prepare(address, stride, column_stride, prepared, row_scales, weights + self.layout.gather_at)
        self.matmul(prepared, width, y, row_scales, weights)

    @functools.cached_property
    def prepare(self) -> Callable[..., None]:
        layout = self.layout
        shares = min(ceil_div(layout.width, PREPARE_BLOCK), ceil_div(4 * self.gpu.processors, self.rows))
        arguments = (0,) * 6 + (layout.inputs, layout.width, shares)
        return launch.launcher(
            self.variant.prepare(bool(layout.gather_at)), self.gpu, (self.rows * shares, 1, 1), arguments
        )

    def _matmul(self, inputs: int) -> Callable[..., None]:
        layout, tile = self.layout, self.variant.tile
        arguments: tuple = (0,) * 5 + (self.rows, layout.outputs, inputs, layout.bias_at, layout.places)
        token_tiles, output_tiles = ceil_div(self.rows, tile.tokens), ceil_div(layout.outputs, tile.outputs)
        if tile.kernel == "triton":
            return launch.launcher(self.variant, self.gpu, (token_tiles * output_tiles, 1, 1), arguments)
        # Blocks of the next call take every free place. Unless each call has one on every processor, two of the same
        # call end up sharing one, and finish late. Blocks past the last output store nothing.
        filling = self.gpu.processors // (token_tiles * self.split)
        if filling // 2 < output_tiles < filling and self.split <= 2:
            output_tiles = filling
        if tile.kernel == "mma":
            bands = ceil_div(token_tiles, tile.band)
            return launch.launcher(
                self.variant, self.gpu, (ceil_div(token_tiles, bands), output_tiles, bands), arguments
            )

        grid = (self.split, token_tiles, output_tiles)
        if tile.persistent:
            grid = (min(token_tiles * ceil_div(layout.outputs, tile.outputs), self.gpu.processors), 1, 1)
        arguments += (ceil_div(1 << RECIPROCAL_BITS, self.split),)
        matrix = self.rows, inputs, tile.tokens
        return launch.tensor_map_launcher(self.variant, self.gpu, grid, arguments, self.split, matrix)
