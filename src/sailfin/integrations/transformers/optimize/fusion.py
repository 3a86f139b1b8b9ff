"""Joins the layers that take the same input, in any architecture."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from .... import triton_guard
from ....errors import WeightError
from ....gates import Gate, recognise
from ..layers import ModelLinear
from .joined import Joined, Part, sharing_products, whole_of
from .modules import Override, all_untouched, shadow

QKV, GATE_UP = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")
_SIBLINGS = (QKV, GATE_UP, ("query", "key", "value"), ("w1", "w3"))


class Sharing(Override):
    """The module's own code, during which its parts share one product."""

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return sharing_products(type(self.module).forward, self.module, *arguments, **options)


class Gated(Sharing):
    """An MLP whose gate is applied by the kernel, for as long as nobody could tell."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self._skipped = {name: child for name, child in module.named_children() if name != "down_proj"}

    def whole(self) -> Joined | None:
        children, skipped = self.module._modules, self._skipped
        same = all(children.get(name) is child for name, child in skipped.items())
        usable = same and not self.module.training and all_untouched(skipped.values())
        return whole_of([skipped[name] for name in GATE_UP]) if usable else None

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if len(arguments) == 1 and not options and (joined := self.whole()) is not None:
            return self.module.down_proj(joined(*arguments))
        return super().__call__(*arguments, **options)


def fuse(model: Any) -> None:
    for path, module in model.named_modules():
        for names in _SIBLINGS:
            # Keys may come from another sequence than queries.
            if names != GATE_UP and (model.config.is_encoder_decoder or "cross" in path):
                continue
            children = [module._modules.get(name) for name in names]
            layers = [getattr(child, "base_layer", child) for child in children]  # under an adapter
            if all(type(layer) is ModelLinear for layer in layers) and len(set(layers)) == len(layers):
                _join(module, layers, gate_of(module) if names == GATE_UP and layers == children else None)


def _join(parent: nn.Module, layers: Sequence[Any], gate: Gate | None) -> None:
    if not isinstance(vars(parent).get("forward", Override(parent)), Override):
        return
    with contextlib.suppress(WeightError), triton_guard.avoided():
        joined = Joined(layers, gate)
        for index, layer in enumerate(layers):
            Part.enter(layer, joined, index)
        vars(parent)["forward"] = Sharing(parent) if gate is None else Gated(parent)


def gate_of(mlp: Any) -> Gate | None:
    """The gate with which the module's code computes `down_proj(gate(gate_proj(x), up_proj(x)))`, if it does."""
    others = [child for name, child in mlp.named_children() if name not in (*GATE_UP, "down_proj")]
    if mlp._parameters or any(any(True for _ in other.parameters()) for other in others) or not all_untouched(others):
        return None

    def between(g: torch.Tensor, u: torch.Tensor) -> torch.Tensor:
        x, result, given = torch.ones_like(g), torch.ones_like(g), []

        def answer(value: torch.Tensor, argument: torch.Tensor) -> torch.Tensor:
            given.append(argument)
            return value

        layers: dict[str, Callable] = {
            name: functools.partial(answer, value) for name, value in zip(GATE_UP, (g, u), strict=True)
        }
        returned = type(mlp).forward(shadow(mlp, **layers, down_proj=functools.partial(answer, result)), x)
        first, second, hidden = given
        if not (first is second is x and returned is result and (x == 1).all() and (result == 1).all()):
            raise ValueError("it does more than gate")
        return hidden

    # Code that wants other arguments or shapes may fail in any way.
    with contextlib.suppress(Exception):
        return recognise(between)
    return None
