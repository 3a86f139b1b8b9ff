"""Loads and launches compiled kernels through the CUDA driver.

Triton's own launcher costs more than a small layer's kernel, needs a C compiler, and cannot choose a cluster's size
for each launch.
"""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Iterator, Sequence
from ctypes import byref, c_int, c_uint, c_uint64, c_void_p
from typing import Any, NamedTuple

import torch

from . import capture
from .cache import Binary
from .libcuda import check, library
from .variant import Kernel

DESCRIPTOR_SCALARS = 4  # Triton follows a tensor map with its shape and strides, which these kernels never read
SCRATCH_POINTERS = 2  # and ends every parameter list with pointers that they never use

# Values of the driver's enumerations.
_MAX_SHARED_BYTES, _CLUSTER_SHAPE, _CLUSTER_POLICY, _DEPENDENT_LAUNCH, _BALANCE_LOAD = 8, 4, 5, 6, 2
_SWIZZLE_128, _PROMOTE_256 = 3, 3
_UNSIGNED_OF_SIZE = {1: 0, 2: 1}
_NO_CONTEXT = 201


class Block(NamedTuple):
    warps: int
    shared_bytes: int
    spread_bytes: int = 0  # if not 0, its shared bytes in a graph, unless it follows a launch like itself


class _Attribute(ctypes.Structure):
    _fields_ = (("id", c_uint64), ("value", c_uint * 16))


class _Config(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("attribute_count", c_uint),
    )


@functools.cache
def _primary_context(device: int) -> c_void_p:
    context = c_void_p()
    check(library().cuDevicePrimaryCtxRetain(byref(context), device))
    return context


@contextlib.contextmanager
def _on(device: int) -> Iterator[None]:
    check(library().cuCtxPushCurrent_v2(_primary_context(device)))
    try:
        yield
    finally:
        library().cuCtxPopCurrent_v2(byref(c_void_p()))


def load(binary: Binary, device: int, most_shared_bytes: int) -> c_void_p:
    """The kernel stays loaded, since CUDA graphs may hold it."""
    module, function = c_void_p(), c_void_p()
    with _on(device):
        check(library().cuModuleLoadData(byref(module), binary.image))
        check(library().cuModuleGetFunction(byref(function), module, binary.name.encode()))
        check(library().cuFuncSetAttribute(function, _MAX_SHARED_BYTES, most_shared_bytes))
    return function


class Launch:
    """A kernel with its grid and its trailing arguments. A call gives the leading ones, as integers."""

    def __init__(
        self,
        variant: Kernel,
        function: c_void_p,
        device: int,
        grid: Sequence[int],
        block: Block,
        arguments: Sequence[int],
        cluster: int = 1,
    ) -> None:
        attributes = [_Attribute(_DEPENDENT_LAUNCH, (1,))] * variant.dependent
        if cluster > 1:
            attributes += [_Attribute(_CLUSTER_SHAPE, (cluster, 1, 1)), _Attribute(_CLUSTER_POLICY, (_BALANCE_LOAD,))]
        self._config = _Config(
            tuple(grid),
            (32 * block.warps, 1, 1),
            block.shared_bytes,
            None,
            (_Attribute * len(attributes))(*attributes),
            len(attributes),
        )
        # Every argument has 8 bytes; a 32-bit parameter reads the low ones.
        self._slots: Any = (c_uint64 * (len(arguments) + SCRATCH_POINTERS))(*arguments)
        addresses = self._addresses([ctypes.addressof(self._slots) + 8 * index for index in range(len(self._slots))])
        pointers = (c_void_p * len(addresses))(*addresses)
        self._launch = functools.partial(library().cuLaunchKernelEx, byref(self._config), function, pointers, None)
        self._variant, self._function, self._device, self._block = variant, function, device, block
        self._lock = threading.Lock()

    def __call__(self, *leading: int) -> None:
        with self._lock:
            self._config.stream = torch._C._cuda_getCurrentRawStream(self._device)
            status = self._start(leading) if torch._C._cuda_getDevice() == self._device else _NO_CONTEXT
            if status == _NO_CONTEXT:  # also in a new thread
                with _on(self._device):
                    status = self._start(leading)
        if status:
            check(status)

    def _start(self, leading: tuple[int, ...]) -> int:
        config, block = self._config, self._block
        capturing = self._variant.dependent and torch._C._cuda_isCurrentStreamCapturing()
        if not (capturing and (previous := capture.latest_kernel(config.stream))):
            return self._send(leading)
        repeats = previous.function == self._function.value and previous.sizes == [*config.grid, *config.block]
        spreads = block.spread_bytes > 0 and not repeats
        config.shared_bytes = block.spread_bytes if spreads else block.shared_bytes
        status = self._send(leading)
        config.shared_bytes = block.shared_bytes
        if not status and (previous.is_foreign or (repeats and self._variant.signals_at_once)):
            capture.start_early(config.stream, self._device, previous, bridges=spreads)
        return status

    def _addresses(self, slots: list[int]) -> list[int]:
        return slots

    def _send(self, leading: tuple[int, ...]) -> int:
        self._slots[: len(leading)] = leading
        return self._launch()


class TensorMapLaunch(Launch):
    """The first two arguments, the address and row stride of a matrix, reach the kernel as a tensor map."""

    def describe(self, rows: int, columns: int, box_rows: int, itemsize: int) -> "TensorMapLaunch":
        self._sizes, self._box = (c_uint64 * 2)(columns, rows), (c_uint * 2)(128 // itemsize, box_rows)
        self._itemsize, self._mapped = itemsize, (0, 0)
        return self

    def _addresses(self, slots: list[int]) -> list[int]:
        self._storage = ctypes.create_string_buffer(256)
        self._map = c_void_p(ctypes.addressof(self._storage) + -ctypes.addressof(self._storage) % 128)
        return [self._map.value or 0, *slots[:1] * DESCRIPTOR_SCALARS, *slots[2:]]

    def _send(self, leading: tuple[int, ...]) -> int:
        matrix = leading[:2]
        if matrix != self._mapped:
            if status := self._point_at(*matrix):
                return status
            self._mapped = (matrix[0], matrix[1])
        self._slots[: len(leading)] = leading
        return self._launch()

    def _point_at(self, address: int, stride: int) -> int:
        if stride == self._mapped[1]:
            return library().cuTensorMapReplaceAddress(self._map, c_void_p(address))
        kind, row_bytes = _UNSIGNED_OF_SIZE[self._itemsize], c_uint64(self._itemsize * stride)
        shape = (2, c_void_p(address), self._sizes, byref(row_bytes), self._box, (c_int * 2)(1, 1))
        return library().cuTensorMapEncodeTiled(self._map, kind, *shape, 0, _SWIZZLE_128, _PROMOTE_256, 0)
