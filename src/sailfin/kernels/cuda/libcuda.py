"""The CUDA driver's library, and its errors."""

import ctypes
import functools

from ...errors import KernelError


@functools.cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def check(status: int) -> None:
    if status:
        message = ctypes.c_char_p()
        library().cuGetErrorString(status, ctypes.byref(message))
        raise KernelError(f"CUDA error {status}: {(message.value or b'unknown').decode()}")
