"""AWQ. The GEMM form packs along the outputs, even ones first in each word; the GEMV form packs along the inputs."""

import torch

from ..bits import ceil_div, pack, pad, round_up, unpack
from ..repack import Layout
from ..scalars import INTEGERS
from ..weight import FLOAT_DTYPES, QuantizedWeight, split_into_groups
from .planning import Plan
from .stored import WORDS, Stored, choice, one_run, unless_symmetric

GEMM_CODES = {b: Layout.of("word pair odd, k", "k, word odd pair", b, pair=16 // b, odd=2) for b in (4, 8)}
GEMM_ZEROS = {b: Layout.of("word pair odd", "word odd pair", b, pair=16 // b, odd=2) for b in (4, 8)}


def read_gemm(stored: Stored, *, bits: int = 4, group_size: int) -> QuantizedWeight:
    bits = choice("bits", bits, GEMM_CODES)
    qweight = stored.codes("qweight")
    inputs, words = qweight.shape[-2:]
    outputs, groups = words * 32 // bits, len(split_into_groups(inputs, group_size))
    scales = stored.get("scales", FLOAT_DTYPES, groups, outputs).mT
    zeros = unpack(GEMM_ZEROS[bits].inverse(stored.get("qzeros", WORDS, groups, words)), bits, outputs).mT
    codes = GEMM_CODES[bits].inverse(pad(qweight, round_up(inputs, 32 // bits), words))
    scalar, bias = INTEGERS[bits], stored.bias(outputs)
    return one_run(scalar, codes, inputs, group_size, scales, zeros=unless_symmetric(zeros, scalar), bias=bias)


def fit_gemm(
    plan: Plan, *, bits: int | None = None, group_size: int | None = None, scale_dtype: torch.dtype | None = None
) -> None:
    """AWQ's own tools load only 4 bits and float16 scales, so a folder should ask for those."""
    plan.require_scalar([INTEGERS[width] for width in GEMM_CODES], bits)
    plan.require_multiples(outputs=32 // plan.bits)
    plan.regroup(asked=group_size)
    _fit_tables(plan, scale_dtype)


def write_gemm(plan: Plan) -> dict[str, torch.Tensor]:
    return {
        "qweight": GEMM_CODES[plan.bits](plan.codes())[..., : plan.inputs, :],
        "qzeros": GEMM_ZEROS[plan.bits](pack(plan.explicit_zeros().mT, plan.bits)),
        "scales": plan.scales.mT,
    }


def read_gemv(stored: Stored, *, bits: int = 4, group_size: int) -> QuantizedWeight:
    scalar = INTEGERS[choice("bits", bits, (4,))]
    qweight = stored.codes("qweight")
    outputs, inputs = qweight.shape[-2], qweight.shape[-1] * 8
    sizes = split_into_groups(inputs, group_size)
    words = _gemv_zero_words(sizes)
    scales = stored.get("scales", FLOAT_DTYPES, outputs, 8 * words)[..., : len(sizes)]
    zeros = unless_symmetric(unpack(stored.get("qzeros", WORDS, outputs, words), 4, len(sizes)), scalar)
    return one_run(scalar, qweight, inputs, group_size, scales, zeros=zeros, bias=stored.bias(outputs))


def fit_gemv(
    plan: Plan, *, bits: int | None = None, group_size: int | None = None, scale_dtype: torch.dtype | None = None
) -> None:
    plan.require_scalar([INTEGERS[4]], bits)
    plan.require_multiples(inputs=8)
    large = [size for size in (group_size, plan.group_size) if isinstance(size, int) and size > 128]
    plan.regroup([*large, -1, 128, 64, 32], asked=group_size)
    _fit_tables(plan, scale_dtype)


def write_gemv(plan: Plan) -> dict[str, torch.Tensor]:
    columns = 8 * _gemv_zero_words(plan.group_sizes)
    return {
        "qweight": plan.codes(),
        "qzeros": pack(pad(plan.explicit_zeros(), plan.outputs, columns), 4),
        "scales": pad(plan.scales, plan.outputs, columns),
    }


def _fit_tables(plan: Plan, scale_dtype: torch.dtype | None) -> None:
    plan.integer_zeros()
    plan.reblock()
    plan.float_scales(scale_dtype)
    plan.options = {"bits": plan.bits, "group_size": plan.group_size}


def _gemv_zero_words(group_sizes: tuple[int, ...]) -> int:
    return round_up(ceil_div(len(group_sizes), 8), {32: 4, 64: 2}.get(group_sizes[0], 1))
