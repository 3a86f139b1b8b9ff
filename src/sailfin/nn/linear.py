"""A linear layer on a quantized weight."""

import torch
from torch.compiler import is_compiling

from .. import ops
from ..errors import InputError, WeightError
from ..gates import Gate
from ..kernels.segments import Mode
from ..weight import FLOAT_DTYPES, QuantizedWeight
from .packed import PackedWeight, is_tracing


class Linear(PackedWeight):
    """`x @ weight.dequantize().T + weight.bias`, from one copy of the weight, packed for the layer's device.

    With a `gate`, the weight has the gate's rows and then the up rows, and the layer gives `gate(g, u)`. `activations`
    ("fp8" or "int8") rounds each row of x to 8 bits. With `batch_invariant`, a row's bits depend on no other row.
    """

    def __init__(
        self,
        weight: QuantizedWeight,
        *,
        gate: Gate | str | None = None,
        activations: str | None = None,
        batch_invariant: bool = False,
    ) -> None:
        if not isinstance(weight, QuantizedWeight):
            raise WeightError(f"Linear takes a QuantizedWeight, not {type(weight).__name__}; see sailfin.quantize")
        if len(weight.shape) != 2:
            raise WeightError(f"a linear layer takes one [N, K] matrix, not a stack of shape {weight.shape}")
        super().__init__(weight, Mode(None if gate is None else Gate.of(gate), activations, bool(batch_invariant)))
        self.out_features, self.in_features = self._mode.width(weight.shape[0]), weight.shape[1]

    def forward(self, x: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        """x is [..., in_features] in float16, bfloat16 or float32; the result has the same dtype."""
        packed, shape = self._buffers["packed"], x.shape
        if x.dtype not in FLOAT_DTYPES or not shape or shape[-1] != self.in_features or x.device != self._device:
            raise self._input_error(x)
        if out is not None:
            self._check_out(x, out)
        wrapped = type(x) is not torch.Tensor  # A subclass may own no memory for a kernel to read.
        if wrapped or is_compiling() or (x.requires_grad and torch.is_grad_enabled()) or x.is_meta or is_tracing():
            if wrapped and hasattr(x, "device_mesh"):
                raise InputError("x is a DTensor: shard this layer with Sailfin's ColumnParallel or RowParallel")
            y = torch.ops.sailfin.linear(x, packed, self._key)
            return y if out is None else out.copy_(y)

        if self._on_gpu and torch._C._cuda_isCurrentStreamCapturing():
            self.__dict__["_captured"] = True
        if out is None:
            return ops.multiply(self._layout, packed, x)
        plain = type(out) is torch.Tensor and out.is_contiguous() and not out.requires_grad
        if not (x.numel() and plain) or _may_overlap(x, out):
            return out.copy_(ops.multiply(self._layout, packed, x))
        self._layout.multiply(packed, x, out, x.numel() // self.in_features)
        torch.autograd.graph.increment_version(out)
        return out

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, {super().extra_repr()}"

    def _check_out(self, x: torch.Tensor, out: torch.Tensor) -> None:
        shape = (*x.shape[:-1], self.out_features)
        if out.shape != shape or out.dtype != x.dtype or out.device != x.device:
            raise InputError(
                f"out must be {x.dtype} {shape} on {x.device}, not {out.dtype} {tuple(out.shape)} on {out.device}"
            )


def _may_overlap(x: torch.Tensor, out: torch.Tensor) -> bool:
    return x.untyped_storage().data_ptr() == out.untyped_storage().data_ptr()
