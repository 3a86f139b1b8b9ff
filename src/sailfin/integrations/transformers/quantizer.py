"""The quantizer through which transformers loads and saves a model with Sailfin's layers."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ... import triton_guard
from ...checkpoint.folder import naming
from ...checkpoint.progress import Progress, tracked
from ...checkpoint.reader import Checkpoint
from ...checkpoint.recipe import Recipe
from ...checkpoint.stacks import unstack
from ...errors import CheckpointError
from .layers import LoopedExperts, ModelLinear, Vacancy
from .placement import Place, Placement
from .saving import Origin

logger = logging.getLogger(__name__)
METHOD = "sailfin"


@dataclass
class Deferred:
    """transformers reads each tensor of a state dict with `[...]`, when its turn comes."""

    read: Callable[[], torch.Tensor]

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self.read()[index]


@register_quantization_config(METHOD)
@dataclass
class Job(QuantizationConfigMixin):
    """One call of `load`. The quantizer fills `dense` with what it leaves to transformers."""

    checkpoint: Checkpoint = field(kw_only=True)
    device: torch.device = field(kw_only=True)
    mesh: DeviceMesh | None = field(default=None, kw_only=True)
    recipe: Recipe | None = None
    progress: Progress | None = None
    dense: dict[str, Deferred] = field(default_factory=dict)
    quant_method: Any = field(default=METHOD, kw_only=True)

    def __deepcopy__(self, memo: dict) -> "Job":
        return self

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": METHOD}


@register_quantizer(METHOD)
class SailfinQuantizer(HfQuantizer):
    is_trainable = True  # through adapters
    is_compileable = False  # or `generate` would compile unasked, for minutes, whenever the cache is static

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: PreTrainedModel) -> tuple[dict[str, torch.Tensor], dict]:
        return self.origin.stored_tensors(model), {}

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> PreTrainedModel:
        job: Any = self.quantization_config
        checkpoint = job.checkpoint
        self._placement = placement = Placement(model, checkpoint, quantizing=job.recipe is not None)
        # On the CPU a view would keep its whole file mapped.
        copy = job.device.type == "cpu"
        for key, name in placement.dense.items():
            job.dense[key] = Deferred(partial(checkpoint.read_dense, name, copy=copy))
        for key, module in placement.decoded.items():
            weight = checkpoint[module]
            job.dense[key] = Deferred(weight.dequantize)
            if weight.bias is not None:
                job.dense[f"{module}.bias"] = Deferred(weight.bias.clone)
        _warn_of(list(placement.decoded.values()), "is no plain linear layer, so it is decoded to a dense weight")
        _warn_of(placement.unused, f"is stored, but {type(model).__name__} has no such layer")

        self._styles = {}
        if job.mesh is not None:
            from .sharding import plan_for  # Some builds of torch have no torch.distributed.

            self._styles = plan_for(model, job.mesh)
        for owner in {place.owner for place in placement.places}:
            model.set_submodule(owner, Vacancy(model.get_submodule(owner)))
        _untie(model, {f"{place.owner}.weight" for place in placement.places})
        return model

    def fill(self, model: Any) -> None:
        """Put a layer, packed on the device, into each vacancy. Only one matrix is ever held in another form."""
        job: Any = self.quantization_config
        placement, dtype = self._placement, model.config.dtype
        # Nothing of the checkpoint is kept, so that the model can be copied and its folder can go.
        self.quantization_config = QuantizationConfigMixin(METHOD)  # type: ignore[arg-type]
        del self._placement
        for owner in {place.owner for place in placement.places if place.projection}:
            model.set_submodule(owner, LoopedExperts(model.get_submodule(owner).original))
        for path in self._styles.keys() - {place.owner for place in placement.places}:
            self._styles[path]._apply(model.get_submodule(path), job.mesh)
        model.to(job.device)
        for place in tracked(placement.places, job.progress):
            with naming(place.module), triton_guard.avoided():
                style = self._styles.get(place.owner)
                build = partial(ModelLinear, dtype=dtype) if style is None else partial(style.layer, mesh=job.mesh)
                layers = _layers(place, job, dtype, build)
            for path, layer in zip(place.paths, layers, strict=True):
                parent, _, name = path.rpartition(".")
                model.get_submodule(parent).add_module(name, layer)
        model.eval()
        self.origin = Origin(job.checkpoint, placement, job.recipe)
        self.origin.adopt(model)


def _layers(place: Place, job: Job, dtype: torch.dtype, build: Callable[..., nn.Module]) -> list[nn.Module]:
    checkpoint, stacked = job.checkpoint, len(place.shape) == 3
    if place.dense is None:
        checkpoint.schema.expect_outputs(place.module, place.shape[-2])
        weight = checkpoint.decode(place.module, job.device)
        _check(place, weight.shape, weight.bias is not None)
        return [build(part) for part in (unstack(weight) if stacked else [weight])]

    dense, bias = place.dense.read(checkpoint)
    _check(place, tuple(dense.shape), bias is not None)
    layers = []
    for index in range(len(dense)) if stacked else [...]:
        matrix, offsets = dense[index].to(job.device), None if bias is None else bias[index].to(job.device)
        if job.recipe is None:
            layers.append(_dense_layer(matrix, offsets, dtype))
        else:
            layers.append(build(job.recipe.apply(matrix, offsets, place.dense.is_head)))
    return layers


def _check(place: Place, shape: tuple[int, ...], has_bias: bool) -> None:
    if shape != place.shape:
        raise CheckpointError(f"the stored matrix is {shape}, but config.json describes {place.shape}")
    if place.needs_bias and not has_bias:
        raise CheckpointError("config.json describes a bias, but none is stored")


def _dense_layer(matrix: torch.Tensor, bias: torch.Tensor | None, dtype: torch.dtype) -> nn.Module:
    """For an expert that was left out of a quantized stack."""
    layer = nn.Linear(matrix.shape[1], matrix.shape[0], bias=False, device="meta")
    layer.weight = nn.Parameter(matrix.to(dtype, copy=True))
    if bias is not None:
        layer.bias = nn.Parameter(bias.to(dtype, copy=True))
    return layer


def _untie(model: PreTrainedModel, replaced: set[str]) -> None:
    tied = model.all_tied_weights_keys
    for target in replaced & tied.keys():
        del tied[target]
        if not tied:
            model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False


def _warn_of(modules: list[str], fact: str) -> None:
    if modules:
        logger.warning("%s%s %s", modules[0], f" (and {len(modules) - 1} more)" * (len(modules) > 1), fact)
