"""Optional: pip install -e ".[test,vllm]"."""

import importlib.util

import pytest

from sailfin.cli import main
from tests.folders import SAMPLES, act_order_copy, sample, write_dense_model
from tests.integrations.launch import run_ranks

pytestmark = pytest.mark.skipif(importlib.util.find_spec("vllm") is None, reason="needs vLLM")
QUIET = {"VLLM_TARGET_DEVICE": "cpu", "VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1"}
MADE_UP = {
    "llama": (["--scheme", "nvfp4"], {"vocab_size": 250, "tie_word_embeddings": True}),
    "mistral": (["--scheme", "int3"], {"num_key_value_heads": 1}),
    "phi3": (["--scheme", "mxfp4"], {}),
    "qwen2": (["--scheme", "int8", "--to", "eetq"], {}),
    "qwen3": (["--scheme", "fp8", "--dense-head"], {"head_dim": 32, "tie_word_embeddings": True}),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("vllm")
    for name, (options, changes) in MADE_UP.items():
        dense = write_dense_model(scratch / "dense" / name, name, **changes)
        with pytest.raises(SystemExit, match="0"):
            main(["quantize", str(dense), str(scratch / name), *options])
    samples = [sample(name) for name in SAMPLES if name != "gptoss-mxfp4"]
    return scratch, *samples, act_order_copy(scratch), *(scratch / name for name in MADE_UP)


@pytest.mark.parametrize("ranks", [1, 2])
def test_vllm_models_give_the_logits_of_transformers(folders, ranks):
    run_ranks("tests.integrations.vllm_ranks", ranks, ranks, *folders, **QUIET)
