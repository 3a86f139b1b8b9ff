"""Joining weights along their outputs or into a stack of experts, and cutting them. No weight changes."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch

from . import bits, repack
from .errors import WeightError
from .weight import QuantizedWeight, Run, column_groups, inverse_order, unless_natural


def concat(weights: Iterable[QuantizedWeight]) -> QuantizedWeight:
    """One weight with the outputs of all, as for fusing q, k and v. Each part keeps its own scales.

    The parts need the same inputs and number types, and act-order must put the same inputs together in all.
    """
    parts = _listed(weights, "concat")
    first = parts[0]
    for part in parts[1:]:
        if (part.shape[:-2], part.shape[-1], part.device) != (first.shape[:-2], first.shape[-1], first.device):
            raise WeightError(f"cannot join {first} and {part}: only their numbers of outputs may differ")
        if [(run.scalar, run.inputs) for run in part.runs] != [(run.scalar, run.inputs) for run in first.runs]:
            raise WeightError(f"cannot join {first} and {part}: their number types differ")
    if len(parts) == 1:
        return first
    parts = _same_outer_direction(_same_groups(_same_order(parts)))
    first = parts[0]
    if any(part.block_rows != first.block_rows for part in parts) or any(
        part.shape[-2] % first.block_rows for part in parts[:-1]
    ):
        parts = [_unblocked(part) for part in parts]
    if not _all_equal([part.scale_maxima for part in parts]):
        parts = [_without_maxima(part) for part in parts]

    first = parts[0]
    runs = [
        replace(run, codes=torch.cat([repack.contiguous(part.runs[index].codes) for part in parts], -2))
        for index, run in enumerate(first.runs)
    ]
    outer = first.outer_scale
    if outer is not None and (outer.shape[-1] > 1 or not _all_equal([part.outer_scale for part in parts])):
        outer = torch.cat([p.outer_scale.expand(p.shape[:-1]) for p in parts if p.outer_scale is not None], -1)
    tables: dict = {name: _join(each, -1 if name == "bias" else -2) for name, each in _tables(parts).items()}
    return replace(first, runs=tuple(runs), outer_scale=outer, **tables)


def stack(weights: Iterable[QuantizedWeight]) -> QuantizedWeight:
    """[E, N, K] from matrices of one shape, number type and group size. Each keeps its own scales and act-order."""
    parts = _listed(weights, "stack")
    first = parts[0]
    for part in parts:
        if len(part.shape) != 2 or (part.shape, part.device) != (first.shape, first.device):
            raise WeightError(f"cannot stack {first} and {part}: they must be matrices of one shape, on one device")
        if [(r.scalar, r.group_sizes) for r in part.runs] != [(r.scalar, r.group_sizes) for r in first.runs]:
            raise WeightError(f"cannot stack {first} and {part}: their number types or groups differ")
    parts = _same_outer_direction(parts)
    if any(part.block_rows != first.block_rows for part in parts):
        parts = [_unblocked(part) for part in parts]
    if any(part.scale_maxima is None for part in parts):
        parts = [_without_maxima(part) for part in parts]

    first, fields = parts[0], _tables(parts)
    if outers := [part.outer_scale for part in parts if part.outer_scale is not None]:
        fields["outer_scale"] = list(torch.broadcast_tensors(*outers))
    if maxima := [part.scale_maxima for part in parts if part.scale_maxima is not None]:
        fields["scale_maxima"] = maxima
    if not _all_equal([part.order for part in parts]):
        fields["order"] = [_explicit_order(part).int() for part in parts]
    runs = [replace(run, codes=_stacked([p.runs[index].codes for p in parts])) for index, run in enumerate(first.runs)]
    tables: dict = {name: _stacked(each) for name, each in fields.items()}
    return replace(first, runs=tuple(runs), **tables)


def unstack(weight: QuantizedWeight) -> list[QuantizedWeight]:
    """The experts of a stack, in its memory."""
    require_stack(weight, "unstack takes a QuantizedWeight")
    return [_select_experts(weight, lambda tensor, index=index: tensor[index]) for index in range(weight.shape[0])]


def require_stack(weight: object, demand: str) -> None:
    if not isinstance(weight, QuantizedWeight) or len(weight.shape) != 3:
        found = weight if isinstance(weight, QuantizedWeight) else type(weight).__name__
        raise WeightError(f"{demand} of shape [experts, N, K], not {found}")


def _listed(weights: Iterable[QuantizedWeight], action: str) -> list[QuantizedWeight]:
    parts = list(weights) if isinstance(weights, Iterable) else []
    if not parts or not all(isinstance(part, QuantizedWeight) for part in parts):
        raise WeightError(f"{action} takes a list of one or more QuantizedWeights")
    return parts


def _tables(parts: list[QuantizedWeight]) -> dict[str, list[torch.Tensor]]:
    """Each part's scales, and its zero points and bias if any part has them."""
    tables = {"scales": [part.scales for part in parts]}
    if any(part.zeros is not None for part in parts):
        tables["zeros"] = [part.explicit_zeros() for part in parts]
    if stored := [part.bias for part in parts if part.bias is not None]:
        tables["bias"] = [stored[0].new_zeros(p.shape[:-1]) if p.bias is None else p.bias for p in parts]
    return tables


