"""Triton for work that torch can also do, more slowly."""

import importlib
import logging
from typing import Any

import torch

logger = logging.getLogger(__name__)
_failed: set[str] = set()


def attempt(module: str, function: str, *arguments: Any) -> bool:
    """Whether a function in one of our Triton modules ran, on the device of its first argument.

    Triton may be absent, lack a C compiler or not know the GPU. Each function says so once.
    """
    device = arguments[0].device
    if device.type != "cuda" or function in _failed:
        return False
    try:
        with torch.cuda.device(device):
            getattr(importlib.import_module(f"{__package__}.{module}"), function)(*arguments)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        _failed.add(function)
        reason = (str(error).strip() or type(error).__name__).splitlines()[-1]
        logger.warning("%s.%s falls back to torch, because Triton failed: %s", module, function, reason)
        return False
    return True
