"""Which module of a model each stored matrix becomes."""

import logging
import math
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key
from transformers.pytorch_utils import Conv1D

from ...checkpoint.folder import CONFIG
from ...checkpoint.reader import Checkpoint
from ...checkpoint.recipe import DenseMatrix
from ...errors import CheckpointError
from .architecture import blaming, model_class, read_config
from .layers import LoopedExperts

logger = logging.getLogger(__name__)
_ROUTERS = ("gate", "router", "shared_expert_gate")
_STACKING = {"MergeModulelist", "Concatenate"}


@dataclass(frozen=True)
class Place:
    module: str  # as the checkpoint names it
    owner: str  # the path of the linear layer or expert stack in the model
    shape: tuple[int, ...]  # [N, K], or [E, N, K] for a whole stack
    needs_bias: bool
    dense: DenseMatrix | None = None  # if it is not stored quantized
    projection: str | None = None  # of an expert stack: "first" or "down"
    expert: int = 0
    slot: int = 0  # gate is 0 and up is 1, where they are stored apart

    @property
    def paths(self) -> list[str]:
        """Where its layers are in the loaded model: one for each expert of a whole stack, or else one."""
        if self.projection is None:
            return [self.owner]
        experts = range(self.shape[0]) if len(self.shape) == 3 else [self.expert]
        return [f"{self.owner}.{self.projection}.{expert}.{self.slot}" for expert in experts]


