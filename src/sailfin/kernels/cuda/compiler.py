"""Compiles a variant for a named GPU. It needs no GPU, no driver and no C compiler."""

import re
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

from ...errors import KernelError
from .cache import source_digest
from .driver import DESCRIPTOR_SCALARS, SCRATCH_POINTERS
from .variant import Matmul, Prepare, activation_of

TYPE_NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32"}


def compile_variant(variant: Matmul | Prepare, arch: int | str) -> CompiledKernel:
    """`arch` is an NVIDIA capability such as 90, or an AMD name such as "gfx942"."""
    kernel, types, options = _prepare(variant) if isinstance(variant, Prepare) else _matmul(variant)
    signature = {name: types.get(name, "i32") for name in kernel.arg_names} | {"V": "constexpr"}
    aligned = {
        (index,): [["tt.divisibility", 8 if signature[name] in ("i32", "i64") else 16]]
        for index, name in enumerate(kernel.arg_names)
        if name in types.get("aligned", ())
    }
    source = _source_type(kernel)(kernel, signature, {"V": variant}, aligned)
    # Triton's cache key sees the kernels' text, but not the Python that writes their PTX.
    key = source.hash() + source_digest()
    source.hash = lambda: key
    options["enable_fp_fusion"] = True
    if isinstance(arch, str):
        return triton.compile(source, GPUTarget("hip", arch, 64 if arch.startswith("gfx9") else 32), options)
    compiled = triton.compile(source, GPUTarget("cuda", arch, 32), options)
    _check_parameters(compiled, signature)
    return compiled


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


def _prepare(variant: Prepare) -> tuple[Any, dict[str, Any], dict[str, Any]]:
    from .prepare import prepare_kernel

    types = {
        "x": "*" + TYPE_NAMES[variant.dtype],
        "row_stride": "i64",
        "column_stride": "i64",
        "prepared": "*" + TYPE_NAMES[activation_of(variant.dtype).dtype],
        "row_scales": "*fp32",
        "gather": "*i32",
        "aligned": ("prepared", "gather", "width"),
    }
    return prepare_kernel, types, {"num_warps": 4}


def _matmul(variant: Matmul) -> tuple[Any, dict[str, Any], dict[str, Any]]:
    """Each kernel is imported when it is needed, so that a fault in Gluon leaves the plain one usable."""
    tile, operand = variant.tile, TYPE_NAMES[variant.activation.dtype]
    types = {
        "x": "*" + operand,
        "x_stride": "i64",
        "y": "*" + TYPE_NAMES[variant.dtype],
        "row_scales": "*fp32",
        "packed": "*u8",
        "bias_at": "i64",
        "runs": (("i64", "i64", "i32"),) * len(variant.codecs),
        "aligned": ("x", "x_stride", "packed", "K"),
    }
    if tile.kernel == "triton":
        from .portable import triton_kernel

        return triton_kernel, types, {"num_warps": tile.warps, "num_stages": 1}
    if tile.kernel == "mma":
        from .mma import mma_kernel

        return mma_kernel, types, {"num_warps": tile.warps, "maxnreg": tile.registers}

    from triton.experimental.gluon.language import NVMMASharedLayout

    from .wgmma import wgmma_kernel

    types |= {"x": f"tensordesc<{operand}[{tile.tokens}, 128],{NVMMASharedLayout(128, 16)!r}>", "aligned": ("packed",)}
    # A block starts with equal shares; its producer then hands all but 24 registers to the consumers.
    consumers = tile.warps_n // 4
    share = -(-(consumers * tile.registers + 24) // (8 * (consumers + 1))) * 8
    return wgmma_kernel, types, {"num_warps": tile.warps, "maxnreg": share}
