"""A linear layer on a quantized weight."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch.compiler import is_compiling

from .. import ops
from ..errors import InputError, SailfinError, WeightError
from ..kernels.packed import Layout, pack
from ..state import HEADER, from_state, to_state
from ..weight import FLOAT_DTYPES, QuantizedWeight

# A trace that missed the operator would return unwritten memory. Newer torch has no tracing.
_is_tracing = getattr(torch._C, "_is_tracing", bool)
_PACKING = ("_key", "_layout", "_remainder", "_device", "_on_gpu", "_captured", "_loaded")


class Linear(torch.nn.Module):
    """`x @ weight.dequantize().T + weight.bias`, from one copy of the weight, packed for the layer's device."""

    _buffers: dict[str, Any]
    _key: str

    def __init__(self, weight: QuantizedWeight) -> None:
        super().__init__()
        if not isinstance(weight, QuantizedWeight):
            raise WeightError(f"Linear takes a QuantizedWeight, not {type(weight).__name__}; see sailfin.quantize")
        self.out_features, self.in_features = weight.shape[-2:]
        self._non_persistent_buffers_set.add("packed")
        self._pack(weight)

    def forward(self, x: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        """x is [..., in_features] in float16, bfloat16 or float32; the result has the same dtype."""
        packed, shape = self._buffers["packed"], x.shape
        if x.dtype not in FLOAT_DTYPES or not shape or shape[-1] != self.in_features or x.device != self._device:
            raise self._input_error(x)
        if out is not None:
            self._check_out(x, out)
        wrapped = type(x) is not torch.Tensor  # A subclass may own no memory for a kernel to read.
        if wrapped or is_compiling() or (x.requires_grad and torch.is_grad_enabled()) or x.is_meta or _is_tracing():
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

    @property
    def layout(self) -> Layout:
        """How the weight is packed, which decides the kernels that it needs."""
        return self._layout

    def export(self) -> QuantizedWeight:
        """The weight that the layer was given, bit for bit, on the layer's device."""
        if not self._loaded:
            raise WeightError("this layer holds no weights: call load_state_dict first")
        return self._remainder.restore(self._layout.unpack(self._buffers["packed"]))

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, {self._description}"

    def _input_error(self, x: torch.Tensor) -> SailfinError:
        if x.dtype not in FLOAT_DTYPES:
            return InputError(f"x must be float16, bfloat16 or float32, not {x.dtype}")
        if x.shape[-1:] != (self.in_features,):
            return InputError(f"x has shape {tuple(x.shape)}, but the layer takes {self.in_features} inputs")
        if not self._loaded:
            return WeightError("this layer holds no weights: call load_state_dict first")
        return InputError(f"x is on {x.device}, but the layer is on {self._device}")

    def _check_out(self, x: torch.Tensor, out: torch.Tensor) -> None:
        shape = (*x.shape[:-1], self.out_features)
        if out.shape != shape or out.dtype != x.dtype or out.device != x.device:
            raise InputError(
                f"out must be {x.dtype} {shape} on {x.device}, not {out.dtype} {tuple(out.shape)} on {out.device}"
            )

    def _pack(self, weight: QuantizedWeight, into: torch.Tensor | None = None) -> None:
        """Pack on the weight's device: in place, if the buffer `into` has the right layout."""
        # A buffer made in inference mode could not be refilled outside it.
        with torch.inference_mode(False), torch.no_grad():
            layout, packed, remainder = pack(weight)
            key, layout = ops.register(layout)
            if into is not None and key == self._key:
                packed = into.copy_(packed)
            elif into is not None and self._captured:
                raise WeightError(
                    "the new weight packs differently, so CUDA graphs that captured this layer would read freed "
                    "memory: build a new layer and capture again"
                )
        self._key, self._layout, self._remainder = key, layout, remainder
        self._description = f"type={'+'.join(r.scalar.name for r in weight.runs)}, bias={weight.bias is not None}"
        self._adopt(packed, loaded=True)

    def _adopt(self, packed: torch.Tensor, loaded: bool) -> None:
        self._captured: bool = packed is self._buffers.get("packed") and self._captured
        self._buffers["packed"] = packed
        self._loaded, self._on_gpu = loaded, packed.is_cuda
        # Without weights, only a call for shapes may pass.
        self._device = packed.device if loaded else torch.device("meta")
        if packed.is_cuda:
            # Kernels fetch weights before earlier kernels end, so no write to them may still be in flight.
            torch.cuda.current_stream(packed.device).synchronize()

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """Moves repack; casts change nothing, since the result's dtype follows x."""
        packed = self._buffers["packed"]
        device = fn(packed.new_empty(0)).device
        if device == packed.device:
            if device.type == "cpu" and fn(packed.new_empty(1)).is_shared():
                packed.share_memory_()
        elif device.type == "meta" or not self._loaded:
            self._adopt(torch.empty(0, dtype=torch.uint8, device=device), loaded=False)
        else:
            self._pack(self.export().to(device))
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: tensor for name, tensor in to_state(self.export()).items()})

    def _load_from_state_dict(
        self,
        state_dict: Mapping[str, Any],
        prefix: str,
        local_metadata: Mapping[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        state = {name.removeprefix(prefix): value for name, value in state_dict.items() if name.startswith(prefix)}
        if HEADER not in state:
            missing_keys.append(prefix + HEADER)
            unexpected_keys.extend(prefix + name for name in state)
            return
        try:
            weight = from_state(state)
            if weight.shape != (self.out_features, self.in_features):
                raise WeightError(f"the stored weight is {weight.shape}, not {(self.out_features, self.in_features)}")
            packed = self._buffers["packed"]
            self._pack(weight if packed.is_meta else weight.to(packed.device), packed if self._loaded else None)
        except SailfinError as error:
            raise type(error)(f"{prefix.rstrip('.') or 'Linear'}: {error}") from error
        unexpected_keys.extend(prefix + name for name in state.keys() - to_state(weight).keys())

    def __getstate__(self) -> dict[str, Any]:
        """Packed layouts depend on the machine and the release, so copies and pickles hold the stored form."""
        state = {name: value for name, value in super().__getstate__().items() if name not in _PACKING}
        return state | {"_buffers": {}, "weight_state": to_state(self.export())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        weight = from_state(state.pop("weight_state"))
        super().__setstate__(state)
        self._pack(weight)


def _may_overlap(x: torch.Tensor, out: torch.Tensor) -> bool:
    return x.untyped_storage().data_ptr() == out.untyped_storage().data_ptr()
