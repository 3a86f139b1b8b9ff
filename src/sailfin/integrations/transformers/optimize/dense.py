"""Dense layers are joined by making their parameters views of one tensor, so the modules stay as they are."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn


def join(layers: Sequence[Any]) -> None:
    for table in _tables(layers) if whole_of(layers) is None else ():
        with torch.inference_mode(table[0].is_inference()), torch.no_grad():
            for parameter, view in zip(table, torch.cat(table).split([len(t) for t in table]), strict=True):
                parameter.data = view


def whole_of(layers: Sequence[Any]) -> Callable[[torch.Tensor], torch.Tensor] | None:
    """One product for all, if their weights still lie one after another. A move or a cast parts them."""
    wholes = []
    for table in _tables(layers):
        for a, b in itertools.pairwise(table):
            shared = a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()
            if not (shared and a.is_contiguous() and b.is_contiguous() and a.data_ptr() + a.nbytes == b.data_ptr()):
                return None
        first = table[0].detach()
        wholes.append(first.as_strided((sum(map(len, table)), *first.shape[1:]), first.stride()))
    return (lambda x: F.linear(x, *wholes)) if wholes else None


def _tables(layers: Sequence[Any]) -> list[list[Any]]:
    """The weights, and the biases if there are any. Empty unless the layers are plain and alike."""
    if any(type(layer) is not nn.Linear for layer in layers) or len({layer.bias is None for layer in layers}) > 1:
        return []
    tables = [[getattr(layer, name) for layer in layers] for name in ("weight", "bias")]
    tables = [table for table in tables if table[0] is not None]
    kinds = {(type(tensor), tensor.dtype, tensor.device) for table in tables for tensor in table}
    return tables if len(kinds) == 1 and type(tables[0][0]) is nn.Parameter and not tables[0][0].is_meta else []
