"""Which of a vLLM model's layers are quantized, and under which stored names."""

import os
from typing import Any

import torch
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.models.utils import WeightsMapper

from ...errors import CheckpointError

METHOD = "sailfin"
# vLLM's loaders for some other families reorder rows, which they cannot do to tensors of an unknown format.
MODEL_TYPES = ("gpt_oss", "llama", "mistral", "mixtral", "phi3", "qwen2", "qwen3", "qwen3_moe")


class SailfinConfig(QuantizationConfig):
    def get_name(self) -> str:
        return METHOD

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0  # Without a kernel for the GPU, a layer multiplies in torch.

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "SailfinConfig":
        return cls()

    @classmethod
    def override_quantization_method(cls, settings: Any, user_quant: str | None, hf_config: Any = None) -> str | None:
        return METHOD if user_quant == METHOD else None

    @staticmethod
    def get_checkpoint_weight_mapper() -> WeightsMapper:
        return WeightsMapper()  # vLLM's own drops `g_idx`, and act-order with it.

    def get_cache_scale_mapper(self) -> WeightsMapper:
        """vLLM's own takes EXL2's `q_scale` for the scale of a quantized query."""
        return WeightsMapper() if self._schema.name == "exl2" else super().get_cache_scale_mapper()

    def maybe_update_config(self, model_name: str, hf_config: Any = None, revision: str | None = None) -> None:
        """Keeps only names and settings, since vLLM pickles this object for its workers."""
        from ...checkpoint.reader import Checkpoint
        from ..transformers.placement import placement_of

        if (kind := hf_config.model_type) not in MODEL_TYPES:
            raise CheckpointError(f"Sailfin's vLLM plugin runs {', '.join(MODEL_TYPES)}, not {kind}")
        checkpoint = Checkpoint(
            f"{model_name}@{revision}" if revision and not os.path.isdir(model_name) else model_name
        )
        if not checkpoint:
            raise CheckpointError(f"{model_name} has no quantized layer: run `sailfin quantize` on it first")
        if kind == "gpt_oss" and checkpoint.format != "mxfp4":
            raise CheckpointError(f"Sailfin's vLLM plugin runs gpt_oss in mxfp4, not in {checkpoint.format}")
        if kind == "gpt_oss" and "lm_head.weight" not in checkpoint.dense_names:
            raise CheckpointError(f"{model_name} stores no lm_head.weight, and vLLM ties no weights in gpt_oss")
        placement_of(checkpoint, quantizing=False)  # In a quantized model, vLLM would leave a missing weight random.
        self._schema = checkpoint.schema
        self._parts = {module: checkpoint.part_dtypes(module) for module in checkpoint}
        for module, parts in self._parts.items():
            if ".experts." not in module:
                parts.pop("bias", None)  # vLLM loads and shards that itself.
        self._unused = {name.rpartition(".")[2]: checkpoint.tensors[name].dtype for name in checkpoint.activation_names}

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        from vllm.model_executor.layers.fused_moe import RoutedExperts

        from .method import SailfinMethod

        if isinstance(layer, RoutedExperts):
            return self._experts_method(layer, prefix)
        if not isinstance(layer, (LinearBase, ParallelLMHead)):
            return None
        parent, _, name = prefix.rpartition(".")
        fused = [f"{parent}.{part}" for part in self.packed_modules_mapping.get(name, ())]
        modules = [prefix] if prefix in self._parts or not fused else fused
        if not (sources := {module: self._parts[module] for module in modules if module in self._parts}):
            return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None
        if len(sources) < len(modules):
            raise CheckpointError(f"vLLM joins {', '.join(modules)}, but only some of them are quantized")
        return SailfinMethod(self._schema, sources, self._unused)

    def _experts_method(self, layer: Any, prefix: str) -> Any:
        from .experts import GptOssExpertsMethod, SeparateExpertsMethod

        if not (sources := {module: parts for module, parts in self._parts.items() if module.startswith(f"{prefix}.")}):
            return None
        if self._schema.name == "mxfp4":
            return GptOssExpertsMethod(layer.moe_config)
        return SeparateExpertsMethod(layer.moe_config, self._schema, sources, self._unused)
