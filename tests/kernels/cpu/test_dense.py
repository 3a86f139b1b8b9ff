import math

import pytest
import torch

from sailfin import Linear
from sailfin.kernels.cpu import dense, layout
from tests.weights import DTYPES, assert_matches, random_run, random_weight, weight_of_runs


@pytest.fixture(autouse=True)
def forced(monkeypatch):
    monkeypatch.setattr(dense, "is_faster", lambda _: True)
    monkeypatch.setattr(dense, "SLAB_BYTES", 1)
    monkeypatch.setattr(dense, "LEAST_SLAB_OUTPUTS", 64)
    monkeypatch.setattr(layout.Layout, "_least_sliced_rows", property(lambda _: math.inf))


@pytest.mark.parametrize(
    ("scalar", "group", "zeros"), [("int3", 16, "float"), ("int8", -1, None), ("e2m1", 16, None), ("e4m3", 32, None)]
)
def test_slabs_hold_the_weights(isa, scalar, group, zeros):
    scale_dtype = torch.float32 if zeros else torch.float16
    weight = random_weight(150, 200, scalar, group, zeros=zeros, scale_dtype=scale_dtype)
    assert torch.equal(Linear(weight)(torch.eye(200)), weight.dequantize().T)


@pytest.mark.parametrize("dtype", DTYPES)
def test_runs_order_and_bias(dtype):
    runs = [random_run("int8", 150, 256, 128), random_run("int4", 150, 70, 32)]
    weight = weight_of_runs(runs, shuffled=True, bias=True)
    x = torch.randn(2, 326, dense.LEAST_ROWS).to(dtype).mT
    with torch.autocast("cpu"):
        y = Linear(weight)(x)
    assert_matches(y, weight, x)
