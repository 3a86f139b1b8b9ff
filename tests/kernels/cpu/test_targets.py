"""Choosing an instruction set, and compiling for those that this CPU may not have."""

import functools
import re

import pytest
from llvmlite import binding, ir

from sailfin import KernelError, Linear
from sailfin.gates import Gate
from sailfin.kernels.cpu import jit, rows, slices, tables, targets, tiles, units
from sailfin.kernels.cpu.codes import Coding
from sailfin.kernels.cpu.spans import Variant
from sailfin.scalars import SCALARS
from tests.weights import random_weight

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"


def assembly(triple, cpu, emitter, *settings):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    binding.initialize_native_asmparser()
    module = ir.Module()
    module.triple = triple
    jit.define(module, "kernel", functools.partial(emitter, *settings))
    machine = binding.Target.from_triple(triple).create_target_machine(cpu=cpu, opt=3)
    parsed = binding.parse_assembly(str(module))
    passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(3))
    passes.getModulePassManager().run(parsed, passes)
    return machine.emit_assembly(parsed)


@pytest.mark.parametrize(
    ("name", "triple", "cpu", "product"),
    [
        ("avx512", X86, "sapphirerapids", r"vpdpbusd.*zmm"),
        ("avx512", X86, "znver4", r"vpdpbusd.*zmm"),
        ("avxvnni", X86, "alderlake", r"vpdpbusd.*ymm"),
        ("avx2", X86, "znver3", r"vpmaddwd.*ymm"),
        ("neon", ARM, "generic", r"sdot"),
    ],
)
@pytest.mark.parametrize(("scalar", "group"), [("int4", 32), ("int8", None), ("e2m1", 32)])
def test_tiles_use_the_dot_instruction_and_on_x86_stay_in_registers(name, triple, cpu, product, scalar, group):
    variant = Variant(Coding(targets.TARGETS[name], SCALARS[scalar]), group, tables.HALVES, None)
    text = assembly(triple, cpu, tiles.multiply, variant, tiles.TILE_ROWS)
    assert len(re.findall(product, text)) == (64 if name == "avxvnni" else 128)
    assert not re.search(r"mm\d+, \S*\(%rsp\)", text)


@pytest.mark.parametrize(
    ("name", "cpu", "scales", "zeros"),
    [
        ("avx512", "znver4", tables.HALVES, None),
        ("avx512", "znver4", tables.CUT_HALVES[1], tables.BYTES),
        ("avxvnni", "alderlake", tables.HALVES, None),
    ],
)
def test_triples_stay_in_registers(name, cpu, scales, zeros):
    variant = Variant(Coding(targets.TARGETS[name], SCALARS["int4"]), 32, scales, zeros, triples=True)
    text = assembly(X86, cpu, tiles.multiply, variant, tiles.TILE_ROWS)
    assert text.count("vpdpbusd") == 128
    assert not re.search(r"mm\d+, \S*\(%rsp\)", text)


def test_the_bfloat16_units_compile():
    variant = Variant(Coding(targets.TARGETS["avx512"], SCALARS["int4"]), 32, tables.HALVES, tables.BYTES)
    assert assembly(X86, "sapphirerapids", slices.decode, units.MatrixUnit, variant).count("vcvtne2ps2bf16") == 16
    assert assembly(X86, "sapphirerapids", slices.products, units.MatrixUnit).count("tdpbf16ps") == 4
    assert assembly(X86, "znver4", slices.products, units.VectorUnit).count("vdpbf16ps") == 256


def test_the_generic_target_needs_no_runtime_library():
    for emitter, *gate in ([rows.normalise], [rows.finish, Gate("gelu")]):
        assert not re.search(r"call.*__", assembly(X86, "x86-64", emitter, targets.TARGETS["generic"], *gate))


@pytest.mark.parametrize("name", ["sse9", "neon" if "avx2" in targets.supported() else "avx2"])
def test_forcing_what_the_cpu_lacks_is_an_error(monkeypatch, name):
    monkeypatch.setenv(targets.ISA_VARIABLE, name)
    with pytest.raises(KernelError, match=f"SAILFIN_CPU_ISA is '{name}', but this CPU runs only .*generic"):
        Linear(random_weight(32, 32))


def test_an_old_cpu_gets_the_generic_target_and_is_told(monkeypatch, caplog):
    monkeypatch.setattr(targets, "cpu_features", lambda: frozenset({"sse2", "avx"}))
    assert targets._fastest.__wrapped__().name == "generic"
    assert "neither AVX2 nor NEON" in caplog.text


def test_a_disabled_numba_is_named(monkeypatch):
    monkeypatch.setattr(targets.numba.config, "DISABLE_JIT", True)
    with pytest.raises(KernelError, match="NUMBA_DISABLE_JIT"):
        Linear(random_weight(32, 32))
