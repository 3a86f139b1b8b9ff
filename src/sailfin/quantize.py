"""Round-to-nearest quantization of dense weights."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from . import bits
from .errors import WeightError
from .scalars import E2M1, E4M3, INTEGERS, Scalar
from .weight import FLOAT_DTYPES, QuantizedWeight, Run, split_into_groups


@dataclass(frozen=True)
class Scheme:
    scalar: Scalar
    group_size: int  # the default; fixed where the scheme has its own scale type
    symmetric: bool = True
    scale_dtype: torch.dtype | None = None


SCHEMES = {
    **{f"int{width}": Scheme(INTEGERS[width], 32, symmetric=False) for width in range(1, 8)},
    "int8": Scheme(INTEGERS[8], -1),
    "fp8": Scheme(E4M3, -1),
    "mxfp8": Scheme(E4M3, 32, scale_dtype=torch.float8_e8m0fnu),
    "mxfp4": Scheme(E2M1, 32, scale_dtype=torch.float8_e8m0fnu),
    "nvfp4": Scheme(E2M1, 16, scale_dtype=torch.float8_e4m3fn),
}
# A matrix gets float16 scales only if its largest scale is in this range.
HALF_SCALE_RANGE = (2.0**-20, 2.0**15)


def quantize(
    dense: torch.Tensor,
    scheme: str = "int4",
    group_size: int | None = None,
    symmetric: bool | None = None,
    *,
    bias: torch.Tensor | None = None,
    scale_dtype: torch.dtype | None = None,
) -> QuantizedWeight:
    """Quantize [N, K] or [E, N, K] weights on their device, scaling each group to its minimum and maximum.

    By default int1 to int7 have groups of 32 with zero points; int8 and fp8 have one symmetric group per output
    (`group_size=-1`). Their scales are bfloat16 for bfloat16 weights, and otherwise float16.
    """
    rule = resolve_scheme(scheme, group_size, symmetric, scale_dtype)
    check_dense(dense)
    *stack, inputs = dense.shape
    sizes = split_into_groups(inputs, rule.group_size)
    rows = dense.detach().reshape(-1, inputs)
    slabs = list(bits.slabs(len(rows), inputs, rows.device))

    low, high = torch.empty(2, len(rows), len(sizes), dtype=torch.float32, device=rows.device)
    for slab in slabs:
        groups = _grouped(rows[slab], sizes[0])
        low[slab], high[slab] = groups.amin(-1).clamp_(max=0), groups.amax(-1).clamp_(min=0)
    if not (low.min().isfinite() and high.max().isfinite()):
        raise WeightError("the weights hold NaN or infinity")
    scales, outer = _encode_scales(_ideal_steps(low, high, rule).view(*stack, -1), rule.scale_dtype, dense.dtype)
    steps = (scales.float() if outer is None else scales.float() * outer[..., None]).view_as(low)
    zeros = None if rule.symmetric else (-low / steps).round_().clamp_(0, rule.scalar.largest)

    codes = rows.new_empty(len(rows), bits.word_count(inputs, rule.scalar.bits), dtype=torch.int32)
    for slab in slabs:
        values = _grouped(rows[slab], sizes[0]) / steps[slab, :, None]
        if not rule.scalar.is_float:
            values.round_().add_(rule.scalar.default_zero if zeros is None else zeros[slab, :, None])
        codes[slab] = bits.pack(rule.scalar.encode(values).flatten(1)[:, :inputs], rule.scalar.bits)
    return QuantizedWeight(
        (Run(rule.scalar, codes.view(*stack, -1), sizes),),
        scales,
        zeros=None if zeros is None else zeros.to(torch.uint8).view(scales.shape),
        outer_scale=outer,
        bias=bias.detach() if isinstance(bias, torch.Tensor) else bias,
    )


def resolve_scheme(
    scheme: str, group_size: int | None = None, symmetric: bool | None = None, scale_dtype: torch.dtype | None = None
) -> Scheme:
    """The scheme with these choices, checked, and with its defaults for the rest."""
    if not isinstance(scheme, str) or scheme not in SCHEMES:
        raise WeightError(f"unknown scheme {scheme!r}; the schemes are {', '.join(SCHEMES)}")
    rule = SCHEMES[scheme]
    if group_size is not None:
        split_into_groups(1, group_size)
    if rule.scale_dtype and group_size not in (None, rule.group_size):
        raise WeightError(f"{scheme} has groups of {rule.group_size}, not {group_size}")
    if scale_dtype not in (None, *((rule.scale_dtype,) if rule.scale_dtype else FLOAT_DTYPES)):
        raise WeightError(f"{scheme} cannot have {scale_dtype} scales")
    symmetric = rule.symmetric if symmetric is None else symmetric
    if rule.scalar.is_float and not symmetric:
        raise WeightError(f"{scheme} has no zero points, so it is always symmetric")
    return Scheme(rule.scalar, group_size or rule.group_size, symmetric, scale_dtype or rule.scale_dtype)


def check_dense(dense: torch.Tensor) -> None:
    if not isinstance(dense, torch.Tensor):
        raise WeightError(f"the weights must be a tensor, not {type(dense).__name__}")
    if dense.dtype not in (*FLOAT_DTYPES, torch.float64):
        raise WeightError(f"the weights must be float16, bfloat16, float32 or float64, not {dense.dtype}")
    if dense.ndim not in (2, 3) or not dense.numel():
        raise WeightError(f"the weights must be a matrix or a stack of them, not of shape {tuple(dense.shape)}")
    if dense.is_meta:
        raise WeightError("the weights are on the meta device, so they hold no values")


def _grouped(rows: torch.Tensor, size: int) -> torch.Tensor:
    """float32 [rows, groups, size]. Zeros fill a short last group: every range holds 0 anyway."""
    rows = rows.float()
    return (F.pad(rows, (0, -rows.shape[1] % size)) if rows.shape[1] % size else rows).unflatten(1, (-1, size))


def _ideal_steps(low: torch.Tensor, high: torch.Tensor, rule: Scheme) -> torch.Tensor:
    scalar = rule.scalar
    # A tensor, because a GPU divides by a number through its reciprocal, and would give other bits than the CPU.
    largest = low.new_full((), scalar.largest)
    if not rule.symmetric:
        return (high / 2 - low / 2) / (largest / 2)
    if scalar.bits == 1:
        # The only values are -1 and 0, so the scale's sign picks the side with the largest weight.
        return torch.where(high > -low, -high, -low)
    return torch.maximum(high, -low) / (largest if scalar.is_float else largest / 2)


def _encode_scales(
    steps: torch.Tensor, dtype: torch.dtype | None, dense_dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Scales that are never 0, and the outer scale."""
    if dtype == torch.float8_e8m0fnu:
        return _exponent_above(steps.clamp(min=2.0**-126)).to(torch.uint8).view(dtype), None
    if dtype == torch.float8_e4m3fn:
        # A power of two is as exact a divisor as a multiplier, so every NVFP4 format can hold the result.
        peak = steps.amax((-2, -1))[..., None] / steps.new_full((), E4M3.largest)
        outer = (_exponent_above(torch.where(peak > 0, peak, 1).clamp(min=2.0**-110)) << 23).view(torch.float32)
        return (steps / outer[..., None]).clamp_(torch.finfo(dtype).tiny, E4M3.largest).to(dtype), outer
    if dtype is None:
        largest = float(steps.abs().max())
        in_range = largest == 0 or HALF_SCALE_RANGE[0] <= largest <= HALF_SCALE_RANGE[1]
        dtype = torch.float16 if in_range and dense_dtype != torch.bfloat16 else torch.bfloat16
        # These bfloat16 scales are float16 numbers too, so formats that store float16 hold them exactly.
        steps = _round_away(steps, torch.float16).float() if in_range else steps
    scales = _round_away(steps, dtype)
    if not math.isfinite(scales.abs().max()):
        raise WeightError(f"the weights are too large for {dtype} scales")
    return scales, None


def _exponent_above(values: torch.Tensor) -> torch.Tensor:
    """The biased exponent of the first power of two that is at least each float32."""
    return values.view(torch.int32) + (1 << 23) - 1 >> 23


def _round_away(steps: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Away from zero, so that no weight clips and no scale vanishes."""
    sizes = steps.abs().clamp_(min=torch.finfo(torch.float32).tiny)
    nearest = sizes.to(dtype)
    above = (nearest.view(torch.int32 if dtype.itemsize == 4 else torch.int16) + (nearest < sizes)).view(dtype)
    return torch.where(steps < 0, -above, above)
