"""Weight-only quantized LLM layers: every format, on GPU and CPU."""

from typing import TYPE_CHECKING, Any

from .checkpoint.reader import Checkpoint
from .errors import CheckpointError, ConversionError, InputError, KernelError, SailfinError, WeightError
from .formats import from_tensors
from .nn.linear import Linear
from .quantize import quantize
from .slicing import concat
from .weight import QuantizedWeight

if TYPE_CHECKING:
    from .integrations.transformers.loading import load

__all__ = [
    "Checkpoint",
    "CheckpointError",
    "ConversionError",
    "InputError",
    "KernelError",
    "Linear",
    "QuantizedWeight",
    "SailfinError",
    "WeightError",
    "concat",
    "from_tensors",
    "load",
    "quantize",
]


def __getattr__(name: str) -> Any:
    """`load` needs transformers, which takes seconds to import."""
    if name != "load":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .integrations.transformers.loading import load

    return load
