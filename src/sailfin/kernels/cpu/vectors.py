"""LLVM values with Python's operators, so that an emitter reads like the code that it writes."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Union

from llvmlite import ir

I8, I16, I32, I64 = (ir.IntType(width) for width in (8, 16, 32, 64))
F16, F32, VOID = ir.HalfType(), ir.FloatType(), ir.VoidType()
POINTER = ir.PointerType()
WIDTHS = {I8: 8, I16: 16, I32: 32, I64: 64, F16: 16, F32: 32}
CACHE_LINE = 64
ROUNDING = 1.5 * 2**23  # adding this leaves the nearest integer in a float's low bits

Operand = Union["Value", int, float]


def vector(element: ir.Type, lanes: int) -> ir.Type:
    return element if lanes == 1 else ir.VectorType(element, lanes)


def _operator(on_integers: str, on_floats: str = "") -> Callable[["Value", Operand], "Value"]:
    def apply(self: "Value", other: Operand) -> "Value":
        emit = getattr(self.code.builder, on_floats if self.is_float else on_integers)
        return Value(self.code, emit(self.raw, self.like(other).raw))

    return apply


class Value:
    """A scalar or a vector. Scalars and Python numbers spread over a vector's lanes; integers are signed."""

    def __init__(self, code: "Code", raw: ir.Value) -> None:
        self.code, self.raw, self.type = code, raw, raw.type
        self.element, self.lanes = getattr(raw.type, "element", raw.type), getattr(raw.type, "count", 1)
        self.is_float = self.element in (F16, F32)

    __add__, __sub__, __mul__ = _operator("add", "fadd"), _operator("sub", "fsub"), _operator("mul", "fmul")
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lshift__, __rshift__, shift_in_sign = _operator("shl"), _operator("lshr"), _operator("ashr")
    __floordiv__ = __truediv__ = _operator("sdiv", "fdiv")

    def __lt__(self, other: Operand) -> "Value":
        compare = self.code.builder.fcmp_ordered if self.is_float else self.code.builder.icmp_signed
        return Value(self.code, compare("<", self.raw, self.like(other).raw))

    def __abs__(self) -> "Value":
        return self.code.call(f"fabs.v{self.lanes}f32", self.type, self)

    def equals(self, other: Operand) -> "Value":
        return Value(self.code, self.code.builder.icmp_signed("==", self.raw, self.like(other).raw))

    def like(self, other: Operand) -> "Value":
        if not isinstance(other, Value):
            return self.code.constant(self.element, [other] * self.lanes)
        return other if other.lanes == self.lanes else other.spread(self.lanes)

    def where(self, condition: "Value", other: Operand) -> "Value":
        return Value(self.code, self.code.builder.select(condition.raw, self.raw, self.like(other).raw))

    def spread(self, lanes: int) -> "Value":
        single = self.code.builder.insert_element(ir.VectorType(self.type, 1)(None), self.raw, I32(0))
        return Value(self.code, single).pick([0] * lanes)

    def pick(self, lanes: Iterable[int]) -> "Value":
        return Value(
            self.code, self.code.builder.shuffle_vector(self.raw, self.raw, self.code.constant(I32, lanes).raw)
        )

    def join(self, other: "Value") -> "Value":
        lanes = self.code.constant(I32, range(2 * self.lanes))
        return Value(self.code, self.code.builder.shuffle_vector(self.raw, other.raw, lanes.raw))

    def view(self, element: ir.Type) -> "Value":
        """The same bits, as lanes of another type."""
        lanes = self.lanes * WIDTHS[self.element] // WIDTHS[element]
        return Value(self.code, self.code.builder.bitcast(self.raw, vector(element, lanes)))

    def to(self, element: ir.Type, signed: bool = True) -> "Value":
        """The same numbers in another type. Floats only become floats."""
        widens = WIDTHS[element] > WIDTHS[self.element]
        if self.is_float:
            name = "fpext" if widens else "fptrunc"
        elif element == F32:
            name = "sitofp" if signed else "uitofp"
        else:
            name = ("sext" if signed else "zext") if widens else "trunc"
        return Value(self.code, getattr(self.code.builder, name)(self.raw, vector(element, self.lanes)))

    def rounded(self) -> "Value":
        """The nearest integers to floats under 2^22."""
        return (self + ROUNDING).view(I32) - self.like(ROUNDING).view(I32)

    def max(self, other: Operand) -> "Value":
        """Like `min`, it keeps a NaN of its own."""
        return self.like(other).where(self < other, self)

    def min(self, other: Operand) -> "Value":
        return self.like(other).where(self.like(other) < self, self)

    def reduce(self, operation: str) -> "Value":
        return self.code.call(f"vector.reduce.{operation}.v{self.lanes}i32", I32, self)

    def total(self) -> "Value":
        """The sum of the lanes, in one order on every target."""
        if self.lanes == 2:
            return Value(self.code, self.code.builder.extract_element((self + self.pick([1, 0])).raw, I32(0)))
        half = self.lanes // 2
        return (self.pick(range(half)) + self.pick(range(half, self.lanes))).total()

    def times_plus(self, factor: Operand, term: Operand) -> "Value":
        return self.code.call(f"fmuladd.v{self.lanes}f32", self.type, self, self.like(factor), self.like(term))

    def pinned(self, register_class: str) -> "Value":
        """The same value, computed here and now: LLVM can neither regroup a sum nor move work across this."""
        signature = ir.FunctionType(self.type, [self.type])
        return Value(self.code, self.code.builder.asm(signature, "", f"={register_class},0", [self.raw], True))

    def address(self) -> "Address":
        return Address(self.code, self.code.builder.inttoptr(self.raw, POINTER))


