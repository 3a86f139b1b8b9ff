"""Marlin's layouts, the original `B`, `s` checkpoint, and the functions that engines call to prepare a layer.

Codes go in tiles of 16 inputs by 64 outputs, in the order in which a warp's threads feed the tensor cores.
"""

import math

import torch

from .. import repack
from ..bits import ceil_div, pack, pad, round_up, unpack, word_count
from ..errors import WeightError
from ..quantize import SCHEMES
from ..repack import Layout
from ..scalars import E2M1, E4M3, INTEGERS, Scalar
from ..weight import FLOAT_DTYPES, QuantizedWeight, all_finite, split_into_groups
from .planning import Plan
from .stored import E8M0, INDICES, WORDS, Stored, check_permutation, choice, one_run, size_pair

_AXES = {"block": 4, "n8": 2, "lane": 8, "k8": 2, "quad": 4, "k1": 2}
_INPUTS, _OUTPUTS = "row k8 quad k1", "tile block n8 lane"
_TILED = {4: "row, tile lane quad block k1 n8 k8", 8: "row, tile lane quad block n8 k1 k8"}
CODES = {b: Layout.of(f"{_OUTPUTS}, {_INPUTS}", _TILED[b], b, **_AXES) for b in _TILED}
# AWQ keeps the even outputs of each word first.
_AWQ_LANES = {4: "odd high pair", 8: "high odd pair"}
FROM_AWQ = {
    b: Layout.of(
        f"{_INPUTS}, tile block n8 {lanes}",
        _TILED[b].replace("lane", "high pair odd"),
        b,
        high=2,
        pair=2,
        odd=2,
        **_AXES,
    )
    for b, lanes in _AWQ_LANES.items()
}
# Orders of the outputs: WIDE for grouped scales and all zero points, NARROW for one row of scales and for the bias.
WIDE = Layout.of("tile column lane", "tile lane column", column=8, lane=8)
NARROW = Layout.of("tile column quad odd", "tile quad column odd", column=4, quad=4, odd=2)
EVEN_FIRST = {b: Layout.of("word pair odd", "word odd pair", pair=16 // b, odd=2) for b in _TILED}

HALVES = (torch.float16, torch.bfloat16)
GROUP_SIZES = {
    "int4": (-1, 128, 64, 32),
    "int8": (-1, 128, 64, 32),
    "fp8": (-1, 128),
    "mxfp8": (32,),
    "mxfp4": (32,),
    "nvfp4": (16,),
}
# The kernel reads float codes without moving their exponent bias, so the scales make up for it.
FP8_FACTOR = {torch.float16: 2.0**8, torch.bfloat16: 2.0**120}
NVFP4_FACTOR = {torch.float16: 2.0**7, torch.bfloat16: 2.0**119}


def read(
    stored: Stored,
    *,
    scheme: str,
    group_size: int | None = None,
    shape: tuple[int, ...] | None = None,
    dtype: torch.dtype | None = None,
) -> QuantizedWeight:
    """`shape` is the weight's, (N, K), before padding. Without it the padding becomes part of the weight."""
    scalar = SCHEMES[choice("scheme", scheme, GROUP_SIZES)].scalar
    choice("dtype", dtype, (*HALVES, None))
    codes = _read_codes(stored, "qweight", scalar)
    padded = codes.shape[-2], codes.shape[-1] * 32 // scalar.bits
    if isinstance(shape, list | tuple) and tuple(shape[:-2]) == stored.stack:
        shape = shape[-2:]
    outputs, inputs = padded if shape is None else size_pair("shape", shape)
    if group_size is None:
        rows = stored.get("scales", None, None, None).shape[-2]
        group_size = SCHEMES[scheme].group_size if SCHEMES[scheme].scale_dtype else ceil_div(padded[1], rows)
    elif SCHEMES[scheme].scale_dtype:
        choice("group_size", group_size, GROUP_SIZES[scheme])
    groups = len(split_into_groups(inputs, group_size))
    group_size = -1 if groups == 1 and -1 in GROUP_SIZES[scheme] else group_size
    if padded not in ((outputs, inputs), marlin_padded_nk(outputs, inputs, group_size)):
        raise WeightError(
            f"qweight holds {padded}, which is not {(outputs, inputs)} padded for group_size {group_size}"
        )

    table = len(split_into_groups(padded[1], group_size)), padded[0]
    bias = NARROW.inverse(stored.get("bias", FLOAT_DTYPES, padded[0]))[..., :outputs] if "bias" in stored else None
    scales, outer = _read_scales(stored, scheme, table, dtype or _bias_half(bias))
    zeros = _read_zeros(stored, scalar, table)[..., :groups, :outputs].mT if "zeros" in stored else None
    scales = scales[..., :groups, :outputs].mT
    order = _read_order(stored, inputs, group_size)
    fields = {"zeros": zeros, "order": order, "outer_scale": outer, "bias": bias}
    return one_run(scalar, codes[..., :outputs, :], inputs, group_size, scales, **fields)


def _read_codes(stored: Stored, name: str, scalar: Scalar) -> torch.Tensor:
    tiled = stored.codes(name)
    if tiled.shape[-1] % (32 * scalar.bits):
        raise WeightError(f"{name} has shape {tuple(tiled.shape)}, which is not whole tiles of {scalar.name} codes")
    return CODES[scalar.bits].inverse(tiled)


def _read_scales(
    stored: Stored, scheme: str, table: tuple[int, int], dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor | None]:
    byte_type = SCHEMES[scheme].scale_dtype
    if byte_type is None:
        scales = _scale_order(table[0]).inverse(stored.get("scales", HALVES, *table))
        if scheme != "fp8":
            return scales, None
        exact = scales.float() / FP8_FACTOR[scales.dtype]
        return exact.to(scales.dtype) if torch.equal(exact.to(scales.dtype).float(), exact) else exact, None
    octets = stored.get("scales", (torch.uint8, byte_type), *table).view(torch.uint8)
    octets = _scale_order(table[0]).inverse(EVEN_FIRST[8].inverse(octets))
    if scheme != "nvfp4":
        return octets.view(E8M0), None
    exact = (octets.short() << 7).view(torch.float16).float() / 128
    scales = exact.to(byte_type) if torch.equal(exact.to(byte_type).float(), exact) else exact
    return scales, stored.single("global_scale", FLOAT_DTYPES).float() / NVFP4_FACTOR[dtype]


def _read_zeros(stored: Stored, scalar: Scalar, table: tuple[int, int]) -> torch.Tensor:
    if stored.raw("zeros").is_floating_point():
        return WIDE.inverse(stored.get("zeros", (torch.float16,), *table))
    words = stored.get("zeros", WORDS, table[0], word_count(table[1], scalar.bits))
    return WIDE.inverse(EVEN_FIRST[scalar.bits].inverse(unpack(words, scalar.bits, table[1])))


def _read_order(stored: Stored, inputs: int, group_size: int) -> torch.Tensor | None:
    if "g_idx" in stored:
        index = stored.get("g_idx", INDICES, inputs, stacked=False)
        if not torch.equal(
            index.long(), torch.arange(inputs, device=index.device) // split_into_groups(inputs, group_size)[0]
        ):
            raise WeightError(f"g_idx must be sorted into groups of {group_size}")
    return check_permutation("perm", stored.get("perm", INDICES, inputs, stacked=False)) if "perm" in stored else None


def fit(
    plan: Plan, *, dtype: torch.dtype | None = None, bits: int | None = None, group_size: int | None = None
) -> None:
    """Only what Marlin's kernels are built for. `dtype` is the activations' type: by default one that is exact."""
    choice("dtype", dtype, (*HALVES, None))
    plan.require_scalar([INTEGERS[4], INTEGERS[8], E4M3, E2M1], bits)
    if not plan.scalar.is_float:
        scheme = plan.scalar.name
        _fit_integers(plan, dtype, group_size)
    elif plan.is_mx():
        scheme, dtype = f"mxfp{plan.bits}", dtype or torch.bfloat16
        if dtype != torch.bfloat16:
            plan.refuse("its MX kernels take only bfloat16")
        plan.mx_scales()
    elif plan.scalar == E2M1:
        scheme, dtype = "nvfp4", dtype or _bias_half(plan.bias)
        _fit_nvfp4(plan, dtype)
    else:
        scheme = "fp8"
        plan.regroup(GROUP_SIZES[scheme], asked=group_size)
        plan.reblock()
        plan.float_scales(dtype, HALVES)
        if not all_finite(plan.scales * FP8_FACTOR[plan.scales.dtype]):
            plan.refuse("its FP8 scales must be under 256")
    if len(plan.group_sizes) == 1 and -1 in GROUP_SIZES[scheme]:
        plan.group_size = -1
    dtype = dtype or plan.scales.dtype
    plan.bias = None if plan.bias is None else plan.cast("bias", plan.bias, [dtype])
    plan.options = {"scheme": scheme, "group_size": plan.group_size, "shape": plan.weight.shape, "dtype": dtype}


def _fit_integers(plan: Plan, dtype: torch.dtype | None, group_size: int | None) -> None:
    fractional = plan.zeros is not None and plan.zeros.is_floating_point() and not plan.has_integer_zeros()
    if fractional and plan.bits == 4 and dtype != torch.bfloat16 and plan.inputs > 64 and plan.has_groups(64):
        plan.regroup([64], asked=group_size)
        plan.zeros, dtype = plan.cast("zero points", plan.explicit_zeros(), [torch.float16]), torch.float16
    else:
        plan.integer_zeros("it has float zero points only for 4 bits, several groups of 64 and float16")
        plan.regroup(GROUP_SIZES["int4"], act_order=True, asked=group_size)
    if plan.order is not None:
        if not plan.symmetric:
            plan.refuse("it has act-order only for symmetric weights")
        plan.zeros = None
        if marlin_padded_nk(plan.outputs, plan.inputs, plan.group_size) != (plan.outputs, plan.inputs):
            plan.refuse(f"it cannot pad an act-order layer, and {plan.weight.shape} is not whole tiles and groups")
    plan.reblock()
    plan.float_scales(dtype, HALVES)


def _fit_nvfp4(plan: Plan, dtype: torch.dtype) -> None:
    plan.nvfp4_scales(divides=False)
    assert plan.outer_scale is not None
    scales = plan.scales.float()
    if scales.min() < 0:
        plan.refuse("its NVFP4 scales have no sign")
    if dtype == torch.bfloat16:
        headroom = plan.e4m3_headroom(scales)
        scales, plan.outer_scale = scales * headroom[..., None], plan.outer_scale.double() / headroom
    subnormal = scales < 2.0**-6
    if (subnormal & (scales > 0)).any():
        plan.lose("it turns NVFP4 scales under 2^-6 into 0")
    plan.scales = (
        (scales.masked_fill(subnormal, 0) * 128).half().view(torch.int16).bitwise_right_shift(7).to(torch.uint8)
    )
    plan.outer_scale = plan.cast("global scale", plan.outer_scale.double() * NVFP4_FACTOR[dtype], [torch.float32])


def write(plan: Plan) -> dict[str, torch.Tensor]:
    outputs, inputs = marlin_padded_nk(plan.outputs, plan.inputs, plan.group_size)
    groups = len(split_into_groups(inputs, plan.group_size))
    scales = plan.scales.view(torch.uint8) if plan.scales.dtype == E8M0 else plan.scales
    scales = _scale_order(groups)(pad(scales.mT, groups, outputs))
    if scales.dtype == torch.uint8:
        scales = EVEN_FIRST[8](scales)
    elif plan.scalar == E4M3:
        scales = scales * FP8_FACTOR[scales.dtype]
    codes = pad(plan.codes(plan.order), outputs, word_count(inputs, plan.bits))
    tensors = {"qweight": CODES[plan.bits](codes), "scales": scales}
    if plan.zeros is not None:
        zeros = WIDE(pad(plan.zeros.mT, groups, outputs))
        tensors["zeros"] = zeros if zeros.is_floating_point() else pack(EVEN_FIRST[plan.bits](zeros), plan.bits)
    if plan.order is not None:
        tensors |= {"perm": plan.order, "g_idx": plan.input_groups()[plan.order]}
    if plan.outer_scale is not None:
        tensors["global_scale"] = plan.outer_scale
    if plan.bias is not None:
        tensors["bias"] = NARROW(pad(plan.bias[..., None, :], 1, outputs))[..., 0, :]
    return tensors


def read_legacy(stored: Stored, *, group_size: int) -> QuantizedWeight:
    codes = _read_codes(stored, "B", INTEGERS[4])
    outputs, inputs = codes.shape[-2], codes.shape[-1] * 8
    groups = len(split_into_groups(inputs, group_size))
    scales = _scale_order(groups).inverse(stored.get("s", (torch.float16,), groups, outputs))
    return one_run(INTEGERS[4], codes, inputs, group_size, scales.mT, bias=stored.bias(outputs))


def fit_legacy(plan: Plan, *, bits: int | None = None, group_size: int | None = None) -> None:
    plan.require_scalar([INTEGERS[4]], bits)
    plan.require_symmetric()
    plan.require_multiples(outputs=256, inputs=128)
    plan.regroup((-1, 128), asked=group_size)
    plan.reblock()
    plan.float_scales(torch.float16)
    plan.options = {"group_size": plan.group_size}


def write_legacy(plan: Plan) -> dict[str, torch.Tensor]:
    return {"B": CODES[4](plan.codes()), "s": _scale_order(len(plan.group_sizes))(plan.scales.mT)}


def _scale_order(rows: int) -> Layout:
    return WIDE if rows > 1 else NARROW


def _bias_half(bias: torch.Tensor | None) -> torch.dtype:
    return bias.dtype if bias is not None and bias.dtype in HALVES else torch.float16


def marlin_padded_nk(size_n: int, size_k: int, group_size: int = -1) -> tuple[int, int]:
    """The smallest (N, K) of whole kernel tiles and whole groups."""
    size_pair("size_n and size_k", (size_n, size_k))
    unit = max(group_size, 1)
    shapes = [(round_up(size_n, n), round_up(size_k, math.lcm(k, unit))) for n, k in ((64, 128), (128, 64))]
    return min(shapes, key=lambda shape: (math.prod(shape), sum(shape)))


def gptq_marlin_repack(
    b_q_weight: torch.Tensor, perm: torch.Tensor | None, size_k: int, size_n: int, num_bits: int
) -> torch.Tensor:
    """GPTQ's `qweight` in Marlin's tiles. Row j of the result is row `perm[j]`, unless `perm` is empty."""
    _check_tiles(size_k, size_n, num_bits)
    codes = _expect("b_q_weight", b_q_weight, size_k * num_bits // 32, size_n).T
    if perm is not None and perm.numel():
        if perm.shape != (size_k,) or perm.dtype not in INDICES:
            raise WeightError(f"perm must hold {size_k} integers or none, not be {perm.dtype} {tuple(perm.shape)}")
        perm = perm.to(codes.device)
        check_permutation("perm", perm)
        codes = repack.take_columns(codes, num_bits, perm)
    return CODES[num_bits](codes)


def awq_marlin_repack(b_q_weight: torch.Tensor, size_k: int, size_n: int, num_bits: int) -> torch.Tensor:
    """AWQ's `qweight` in Marlin's tiles."""
    _check_tiles(size_k, size_n, num_bits)
    return FROM_AWQ[num_bits](_expect("b_q_weight", b_q_weight, size_k, size_n * num_bits // 32))


def marlin_permute_scales(s: torch.Tensor, size_k: int, size_n: int, group_size: int) -> torch.Tensor:
    """[G, N] scales in the kernel's order. Float zero points take the order of grouped scales."""
    grouped = group_size != -1 and group_size < size_k
    unit = 64 if grouped else 32
    if size_n < 1 or size_n % unit or not s.numel() or s.numel() % size_n:
        raise WeightError(f"s of shape {tuple(s.shape)} must be rows of size_n = {size_n}, a multiple of {unit}")
    return (WIDE if grouped else NARROW)(s.reshape(-1, size_n))


def marlin_permute_bias(s: torch.Tensor) -> torch.Tensor:
    return marlin_permute_scales(s, 1, s.numel(), -1).view(s.shape)


def awq_to_marlin_zero_points(q_zp_packed: torch.Tensor, size_k: int, size_n: int, num_bits: int) -> torch.Tensor:
    """AWQ's `qzeros` in the kernel's order. As in engines, `size_k` is the number of groups."""
    _check_tiles(16, size_n, num_bits)
    zeros = unpack(_expect("q_zp_packed", q_zp_packed, size_k, size_n * num_bits // 32), num_bits, size_n)
    return pack(EVEN_FIRST[num_bits](WIDE(EVEN_FIRST[num_bits].inverse(zeros))), num_bits)


def _check_tiles(size_k: int, size_n: int, num_bits: int) -> None:
    choice("num_bits", num_bits, CODES)
    if size_k < 1 or size_n < 1 or size_k % 16 or size_n % 64:
        raise WeightError(
            f"size_k = {size_k} and size_n = {size_n} must be multiples of 16 and 64: see marlin_padded_nk"
        )


def _expect(name: str, words: torch.Tensor, *shape: int) -> torch.Tensor:
    if words.shape != shape or words.dtype != torch.int32:
        raise WeightError(f"{name} must be torch.int32 {shape}, not {words.dtype} {tuple(words.shape)}")
    return words
