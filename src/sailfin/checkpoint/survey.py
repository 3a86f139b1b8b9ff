"""What a checkpoint holds, and which targets could hold it exactly."""

import math
from collections import Counter
from typing import Any

from ..errors import ConversionError
from ..formats import Plan
from ..weight import QuantizedWeight
from .folder import naming
from .progress import Progress, tracked
from .reader import Checkpoint
from .schemas import TARGETS
from .schemas.base import Target, is_embedding, is_head
from .shapes import check_described_shape

DENSE = "dense"


def read_checked(checkpoint: Checkpoint, module: str) -> QuantizedWeight:
    with naming(module):
        weight = checkpoint.decode(module)
        check_described_shape(checkpoint.config, module, weight)
    return weight


def must_be_dense(target: Target, module: str) -> bool:
    return (is_head(module) and not target.quantizes_head) or (is_embedding(module) and not target.quantizes_embeddings)


def plan_layer(
    target: Target, module: str, weight: QuantizedWeight, lossy: bool = False, group_size: int | None = None
) -> Plan:
    if len(weight.shape) == 3:
        raise ConversionError(f"{target.name} folders have no place for a stack of experts in one tensor")
    if must_be_dense(target, module):
        raise ConversionError(f"{target.name} folders keep this layer dense")
    return target.plan(weight, lossy, group_size)


def survey(checkpoint: Checkpoint, progress: Progress | None = None) -> dict[str, Any]:
    """Reads and checks every quantized layer. The result is made of JSON's types."""
    layers = []
    obstacles: dict[str, str] = {}
    for module in tracked(checkpoint, progress):
        weight = read_checked(checkpoint, module)
        layers.append(_row(module, weight, checkpoint.stored_bytes(module)))
        for name in TARGETS.keys() - obstacles.keys():
            try:
                plan_layer(TARGETS[name], module, weight)
            except ConversionError as error:
                obstacles[name] = f"{module}: {error}"
    weights = sum(math.prod(layer["shape"]) for layer in layers)
    quantized_bytes = sum(layer["bytes"] for layer in layers)
    dense = sum(math.prod(checkpoint.dense_shape(name)) for name in checkpoint.dense_names)
    return {
        "path": str(checkpoint.folder),
        "model_type": checkpoint.config.get("model_type"),
        "format": checkpoint.format,
        "types": dict(Counter(layer["type"] for layer in layers).most_common()),
        "bits_per_weight": 8 * quantized_bytes / weights if layers else None,
        "quantized_weights": weights,
        "dense_weights": dense,
        "quantized_bytes": quantized_bytes,
        "total_bytes": sum(stored.nbytes for stored in checkpoint.tensors.stored.values()),
        "not_applied": checkpoint.schema.unapplied,
        "exact_targets": [*(name for name in TARGETS if layers and name not in obstacles), DENSE],
        "inexact_targets": {name: obstacles[name] for name in TARGETS if name in obstacles},
        "layers": layers,
    }


def _row(module: str, weight: QuantizedWeight, stored_bytes: int) -> dict[str, Any]:
    zeros = weight.zeros
    return {
        "name": module,
        "shape": list(weight.shape),
        "type": "+".join(run.scalar.name for run in weight.runs),
        "group_size": -1 if len(weight.group_sizes) == 1 else max(weight.group_sizes),
        "block_rows": weight.block_rows,
        "scales": "exl2" if weight.scale_maxima is not None else str(weight.scales.dtype).removeprefix("torch."),
        "zero_points": None if zeros is None else "float" if zeros.is_floating_point() else "integer",
        "act_order": weight.order is not None,
        "bias": weight.bias is not None,
        "bytes": stored_bytes,
        "bits_per_weight": 8 * stored_bytes / math.prod(weight.shape),
    }
