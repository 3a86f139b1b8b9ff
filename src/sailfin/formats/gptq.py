"""GPTQ: bit streams down the columns of `qweight`. Version 1 stores each zero point minus one."""

import logging

import torch

from ..bits import pack, repeated, unpack, word_count
from ..errors import WeightError
from ..scalars import INTEGERS, Scalar
from ..weight import FLOAT_DTYPES, QuantizedWeight
from .planning import Plan
from .stored import INDICES, WORDS, Stored, choice, unless_symmetric

logger = logging.getLogger(__name__)
WIDTHS = (2, 3, 4, 8)


def read(
    version: int, stored: Stored, *, bits: int, group_size: int, sym: bool | None = None, zero_wrap: str | None = None
) -> QuantizedWeight:
    """`sym` is the config's claim. `zero_wrap` says how version 1 took 1 from a zero point of 0: with a borrow from
    the rest of the "word" (GPTQModel and Sailfin), within its "field", or None if that is not known.
    """
    scalar = INTEGERS[choice("bits", bits, WIDTHS)]
    choice("zero_wrap", zero_wrap, (None, "word", "field"))
    qweight = stored.codes("qweight")
    rows, outputs = qweight.shape[-2:]
    inputs = rows * 32 // scalar.bits
    if "g_idx" in stored:
        inputs = len(stored.get("g_idx", INDICES, None, stacked=False))
    elif rows * 32 % scalar.bits:
        raise WeightError(f"the {rows} rows of qweight do not hold a whole number of {bits}-bit codes")
    stored.get("qweight", WORDS, word_count(inputs, scalar.bits), outputs)
    scales = stored.get("scales", FLOAT_DTYPES, None, outputs)
    run, order = stored.grouped_run(scalar, qweight.mT, inputs, group_size, scales.shape[-2], "g_idx")
    zeros = None
    if "qzeros" in stored:
        qzeros = stored.get("qzeros", WORDS, scales.shape[-2], word_count(outputs, scalar.bits))
        zeros = _decode_zeros(qzeros, scalar, outputs, version, sym, zero_wrap)
    return QuantizedWeight((run,), scales.mT, zeros, order, bias=stored.bias(outputs))


def _decode_zeros(
    qzeros: torch.Tensor, scalar: Scalar, outputs: int, version: int, sym: bool | None, zero_wrap: str | None
) -> torch.Tensor | None:
    width, top = scalar.bits, int(scalar.largest)
    zeros = unpack(qzeros, width, outputs)
    low, high = map(int, zeros.aminmax())
    if low == high == scalar.default_zero - (version == 2) and sym is not False:
        action = "using the symmetric zero point" if sym else "pass sym=True if the weight is symmetric"
        logger.warning("qzeros is labelled GPTQ v%d but looks like a symmetric v%d; %s", version, 3 - version, action)
        if sym:
            return None
    if version == 1:
        if high == top and zero_wrap is None:
            logger.warning(
                "qzeros has all-ones fields, which producers of GPTQ v1 write differently; assuming GPTQModel"
            )
        if high == top and zero_wrap != "word" and (qzeros == -1).any():
            logger.warning("qzeros has all-ones words: an old GPTQ packer may have lost these zero points")
        if high < top or width == 3 or zero_wrap == "field":
            zeros = zeros + 1 & top
        else:
            zeros = unpack(qzeros + repeated(1, width), width, outputs)
    return unless_symmetric(zeros.mT, scalar)


def fit(
    version: int,
    plan: Plan,
    *,
    bits: int | None = None,
    group_size: int | None = None,
    scale_dtype: torch.dtype | None = None,
) -> None:
    """Scales keep their type by default. GPTQModel loads them as float16, so a folder should ask for that."""
    plan.require_scalar([INTEGERS[width] for width in WIDTHS], bits)
    plan.integer_zeros()
    plan.regroup(act_order=True, asked=group_size)
    plan.reblock()
    plan.float_scales(scale_dtype)
    plan.options = {"bits": plan.bits, "group_size": plan.group_size, "sym": plan.symmetric}
    if version == 1:
        plan.options["zero_wrap"] = "word"


def write(version: int, plan: Plan) -> dict[str, torch.Tensor]:
    zeros = plan.explicit_zeros().mT
    qzeros = pack(zeros - 1 & 7 if version == 1 and plan.bits == 3 else zeros, plan.bits)
    if version == 1 and plan.bits != 3:
        qzeros = qzeros - repeated(1, plan.bits)
    return {"qweight": plan.codes().mT, "qzeros": qzeros, "scales": plan.scales.mT, "g_idx": plan.input_groups()}
