"""ExLlamaV2 folders. Their config gives only averages, so the tensors say everything."""

from collections.abc import Mapping, Sequence

from ...formats import Plan, from_tensors, plan
from ...weight import QuantizedWeight
from .base import Schema, Settings, Target, Tensors, is_head

_RELEASE = "0.3.2"  # of ExLlamaV2, whose layout this is


class Exl2(Schema):
    name = "exl2"
    marks = frozenset({"q_weight", "q_invperm", "q_groups", "q_scale_max"})
    others = frozenset({"q_scale", "q_perm", "bias"})

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._outputs: dict[str, int] = {}

    def expect_outputs(self, module: str, outputs: int) -> None:
        self._outputs[module] = outputs

    def read(self, module: str, tensors: Tensors) -> QuantizedWeight:
        return from_tensors("exl2", tensors, out_features=self._outputs.get(module))

    def write(self, module: str, weight: QuantizedWeight) -> Tensors:
        return weight.to_tensors("exl2")


class Exl2Target(Target):
    name = "exl2"

    def plan(self, weight: QuantizedWeight, lossy: bool, group_size: int | None) -> Plan:
        return plan(weight, "exl2", lossy)

    def traits(self, plan: Plan) -> Settings:
        row_bits = sum(run.scalar.bits * run.inputs for run in plan.weight.runs) + 4 * len(plan.group_sizes)
        return {"count": plan.outputs * plan.inputs, "stored_bits": plan.outputs * row_bits, "widest": plan.bits}

    def describe(self, layers: Mapping[str, Settings], dense: Sequence[str]) -> Settings:
        blocks = [traits for module, traits in layers.items() if not is_head(module)] or list(layers.values())
        bits = sum(traits["stored_bits"] for traits in blocks) / sum(traits["count"] for traits in blocks)
        head_bits = next((traits["widest"] for module, traits in layers.items() if is_head(module)), 16)
        return {"quant_method": "exl2", "version": _RELEASE, "bits": round(bits, 2), "head_bits": head_bits}
