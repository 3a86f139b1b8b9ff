"""Optional: pip install -e ".[test,vllm]"."""

import importlib.util
from dataclasses import replace

import pytest
import torch

import sailfin
from sailfin.cli import main
from tests.folders import (
    GPTQ,
    SAMPLES,
    act_order_copy,
    all_tensors,
    copy_of,
    edit_config,
    edit_tensors,
    quantized_experts,
    sample,
    write_dense_model,
)
from tests.integrations.launch import run_ranks
from tests.weights import random_weight

pytestmark = pytest.mark.skipif(importlib.util.find_spec("vllm") is None, reason="needs vLLM")
QUIET = {"VLLM_TARGET_DEVICE": "cpu", "VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1"}
BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}
TIED = "gptoss-mxfp4"
MADE_UP = {
    "llama": (["--scheme", "nvfp4"], {"vocab_size": 250, "tie_word_embeddings": True}),
    "mistral": (["--scheme", "int3"], {"num_key_value_heads": 1}),
    "mixtral": (["--scheme", "int4", "--to", "awq"], {"num_local_experts": 4, "initializer_range": 0.1}),
    "phi3": (["--scheme", "mxfp4"], {}),
    "qwen2": (["--scheme", "int8", "--to", "eetq"], {}),
    "qwen3": (["--scheme", "fp8", "--dense-head"], {"head_dim": 32, "tie_word_embeddings": True}),
}


def act_order(module, n, k):
    order = torch.randperm(k, generator=torch.Generator().manual_seed(int(module.split(".")[-2])))
    return replace(random_weight(n, k, groups=64, zeros="int"), order=order.int())


def nvfp4(module, n, k):
    return sailfin.quantize(torch.randn(n, k) * 0.05, "nvfp4")


def fp8(module, n, k):
    return random_weight(n, k, "e4m3", 128, block_rows=128, scale_dtype=torch.float32)


def mixed(module, n, k):
    return random_weight(n, k, "int8" if ".2.up" in module else "int4", 64)


def gpt_oss(scratch):
    """vLLM's class needs a head of its own, and a key head for each rank."""
    tensors = all_tensors(folder := copy_of(TIED, scratch))
    doubled = {name: torch.cat([t, t]) for name, t in tensors.items() if ".k_proj" in name or ".v_proj" in name}
    edit_tensors(folder, doubled | {"lm_head.weight": tensors["model.embed_tokens.weight"]})
    edit_config(folder, tie_word_embeddings=False, num_key_value_heads=2)
    return folder


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("vllm")
    for name, (options, changes) in MADE_UP.items():
        dense = write_dense_model(scratch / "dense" / name, name, **changes)
        with pytest.raises(SystemExit, match="0"):
            main(["quantize", str(dense), str(scratch / name), *options])
    with pytest.raises(SystemExit, match="0"):
        main(["convert", str(scratch / "qwen2"), str(scratch / "exl2"), "--to", "exl2", "--lossy"])
    write_dense_model(scratch / "dense" / "gemma2", "gemma2")
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 64, "desc_act": True}
    quantized_experts(scratch / "mixed", "qwen3_moe", settings | {"dynamic": {r".*\.2\.up": {"bits": 8}}}, mixed)
    experts = [
        quantized_experts(scratch / "act-order", "qwen3_moe", settings, act_order),
        quantized_experts(scratch / "nvfp4", "qwen3_moe", {"quant_method": "modelopt", "quant_algo": "NVFP4"}, nvfp4),
        quantized_experts(scratch / "blocks", "qwen3_moe", BLOCKS, fp8),
    ]
    edit_tensors(copy_of(GPTQ, scratch / "incomplete"), {"model.norm.weight": None})
    samples = [sample(name) for name in SAMPLES if name != TIED]
    made_up = [scratch / name for name in ("exl2", *MADE_UP)]
    experts.append(gpt_oss(scratch / "gpt-oss"))
    return scratch, *experts, *samples, act_order_copy(scratch), *made_up


@pytest.mark.parametrize("ranks", [1, 2])
def test_vllm_models_give_the_logits_of_transformers(folders, ranks):
    run_ranks("tests.integrations.vllm_ranks", ranks, ranks, *folders, **QUIET)
