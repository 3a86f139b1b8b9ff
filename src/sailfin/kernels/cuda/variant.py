"""What a kernel is compiled for. Sizes are run-time arguments, so layers of all shapes share these."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch

from ...bits import round_up
from ...gates import Gate
from ..eight_bit import LARGEST, weight_gain
from .codec import STEP, TILE, Codec
from .decoder import BFLOAT16, FLOAT16, Activation, Decoder, shortfall
from .gpu import Gpu

GATHERING_REGISTERS = 64
MAX_SPLIT = 8  # blocks in a cluster
RECIPROCAL_BITS = 30
QUAD_BYTES = 32 * 4 * 4
RESIDENT_HEADER = 128  # three barriers
AFFINE_BYTES = 2 * TILE * 4  # a tile's factors, and then its biases
SLOT_SYNC_BYTES = 144  # a barrier, and a count for each lane
TYPE_NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32"}


class Source(NamedTuple):
    function: Any  # its last parameter, V, is the variant
    types: dict[str, Any]  # of the parameters that are not i32
    aligned: tuple[str, ...]  # pointers to 16 bytes, and integers that are multiples of 8
    options: dict[str, Any]
    rewrite: Callable[[str], str] | None = None  # of the PTX


class Kernel:
    """A variant of a kernel: a frozen dataclass whose `repr` names it in the cache."""

    dependent: bool  # launched while the previous kernel still runs

    def source(self) -> Source:
        """Imports the kernel, so that a cache hit needs no Triton, and a fault in Gluon leaves plain Triton usable."""
        raise NotImplementedError

    @property
    def spare_bytes(self) -> int:
        """Shared memory past what the compiler allocates, unless the launch says otherwise."""
        return 0

    @property
    def signals_at_once(self) -> bool:
        """Whether its first instruction lets the next kernel start. A graph can then do that a little sooner."""
        return False


@dataclass(frozen=True)
class Tile:
    """The share of the output that one block computes, and how its warps divide it."""

    kernel: Literal["wgmma", "resident", "mma", "triton"]
    tokens: int
    warps_n: int  # side by side along the outputs; the most, if the launch chooses
    rows: int = 1  # tiles of 16 outputs in each warp
    warps_k: int = 1  # taking turns at the steps of K
    stages: int = 0  # steps of x in the `mma` kernel's ring in shared memory; with none it loads straight to registers
    depth: int = 2  # steps of weights on their way
    registers: int = 255
    window: int = 0  # if not 0, the most steps on their way while the previous kernel runs
    narrower: tuple[int, ...] = ()  # token counts that the `wgmma` kernel also has a loop for
    persistent: bool = False  # a block may work through many tiles
    parts: int = 4  # that a step is decoded and multiplied in; more of them leave more registers for the sums

    def width_for(self, tokens: int) -> int:
        return next((width for width in self.narrower if width >= tokens), self.tokens)

    @property
    def widths(self) -> tuple[int, ...]:
        return *self.narrower, self.tokens

    @property
    def narrowest(self) -> int:
        return self.widths[0]

    @property
    def outputs(self) -> int:
        return self.warps_n * self.rows * TILE

    @property
    def warps(self) -> int:
        return self.warps_n * self.warps_k

    @property
    def queues_in_shared(self) -> bool:
        return self.stages > 0 or self.kernel in ("wgmma", "resident")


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
    gathers: bool = False  # puts x in the order of the weights itself
    self_routed: bool = False  # finds its rows in the ids

    @property
    def activation(self) -> Activation:
        """What weights are decoded to."""
        return FLOAT16 if self.eight_bit else activation_of(self.dtype)

    @property
    def registers(self) -> int:
        return max(self.tile.registers, GATHERING_REGISTERS * self.gathers)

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
    def wider(self) -> "Matmul":
        """Without the narrowest loop."""
        return replace(self, tile=replace(self.tile, narrower=self.tile.narrower[1:]))

    @property
    def scales_rows(self) -> bool:
        return self.dtype == torch.float32

    @property
    def has_row_scales(self) -> bool:
        return self.scales_rows or self.eight_bit is not None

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
        return size if self.tile.kernel == "resident" else round_up(size, 128)

    @property
    def spare_bytes(self) -> int:
        """The `mma` kernel's queues of weights."""
        return self.tile.stages * self.tile.warps * self.tile.rows * self.slot_bytes

    @property
    def signals_at_once(self) -> bool:
        return self.tile.kernel == "resident"

    @property
    def shared_bytes(self) -> int:
        """Of the `mma` kernel, with room for what the compiler adds."""
        return self.tile.stages * self.tile.warps_k * self.tile.tokens * 2 * STEP + self.spare_bytes + 256

    def places(self, warps: int, shared_bytes: int, gpu: Gpu) -> int:
        """How many blocks fit on one processor."""
        by_registers = 65536 // (32 * warps * round_up(self.registers, 8))
        return min(by_registers, gpu.blocks_with(shared_bytes))

    def prepare(self, gathers: bool, aligned: bool = False) -> "Prepare":
        routed = None if not self.grouped else "tokens" if self.gate else "experts"
        gathers &= not self.gathers
        return Prepare(self.dtype, gathers, self.dependent, aligned and not gathers, routed, self.eight_bit)

    def decoder(self, run: int, first: int, stride: int = 1) -> Decoder:
        """A lane's words are the operands of the PTX from `first` on."""
        codec = self.codecs[run]
        words = [f"${first + stride * word}" for word in range(codec.code_words + codec.table_words)]
        return Decoder(codec, self.activation, words)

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
            "sources_at": "i64",
            "stack": ("i32",) * 3,
            "tiling": ("i32",) * 4,
            "memory": ("i32",) * 6,
            "runs": (("i64", "i64", "i32"),) * len(self.codecs),
        }
        aligned = ("x", "x_stride", "packed", "K", "expert_bytes")
        if tile.kernel == "triton":
            from .portable import triton_kernel

            return Source(triton_kernel, types, aligned, {"num_warps": tile.warps, "num_stages": 1})
        if tile.kernel == "mma":
            from .mma import mma_kernel

            return Source(mma_kernel, types, aligned, {"num_warps": tile.warps, "maxnreg": self.registers})

        from triton.experimental.gluon.language import NVMMASharedLayout

        from .block import leave_sizes_open
        from .resident import resident_kernel
        from .wgmma import wgmma_kernel

        options = {"num_warps": 4, "maxnreg": self.registers}
        if tile.kernel == "resident":
            return Source(resident_kernel, types, aligned, options, leave_sizes_open)
        types["x"] = f"tensordesc<{operand}[8, 128],{NVMMASharedLayout(128, 8 * self.operand_bytes)!r}>"
        return Source(wgmma_kernel, types, ("packed", "expert_bytes"), options, leave_sizes_open)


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
