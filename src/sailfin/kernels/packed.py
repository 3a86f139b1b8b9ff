"""A weight packed for one device, and the way back to the weight as it was stored."""

import importlib
from dataclasses import dataclass
from typing import Protocol, cast

import torch

from .. import bits
from ..errors import InputError, WeightError
from ..state import codes_name, from_state, to_state
from ..weight import QuantizedWeight
from .segments import Granularity, Regrouping, Segmented, segment, times_power_of_two

BACK_ENDS = {"cpu": "sailfin.kernels.cpu", "cuda": "sailfin.kernels.cuda"}


class Layout(Protocol):
    """Describes a packed buffer, and runs it. Layouts with the same `repr` are interchangeable."""

    @property
    def outputs(self) -> int: ...

    @property
    def inputs(self) -> int: ...

    def multiply(self, buffer: torch.Tensor, x: torch.Tensor, out: torch.Tensor, rows: int) -> None:
        """x is [..., inputs] with any strides and `rows` > 0 rows; `out` is contiguous and shares no memory with x."""

    def unpack(self, buffer: torch.Tensor) -> Segmented:
        """What was packed. Codes come back exactly."""


class BackEnd(Protocol):
    GRANULARITY: Granularity

    def pack(self, segmented: Segmented) -> tuple[Layout, torch.Tensor]:
        """Everything that the kernels read, as one new flat uint8 tensor on the weight's device."""


def back_end(device: torch.device) -> BackEnd:
    if device.type not in BACK_ENDS:
        raise InputError(f"Sailfin has kernels for {' and '.join(BACK_ENDS)}, not for {device.type}")
    return cast(BackEnd, importlib.import_module(BACK_ENDS[device.type]))


@dataclass(frozen=True, eq=False)
class Remainder:
    """The part of a weight's state that its packed buffer does not hold exactly. It is small, and stays on the host."""

    kept: dict[str, torch.Tensor]
    dropped: dict[str, torch.dtype]
    plans: tuple[Regrouping, ...]
    exponents: torch.Tensor

    def restore(self, segmented: Segmented) -> QuantizedWeight:
        device = segmented.factors.device
        state = {name: tensor.to(device, copy=True) for name, tensor in self.kept.items()}
        tables = _tables(segmented, self.plans, self.exponents)
        state |= {name: tables[name].to(dtype) for name, dtype in self.dropped.items()}
        for index, (plan, part) in enumerate(zip(self.plans, segmented.segments, strict=True)):
            state[codes_name(index)] = plan.collect_codes(part)
        return from_state({name: tensor.contiguous() for name, tensor in state.items()})


def pack(weight: QuantizedWeight) -> tuple[Layout, torch.Tensor, Remainder]:
    """Pack for the device that the weight is on. Back ends must hold scales and zero points exactly."""
    if len(weight.shape) != 2:
        raise WeightError(f"a linear layer takes one [N, K] matrix, not a stack of shape {weight.shape}")
    kernels = back_end(weight.device)
    segmented, exponents = segment(weight, kernels.GRANULARITY)
    layout, buffer = kernels.pack(segmented)

    plans = tuple(Regrouping.of(run, kernels.GRANULARITY) for run in weight.runs)
    state = to_state(weight)
    for index in range(len(plans)):
        del state[codes_name(index)]
    tables = _tables(segmented, plans, exponents)
    dropped = {name: state[name].dtype for name, table in tables.items() if _reproduces(table, state[name])}
    kept = {name: tensor.detach().to("cpu", copy=True) for name, tensor in state.items() if name not in dropped}
    return layout, buffer, Remainder(kept, dropped, plans, exponents.cpu())


def _tables(segmented: Segmented, plans: tuple[Regrouping, ...], exponents: torch.Tensor) -> dict[str, torch.Tensor]:
    """float32 [N, G] scales and zero points, as far as the segments have them."""
    tables = {}
    for name in ("scales", "zeros"):
        per_piece = [getattr(part, name) for part in segmented.segments]
        if per_piece[0] is not None:
            tables[name] = torch.cat([p.collect_groups(t) for p, t in zip(plans, per_piece, strict=True)], 1)
    if "scales" in tables:
        tables["scales"] = times_power_of_two(tables["scales"], exponents.to(segmented.factors.device)[:, None])
    return tables


def _reproduces(table: torch.Tensor, stored: torch.Tensor) -> bool:
    return torch.equal(bits.reinterpret(table.to(stored.dtype), torch.uint8), bits.reinterpret(stored, torch.uint8))
