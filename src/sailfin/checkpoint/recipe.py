"""How a dense checkpoint's matrices are quantized, the same way on loading and on disk."""

from dataclasses import dataclass

import torch

from ..quantize import quantize, resolve_scheme
from ..weight import QuantizedWeight
from .reader import Checkpoint

HEAD_SCHEME = "int8"  # Fewer bits cost the output head far more quality than any other layer.


@dataclass(frozen=True)
class DenseMatrix:
    """The stored tensors of a linear layer, or of a stack of experts."""

    weight: str
    bias: str | None = None
    transposed: bool = False
    is_head: bool = False
    is_shared: bool = False  # the embeddings need it too

    def read(self, checkpoint: Checkpoint) -> tuple[torch.Tensor, torch.Tensor | None]:
        """[..., N, K] and [..., N]."""
        weight = checkpoint.read_dense(self.weight)
        bias = None if self.bias is None else checkpoint.read_dense(self.bias, copy=True)
        return weight.mT if self.transposed and weight.ndim > 1 else weight, bias


@dataclass(frozen=True)
class Recipe:
    scheme: str
    group_size: int | None = None
    symmetric: bool | None = None

    def __post_init__(self) -> None:
        resolve_scheme(self.scheme, self.group_size, self.symmetric)

    def bits(self, is_head: bool) -> int:
        return resolve_scheme(HEAD_SCHEME if is_head else self.scheme).scalar.bits

    def apply(self, matrix: torch.Tensor, bias: torch.Tensor | None, is_head: bool) -> QuantizedWeight:
        if is_head:
            return quantize(matrix, HEAD_SCHEME, bias=bias)
        return quantize(matrix, self.scheme, self.group_size, self.symmetric, bias=bias)
