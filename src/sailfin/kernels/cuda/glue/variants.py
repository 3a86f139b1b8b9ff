"""What each small kernel is compiled for."""

from dataclasses import dataclass
from typing import Any

import torch

from ...glue import Heads, Norm, Routing, Silu
from ..variant import TYPE_NAMES, Kernel, Source

MAX_SPLITS = 32  # blocks that share the keys of one head
SECTOR = 8  # floats; reading a sector that was only partly written would wait for memory
GATE_BLOCK = 1024


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _source(name: str, dtype: torch.dtype, tensors: str, warps: int, unaligned: str = "", **others: str) -> Source:
    from . import kernels

    types: dict[str, Any] = dict.fromkeys(f"{tensors} {unaligned}".split(), "*" + TYPE_NAMES[dtype]) | others
    aligned = (*tensors.split(), "parts", "added_columns", "angle_stride")
    return Source(getattr(kernels, name), types, aligned, {"num_warps": warps, "num_stages": 1})


@dataclass(frozen=True)
class AddNorm(Kernel):
    norm: Norm
    dependent: bool

    @property
    def block(self) -> int:
        return _power_of_two(self.norm.width)

    def source(self) -> Source:
        warps = min(max(self.block // 512, 1), 16)
        return _source("add_norm_kernel", self.norm.dtype, "x residual weight total out", warps)


@dataclass(frozen=True)
class Attention(Kernel):
    """Each block takes a share of one key head's tokens, and leaves its sums for `Merge` unless it took them all."""

    heads: Heads
    dependent: bool

    @property
    def normalises(self) -> bool:
        return self.heads.norm is not None

    @property
    def rows(self) -> int:
        return _power_of_two(self.heads.group)

    @property
    def channels(self) -> int:
        return _power_of_two(max(self.heads.size, 16))

    @property
    def tokens(self) -> int:
        """In a step. Two steps of keys and values are in registers at once."""
        return min(max(16384 // (self.channels * self.heads.dtype.itemsize), 16), 64)

    @property
    def part_floats(self) -> int:
        """The sums, then the largest score and the total of the shares."""
        return self.heads.size + SECTOR

    def source(self) -> Source:
        others = {"parts": "*fp32", "length": "*i64", "mask": "*i8"}
        tensors = "qkv cos sin out keys values query_norm key_norm"
        return _source("attention_kernel", self.heads.dtype, tensors, max(self.channels // 32, 4), "sinks", **others)


@dataclass(frozen=True)
class Merge(Attention):
    def source(self) -> Source:
        source = _source("merge_kernel", self.heads.dtype, "out", max(self.channels // 64, 1), parts="*fp32")
        # Left to itself, the assembler saves registers by waiting for the first loads before it issues the last.
        return source._replace(options=source.options | {"maxnreg": 96})


@dataclass(frozen=True)
class SiluGate(Kernel):
    silu: Silu
    dependent: bool

    def source(self) -> Source:
        return _source("silu_gate_kernel", self.silu.dtype, "x out", 4)


@dataclass(frozen=True)
class Route(Kernel):
    routing: Routing
    dependent: bool

    @property
    def block(self) -> int:
        return _power_of_two(self.routing.experts)

    def source(self) -> Source:
        return _source("route_kernel", self.routing.dtype, "", 1, "logits", ids="*i64", weights="*fp32")
