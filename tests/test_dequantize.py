"""`dequantize`, and its Triton kernel and the repacker's: on a GPU, or in Triton's interpreter."""

import os
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

import sailfin
from sailfin import bits, repack, triton_guard, weight
from sailfin.formats import awq, marlin
from sailfin.scalars import SCALARS
from tests.weights import random_run, random_weight, weight_of_runs


def varied_weights():
    return [
        random_weight(9, 320, "int4", 32, zeros="int"),
        random_weight(9, 77, "int3", 16, shuffled=True, outer=True, block_rows=4),
        random_weight(9, 96, "int5", [40, 0, 56], zeros="float"),
        random_weight(40, 64, "e4m3", 32, scale_dtype=torch.float8_e8m0fnu),
        replace(random_weight(9, 64, "e2m1", 16, scale_dtype=torch.float8_e4m3fn), outer_divides=True),
        weight_of_runs([random_run("int7", 9, 64, 32), random_run("int3", 9, 96, 64)]),
        sailfin.quantize(torch.randn(2, 5, 64), "nvfp4"),
    ]


def same_bits(first, second):
    return torch.equal(bits.reinterpret(first.cpu(), torch.uint8), bits.reinterpret(second, torch.uint8))


def test_follows_the_formula(monkeypatch):
    monkeypatch.setattr(bits, "CPU_SLAB", 256)
    for w in varied_weights():
        groups = [index for index, size in enumerate(w.group_sizes) for _ in range(size)]
        values = torch.cat([run.scalar.decode(run.unpacked()) for run in w.runs], -1)
        stored = (values - w.per_output(w.explicit_zeros())[..., groups]) * w.group_scales()[..., groups]
        dense = w.dequantize()
        assert torch.equal(dense if w.order is None else dense[..., w.order], w.apply_outer_scale(stored))
        assert torch.equal(w.dequantize(torch.bfloat16), dense.bfloat16())


@pytest.mark.gpu
def test_gpu_gives_the_same_bits(monkeypatch):
    monkeypatch.setattr(weight, "SMALLEST_COMPILED", 0)
    for w, dtype in zip(varied_weights(), [torch.float16, torch.bfloat16] + [torch.float32] * 5, strict=True):
        assert same_bits(w.to("cuda").dequantize(dtype), w.dequantize(dtype)), w
    assert not triton_guard._failed


def check_interpreted_kernels():
    from sailfin import dequantize_gpu
    from sailfin.repack import gpu

    for w in varied_weights() + [random_weight(8, 256, name, 64) for name in SCALARS]:
        dequantize_gpu.dequantize(w, out := torch.empty(w.shape))
        assert same_bits(out, w.dequantize()), w
    words = torch.randint(-(2**31), 2**31, (24, 192), dtype=torch.int32).T
    for layout in (marlin.CODES[4], marlin.CODES[8], awq.GEMM_CODES[4]):
        expected = layout(words)
        gpu.move(words, out := torch.zeros_like(expected), layout.route(words.shape, words.stride()))
        assert torch.equal(out, expected)
    for width in (3, 4):
        index = torch.randperm(192)[:45]
        expected = repack.take_columns(words, width, index).T
        gpu.take_rows(words.T, out := expected.new_zeros(expected.shape), width, index)
        assert torch.equal(out, expected)


@pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
def test_kernels_in_the_interpreter():
    code = "from tests.test_dequantize import check_interpreted_kernels as check; check()"
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    subprocess.run([sys.executable, "-c", code], env=environment, cwd=Path(__file__).parents[1], check=True)
