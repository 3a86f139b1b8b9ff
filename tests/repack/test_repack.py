import math
import random
import subprocess
import sys

import pytest
import torch

from sailfin import bits, repack, triton_guard
from sailfin.formats import awq, ft, marlin
from sailfin.repack import Layout


def random_words(*shape, device="cpu"):
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32, device=device)


def random_layout(rng, width):
    """A layout, its source, and the result by reshape and permute of the unpacked fields."""
    sizes = {"a": 32 // width, "b": 32 // width, "c": rng.choice([1, 2, 6]), "d": 4, "e": rng.choice([1, 3, 8]), "f": 2}
    sides = []
    while len(sides) < 2:
        names = rng.sample(list(sizes), len(sizes))
        if {"c", "e"}.isdisjoint(names[-3:]) and {"a", "b"} & set(names[-3:]):
            sides.append(names)
    shapes = [[math.prod(sizes[name] for name in part) for part in (names[:2], names[2:])] for names in sides]
    values = torch.randint(0, 1 << width, [sizes[name] for name in sides[0]], dtype=torch.uint8)
    moved = values.permute([sides[0].index(name) for name in sides[1]])
    layout = Layout.of(*(f"{' '.join(names[:2])}, {' '.join(names[2:])}" for names in sides), width, **sizes)
    return layout, bits.pack(values.reshape(shapes[0]), width), bits.pack(moved.reshape(shapes[1]), width)


@pytest.fixture(params=["torch", "numba"])
def cpu_path(request, monkeypatch):
    monkeypatch.setattr(repack, "SMALLEST_COMPILED", 0 if request.param == "numba" else math.inf)


@pytest.mark.parametrize("width", [1, 2, 4, 8])
def test_layouts_move_fields_as_their_axes_say(width, cpu_path):
    rng = random.Random(width)
    for _ in range(15):
        layout, source, expected = random_layout(rng, width)
        assert torch.equal(layout(source), expected)
        assert torch.equal(layout.inverse(expected), source)
        strided = torch.stack([source.T, source.T], -1)[..., 1].T
        assert torch.equal(layout(strided.expand(3, -1, -1)), expected.expand(3, -1, -1))


@pytest.mark.parametrize("width", range(1, 9))
def test_take_columns(width, cpu_path):
    values, index = torch.randint(0, 1 << width, (2, 1030, 77), dtype=torch.uint8), torch.randperm(77)[:45]
    assert torch.equal(
        repack.take_columns(bits.pack(values, width), width, index), bits.pack(values[..., index], width)
    )


def test_contiguous(cpu_path):
    for shape in [(1, 1), (131, 67), (3, 64, 200), (8209, 3)]:
        words = random_words(*shape).mT
        assert repack.contiguous(words).is_contiguous() and torch.equal(repack.contiguous(words), words)


def test_small_conversions_load_no_compiler():
    code = (
        "import sys, torch, sailfin; sailfin.quantize(torch.randn(64, 128)).to_tensors('awq');"
        "assert not {'numba', 'triton', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.gpu
def test_gpu_kernels_equal_the_cpu():
    for layout, words in [
        (marlin.CODES[4], random_words(256, 576).T),
        (marlin.CODES[8].inverse, random_words(3, 24, 2304)),
        (marlin.FROM_AWQ[4], random_words(1040, 136)),
        (awq.GEMM_CODES[4], random_words(1032, 132)[:, 2:-2]),
        (ft._layout(4, 80), random_words(512, 264)),
    ]:
        on_gpu = torch.empty_strided(words.shape, words.stride(), dtype=torch.int32, device="cuda").copy_(words)
        assert torch.equal(layout(on_gpu).cpu(), layout(words))
    for width in (3, 4):
        words, index = random_words(600, 96 * width), torch.randperm(3072)[:3001]
        taken = repack.take_columns(words.cuda(), width, index.cuda())
        assert torch.equal(taken.cpu(), repack.take_columns(words, width, index))
    assert not triton_guard._failed


@pytest.mark.gpu
def test_torch_takes_over_when_triton_fails(monkeypatch, caplog):
    monkeypatch.setattr(triton_guard, "_failed", set())
    monkeypatch.setitem(sys.modules, "sailfin.repack.gpu", None)
    words = random_words(512, 256)
    for _ in range(2):
        assert torch.equal(marlin.CODES[4](words.cuda()).cpu(), marlin.CODES[4](words))
    assert caplog.text.count("falls back to torch") == 1
