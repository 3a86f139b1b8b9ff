"""A weight packed for one device, and the way back to the weight as it was stored."""

import importlib
from dataclasses import dataclass
from typing import Any, Protocol, cast

import torch

from .. import bits
from ..errors import InputError, WeightError
from ..state import codes_name, from_state, to_state
from ..weight import QuantizedWeight
from .segments import PLAIN, Granularity, Mode, Regrouping, Rows, Segmented, segment, times_power_of_two

BACK_ENDS = {"cpu": "sailfin.kernels.cpu", "cuda": "sailfin.kernels.cuda"}


class Layout(Protocol):
    """Describes a packed buffer, and runs it. Layouts with the same `repr` are interchangeable."""

    @property
    def outputs(self) -> int:
        """Of one expert, and before any gate."""

    @property
    def inputs(self) -> int: ...

    @property
    def mode(self) -> Mode: ...

    @property
    def experts(self) -> int:
        """0 for a plain matrix."""

    def multiply(self, buffer: torch.Tensor, x: torch.Tensor, out: torch.Tensor, rows: int) -> None:
        """x is [..., inputs] with any strides and `rows` > 0 rows; `out` is contiguous and shares no memory with x."""

    def multiply_experts(
        self,
        buffer: torch.Tensor,
        down: Any,
        down_buffer: torch.Tensor,
        x: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
        out: torch.Tensor,
    ) -> None:
        """Runs this gated stack and then `down`, a layout of the same back end, and overwrites `out` [M, H].

        All tensors are contiguous. x is [M, inputs] with M > 0; `ids` (int32 or int64) and `weights` (any of the three
        float types) are [M, top_k] with top_k > 0. An id outside the stack adds nothing, and ids may repeat.
        """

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
    rows: Rows
    exponents: torch.Tensor

    def restore(self, segmented: Segmented) -> QuantizedWeight:
        device = segmented.factors.device
        state = {name: tensor.to(device, copy=True) for name, tensor in self.kept.items()}
        tables = _tables(segmented, self.plans, self.rows, self.exponents)
        state |= {name: tables[name].to(dtype) for name, dtype in self.dropped.items()}
        for index, (plan, part) in enumerate(zip(self.plans, segmented.segments, strict=True)):
            state[codes_name(index)] = self.rows.collect(plan.collect_codes(part))
        return from_state({name: tensor.contiguous() for name, tensor in state.items()})


def pack(weight: QuantizedWeight, mode: Mode = PLAIN) -> tuple[Layout, torch.Tensor, Remainder]:
    """Pack for the device that the weight is on. Back ends must hold scales and zero points exactly."""
    if mode.gate and weight.shape[-2] % 2:
        raise WeightError(f"a gate takes its gate rows and then as many up rows, not {weight.shape[-2]} rows in all")
    kernels = back_end(weight.device)
    segmented, exponents = segment(weight, kernels.GRANULARITY, mode)
    layout, buffer = kernels.pack(segmented)

    plans = tuple(Regrouping.of(run, kernels.GRANULARITY) for run in weight.runs)
    rows, state = Rows.of(weight, kernels.GRANULARITY, mode), to_state(weight)
    for index in range(len(plans)):
        del state[codes_name(index)]
    tables = _tables(segmented, plans, rows, exponents)
    dropped = {name: state[name].dtype for name, table in tables.items() if _reproduces(table, state[name])}
    kept = {name: tensor.detach().to("cpu", copy=True) for name, tensor in state.items() if name not in dropped}
    return layout, buffer, Remainder(kept, dropped, plans, rows, exponents.cpu())


def _tables(
    segmented: Segmented, plans: tuple[Regrouping, ...], rows: Rows, exponents: torch.Tensor
) -> dict[str, torch.Tensor]:
    """float32 [..., N, G] scales and zero points, as far as the segments have them."""
    tables = {}
    for name in ("scales", "zeros"):
        per_piece = [getattr(part, name) for part in segmented.segments]
        if per_piece[0] is not None:
            tables[name] = torch.cat([p.collect_groups(t) for p, t in zip(plans, per_piece, strict=True)], 1)
    if "scales" in tables:
        tables["scales"] = times_power_of_two(tables["scales"], exponents.to(segmented.factors.device)[:, None])
    return {name: rows.collect(table) for name, table in tables.items()}


def _reproduces(table: torch.Tensor, stored: torch.Tensor) -> bool:
    return torch.equal(bits.reinterpret(table.to(stored.dtype), torch.uint8), bits.reinterpret(stored, torch.uint8))
