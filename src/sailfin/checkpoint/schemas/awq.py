"""AutoAWQ folders."""

from collections.abc import Mapping, Sequence

import torch

from ...errors import CheckpointError
from ...formats import Plan, from_tensors, plan
from ...weight import QuantizedWeight
from .base import Settings, Target, Tensors, choice, grouped, is_head, refuse_if_set
from .gptq import Overridable, bits_of, group_size_of

_FORMATS = {"gemm": "awq", "gemv": "awq_gemv"}


class Awq(Overridable):
    marks = frozenset({"qweight", "qzeros", "scales"})

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        refuse_if_set(settings, "rotation", "adapter")
        if str(settings.get("backend")).lower() in ("llm-awq", "llm_awq"):
            raise CheckpointError("`backend: llm-awq` is another layout than AutoAWQ's, and is not supported")
        self.name = _FORMATS[choice(settings, _FORMATS, "version", "format", "checkpoint_format", default="gemm")]

    def read(self, module: str, tensors: Tensors) -> QuantizedWeight:
        if tensors.keys() == {"scales"} and tensors["scales"].ndim == 1:
            raise CheckpointError("AWQ's scaled activation functions are not supported")
        settings = self.settings_of(module)
        return from_tensors(self.name, tensors, bits=bits_of(settings), group_size=group_size_of(settings))

    def write(self, module: str, weight: QuantizedWeight) -> Tensors:
        return weight.to_tensors(self.name, group_size=group_size_of(self.settings_of(module)))


class AwqTarget(Target):
    name = "awq"
    quantizes_head = False
    has_one_group_size = True

    def plan(self, weight: QuantizedWeight, lossy: bool, group_size: int | None) -> Plan:
        return plan(weight, self.name, lossy, bits=4, group_size=group_size, scale_dtype=torch.float16)

    def nearest(self, bits: int, group_size: int | None) -> Settings:
        return {"scheme": "int4", "group_size": group_size, "symmetric": False}

    def describe(self, layers: Mapping[str, Settings], dense: Sequence[str]) -> Settings:
        # Readers match these as parts of names, so a router called `mlp.gate` would exclude `mlp.gate_proj`.
        quantized = "\n".join(layers)
        skipped = [module for module in dense if not is_head(module) and module not in quantized]
        layout = {"quant_method": "awq", "version": "gemm", "zero_point": True}
        return layout | grouped(layers)[0][0] | {"modules_to_not_convert": skipped or None}
