"""One vLLM layer of experts: this rank's experts, or its share of each one's hidden channels, on `Experts`."""

from collections import ChainMap, defaultdict
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from vllm import envs
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase

from ...checkpoint.folder import naming
from ...checkpoint.schemas.base import Schema, Tensors
from ...errors import CheckpointError, InputError
from ...formats import from_tensors
from ...gates import Gate
from ...nn.experts import Experts
from ...slicing import concat, cut_outputs, deinterleave, stack
from ...weight import QuantizedWeight
from .method import Dtypes, add_address, expect_shape

GATES = {"silu": Gate("silu"), "swigluoai": Gate("silu", 1.702, 7.0, 1.0)}
SHARD_IDS = {"w1": "w1", "w3": "w3", "w2": "w2", "gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


class ExpertsMethod(FusedMoEMethodBase):
    """vLLM routes the tokens and sums over the ranks."""

    def __init__(self, moe: Any) -> None:
        super().__init__(moe)
        ranks = moe.moe_parallel_config
        # These leave the exchange of tokens to the experts' own kernels.
        plain = ranks.use_ag_rs_all2all_kernels and ranks.pcp_size == 1
        if ranks.use_passthrough_all2all or (ranks.use_all2all_kernels and not plain):
            raise InputError(
                "Sailfin's experts need --all2all-backend allgather_reducescatter, and cannot combine expert "
                "parallelism with prefill context parallelism"
            )
        if envs.VLLM_BATCH_INVARIANT:
            raise InputError("Sailfin's experts do not support VLLM_BATCH_INVARIANT")

    def _parts(self) -> Dtypes:
        """The tensors that vLLM's loader may bring for each projection."""
        raise NotImplementedError

    def _receive(self, layer: Any, name: str, param: Any, loaded_weight: torch.Tensor, **which: Any) -> bool:
        raise NotImplementedError

    def _stacks(self, layer: Any) -> tuple[QuantizedWeight, QuantizedWeight]:
        raise NotImplementedError

    def create_weights(self, layer: Any, *sizes: Any, **options: Any) -> None:
        for part, dtype in self._parts().items():
            for name in (f"w13_{part}", f"w2_{part}"):
                self._device = add_address(layer, name, dtype, partial(self._receive, layer, name))

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def process_weights_after_loading(self, layer: Any) -> None:
        with naming(layer.layer_name):
            first, down = (weight.to(self._device) for weight in self._stacks(layer))
            layer.sailfin = Experts(first, down, GATES[layer.activation.value])

    def apply(
        self, layer: Any, x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor, **shared: Any
    ) -> torch.Tensor:
        if (local_ids := layer.expert_map) is not None:
            topk_ids = local_ids[topk_ids].where(topk_ids >= 0, -1)  # Padding tokens have the id -1.
        return layer.sailfin(x, topk_ids, topk_weights)


class SeparateExpertsMethod(ExpertsMethod):
    """For checkpoints with three modules to an expert, which vLLM hands over whole."""

    def __init__(self, moe: Any, schema: Schema, sources: dict[str, Dtypes], unused: Dtypes) -> None:
        super().__init__(moe)
        self._schema, self._sources, self._unused = schema, sources, unused
        self._modules = {(int(name.split(".")[-2]), SHARD_IDS.get(name.split(".")[-1])): name for name in sources}
        self._pending: dict[str, Tensors] = defaultdict(dict)
        self._shards: dict[int, list[QuantizedWeight]] = {}

    def _parts(self) -> Dtypes:
        return dict(ChainMap(*self._sources.values(), self._unused))

    def _receive(self, layer: Any, name: str, param: Any, loaded_weight: torch.Tensor, **which: Any) -> bool:
        expert, part = which["expert_id"], name.partition("_")[2]
        if (local := layer.expert_map_manager.map_global_to_local(expert)) < 0:
            return False
        modules = {shard: self._modules.get((expert, shard), "") for shard in ("w1", "w3", "w2")}
        if not all(modules.values()):
            raise CheckpointError(f"{layer.layer_name}: expert {expert} is not wholly quantized, but others are")
        if part in self._sources[module := modules[which["shard_id"]]]:
            self._pending[module][part] = loaded_weight.to("cpu", copy=True)  # Some loaders use their buffer again.
            if all(self._pending[each].keys() == self._sources[each].keys() for each in modules.values()):
                self._shards[local] = self._own_shards(*modules.values())
        return True

    def _own_shards(self, *modules: str) -> list[QuantizedWeight]:
        rank, ranks, size = self.moe.tp_rank, self.moe.tp_size, self.moe.intermediate_size_per_partition
        weights, shape = [], (size * ranks, self.moe.hidden_dim)
        for module, (outputs, inputs) in zip(modules, (shape, shape, shape[::-1]), strict=True):
            with naming(module):
                self._schema.expect_outputs(module, outputs)
                weights.append(self._schema.read(module, self._pending.pop(module)))
                expect_shape(weights[-1], outputs, inputs)
        gate, up, down = weights
        # Hidden channels are shared out in down's stored order. Any other cut would give each expert its own groups.
        own = slice(rank * size, (rank + 1) * size)
        rows = own if down.order is None else down.order[own].long()
        return [cut_outputs(gate, rows), cut_outputs(up, rows), replace(down, order=None).shard(1, rank, ranks)]

    def _stacks(self, layer: Any) -> tuple[QuantizedWeight, QuantizedWeight]:
        if len(self._shards) != layer.local_num_experts:
            raise CheckpointError(f"vLLM loaded {len(self._shards)} of this rank's {layer.local_num_experts} experts")
        experts = [self._shards.pop(local) for local in range(layer.local_num_experts)]
        gate, up, down = map(stack, zip(*experts, strict=True))
        return concat([gate, up]), down


class GptOssExpertsMethod(ExpertsMethod):
    """vLLM knows these MXFP4 stacks, and cuts them for the rank itself."""

    def __init__(self, moe: Any) -> None:
        super().__init__(moe)
        self._pending: dict[str, Tensors] = defaultdict(dict)

    def _parts(self) -> Dtypes:
        return {"weight": torch.uint8, "weight_scale": torch.uint8, "bias": torch.float32}

    def _receive(self, layer: Any, name: str, param: Any, loaded_weight: torch.Tensor, **which: Any) -> bool:
        if which["expert_id"] is not None:
            raise CheckpointError(f"{layer.layer_name}: a loader that streams single experts is not supported")
        projection, _, part = name.partition("_")
        self._pending[projection][part] = loaded_weight.to("cpu", copy=True)
        return True

    def _stacks(self, layer: Any) -> tuple[QuantizedWeight, QuantizedWeight]:
        if any(self._pending[projection].keys() != self._parts().keys() for projection in ("w13", "w2")):
            raise CheckpointError("vLLM did not load all of its quantized tensors")
        first, down = (from_tensors("mxfp4", self._pending.pop(projection)) for projection in ("w13", "w2"))
        return deinterleave(first), down
