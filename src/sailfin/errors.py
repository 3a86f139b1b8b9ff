"""Everything that Sailfin raises for bad input."""


class SailfinError(Exception):
    """The base of all of Sailfin's errors."""


class WeightError(SailfinError, ValueError):
    """Tensors or options that do not describe a quantized matrix."""


class ConversionError(SailfinError, ValueError):
    """The target format cannot hold this weight exactly."""


class InputError(SailfinError, ValueError):
    """A call's input or output tensor does not fit the layer."""


class KernelError(SailfinError, RuntimeError):
    """A kernel that was asked for cannot be built or launched here."""


class CheckpointError(SailfinError, ValueError):
    """A model folder is missing, damaged, unsupported or cannot be written."""


def last_line(error: Exception) -> str:
    """Where a compiler's long message names the cause."""
    return (str(error).strip() or type(error).__name__).splitlines()[-1]
