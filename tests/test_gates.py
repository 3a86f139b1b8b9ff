import math

import pytest
import torch
import torch.nn.functional as F

from sailfin import Gate, InputError
from sailfin.gates import recognise


def gpt_oss(g, u):
    g, u = g.clamp(max=7), u.clamp(-7, 7)
    return g * torch.sigmoid(1.702 * g) * (u + 1)


MEANINGS = {
    Gate("silu"): lambda g, u: F.silu(g) * u,
    Gate("gelu"): lambda g, u: F.gelu(g) * u,
    Gate("gelu_tanh"): lambda g, u: F.gelu(g, approximate="tanh") * u,
    Gate("relu"): lambda g, u: F.relu(g) * u,
    Gate("silu", limit=10): lambda g, u: F.silu(g.clamp(max=10)) * u.clamp(-10, 10),
    Gate("silu", 1.702, 7, 1): gpt_oss,
}


@pytest.mark.parametrize("gate", MEANINGS, ids=str)
def test_values_and_gradients(gate):
    g, u, grad = (6 * torch.randn(50, 20, dtype=torch.float64, requires_grad=True) for _ in range(3))
    expected = MEANINGS[gate](g, u)
    torch.testing.assert_close(gate(g, u), expected)
    torch.testing.assert_close(gate.gradients(g, u, grad), torch.autograd.grad(expected, (g, u), grad))


@pytest.mark.parametrize("gate", MEANINGS, ids=str)
def test_a_gate_is_recognised_also_in_float32(gate):
    assert recognise(MEANINGS[gate]) == recognise(lambda g, u: MEANINGS[gate](g.float(), u.float())) == gate


@pytest.mark.parametrize(
    "function",
    [
        lambda g, u: F.relu(g).square() * u,
        lambda g, u: F.silu(u) * g,
        lambda g, u: F.silu(g).clamp(max=7) * u.clamp(-7, 7),
        lambda g, u: F.silu(g.clamp(-7, 7)) * u.clamp(-7, 7),
        lambda g, u: F.silu(g.clamp(max=1000)) * u,
        lambda g, u: F.silu(g) * u * 1.01,
        lambda g, u: F.mish(g) * u,
        lambda g, u: F.leaky_relu(g) * u,
        lambda g, u: g * u,
        lambda g, u: g * math.nan,
    ],
)
def test_look_alikes_are_not(function):
    assert recognise(function) is None


@pytest.mark.parametrize("fields", [("swish",), ("gelu", 2), ("silu", 0), ("silu", 1, math.nan), ("silu", 1, 7, "1")])
def test_bad_gates(fields):
    with pytest.raises(InputError, match=r"gate|alpha"):
        Gate(*fields)
