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

_layouts: dict[str, Layout] = {}
_library = torch.library.Library("sailfin", "DEF")
_library.define("linear(Tensor x, Tensor packed, str layout) -> Tensor")
_library.define("input_gradient(Tensor grad, Tensor packed, str layout) -> Tensor")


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
    size, strides, rows = _result_geometry(x.shape, layout.outputs)
    out = _empty_on_cpu(size, strides, x.dtype) if x.is_cpu else x.new_empty(*size)
    if rows:
        layout.multiply(packed, x, out, rows)
    return out


def _linear(x: torch.Tensor, packed: torch.Tensor, layout: str) -> torch.Tensor:
    return multiply(_layouts[layout], packed, x)


def _input_gradient(grad: torch.Tensor, packed: torch.Tensor, layout: str) -> torch.Tensor:
    return panels.input_gradient(_layouts[layout].unpack(packed), grad)


_library.impl("linear", _linear, "CompositeExplicitAutograd")
_library.impl("input_gradient", _input_gradient, "CompositeExplicitAutograd")


@torch.library.register_fake("sailfin::linear", lib=_library)
def _linear_shape(x: torch.Tensor, packed: torch.Tensor, layout: str) -> torch.Tensor:
    return x.new_empty((*x.shape[:-1], _layouts[layout].outputs))


@torch.library.register_fake("sailfin::input_gradient", lib=_library)
def _input_gradient_shape(grad: torch.Tensor, packed: torch.Tensor, layout: str) -> torch.Tensor:
    return grad.new_empty((*grad.shape[:-1], _layouts[layout].inputs))


def _save_weight(ctx: Any, inputs: tuple[torch.Tensor, torch.Tensor, str], output: torch.Tensor) -> None:
    _, packed, ctx.layout = inputs
    ctx.save_for_backward(packed)


def _backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
    return torch.ops.sailfin.input_gradient(grad, *ctx.saved_tensors, ctx.layout), None, None


torch.library.register_autograd("sailfin::linear", _backward, setup_context=_save_weight, lib=_library)
