"""compressed-tensors: bit streams along the rows, described by the keys of a config group's `weights`."""

from typing import Any

import torch

from ..bits import from_bytes, pack, unpack, word_count
from ..errors import WeightError
from ..scalars import E2M1, E4M3, INTEGERS, SCALARS, Scalar
from ..weight import FLOAT_DTYPES, QuantizedWeight, split_into_groups
from .planning import Plan
from .stored import CODE_DTYPES, E8M0, INDICES, WORDS, Stored, choice, size_pair, unless_symmetric

STRATEGIES = ("tensor", "channel", "group", "tensor_group", "block")
FORMATS = (
    *(f"{kind}-quantized" for kind in ("pack", "int", "float", "naive", "nvfp4-pack", "mxfp4-pack", "mxfp8")),
    "mixed-precision",
)


def read(
    stored: Stored,
    *,
    num_bits: int,
    type: str | None = None,
    symmetric: bool | None = None,
    strategy: str | None = None,
    group_size: int | None = None,
    block_structure: tuple[int, int] | None = None,
    actorder: str | bool | None = None,
    format: str | None = None,
    **calibration: Any,
) -> QuantizedWeight:
    choice("format", format, (*FORMATS, None))
    scalar, codes, inputs = _read_codes(stored, num_bits, type)
    shape = (outputs := codes.shape[-2]), inputs
    if strategy is None:
        single = stored.raw("weight_scale").numel() == torch.Size(stored.stack).numel()
        strategy = "block" if block_structure else "group" if group_size else "tensor" if single else "channel"
    block = _block(choice("strategy", strategy, STRATEGIES), shape, group_size, block_structure)

    if "weight_g_idx" in stored and (stored.raw("weight_g_idx", INDICES) == -1).all():
        stored.drop("weight_g_idx")  # allocated, and never filled in
    scale_dtypes = (*FLOAT_DTYPES, torch.float8_e4m3fn, E8M0, torch.uint8) if scalar.is_float else FLOAT_DTYPES
    if "weight_g_idx" in stored:
        scales = stored.get("weight_scale", scale_dtypes, outputs, None)
    elif actorder in ("group", "dynamic", True):
        raise WeightError(f"actorder is {actorder!r}, but weight_g_idx is missing")
    else:
        scales = stored.block_scales("weight_scale", scale_dtypes, shape, block)
    outer = None
    if "weight_global_scale" in stored or strategy == "tensor_group":
        outer = stored.single("weight_global_scale", FLOAT_DTYPES).float()
    if scales.dtype == torch.uint8:
        scales = scales.view(E8M0 if outer is None else torch.float8_e4m3fn)
    run, order = stored.grouped_run(scalar, codes, inputs, block[1], scales.shape[-1], "weight_g_idx")
    zeros = _read_zeros(stored, scalar, scales, symmetric)
    bias = stored.bias(outputs)
    return QuantizedWeight((run,), scales, zeros, order, outer, bias, block[0], outer_divides=outer is not None)


def _read_codes(stored: Stored, num_bits: int, type: str | None) -> tuple[Scalar, torch.Tensor, int]:
    name = "weight_packed" if "weight_packed" in stored else "weight"
    type = type or ("int" if stored.raw(name).dtype in (torch.int32, torch.int8) else "float")
    scalars = INTEGERS if choice("type", type, ("int", "float")) == "int" else {4: E2M1, 8: E4M3}
    scalar = scalars[choice("num_bits", num_bits, scalars)]
    if scalar.is_float:
        weight = stored.codes(name, CODE_DTYPES[scalar])
        codes, inputs = from_bytes(weight), weight.shape[-1] * 8 // scalar.bits
    elif name == "weight":
        weight = stored.codes(name, (torch.int8,))
        codes, inputs = pack(_unsigned(name, weight, scalar), scalar.bits), weight.shape[-1]
    else:
        codes = stored.codes(name)
        inputs = codes.shape[-1] * 32 // scalar.bits
    if "weight_shape" in stored:
        shape = stored.raw("weight_shape", INDICES).flatten()[:4].tolist()
        inputs = shape[-1] if codes.dtype == stored.raw(name).dtype else inputs
        if shape != [*codes.shape[:-1], inputs] or word_count(inputs, scalar.bits) != codes.shape[-1]:
            found = tuple(stored.raw(name).shape)
            raise WeightError(f"weight_shape is {tuple(shape)}, which {name} {found} does not hold at {num_bits} bits")
    return scalar, codes, inputs


def _block(strategy: str, shape: tuple[int, int], group_size: Any, block_structure: Any) -> tuple[int, int]:
    """The outputs and inputs that share a scale."""
    if strategy == "block":
        return size_pair("block_structure", block_structure)
    if strategy in ("group", "tensor_group"):
        return 1, split_into_groups(shape[1], group_size)[0]
    return shape if strategy == "tensor" else (1, shape[1])


