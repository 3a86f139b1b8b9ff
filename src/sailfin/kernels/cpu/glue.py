"""The residual sum with its norm, and one token's attention, each as a single call."""

import functools
import math
from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import get_num_threads

from ..glue import ALIGNMENT, AddNorm, Attend, Heads, HeadWeights, History, Norm
from . import jit, targets, threads
from .jit import at, call
from .rows import load, power_of_two, store
from .targets import Target
from .vectors import F32, I8, I32, I64, Address, Code, Value, Variable

JOB = jit.record(
    "qkv cos sin angle_stride out keys values capacity start length mask mask_stride window key_heads tasks "
    "query_norm key_norm sinks run_task team token_work"
)
CHUNK = 32  # keys in one step of the running softmax
LOG2_E = math.log2(math.e)
LOWEST = -1e30  # a finite start for the running maximum, so that masked keys give 0 and not NaN
_POWER_SERIES = [math.log(2) ** n / math.factorial(n) for n in range(7)]

_empty = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]


def _less(a: Value, b: Value | float) -> Value:
    return Value(a.code, a.code.builder.fcmp_ordered("<", a.raw, a.like(b).raw))


def _larger(a: Value, b: Value) -> Value:
    return b.where(_less(a, b), a)


def _fold(values: Value, combine: Callable[[Value, Value], Value] = Value.__add__) -> Value:
    """All lanes into one number."""
    while values.lanes > ALIGNMENT:
        pieces = [values.pick(range(first, first + ALIGNMENT)) for first in range(0, values.lanes, ALIGNMENT)]
        values = functools.reduce(combine, pieces)
    for shift in (4, 2, 1):
        values = combine(values, values.pick([lane ^ shift for lane in range(ALIGNMENT)]))
    return Value(values.code, values.code.builder.extract_element(values.raw, I32(0)))


def _reciprocal(value: Value) -> Value:
    return Value(value.code, value.code.builder.fdiv(value.like(1).raw, value.raw))


def _exp2(x: Value) -> Value:
    """For x up to 0. Adding 1.5 * 2^23 leaves the nearest integer in the low bits."""
    shifted = x + 1.5 * 2**23
    fraction, result = x - (shifted - 1.5 * 2**23), x.like(_POWER_SERIES[-1])
    for coefficient in reversed(_POWER_SERIES[:-1]):
        result = result.times_plus(fraction, coefficient)
    return x.like(0).where(_less(x, -120), result * power_of_two(shifted.view(I32) + 127))


def _inverse_rms(squares: Value, norm: Norm) -> Value:
    return _reciprocal(squares.code.call("sqrt.f32", F32, _fold(squares) * (1 / norm.width) + norm.epsilon))


