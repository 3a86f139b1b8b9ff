"""One small class for each family of checkpoints, and the search for a folder's settings."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...errors import CheckpointError
from ..folder import CONFIG, naming, read_json
from .awq import Awq, AwqTarget
from .base import Schema, Settings, Target, setting
from .compressed_tensors import CompressedTensors, CompressedTensorsTarget
from .eetq import Eetq, EetqTarget
from .exl2 import Exl2, Exl2Target
from .floats import Fp8, GptOss, ModelOpt
from .gptq import GptqTarget, LegacyMarlinTarget, gptq_schema
from .hqq import Hqq

KEY = "quantization_config"
_SCHEMAS: dict[str, Callable[[Settings], Schema]] = {
    "gptq": gptq_schema,
    "marlin": gptq_schema,
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "fbgemm_fp8": Fp8,
    "mxfp8": Fp8,
    "modelopt": ModelOpt,
    "mxfp4": GptOss,
    "exl2": Exl2,
    "eetq": Eetq,
    "hqq": Hqq,
}
_ALIASES = {"compressed_tensors": "compressed-tensors", "sparseml": "compressed-tensors"}
TARGETS: dict[str, Target] = {
    target.name: target
    for target in (
        GptqTarget("gptq"),
        GptqTarget("gptq_v2"),
        AwqTarget(),
        CompressedTensorsTarget(),
        LegacyMarlinTarget(),
        EetqTarget(),
        Exl2Target(),
    )
}
SIDE_FILES = ("quantize_config.json", "quant_config.json", "hf_quant_config.json", "quantization_config.json")


def find_schema(folder: Path, config: dict[str, Any]) -> Schema:
    """From the model's config, or else from a side file."""
    with naming(folder / CONFIG):
        for section in (config, setting(config, dict, "text_config", default={})):
            if settings := setting(section, dict, KEY, "compression_config", default=None):
                return schema_of(settings)
    for path in (folder / name for name in SIDE_FILES):
        if path.exists():
            settings = read_json(path)
            with naming(path):
                if _method(settings):
                    return schema_of(settings)
    return Schema({})


def schema_of(settings: Settings) -> Schema:
    method = _method(settings)
    if method not in _SCHEMAS:
        named = f"`quant_method: {method}`" if method else f"a `{KEY}` with no `quant_method`"
        raise CheckpointError(f"{named} is not supported; Sailfin reads {', '.join(_SCHEMAS)}")
    return _SCHEMAS[method](settings | {"quant_method": method})


def without_settings(config: dict[str, Any]) -> dict[str, Any]:
    config = {key: value for key, value in config.items() if key not in (KEY, "compression_config")}
    if isinstance(config.get("text_config"), dict):
        config["text_config"] = without_settings(config["text_config"])
    return config


def _method(settings: Settings) -> str | None:
    """Old files name no method, and other tools use the same file names, so the keys decide."""
    if method := setting(settings, str, "quant_method", "method", default=None):
        method = method.lower()
        return "modelopt" if method.startswith("modelopt") else _ALIASES.get(method, method)
    if settings.keys() & {"w_bit", "q_group_size"} or (settings.keys() >= {"bits", "zero_point"}):
        return "awq"
    if settings.keys() & {"bits", "wbits"}:
        return "gptq"
    if "quant_algo" in settings or "quant_algo" in setting(settings, dict, "quantization", default={}):
        return "modelopt"
    return None
