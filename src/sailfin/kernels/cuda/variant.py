"""What a kernel is compiled for. Sizes are run-time arguments, so layers of all shapes share these."""

import re
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch

from ...bits import round_up
from ...gates import Gate
from ..eight_bit import LARGEST, weight_gain
from .codec import STEP, TILE, Codec
from .decoder import BFLOAT16, FLOAT16, Activation, Decoder, shortfall
from .gpu import Gpu

MAX_SPLIT = 8  # blocks in a cluster
RECIPROCAL_BITS = 30
QUAD_BYTES = 32 * 4 * 4
INBOX_HEADER = RESIDENT_HEADER = 128  # a barrier
SCATTERED_ROWS = 4  # for more, gathering x once is faster than every block scattering it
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

    def rewrite(self, ptx: str) -> str:
        return ptx

    def spare_bytes(self, split: int) -> int:
        """Shared memory past what the compiler allocates."""
        return 0

    def most_spare_bytes(self, gpu: Gpu) -> int:
        return 0


@dataclass(frozen=True)
class Tile:
    """The share of the output that one block computes, and how its warps divide it."""

    kernel: Literal["wgmma", "resident", "mma", "triton"]
    tokens: int
    warps_n: int  # side by side along the outputs
    rows: int = 1  # tiles of 16 outputs in each warp
    warps_k: int = 1  # taking turns at the steps of K
    stages: int = 0  # steps of x in a ring in shared memory; an `mma` tile with none loads straight to registers
    depth: int = 2  # steps of weights on their way
    registers: int = 255
    persistent: bool = False  # a block works through many tiles, and never shares one
    window: int = 0  # if not 0, the most steps on their way while the previous kernel runs

    @property
    def frame(self) -> int:
        """Tensors are powers of two, so a `wgmma` kernel is written for this many tokens, and then narrowed."""
        return 1 << (self.tokens - 1).bit_length()

    @property
    def parts(self) -> int:
        """A step is decoded and multiplied in parts; more of them leave more registers for the sums."""
        return 2 if self.frame * self.rows < 64 else 4

    @property
    def outputs(self) -> int:
        return self.warps_n * self.rows * TILE

    @property
    def warps(self) -> int:
        return self.warps_n * self.warps_k

    @property
    def queues_in_shared(self) -> bool:
        return self.stages > 0 or self.kernel == "resident"

    @property
    def splits(self) -> bool:
        """Whether blocks can share a tile, each taking a part of K."""
        return self.kernel == "wgmma" and not self.persistent

    @property
    def band(self) -> int:
        """How many tiles of tokens sweep over the outputs together."""
        return 1024 // self.tokens

    @property
    def quads(self) -> int:
        """The block's sums, in units of four per lane of one warp."""
        return self.warps_n * self.rows * self.frame // 8


