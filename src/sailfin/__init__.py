"""Weight-only quantized LLM layers: every format, on GPU and CPU."""

import importlib
import importlib.util
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

from .errors import CheckpointError, ConversionError, InputError, KernelError, SailfinError, WeightError

if TYPE_CHECKING:
    from .checkpoint.reader import Checkpoint
    from .formats import from_tensors
    from .gates import Gate
    from .integrations.transformers.loading import load
    from .integrations.transformers.optimize import optimize
    from .nn.experts import Experts
    from .nn.linear import Linear
    from .quantize import quantize
    from .slicing import concat, stack, unstack
    from .weight import QuantizedWeight

__all__ = [
    "Checkpoint",
    "CheckpointError",
    "ConversionError",
    "Experts",
    "Gate",
    "InputError",
    "KernelError",
    "Linear",
    "QuantizedWeight",
    "SailfinError",
    "WeightError",
    "concat",
    "from_tensors",
    "load",
    "optimize",
    "quantize",
    "stack",
    "unstack",
]
# torch and transformers take seconds to import, so each name is loaded when it is first used.
_HOMES = {
    "Checkpoint": ".checkpoint.reader",
    "Experts": ".nn.experts",
    "Gate": ".gates",
    "Linear": ".nn.linear",
    "QuantizedWeight": ".weight",
    "concat": ".slicing",
    "from_tensors": ".formats",
    "load": ".integrations.transformers.loading",
    "optimize": ".integrations.transformers.optimize",
    "quantize": ".quantize",
    "stack": ".slicing",
    "unstack": ".slicing",
}


class _Package(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name in _HOMES:
            globals()[name] = getattr(importlib.import_module(_HOMES[name], __name__), name)
            return globals()[name]
        if name.isidentifier() and not name.startswith("_") and importlib.util.find_spec(f".{name}", __name__):
            return importlib.import_module(f".{name}", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        # Importing the module `quantize` would otherwise hide the function.
        if not (name in _HOMES and isinstance(value, ModuleType)):
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return sorted({*globals(), *__all__})


sys.modules[__name__].__class__ = _Package
