import pytest
import torch

from sailfin import Linear
from sailfin.kernels.cpu import dense, targets
from tests.weights import assert_matches, random_run, random_weight, weight_of_runs


@pytest.fixture
def force(monkeypatch):
    def use(dtype):
        monkeypatch.setattr(dense, "faster_dtype", lambda *_: dtype)
        monkeypatch.setattr(dense, "SLAB_BYTES", 1)
        monkeypatch.setattr(dense, "LEAST_SLAB_OUTPUTS", 64)

    return use


@pytest.mark.parametrize(
    ("scalar", "group", "zeros"), [("int3", 16, "float"), ("int8", -1, None), ("e2m1", 16, None), ("e4m3", 32, None)]
)
def test_slabs_hold_the_weights(isa, force, scalar, group, zeros):
    force(torch.float32)
    scale_dtype = torch.float32 if zeros else torch.float16
    weight = random_weight(150, 200, scalar, group, zeros=zeros, scale_dtype=scale_dtype)
    assert torch.equal(Linear(weight)(torch.eye(200)), weight.dequantize().T)


@pytest.mark.parametrize(
    ("dtype", "product"), [(torch.float16, torch.float32), (torch.float32, torch.float32), (torch.bfloat16,) * 2]
)
def test_runs_order_and_bias(force, dtype, product):
    force(product)
    runs = [random_run("int8", 150, 256, 128), random_run("int4", 150, 70, 32)]
    weight = weight_of_runs(runs, shuffled=True, bias=True)
    x = torch.randn(2, 326, dense.LEAST_ROWS).to(dtype).mT
    with torch.autocast("cpu"):
        y = Linear(weight)(x)
    assert_matches(y, weight, x)


def test_only_bfloat16_input_meets_rounded_weights(monkeypatch):
    monkeypatch.setattr(dense, "_has_matrix_unit", lambda: True)
    monkeypatch.setattr(targets, "choose", lambda: targets.TARGETS["avx512"])
    variants = Linear(random_weight(32, 256))._layout._variants
    chosen = [dense.faster_dtype(variants, dtype) for dtype in (torch.bfloat16, torch.float16, torch.float32)]
    assert chosen == [torch.bfloat16, None, None]
