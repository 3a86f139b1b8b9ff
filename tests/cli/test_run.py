import pytest

from sailfin.integrations.transformers.conversation import Conversation
from sailfin.integrations.transformers.optimize import multiplying_layers
from sailfin.integrations.transformers.optimize.context import Context
from tests.folders import GPTQ, sample

OPTIONS = "--prompt", "t5 t6", "--max-new-tokens", 6, "--temperature", 0, "--dtype", "float32"


def test_run_optimizes_unless_told_not_to(sailfin_cli, device, monkeypatch):
    steps, advance = [], Context.advance
    monkeypatch.setattr(Context, "advance", lambda self: steps.append(advance(self)))
    plain = sailfin_cli("run", sample(GPTQ), *OPTIONS, "--device", device, "--no-optimize")
    assert (plain[0], len(steps)) == (0, 0)
    assert sailfin_cli("run", sample(GPTQ), *OPTIONS, "--device", device)[:2] == plain[:2]
    assert len(steps) == 2 + 5


@pytest.mark.parametrize("activations", ["fp8", "int8"])
def test_activations_reach_the_joined_layers(sailfin_cli, activations, monkeypatch):
    models = []
    monkeypatch.setattr(Conversation, "warm_up", lambda self: models.append(self._model))
    assert sailfin_cli("run", sample(GPTQ), *OPTIONS, "--device", "cpu", "--activations", activations)[0] == 0
    assert [layer.mode.activations for layer in multiplying_layers(models[0].modules())] == [activations] * 4
