"""GPTQ folders, and those that AutoGPTQ repacked for the original Marlin kernel."""

import re
from collections.abc import Mapping, Sequence
from typing import ClassVar

import torch

from ...errors import CheckpointError
from ...formats import Plan, from_tensors, plan
from ...formats.gptq import WIDTHS
from ...weight import QuantizedWeight
from .base import (
    Schema,
    Settings,
    Target,
    Tensors,
    choice,
    grouped,
    is_head,
    refuse_if_set,
    setting,
    widest_bits,
)
from .patterns import Patterns

# GPTQModel loads version 1 zero points only if `meta` names a release that borrows across fields, as Sailfin does.
_PRODUCERS = ["sailfin", "gptqmodel:0.9.0"]
_OLD_KEYS = ("wbits", "w_bit", "groupsize", "q_group_size", "model_file_base_name")


def gptq_schema(settings: Settings) -> Schema:
    refuse_if_set(settings, "rotation", "adapter")
    bits_of(settings)
    choice(settings, ["int32"], "pack_dtype", default="int32")
    layout = choice(settings, ["gptq", "gptq_v2", "marlin"], "checkpoint_format", "format", default="gptq")
    if layout == "marlin" or settings["quant_method"] == "marlin" or settings.get("is_marlin_format"):
        return LegacyMarlin(settings)
    return Gptq(settings)


class Overridable(Schema):
    """GPTQModel's `dynamic` rules, which give single modules their own settings."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        rules = setting(settings, dict, "dynamic", default={})
        self._excluded = Patterns(rule[2:] for rule in rules if rule.startswith("-:"))
        overrides = [rule for rule in rules if not rule.startswith("-:")]
        self._overridden = Patterns(rule.removeprefix("+:") for rule in overrides)
        self._overrides = [setting(rules, dict, rule, default={}) for rule in overrides]

    @property
    def file_stems(self) -> list[str]:
        return [setting(self.settings, str, "model_file_base_name", default="").rpartition("/")[2] or "model", "model"]

    def settings_of(self, module: str) -> Settings:
        if self._excluded.first(module) is not None or (index := self._overridden.first(module)) is None:
            return self.settings
        refuse_if_set(self._overrides[index], "adapter")
        return self.settings | self._overrides[index]

    def settings_to_save(self) -> Settings:
        """Old spellings give way to those that transformers reads."""
        kept = {key: value for key, value in self.settings.items() if key not in _OLD_KEYS}
        return kept | {"bits": bits_of(self.settings), "group_size": group_size_of(self.settings)}


class Gptq(Overridable):
    marks = frozenset({"qweight", "qzeros", "scales", "g_idx"})

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.name = setting(settings, str, "checkpoint_format", "format", default="gptq").lower()
        self._meta = meta if isinstance(meta := settings.get("meta"), dict) else {}
        producers = str(self._meta.get("quantizer") or "").lower()
        self._zero_wrap = "word" if "gptqmodel" in producers else "field" if producers else None

    def read(self, module: str, tensors: Tensors) -> QuantizedWeight:
        settings = self.settings_of(module)
        options = {"sym": setting(settings, bool, "sym", default=None), "zero_wrap": self._zero_wrap}
        return from_tensors(self.name, tensors, bits=bits_of(settings), group_size=group_size_of(settings), **options)

    def write(self, module: str, weight: QuantizedWeight) -> Tensors:
        return weight.to_tensors(self.name)

    def settings_to_save(self) -> Settings:
        meta = {} if self._zero_wrap == "word" else {"meta": self._meta | {"quantizer": _PRODUCERS}}
        return super().settings_to_save() | meta


class LegacyMarlin(Overridable):
    name = "marlin_legacy"
    marks = frozenset({"B", "s"})
    others = frozenset({"bias", "workspace"})

    def read(self, module: str, tensors: Tensors) -> QuantizedWeight:
        settings = self.settings_of(module)
        if (bits := bits_of(settings)) != 4:
            raise CheckpointError(f"the config says {bits} bits, but the legacy Marlin layout has 4")
        tensors.pop("workspace", None)
        return from_tensors(self.name, tensors, group_size=group_size_of(settings))

    def write(self, module: str, weight: QuantizedWeight) -> Tensors:
        return weight.to_tensors(self.name)


class GptqTarget(Target):
    side_file = "quantize_config.json"

    def __init__(self, name: str) -> None:
        self.name = self._layout = name

    def plan(self, weight: QuantizedWeight, lossy: bool, group_size: int | None) -> Plan:
        return plan(weight, self.name, lossy, bits=_width_for(widest_bits(weight)), scale_dtype=torch.float16)

    def nearest(self, bits: int, group_size: int | None) -> Settings:
        return {"scheme": f"int{_width_for(bits)}", "group_size": 32, "symmetric": False}

    def traits(self, plan: Plan) -> Settings:
        return {"bits": plan.bits, "group_size": plan.group_size, "sym": plan.symmetric, "desc_act": plan.act_order}

    def describe(self, layers: Mapping[str, Settings], dense: Sequence[str]) -> Settings:
        # Zero points and `g_idx` are always stored, so a layer that happens not to need them needs no rule.
        blocks = [traits for module, traits in layers.items() if not is_head(module)]
        shared = {"sym": all(t["sym"] for t in blocks), "desc_act": any(t["desc_act"] for t in blocks)}
        layers = {module: traits if is_head(module) else traits | shared for module, traits in layers.items()}
        usual = grouped(layers)[0][0]
        rules: Settings = {f"-:{re.escape(module)}$": {} for module in dense if not is_head(module)}
        rules |= {f"+:{re.escape(module)}$": t for module, t in layers.items() if t != usual or is_head(module)}
        return {
            "quant_method": "gptq",
            "checkpoint_format": self._layout,
            **usual,
            "lm_head": any(map(is_head, layers)),
            **({"dynamic": rules} if rules else {}),
            "meta": {"quantizer": _PRODUCERS},
        }


class LegacyMarlinTarget(GptqTarget):
    quantizes_head = False
    has_one_group_size = True
    defaults: ClassVar[Settings] = {"group_size": 128, "symmetric": True}

    def __init__(self) -> None:
        self.name, self._layout = "marlin_legacy", "marlin"

    def plan(self, weight: QuantizedWeight, lossy: bool, group_size: int | None) -> Plan:
        return plan(weight, self.name, lossy, bits=4, group_size=group_size)

    def nearest(self, bits: int, group_size: int | None) -> Settings:
        return {"scheme": "int4", "group_size": group_size, "symmetric": True}


def bits_of(settings: Settings) -> int:
    return setting(settings, int, "bits", "wbits", "w_bit")


def group_size_of(settings: Settings) -> int:
    return setting(settings, int, "group_size", "q_group_size", "groupsize", default=-1)


def _width_for(bits: int) -> int:
    return min(width for width in WIDTHS if width >= bits)
