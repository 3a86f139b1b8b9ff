"""Floating-point codes in their natural order: FP8, MXFP8, MXFP4 and NVFP4."""

import torch

from ..bits import from_bytes
from ..errors import WeightError
from ..quantize import SCHEMES
from ..scalars import E2M1, E4M3, Scalar
from ..weight import FLOAT_DTYPES, QuantizedWeight
from .planning import Plan
from .stored import CODE_DTYPES, E8M0, Stored, one_run, size_pair

FP8_SCALES = (*FLOAT_DTYPES, E8M0)


def read_fp8(stored: Stored, *, block_size: tuple[int, int] | None = None) -> QuantizedWeight:
    """Without `block_size` there is one scale, or one for each output."""
    codes, outputs, inputs = _read_codes(stored, E4M3)
    if block_size is not None:
        block = size_pair("block_size", block_size)
    else:
        shape = stored.raw("weight_scale").shape[len(stored.stack) :]
        if shape.numel() > 1 and shape not in ((outputs,), (outputs, 1)):
            raise WeightError(f"weight_scale has shape {tuple(shape)} for {outputs} outputs: blocks need block_size")
        block = (outputs // shape.numel(), inputs)
    scales = stored.block_scales("weight_scale", (*FP8_SCALES, torch.uint8), (outputs, inputs), block)
    scales = scales.view(E8M0) if scales.dtype == torch.uint8 else scales
    return one_run(E4M3, codes, inputs, block[1], scales, block_rows=block[0], bias=stored.bias(outputs))


def fit_fp8(plan: Plan, *, block_size: tuple[int, int] | None = None, scale_dtype: torch.dtype | None = None) -> None:
    plan.require_scalar([E4M3])
    rows, columns = (plan.block_rows, None) if block_size is None else size_pair("block_size", block_size)
    plan.regroup(asked=columns)
    plan.reblock(rows)
    plan.float_scales(scale_dtype, FP8_SCALES)
    if plan.group_size != -1 or 1 < plan.block_rows < plan.outputs:
        plan.options = {"block_size": (plan.block_rows, plan.inputs if plan.group_size == -1 else plan.group_size)}


def read_microscaled(scheme: str, stored: Stored) -> QuantizedWeight:
    rule = SCHEMES[scheme]
    assert rule.scale_dtype is not None
    codes, outputs, inputs = _read_codes(stored, rule.scalar)
    scales = stored.block_scales(
        "weight_scale", (rule.scale_dtype, torch.uint8), (outputs, inputs), (1, rule.group_size)
    )
    outer = stored.single("global_scale", FLOAT_DTYPES).float() if scheme == "nvfp4" else None
    scales, bias = scales.view(rule.scale_dtype), stored.bias(outputs)
    return one_run(rule.scalar, codes, inputs, rule.group_size, scales, outer_scale=outer, bias=bias)


def fit_microscaled(scheme: str, plan: Plan) -> None:
    scalar = SCHEMES[scheme].scalar
    plan.require_scalar([scalar])
    plan.require_multiples(inputs=8 // scalar.bits)
    if scheme == "nvfp4":
        plan.nvfp4_scales(divides=False)
    else:
        plan.mx_scales()


def write(plan: Plan) -> dict[str, torch.Tensor]:
    codes = plan.code_bytes()
    scales = plan.scales.view(torch.uint8) if plan.scales.dtype == E8M0 else plan.scales
    if plan.format == "fp8" and not plan.options and plan.block_rows >= plan.outputs:
        scales = scales[..., 0]
    tensors = {"weight": codes if plan.scalar == E2M1 else codes.view(torch.float8_e4m3fn), "weight_scale": scales}
    return tensors if plan.outer_scale is None else tensors | {"global_scale": plan.outer_scale}


def _read_codes(stored: Stored, scalar: Scalar) -> tuple[torch.Tensor, int, int]:
    weight = stored.codes("weight", CODE_DTYPES[scalar])
    return from_bytes(weight), weight.shape[-2], weight.shape[-1] * 8 // scalar.bits
