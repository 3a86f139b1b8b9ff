"""The torch operators, through which autograd and `torch.compile` see a packed layer.

A layout travels as its `repr`, so layers of one shape share compiled code and no operator holds a weight.
"""

import functools
import math
from typing import Any

import torch

from .kernels import panels
from .kernels.packed import Layout

# What torch's own compiled code allocates with. It skips the dispatcher, which is a quarter of a small call.
_empty_on_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
_empty_on_current_gpu = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]

_layouts: dict[str, Layout] = {}
_library = torch.library.Library("sailfin", "DEF")
_library.define("linear(Tensor x, Tensor packed, str layout) -> Tensor")
_library.define("input_gradient(Tensor grad, Tensor packed, str layout, Tensor? x=None) -> Tensor")
_ROUTED = "Tensor x, Tensor ids, Tensor weights, Tensor first, Tensor down, str first_layout, str down_layout"
_library.define(f"experts({_ROUTED}) -> Tensor")
_library.define(f"expert_gradients(Tensor grad, {_ROUTED}) -> (Tensor, Tensor)")


def register(layout: Layout) -> tuple[str, Layout]:
    """The layout's key, and the one instance that all its layers share, with whatever that has cached."""
    key = repr(layout)
    return key, _layouts.setdefault(key, layout)


@functools.lru_cache(1024)
def _result_geometry(shape: torch.Size, outputs: int) -> tuple[tuple[int, ...], tuple[int, ...], int]:
    """The result's size, its strides and its number of rows."""
    size = (*shape[:-1], outputs)
    return size, torch.empty(size, device="meta").stride(), math.prod(size[:-1])


def multiply(layout: Layout, packed: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    size, strides, rows = _result_geometry(x.shape, layout.mode.width(layout.outputs))
    if x.is_cpu:
        out = _empty_on_cpu(size, strides, x.dtype)
    elif x.is_cuda and x.get_device() == torch._C._cuda_getDevice():
        out = _empty_on_current_gpu(size, strides, x.dtype)
    else:
        out = x.new_empty(*size)
    if rows:
        layout.multiply(packed, x, out, rows)
    return out


def _linear(x: torch.Tensor, packed: torch.Tensor, layout: str) -> torch.Tensor:
    return multiply(_layouts[layout], packed, x)


def _input_gradient(
    grad: torch.Tensor, packed: torch.Tensor, layout: str, x: torch.Tensor | None = None
) -> torch.Tensor:
    return panels.input_gradient(_layouts[layout].unpack(packed), grad, x)


def experts(
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    first: torch.Tensor,
    down: torch.Tensor,
    first_layout: str,
    down_layout: str,
) -> torch.Tensor:
    second = _layouts[down_layout]
    if not ids.numel():
        return x.new_zeros(x.shape[0], second.outputs)
    out = x.new_empty(x.shape[0], second.outputs)
    routed = x.contiguous(), ids.contiguous(), weights.contiguous()
    _layouts[first_layout].multiply_experts(first, second, down, *routed, out)
    return out


def _expert_gradients(*arguments: Any) -> tuple[torch.Tensor, torch.Tensor]:
    *tensors, first, down, first_layout, down_layout = arguments
    return panels.expert_gradients(_layouts[first_layout].unpack(first), _layouts[down_layout].unpack(down), *tensors)


_library.impl("linear", _linear, "CompositeExplicitAutograd")
_library.impl("input_gradient", _input_gradient, "CompositeExplicitAutograd")
_library.impl("experts", experts, "CompositeExplicitAutograd")
_library.impl("expert_gradients", _expert_gradients, "CompositeExplicitAutograd")


@torch.library.register_fake("sailfin::linear", lib=_library)
def _linear_shape(x: torch.Tensor, packed: torch.Tensor, layout: str) -> torch.Tensor:
    return x.new_empty((*x.shape[:-1], _layouts[layout].mode.width(_layouts[layout].outputs)))


@torch.library.register_fake("sailfin::input_gradient", lib=_library)
def _input_gradient_shape(
    grad: torch.Tensor, packed: torch.Tensor, layout: str, x: torch.Tensor | None = None
) -> torch.Tensor:
    return grad.new_empty((*grad.shape[:-1], _layouts[layout].inputs))


@torch.library.register_fake("sailfin::experts", lib=_library)
def _experts_shape(x: torch.Tensor, *arguments: Any) -> torch.Tensor:
    return x.new_empty((x.shape[0], _layouts[arguments[-1]].outputs))


@torch.library.register_fake("sailfin::expert_gradients", lib=_library)
def _expert_gradients_shapes(
    grad: torch.Tensor, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, *stacks: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    return x.new_empty(x.shape), weights.new_empty(weights.shape)


def _save_weight(ctx: Any, inputs: tuple[torch.Tensor, torch.Tensor, str], output: torch.Tensor) -> None:
    x, packed, ctx.layout = inputs
    ctx.save_for_backward(packed, x if _layouts[ctx.layout].mode.gate else None)


def _backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
    packed, x = ctx.saved_tensors
    return torch.ops.sailfin.input_gradient(grad, packed, ctx.layout, x), None, None


def _save_routing(ctx: Any, inputs: tuple, output: torch.Tensor) -> None:
    ctx.layouts = inputs[-2:]
    ctx.save_for_backward(*inputs[:-2])


def _experts_backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    of_x, of_weights = torch.ops.sailfin.expert_gradients(grad, *ctx.saved_tensors, *ctx.layouts)
    return of_x, None, of_weights, None, None, None, None


torch.library.register_autograd("sailfin::linear", _backward, setup_context=_save_weight, lib=_library)
torch.library.register_autograd("sailfin::experts", _experts_backward, setup_context=_save_routing, lib=_library)
