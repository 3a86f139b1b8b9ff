"""What every module with a packed weight shares: moving, saving, loading and copying it."""

from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any, Self

import torch

from .. import ops
from ..errors import InputError, SailfinError, WeightError
from ..gates import Gate
from ..kernels.packed import Layout, pack
from ..kernels.segments import Mode
from ..state import HEADER, from_state, to_state
from ..weight import FLOAT_DTYPES, QuantizedWeight

# A trace that missed the operator would return unwritten memory. Newer torch has no tracing.
is_tracing = getattr(torch._C, "_is_tracing", bool)
_PACKING = ("_key", "_layout", "_remainder", "_device", "_on_gpu", "_captured", "_loaded", "_mode")


class PackedWeight(torch.nn.Module):
    """One copy of a quantized matrix or stack, packed for the module's device."""

    _buffers: dict[str, Any]
    _key: str

    def __init__(self, weight: QuantizedWeight, mode: Mode) -> None:
        super().__init__()
        self._mode = mode
        self._non_persistent_buffers_set.add("packed")
        self._pack(weight)

    @property
    def mode(self) -> Mode:
        return self._mode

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
        options = "".join(f", {name}={value}" for name, value in vars(self._mode).items() if value)
        return self._description + options

    def _input_error(self, x: torch.Tensor) -> SailfinError:
        if x.dtype not in FLOAT_DTYPES:
            return InputError(f"x must be float16, bfloat16 or float32, not {x.dtype}")
        if x.shape[-1:] != self._shape[-1:]:
            return InputError(f"x has shape {tuple(x.shape)}, but the layer takes {self._shape[-1]} inputs")
        if not self._loaded:
            return WeightError("this layer holds no weights: call load_state_dict first")
        if (found := self._buffers["packed"].device) != self._device:
            return InputError(
                f"this layer was packed for {self._device}, and its buffer was then moved to {found}, as offloading "
                "does: use `.to()`, or the `device_map` of sailfin.load"
            )
        return InputError(f"x is on {x.device}, but the layer is on {self._device}")

    def _pack(self, weight: QuantizedWeight, into: torch.Tensor | None = None) -> None:
        """Pack on the weight's device: in place, if the buffer `into` has the right layout."""
        # A buffer made in inference mode could not be refilled outside it.
        with torch.inference_mode(False), torch.no_grad():
            layout, packed, remainder = pack(weight, self._mode)
            key, layout = ops.register(layout)
            if into is not None and key == self._key:
                packed = into.copy_(packed)
            elif into is not None and self._captured:
                raise WeightError(
                    "the new weight packs differently, so CUDA graphs that captured this layer would read freed "
                    "memory: build a new layer and capture again"
                )
        self._key, self._layout, self._remainder, self._shape = key, layout, remainder, weight.shape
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
            if weight.shape != self._shape:
                raise WeightError(f"the stored weight is {weight.shape}, not {self._shape}")
            packed = self._buffers["packed"]
            self._pack(weight if packed.is_meta else weight.to(packed.device), packed if self._loaded else None)
        except SailfinError as error:
            raise type(error)(f"{prefix.rstrip('.') or type(self).__name__}: {error}") from error
        unexpected_keys.extend(prefix + name for name in state.keys() - to_state(weight).keys())

    def __getstate__(self) -> dict[str, Any]:
        """Packed layouts depend on the machine and the release, so copies and pickles hold the stored form."""
        state = {name: value for name, value in super().__getstate__().items() if name not in _PACKING}
        tensors = to_state(self.export())
        # Plain pickle cannot read back a tensor of 8-bit floats.
        bytes_of = {name: t.dtype for name, t in tensors.items() if t.is_floating_point() and t.element_size() == 1}
        tensors |= {name: tensors[name].view(torch.uint8) for name in bytes_of}
        return state | {"_buffers": {}, "weight_state": tensors, "bytes_of": bytes_of, "mode_state": asdict(self._mode)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        tensors, bytes_of = state.pop("weight_state"), state.pop("bytes_of", {})
        weight = from_state(tensors | {name: tensors[name].view(dtype) for name, dtype in bytes_of.items()})
        mode = dict(state.pop("mode_state", {}))
        gate = mode.pop("gate", None)
        super().__setstate__(state | {"_mode": Mode(gate and Gate(**gate), **mode)})
        self._pack(weight)
