"""Tiny models in which every weight matters, and a comparison of what two of them generate."""

import copy
import functools
from dataclasses import replace

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import sailfin
from sailfin.integrations.transformers.layers import ModelLinear

SIZES = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "vocab_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "bos_token_id": 0,
    "eos_token_id": None,
    "pad_token_id": 0,
}
_TYPED = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
KNOWN = {
    "llama": {},
    "mistral": {"sliding_window": 6},
    "mixtral": {"num_local_experts": 4},
    "qwen2": _TYPED | {"use_sliding_window": True},
    "qwen2_moe": _EXPERTS | {"num_experts": 4},
    "qwen3": {},
    "qwen3_moe": _EXPERTS | {"num_experts": 6, "sliding_window": 6, "use_sliding_window": True},
    "gemma": {},
    "gemma3_text": _TYPED,
    "gpt_oss": _TYPED | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "phi3": {"head_dim": 32, "rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5}},
}
OTHERS = {"gemma2": _TYPED, "granite": {"residual_multiplier": 0.5}, "olmo2": {}, "cohere": {}, "gpt_neox": {}}


def int4(name, weight):
    return sailfin.quantize(weight, "int4", group_size=32)


def tiny(model_type="llama", device="cpu", dtype=torch.float32, quantize=int4, **changes):
    config = AutoConfig.for_model(model_type, **copy.deepcopy(SIZES | (KNOWN | OTHERS).get(model_type, {}) | changes))
    model = AutoModelForCausalLM.from_config(config, dtype=dtype).to(device).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter) * (0.3 if parameter.ndim == 1 else 0.1))
    for name, module in list(model.named_modules()):
        if quantize and type(module) is torch.nn.Linear and name.endswith("_proj"):
            weight = quantize(name, module.weight.data)
            weight = weight if module.bias is None else replace(weight, bias=module.bias.data)
            model.set_submodule(name, ModelLinear(weight, dtype).eval())
    return model


def pair(*arguments, **options):
    """A model, and an optimized copy."""
    model = tiny(*arguments, **options)
    return model, sailfin.optimize(copy.deepcopy(model))


def prompts(device, length=9):
    """Three, padded on the left."""
    ids = torch.randint(1, SIZES["vocab_size"], (3, length), generator=torch.Generator().manual_seed(1))
    mask = torch.arange(length) >= torch.tensor([[0], [3], [length - 1]])
    return {"input_ids": (ids * mask).to(device), "attention_mask": mask.long().to(device)}


def generate(model, inputs=None, **options):
    torch.manual_seed(2)
    options = {"max_new_tokens": 8, "return_dict_in_generate": True, "output_logits": True} | options
    return model.generate(**inputs or prompts(model.device), **options)


def assert_close(found, expected, tolerance=None):
    """The GPU's layers round float32 input to 16 bits."""
    tolerance = tolerance or (1e-2 if found.is_cuda else 2e-3)
    assert (found - expected).norm() <= tolerance * expected.norm()


def assert_generates_alike(model, optimized, inputs=None, tolerance=None, **options):
    """Both are led along the same tokens, since rounding may tip a close choice."""
    expected = generate(model, inputs, **options)
    lead = functools.partial(_only, expected.sequences)
    found = generate(optimized, inputs, logits_processor=[lead], **options)
    assert_close(torch.stack(found.logits), torch.stack(expected.logits), tolerance)
    return expected, found


def _only(sequences, ids, scores):
    return torch.full_like(scores, -torch.inf).scatter(1, sequences[:, ids.shape[1], None], 0)
