"""The quantizer through which transformers loads and saves a model with Sailfin's layers."""

import logging
import math
from collections import Counter, defaultdict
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
from ...errors import CheckpointError
from ...gates import Gate
from ...kernels.segments import Mode
from ...slicing import stack, unstack
from ...weight import QuantizedWeight
from .adapters import guard_load_adapter
from .devices import DeviceMap, connect, device_of, move
from .experts import ModelExperts, Parts, can_join, gate_of, join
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
    device_map: DeviceMap = field(kw_only=True)
    mode: Mode = field(kw_only=True)
    stacks: bool = field(kw_only=True)  # whether experts go onto `Experts` where they fit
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

        sizes: Counter[str] = Counter()
        for place in placement.places:
            sizes[place.owner] += _packed_bytes(place, job)
        self._devices = job.device_map.resolve(model, sizes)
        # On the CPU a view would keep its whole file mapped.
        copy = any(device.type == "cpu" for device in self._devices.values())
        for key, name in placement.dense.items():
            job.dense[key] = Deferred(partial(checkpoint.read_dense, name, copy=copy))
        return model

    def fill(self, model: Any) -> None:
        """Put a layer, packed on its device, into each vacancy. Only one layer is ever held in another form."""
        job: Any = self.quantization_config
        placement, dtype, owners = self._placement, model.config.dtype, defaultdict(list)
        # Nothing of the checkpoint is kept, so that the model can be copied and its folder can go.
        self.quantization_config = QuantizationConfigMixin(METHOD)  # type: ignore[arg-type]
        del self._placement
        for place in placement.places:
            owners[place.owner].append(place)
        for path in self._styles.keys() - owners.keys():
            self._styles[path]._apply(model.get_submodule(path), job.mesh)
        move(model, self._devices)
        head = model.get_output_embeddings()
        for owner, places in tracked(owners.items(), job.progress):
            vacancy, style = model.get_submodule(owner), self._styles.get(owner)
            # The head sees one token of a prompt, so 8-bit activations would only cost it quality.
            activations = None if vacancy is head else job.mode.activations
            options = {"activations": activations, "batch_invariant": job.mode.batch_invariant}
            build = partial(ModelLinear, dtype=dtype) if style is None else partial(style.layer, mesh=job.mesh)
            builder = _Builder(job, device_of(owner, self._devices), dtype, partial(build, **options))
            with triton_guard.avoided():
                layer = builder.experts(vacancy.original, places) if places[0].projection else builder.layer(places[-1])
            model.set_submodule(owner, layer)
        connect(model, self._devices)
        guard_load_adapter(model, [owner for owner, places in owners.items() if places[0].projection])
        if self._devices.keys() != {""} or job.device_map.strategy:
            model.hf_device_map = {path: "cpu" if d.type == "cpu" else d.index for path, d in self._devices.items()}
        model.eval()
        self.origin = Origin(job.checkpoint, placement, job.recipe)
        self.origin.adopt(model)


@dataclass
class _Builder:
    """Makes the module for one vacancy."""

    job: Job
    device: torch.device
    dtype: torch.dtype
    linear: Callable[[QuantizedWeight], nn.Module]

    def layer(self, place: Place) -> nn.Module:
        with naming(place.module):
            return self.linear(self._read(place, self.device)[0])

    def experts(self, original: Any, places: list[Place]) -> nn.Module:
        places, read = sorted(places, key=lambda place: place.expert), []
        for place in places:
            with naming(place.module):
                # Small matrices are checked on the host, and reach a GPU together.
                read.append(self._read(place, self.device if len(place.shape) == 3 else torch.device("cpu")))
        if self.job.stacks and (gate := gate_of(original)):
            parts: Parts = defaultdict(list)
            for place, matrices in zip(places, read, strict=True):
                parts[place.projection or "", place.slot] += matrices
            if can_join(parts):
                with naming(places[0].owner):
                    return self._stacked(parts, *gate, len(original.down_proj))

        looped = LoopedExperts(original)
        for place, matrices in zip(places, read, strict=True):
            if len(getattr(matrices[0], "shape", ())) == 3:
                matrices = unstack(matrices[0])
            for path, matrix in zip(place.paths, matrices, strict=True):
                parent, _, name = path.removeprefix(f"{place.owner}.").rpartition(".")
                with naming(place.module):
                    layer = matrix if isinstance(matrix, nn.Module) else self.linear(matrix.to(self.device))
                looped.get_submodule(parent).add_module(name, layer)
        return looped

    def _stacked(self, parts: Parts, gate: Gate, interleaved: bool, count: int) -> nn.Module:
        if (mesh := self.job.mesh) is None or count % mesh.size():
            return ModelExperts(parts, gate, interleaved, self.device)
        from ..parallel import ExpertParallel

        return ExpertParallel().layer(*join(parts, interleaved, None), mesh, self.device, gate)

    def _read(self, place: Place, device: torch.device) -> list[Any]:
        """A stored matrix or stack on `device`, or each dense matrix: quantized, or else as a torch layer."""
        checkpoint, recipe = self.job.checkpoint, self.job.recipe
        if place.dense is None:
            checkpoint.schema.expect_outputs(place.module, place.shape[-2])
            weight = checkpoint.decode(place.module, device)
            _check(place, weight.shape, weight.bias is not None)
            return [weight]

        dense, bias = place.dense.read(checkpoint)
        _check(place, tuple(dense.shape), bias is not None)
        matrices: list[Any] = []
        for index in range(len(dense)) if dense.ndim == 3 else [...]:
            matrix, offsets = dense[index].to(self.device), None if bias is None else bias[index].to(self.device)
            if recipe is None:
                matrices.append(_dense_layer(matrix, offsets, self.dtype))
            else:
                matrices.append(recipe.apply(matrix, offsets, place.dense.is_head))
        return [stack(matrices)] if recipe and dense.ndim == 3 else matrices


def _packed_bytes(place: Place, job: Job) -> int:
    """Near enough to share out memory. On loading, a weight takes at most two bits beyond its code."""
    if place.dense is None:
        return job.checkpoint.stored_bytes(place.module)
    bits = 16 if job.recipe is None else job.recipe.bits(place.dense.is_head) + 2
    return math.prod(place.shape) * bits // 8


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
