"""The instruction sets, and the few operations that differ between them."""

import functools
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, field

import numba
from numba.core import codegen

from ...errors import KernelError
from .vectors import F16, F32, I8, I16, I32, Value

ISA_VARIABLE = "SAILFIN_CPU_ISA"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Target:
    """One 32-bit lane is one output, so no sum ever crosses lanes. Without an intrinsic, plain IR does the same."""

    name: str
    lanes: int = field(repr=False)
    slot_bits: int = field(repr=False)  # `dot` multiplies pairs of 16-bit numbers, or fours of bytes
    features: tuple[str, ...] = field(repr=False, default=())
    dot_intrinsic: str = field(repr=False, default="")
    lookup_intrinsic: str = field(repr=False, default="")
    signed_bytes: bool = field(repr=False, default=False)  # how `dot` reads the weights; x is always signed
    converts_halves: bool = field(repr=False, default=True)

    def dot(self, total: Value, weights: Value, x: Value) -> Value:
        """Adds to each lane the products of its slots."""
        slot, slots = (I8, 4) if self.slot_bits == 8 else (I16, 2)
        weights, x = weights.view(slot), x.view(slot)
        if not self.dot_intrinsic:
            products = weights.to(I32, signed=self.signed_bytes or slot == I16) * x.to(I32)
            parts = [products.pick(range(first, products.lanes, slots)) for first in range(slots)]
            return total + sum(parts[1:], parts[0])
        if slot == I16:
            return total + total.code.call(self.dot_intrinsic, total.type, weights, x)
        if not self.signed_bytes:
            # Older LLVMs declare this one on words, and newer ones upgrade that form.
            weights, x = weights.view(I32), x.view(I32)
        return total.code.call(self.dot_intrinsic, total.type, total, weights, x)

    def lookup(self, table: Sequence[int], indices: Value) -> Value:
        """Replaces each byte, which must be under 16, by that entry of `table`."""
        indices = indices.view(I8)
        if self.lookup_intrinsic:
            entries = indices.code.constant(I8, list(table) * (indices.lanes // 16))
            return indices.code.call(self.lookup_intrinsic, indices.type, entries, indices)
        choices = [indices.like(entry) for entry in table]
        for bit in (1, 2, 4, 8):
            clear = (indices & bit).equals(0)
            choices = [low.where(clear, high) for low, high in zip(choices[::2], choices[1::2], strict=True)]
        return choices[0]

    def from_half(self, halves: Value) -> Value:
        """float16 bits to float32."""
        if self.converts_halves:
            return halves.view(F16).to(F32)
        # LLVM would call a runtime library that the JIT may not have. No step here meets a float32 denormal.
        wide = halves.to(I32)
        magnitude = wide & 0x7FFF
        normal = (magnitude << 13) + wide.like(112 << 23).where(magnitude < 0x7C00, 224 << 23)
        subnormal = (magnitude.to(F32) * 2.0**-24).view(I32)
        return (subnormal.where(magnitude < 0x400, normal) | wide & 1 << 31).view(F32)

    def to_half(self, values: Value) -> Value:
        """float32 to float16 bits, rounded to the nearest."""
        if self.converts_halves:
            return values.to(F16).view(I16)
        wide = values.view(I32)
        magnitude = wide & 0x7FFFFFFF
        normal = (magnitude + (0xFFF - (112 << 23)) + (magnitude >> 13 & 1) >> 13).min(0x7C00)
        subnormal = (magnitude.view(F32) + 0.5).view(I32) - (126 << 23)
        rounded = subnormal.where(magnitude < 113 << 23, normal).where(magnitude < 0x7F800001, 0x7E00)
        return (rounded | wide >> 16 & 0x8000).to(I16)


_X86 = ("avx2", "fma", "f16c")
TARGETS = {
    target.name: target
    for target in (
        Target("avx512", 16, 8, (*_X86, "avx512bw", "avx512vnni"), "x86.avx512.vpdpbusd.512", "x86.avx512.pshuf.b.512"),
        Target("avx2", 8, 16, _X86, "x86.avx2.pmadd.wd", "x86.avx2.pshuf.b"),
        Target("neon", 4, 8, ("dotprod",), "aarch64.neon.sdot.v4i32.v16i8", "aarch64.neon.tbl1.v16i8", True),
        Target("generic", 4, 16, converts_halves=False),
    )
}


@functools.cache
def cpu_features() -> frozenset[str]:
    """What Numba compiles for, which `NUMBA_CPU_FEATURES` can make less than the host has."""
    listed = codegen.get_host_cpu_features() if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES
    return frozenset(feature[1:] for feature in listed.split(",") if feature.startswith("+"))


def supported() -> list[str]:
    """The fastest first."""
    return [name for name, target in TARGETS.items() if cpu_features().issuperset(target.features)]


def choose() -> Target:
    forced = os.environ.get(ISA_VARIABLE)
    if not forced:
        return _fastest()
    if forced not in supported():
        raise KernelError(f"{ISA_VARIABLE} is {forced!r}, but this CPU runs only {', '.join(supported())}")
    return TARGETS[forced]


@functools.cache
def _fastest() -> Target:
    name = supported()[0]
    if name == "generic":
        logger.warning("This CPU has neither AVX2 nor NEON dot products, so Sailfin uses its slower generic kernels")
    return TARGETS[name]
