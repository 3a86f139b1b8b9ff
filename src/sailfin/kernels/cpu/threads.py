"""Where worker threads come from: torch's own OpenMP team, or else POSIX threads that last for one call."""

import ctypes
import os

import numpy as np
import torch

TEAM = np.dtype([(name, np.int64) for name in ("parallel", "create", "join", "least_work")])

# The multiply-adds that pay for waking a team, and for starting threads.
LEAST_OPENMP_WORK, LEAST_POSIX_WORK = 500_000, 20_000_000


def _address(name: str) -> int:
    """A C function among the libraries that torch loaded, or 0."""
    function = getattr(ctypes.CDLL(torch._C.__file__), name, None)
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def leave_openmp() -> None:
    team["parallel"], team["least_work"] = 0, LEAST_POSIX_WORK


team = np.array([(*map(_address, ("GOMP_parallel", "pthread_create", "pthread_join")), LEAST_OPENMP_WORK)], TEAM)
if not team["parallel"][0]:
    leave_openmp()
if hasattr(os, "register_at_fork"):
    # OpenMP's threads do not survive a fork, and a child that waited for them would hang.
    os.register_at_fork(after_in_child=leave_openmp)