def _read_zeros(stored: Stored, scalar: Scalar, scales: torch.Tensor, symmetric: bool | None) -> torch.Tensor | None:
    name, (rows, groups) = "weight_zero_point", scales.shape[-2:]
    if name not in stored and symmetric is not False:
        return None
    zeros = stored.raw(name)
    if scalar.is_float:
        if zeros.float().any():
            raise WeightError(f"{name} is not zero, but {scalar.name} codes take no zero points")
        return None
    if zeros.dtype == torch.int32:
        zeros = unpack(stored.get(name, WORDS, word_count(rows, scalar.bits), groups).mT, scalar.bits, rows).mT
    else:
        zeros = _unsigned(name, stored.block_scales(name, (torch.int8,), (rows, groups), (1, 1)), scalar)
    if symmetric and unless_symmetric(zeros, scalar) is not None:
        raise WeightError(f"the config says symmetric, but {name} is not zero")
    return None if symmetric else zeros


def _unsigned(name: str, values: torch.Tensor, scalar: Scalar) -> torch.Tensor:
    low, high = map(int, values.aminmax())
    if not -scalar.default_zero <= low <= high < scalar.default_zero:
        raise WeightError(f"{name} runs from {low} to {high}, which is out of range for {scalar.name}")
    return values.view(torch.uint8) + scalar.default_zero


def fit(
    plan: Plan,
    *,
    num_bits: int | None = None,
    group_size: int | None = None,
    symmetric: bool | None = None,
    scale_dtype: torch.dtype | None = None,
) -> None:
    """`plan.options` holds a config group's `weights`, and its `format`.

    The library's loader casts float scales to the model's type, and needs a `group_size` that divides the inputs.
    """
    plan.require_scalar(SCALARS.values(), num_bits)
    if plan.scalar == E2M1:
        plan.require_multiples(inputs=2)
    if plan.scalar.is_float and plan.is_mx():
        plan.mx_scales()
        format = "mxfp4-pack-quantized" if plan.scalar == E2M1 else "mxfp8-quantized"
    elif plan.scalar == E2M1:
        plan.nvfp4_scales(divides=True, act_order=True)
        format = "nvfp4-pack-quantized"
    else:
        plan.integer_zeros()
        if symmetric:
            plan.require_symmetric()
        plan.regroup(act_order=True, asked=group_size)
        if plan.act_order:
            plan.reblock()
        if symmetric is False and not plan.scalar.is_float:
            plan.zeros = plan.explicit_zeros()
        plan.float_scales(scale_dtype)
        format = "naive-quantized" if plan.scalar.is_float else "pack-quantized"

    if plan.block_rows == 1:
        strategy = "tensor_group" if plan.outer_scale is not None else "channel" if plan.group_size == -1 else "group"
    else:
        strategy = "tensor" if plan.block_rows >= plan.outputs and plan.group_size == -1 else "block"
    columns = plan.inputs if plan.group_size == -1 else plan.group_size
    plan.options = {
        "format": format,
        "num_bits": plan.bits,
        "type": "float" if plan.scalar.is_float else "int",
        "symmetric": plan.zeros is None,
        "strategy": strategy,
        "group_size": columns if strategy.endswith("group") else None,
        "block_structure": [plan.block_rows, columns] if strategy == "block" else None,
        "actorder": "group" if plan.act_order else None,
    }


def write(plan: Plan) -> dict[str, torch.Tensor]:
    scales = plan.scales.view(torch.uint8) if plan.scales.dtype == E8M0 else plan.scales
    tensors = {"weight_scale": scales[..., 0] if plan.options["strategy"] == "tensor" else scales}
    if plan.scalar == E4M3:
        tensors["weight"] = plan.code_bytes().view(torch.float8_e4m3fn)
    elif plan.scalar == E2M1:
        tensors["weight_packed"] = plan.code_bytes()
    else:
        tensors["weight_packed"] = plan.codes()
        tensors["weight_shape"] = torch.tensor(plan.weight.shape, device=plan.weight.device)
    if plan.zeros is not None and plan.block_rows > 1:
        signed = (plan.zeros - plan.scalar.default_zero).view(torch.int8)
        tensors["weight_zero_point"] = signed.reshape(tensors["weight_scale"].shape)
    elif plan.zeros is not None:
        tensors["weight_zero_point"] = pack(plan.zeros.mT, plan.bits).mT
    if plan.act_order:
        tensors["weight_g_idx"] = plan.input_groups()
    if plan.outer_scale is not None:
        tensors["weight_global_scale"] = plan.outer_scale
    return tensors
