"""The modules that take the place of a model's linear layers and expert stacks."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from ...errors import InputError
from ...nn.linear import Linear
from ...weight import QuantizedWeight
from .adapters import refuse_strays

_FROZEN = (
    "a quantized layer's weight cannot be changed in place or trained. To merge an adapter, load it onto the dense "
    "model; initialisations that rewrite the weight, such as PiSSA and OLoRA, need that model too"
)


class _PassesForLinear(nn.Linear):
    """Libraries such as PEFT find the layers to adapt by this type."""

    def __init__(self) -> None:
        nn.Module.__init__(self)


class ModelLinear(Linear, _PassesForLinear):
    """A `Linear` that also has `weight` and `bias`, since model code reads them, mostly for a dtype or a device."""

    def __init__(self, weight: QuantizedWeight, dtype: torch.dtype, **options: Any) -> None:
        super().__init__(weight, **options)
        self._dtype, self._has_bias = dtype, weight.bias is not None

    @property
    def weight(self) -> torch.Tensor:  # type: ignore[override]
        return _DenseView.of(lambda: self.export().dequantize(), (self.out_features, self.in_features), *self._place)

    @property
    def bias(self) -> torch.Tensor | None:  # type: ignore[override]
        return _DenseView.of(lambda: self.export().bias, (self.out_features,), *self._place) if self._has_bias else None

    @property
    def _place(self) -> tuple[torch.dtype, torch.device]:
        return self._dtype, self._buffers["packed"].device

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        self._dtype = fn(self._buffers["packed"].new_empty(0, dtype=self._dtype)).dtype
        return super()._apply(fn, recurse)


class _DenseView(torch.Tensor):
    """A read-only tensor that is decoded only when an operator needs its values."""

    decode: Callable[[], torch.Tensor]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def of(cls, read: Callable[[], Any], shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Self:
        view = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        view.decode = lambda: read().to(dtype)
        return view

    def __setattr__(self, name: str, value: Any) -> None:
        # A layer makes a new view each time, so these would be lost without a word.
        if name == "data" or (name == "requires_grad" and value):
            raise InputError(_FROZEN)
        super().__setattr__(name, value)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        self.requires_grad = requires_grad
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.detach.default:
            return cls.of(args[0].decode, args[0].shape, args[0].dtype, args[0].device)
        if func._schema.is_mutable and isinstance(args[0], cls):
            raise InputError(_FROZEN)
        args, kwargs = tree_map_only(cls, lambda view: view.decode(), (args, kwargs or {}))
        return func(*args, **kwargs)


class Vacancy(nn.Module):
    """Holds a module's place, with no parameters, while transformers loads the rest."""

    def __init__(self, original: nn.Module) -> None:
        super().__init__()
        self.__dict__["original"] = original  # not as a child, or its parameters would be loaded

    def __getattr__(self, name: str) -> Any:
        """Some models initialise their children's parameters, which is harmless on the empty original."""
        return getattr(self.__dict__["original"], name)


class LoopedExperts(nn.Module):
    """For a stack that `Experts` cannot hold: a layer for each expert and projection, run one after another."""

    def __init__(self, stack: Any) -> None:
        super().__init__()
        self.num_experts = len(stack.down_proj)
        for name in list(stack._parameters):
            delattr(stack, name)
        self.activation = stack
        self.first, self.down = (nn.ModuleList(nn.ModuleDict() for _ in range(self.num_experts)) for _ in range(2))

    @staticmethod
    def fits(stack: nn.Module) -> bool:
        names = {name.removesuffix("_bias") for name in stack._parameters}
        plain = hasattr(stack, "_apply_gate") and not getattr(stack, "has_post_expert_norm", False)
        return plain and names == {"gate_up_proj" if stack.has_gate else "up_proj", "down_proj"}

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        activation = self.activation._apply_gate if self.activation.has_gate else self.activation.act_fn
        total = torch.zeros_like(hidden_states, dtype=torch.float32)
        for expert in top_k_index.unique().tolist():
            tokens, slots = torch.where(top_k_index == expert)
            y = _joined(self.down[expert], activation(_joined(self.first[expert], hidden_states[tokens])))
            total.index_add_(0, tokens, y.float() * top_k_weights[tokens, slots, None])
        return total.to(hidden_states.dtype)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        children = tuple(f"{prefix}{name}." for name in self._modules)
        refuse_strays(key for key in state_dict if key.startswith(prefix) and not key.startswith(children))
        super()._load_from_state_dict(state_dict, prefix, *arguments)


def _joined(layers: Any, x: torch.Tensor) -> torch.Tensor:
    return torch.cat([layers[slot](x) for slot in sorted(layers)], -1)
