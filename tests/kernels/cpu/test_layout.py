"""Packing, which compiles nothing and so can cover every type on every target."""

import itertools
import random

import pytest
import torch

from sailfin import KernelError, Linear
from sailfin.kernels.cpu import layout, targets
from sailfin.scalars import SCALARS
from tests.weights import assert_same_weight, random_weight


@pytest.mark.parametrize("name", SCALARS)
def test_round_trip(isa, name):
    rng = random.Random(name)
    for group, zeros in itertools.product(
        [16, 32, 160, -1], [None] if SCALARS[name].is_float else [None, "int", "float"]
    ):
        scale_dtype, n, k = rng.choice([torch.float16, torch.float32]), rng.randint(1, 70), rng.randint(1, 400)
        weight = random_weight(n, k, name, group, zeros=zeros, scale_dtype=scale_dtype, shuffled=k % 2, bias=n % 2)
        assert_same_weight(Linear(weight).export(), weight)


@pytest.mark.parametrize("name", SCALARS)
def test_codes_have_no_waste_and_groups_take_at_most_four_bytes(isa, name):
    scalar = SCALARS[name]
    layer = Linear(random_weight(64, 1024, name, 32, zeros=None if scalar.is_float else "float"))
    assert layer.packed.nbytes <= 64 * (1024 * scalar.bits // 8 + 4 * 32 + 4)


def test_int4_in_groups_of_128_is_barely_larger_than_stored(isa):
    for zeros in (None, "int"):
        weight = random_weight(256, 1024, zeros=zeros)
        assert Linear(weight).packed.nbytes <= 1.01 * weight.nbytes


def test_layouts_of_two_targets_are_told_apart(monkeypatch):
    weight, keys = random_weight(32, 256, "int3"), set()
    for target in targets.TARGETS.values():
        monkeypatch.setattr(targets, "choose", lambda target=target: target)
        keys.add(repr(Linear(weight)._layout))
    assert len(keys) == len(targets.TARGETS)


def test_too_many_inputs_are_refused(monkeypatch):
    monkeypatch.setattr(layout, "MOST_COLUMNS", 128)
    with pytest.raises(KernelError, match="at most 128 inputs, not 256"):
        Linear(random_weight(32, 256))


@pytest.mark.parametrize("size", [1, layout.HUGE_PAGE, 2 * layout.HUGE_PAGE + 4099])
def test_buffers_start_on_a_cache_line_and_hold_nothing_more(size):
    buffer = layout._zeroed_bytes(size)
    assert buffer.untyped_storage().nbytes() == size and buffer.data_ptr() % 64 == 0
    assert not buffer.any() and buffer.fill_(1).all()
