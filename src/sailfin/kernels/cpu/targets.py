"""The instruction sets, and the few operations that differ between them."""

import functools
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numba
from numba.core import codegen
from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

from ...errors import KernelError
from .vectors import F16, F32, I8, I16, I32, Address, Value

ISA_VARIABLE = "SAILFIN_CPU_ISA"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Target:
    """One 32-bit lane is one output, so no sum ever crosses lanes. Without an intrinsic, plain IR does the same."""

    name: str
    lanes: int
    slot_bits: int  # `dot` multiplies pairs of 16-bit numbers, or fours of bytes
    features: tuple[str, ...] = ()
    dot_intrinsic: str = ""
    lookup_intrinsic: str = ""
    registers: int = 16
    register_class: str = ""  # as inline assembly names it
    signed_bytes: bool = False  # how `dot` reads the weights; x is always signed
    converts_halves: bool = True
    ratios: bool = False  # x comes in the form of `ratios.py`

    def __repr__(self) -> str:
        return self.name

    @property
    def multiplies_unsigned_bytes(self) -> bool:
        """Whether `dot` takes weights of any size up to 255."""
        return self.slot_bits == 8 and not (self.signed_bytes or self.ratios)

    def broadcast(self, words: Address, index: int) -> Value:
        """One 32-bit word in every lane."""
        if self.lanes == 4:  # NEON multiplies by any lane of a register, so one load serves four
            return (words + 16 * (index // 4)).load(I32, 4).pick([index % 4] * 4)
        return (words + 4 * index).load(I32).spread(self.lanes)

    def dot(self, total: Value, weights: Value, x: Value) -> Value:
        """Adds to each lane the products of its slots."""
        total = weights.times_plus(x.view(F32), total) if total.is_float else self._integer_dot(total, weights, x)
        # Left alone, LLVM regroups sums and hoists decoding until they no longer fit in the registers.
        return self.pin(total)

    def pin(self, value: Value) -> Value:
        return value.pinned(self.register_class) if self.register_class else value

    def _integer_dot(self, total: Value, weights: Value, x: Value) -> Value:
        code = total.code
        if not self.dot_intrinsic:
            # In this form LLVM finds a target's own instruction for it, if there is one.
            products = weights.view(I16).to(I32) * x.view(I16).to(I32)
            return total + (products.pick(range(0, products.lanes, 2)) + products.pick(range(1, products.lanes, 2)))
        if self.slot_bits == 16 or self.ratios:
            return total + code.call(self.dot_intrinsic, total.type, weights.view(I16), x.view(I16))
        if self.signed_bytes:
            code.require(self.features)  # Numba does not know of Arm's dot products on every CPU that has them
            return code.call(self.dot_intrinsic, total.type, total, weights.view(I8), x.view(I8))
        # Older LLVMs declare x86's intrinsic on words, and newer ones upgrade that form.
        return code.call(self.dot_intrinsic, total.type, total, weights.view(I32), x.view(I32))

    def add_pairs(self, weights: Value, x: Value) -> Value:
        """Multiplies bytes, and adds each two products into 16 bits, which weights of up to 7 bits never overflow."""
        return x.code.call("x86.avx2.pmadd.ub.sw", x.view(I16).type, weights.view(I8), x.view(I8))

    def slots(self, words: Value, signed: bool) -> list[Value]:
        """Each slot of every word, widened to its lane."""
        spare = 32 - self.slot_bits
        tops = [words.view(I32) << spare - start for start in range(0, 32, self.slot_bits)]
        return [top.shift_in_sign(spare) if signed else top >> spare for top in tops]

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


_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512bw", "avx512vl", "avx512vnni")
TARGETS = {
    target.name: target
    for target in (
        Target("avx512", 16, 8, _AVX512, "x86.avx512.vpdpbusd.512", "x86.avx512.pshuf.b.512", 32, "v"),
        Target("avxvnni", 8, 8, (*_AVX2, "avxvnni"), "x86.avx512.vpdpbusd.256", "x86.avx2.pshuf.b", 16, "x"),
        Target("avx2", 8, 16, _AVX2, "x86.avx2.pmadd.wd", "x86.avx2.pshuf.b", 16, "x"),
        Target(
            "neon",
            4,
            8,
            ("dotprod",),
            "aarch64.neon.sdot.v4i32.v16i8",
            "aarch64.neon.tbl1.v16i8",
            32,
            signed_bytes=True,
        ),
        Target("generic", 4, 16, converts_halves=False),
    )
}

AVX2_RATIOS = replace(TARGETS["avx2"], name="avx2_ratios", slot_bits=8, ratios=True)


@functools.cache
def cpu_features() -> frozenset[str]:
    """What Numba compiles for, which `NUMBA_CPU_FEATURES` can make less than the host has."""
    listed = numba.config.CPU_FEATURES
    if listed is None:
        # LLVM's list leaves out Arm's dot products.
        listed = codegen.get_host_cpu_features() + ",+dotprod" * __cpu_features__.get("ASIMDDP", False)
    return frozenset(feature[1:] for feature in listed.split(",") if feature.startswith("+"))


def supported() -> list[str]:
    """The fastest first."""
    return [name for name, target in TARGETS.items() if cpu_features().issuperset(target.features)]


def choose() -> Target:
    if numba.config.DISABLE_JIT:
        raise KernelError("the CPU kernels are compiled by Numba, so they cannot run with NUMBA_DISABLE_JIT set")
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
