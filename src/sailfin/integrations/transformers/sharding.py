"""Which layers of a model the ranks share, and how. It follows the model's own `tp_plan`."""

import re
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from ...errors import InputError
from ..parallel import ColumnParallel, RowParallel, Style, rank_and_size

_PAIRED: dict[str, Style] = {"colwise": ColumnParallel(), "rowwise": RowParallel()}
_PER_HEAD_NORM = "replicated_with_grad_allreduce"


def plan_for(model: Any, mesh: DeviceMesh) -> dict[str, Style]:
    """A style for the path of each linear layer that is shared. `model` is still dense, and is not changed."""
    _, size = rank_and_size(mesh)
    rules: dict[str, str] = model.tp_plan or {}
    plan: dict[str, Style] = {}
    for path, block in model.named_modules():
        children = {f"{path}.{name}".lstrip("."): child for name, child in block.named_children()}
        kinds = {name: rules.get(name) or rules.get(re.sub(r"\.\d+(?=\.|$)", ".*", name), "") for name in children}
        layers = {name: child for name, child in children.items() if type(child) is nn.Linear and kinds[name]}
        if layers and _works_on_shards(block, children, kinds, size):
            plan |= {name: _PAIRED[kinds[name]] for name in layers}
            continue
        # These two take and give whole tensors, so they are right in any block, for an exchange in each layer.
        for name, layer in layers.items():
            if "colwise" in kinds[name] and layer.out_features % size == 0:
                plan[name] = ColumnParallel(gather_output=True)
            elif "rowwise" in kinds[name] and layer.in_features % size == 0:
                plan[name] = RowParallel(split_input=True)
    if not plan:
        raise InputError(f"{type(model).__name__} has no layer in its `tp_plan` that {size} ranks can share equally")
    return plan


def _works_on_shards(block: nn.Module, children: dict[str, Any], kinds: dict[str, Any], size: int) -> bool:
    """Whether the block's code can run between its column and row layers on one rank's heads or channels alone."""
    if block._parameters or not _PAIRED.keys() <= set(kinds.values()):
        return False
    is_attention = "Attention" in type(block).__name__
    unit = getattr(block, "head_dim", None) if is_attention else 1
    if not isinstance(unit, int):
        return False
    for name, child in children.items():
        if type(child) is nn.Linear and kinds[name] in _PAIRED:
            if child.weight.shape[_PAIRED[kinds[name]].dim] % (unit * size):
                return False
        elif any(kinds[name] != _PER_HEAD_NORM or weight.shape != (unit,) for weight in child.parameters()):
            return False
    return True
