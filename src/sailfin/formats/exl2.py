"""EXL2: permuted inputs in groups of their own widths, as bit streams down the columns, with 4-bit scale codes."""

import itertools

import torch

from .. import repack
from ..bits import pack, repeated, round_up, unpack
from ..errors import WeightError
from ..scalars import INTEGERS
from ..weight import QuantizedWeight, Run, column_groups, decode_scale_codes, inverse_order, unless_natural
from .planning import Plan
from .stored import INDICES, WORDS, Stored, check_permutation, choice, either

WIDTHS = (8, 6, 5, 4, 3, 2)
UNIT = 32  # divides every group's inputs, and the padded outputs
# ExLlama reads these as 16-bit numbers.
MOST_INPUTS, LAST_FIRST_ROW = 65536, 32767


def read(stored: Stored, *, out_features: int | None = None, shuffled: bool = False) -> QuantizedWeight:
    """`out_features` drops the padding, as a shorter bias also does. `shuffled`: `q_weight` is in load-time order."""
    stored.ignore("q_perm", "q_group_map")
    words = stored.codes("q_weight")
    if stored.stack or words.shape[1] % UNIT:
        raise WeightError(f"q_weight has shape {tuple(words.shape)}, but needs a multiple of {UNIT} columns")
    padded = words.shape[1]
    stored_outputs = stored.raw("bias").numel() if "bias" in stored else padded
    out_features = stored_outputs if out_features is None else out_features
    if not isinstance(out_features, int) or round_up(out_features, UNIT) != padded:
        raise WeightError(f"q_weight has {padded} columns, which is not {out_features!r} outputs padded to {UNIT}")
    bias = stored.bias(padded if stored_outputs == padded else out_features)

    runs, start = [], 0
    groups = _read_groups(stored.get("q_groups", INDICES, None).tolist(), len(words))
    for width, members in itertools.groupby(groups, key=lambda group: group[0]):
        sizes = tuple(size for _, size in members)
        streams = words[start : (start := start + sum(sizes) * width // 32), :out_features]
        runs.append(Run(INTEGERS[width], (_shuffle(streams, width, undo=True) if shuffled else streams).T, sizes))
    positions = stored.get("q_invperm", INDICES, sum(run.inputs for run in runs))
    positions = positions.int() & 0xFFFF if positions.dtype == torch.int16 else positions
    return QuantizedWeight(
        tuple(runs),
        unpack(stored.get("q_scale", WORDS, len(groups), padded // 8), 4, out_features).T + 1,
        order=unless_natural(inverse_order(check_permutation("q_invperm", positions))),
        bias=None if bias is None else bias[:out_features],
        scale_maxima=stored.get("q_scale_max", (torch.float16,), len(groups)),
    )


def _read_groups(entries: list[int], rows: int) -> list[tuple[int, int]]:
    """Each group's width and number of inputs."""
    widths, starts = entries[::2], entries[1::2]
    if len(entries) % 2 or starts[0] != 0:
        raise WeightError("q_groups must be pairs of a width and a first row, starting at row 0")
    groups = []
    for index, (width, start, end) in enumerate(zip(widths, starts, [*starts[1:], rows], strict=True)):
        choice(f"the width of group {index} in q_groups", width, WIDTHS)
        if not start < end <= rows or (end - start) % width:
            raise WeightError(
                f"q_groups gives group {index} rows {start} to {end} of {rows}: "
                f"not a multiple of {UNIT} {width}-bit codes"
            )
        groups.append((width, (end - start) * 32 // width))
    if widths != sorted(widths, reverse=True):
        raise WeightError("the widths in q_groups must never increase")
    return groups


def fit(plan: Plan, *, shuffled: bool = False) -> None:
    runs = plan.weight.runs
    plan.require_matrix()
    if any(run.scalar.is_float or run.scalar.bits not in WIDTHS for run in runs):
        plan.refuse(f"it stores integers of {either(WIDTHS)} bits, not {'+'.join(run.scalar.name for run in runs)}")
    if any(first.scalar.bits < second.scalar.bits for first, second in itertools.pairwise(runs)):
        plan.refuse("its widths never increase along the stored inputs")
    plan.require_symmetric()
    if any(size == 0 or size % UNIT for size in plan.group_sizes):
        plan.refuse(f"each of its groups has a multiple of {UNIT} inputs")
    if plan.inputs > MOST_INPUTS or _group_entries(plan.weight)[-1][1] > LAST_FIRST_ROW:
        plan.refuse(f"it has at most {MOST_INPUTS} inputs, and no group may start past packed row {LAST_FIRST_ROW}")
    plan.reblock()
    if plan.weight.scale_maxima is not None and plan.outer_scale is None and plan.weight.block_rows == 1:
        plan.scales, plan.scale_maxima = plan.weight.scales, plan.weight.scale_maxima
    else:
        plan.float_scales(torch.float16)
        _encode_scales(plan)
    plan.bias = None if plan.bias is None else plan.cast("bias", plan.bias, [torch.float16])
    plan.options = {"out_features": plan.outputs, "shuffled": shuffled}


def _encode_scales(plan: Plan) -> None:
    """Find each group's maximum by trying every code for its largest scale. If none fits, round with 16."""
    scales = plan.scales.float()
    if scales.min() < 0:
        plan.refuse("its scales have no sign")
    peaks = scales.amax(0)

    maxima, pending = peaks.half(), torch.ones_like(peaks, dtype=torch.bool)
    for top, nudge in itertools.product(range(16, 0, -1), (0, -1, 1)):
        tried = ((peaks / top**2).half().view(torch.int16) + nudge).view(torch.float16) * 256
        exact = pending.clone()
        # A few outputs rule out nearly every wrong guess.
        for rows in (scales[:UNIT], scales):
            if exact.any():
                exact &= (decode_scale_codes(_nearest_codes(rows, tried), tried) == rows).all(0)
        maxima, pending = torch.where(exact, tried, maxima), pending & ~exact
        if not pending.any():
            break
    else:
        plan.lose("a group's scales are 16 fixed fractions of one maximum")
    plan.scales, plan.scale_maxima = _nearest_codes(scales, maxima), maxima


def _nearest_codes(scales: torch.Tensor, maxima: torch.Tensor) -> torch.Tensor:
    return (16 * (scales / maxima).nan_to_num().sqrt()).round().clamp(1, 16).to(torch.uint8)


def write(plan: Plan) -> dict[str, torch.Tensor]:
    weight, padding = plan.weight, -plan.outputs % UNIT
    assert plan.scale_maxima is not None
    parts = []
    for run in weight.runs:
        zeros = plan.scales.new_full((padding, run.inputs), run.scalar.default_zero)
        streams = torch.cat([repack.contiguous(run.codes.T), pack(zeros, run.scalar.bits).T], 1)
        parts.append(_shuffle(streams, run.scalar.bits, undo=False) if plan.options["shuffled"] else streams)
    order = torch.arange(plan.inputs, device=weight.device) if weight.order is None else weight.order
    return {
        "q_weight": torch.cat(parts),
        "q_scale": pack(torch.nn.functional.pad(plan.scales.T - 1, (0, padding), value=15), 4),
        "q_scale_max": plan.scale_maxima,
        "q_groups": torch.tensor(_group_entries(weight), dtype=torch.int16, device=weight.device).flatten(),
        "q_invperm": inverse_order(order).int(),
    }


def load_time_tensors(weight: QuantizedWeight) -> dict[str, torch.Tensor]:
    """What ExLlama's kernel reads: `q_weight` shuffled, `q_scale_max` divided, and `q_perm` and `q_group_map`."""
    tensors = weight.to_tensors("exl2", shuffled=True)
    groups = column_groups(weight.group_sizes, weight.device)
    ends = torch.tensor(weight.group_sizes, device=weight.device).cumsum(0)
    left = ends[groups] - torch.arange(len(groups), device=weight.device)
    return tensors | {
        "q_scale_max": (tensors["q_scale_max"].float() / 256).half(),
        "q_perm": inverse_order(tensors["q_invperm"]).int(),
        "q_group_map": torch.stack([groups, left], 1).flatten().short(),
    }


def _group_entries(weight: QuantizedWeight) -> list[tuple[int, int]]:
    """Each group's width and first packed row."""
    groups = [(run.scalar.bits, size) for run in weight.runs for size in run.group_sizes]
    starts = itertools.accumulate((width * size // 32 for width, size in groups), initial=0)
    return [(width, start) for (width, _), start in zip(groups, starts, strict=False)]


def _shuffled_position(code: int, bit: int, width: int) -> int:
    """Where ExLlama moves a bit of one of 32 codes. Even codes fill the low halves of the words and odd codes the
    high halves; those that are left over go, in pieces, to the spare bits on top of each half.
    """
    unit, pair, half = 0, code // 2, 16 * (code % 2)
    per_half, words = 16 // width, width
    if width == 6:
        (unit, pair), words = divmod(pair, 8), 3
    if pair < per_half * words:
        word, offset = pair // per_half, width * (pair % per_half) + bit
    elif width != 6:
        word, offset = bit, 15
    else:
        word, offset = (pair - 6, 12 + bit) if bit < 4 else (2, 2 * pair + bit - 4)
    return 32 * (unit * words + word) + half + offset


def _shuffle(streams: torch.Tensor, width: int, undo: bool) -> torch.Tensor:
    if width == 8:
        return streams
    # Bits that go from one word to another by the same distance move together.
    masks: dict[tuple[int, int, int], int] = {}
    for position in range(32 * width):
        ends = position, _shuffled_position(*divmod(position, width), width)
        (source, low), (target, high) = (divmod(end, 32) for end in (ends[::-1] if undo else ends))
        masks[source, target, high - low] = masks.get((source, target, high - low), 0) | repeated(1 << high, 32)
    units = streams.unflatten(0, (-1, width))
    out = units.new_zeros(units.shape)
    for (source, target, distance), mask in masks.items():
        moved = units[:, source] << distance if distance >= 0 else units[:, source] >> -distance
        out[:, target] |= moved.bitwise_and_(mask)
    return out.flatten(0, 1)
