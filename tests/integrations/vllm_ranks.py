"""One vLLM rank, on the CPU. test_vllm.py starts it.

vLLM's own config, plugin loader, model classes, weight loader and collectives run. Its GPU wheel has no attention for
CPUs and refuses to start an engine on one, so torch's attention stands in, and no engine is started.
"""

import pickle
import sys
from pathlib import Path

import pytest
import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.model_loader import get_model
from vllm.platforms import current_platform

import sailfin
from tests.folders import GPTQ, logits, relative_error, sample

IDS = torch.arange(3, 19)


def attend(layer, *vectors):
    q, k, v = (vector.unflatten(1, (-1, layer.head_size)).transpose(0, 1) for vector in vectors)
    y = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return y.transpose(0, 1).flatten(1)


def configure(folder, ranks=1, quantization="sailfin", dtype="float32"):
    return EngineArgs(
        str(folder),
        quantization=quantization,
        dtype=dtype,
        tensor_parallel_size=ranks,
        distributed_executor_backend="mp",
        skip_tokenizer_init=True,
        enforce_eager=True,
        compilation_config={"custom_ops": ["none"]},
    ).create_engine_config()


def check_logits(folder, ranks):
    config = configure(folder, ranks)
    config.quant_config = pickle.loads(pickle.dumps(config.quant_config))
    with set_current_vllm_config(config):
        model = get_model(vllm_config=config)
    wanted = logits(sailfin.load(folder, "cpu", torch.float32))[0]
    assert isinstance(model.model.layers[0].mlp.down_proj.sailfin[0], sailfin.Linear)
    with torch.inference_mode():
        error = relative_error(model.compute_logits(model(IDS, torch.arange(len(IDS)))), wanted)
        assert error < 1e-3, f"{folder}: {error}"
        if ranks == 1 and folder == sample(GPTQ):
            mlp, x = model.model.layers[0].mlp, torch.randn(3, config.model_config.get_hidden_size())
            torch.testing.assert_close(torch.compile(mlp, fullgraph=True, backend="aot_eager")(x), mlp(x))


def check_choices(scratch):
    assert configure(sample(GPTQ), quantization=None, dtype="float16").quant_config.get_name() != "sailfin"
    for folder, message in [(sample("gptoss-mxfp4"), "not gpt_oss"), (scratch / "dense" / "llama", "no quantized")]:
        with pytest.raises(ValueError, match=message):
            configure(folder)


def main(rank, ranks, scratch, folders):
    Attention.forward = attend
    type(current_platform).check_and_update_config = staticmethod(lambda config: None)
    with set_current_vllm_config(configure(folders[0], ranks)):
        init_distributed_environment(ranks, rank, f"file://{scratch}/store{ranks}", rank, "gloo")
        initialize_model_parallel(ranks)
    for folder in folders:
        check_logits(folder, ranks)
    if ranks == 1:
        check_choices(scratch)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]), [Path(folder) for folder in sys.argv[4:]])
