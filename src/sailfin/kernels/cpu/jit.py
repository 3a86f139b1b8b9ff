"""The bridge to Numba: compiling with a disk cache, and raw memory in jitted code."""

import functools
import hashlib
import inspect
import logging
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .vectors import I8, I32, I64, VOID, Code, Value

logger = logging.getLogger(__name__)

_emitters: dict[str, Callable[..., None]] = {}


@functools.cache
def _source_stamp() -> str:
    """Numba sees changes only in a jitted function's own file, so every cached name carries this."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return hashlib.sha256(sources).hexdigest()[:12]


def record(names: str) -> np.dtype:
    return np.dtype([(name, np.int64) for name in names.split()])


def _compile(decorator: Callable[..., Any], function: Any, name: str, **options: bool) -> Any:
    """Every argument and the result are 64-bit integers."""
    function.__qualname__ = f"{name}_{_source_stamp()}"
    signature = types.int64(*[types.int64] * function.__code__.co_argcount)
    build = functools.partial(decorator, signature, error_model="numpy", **options)
    try:
        return build(cache=True)(function)
    except Exception as error:
        # No writable folder, a full disk and a damaged entry all raise differently. A fault of ours raises again.
        compiled = build()(function)
        _warn_once(type(error).__name__)
        return compiled


@functools.cache
def _warn_once(cause: str) -> None:
    logger.warning("Numba's disk cache failed (%s), so CPU kernels compile anew; set NUMBA_CACHE_DIR to fix it", cause)


helper = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
malloc = types.ExternalFunction("malloc", types.int64(types.int64))
free = types.ExternalFunction("free", types.void(types.int64))


@functools.cache
def task(function: Callable[..., int]) -> Any:
    """As a C function, which `call` runs by its `address`."""
    return _compile(numba.cfunc, function, function.__name__)


@functools.cache
def entry(function: Callable[..., int]) -> Callable[..., int]:
    """As a function for Python to call, which skips Numba's dispatch and releases the GIL."""
    dispatcher = _compile(numba.njit, function, function.__name__, nogil=True, no_cfunc_wrapper=True)
    return dispatcher.get_overload(dispatcher.signatures[0])


@functools.cache
def native(emitter: Callable[..., None], *settings: Any) -> Any:
    """The C function that `emitter(*settings, code, *arguments)` writes, which `call` runs by its `address`.

    It is not a `cfunc`, whose wrapper reloads pairs of arguments as vectors and so waits for every earlier cache miss.
    """
    key = f"{emitter.__name__}_{hashlib.sha256(repr(settings).encode()).hexdigest()[:16]}"
    _emitters[key] = functools.partial(emitter, *settings)

    def locate() -> int:
        return _emit(key)

    owner = _compile(numba.njit, locate, key, no_cfunc_wrapper=True)
    owner.address = owner()
    return owner


def define(module: ir.Module, name: str, emitter: Callable[..., None]) -> ir.Function:
    """An emitter takes the `Code` to write into, and then the function's arguments."""
    count = len(inspect.signature(emitter).parameters) - 1
    function = ir.Function(module, ir.FunctionType(I64, [I64] * count), name)
    code = Code(ir.IRBuilder(function.append_basic_block()))
    emitter(code, *[Value(code, argument) for argument in function.args])
    code.builder.ret(I64(0))
    return function


@intrinsic(prefer_literal=True)
def _emit(_: Any, key: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        function = define(builder.module, key.literal_value, _emitters[key.literal_value])
        function.linkage = "internal"
        return builder.ptrtoint(function, I64)

    return (types.int64(key), lower) if isinstance(key, types.StringLiteral) else None


@intrinsic
def call(_: Any, function: Any, arguments: Any) -> Any:
    """Calls the C function at an address with a tuple of integers."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        given = zip(cgutils.unpack_tuple(builder, values[1]), arguments, strict=True)
        wide = [context.cast(builder, value, kind, types.int64) for value, kind in given]
        return builder.call(builder.inttoptr(values[0], ir.FunctionType(I64, [I64] * len(wide)).as_pointer()), wide)

    return types.int64(types.int64, arguments), lower


@intrinsic
def at(_: Any, address: Any, dtype: Any) -> Any:
    """The record at an address, or for a plain dtype a pointer to index."""
    kind = dtype.dtype if isinstance(dtype.dtype, types.Record) else types.CPointer(dtype.dtype)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(kind))

    return kind(types.int64, dtype), lower


@intrinsic(prefer_literal=True)
def stack(_: Any, size: Any) -> Any:
    """The address of `size` zeroed bytes that last until the function returns."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        slot = cgutils.alloca_once(builder, ir.ArrayType(I8, size.literal_value))
        slot.align = 64
        return builder.ptrtoint(slot, I64)

    return (types.int64(size), lower) if isinstance(size, types.IntegerLiteral) else None


@intrinsic
def copy(_: Any, destination: Any, source: Any, size: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointers = [builder.inttoptr(value, I8.as_pointer()) for value in values[:2]]
        cgutils.raw_memcpy(builder, *pointers, values[2], 1)

    return types.void(types.int64, types.int64, types.int64), lower


@intrinsic
def claim(_: Any, counter: Any) -> Any:
    """Atomically adds one to the int64 at an address, and returns what it was. Earlier writes come before it."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.atomic_rmw("add", builder.inttoptr(values[0], I64.as_pointer()), I64(1), "release")

    return types.int64(types.int64), lower


@intrinsic
def observe(_: Any, counter: Any) -> Any:
    """A counter that other threads `claim`. What they wrote before their claims can then be read."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load_atomic(builder.inttoptr(values[0], I64.as_pointer()), "acquire", 8)

    return types.int64(types.int64), lower


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        Value(Code(builder), values[0]).address().prefetch()

    return types.void(types.int64), lower


@intrinsic
def swap_float_mode(_: Any, mode: Any) -> Any:
    """Returns this thread's floating-point control word, and sets it to `mode` unless that is negative."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        code, machine = Code(builder), platform.machine().lower()
        wanted = Value(code, values[0])
        if machine in ("x86_64", "amd64"):
            place = code.stack(4)
            code.call("x86.sse.stmxcsr", VOID, place)
            current = place.load(I32).to(I64)
            place.store(current.where(wanted < 0, wanted).to(I32))
            code.call("x86.sse.ldmxcsr", VOID, place)
            return current.raw
        if machine in ("aarch64", "arm64"):
            current = code.call("aarch64.get.fpcr", I64)
            code.call("aarch64.set.fpcr", VOID, current.where(wanted < 0, wanted))
            return current.raw
        return I64(0)

    return types.int64(types.int64), lower
