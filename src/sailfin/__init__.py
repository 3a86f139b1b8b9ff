"""Weight-only quantized LLM layers: every format, on GPU and CPU."""

from .errors import ConversionError, InputError, KernelError, SailfinError, WeightError
from .nn.linear import Linear
from .weight import QuantizedWeight

__all__ = [
    "ConversionError",
    "InputError",
    "KernelError",
    "Linear",
    "QuantizedWeight",
    "SailfinError",
    "WeightError",
]
