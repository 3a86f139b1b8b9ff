"""Compiles a variant for a named GPU. It needs no GPU, no driver and no C compiler."""

import re
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel, make_backend

from ...errors import KernelError
from .cache import key_of
from .driver import DESCRIPTOR_SCALARS, SCRATCH_POINTERS
from .variant import Kernel

_OPTIONS = {"enable_fp_fusion": True}


def compile_variant(variant: Kernel, arch: int | str) -> CompiledKernel:
    """`arch` is an NVIDIA capability such as 90, or an AMD name such as "gfx942"."""
    kernel, types, aligned_names, options, rewrite = variant.source()
    signature = {name: types.get(name, "i32") for name in kernel.arg_names} | {"V": "constexpr"}
    aligned = {
        (index,): [["tt.divisibility", 8 if signature[name] in ("i32", "i64") else 16]]
        for index, name in enumerate(kernel.arg_names)
        if name in aligned_names
    }
    source = _source_type(kernel)(kernel, signature, {"V": variant}, aligned)
    # Triton's cache key sees the kernels' text, but not the Python that writes their PTX.
    source.hash = lambda: key_of(variant)
    options |= _OPTIONS | {"ptx_options": "--opt-level 0"} if rewrite else _OPTIONS  # `machine_code` assembles it again
    if isinstance(arch, str):
        return triton.compile(source, GPUTarget("hip", arch, 64 if arch.startswith("gfx9") else 32), options)
    compiled = triton.compile(source, GPUTarget("cuda", arch, 32), options)
    _check_parameters(compiled, signature)
    return compiled


def machine_code(variant: Kernel, compiled: CompiledKernel) -> bytes:
    if not (rewrite := variant.source().rewrite):
        return compiled.asm["cubin"]
    ptx = rewrite(compiled.asm["ptx"])
    backend = make_backend(compiled.metadata.target)
    return backend.make_cubin(ptx, {}, backend.parse_options(dict(_OPTIONS)), compiled.metadata.target.arch)


def _check_parameters(compiled: CompiledKernel, signature: dict[str, Any]) -> None:
    """`driver` passes arguments by position, so a Triton that lays them out otherwise must fail here."""

    def count(kind: Any) -> int:
        if isinstance(kind, tuple):
            return sum(map(count, kind))
        return 1 + DESCRIPTOR_SCALARS if kind.startswith("tensordesc") else kind != "constexpr"

    declared = len(set(re.findall(rf"{compiled.metadata.name}_param_\d+", compiled.asm["ptx"])))
    unused = declared - count(tuple(signature.values()))
    if (
        not 0 <= unused <= SCRATCH_POINTERS
        or compiled.metadata.global_scratch_size
        or compiled.metadata.profile_scratch_size
    ):
        raise KernelError(f"Triton {triton.__version__} gives kernels parameters that Sailfin does not know")


def _source_type(kernel: Any) -> type:
    if not kernel.is_gluon():
        return ASTSource
    from triton.experimental.gluon._runtime import GluonASTSource

    return GluonASTSource
