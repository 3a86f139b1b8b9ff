"""What `activations="fp8"` and `"int8"` compute, and the same arithmetic in torch.

Each row of x is scaled so that its largest value is the type's. The weights are rounded to the type as well, with their
group scales inside, so that the tensor cores can sum over all of K.
"""

import torch

from ..scalars import Scalar
from . import panels
from .segments import TOP_EXPONENT, Mode, Segmented

FEWEST_ROWS = 256  # below this, 8 bits would lose accuracy and gain no speed
MOST_INPUTS = 1 << 17  # an int32 holds the sum of this many products
SMALLEST_ROW = 1e-30  # keeps the scale of a row of zeros finite
LARGEST = {"fp8": 448.0, "int8": 127.0}


def applies(mode: Mode, rows: int, inputs: int) -> bool:
    return mode.activations is not None and rows >= FEWEST_ROWS and inputs <= MOST_INPUTS


def weight_gain(activations: str, scalar: Scalar, scaled: bool, has_zeros: bool) -> float:
    """Brings normalised weights into the type's range, exactly where that is possible. float16 holds it."""
    if scaled:
        return (127 if activations == "int8" else 256) * 0.5**TOP_EXPONENT
    if activations == "fp8":
        return 1.0
    if scalar.is_float:
        return min(1 / scalar.value(1), int(127 * 256 / scalar.largest) / 256)
    return 127 / 256 if has_zeros and scalar.bits == 8 else 1.0


def _rounded(values: torch.Tensor, activations: str) -> torch.Tensor:
    return values.round() if activations == "int8" else values.to(torch.float8_e4m3fn).float()


class _RoundedWeight(Segmented):
    def dequantize(self, rows: slice = slice(None)) -> torch.Tensor:
        activations, first = str(self.mode.activations), self.segments[0]
        gain = weight_gain(activations, first.scalar, first.scales is not None, first.zeros is not None)
        normalised = Segmented(self.inputs, self.segments, self.gather, torch.full_like(self.factors, gain), None)
        return _rounded(normalised.dequantize(rows), activations) * (self.factors[rows, None] / gain)


def multiply(weight: Segmented, x: torch.Tensor, out: torch.Tensor) -> None:
    """For measuring the cost in quality with no GPU. It is slower than the 16-bit kernels."""
    activations, x = str(weight.mode.activations), x.reshape(-1, weight.inputs).float()
    row_scales = x.abs().amax(1, keepdim=True).clamp(min=SMALLEST_ROW) / LARGEST[activations]
    panels.multiply(_RoundedWeight(**vars(weight)), _rounded(x / row_scales, activations) * row_scales, out)
