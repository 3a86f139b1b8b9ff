"""HQQ folders, as transformers saves them."""

import torch

from ...formats import from_tensors, hqq
from ...weight import QuantizedWeight
from .base import Schema, Settings, Tensors, setting


class Hqq(Schema):
    name = "hqq"
    marks = frozenset({"W_q"})
    others = frozenset({"scale", "zero", "bias", "shape", "nbits", "group_size", "axis", *hqq.UNUSED, *hqq.FLAGS})

    def read(self, module: str, tensors: Tensors) -> QuantizedWeight:
        return from_tensors("hqq", tensors, **self._options(module))

    def write(self, module: str, weight: QuantizedWeight) -> Tensors:
        return weight.to_tensors("hqq")

    def why_dense(self, module: str, tensors: Tensors) -> str | None:
        axis = tensors["axis"].flatten().tolist() if "axis" in tensors else [self._options(module).get("axis")]
        return "HQQ along axis 0 has no kernel" if axis == [0] else None

    def read_dense(self, module: str, tensors: Tensors) -> torch.Tensor:
        return hqq.dequantize(tensors, **self._options(module))

    def _options(self, module: str) -> Settings:
        """The layer's own tensors must agree with these. The config may be keyed by the endings of module names."""
        config = setting(self.settings, dict, "quant_config", default={})
        if "weight_quant_params" not in config:
            endings = [ending for ending in config if f".{module}".endswith(f".{ending}")]
            config = setting(config, dict, *sorted(endings, key=len, reverse=True), default={})
        parameters = setting(config, dict, "weight_quant_params", default={})
        return {key: parameters.get(key) for key in ("nbits", "group_size", "axis")}