@dataclass(frozen=True)
class Matmul(Kernel):
    tile: Tile
    codecs: tuple[Codec, ...]
    dtype: torch.dtype  # of the caller's x and y
    paired: bool  # two neighbouring outputs can be stored at once
    dependent: bool
    wide: bool = False  # multiplies in float32
    gate: Gate | None = None
    grouped: bool = False  # each tile of rows has its own expert
    eight_bit: str | None = None  # the type of both operands
    scatters: bool = False  # puts x in the order of the weights itself
    self_routed: bool = False  # finds its rows in the ids

    @property
    def activation(self) -> Activation:
        """What weights are decoded to."""
        return FLOAT16 if self.eight_bit else activation_of(self.dtype)

    @property
    def operand_bytes(self) -> int:
        return 1 if self.eight_bit else 2

    @property
    def operand_name(self) -> str:
        return {"fp8": "fp8e4nv", "int8": "int8", None: TYPE_NAMES[self.activation.dtype]}[self.eight_bit]

    @property
    def result_name(self) -> str:
        """Of a 16-bit y, in PTX."""
        return activation_of(self.dtype).name

    @property
    def parts(self) -> int:
        return 2 if self.eight_bit else self.tile.parts

    @property
    def ring_bytes(self) -> int:
        return self.tile.stages * self.tile.warps_k * self.tile.frame * STEP * self.operand_bytes

    @property
    def scales_rows(self) -> bool:
        return self.dtype == torch.float32

    @property
    def gain(self) -> float:
        codec = self.codecs[0]
        if self.eight_bit:
            return 1 / weight_gain(self.eight_bit, codec.scalar, codec.scaled, codec.zeros != "none")
        return 1.0 if self.tile.kernel == "triton" else 2.0 ** shortfall(codec, self.activation)

    @property
    def slot_bytes(self) -> int:
        """One step of one tile of weights. Copies to whole lines are faster, but the resident kernel needs the room."""
        size = max(codec.step_bytes + codec.row_bytes for codec in self.codecs)
        return round_up(size, 128) if self.tile.stages else size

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
        return self.ring_bytes + self.spare_bytes(split) + 256

    def places(self, shared_bytes: int, gpu: Gpu) -> int:
        """How many blocks fit on one processor."""
        registers = 32 * self.tile.warps * self.tile.registers + 128 * 24 * (self.tile.kernel == "wgmma")
        return min(65536 // registers, (gpu.shared_bytes + 1024) // (shared_bytes + 1024))

    def splits_on(self, gpu: Gpu) -> bool:
        return self.tile.splits and self.shared_bytes(2) <= gpu.shared_bytes

    def most_spare_bytes(self, gpu: Gpu) -> int:
        if self.tile.kernel == "resident":
            return gpu.shared_bytes - RESIDENT_HEADER
        return self.spare_bytes(1 + self.splits_on(gpu))

    def prepare(self, gathers: bool, aligned: bool = False) -> "Prepare":
        routed = None if not self.grouped else "tokens" if self.gate else "experts"
        gathers &= not self.scatters
        return Prepare(self.dtype, gathers, self.dependent, aligned and not gathers, routed, self.eight_bit)

    def decoder(self, run: int, words: list[str]) -> Decoder:
        return Decoder(self.codecs[run], self.activation, words)

    def rewrite(self, ptx: str) -> str:
        """Narrows each `wgmma` from the tile's frame to its tokens, whose sums are the first registers."""
        tokens = self.tile.tokens
        pattern = rf"(wgmma\.mma_async\S*m64n){self.tile.frame}(k\S+ \{{(?:[^,}}]+,){{{tokens // 2 - 1}}}[^,}}]+)[^}}]*"
        return re.sub(pattern, rf"\g<1>{tokens}\2", ptx)

    def source(self) -> Source:
        tile, operand = self.tile, self.operand_name.replace("int", "i")
        types = {
            "x": "*" + operand,
            "x_stride": "i64",
            "y": "*" + TYPE_NAMES[self.dtype],
            "row_scales": "*fp32",
            "packed": "*u8",
            "routes": "*i32" if self.self_routed else "*i64",
            "origins": "*i32",
            "expert_bytes": "i64",
            "bias_at": "i64",
            "stack": ("i32", "i32", "i32"),
            "runs": (("i64", "i64", "i32"),) * len(self.codecs),
        }
        aligned = ("x", "x_stride", "packed", "K", "expert_bytes")
        if tile.kernel == "triton":
            from .portable import triton_kernel

            return Source(triton_kernel, types, aligned, {"num_warps": tile.warps, "num_stages": 1})
        if tile.kernel == "resident":
            from .resident import resident_kernel

            options = {"num_warps": tile.warps, "maxnreg": tile.registers}
            return Source(resident_kernel, types | {"scatter_at": "i64"}, aligned, options)
        if tile.kernel == "mma":
            from .mma import mma_kernel

            return Source(mma_kernel, types, aligned, {"num_warps": tile.warps, "maxnreg": tile.registers})

        from triton.experimental.gluon.language import NVMMASharedLayout

        from .wgmma import wgmma_kernel

        types["x"] = f"tensordesc<{operand}[{tile.frame}, 128],{NVMMASharedLayout(128, 8 * self.operand_bytes)!r}>"
        # A block starts with equal shares; its producer then hands all but 24 registers to the consumers.
        consumers = tile.warps_n // 4
        share = -(-(consumers * tile.registers + 24) // (8 * (consumers + 1))) * 8
        return Source(wgmma_kernel, types, ("packed", "expert_bytes"), {"num_warps": tile.warps, "maxnreg": share})


@dataclass(frozen=True)
class Prepare(Kernel):
    dtype: torch.dtype
    gathers: bool
    dependent: bool
    aligned: bool = False  # rows of x are contiguous, in whole vectors of 16 bytes
    routed: str | None = None  # rows have "experts"; or those and "tokens", which say where they lie in x
    eight_bit: str | None = None

    @property
    def block(self) -> int:
        return 4096 if self.aligned else 1024

    @property
    def largest(self) -> float:
        return LARGEST[str(self.eight_bit)]

    @property
    def scales_rows(self) -> bool:
        return self.dtype == torch.float32

    def source(self) -> Source:
        from .prepare import prepare_kernel

        types = {
            "x": "*" + TYPE_NAMES[self.dtype],
            "row_stride": "i64",
            "column_stride": "i64",
            "prepared": "*i8" if self.eight_bit else "*" + TYPE_NAMES[activation_of(self.dtype).dtype],
            "row_scales": "*fp32",
            "gather": "*i32",
            "origins": "*i32",
            "expert_bytes": "i64",
        }
        aligned = ("prepared", "gather", "width") + ("x", "row_stride", "K") * self.aligned
        return Source(prepare_kernel, types, aligned, {"num_warps": 8 if self.aligned else 4})


@dataclass(frozen=True)
class Route(Kernel):
    bins: int  # a power of two, at least the number of experts
    block: int
    dependent: bool

    def source(self) -> Source:
        from .routing import route_kernel

        types = {"ids": "*i32", "routes": "*i64", "origins": "*i32", "rows": "*i32"}
        return Source(route_kernel, types, (), {"num_warps": min(16, self.block // 128)})


@dataclass(frozen=True)
class Combine(Kernel):
    dtype: torch.dtype
    weights_dtype: torch.dtype
    aligned: bool
    dependent: bool
    block = 1024
    slots = 8

    def source(self) -> Source:
        from .routing import combine_kernel

        values = "*" + TYPE_NAMES[self.dtype]
        types = {"y": values, "rows": "*i32", "weights": "*" + TYPE_NAMES[self.weights_dtype], "out": values}
        return Source(combine_kernel, types, ("y", "out", "H") * self.aligned, {"num_warps": 4})


def activation_of(dtype: torch.dtype) -> Activation:
    return BFLOAT16 if dtype == torch.bfloat16 else FLOAT16
