"""Llama-shaped GPTQ folders with random weights, written at the speed of the disk."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from safetensors.torch import save_file

GROUP_SIZE = 128
SHAPES = {
    "llama-3-8b": {"hidden": 4096, "intermediate": 14336, "heads": 32, "kv_heads": 8, "layers": 32, "vocab": 128256},
    "llama-3.2-1b": {"hidden": 2048, "intermediate": 8192, "heads": 32, "kv_heads": 8, "layers": 16, "vocab": 128256},
    "tiny": {"hidden": 256, "intermediate": 512, "heads": 4, "kv_heads": 2, "layers": 2, "vocab": 512},
}


def random_layer(outputs: int, inputs: int) -> dict[str, torch.Tensor]:
    """Symmetric int4, whose outputs have about the spread of its inputs. Scales of both signs keep the mean at 0."""
    groups = inputs // GROUP_SIZE
    words = torch.empty(inputs // 8, outputs // 2, dtype=torch.int64).random_(-(2**63), None)
    signs = torch.randint(0, 2, (groups, outputs)) * 2 - 1
    return {
        "qweight": words.view(torch.int32),
        "qzeros": torch.full((groups, outputs // 8), 0x77777777, dtype=torch.int32),
        "scales": ((torch.rand(groups, outputs) + 0.5) * signs / (5 * inputs**0.5)).half(),
        "g_idx": torch.arange(inputs, dtype=torch.int32) // GROUP_SIZE,
    }


def write_gptq(
    folder: Path, hidden: int, intermediate: int, heads: int, kv_heads: int, layers: int, vocab: int
) -> None:
    """Every decoder layer holds the same tensors, in a file of its own. The output head is dense."""
    keys = hidden // heads * kv_heads
    shapes = {
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "mlp.gate_proj": (intermediate, hidden),
        "mlp.up_proj": (intermediate, hidden),
        "mlp.down_proj": (hidden, intermediate),
    }
    block = {f"{name}.{part}": t for name, shape in shapes.items() for part, t in random_layer(*shape).items()}
    block |= {f"{norm}_layernorm.weight": torch.ones(hidden).half() for norm in ("input", "post_attention")}
    table = torch.randn(509, hidden).half()[torch.arange(vocab) % 509]
    shards = [
        {"model.embed_tokens.weight": table},
        {"lm_head.weight": table, "model.norm.weight": torch.full((hidden,), hidden**-0.5).half()},
        *({f"model.layers.{index}.{name}": tensor for name, tensor in block.items()} for index in range(layers)),
    ]
    files = [f"model-{number:05}-of-{len(shards):05}.safetensors" for number in range(1, len(shards) + 1)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda shard, file: save_file(shard, folder / file, {"format": "pt"}), shards, files))

    weight_map = {name: file for shard, file in zip(shards, files, strict=True) for name in shard}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    config = llama_config(hidden, intermediate, heads, kv_heads, layers, vocab)
    config["quantization_config"] = {"quant_method": "gptq", "bits": 4, "group_size": GROUP_SIZE, "sym": True}
    (folder / "config.json").write_text(json.dumps(config))


def llama_config(hidden: int, intermediate: int, heads: int, kv_heads: int, layers: int, vocab: int) -> dict:
    return {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "dtype": "float16",
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "num_hidden_layers": layers,
        "vocab_size": vocab,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": False,
    }
