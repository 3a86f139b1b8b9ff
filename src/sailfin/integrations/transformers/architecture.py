"""A checkpoint's transformers config and model class. Its own code is never run."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, GenerationConfig, PreTrainedConfig, PreTrainedModel

from ...checkpoint.folder import CONFIG, read_json, write_json
from ...checkpoint.reader import Checkpoint
from ...checkpoint.schemas import without_settings
from ...errors import CheckpointError, SailfinError

MAX_LAYERS = 4096
MAX_EXPERTS = 65536
# These can name code to fetch and run.
_CODE_KEYS = ("auto_map", "attn_implementation", "experts_implementation", "attn_implementation_internal")


@contextmanager
def blaming(path: Path | str) -> Iterator[None]:
    """transformers answers a bad value in a file with whichever exception its use happens to raise."""
    try:
        yield
    except (SailfinError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise CheckpointError(f"{path}: transformers cannot use this: {type(error).__name__}: {error}") from error


def read_config(checkpoint: Checkpoint) -> PreTrainedConfig:
    """The model's config, without its quantization settings."""
    path, model_type = checkpoint.folder / CONFIG, checkpoint.config.get("model_type")
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        raise CheckpointError(
            f"{path}: transformers {transformers.__version__} has no `model_type` {model_type!r}, "
            "and Sailfin never runs a checkpoint's own code"
        )
    with tempfile.TemporaryDirectory() as scratch, blaming(path):
        write_json(Path(scratch, CONFIG), _checked(without_settings(checkpoint.config), path))
        return AutoConfig.from_pretrained(scratch, trust_remote_code=False)


def read_generation_config(checkpoint: Checkpoint) -> GenerationConfig | None:
    if not (path := checkpoint.folder / "generation_config.json").exists():
        return None
    with blaming(path):
        return GenerationConfig.from_dict(read_json(path))


def model_class(config: PreTrainedConfig) -> Any:
    """The class that saved the checkpoint, or else its family's language model."""
    for name in config.architectures or ():
        named = getattr(transformers, str(name), None)
        if isinstance(named, type) and issubclass(named, PreTrainedModel) and named.config_class is type(config):
            return named
    for family in (
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
        transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    ):
        if type(config) in family:
            return family[type(config)]
    raise CheckpointError(f"{CONFIG} names no class of transformers under `architectures`: {config.architectures}")


def _checked(config: dict, path: Path) -> dict:
    """Even an empty model takes time and memory for each layer and expert."""
    for key, value in config.items():
        limit = MAX_LAYERS if key.endswith(("layers", "layer", "depth")) else MAX_EXPERTS * key.endswith("experts")
        if limit and isinstance(value, int) and value > limit:
            raise CheckpointError(f"{path}: `{key}` is {value}, and the limit is {limit}")
    return {
        key: _checked(value, path) if key.endswith("_config") and isinstance(value, dict) else value
        for key, value in config.items()
        if key.lstrip("_") not in _CODE_KEYS
    }
