"""Random weights of each type that the GPU benchmark times."""

from dataclasses import replace

import torch

import sailfin
from sailfin import bits
from sailfin.scalars import INTEGERS
from sailfin.weight import Run, split_into_groups

_SYMMETRIC = {"group_size": 128, "symmetric": True}
_QUANTIZED = {
    **{f"int{width}": (f"int{width}", _SYMMETRIC) for width in INTEGERS},
    "int4-zeros": ("int4", {"group_size": 128, "symmetric": False}),
    "int4-g32-zeros": ("int4", {"group_size": 32, "symmetric": False}),
    "int4-channel": ("int4", {"group_size": -1, "symmetric": True}),
    "int8-channel": ("int8", {"group_size": -1, "symmetric": True}),
    "fp8": ("fp8", {"group_size": -1}),
    **{scheme: (scheme, {}) for scheme in ("mxfp8", "mxfp4", "nvfp4")},
}
TYPES = (*_QUANTIZED, "int4-act-order", "hqq", "fp8-block", "exl2")


def random_weight(kind: str, n: int, k: int, dtype: torch.dtype, device: str = "cuda") -> sailfin.QuantizedWeight:
    """Integers are symmetric in groups of 128 unless the name says otherwise."""
    if kind == "exl2":
        return _exl2(n, k, device)
    dense = torch.randn(n, k, dtype=dtype, device=device) * 0.02
    if kind == "int4-act-order":
        return replace(sailfin.quantize(dense, "int4", **_SYMMETRIC), order=torch.randperm(k, device=device).int())
    if kind == "hqq":
        weight = sailfin.quantize(dense, "int4", group_size=64, symmetric=False)
        return replace(weight, zeros=(weight.zeros + torch.rand(weight.zeros.shape, device=device)).to(dtype))
    if kind == "fp8-block":
        weight = sailfin.quantize(dense, "fp8", group_size=128)
        return replace(weight, scales=weight.scales[::128].float() * 1.01, block_rows=128)
    scheme, options = _QUANTIZED[kind]
    return sailfin.quantize(dense, scheme, **options)


def _exl2(n: int, k: int, device: str) -> sailfin.QuantizedWeight:
    """A common mix of ExLlama's converter: a tenth of the inputs at 5 bits and the rest at 4, in groups of 128."""
    wide = bits.round_up(k // 10, 128)
    runs = tuple(
        Run(
            INTEGERS[width],
            bits.pack(torch.randint(1 << width, (n, inputs), dtype=torch.uint8, device=device), width),
            split_into_groups(inputs, 128),
        )
        for width, inputs in ((5, wide), (4, k - wide))
    )
    groups = sum(len(run.group_sizes) for run in runs)
    return sailfin.QuantizedWeight(
        runs,
        torch.randint(8, 17, (n, groups), dtype=torch.uint8, device=device),
        order=torch.randperm(k, device=device).int(),
        scale_maxima=torch.full((groups,), 0.02, dtype=torch.float16, device=device),
    )
