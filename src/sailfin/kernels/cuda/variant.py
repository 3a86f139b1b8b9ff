"""What a kernel is compiled for. Sizes are run-time arguments, so layers of all shapes share these."""

from dataclasses import dataclass
from typing import Literal

import torch

from ...bits import round_up
from .codec import STEP, TILE, Codec
from .decoder import BFLOAT16, FLOAT16, Activation, Decoder, shortfall
from .gpu import Gpu

MAX_SPLIT = 8  # blocks in a cluster
RECIPROCAL_BITS = 30
QUAD_BYTES = 32 * 4 * 4
INBOX_HEADER = 128
PREPARE_BLOCK = 1024


@dataclass(frozen=True)
class Tile:
    """The share of the output that one block computes, and how its warps divide it."""

    kernel: Literal["wgmma", "mma", "triton"]
    tokens: int
    warps_n: int  # side by side along the outputs
    rows: int = 1  # tiles of 16 outputs in each warp
    warps_k: int = 1  # taking turns at the steps of K
    stages: int = 0  # steps of x in shared memory; 0: x and the weights go straight to registers
    depth: int = 2  # steps of weights on their way
    registers: int = 255
    persistent: bool = False  # a block works through many tiles, and never shares one

    @property
    def parts(self) -> int:
        """A step is decoded and multiplied in parts; more of them leave more registers for the sums."""
        return 2 if self.tokens * self.rows < 64 else 4

    @property
    def outputs(self) -> int:
        return self.warps_n * self.rows * TILE

    @property
    def warps(self) -> int:
        return self.warps_n * self.warps_k

    @property
    def splits(self) -> bool:
        """Whether blocks can share a tile, each taking a part of K."""
        return self.kernel == "wgmma" and not self.persistent

    @property
    def band(self) -> int:
        """How many tiles of tokens sweep over the outputs together."""
        return 1024 // self.tokens

    @property
    def ring_bytes(self) -> int:
        return self.stages * self.warps_k * self.tokens * STEP * 2

    @property
    def quads(self) -> int:
        """The block's sums, in units of four per lane of one warp."""
        return self.warps_n * self.rows * self.tokens // 8


@dataclass(frozen=True)
class Matmul:
    tile: Tile
    codecs: tuple[Codec, ...]
    dtype: torch.dtype  # of the caller's x and y
    paired: bool  # two neighbouring outputs can be stored at once
    dependent: bool  # launched while the previous kernel still runs
    wide: bool = False  # multiplies in float32

    @property
    def activation(self) -> Activation:
        return activation_of(self.dtype)

    @property
    def scales_rows(self) -> bool:
        return self.dtype == torch.float32

    @property
    def gain(self) -> float:
        return 1.0 if self.tile.kernel == "triton" else 2.0 ** shortfall(self.codecs[0], self.activation)

    @property
    def slot_bytes(self) -> int:
        """One step of one tile of weights."""
        return max(codec.step_bytes + codec.row_bytes for codec in self.codecs)

    # The kernels lay out the end of shared memory themselves. From the end: barriers, the queue of weights, an inbox.
    @property
    def barriers_from_end(self) -> int:
        return 128 if self.tile.stages else 0

    @property
    def queue_from_end(self) -> int:
        slots = self.tile.depth * self.tile.warps * self.tile.rows if self.tile.stages else 0
        return self.barriers_from_end + round_up(slots * self.slot_bytes, 128)

    @property
    def inbox_from_end(self) -> int:
        """The inbox fits any block's share of the quads."""
        return self.queue_from_end + (INBOX_HEADER + (self.tile.quads + MAX_SPLIT - 1) * QUAD_BYTES) * self.tile.splits

    def spare_bytes(self, split: int) -> int:
        return self.inbox_from_end if split > 1 else self.queue_from_end

    def shared_bytes(self, split: int) -> int:
        """With room for what the compiler adds."""
        return self.tile.ring_bytes + self.spare_bytes(split) + 256

    def splits_on(self, gpu: Gpu) -> bool:
        return self.tile.splits and self.shared_bytes(2) <= gpu.shared_bytes

    def prepare(self, gathers: bool) -> "Prepare":
        return Prepare(self.dtype, gathers, self.dependent)

    def decoder(self, run: int, words: list[str]) -> Decoder:
        return Decoder(self.codecs[run], self.activation, words)


@dataclass(frozen=True)
class Prepare:
    dtype: torch.dtype
    gathers: bool
    dependent: bool

    @property
    def scales_rows(self) -> bool:
        return self.dtype == torch.float32


def activation_of(dtype: torch.dtype) -> Activation:
    return BFLOAT16 if dtype == torch.bfloat16 else FLOAT16
