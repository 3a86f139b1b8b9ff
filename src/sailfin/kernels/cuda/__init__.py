"""GPU kernels, and the one packed layout that they all read."""

from ..segments import Granularity
from .codec import STEP
from .layout import pack

GRANULARITY = Granularity(STEP, small_groups=(16, 32, 64))

__all__ = ["GRANULARITY", "pack"]
