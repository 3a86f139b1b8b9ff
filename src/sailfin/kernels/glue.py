"""What the small kernels between a decoder's linear layers are told, on any device."""

import importlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple, Protocol, cast

import torch

from .packed import BACK_ENDS

ALIGNMENT = 8  # every width is a multiple of this
LARGEST_HEAD, LARGEST_GROUP, LARGEST_WIDTH = 256, 32, 32768


@dataclass(frozen=True)
class Norm:
    """`x * rsqrt(mean(x^2) + epsilon) * (weight + offset)`, over rows of this width."""

    dtype: torch.dtype
    width: int
    epsilon: float
    offset: float

    @property
    def supported(self) -> bool:
        return self.width % ALIGNMENT == 0 and self.width <= LARGEST_WIDTH


@dataclass(frozen=True)
class Heads:
    """The attention of one new token in each sequence."""

    dtype: torch.dtype
    size: int
    group: int  # query heads that share a key head
    turned: int  # channel i and channel i + turned rotate together, for each i under this
    scale: float
    norm: Norm | None  # of each query and key, before they rotate
    has_sinks: bool

    @property
    def supported(self) -> bool:
        aligned = self.size % ALIGNMENT == self.turned % ALIGNMENT == 0
        return aligned and self.size <= LARGEST_HEAD and self.group <= LARGEST_GROUP


@dataclass(frozen=True)
class Silu:
    """`silu(gate) * up` for a layer with no gate of its own. Only GPUs gain from a kernel for it."""

    dtype: torch.dtype
    width: int


@dataclass(frozen=True)
class Routing:
    """The `top_k` largest shares of a softmax over the experts. Only GPUs gain from a kernel for it."""

    dtype: torch.dtype
    experts: int
    top_k: int
    normalises: bool  # the chosen shares are made to sum to 1


Spec = Norm | Heads | Silu | Routing


class History(NamedTuple):
    """One layer's keys and values, with room for more. All tensors are contiguous."""

    keys: torch.Tensor  # [batch, key heads, capacity, size]
    values: torch.Tensor
    start: int  # the position in the sequence that the first slot holds
    length: torch.Tensor  # int64: the tokens before the new one. It is on the device, so that a graph can be replayed.
    mask: torch.Tensor  # bool [batch, start + capacity]: False for padding


class HeadWeights(NamedTuple):
    query_norm: torch.Tensor | None
    key_norm: torch.Tensor | None
    sinks: torch.Tensor | None  # for each query head, a score that takes a share of the softmax


# (x, residual) gives their sum, and its norm. The residual may be None.
AddNorm = Callable[[torch.Tensor, torch.Tensor | None], tuple[torch.Tensor, torch.Tensor]]
# (queries, keys and values side by side, cos, sin) stores the key and the value, and gives the heads' outputs.
Attend = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


class Glue(Protocol):
    def prepare(self, wanted: Iterable[Spec], device: torch.device) -> None:
        """Compiles these kernels, so that a failure comes before any work."""

    def add_norm(self, norm: Norm, weight: torch.Tensor) -> AddNorm: ...

    def attention(self, heads: Heads, weights: HeadWeights, history: History, window: int) -> Attend:
        """The new token sees at most `window` tokens, itself included."""

    def silu_gate(self, silu: Silu, x: torch.Tensor) -> torch.Tensor: ...

    def route(self, routing: Routing, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]: ...


def glue_for(device: torch.device) -> Glue:
    return cast(Glue, importlib.import_module(f"{BACK_ENDS[device.type]}.glue"))
