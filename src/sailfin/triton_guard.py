"""Triton for work that torch can also do, more slowly."""

import contextlib
import importlib
import logging
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch

from .errors import last_line

logger = logging.getLogger(__name__)
_failed: set[str] = set()
_avoided = ContextVar("avoided", default=False)


@contextlib.contextmanager
def avoided() -> Iterator[None]:
    """Leaves the work to torch: for loading, where compiling would take longer than it saves."""
    token = _avoided.set(True)
    try:
        yield
    finally:
        _avoided.reset(token)


def attempt(module: str, function: str, *arguments: Any) -> bool:
    """Whether a function in one of our Triton modules ran, on the device of its first argument.

    Triton may be absent, lack a C compiler or not know the GPU. Each function says so once.
    """
    device = arguments[0].device
    if device.type != "cuda" or function in _failed or _avoided.get():
        return False
    try:
        with torch.cuda.device(device):
            getattr(importlib.import_module(f"{__package__}.{module}"), function)(*arguments)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        _failed.add(function)
        logger.warning("%s.%s falls back to torch, because Triton failed: %s", module, function, last_line(error))
        return False
    return True
