import math
from dataclasses import dataclass

import pytest
from llvmlite import ir

from sailfin.kernels.cpu import layout, targets
from sailfin.kernels.cpu.vectors import I32, Code, Value


@dataclass(frozen=True, repr=False)
class Emulated(targets.Target):
    """A target's lanes, layout and arithmetic, with plain IR where it has intrinsics."""

    def _integer_dot(self, total, weights, x):
        module = total.code.builder.module
        if "dot" not in module.globals:
            function = ir.Function(module, ir.FunctionType(total.type, [total.type] * 3), "dot")
            function.linkage = "internal"
            function.attributes.add("noinline")  # which would take five times as long to compile
            code = Code(ir.IRBuilder(function.append_basic_block()))
            start, left, right = (Value(code, argument) for argument in function.args)
            pairs = zip(
                self.slots(left, self.signed_bytes or self.slot_bits == 16), self.slots(right, True), strict=True
            )
            code.builder.ret(sum((a * b for a, b in pairs), start).raw)
        arguments = [value.view(I32).raw for value in (total, weights, x)]
        return Value(total.code, total.code.builder.call(module.globals["dot"], arguments))


@pytest.fixture(params=[*targets.TARGETS, "avx512_triples", *["avx2_ratios"] * ("avx2" in targets.supported())])
def isa(request, monkeypatch):
    """Forces each instruction set, emulating those that this CPU lacks, and each form of x at any size."""
    name, _, form = request.param.partition("_")
    monkeypatch.setattr(layout, "LEAST_SHORT_FORM_OUTPUTS", 0 if form else math.inf)
    target = targets.TARGETS[name]
    if target.name not in targets.supported():
        kept = {name: getattr(target, name) for name in ("lanes", "slot_bits", "registers", "signed_bytes")}
        target = Emulated(f"emulated_{target.name}", **kept, converts_halves=targets.supported() != ["generic"])
        monkeypatch.setitem(targets.TARGETS, target.name, target)
    monkeypatch.setenv(targets.ISA_VARIABLE, target.name)
