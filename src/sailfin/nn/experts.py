"""A mixture of experts on two quantized stacks."""

from typing import cast

import torch
from torch.compiler import is_compiling

from .. import ops
from ..errors import InputError, WeightError
from ..gates import Gate
from ..kernels.segments import Mode
from ..slicing import require_stack
from ..weight import FLOAT_DTYPES, QuantizedWeight
from .packed import PackedWeight, is_tracing

_ID_DTYPES = (torch.int32, torch.int64)


class Experts(torch.nn.Module):
    """`y[m] = sum(weights[m, j] * down[e](activation(gate[e](x[m]), up[e](x[m]))))`, where e is `expert_ids[m, j]`.

    `gate_up` is [E, 2 * I, K], with each expert's gate rows and then its up rows. `down` is [E, H, I].
    """

    def __init__(self, gate_up: QuantizedWeight, down: QuantizedWeight, activation: Gate | str = "silu") -> None:
        super().__init__()
        for stack in (gate_up, down):
            require_stack(stack, "Experts takes two QuantizedWeights")
        if gate_up.shape[:2] != (down.shape[0], 2 * down.shape[2]):
            raise WeightError(f"gate_up must be [E, 2 * I, K] and down [E, H, I], not {gate_up.shape} and {down.shape}")
        if gate_up.device != down.device:
            raise WeightError(f"gate_up is on {gate_up.device}, but down is on {down.device}")
        self.num_experts, self.out_features, self.intermediate_features = down.shape
        self.in_features = gate_up.shape[2]
        self.gate_up, self.down = PackedWeight(gate_up, Mode(Gate.of(activation))), PackedWeight(down, Mode())

    @property
    def activation(self) -> Gate:
        return cast(Gate, self.gate_up.mode.gate)

    def forward(self, x: torch.Tensor, expert_ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """x is [..., K]; `expert_ids` and `weights` are [..., top_k]. An id outside the stack adds nothing."""
        first, down = self.gate_up, self.down
        self._check(first, down, x, expert_ids, weights)
        if x.ndim != 2:
            rows = x.shape[:-1].numel()
            y = Experts.forward(self, *(t.reshape(rows, t.shape[-1]) for t in (x, expert_ids, weights)))
            return y.view(*x.shape[:-1], self.out_features)

        arguments = x, expert_ids, weights, first._buffers["packed"], down._buffers["packed"], first._key, down._key
        plain = type(x) is torch.Tensor and type(expert_ids) is torch.Tensor and type(weights) is torch.Tensor
        needs_graph = (x.requires_grad or weights.requires_grad) and torch.is_grad_enabled()
        if not plain or is_compiling() or needs_graph or x.is_meta or is_tracing():
            return torch.ops.sailfin.experts(*arguments)
        if first._on_gpu and torch._C._cuda_isCurrentStreamCapturing():
            first.__dict__["_captured"] = down.__dict__["_captured"] = True
        return ops.experts(*arguments)

    def export(self) -> tuple[QuantizedWeight, QuantizedWeight]:
        """`gate_up` and `down` as they were given, bit for bit, on the module's device."""
        return self.gate_up.export(), self.down.export()

    def extra_repr(self) -> str:
        names = ("num_experts", "in_features", "intermediate_features", "out_features")
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)

    def _check(
        self, first: PackedWeight, down: PackedWeight, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
    ) -> None:
        shape, device = x.shape, x.device
        if x.dtype not in FLOAT_DTYPES or not shape or shape[-1] != self.in_features or device != first._device:
            raise first._input_error(x)
        if device != down._device:
            raise down._input_error(x.new_empty(0, self.intermediate_features))
        if ids.dtype not in _ID_DTYPES:
            raise InputError(f"expert_ids must be int32 or int64, not {ids.dtype}")
        if weights.dtype not in FLOAT_DTYPES:
            raise InputError(f"weights must be float16, bfloat16 or float32, not {weights.dtype}")
        if ids.shape != weights.shape or ids.ndim != len(shape) or ids.shape[:-1] != shape[:-1]:
            wanted = ", ".join([*map(str, shape[:-1]), "top_k"])
            raise InputError(
                f"for x of shape {tuple(shape)}, expert_ids and weights must both be ({wanted}), "
                f"not {tuple(ids.shape)} and {tuple(weights.shape)}"
            )
        if ids.device != device or weights.device != device:
            raise InputError(f"x is on {device}, but expert_ids is on {ids.device} and weights on {weights.device}")
