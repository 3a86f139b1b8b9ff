"""One vLLM layer: collects the stored tensors that vLLM's loader hands out, and runs this rank's shard of them."""

import itertools
from collections import ChainMap, defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import nn
from vllm import envs
from vllm.model_executor.layers.linear import LinearMethodBase, QKVParallelLinear, ReplicatedLinear, RowParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from ...checkpoint.folder import naming
from ...checkpoint.schemas.base import Schema, Tensors
from ...errors import CheckpointError, WeightError
from ...nn.linear import Linear
from ...slicing import concat, cut_outputs
from ...weight import QuantizedWeight

Dtypes = dict[str, torch.dtype]


class SailfinMethod(LinearMethodBase):
    def __init__(self, schema: Schema, sources: dict[str, Dtypes], unused: Dtypes) -> None:
        """`sources` describes the tensors of each stored module, in the order of the layer's outputs."""
        self._schema, self._sources, self._unused = schema, sources, unused
        self._pending: dict[str, Tensors] = defaultdict(dict)
        self._shards: dict[str, list[QuantizedWeight]] = {}
        self._padding = 0

    def create_weights(self, layer: Any, *sizes: Any, **options: Any) -> None:
        for part, dtype in ChainMap(*self._sources.values(), self._unused).items():
            self._device = add_address(layer, part, dtype, partial(self._receive, layer, part))

    def _receive(self, layer: Any, part: str, address: Any, tensor: torch.Tensor, shard_id: Any = None) -> None:
        index = None if shard_id is None else layer.shard_ids.index(shard_id)
        module = list(self._sources)[index or 0]
        if part not in self._sources[module]:
            return
        self._pending[module][part] = tensor.to("cpu", copy=True)  # Some loaders use their buffer again.
        if self._pending[module].keys() == self._sources[module].keys():
            with naming(module):
                self._shards[module] = _own_shards(layer, self._schema.read(module, self._pending.pop(module)), index)

    def process_weights_after_loading(self, layer: Any) -> None:
        for module in self._sources.keys() - self._shards.keys():
            raise CheckpointError(f"{module}: vLLM did not load its quantized tensors")
        weights = [weight.to(self._device) for module in self._sources for weight in self._shards.pop(module)]
        with suppress(WeightError):  # If their types or input orders differ, each gets its own call.
            weights = [concat(weights)]
        layer.sailfin = nn.ModuleList(Linear(weight, batch_invariant=envs.VLLM_BATCH_INVARIANT) for weight in weights)
        if isinstance(layer, ParallelLMHead):
            self._padding = layer.num_embeddings_per_partition - weights[0].shape[0]

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        parts = [part(x) for part in layer.sailfin]
        y = parts[0] if len(parts) == 1 else torch.cat(parts, -1)
        if self._padding:
            y = nn.functional.pad(y, (0, self._padding))
        return y if bias is None else y + bias


def add_address(layer: nn.Module, name: str, dtype: torch.dtype, receive: Callable[..., Any]) -> torch.device:
    """An empty parameter, to which vLLM's loader brings a stored tensor. Returns the device that vLLM builds on."""
    address: Any = nn.Parameter(torch.empty(0, dtype=dtype), requires_grad=False)
    address.weight_loader = receive
    layer.register_parameter(name, address)
    return address.device


def _own_shards(layer: Any, weight: QuantizedWeight, index: int | None) -> list[QuantizedWeight]:
    """This rank's part of one of the layer's projections, or of each if they are stored as one (`index` is None)."""
    rank, ranks = layer.tp_rank, layer.tp_size
    if isinstance(layer, ParallelLMHead):
        expect_shape(weight, layer.org_vocab_size, layer.embedding_dim)
        own = layer.shard_indices
        return [cut_outputs(weight, slice(own.org_vocab_start_index, own.org_vocab_end_index))]
    if isinstance(layer, ReplicatedLinear):
        expect_shape(weight, layer.output_size, layer.input_size)
        return [weight]
    if isinstance(layer, RowParallelLinear):
        expect_shape(weight, layer.output_size, layer.input_size)
        return [weight.shard(1, rank, ranks)]

    # With fewer key heads than ranks, several ranks hold the same one.
    sizes = layer.output_partition_sizes
    copies = [1, *[layer.num_kv_head_replicas] * 2] if isinstance(layer, QKVParallelLinear) else [1] * len(sizes)
    stored = range(len(sizes)) if index is None else [index]
    *starts, outputs = itertools.accumulate((sizes[i] * ranks // copies[i] for i in stored), initial=0)
    expect_shape(weight, outputs, layer.input_size)
    firsts = {i: start + rank // copies[i] * sizes[i] for i, start in zip(stored, starts, strict=True)}
    return [cut_outputs(weight, slice(first, first + sizes[i])) for i, first in firsts.items()]


def expect_shape(weight: QuantizedWeight, *shape: int) -> None:
    if weight.shape != shape:
        raise CheckpointError(f"the stored matrix is {weight.shape}, but config.json describes {shape}")
