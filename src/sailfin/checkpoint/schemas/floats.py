"""Folders of floating-point codes: FP8 and MXFP8, NVIDIA's ModelOpt, and the MXFP4 experts of gpt-oss."""

import torch

from ...errors import CheckpointError
from ...formats import from_tensors
from ...weight import QuantizedWeight
from .base import Schema, Settings, Tensors, choice, renamed, setting

_ALGORITHMS = {
    "nvfp4": "nvfp4",
    "w4a16_nvfp4": "nvfp4",
    "fp8": "fp8",
    "fp8_per_channel_per_token": "fp8",
    "mxfp8": "mxfp8",
}
_GROUP_SIZES = {"nvfp4": 16, "mxfp8": 32}


class Fp8(Schema):
    marks = frozenset({"weight_scale", "weight_scale_inv"})
    others = frozenset({"weight", "bias"})
    may_quantize_activations = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        choice(settings, ["e4m3"], "fmt", default="e4m3")
        self.name = "mxfp8" if settings["quant_method"] == "mxfp8" else "fp8"
        self._block = setting(settings, list, "weight_block_size", default=[1, 32] if self.name == "mxfp8" else None)
        self._scale_name = "weight_scale_inv" if self._block else "weight_scale"

    @property
    def unapplied(self) -> list[str]:
        activations = self.settings.get("activation_scheme") or self.settings.get("activation_scale_ub")
        return ["activation"] * bool(activations) + ["KV-cache"] * bool(self.settings.get("kv_cache_scheme"))

    def read(self, module: str, tensors: Tensors) -> QuantizedWeight:
        if self.marks <= tensors.keys():
            raise CheckpointError("it has both weight_scale and weight_scale_inv")
        # Both multiply. A model is saved under the spelling that it came with.
        self._scale_name = next(name for name in tensors if name in self.marks)
        return from_tensors("fp8", renamed(tensors, {self._scale_name: "weight_scale"}), block_size=self._block)

    def write(self, module: str, weight: QuantizedWeight) -> Tensors:
        tensors = weight.to_tensors("fp8")
        if self._block:
            tensors["weight_scale"] = tensors["weight_scale"].view(weight.scales.shape)
        return renamed(tensors, {"weight_scale": self._scale_name})


class ModelOpt(Schema):
    name = "modelopt"
    marks = frozenset({"weight_scale", "weight_scale_2"})
    others = frozenset({"weight", "bias"})
    may_quantize_activations = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings | setting(settings, dict, "quantization", default={}))
        self.settings.pop("quantization", None)
        self._algorithm = choice(self.settings, [*_ALGORITHMS, "mixed_precision"], "quant_algo")
        self._layers = setting(self.settings, dict, "quantized_layers", default={})

    @property
    def unapplied(self) -> list[str]:
        cache = self.settings.get("kv_cache_quant_algo") or self.settings.get("kv_cache_scheme")
        return ["activation"] * (not self._algorithm.startswith("w4a16")) + ["KV-cache"] * bool(cache)

    def read(self, module: str, tensors: Tensors) -> QuantizedWeight:
        settings = setting(self._layers, dict, module, default=self.settings)
        if settings is self.settings and self._algorithm == "mixed_precision":
            scales = tensors.get("weight_scale")
            byte_scales = scales is not None and scales.dtype.itemsize == 1
            format = "nvfp4" if "weight_scale_2" in tensors else "mxfp8" if byte_scales else "fp8"
        else:
            format = _ALGORITHMS[choice(settings, _ALGORITHMS, "quant_algo")]
            size = setting(settings, int, "group_size", default=None)
            if size is not None and size != _GROUP_SIZES.get(format, size):
                raise CheckpointError(f"the config says group_size {size}, but {format} has {_GROUP_SIZES[format]}")
        if (format == "nvfp4") != ("weight_scale_2" in tensors):
            raise CheckpointError(
                f"the config says {format}, and all layers of nvfp4 but no others have weight_scale_2"
            )
        return from_tensors(format, renamed(tensors, {"weight_scale_2": "global_scale"}))

    def write(self, module: str, weight: QuantizedWeight) -> Tensors:
        is_mx = weight.scales.dtype == torch.float8_e8m0fnu
        tensors = weight.to_tensors("nvfp4" if weight.outer_scale is not None else "mxfp8" if is_mx else "fp8")
        tensors = renamed(tensors, {"global_scale": "weight_scale_2"})
        return {name: t.reshape(()) if name in self.marks and t.shape == (1,) else t for name, t in tensors.items()}


class GptOss(Schema):
    name = "mxfp4"
    marks = frozenset({"blocks", "scales"})
    separator = "_"

    def read(self, module: str, tensors: Tensors) -> QuantizedWeight:
        blocks = tensors.get("blocks")
        if blocks is None or blocks.ndim != 4 or blocks.shape[-1] != 16:
            raise CheckpointError("it needs a `_blocks` tensor of shape [experts, outputs, inputs / 32, 16]")
        tensors = tensors | {"blocks": blocks.flatten(-2)}
        return from_tensors("mxfp4", renamed(tensors, {"blocks": "weight", "scales": "weight_scale"}))

    def write(self, module: str, weight: QuantizedWeight) -> Tensors:
        tensors = renamed(weight.to_tensors("mxfp4"), {"weight": "blocks", "weight_scale": "scales"})
        return tensors | {"blocks": tensors["blocks"].unflatten(-1, (-1, 16))}
