"""Expert stacks as single experts, and back."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from ..weight import QuantizedWeight


def unstack(stack: QuantizedWeight) -> list[QuantizedWeight]:
    experts = []
    for index in range(stack.shape[0]):
        runs = tuple(replace(run, codes=run.codes[index]) for run in stack.runs)
        tables: dict = {name: tensor[index] for name, tensor in stack.side_tensors().items() if name != "order"}
        experts.append(replace(stack, runs=runs, **tables))
    return experts


def stack(experts: Sequence[QuantizedWeight]) -> QuantizedWeight:
    """The inverse of `unstack`."""
    first = experts[0]
    runs = tuple(
        replace(run, codes=torch.stack([expert.runs[index].codes for expert in experts]))
        for index, run in enumerate(first.runs)
    )
    names = first.side_tensors().keys() - {"order"}
    tables: dict = {name: torch.stack([getattr(expert, name) for expert in experts]) for name in names}
    return replace(first, runs=runs, **tables)
