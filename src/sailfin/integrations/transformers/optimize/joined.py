"""Several quantized layers as one packed matrix, each still a layer under its own name."""

import itertools
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, Self

import torch

from .... import bits, ops
from ....errors import WeightError
from ....gates import Gate
from ....kernels.packed import Layout
from ....nn.linear import Linear
from ....nn.packed import PackedWeight
from ....slicing import concat, cut_outputs
from ....state import HEADER, codes_name, from_state, to_state
from ....weight import FLOAT_DTYPES, QuantizedWeight
from ..layers import ModelLinear
from .modules import is_untouched

_PACKING = ("_key", "_layout", "_remainder", "_captured")


class _Sharing(threading.local):
    latest: list | None = None  # layer, x, product


_sharing = _Sharing()


def sharing_products(function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    """Calls code in which parts that are given the same x, one after another, multiply only once."""
    outer, _sharing.latest = _sharing.latest, []
    try:
        return function(*arguments, **options)
    finally:
        _sharing.latest = outer


class Joined(Linear):
    """With a gate, it has two parts."""

    def __init__(self, layers: Sequence[ModelLinear], gate: Gate | None) -> None:
        """Raises a WeightError if the weights do not fit together."""
        mode = layers[0].mode
        if mode.gate or any(layer.mode != mode for layer in layers):
            raise WeightError("the layers multiply in different modes")
        whole, rows, leftovers = _join([layer.export() for layer in layers])
        super().__init__(whole, gate=gate, activations=mode.activations, batch_invariant=mode.batch_invariant)
        self.rows, self._leftovers = rows, leftovers

    def product(self, x: torch.Tensor) -> torch.Tensor:
        """The outputs of all parts, before any gate."""
        if self.mode.gate is None:
            return self.forward(x)
        if x.dtype not in FLOAT_DTYPES or x.device != self._device or x.shape[-1:] != (self.in_features,):
            raise self._input_error(x)
        return torch.ops.sailfin.linear(x, self._buffers["packed"], self._ungated_key)

    def columns(self, index: int) -> slice:
        return self.rows[index] if self.mode.gate is None else slice(index, None, 2)

    def export_part(self, index: int) -> QuantizedWeight:
        state = to_state(cut_outputs(self.export(), self.rows[index]))
        return from_state(state | {name: t.to(self._device, copy=True) for name, t in self._leftovers[index].items()})

    def load_part(self, index: int, weight: QuantizedWeight) -> bool:
        """Whether the new weight fits with the others."""
        try:
            parts = [weight if other == index else self.export_part(other) for other in range(len(self.rows))]
            whole, _, leftovers = _join(parts)
        except WeightError:
            return False
        self._pack(whole, self._buffers["packed"])
        self._leftovers = leftovers
        return True

    def _adopt(self, packed: torch.Tensor, loaded: bool) -> None:
        super()._adopt(packed, loaded)
        layout: Any = self.layout
        self._ungated_key = ops.register(replace(layout, mode=replace(self.mode, gate=None)))[0]


def _join(weights: list[QuantizedWeight]) -> tuple[QuantizedWeight, list[slice], list[dict[str, torch.Tensor]]]:
    """The whole, each part's rows, and those of its tables that joining rewrote, so that it can be saved as it was."""
    whole = concat(weights)
    rows = [slice(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(w.shape[0] for w in weights)])]
    leftovers = []
    for weight, own_rows in zip(weights, rows, strict=True):
        cut, state = to_state(cut_outputs(whole, own_rows)), to_state(weight)
        changed = {name for name, tensor in state.items() if name not in cut or not _same(tensor, cut[name])}
        if changed & {codes_name(index) for index in range(len(weight.runs))}:
            raise WeightError("the layers store their inputs in different orders")
        leftovers.append({name: state[name].to("cpu", copy=True) for name in {HEADER, *changed}})
    return whole, rows, leftovers


def _same(a: torch.Tensor, b: torch.Tensor) -> bool:
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        return False
    return torch.equal(bits.reinterpret(a, torch.uint8), bits.reinterpret(b, torch.uint8))


class Part(ModelLinear):
    """A layer whose weight lives in a `Joined`. It stays the same object, with its hooks and adapters."""

    joined: Joined
    index: int

    @classmethod
    def enter(cls, layer: ModelLinear, joined: Joined, index: int) -> None:
        for name in _PACKING:
            del vars(layer)[name]
        # Not as a child, or the state dict would gain its name.
        vars(layer).update(joined=joined, index=index)
        layer._buffers["packed"] = joined._buffers["packed"]
        layer.__class__ = cls

    def forward(self, x: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        joined, latest = self.joined, [] if _sharing.latest is None else _sharing.latest
        # A hook may have changed x in place.
        if not (latest and latest[0] is joined and latest[1] is x and is_untouched(self)):
            latest[:] = joined, x, joined.product(x)
        y = latest[2][..., joined.columns(self.index)]
        if out is None:
            return y.clone(memory_format=torch.contiguous_format)
        self._check_out(x, out)
        return out.copy_(y)

    @property
    def layout(self) -> Layout:
        return self.joined.layout

    def export(self) -> QuantizedWeight:
        return self.joined.export_part(self.index)

    def _leave(self, weight: QuantizedWeight) -> None:
        ModelLinear._pack(self, weight)
        del self.joined, self.index
        self.__class__ = ModelLinear  # type: ignore[assignment]

    def _pack(self, weight: QuantizedWeight, into: torch.Tensor | None = None) -> None:
        if self.joined.load_part(self.index, weight):
            self._buffers["packed"] = self.joined._buffers["packed"]
        else:
            self._leave(weight)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """The parts move together."""
        if fn(self._buffers["packed"].new_empty(0)).is_meta:
            self._leave(self.export())
        else:
            self._buffers["packed"] = self.joined._apply(fn)._buffers["packed"]
        return ModelLinear._apply(self, fn, recurse)  # type: ignore[return-value]

    def __getstate__(self) -> dict[str, Any]:
        return torch.nn.Module.__getstate__(self) | {"_buffers": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        torch.nn.Module.__setstate__(self, state | {"_buffers": {"packed": state["joined"]._buffers["packed"]}})


def whole_of(layers: Sequence[Any]) -> Joined | None:
    """The layer that these are all the parts of, in order."""
    joined = layers[0].joined if type(layers[0]) is Part else None
    if joined is None or len(layers) != len(joined.rows):
        return None
    fits = all(type(part) is Part and part.joined is joined and part.index == i for i, part in enumerate(layers))
    return joined if fits else None


def multiplying_layers(modules: Iterable[torch.nn.Module]) -> list[PackedWeight]:
    """The matrices and stacks that these modules multiply by: joined layers stand for their parts."""
    layers = (module.joined if type(module) is Part else module for module in modules)
    return list(dict.fromkeys(layer for layer in layers if isinstance(layer, PackedWeight)))
