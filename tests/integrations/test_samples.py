import pytest
import torch

import sailfin
from tests.folders import SAMPLES, all_tensors, config_of, expected, logits, relative_error, sample
from tests.weights import assert_same_tensors

LOGIT_LIMITS = {torch.float32: 3e-3, torch.float16: 5e-3, torch.bfloat16: 3e-2}


@pytest.mark.parametrize("name", SAMPLES)
def test_logits_and_saving(name, device, tmp_path):
    wanted = expected(name)
    model = sailfin.load(sample(name), device)
    assert model.device.type == device
    assert any(isinstance(module, sailfin.Linear | sailfin.Experts) for module in model.modules())
    result = logits(model, wanted["input_ids"])
    assert relative_error(result, wanted["logits"]) < LOGIT_LIMITS[model.dtype]

    model.save_pretrained(tmp_path)
    assert_same_tensors(all_tensors(tmp_path), all_tensors(sample(name)))
    assert config_of(tmp_path)["quantization_config"] == config_of(sample(name))["quantization_config"]
    assert torch.equal(logits(sailfin.load(tmp_path, device), wanted["input_ids"]), result)


def test_float32_logits(device):
    name = "awq-gemm-4bit-g128"
    wanted, model = expected(name), sailfin.load(sample(name), device, torch.float32)
    assert relative_error(logits(model, wanted["input_ids"]), wanted["logits"]) < LOGIT_LIMITS[torch.float32]
