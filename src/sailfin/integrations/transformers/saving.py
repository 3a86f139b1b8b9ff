"""A loaded model's tensors and config, back in a public format."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from ...checkpoint.folder import naming
from ...checkpoint.reader import Checkpoint
from ...checkpoint.recipe import Recipe
from ...checkpoint.schemas import KEY, TARGETS
from ...checkpoint.schemas.base import Settings, Tensors
from ...errors import ConversionError
from ...nn.linear import Linear
from ...nn.packed import PackedWeight
from ...slicing import stack
from ...weight import QuantizedWeight
from .experts import ModelExperts
from .placement import Place, Placement

_TARGET = TARGETS["compressed-tensors"]  # for a model that was quantized on loading: it holds every scheme


class Origin:
    """What a model has to remember of its checkpoint to be saved as one again."""

    def __init__(self, checkpoint: Checkpoint, placement: Placement, recipe: Recipe | None) -> None:
        self._schema, self._recipe, self._places = checkpoint.schema, recipe, placement.places
        self._decoded = list(placement.decoded.values())
        self._activations = {name: checkpoint.tensors[name].clone() for name in checkpoint.activation_names}
        self._dense_layers = checkpoint.dense_layers(placement.dense)

    def adopt(self, model: Any) -> None:
        """Put the settings into the config, and take over renaming, which would rename stored names again."""
        if not self._places:
            model.hf_quantizer.remove_quantization_config(model)
            return
        self._renamings, model._weight_conversions = model._weight_conversions, []
        if self._recipe is not None:
            setattr(model.config, KEY, {"quant_method": "sailfin", "scheme": self._recipe.scheme})
        else:
            setattr(model.config, KEY, self._schema.settings_to_save())

    def stored_tensors(self, model: PreTrainedModel) -> Tensors:
        """Also puts the settings that go with them into the model's config."""
        if torch.distributed.is_available():
            from ..parallel import Sharded  # Some builds of torch have no torch.distributed.

            if any(isinstance(module, Sharded) for module in model.modules()):
                raise ConversionError("this model holds one rank's shards: save it unsharded")
        if self._decoded:
            raise ConversionError(f"{self._decoded[0]} was decoded on loading, so it cannot be saved as it was stored")
        tensors = dict(self._activations)
        traits: dict[str, Settings] = {}
        for place, held in self._held(model):
            with naming(f"cannot save {place.module}"):
                if isinstance(held, QuantizedWeight):
                    parts = self._encode(place, held, traits)
                elif place.dense and self._recipe is None and len(held) == 1 and type(held[0]) is nn.Linear:
                    parts = held[0].state_dict()
                else:
                    parts = self._encode(place, _exported(place, held), traits)
            prefix = place.module + self._schema.separator
            tensors |= {prefix + part: tensor.to("cpu", copy=True) for part, tensor in parts.items()}
        if traits:
            dense = [module for module in self._dense_layers if module not in traits]
            setattr(model.config, KEY, _TARGET.describe(traits, dense))
        return tensors | self._dense_tensors(model)

    def _held(self, model: Any) -> Iterator[tuple[Place, QuantizedWeight | list[nn.Module]]]:
        """What stands in each place: its part of an `Experts`, or else its layers."""
        owners = defaultdict(list)
        for place in self._places:
            owners[place.owner].append(place)
        for owner, places in owners.items():
            if isinstance(module := _layer_at(model, owner), ModelExperts):
                parts = module.stored()
                yield from ((place, parts[place.projection or "", place.slot][place.expert]) for place in places)
            else:
                yield from ((place, [_layer_at(model, path) for path in place.paths]) for place in places)

    def _dense_tensors(self, model: Any) -> Tensors:
        tensors: Tensors = {}
        placed = {path for place in self._places for path in place.paths}
        placed |= {
            f"{place.owner}.{name}" for place in self._places if place.projection for name in ("gate_up", "down")
        }
        for path, module in model.named_modules(remove_duplicate=False):
            if path in placed:
                continue
            if isinstance(module, PackedWeight):
                raise ConversionError(f"cannot save {path}: it was not loaded there, so no config describes it")
            module._save_to_state_dict(tensors, f"{path}." if path else "", False)
        tensors = remove_tied_weights_from_state_dict(tensors, model)
        model._weight_conversions = self._renamings
        try:
            return revert_weight_conversion(model, tensors)
        finally:
            model._weight_conversions = []

    def _encode(self, place: Place, weight: QuantizedWeight, traits: dict[str, Settings]) -> Tensors:
        if self._recipe is None:
            tensors = self._schema.write(place.module, weight)
            # The layer may have been given other weights since, which the config might not describe.
            self._schema.read(place.module, dict(tensors))
            return tensors
        if len(weight.shape) == 3:
            raise ConversionError(f"{_TARGET.name} has no place for a stack of experts in one tensor")
        plan = _TARGET.plan(weight, False, None)
        traits[place.module] = _TARGET.traits(plan)
        return plan.tensors()


def _layer_at(model: nn.Module, path: str) -> nn.Module:
    try:
        return model.get_submodule(path)
    except AttributeError as error:
        raise ConversionError(f"cannot save {path}: the module that was loaded there has been replaced") from error


def _exported(place: Place, layers: list[torch.nn.Module]) -> QuantizedWeight:
    weights = [layer.export() for layer in layers if isinstance(layer, Linear) and not layer.mode.gate]
    if len(weights) != len(layers):
        raise ConversionError("it is no longer a plain sailfin.Linear")
    return stack(weights) if len(place.shape) == 3 else weights[0]
