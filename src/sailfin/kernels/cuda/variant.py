"""What a kernel is compiled for. Sizes are run-time arguments, so layers of all shapes share these."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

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
TYPE_NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32"}


class Source(NamedTuple):
    function: Any  # its last parameter, V, is the variant
    types: dict[str, Any]  # of the parameters that are not i32
    aligned: tuple[str, ...]  # pointers to 16 bytes, and integers that are multiples of 8
    options: dict[str, Any]


class Kernel:
    """A variant of a kernel: a frozen dataclass whose `repr` names it in the cache."""

    dependent: bool  # launched while the previous kernel still runs

    def source(self) -> Source:
        """Imports the kernel, so that a cache hit needs no Triton, and a fault in Gluon leaves plain Triton usable."""
        raise NotImplementedError

    def spare_bytes(self, split: int) -> int:
        """Shared memory past what the compiler allocates."""
        return 0

    def splits_on(self, gpu: Gpu) -> bool:
        return False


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
class Matmul(Kernel):
    tile: Tile
    codecs: tuple[Codec, ...]
    dtype: torch.dtype  # of the caller's x and y
    paired: bool  # two neighbouring outputs can be stored at once
    dependent: bool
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

    def source(self) -> Source:
        tile, operand = self.tile, TYPE_NAMES[self.activation.dtype]
        types = {
            "x": "*" + operand,
            "x_stride": "i64",
            "y": "*" + TYPE_NAMES[self.dtype],
            "row_scales": "*fp32",
            "packed": "*u8",
            "bias_at": "i64",
            "runs": (("i64", "i64", "i32"),) * len(self.codecs),
        }
        aligned = ("x", "x_stride", "packed", "K")
        if tile.kernel == "triton":
            from .portable import triton_kernel

            return Source(triton_kernel, types, aligned, {"num_warps": tile.warps, "num_stages": 1})
        if tile.kernel == "mma":
            from .mma import mma_kernel

            return Source(mma_kernel, types, aligned, {"num_warps": tile.warps, "maxnreg": tile.registers})

        from triton.experimental.gluon.language import NVMMASharedLayout

        from .wgmma import wgmma_kernel

        types["x"] = f"tensordesc<{operand}[{tile.tokens}, 128],{NVMMASharedLayout(128, 16)!r}>"
        # A block starts with equal shares; its producer then hands all but 24 registers to the consumers.
        consumers = tile.warps_n // 4
        share = -(-(consumers * tile.registers + 24) // (8 * (consumers + 1))) * 8
        return Source(wgmma_kernel, types, ("packed",), {"num_warps": tile.warps, "maxnreg": share})


@dataclass(frozen=True)
class Prepare(Kernel):
    dtype: torch.dtype
    gathers: bool
    dependent: bool

    @property
    def scales_rows(self) -> bool:
        return self.dtype == torch.float32

    def source(self) -> Source:
        from .prepare import prepare_kernel

        types = {
            "x": "*" + TYPE_NAMES[self.dtype],
            "row_stride": "i64",
            "column_stride": "i64",
            "prepared": "*" + TYPE_NAMES[activation_of(self.dtype).dtype],
            "row_scales": "*fp32",
            "gather": "*i32",
        }
        return Source(prepare_kernel, types, ("prepared", "gather", "width"), {"num_warps": 4})


def activation_of(dtype: torch.dtype) -> Activation:
    return BFLOAT16 if dtype == torch.bfloat16 else FLOAT16
