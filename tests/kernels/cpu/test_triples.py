"""The form that x takes for int4 in layers of many outputs, where the CPU multiplies fours of bytes."""

from dataclasses import replace

import pytest
import torch

from sailfin import Linear, QuantizedWeight
from tests.kernels.cpu.inputs import awkward_rows
from tests.weights import DTYPES, assert_matches, make_run, random_weight, reference, weight_of_runs

pytestmark = pytest.mark.parametrize("isa", ["avx512_triples", "avxvnni_triples"], indirect=True)
groups = pytest.mark.parametrize(("group", "zeros"), [(32, None), (32, "int"), (16, "float"), (128, None)])


def test_every_pair_of_whole_steps_is_exact(isa):
    """All that the bytes depend on: both inputs modulo 256, and their extremes."""
    seconds = torch.cat([torch.arange(-1910, -1654), torch.arange(-128, 128), torch.arange(1655, 1911)])
    pairs = torch.cartesian_prod(seconds[::17], seconds).float()
    pairs = pairs[: len(pairs) // 15 * 15].view(-1, 30)
    x = torch.cat([pairs, torch.tensor([1910.0, -1910.0]).expand(len(pairs), 2)], 1)
    x = torch.cat([x, x.roll(1, 1)]).repeat(1, 2)
    weight = QuantizedWeight((make_run("int4", 8 + torch.eye(64), 32),), torch.ones(64, 2).half())
    torch.testing.assert_close(Linear(weight)(x), x, rtol=1e-6, atol=0)


@groups
def test_every_row_stays_well_within_the_limit(isa, group, zeros):
    weight, x = (
        random_weight(2048, 256, "int4", group, zeros=zeros),
        torch.cat([awkward_rows(256), torch.randn(99, 256)]),
    )
    layer, expected = Linear(weight), reference(weight, x)
    assert layer.layout.parts[0].variant.triples
    assert ((layer(x) - expected).norm(dim=1) / expected.norm(dim=1)).max() < 7e-4
    for dtype in DTYPES:
        rows = (x / x.abs().amax(1, keepdim=True)).to(dtype)
        assert_matches(layer(rows), weight, rows)


@groups
def test_a_neighbours_fourth_byte_changes_no_bit(isa, group, zeros):
    weight, x = random_weight(64, 512, "int4", group, zeros=zeros), torch.rand(11, 512) * 2 - 1
    x[1::3] = torch.randn(4, 512) ** 5
    layer, expected = Linear(weight), reference(weight, x)
    alone = torch.stack([layer(row) for row in x])
    errors = (alone - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors[1::3].max() < 1e-4 < errors[::3].min()
    assert torch.equal(layer(x), alone)


def test_the_longest_span_of_extremes_does_not_overflow(isa):
    weight = QuantizedWeight(
        (make_run("int4", torch.tensor([[0], [15]]).expand(2, 384), 128),), torch.ones(2, 3).half()
    )
    x = torch.tensor([1.98, 1.9999999, 1.0000001, -1.0, -1.9999999])[:, None].repeat(1, 384)
    x[:, 128:] *= 1e-6  # which gives the first span a fourth byte
    assert_matches(Linear(weight)(x), weight, x)


@pytest.mark.parametrize("size", [30, 1000])
def test_outliers_that_meet_stored_zero_points(isa, size):
    weight, x = random_weight(512, 512, "int4", 32, zeros="int"), torch.randn(8, 512)
    codes = weight.runs[0].unpacked()
    codes[:, ::16] = weight.zeros.repeat_interleave(2, 1)
    weight = replace(weight, runs=(make_run("int4", codes, 32),))
    x[:, ::16] *= size
    for row, y in zip(x, Linear(weight)(x), strict=True):
        assert_matches(y, weight, row)


@pytest.mark.parametrize("size", [100, 1000, 10_000])
def test_many_outliers_do_not_raise_the_noise_that_is_allowed(isa, size):
    codes = torch.randint(16, (512, 1024))
    codes[:, ::10] = 8
    weight, x = weight_of_runs([make_run("int4", codes, 32)]), torch.randn(32, 1024)
    x[:, ::10] *= size
    expected = reference(weight, x)
    assert ((Linear(weight)(x) - expected).norm(dim=1) / expected.norm(dim=1)).max() < 6e-4
