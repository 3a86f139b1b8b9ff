"""Layer shapes that follow from config.json without building the model, for the commonest families."""

import re
from typing import Any

from ..errors import CheckpointError
from ..weight import QuantizedWeight

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "granite", "olmo2", "cohere")
_BLOCK_LAYER = re.compile(r"model\.layers\.\d+\.(?:self_attn|mlp)\.(\w+)_proj")


def described_shape(config: dict[str, Any], module: str) -> tuple[int | None, int | None]:
    """Outputs and inputs, each None if the config leaves it open."""

    def size(key: str) -> int | None:
        return value if type(value := config.get(key)) is int and value > 0 else None

    if module == "lm_head":
        return size("vocab_size"), None
    if config.get("model_type") not in _FAMILIES or not (match := _BLOCK_LAYER.fullmatch(module)):
        return None, None
    hidden, inner, heads, head_dim = map(size, ("hidden_size", "intermediate_size", "num_attention_heads", "head_dim"))
    if not head_dim and hidden and heads and config["model_type"] in ("llama", "mistral", "qwen2"):
        head_dim = hidden // heads
    queries, keys = (count * head_dim if count and head_dim else None for count in (heads, size("num_key_value_heads")))
    outputs = {"q": queries, "k": keys, "v": keys, "gate": inner, "up": inner}
    shapes = {name: (count, hidden) for name, count in outputs.items()} | {
        "o": (hidden, queries),
        "down": (hidden, inner),
    }
    return shapes.get(match[1], (None, None))


def check_described_shape(config: dict[str, Any], module: str, weight: QuantizedWeight) -> None:
    stored = weight.shape[-2:]
    described = tuple(size or own for size, own in zip(described_shape(config, module), stored, strict=True))
    if described != stored:
        raise CheckpointError(f"the stored matrix is {stored}, but config.json describes {described}")
