import pytest
import torch
from torch.backends.cuda import cudnn_sdp_enabled, enable_cudnn_sdp

import sailfin
from tests.folders import GPTQ, sample


@pytest.mark.parametrize("enabled", [True, False])
def test_cudnn_attention_is_off_during_inference_and_then_as_it_was(enabled):
    model, seen, before = sailfin.load(sample(GPTQ), "cpu"), [], cudnn_sdp_enabled()
    model.model.norm.register_forward_hook(lambda *_: seen.append(cudnn_sdp_enabled()))
    enable_cudnn_sdp(enabled)
    try:
        model(torch.tensor([[1, 2]]))
        with pytest.raises(IndexError):
            model(torch.tensor([[10**6]]))
        assert cudnn_sdp_enabled() == enabled
        model.train()(torch.tensor([[1, 2]]))
        assert seen == [False, enabled]
    finally:
        enable_cudnn_sdp(before)


def test_the_model_still_compiles_as_one_graph():
    model, ids = sailfin.load(sample(GPTQ), "cpu"), torch.tensor([[1, 2, 3]])
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert torch.equal(compiled(ids, use_cache=False).logits, model(ids).logits)