class Address:
    """Counts in bytes, and needs no alignment."""

    def __init__(self, code: "Code", raw: ir.Value) -> None:
        self.code, self.raw = code, raw

    def __add__(self, offset: Value | int) -> "Address":
        index = offset.to(I64).raw if isinstance(offset, Value) else I64(offset)
        return Address(self.code, self.code.builder.gep(self.raw, [index], source_etype=I8))

    def load(self, element: ir.Type, lanes: int = 1) -> Value:
        return Value(self.code, self.code.builder.load(self.raw, typ=vector(element, lanes), align=1))

    def store(self, value: Value) -> None:
        self.code.builder.store(value.raw, self.raw, align=1)

    def prefetch(self) -> None:
        read, into_every_cache, data = (self.code.constant(I32, [flag]) for flag in (0, 3, 1))
        self.code.call("prefetch.p0", VOID, self, read, into_every_cache, data)


class Variable:
    """A value that changes in a loop."""

    def __init__(self, initial: Value) -> None:
        self.code = initial.code
        with self.code.builder.goto_entry_block():
            self.slot = self.code.builder.alloca(initial.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(self.code, self.code.builder.load(self.slot))

    @value.setter
    def value(self, value: Value) -> None:
        self.code.builder.store(value.raw, self.slot)


class Code:
    """The function that is being written."""

    def __init__(self, builder: ir.IRBuilder) -> None:
        self.builder = builder

    def constant(self, element: ir.Type, lanes: Iterable[Any]) -> Value:
        values = [element(value) for value in lanes]
        return Value(self, values[0] if len(values) == 1 else vector(element, len(values))(values))

    def call(self, intrinsic: str, result: ir.Type, *arguments: Value | Address) -> Value:
        module, name, raws = self.builder.module, f"llvm.{intrinsic}", [argument.raw for argument in arguments]
        if name not in module.globals:
            ir.Function(module, ir.FunctionType(result, [raw.type for raw in raws]), name)
        return Value(self, self.builder.call(module.globals[name], raws))

    def table(self, name: str, contents: bytes) -> Address:
        variable = ir.GlobalVariable(self.builder.module, ir.ArrayType(I8, len(contents)), name)
        variable.initializer, variable.global_constant = variable.value_type(bytearray(contents)), True
        variable.linkage = "private"
        return Value(self, self.builder.ptrtoint(variable, I64)).address()

    def stack(self, size: int) -> Address:
        with self.builder.goto_entry_block():
            slot = self.builder.alloca(ir.ArrayType(I8, size))
        return Value(self, self.builder.ptrtoint(slot, I64)).address()

    def require(self, features: Iterable[str]) -> None:
        """Compiles the function with these CPU features on. llvmlite's own `add` takes no attribute with a value."""
        listed = ",".join(f"+{feature}" for feature in features)
        set.add(self.builder.function.attributes, f'"target-features"="{listed}"')

    @contextmanager
    def loop(self, count: Value | int) -> Iterator[Value]:
        """Runs at least once, and is never unrolled: the emitters unroll what pays."""
        builder, index = self.builder, Variable(self.constant(I64, [0]))
        body, end = builder.append_basic_block("body"), builder.append_basic_block("end")
        builder.branch(body)
        builder.position_at_end(body)
        yield index.value
        index.value += 1
        branch = builder.cbranch((index.value < (count.to(I64) if isinstance(count, Value) else count)).raw, body, end)
        options = builder.module.add_metadata([builder.module.add_metadata(["llvm.loop.unroll.disable"]), body.name])
        options.operands = (options, options.operands[0])  # LLVM wants a loop's options to name themselves first
        branch.set_metadata("llvm.loop", options)
        builder.position_at_end(end)

    def when(self, condition: Value) -> Any:
        return self.builder.if_then(condition.raw)
