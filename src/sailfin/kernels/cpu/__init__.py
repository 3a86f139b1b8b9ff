"""CPU kernels: LLVM vector code for the inner loops, written per number type and compiled and cached by Numba."""

from ..segments import Granularity
from .codes import PANEL
from .layout import pack

GRANULARITY = Granularity(32, (16,), rows=PANEL)

__all__ = ["GRANULARITY", "pack"]