def _stacked(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Transposed matrices stay so, which makes this a plain copy."""
    if tensors[0].ndim == 2 and tensors[0].stride(0) == 1:
        return _join([tensor.mT[None] for tensor in tensors], 0).mT
    return _join([tensor[None] for tensor in tensors], 0)


def shard(weight: QuantizedWeight, dim: int, rank: int, world_size: int) -> QuantizedWeight:
    axes = len(weight.shape)
    if not all(isinstance(number, int) for number in (dim, rank, world_size)) or not 0 <= rank < world_size:
        raise WeightError(f"shard takes integers with 0 <= rank < world_size, not {(dim, rank, world_size)}")
    if not -axes <= dim < axes:
        raise WeightError(f"a weight of shape {weight.shape} has no dimension {dim}")
    length, rest = divmod(weight.shape[dim], world_size)
    if rest:
        raise WeightError(
            f"dimension {dim} has size {weight.shape[dim]}, which {world_size} ranks cannot share equally"
        )
    cut = (_cut_experts, cut_outputs, _cut_inputs)[dim % axes - axes]
    return weight if world_size == 1 else cut(weight, slice(rank * length, (rank + 1) * length))


def _cut_experts(weight: QuantizedWeight, experts: slice) -> QuantizedWeight:
    return _select_experts(weight, lambda tensor: tensor[experts].clone())


def _select_experts(weight: QuantizedWeight, select: Callable[..., torch.Tensor]) -> QuantizedWeight:
    runs = tuple(replace(run, codes=select(run.codes)) for run in weight.runs)
    tensors: dict = {name: select(t) for name, t in weight.side_tensors().items() if name != "order"}
    if weight.order is not None and weight.order.ndim == 2:
        tensors["order"] = unless_natural(select(weight.order))
    return replace(weight, runs=runs, **tensors)


def cut_outputs(weight: QuantizedWeight, rows: slice | torch.Tensor) -> QuantizedWeight:
    """A range of outputs, or those at an index."""
    height = weight.block_rows
    blocks: slice | torch.Tensor
    if isinstance(rows, slice) and (rows.start // height == (rows.stop - 1) // height or rows.start % height == 0):
        blocks = slice(rows.start // height, bits.ceil_div(rows.stop, height))
    else:
        weight, blocks = _unblocked(weight), rows

    def cut(table: torch.Tensor, kept: slice | torch.Tensor) -> torch.Tensor:
        return table[..., kept, :].clone() if isinstance(kept, slice) else table.index_select(-2, kept)

    outer = weight.outer_scale
    return replace(
        weight,
        runs=tuple(replace(run, codes=cut(run.codes, rows)) for run in weight.runs),
        scales=cut(weight.scales, blocks),
        zeros=None if weight.zeros is None else cut(weight.zeros, blocks),
        outer_scale=outer if outer is None or outer.shape[-1] == 1 else outer[..., rows].clone(),
        bias=None if weight.bias is None else weight.bias[..., rows].clone(),
    )


def deinterleave(weight: QuantizedWeight) -> QuantizedWeight:
    """The even outputs and then the odd ones: gpt-oss stores each gate row beside its up row."""
    return cut_outputs(weight, torch.arange(weight.shape[-2], device=weight.device).view(-1, 2).T.flatten())


def interleave(weight: QuantizedWeight) -> QuantizedWeight:
    return cut_outputs(weight, torch.arange(weight.shape[-2], device=weight.device).view(2, -1).T.flatten())


def _cut_inputs(weight: QuantizedWeight, inputs: slice) -> QuantizedWeight:
    """Keep the stored columns of these inputs, and the groups that they are in."""
    order = _explicit_order(weight)
    if order.ndim == 2:
        return stack(_cut_inputs(expert, inputs) for expert in unstack(weight))
    wanted = (order >= inputs.start) & (order < inputs.stop)
    runs, used = [], []
    for run, kept in zip(weight.runs, wanted.split([run.inputs for run in weight.runs]), strict=True):
        columns = kept.nonzero()[:, 0]
        counts = column_groups(run.group_sizes, weight.device)[columns].bincount(minlength=len(run.group_sizes))
        used.append(counts > 0)
        if len(columns):
            runs.append(Run(run.scalar, _take(run, columns), tuple(counts[counts > 0].tolist())))
    return _with_groups(
        weight,
        runs,
        torch.cat(used).nonzero()[:, 0],
        order=unless_natural(order[wanted] - inputs.start),
        bias=weight.bias if inputs.start == 0 else None,  # the shards' results are summed
    )


def _take(run: Run, columns: torch.Tensor) -> torch.Tensor:
    """Ascending columns. A range that starts a word needs no gather."""
    start, width = int(columns[0]), run.scalar.bits
    if start * width % 32 == 0 and int(columns[-1]) - start == len(columns) - 1:
        return bits.first(run.codes[..., start * width // 32 :], width, len(columns)).clone()
    return repack.take_columns(run.codes, width, columns)


def _with_groups(weight: QuantizedWeight, runs: list[Run], groups: torch.Tensor, **fields: Any) -> QuantizedWeight:
    tables = {"scales": weight.scales, "zeros": weight.zeros, "scale_maxima": weight.scale_maxima}
    changes: dict = {name: table.index_select(-1, groups) for name, table in tables.items() if table is not None}
    return replace(weight, runs=tuple(runs), **changes | fields)


def _explicit_order(weight: QuantizedWeight) -> torch.Tensor:
    return torch.arange(weight.shape[-1], device=weight.device) if weight.order is None else weight.order.long()


def _same_order(parts: list[QuantizedWeight]) -> list[QuantizedWeight]:
    """Give all parts the order of the one with the most groups, if that breaks up no other part's groups."""
    if _all_equal([part.order for part in parts]):
        return parts
    if any(part.order is not None and part.order.ndim == 2 for part in parts):
        aligned_experts = [_same_order(list(expert)) for expert in zip(*map(unstack, parts), strict=True)]
        return [stack(experts) for experts in zip(*aligned_experts, strict=True)]
    leader = max(parts, key=lambda part: len(part.group_sizes))
    order, aligned = _explicit_order(leader), []
    for part in parts:
        columns = unless_natural(inverse_order(_explicit_order(part))[order])
        if columns is not None:
            groups, runs, used = column_groups(part.group_sizes, part.device), [], []
            sizes = [run.inputs for run in part.runs]
            for run, own, start in zip(
                part.runs, columns.split(sizes), itertools.accumulate([0, *sizes]), strict=False
            ):
                stretches, counts = groups[own].unique_consecutive(return_counts=True)
                if len(stretches) > len(run.group_sizes) or own.min() < start or own.max() >= start + run.inputs:
                    raise WeightError(f"cannot join {leader} and {part}: act-order groups their inputs differently")
                codes = repack.take_columns(run.codes, run.scalar.bits, own - start)
                runs.append(Run(run.scalar, codes, tuple(counts.tolist())))
                used.append(stretches)
            part = _with_groups(part, runs, torch.cat(used), order=leader.order)
        aligned.append(part)
    return aligned


def _same_groups(parts: list[QuantizedWeight]) -> list[QuantizedWeight]:
    """Cut at every part's group ends, repeating the scales."""
    if len({part.group_sizes for part in parts}) == 1:
        return parts
    sizes = []
    for runs in zip(*(part.runs for part in parts), strict=True):
        ends = sorted({end for run in runs for end in itertools.accumulate(run.group_sizes, initial=0)})
        sizes.append(tuple(end - start for start, end in itertools.pairwise(ends)))
    starts = [0, *itertools.accumulate(itertools.chain(*sizes))][:-1]
    return [
        _with_groups(
            part,
            [replace(run, group_sizes=cut) for run, cut in zip(part.runs, sizes, strict=True)],
            column_groups(part.group_sizes, part.device)[starts],
        )
        for part in parts
    ]


def _same_outer_direction(parts: list[QuantizedWeight]) -> list[QuantizedWeight]:
    """Give all parts an outer scale if one has it, all multiplying or all dividing."""
    if len({None if part.outer_scale is None else part.outer_divides for part in parts}) == 1:
        return parts
    directions = {part.outer_divides for part in parts if part.outer_scale is not None}
    for divides in sorted(directions):
        turned = []
        for part in parts:
            if part.outer_scale is None:
                outer, exact = torch.ones(*part.shape[:-2], 1, dtype=torch.float32, device=part.device), True
            else:
                outer, exact = (
                    (part.outer_scale, True) if part.outer_divides == divides else part.reciprocal_outer_scale()
                )
            if exact:
                turned.append(replace(part, outer_scale=outer, outer_divides=divides))
        if len(turned) == len(parts):
            return turned
    raise WeightError("cannot join exactly: one outer scale divides and another multiplies")


def _unblocked(weight: QuantizedWeight) -> QuantizedWeight:
    if weight.block_rows == 1:
        return weight
    zeros = None if weight.zeros is None else weight.per_output(weight.zeros)
    return replace(weight, scales=weight.per_output(weight.scales), zeros=zeros, block_rows=1)


def _without_maxima(weight: QuantizedWeight) -> QuantizedWeight:
    return weight if weight.scale_maxima is None else replace(weight, scales=weight.plain_scales(), scale_maxima=None)


def _all_equal(tensors: list[torch.Tensor | None]) -> bool:
    first = tensors[0]
    return all(t is first or (t is not None and first is not None and torch.equal(t, first)) for t in tensors)


def _join(tensors: list[torch.Tensor], dim: int) -> torch.Tensor:
    """In float32, which holds every table's type, if their types differ."""
    with torch.autocast("cpu", enabled=False):  # which refuses every 16- and 8-bit type but its own
        return torch.cat(tensors if len({t.dtype for t in tensors}) == 1 else [t.float() for t in tensors], dim)
