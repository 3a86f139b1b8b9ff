"""Triton for work that torch can also do, more slowly."""

import logging
from collections.abc import Callable

import torch

logger = logging.getLogger(__name__)
_failed: set[str] = set()


def attempt(job: str, device: torch.device, launch: Callable[[], None]) -> bool:
    """Whether `launch` ran. Triton may be absent, lack a C compiler or not know the GPU; each job says so once."""
    if device.type != "cuda" or job in _failed:
        return False
    try:
        with torch.cuda.device(device):
            launch()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        _failed.add(job)
        reason = (str(error).strip() or type(error).__name__).splitlines()[-1]
        logger.warning("%s runs in torch, because Triton failed: %s", job, reason)
        return False
    return True
