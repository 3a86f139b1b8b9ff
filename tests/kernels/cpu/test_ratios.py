"""The form that x takes on AVX2 in layers of many outputs, on the inputs that it suits least."""

import pytest
import torch

from sailfin import Linear, QuantizedWeight
from sailfin.kernels.cpu import layout, targets
from sailfin.scalars import SCALARS
from tests.kernels.cpu.inputs import awkward_rows
from tests.weights import DTYPES, assert_matches, make_run, random_weight, reference

pytestmark = pytest.mark.skipif("avx2" not in targets.supported(), reason="needs AVX2")
OUTPUTS = layout.LEAST_SHORT_FORM_OUTPUTS


@pytest.fixture(autouse=True)
def avx2(monkeypatch):
    monkeypatch.setenv(targets.ISA_VARIABLE, "avx2")


@pytest.mark.parametrize(("group", "zeros"), [(32, None), (128, "int")])
def test_every_row_stays_well_within_the_limit(group, zeros):
    weight = random_weight(8 * OUTPUTS, 256, "int4", group, zeros=zeros)
    layer, x = Linear(weight), torch.cat([awkward_rows(256), torch.randn(200, 256)])
    assert layer.layout.parts[0].variant.coding.target.ratios
    expected = reference(weight, x)
    assert ((layer(x) - expected).norm(dim=1) / expected.norm(dim=1)).max() < 7e-4
    for dtype in DTYPES:
        rows = (x / x.abs().amax(1, keepdim=True)).to(dtype)
        assert_matches(layer(rows), weight, rows)


@pytest.mark.parametrize("name", ["int4", "int7", "e2m1"])
def test_the_longest_span_of_extremes_does_not_overflow(name):
    codes = torch.tensor([0, 7, (1 << SCALARS[name].bits) - 1]).repeat(OUTPUTS)[:, None].expand(-1, 256)
    weight = QuantizedWeight((make_run(name, codes, 128),), torch.ones(len(codes), 2).half())
    x = torch.tensor([1.98, 1.9843, 1.9999999, -1.9843, -1.9999999])[:, None].expand(-1, 256)
    for rows in (x, x * torch.tensor([1, 126 / 127, 126 / 127, 1, 0.993, 1, 1, 0.993]).repeat(32)):
        assert_matches(Linear(weight)(rows), weight, rows)


def test_few_outputs_and_wide_codes_keep_16_bits():
    for weight in (random_weight(OUTPUTS - 1, 256, "int4", 32), random_weight(OUTPUTS, 256, "int8", -1)):
        x = torch.randn(4, 256)
        assert (Linear(weight)(x) - reference(weight, x)).norm() < 1e-4 * reference(weight, x).norm()