class Placement:
    """Follows transformers' own renaming rules. `model` holds no weights, and is not changed."""

    def __init__(self, model: PreTrainedModel, checkpoint: Checkpoint, quantizing: bool) -> None:
        self.places: list[Place] = []
        self.decoded: dict[str, str] = {}  # parameter -> quantized module, where that is no plain linear layer
        self.dense = {name: name for name in checkpoint.dense_names}  # left to transformers: key -> stored name
        self.unused: list[str] = []
        self._model, self._checkpoint = model, checkpoint
        self._parameters = model.state_dict()
        rules = get_model_conversion_mapping(model)
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]

        quantized = {checkpoint.weight_name(module): module for module in checkpoint}
        self._targets = {key: self._rename(key) for key in sorted([*self.dense, *quantized], key=dot_natural_key)}
        self._check_complete()
        stacks = defaultdict(list)
        for key in self._targets:
            place = self._place(key, quantized.get(key))
            if place and place.projection:
                stacks[place.owner].append(place)
            elif place and (key in quantized or (quantizing and self._worth_quantizing(place))):
                self.places.append(place)
            elif key in quantized:
                self._without_place(key, quantized[key])
        for places in stacks.values():
            if quantizing or any(place.dense is None for place in places):
                self._check_stack(places)
                self.places += places
        for dense in (place.dense for place in self.places if place.dense):
            for name in filter(None, (dense.weight, dense.bias)):
                del self.dense[name]
        if quantizing:
            self._place_tied_head()
            kept = {self._targets[key][0] for key in self.dense if key in self._targets}
            if left := sorted(name for name in kept if ".experts." in name and self._is_stack(name)):
                logger.warning(
                    "%s and %d more stay dense: their kind of experts is not supported", left[0], len(left) - 1
                )

    def _is_stack(self, name: str) -> bool:
        return name in self._parameters and self._parameters[name].ndim == 3

    def _rename(self, key: str) -> tuple[str, WeightConverter | None, int]:
        """The parameter that a stored tensor fills, the rule that reshapes it, and which of its sources it is."""
        prefix = self._model.base_model_prefix
        target, pattern = rename_source_key(key, self._renamings, self._converters, prefix, self._parameters)
        if target not in self._parameters and key in self._parameters:
            return key, None, 0
        rule = next((rule for rule in self._converters if pattern in rule.source_patterns), None)
        return target, rule, rule.source_patterns.index(pattern) if rule and pattern else 0

    def _place(self, key: str, quantized: str | None) -> Place | None:
        target, rule, slot = self._targets[key]
        if target not in self._parameters:
            return None
        path, _, name = target.rpartition(".")
        owner: Any = self._model.get_submodule(path)
        shape, module = tuple(self._parameters[target].shape), key.removesuffix(".weight")
        if rule is None and not quantized and (stored := self._checkpoint.dense_shape(key)) != shape:
            raise CheckpointError(f"{key} has shape {stored}, but config.json describes {shape}")

        if rule is None and name == "weight" and _is_plain_linear(owner):
            transposed = isinstance(owner, Conv1D)
            place = Place(module, path, shape[::-1] if transposed else shape, owner.bias is not None)
        elif name.endswith("_proj") and len(shape) == 3 and LoopedExperts.fits(owner):
            transposed = owner.is_transposed
            shape = (shape[0], shape[2], shape[1]) if transposed else shape
            place = Place(module, path, shape, owner.has_bias, projection="down" if name == "down_proj" else "first")
            if rule is not None:
                expert = re.search(r"\.(\d+)\.[^.]+$", module)
                if not expert or transposed or {type(step).__name__ for step in rule.operations} - _STACKING:
                    return None
                shape = (shape[1] // len(rule.source_patterns), shape[2])
                place = replace(place, shape=shape, expert=int(expert[1]), slot=slot)
        else:
            return None
        if quantized:
            return place
        bias = f"{module}.bias" if module != key else f"{module}_bias"
        is_head = owner is self._model.get_output_embeddings()
        return replace(place, dense=DenseMatrix(key, bias if bias in self.dense else None, transposed, is_head))

    def _worth_quantizing(self, place: Place) -> bool:
        """Routers are tiny and sensitive; tied layers would only gain a second copy."""
        tied, parts = self._model.all_tied_weights_keys, place.owner.split(".")
        precise = {*(self._model._keep_in_fp32_modules or ()), *(self._model._keep_in_fp32_modules_strict or ())}
        is_tied = f"{place.owner}.weight" in (*tied, *tied.values())
        return parts[-1] not in _ROUTERS and not precise.intersection(parts) and not is_tied

    def _place_tied_head(self) -> None:
        """The head is the largest matrix that a token reads, so it gets a quantized copy of the embeddings."""
        head: Any = self._model.get_output_embeddings()
        tied = self._model.all_tied_weights_keys
        if len(tied) != 1 or not _is_plain_linear(head) or head.bias is not None:
            return
        [(target, source)] = tied.items()
        path = target.removesuffix(".weight")
        if self._model.get_submodule(path) is not head:
            return
        keys = {parameter: key for key, (parameter, _, _) in self._targets.items()}
        if stored := keys.get(target) or keys.get(source):
            if target in keys:
                del self.dense[stored]
            self.dense.setdefault(keys.get(source, source), stored)
            module = keys.get(target, target).removesuffix(".weight")
            matrix = DenseMatrix(stored, is_head=True, is_shared=stored in self.dense.values())
            self.places.append(Place(module, path, tuple(self._parameters[target].shape), False, matrix))

    def _without_place(self, key: str, module: str) -> None:
        target, rule, _ = self._targets[key]
        if target not in self._parameters:
            self.unused.append(module)
        elif rule is None and self._parameters[target].ndim == 2:
            self.decoded[key] = module
        else:
            kind = type(self._model).__name__
            raise CheckpointError(f"{module}: {kind} rearranges this matrix into {target}, which is not supported")

    def _check_stack(self, places: list[Place]) -> None:
        stack: Any = self._model.get_submodule(places[0].owner)
        for projection, name in (("first", "gate_up_proj" if stack.has_gate else "up_proj"), ("down", "down_proj")):
            own = [place for place in places if place.projection == projection]
            parameter = getattr(stack, name)
            if sum(math.prod(place.shape) for place in own) != parameter.numel() or any(
                place.expert >= len(parameter) for place in own
            ):
                raise CheckpointError(
                    f"{places[0].owner}.{name}: the checkpoint does not hold exactly its {len(parameter)} experts"
                )

    def _check_complete(self) -> None:
        """transformers allocates what is missing before it reports it, so an absent layer is named here first."""
        tied, filled = self._model.all_tied_weights_keys, {target for target, _, _ in self._targets.values()}
        filled |= {source for target, source in tied.items() if target in filled} | tied.keys()
        reshaped = {target.rsplit(".", 2)[0] for target, rule, _ in self._targets.values() if rule}
        optional = "|".join(self._model._keys_to_ignore_on_load_missing or ["$^"])
        missing = [
            name
            for name in self._parameters
            if name not in filled
            and (name.endswith(".weight") or self._parameters[name].ndim == 3)
            and not any(name.startswith(scope + ".") for scope in reshaped)
            and not re.search(optional, name)
        ]
        for stack in (name.rpartition(".")[0] for name in missing if self._parameters[name].ndim == 3):
            if any(target.startswith(f"{stack}.0.") for target in filled):
                kind = type(self._model.get_submodule(stack)).__name__
                raise CheckpointError(f"{stack} is stored expert by expert, which is not supported for {kind}")
        if missing:
            raise missing_weights(self._checkpoint, missing)


def linear_layers(checkpoint: Checkpoint) -> list[Place]:
    """What `load` would quantize in a dense checkpoint."""
    return placement_of(checkpoint, quantizing=True).places


def placement_of(checkpoint: Checkpoint, quantizing: bool) -> Placement:
    """Raises if the checkpoint lacks a weight that its model needs. Reads no tensor."""
    config = read_config(checkpoint)
    with blaming(checkpoint.folder / CONFIG), torch.device("meta"):
        return Placement(model_class(config)(config), checkpoint, quantizing)


def missing_weights(checkpoint: Checkpoint, names: list[str]) -> CheckpointError:
    more = f" and {len(names) - 1} more" if len(names) > 1 else ""
    return CheckpointError(f"{checkpoint.folder} lacks {names[0]}{more}, which the model in its config.json needs")


def _is_plain_linear(module: nn.Module | None) -> bool:
    kind = type(module)
    return getattr(kind, "forward", None) in (nn.Linear.forward, Conv1D.forward) or kind.__name__ == "FalconLinear"
