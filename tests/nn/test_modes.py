"""`Linear`'s options, as far as the code that all devices share handles them."""

import copy
import pickle

import pytest
import torch

from sailfin import Gate, InputError, Linear, WeightError
from sailfin.kernels import panels
from tests.weights import KINDS, assert_matches, assert_same_weight, random_input, random_weight, reference

GATE = Gate("silu", 1.702, 1.5, 1.0)


@pytest.mark.parametrize("kind", ["int4-act-order", "fp8-block", "exl2"])
def test_a_gated_layer_and_its_gradient(device, kind, monkeypatch):
    monkeypatch.setattr(panels, "PANEL_WEIGHTS", 5000)
    weight = KINDS[kind](2 * 135, 200, device)
    layer, x = Linear(weight, gate=GATE), random_input(weight, 5, torch.float32)
    assert layer.out_features == 135
    assert_same_weight(layer.export(), weight)
    results = [layer(x), layer(x, out=x.new_empty(5, 135)), layer(x.requires_grad_())]
    expected, grad = GATE(*reference(weight, x).chunk(2, -1)), torch.randn(5, 135, device=device)
    assert all((y - expected).norm() < 2e-3 * expected.norm() for y in results)
    torch.testing.assert_close(
        torch.autograd.grad(results[-1], x, grad), torch.autograd.grad(expected, x, grad.double())
    )


@pytest.mark.parametrize("options", [{"gate": GATE}, {"gate": "gelu", "batch_invariant": True}, {"activations": "fp8"}])
def test_options_outlive_copies_states_and_compiling(device, options):
    weight = random_weight(64, 256, device=device)
    layer, x = Linear(weight, **options), random_input(weight, 3)
    reloaded = Linear(random_weight(64, 256, device=device), **options)
    reloaded.load_state_dict(layer.state_dict())
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), reloaded, compiled):
        assert twin.mode == layer.mode and torch.equal(twin(x), layer(x))


def test_a_pickle_from_before_the_options():
    weight = random_weight(48, 256)
    state = {
        name: value
        for name, value in Linear(weight).__getstate__().items()
        if name not in ("mode_state", "bytes_of", "_shape")
    }
    layer, x = Linear.__new__(Linear), random_input(weight, 2)
    layer.__setstate__(state)
    layer.load_state_dict(layer.state_dict())
    assert_matches(layer(x), weight, x)


def test_batch_invariance_in_torch_alone(device):
    weight = random_weight(70, 1001, device=device, bias=True)
    layer, x = Linear(weight, batch_invariant=True), random_input(weight, 33, torch.float32)
    segmented, whole, single = layer.layout.unpack(layer.packed), x.new_empty(33, 70), x.new_empty(1, 70)
    panels.multiply(segmented, x, whole)
    panels.multiply(segmented, x[7:8], single)
    assert_matches(whole, weight, x)
    assert torch.equal(whole[7:8], single)


def test_bad_options():
    with pytest.raises(WeightError, match="not 47 rows"):
        Linear(random_weight(47, 128), gate="silu")
    for options, message in [
        ({"gate": torch.nn.SiLU()}, "a gate's function"),
        ({"activations": "fp4"}, "fp8 or int8"),
        ({"activations": "fp8", "batch_invariant": True}, "cannot be combined"),
    ]:
        with pytest.raises(InputError, match=message):
            Linear(random_weight(48, 128), **options)
