"""FasterTransformer and EETQ: symmetric integers with a scale per output, laid out for one GPU generation."""

import torch

from ..bits import from_bytes, pack, pad, reinterpret, repeated, round_up, slabs, word_count
from ..errors import WeightError
from ..quantize import check_dense
from ..repack import Layout
from ..scalars import INTEGERS
from ..weight import FLOAT_DTYPES, QuantizedWeight, all_finite
from .planning import Plan
from .stored import Stored, choice, one_run

WIDTHS = (4, 8)
TILE = 64


def _layout(width: int, arch: int | None) -> Layout:
    pairs = 16 // width
    if arch is None:
        return Layout.of("n, k", "k, n", width)
    if arch < 75:
        return Layout.of("n pair odd, k", "k, n odd pair", width, pair=pairs, odd=2)
    # A few outputs take turns in tiles of 64 inputs, which are in the order that `ldmatrix` hands them to threads.
    sizes = {"turn": pairs, "part": 8 // pairs, "pair": pairs, "quad": 4, "odd": 2}
    return Layout.of("n turn, tile part pair quad odd", "n, tile turn part quad odd pair", width, **sizes)


def _multiples(width: int, arch: int | None) -> tuple[int, int]:
    """What must divide the outputs and the inputs."""
    if arch is not None and arch not in range(70, 90):
        raise WeightError(f"arch must be 70, 75 or 80 (also used on later GPUs), or None for unprocessed, not {arch!r}")
    return (8 // width, 1) if arch is None else (32 // width, 1) if arch < 75 else (TILE, TILE)


def _signs(width: int) -> int:
    """Flipping these turns two's complement into codes, and back."""
    return repeated(1 << width - 1, width)


def read(stored: Stored, *, bits: int = 8, arch: int | None = 80) -> QuantizedWeight:
    """`arch` is the compute capability that `weight` was processed for, which the tensors do not record."""
    bits = choice("bits", bits, WIDTHS)
    weight = stored.codes("weight", (torch.int8, torch.uint8))
    inputs, outputs = weight.shape[-2], weight.shape[-1] * 8 // bits
    multiples = _multiples(bits, arch)
    if outputs % multiples[0] or inputs % multiples[1]:
        raise WeightError(f"arch {arch} needs N and K to be multiples of {multiples}, not {(outputs, inputs)}")
    scales = stored.get("weight_scales", FLOAT_DTYPES, outputs)[..., None]
    words = from_bytes(weight)
    if multiples[1] == TILE:
        words = words.reshape(*stored.stack, outputs * bits // 16, -1)
    else:
        words = pad(words, round_up(inputs, 32 // bits), words.shape[-1])
    codes = _layout(bits, arch).inverse(words)[..., :outputs, :]
    if arch is None:
        codes ^= _signs(bits)
    return one_run(INTEGERS[bits], codes, inputs, -1, scales, bias=stored.bias(outputs))


def fit(plan: Plan, *, arch: int | None = 80, bits: int | None = None, scale_dtype: torch.dtype | None = None) -> None:
    """EETQ loads only 8 bits and float16 scales, so a folder should ask for those."""
    plan.require_scalar([INTEGERS[width] for width in WIDTHS], bits)
    plan.require_multiples(*_multiples(plan.bits, arch))
    plan.require_symmetric()
    plan.regroup([-1])
    plan.reblock()
    plan.float_scales(scale_dtype)
    plan.options = {"bits": plan.bits, "arch": arch}


def write(plan: Plan) -> dict[str, torch.Tensor]:
    width, arch, codes = plan.bits, plan.options["arch"], plan.codes()
    outputs = round_up(plan.outputs, 32 // width)
    words = _layout(width, arch)(pad(codes, outputs, codes.shape[-1]))
    if arch is None:
        words ^= _signs(width)
    octets = reinterpret(words.view(*plan.stack, -1, word_count(outputs, width)), torch.int8)
    return {"weight": octets[..., : plan.inputs, : plan.outputs * width // 8], "weight_scales": plan.scales[..., 0]}


def symmetric_quantize(weight_kn: torch.Tensor, bits: int, scale_dtype: torch.dtype | None = None) -> QuantizedWeight:
    """FasterTransformer's quantizer, bit for bit. It takes [K, N] or [E, K, N]: the transpose of a linear layer's."""
    scalar = INTEGERS[choice("bits", bits, WIDTHS)]
    check_dense(weight_kn)
    scale_dtype = choice("scale_dtype", scale_dtype or weight_kn.dtype, FLOAT_DTYPES)
    dense, offset = weight_kn.detach().mT, scalar.default_zero
    if not all_finite(weight_kn):
        raise WeightError("the weights hold NaN or infinity")
    steps = torch.maximum(dense.amax(-1, keepdim=True).abs(), dense.amin(-1, keepdim=True).abs()).float() / offset
    parts = []
    for rows in slabs(dense.shape[-2], dense[..., 0, :].numel(), dense.device):
        values = dense[..., rows, :].float() / steps[..., rows, :]
        # Ties go away from zero. An all-zero output divides 0 by 0, and gets the codes that the original leaves.
        values = values.trunc() + (2 * values.frac()).trunc()
        parts.append(pack(scalar.encode(values.nan_to_num_(127 if bits == 8 else -8) + offset), scalar.bits))
    return one_run(scalar, torch.cat(parts, -2), dense.shape[-1], -1, steps.to(scale_dtype))
