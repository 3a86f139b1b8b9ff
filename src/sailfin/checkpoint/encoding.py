"""The layers of one model on their way into a target."""

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field

import torch

from ..errors import ConversionError
from ..formats import Plan, from_tensors
from ..formats.planning import SMALLEST_GROUP
from ..quantize import quantize
from ..weight import QuantizedWeight, all_finite
from .reader import Checkpoint
from .schemas.base import Settings, Target, Tensors, widest_bits
from .survey import must_be_dense, plan_layer

# Their linear layers store [inputs, outputs].
_CONV1D_FAMILIES = ("gpt2", "openai-gpt", "imagegpt")


@dataclass
class Losses:
    """How far the written weights are from the source's, as relative L2 errors."""

    errors: dict[str, float] = field(default_factory=dict)  # of each layer that changed
    requantized: list[str] = field(default_factory=list)
    _norms: dict[str, float] = field(default_factory=dict)

    @property
    def overall(self) -> float:
        """Over the layers that changed."""
        errors = [error * self._norms[module] for module, error in self.errors.items()]
        return math.hypot(*errors) / math.hypot(*self._norms.values()) if errors else 0.0

    def add(self, module: str, source: torch.Tensor, written: torch.Tensor) -> None:
        """Uses up `source`."""
        norm = _norm(source)
        if error := _norm(source.sub_(written)):
            self.errors[module], self._norms[module] = error / norm, norm


class Encoder:
    """With no target, layers become dense: exactly in float32, or if `lossy` in the model's own type."""

    def __init__(self, checkpoint: Checkpoint, target: Target | None, lossy: bool) -> None:
        self.traits: dict[str, Settings] = {}
        self.widened: list[str] = []
        self.losses = Losses()
        self._checkpoint, self._target, self._lossy = checkpoint, target, lossy
        self._group_size: int | None = None

    def own_group_size(self, module: str, weight: QuantizedWeight) -> tuple[int, int]:
        """The group size that a layer would have by itself, and its inputs."""
        assert self._target is not None
        try:
            return plan_layer(self._target, module, weight, self._lossy).group_size, weight.shape[-1]
        except ConversionError:
            if not self._lossy:
                raise
        size = -1 if must_be_dense(self._target, module) else self._target.defaults.get("group_size", 32)
        return size, weight.shape[-1]

    def share_group_size(self, layers: Iterable[tuple[int, int]]) -> None:
        """For a target that has just one: the largest into which every layer's own groups can be cut."""
        sizes, inputs = zip(*layers, strict=True)
        common = math.gcd(*set(sizes) - {-1})
        # The target's own tools take no short last group.
        dividing = math.gcd(common, *inputs)
        self._group_size = -1 if not common else dividing if dividing >= SMALLEST_GROUP else common

    def encode(self, module: str, weight: QuantizedWeight) -> Tensors:
        """By full name."""
        if self._target is None or (self._lossy and must_be_dense(self._target, module)):
            return self._dense(module, weight)
        plan = self._plan(self._target, module, weight)
        tensors = plan.tensors()
        if plan.losses or plan.weight is not weight:
            written = from_tensors(plan.format, tensors, **plan.options)
            self.losses.add(module, weight.dequantize(), written.dequantize())
        elif plan.bits > widest_bits(weight) or (len(weight.runs) > 1 and plan.format != "exl2"):
            self.widened.append(module)
        self.traits[module] = self._target.traits(plan)
        return {f"{module}.{part}": tensor for part, tensor in tensors.items()}

    def _plan(self, target: Target, module: str, weight: QuantizedWeight) -> Plan:
        if self._lossy and len(weight.shape) == 2:
            with suppress(ConversionError):
                plan = plan_layer(target, module, weight, True, self._group_size)
                # Rounded zero points would shift whole groups, which is worse than quantizing afresh.
                if weight.zeros is None or not weight.zeros.is_floating_point() or not plan.losses:
                    return plan
            options = target.nearest(widest_bits(weight), self._group_size)
            weight = quantize(weight.dequantize(), bias=weight.bias, **options)
            self.losses.requantized.append(module)
        return plan_layer(target, module, weight, self._lossy, self._group_size)

    def _dense(self, module: str, weight: QuantizedWeight) -> Tensors:
        checkpoint = self._checkpoint
        dense = exact = weight.dequantize()
        if self._lossy and (dtype := checkpoint.dense_dtype()) != exact.dtype:
            dense = exact.to(dtype)
            self.losses.add(module, exact, dense)
        if not all_finite(dense):
            raise ConversionError(f"its weights are too large for {dense.dtype}")
        is_conv1d = checkpoint.config.get("model_type") in _CONV1D_FAMILIES and module != "lm_head"
        # transformers keeps the experts of gpt-oss, the only stacks, as [experts, inputs, outputs].
        tensors = {checkpoint.weight_name(module): dense.mT if is_conv1d or dense.ndim == 3 else dense}
        return tensors if weight.bias is None else tensors | {f"{module}{checkpoint.schema.separator}bias": weight.bias}


def _norm(matrix: torch.Tensor) -> float:
    """Row by row, since one float32 sum of millions of terms loses digits."""
    return float(torch.linalg.vector_norm(matrix, dim=-1).double().norm())
