"""transformers' stacks of experts on `Experts`, from the matrices that checkpoints store and back to them."""

import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ...errors import WeightError
from ...gates import Gate, recognise
from ...nn.experts import Experts
from ...slicing import concat, deinterleave, interleave, stack, unstack
from ...state import from_state, to_state
from ...weight import QuantizedWeight
from .adapters import refuse_strays

# The matrices of each projection ("first" or "down") and slot (gate and up, if apart): one stack, or every expert's.
Parts = dict[tuple[str, int], list[QuantizedWeight]]
_LOOPED_KEY = re.compile(r"(first|down)\.(\d+)\.(\d)\.(\w+)")
_OWN_KEY = re.compile(rf"(gate_up|down)\.\w+|{_LOOPED_KEY.pattern}")


class Form(NamedTuple):
    """How a matrix was stored, in the respects that joining it to others can change."""

    stacked: bool
    block_rows: int
    has_zeros: bool

    @classmethod
    def of(cls, weight: QuantizedWeight) -> "Form":
        return cls(len(weight.shape) == 3, weight.block_rows, weight.zeros is not None)

    def restore(self, weight: QuantizedWeight) -> QuantizedWeight:
        """As far as that changes no weight: the layer may have been given others since."""
        changes: dict[str, Any] = {}
        zeros, outer = weight.zeros, weight.outer_scale
        if zeros is not None and not self.has_zeros and (zeros == replace(weight, zeros=None).explicit_zeros()).all():
            changes["zeros"] = zeros = None
        if outer is not None and (outer == outer[..., :1]).all():
            changes["outer_scale"] = outer[..., :1]
        if weight.block_rows == 1 < self.block_rows:
            blocks: dict = {"scales": weight.scales[..., :: self.block_rows, :], "block_rows": self.block_rows}
            blocks["zeros"] = None if zeros is None else zeros[..., :: self.block_rows, :]
            blocked = replace(weight, **blocks)
            same_zeros = zeros is None or torch.equal(blocked.per_output(blocks["zeros"]), zeros)
            if same_zeros and torch.equal(blocked.group_scales(), weight.group_scales()):
                changes |= blocks
        return replace(weight, **changes) if changes else weight


class ModelExperts(Experts):
    """`interleaved` says that the checkpoint stores each gate row beside its up row."""

    def __init__(self, parts: Parts, gate: Gate, interleaved: bool, device: torch.device) -> None:
        super().__init__(*join(parts, interleaved, device), gate)
        self.interleaved, self._forms = interleaved, {key: list(map(Form.of, each)) for key, each in parts.items()}

    def stored(self) -> Parts:
        """The matrices as the checkpoint parts them, on the host."""
        first, down = self.export()
        if self.interleaved:
            first = interleave(first)
        parts = {}
        for (projection, slot), forms in self._forms.items():
            whole = (down if projection == "down" else first.shard(1, slot, len(self._forms) - 1)).to("cpu")
            matrices = [whole] if forms[0].stacked else unstack(whole)
            parts[projection, slot] = [form.restore(matrix) for form, matrix in zip(forms, matrices, strict=True)]
        return parts

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        """Also takes the state of a `LoopedExperts`."""
        keys = [key for key in state_dict if key.startswith(prefix)]
        refuse_strays(key for key in keys if not _OWN_KEY.fullmatch(key, len(prefix)))
        try:
            parts = _pop_looped_state(state_dict, prefix)
            weights = join(parts, self.interleaved, None) if parts else ()
        except WeightError as error:
            raise WeightError(f"{prefix.rstrip('.') or 'Experts'}: {error}") from error
        for name, weight in zip(("gate_up", "down"), weights, strict=False):
            state_dict.update({f"{prefix}{name}.{key}": tensor for key, tensor in to_state(weight).items()})
        super()._load_from_state_dict(state_dict, prefix, *arguments)


def gate_of(original: Any) -> tuple[Gate, bool] | None:
    """The gate that a stack of transformers applies, and whether it interleaves the gate and up rows."""
    if not original.has_gate or any(child.state_dict() for child in original.children()):
        return None
    layouts = {
        False: lambda g, u: original._apply_gate(torch.cat([g, u], -1)),
        True: lambda g, u: original._apply_gate(torch.stack([g, u], -1).flatten(-2)),
    }
    for interleaved, function in layouts.items():
        with suppress(RuntimeError, ValueError):  # A function that needs its true width is no Gate.
            if gate := recognise(function):
                return gate, interleaved
    return None


def can_join(parts: Parts) -> bool:
    """Whether the matrices fit two stacks, from which each can be saved as it was stored."""
    if not all(isinstance(matrix, QuantizedWeight) for each in parts.values() for matrix in each):
        return False
    for projection in ("first", "down"):
        slots = [each for (name, _), each in parts.items() if name == projection]
        if len({_encoding(weight) for each in slots for weight in each}) > 1:
            return False
        if any(not _share_columns(*expert) for expert in zip(*slots, strict=True)):
            return False
    return True


def join(parts: Parts, interleaved: bool, device: torch.device | None) -> tuple[QuantizedWeight, QuantizedWeight]:
    slots = defaultdict(list)
    for (projection, _), part in sorted(parts.items(), key=lambda item: item[0]):
        whole = part[0] if len(part[0].shape) == 3 else stack(part)
        slots[projection].append(whole if device is None else whole.to(device))
    if slots.keys() != {"first", "down"}:
        raise WeightError("a stack of experts needs both of its projections")
    first = concat(slots["first"])
    return deinterleave(first) if interleaved else first, concat(slots["down"])


def _encoding(weight: QuantizedWeight) -> tuple:
    """Readers drop zero points that all have the default value, and writers put them back, so those may differ."""
    float_zeros = weight.zeros is not None and weight.zeros.is_floating_point() and weight.zeros.dtype
    tensors = [(name, t.dtype, t.shape) for name, t in weight.side_tensors().items() if name not in ("zeros", "order")]
    runs = [(run.scalar, run.group_sizes) for run in weight.runs]
    return weight.block_rows, weight.outer_divides, float_zeros, *runs, *tensors


def _share_columns(first: QuantizedWeight, *others: QuantizedWeight) -> bool:
    pairs = [(getattr(first, name), getattr(other, name)) for other in others for name in ("order", "scale_maxima")]
    return all(a is b or (a is not None and b is not None and torch.equal(a, b)) for a, b in pairs)


def _pop_looped_state(state: dict[str, torch.Tensor], prefix: str) -> Parts:
    layers: dict[tuple[str, int], dict[int, dict]] = defaultdict(lambda: defaultdict(dict))
    for key in [key for key in state if key.startswith(prefix)]:
        if match := _LOOPED_KEY.fullmatch(key, len(prefix)):
            layers[match[1], int(match[3])][int(match[2])][match[4]] = state.pop(key)
    return {key: [from_state(experts[index]) for index in range(len(experts))] for key, experts in layers.items()}