def _emit_add_norm(
    target: Target, norm: Norm, code: Code, x: Value, residual: Value, weight: Value, total: Value, out: Value
) -> None:
    """One row. Without a residual, `total` is x."""
    lanes = math.gcd(norm.width, 32)

    def place(row: Value, step: Value) -> Address:
        return row.address() + step * (lanes * norm.dtype.itemsize)

    def read(row: Value, step: Value) -> Value:
        return load(target, place(row, step), norm.dtype, lanes)

    with code.when(residual.like(0) < residual), code.loop(norm.width // lanes) as step:
        store(target, read(x, step) + read(residual, step), place(total, step), norm.dtype)
    squares = Variable(code.constant(F32, [0] * lanes))
    with code.loop(norm.width // lanes) as step:
        squares.value = read(total, step).times_plus(read(total, step), squares.value)
    factor = _inverse_rms(squares.value, norm)
    with code.loop(norm.width // lanes) as step:
        store(target, read(total, step) * factor * (read(weight, step) + norm.offset), place(out, step), norm.dtype)


class _Attention:
    """Emits the attention of one key head of one sequence, with the queries that share it."""

    def __init__(self, target: Target, heads: Heads, code: Code, address: Value, task: Value) -> None:
        self.target, self.heads, self.code = target, heads, code
        self.job = job = {name: (address.address() + 8 * i).load(I64) for i, name in enumerate(JOB.names or ())}
        self.item, self.head_bytes = heads.dtype.itemsize, heads.size * heads.dtype.itemsize
        self.sequence = task // job["key_heads"]
        self.head = task - self.sequence * job["key_heads"]
        slots = task * job["capacity"] * self.head_bytes
        self.keys, self.values = job["keys"].address() + slots, job["values"].address() + slots
        self.mask = job["mask"].address() + (self.sequence * job["mask_stride"] + job["start"])
        self.queries, self.sums = (self._rows(heads.size) for _ in range(2))
        self.scores = self._rows(CHUNK)

    def _rows(self, width: int) -> list[Address]:
        return [self.code.stack(4 * width) for _ in range(self.heads.group)]

    def read(self, source: Address, lanes: int) -> Value:
        return load(self.target, source, self.heads.dtype, lanes)

    def write(self, values: Value, destination: Address) -> None:
        store(self.target, values, destination, self.heads.dtype)

    def rotated(self, source: Address, norm_weight: Value) -> Value:
        size, turned, norm = self.heads.size, self.heads.turned, self.heads.norm
        x = self.read(source, size)
        if norm is not None:
            x = x * _inverse_rms(x * x, norm) * (self.read(norm_weight.address(), size) + norm.offset)
        row = self.sequence * self.job["angle_stride"] * self.item
        angles = [lane % turned for lane in range(size)]
        cos, sin = (self.read(self.job[name].address() + row, turned).pick(angles) for name in ("cos", "sin"))
        partners = x.pick((lane + turned) % (2 * turned) for lane in range(size))
        signs = self.code.constant(F32, [-1 if lane < turned else 1 for lane in range(size)])
        return (x * cos + partners * sin * signs).where(self.code.constant(I32, range(size)) < 2 * turned, x)

    def take_token(self, slot: Value) -> None:
        heads, job = self.heads, self.job
        row = job["qkv"].address() + self.sequence * job["key_heads"] * ((heads.group + 2) * self.head_bytes)
        for index, query in enumerate(self.queries):
            source = row + (self.head * heads.group + index) * self.head_bytes
            query.store(self.rotated(source, job["query_norm"]) * (heads.scale * LOG2_E))
        key = row + (job["key_heads"] * heads.group + self.head) * self.head_bytes
        self.write(self.rotated(key, job["key_norm"]), self.keys + slot * self.head_bytes)
        value = (key + job["key_heads"] * self.head_bytes).load(I8, self.head_bytes)
        (self.values + slot * self.head_bytes).store(value)

    def score(self, first: Value, count: Value) -> None:
        lanes = math.gcd(self.heads.size, max(self.target.lanes, ALIGNMENT))
        for scores in self.scores:
            scores.store(self.code.constant(F32, [-math.inf] * CHUNK))
        with self.code.loop(count) as index, self.code.when((self.mask + (first + index)).load(I8).equals(1)):
            key = self.keys + (first + index) * self.head_bytes
            for line in range(0, self.head_bytes, 64):
                (self.values + (first + index) * self.head_bytes + line).prefetch()
                (key + (CHUNK * self.head_bytes + line)).prefetch()
            products = [self.code.constant(F32, [0] * lanes)] * self.heads.group
            for channel in range(0, self.heads.size, lanes):
                piece = self.read(key + channel * self.item, lanes)
                queries = [(query + 4 * channel).load(F32, lanes) for query in self.queries]
                products = [piece.times_plus(query, total) for query, total in zip(queries, products, strict=True)]
            for scores, total in zip(self.scores, products, strict=True):
                (scores + index * 4).store(_fold(total))

    def add_values(self, first: Value, count: Value, fades: list[Value]) -> None:
        """As many channels at a time as keep every query's sums in registers."""
        size, room = self.heads.size, self.target.lanes * (self.target.registers - 4) // (self.heads.group + 1)
        lanes = max(width for width in (ALIGNMENT, 16, 32, 64) if size % width == 0 and width <= max(room, ALIGNMENT))
        with self.code.loop(size // lanes) as piece:
            places = [sums + piece * (4 * lanes) for sums in self.sums]
            totals = [Variable(place.load(F32, lanes) * fade) for place, fade in zip(places, fades, strict=True)]
            with self.code.loop(count) as index:
                value = self.read(self.values + (first + index) * self.head_bytes + piece * (lanes * self.item), lanes)
                for total, shares in zip(totals, self.scores, strict=True):
                    total.value = value.times_plus((shares + index * 4).load(F32), total.value)
            for place, total in zip(places, totals, strict=True):
                place.store(total.value)


def _emit_attention(target: Target, heads: Heads, code: Code, address: Value, task: Value) -> None:
    emitter = _Attention(target, heads, code, address, task)
    job = emitter.job
    end = job["length"].address().load(I64) - job["start"] + 1
    begin = (end - job["window"]).max(0)
    emitter.take_token(end - 1)

    peaks, totals = [], []
    for index, sums in enumerate(emitter.sums):
        sums.store(code.constant(F32, [0] * heads.size))
        peak = code.constant(F32, [LOWEST])
        if heads.has_sinks:
            peak = emitter.read(job["sinks"].address() + (emitter.head * heads.group + index) * emitter.item, 1)
        peaks.append(Variable(peak * LOG2_E))
        totals.append(Variable(code.constant(F32, [heads.has_sinks / CHUNK] * CHUNK)))

    with code.loop((end - begin + (CHUNK - 1)) // CHUNK) as chunk:
        first = begin + chunk * CHUNK
        count, fades = (end - first).min(CHUNK), []
        emitter.score(first, count)
        for place, running, total in zip(emitter.scores, peaks, totals, strict=True):
            scores, before = place.load(F32, CHUNK), running.value
            running.value = _larger(before, _fold(scores, _larger))
            fades.append(_fold(_exp2((before - running.value).spread(ALIGNMENT)), lambda same, _: same))
            shares = _exp2(scores - running.value)
            place.store(shares)
            total.value = total.value.times_plus(fades[-1], shares)
        emitter.add_values(first, count, fades)

    for index, (sums, total) in enumerate(zip(emitter.sums, totals, strict=True)):
        factor = _reciprocal(_fold(total.value) + 1e-30)  # All of a row's keys may be padding.
        out = job["out"].address() + (task * heads.group + index) * emitter.head_bytes
        emitter.write(sums.load(F32, heads.size) * factor, out)


def _norm_rows(kernel: int, x: int, residual: int, weight: int, total: int, out: int, size: int, stride: int) -> int:
    for row in range(0, size, stride):
        call(kernel, (x + row, residual + row if residual else 0, weight, total + row, out + row))
    return 0


def _attend(address: int, qkv: int, cos: int, sin: int, angle_stride: int, out: int, thread_count: int) -> int:
    job = at(address, JOB)
    job.qkv, job.cos, job.sin, job.angle_stride, job.out = qkv, cos, sin, angle_stride, out
    work = job.token_work * min(at(job.length, np.int64)[0] - job.start, job.window)
    threads.parallel_for(job.team, threads.worthwhile(job.team, thread_count, work), job.run_task, address, job.tasks)
    return 0


def _kernel(spec: Norm | Heads) -> int:
    return jit.native(_emit_add_norm if isinstance(spec, Norm) else _emit_attention, targets.choose(), spec).address


def prepare(wanted: Iterable[Norm | Heads], device: torch.device) -> None:
    for spec in wanted:
        _kernel(spec)


def add_norm(norm: Norm, weight: torch.Tensor) -> AddNorm:
    run, kernel, dtype = jit.entry(_norm_rows), _kernel(norm), norm.dtype
    stride = norm.width * dtype.itemsize

    def apply(x: torch.Tensor, residual: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
        shape, strides = (*x.shape,), x.stride()
        total, added = (x, 0) if residual is None else (_empty(shape, strides, dtype), residual.data_ptr())
        out = _empty(shape, strides, dtype)
        run(kernel, x.data_ptr(), added, weight.data_ptr(), total.data_ptr(), out.data_ptr(), x.nbytes, stride)
        return total, out

    return apply


def attention(heads: Heads, weights: HeadWeights, history: History, window: int) -> Attend:
    batch, key_heads, capacity, _ = history.keys.shape
    run, job, width = jit.entry(_attend), np.zeros(1, JOB), key_heads * heads.group * heads.size
    for name, value in (history._asdict() | weights._asdict()).items():
        job[name] = value.data_ptr() if isinstance(value, torch.Tensor) else value or 0
    job["capacity"], job["key_heads"], job["tasks"], job["window"] = capacity, key_heads, batch * key_heads, window
    job["mask_stride"], job["run_task"], job["team"] = history.mask.stride(0), _kernel(heads), threads.team()
    job["token_work"] = 8 * batch * width  # two products, each a few times dearer than a quantized layer's
    address, shape, strides = job.ctypes.data, (batch, 1, width), (width, width, 1)

    def apply(qkv: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, _held: tuple = (job, history)) -> torch.Tensor:
        out = _empty(shape, strides, heads.dtype)
        run(address, qkv.data_ptr(), cos.data_ptr(), sin.data_ptr(), cos.stride(0), out.data_ptr(), get_num_threads())
        return out

    return apply
