"""EETQ folders: int8 in FasterTransformer's layout for the GPU that quantized them, which they do not record."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import torch

from ...formats import Plan, from_tensors, plan
from ...weight import QuantizedWeight
from ..folder import naming
from .base import Schema, Settings, Target, Tensors, choice, is_head, renamed, setting

DEFAULT_ARCH = 80


class Eetq(Schema):
    name = "eetq"
    marks = frozenset({"weight_scales", "qweight"})
    others = frozenset({"weight", "bias"})

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        choice(settings, ["int8"], "weights", default="int8")
        self._arch = setting(settings, int, "arch", default=DEFAULT_ARCH)

    def read(self, module: str, tensors: Tensors) -> QuantizedWeight:
        tensors = tensors if "weight" in tensors else renamed(tensors, {"qweight": "weight"})
        return from_tensors("ft", tensors, bits=8, arch=self._arch)

    def write(self, module: str, weight: QuantizedWeight) -> Tensors:
        return weight.to_tensors("ft", arch=self._arch)


class EetqTarget(Target):
    name = "eetq"
    defaults: ClassVar[Settings] = {"group_size": -1, "symmetric": True}

    def __init__(self, arch: int = DEFAULT_ARCH) -> None:
        self._arch = arch

    def plan(self, weight: QuantizedWeight, lossy: bool, group_size: int | None) -> Plan:
        with naming("eetq uses FasterTransformer's layout"):
            return plan(weight, "ft", lossy, bits=8, arch=self._arch, scale_dtype=torch.float16)

    def nearest(self, bits: int, group_size: int | None) -> Settings:
        return {"scheme": "int8"} | self.defaults

    def describe(self, layers: Mapping[str, Settings], dense: Sequence[str]) -> Settings:
        # Without a list, transformers leaves just the head dense.
        skipped = None if dense and all(map(is_head, dense)) else list(dense)
        return {"quant_method": "eetq", "weights": "int8", "modules_to_not_convert": skipped, "arch": self._arch}
