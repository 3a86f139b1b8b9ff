import pytest
import torch

import sailfin
from sailfin.kernels.eight_bit import FEWEST_ROWS
from tests.weights import DTYPES, KINDS, assert_matches, random_input, reference

# Rounding both operands of random data costs about this much; a misplaced input would cost 1.
LIMITS = {"int8": 0.03, "fp8": 0.05}


@pytest.fixture(params=LIMITS)
def activations(request):
    return request.param


def assert_near(y, expected, activations):
    errors = (y.double() - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-200)
    assert errors.mean() <= LIMITS[activations] and errors.max() <= 4 * LIMITS[activations]


@pytest.mark.parametrize(("index", "kind"), list(enumerate(KINDS)))
def test_every_type_runs_in_8_bits(device, activations, index, kind):
    weight = KINDS[kind](200 + index, 300 + 4 * index, device)
    x = random_input(weight, FEWEST_ROWS + 37 * index, DTYPES[index % 3])
    y = sailfin.Linear(weight, activations=activations)(x)
    assert y.dtype == x.dtype
    assert_near(y, reference(weight, x), activations)


def test_each_row_has_its_own_scale(device, activations):
    weight = KINDS["int4"](128, 256, device)
    x = random_input(weight, 300, torch.bfloat16) * torch.logspace(-20, 20, 300, device=device).bfloat16()[:, None]
    x[7], x[8, 3], x[9, 200] = 0, torch.nan, torch.inf
    y = sailfin.Linear(weight, activations=activations)(x)
    finite = x.isfinite().all(1)
    assert_near(y[finite], reference(weight, x[finite]), activations)
    assert not y[~finite].isfinite().any()


def test_a_gate_and_a_strided_input(device, activations):
    weight = KINDS["int4-g32-zeros"](256, 256, device)
    x = random_input(weight, 300).t().contiguous().t()
    expected = sailfin.Gate("silu")(*reference(weight, x).chunk(2, 1))
    y = sailfin.Linear(weight, gate="silu", activations=activations)(x)
    assert (y - expected).norm() <= 2 * LIMITS[activations] * expected.norm()


def test_few_rows_keep_16_bits(device, activations):
    weight = KINDS["int4"](64, 256, device)
    x = random_input(weight, FEWEST_ROWS - 1)
    assert_matches(sailfin.Linear(weight, activations=activations)(x), weight, x)
