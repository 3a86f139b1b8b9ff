"""compressed-tensors folders, as llm-compressor writes them."""

import math
from collections.abc import Mapping, Sequence

import torch

from ... import bits
from ...errors import CheckpointError
from ...formats import Plan, from_tensors, plan
from ...formats.compressed_tensors import FORMATS
from ...weight import QuantizedWeight
from .base import (
    Schema,
    Settings,
    Target,
    Tensors,
    choice,
    grouped,
    is_embedding,
    refuse_if_set,
    setting,
    widest_bits,
)
from .patterns import Patterns

NAME = "compressed-tensors"
_BYTE_SCALES = {torch.float8_e8m0fnu: "torch.uint8", torch.float8_e4m3fn: "torch.float8_e4m3fn"}


class CompressedTensors(Schema):
    name = NAME
    marks = frozenset({"weight_packed", "weight_scale", "weight_zero_point", "weight_g_idx", "weight_global_scale"})
    others = frozenset({"weight", "weight_shape", "bias"})
    may_quantize_activations = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        refuse_if_set(settings, "transform_config", "moe_sparsity_config")
        # Zeros that are stored like any other weight need nothing from a reader.
        if setting(settings, dict, "sparsity_config", default={}).get("format") != "dense":
            refuse_if_set(settings, "sparsity_config")
        choice(settings, ["compressed", "frozen"], "quantization_status", default="compressed")
        groups = setting(settings, dict, "config_groups", default={})
        self._groups = [setting(groups, dict, name) for name in groups]
        self._by_target: dict[str, Settings] = {}
        for group in self._groups:
            if weights := setting(group, dict, "weights", default=None):
                refuse_if_set(weights, "sub_block_structure")
                format = choice(group if group.get("format") else settings, FORMATS, "format")
                for target in setting(group, list, "targets"):
                    self._by_target.setdefault(str(target), weights | {"format": format})
        self._pattern_targets = [target for target in self._by_target if target.startswith("re:")]
        self._patterns = Patterns(target[3:] for target in self._pattern_targets)

    @property
    def unapplied(self) -> list[str]:
        activations = any(group.get("input_activations") or group.get("output_activations") for group in self._groups)
        return ["activation"] * activations + ["KV-cache"] * bool(self.settings.get("kv_cache_scheme"))

    def read(self, module: str, tensors: Tensors) -> QuantizedWeight:
        return from_tensors(NAME, tensors, **self._weights_of(module))

    def write(self, module: str, weight: QuantizedWeight) -> Tensors:
        options, run = self._weights_of(module), weight.runs[0]
        tensors = weight.to_tensors(NAME, symmetric=options.get("symmetric") is not False and weight.zeros is None)
        if run.scalar.is_float:
            return tensors
        # The writer packs integers and gives each output its own scales, but this config may describe otherwise.
        unpacked, zero = options["format"] in ("int-quantized", "naive-quantized"), run.scalar.default_zero
        if unpacked:
            del tensors["weight_shape"]
            codes = bits.unpack(tensors.pop("weight_packed"), run.scalar.bits, run.inputs)
            tensors["weight"] = (codes - zero).view(torch.int8)
        if unpacked or weight.block_rows > 1:
            rows = 0 if options.get("strategy") == "tensor" else slice(None)
            tensors["weight_scale"] = weight.scales[rows]
            if "weight_zero_point" in tensors:
                tensors["weight_zero_point"] = (weight.explicit_zeros()[rows].to(torch.uint8) - zero).view(torch.int8)
        return tensors

    def _weights_of(self, module: str) -> Settings:
        """A name goes before a pattern, and a pattern before a class. `ignore` cannot undo what is stored."""
        target = "Embedding" if is_embedding(module) else "Linear"
        if (index := self._patterns.first(module)) is not None:
            target = self._pattern_targets[index]
        if weights := self._by_target.get(module) or self._by_target.get(target):
            return weights
        # Names in the config may be those of the loaded model, which can differ from the stored ones.
        tail = module[module.find(".layers.") :] if ".layers." in module else module
        similar = [weights for name, weights in self._by_target.items() if name.endswith(tail)]
        candidates = similar or list(self._by_target.values())
        if not candidates or any(weights != candidates[0] for weights in candidates):
            raise CheckpointError("it is stored quantized, but no entry of `config_groups` targets it")
        return candidates[0]


class CompressedTensorsTarget(Target):
    quantizes_embeddings = True
    name = NAME

    def plan(self, weight: QuantizedWeight, lossy: bool, group_size: int | None) -> Plan:
        planned = plan(weight, NAME, lossy, num_bits=widest_bits(weight))
        size = planned.options["group_size"]
        # The library takes no short last group, so the groups are cut to a size that divides the inputs.
        if size and size > (common := math.gcd(size, planned.inputs)) >= 8:
            return plan(weight, NAME, lossy, num_bits=widest_bits(weight), group_size=common)
        return planned

    def nearest(self, bits: int, group_size: int | None) -> Settings:
        return {"scheme": f"int{bits}", "group_size": 32, "symmetric": False}

    def traits(self, plan: Plan) -> Settings:
        scale_dtype = _BYTE_SCALES.get(plan.scales.dtype)
        return plan.options | {"dynamic": False} | ({"scale_dtype": scale_dtype} if scale_dtype else {})

    def describe(self, layers: Mapping[str, Settings], dense: Sequence[str]) -> Settings:
        groups = [
            {
                "targets": modules if index else ["Linear", *filter(is_embedding, modules)],
                "format": traits["format"],
                "weights": {key: value for key, value in traits.items() if key != "format"},
                "input_activations": None,
                "output_activations": None,
            }
            for index, (traits, modules) in enumerate(grouped(layers))
        ]
        formats = {traits["format"] for traits in layers.values()}
        return {
            "quant_method": NAME,
            "quantization_status": "compressed",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
            "ignore": list(dense),
            "kv_cache_scheme": None,
        }
