"""One vLLM rank, on the CPU. test_vllm.py starts it.

vLLM's own config, plugin loader, model classes, weight loader and collectives run. Its GPU wheel has no attention for
CPUs and refuses to start an engine on one, so torch stands in for attention and the router's top-k, and no engine is
started.
"""

import pickle
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from vllm import _custom_ops
from vllm.config import set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.model_loader import get_model
from vllm.platforms import current_platform

import sailfin
from tests.folders import GPTQ, logits, relative_error, sample

IDS = torch.arange(3, 19)


def attend(layer, *vectors):
    q, k, v = (vector.unflatten(1, (-1, layer.head_size)).transpose(0, 1) for vector in vectors)
    k, v = (vector.repeat_interleave(len(q) // len(k), 0) for vector in (k, v))
    seen = torch.ones(len(IDS), len(IDS), dtype=torch.bool).tril().triu(1 - (layer.sliding_window or len(IDS)))
    scores = (q @ k.mT * layer.head_size**-0.5).masked_fill(~seen, -torch.inf)
    sinks = getattr(layer.impl, "sinks", None)
    total = scores.logsumexp(-1, True) if sinks is None else scores.logsumexp(-1, True).logaddexp(sinks[:, None, None])
    return ((scores - total).exp() @ v).transpose(0, 1).flatten(1)


def topk_softmax(weights, ids, _, logits, renormalize, **padding):
    shares, chosen = logits.float().softmax(-1).topk(ids.shape[1])
    weights[:], ids[:] = shares / shares.sum(-1, keepdim=True) if renormalize else shares, chosen


def configure(folder, ranks=1, quantization="sailfin", dtype="float32", **options):
    return EngineArgs(
        str(folder),
        quantization=quantization,
        dtype=dtype,
        tensor_parallel_size=ranks,
        distributed_executor_backend="mp",
        skip_tokenizer_init=True,
        enforce_eager=True,
        compilation_config={"custom_ops": ["none"]},
        **options,
    ).create_engine_config()


def build(folder, ranks, **options):
    config = configure(folder, ranks, **options)
    config.quant_config = pickle.loads(pickle.dumps(config.quant_config))
    with set_current_vllm_config(config):
        return config, get_model(vllm_config=config)


def check_logits(folder, ranks, **options):
    config, model = build(folder, ranks, **options)
    wanted = logits(sailfin.load(folder, "cpu", torch.float32))[0]
    kind = sailfin.Experts if config.model_config.is_moe else sailfin.Linear
    assert any(isinstance(module, kind) for module in model.model.layers[0].modules())
    with torch.inference_mode(), set_forward_context(None, config):
        error = relative_error(model.compute_logits(model(IDS, torch.arange(len(IDS)))), wanted)
        assert error < 1e-3, f"{folder}: {error}"
        if ranks == 1 and folder == sample(GPTQ):
            mlp, x = model.model.layers[0].mlp, torch.randn(3, config.model_config.get_hidden_size())
            torch.testing.assert_close(torch.compile(mlp, fullgraph=True, backend="aot_eager")(x), mlp(x))
    if ranks > 1 and config.model_config.is_moe and not options:
        check_logits(folder, ranks, enable_expert_parallel=True)


def check_choices(scratch):
    assert configure(sample(GPTQ), quantization=None, dtype="float16").quant_config.get_name() != "sailfin"
    for folder, message in [
        (scratch / "dense" / "gemma2", "not gemma2"),
        (scratch / "dense" / "llama", "no quantized"),
        (scratch / "incomplete" / "model", r"lacks model\.norm\.weight"),
        (sample("gptoss-mxfp4"), r"stores no lm_head\.weight"),
    ]:
        with pytest.raises(ValueError, match=message):
            configure(folder, dtype="bfloat16")
    with pytest.raises(sailfin.WeightError, match=r"mlp\.experts: cannot stack"):
        build(scratch / "mixed", 1)
    method = build(scratch / "nvfp4", 1)[1].model.layers[0].mlp.experts.routed_experts.quant_method
    ranks = replace(method.moe.moe_parallel_config, use_ep=True, dp_size=2, all2all_backend="deepep_low_latency")
    method.moe.moe_parallel_config = ranks
    with pytest.raises(sailfin.InputError, match="all2all-backend"):
        type(method)(method.moe, None, {}, {})
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_BATCH_INVARIANT", "1")
        assert build(sample(GPTQ), 1)[1].model.layers[0].mlp.down_proj.sailfin[0].mode.batch_invariant
        with pytest.raises(sailfin.InputError, match="VLLM_BATCH_INVARIANT"):
            build(scratch / "nvfp4", 1)


def main(rank, ranks, scratch, folders):
    Attention.forward, _custom_ops.topk_softmax = attend, topk_softmax
    type(current_platform).check_and_update_config = staticmethod(lambda config: None)
    with set_current_vllm_config(configure(scratch / "mixtral", ranks)):
        init_distributed_environment(ranks, rank, f"file://{scratch}/store{ranks}", rank, "gloo")
        initialize_model_parallel(ranks)
    for folder in folders:
        check_logits(folder, ranks)
    if ranks == 1:
        check_choices(scratch)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]), [Path(folder) for folder in sys.argv[4:]])
