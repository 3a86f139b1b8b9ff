"""Any QuantizedWeight in the regular form that kernels pack: equal groups, padded runs, normalised scales."""

import itertools
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F

from .. import bits, repack
from ..errors import InputError
from ..gates import Gate
from ..scalars import Scalar
from ..weight import QuantizedWeight, Run

# Each output's largest possible weight lands just under 2^15: the most range that float16 gives without overflow.
TOP_EXPONENT = 15
SMALLEST_NORMAL_HALF = 2.0**-14
ACTIVATIONS = ("fp8", "int8")


@dataclass(frozen=True)
class Mode:
    """How a packed weight is run."""

    gate: Gate | None = None  # row 2i is gate i and row 2i + 1 is up i; applied in float32, after factor and bias
    activations: str | None = None  # the 8-bit type that each row of x is rounded to
    batch_invariant: bool = False  # a row's bits do not depend on the rest of the batch

    def __post_init__(self) -> None:
        if self.activations is not None and self.activations not in ACTIVATIONS:
            raise InputError(f"activations must be {' or '.join(ACTIVATIONS)}, not {self.activations!r}")
        if self.activations and self.batch_invariant:
            raise InputError("8-bit activations cannot be combined with batch_invariant")

    def width(self, outputs: int) -> int:
        """The columns of a call's result."""
        return outputs if self.gate is None else outputs // 2


PLAIN = Mode()


@dataclass(frozen=True)
class Granularity:
    """What a back end can run."""

    step: int  # a segment's inputs are a multiple of this; so is any group size outside `small_groups`
    small_groups: tuple[int, ...]  # divisors of `step`
    rows: int = 16  # each expert of a stack starts at a multiple of this


@dataclass(frozen=True, eq=False)
class Segment:
    """A run in groups of one size; the last may be short. Padding columns meet zeros in x."""

    scalar: Scalar
    inputs: int
    group_size: int
    codes: torch.Tensor  # int32 [N, inputs * bits / 32]: a bit stream along each row
    scales: torch.Tensor | None  # float32 [N, groups]; None where `factors` holds each output's only scale
    zeros: torch.Tensor | None  # float32 [N, groups]; None for the type's default
    float_zeros: bool

    @property
    def groups(self) -> int:
        return bits.ceil_div(self.inputs, self.group_size)

    def cut(self, rows: slice | torch.Tensor) -> "Segment":
        scales, zeros = (None if table is None else table[rows] for table in (self.scales, self.zeros))
        return replace(self, codes=self.codes[rows], scales=scales, zeros=zeros)

    def dequantize(self, rows: slice = slice(None)) -> torch.Tensor:
        # Whole groups need no index from the host, which a CUDA graph could not capture.
        missing_words = bits.word_count(-self.inputs % self.group_size, self.scalar.bits)
        run = Run(self.scalar, F.pad(self.codes[rows], (0, missing_words)), (self.group_size,) * self.groups)
        scales = torch.ones_like(run.codes[:, :1], dtype=torch.float32) if self.scales is None else self.scales[rows]
        return run.dequantize(scales, None if self.zeros is None else self.zeros[rows])[:, : self.inputs]


@dataclass(frozen=True, eq=False)
class Segmented:
    """`y = (x[:, gather] @ segments.T) * factors + bias`.

    A stack is flat: each tensor has `pitch` rows for each expert. Padding rows are finite, with factor and bias 0.
    """

    inputs: int
    segments: tuple[Segment, ...]
    # int32 [width], or [experts, width] where their orders differ: each column's input, or -1 for a zero.
    gather: torch.Tensor | None  # None if x only gains trailing zeros
    factors: torch.Tensor  # float32 [N]
    bias: torch.Tensor | None  # float32 [N]
    mode: Mode = PLAIN
    experts: int = 0  # 0: a plain matrix
    padding: int = 0  # rows after each expert

    @property
    def pitch(self) -> int:
        return len(self.factors) // max(self.experts, 1)

    @property
    def outputs(self) -> int:
        """Of one expert, and before any gate."""
        return self.pitch - self.padding

    def expert(self, index: int) -> "Segmented":
        """One expert of a stack as a plain matrix, in the same memory."""
        rows = slice(index * self.pitch, index * self.pitch + self.outputs)
        gather = self.gather[index] if self.gather is not None and self.gather.ndim == 2 else self.gather
        segments, bias = tuple(part.cut(rows) for part in self.segments), None if self.bias is None else self.bias[rows]
        return Segmented(self.inputs, segments, gather, self.factors[rows], bias, self.mode)

    def dequantize(self, rows: slice = slice(None)) -> torch.Tensor:
        """These outputs' float32 weights, in the order of the inputs. A stack gives them through `expert`."""
        dense = torch.cat([segment.dequantize(rows) for segment in self.segments], 1)
        if self.gather is None:
            return dense[:, : self.inputs] * self.factors[rows, None]
        return dense[:, self.gather.argsort()[-self.inputs :]] * self.factors[rows, None]


@dataclass(frozen=True)
class Rows:
    """How a weight's outputs become packed rows: gates beside their ups, and padded experts one after another."""

    experts: int
    outputs: int
    padding: int
    paired: bool

    @classmethod
    def of(cls, weight: QuantizedWeight, granularity: Granularity, mode: Mode) -> "Rows":
        experts, outputs = weight.shape[0] if len(weight.shape) == 3 else 0, weight.shape[-2]
        return cls(experts, outputs, -outputs % granularity.rows if experts else 0, mode.gate is not None)

    def spread(self, table: torch.Tensor) -> torch.Tensor:
        """[..., N, any] -> [rows, any]."""
        if self.paired:
            table = table.unflatten(-2, (2, -1)).transpose(-3, -2).flatten(-3, -2)
        return bits.pad(table, self.outputs + self.padding, table.shape[-1]).flatten(0, -2)

    def spread_codes(self, codes: torch.Tensor) -> torch.Tensor:
        return self.spread(repack.contiguous(codes)) if self.experts or self.paired else codes

    def collect(self, table: torch.Tensor) -> torch.Tensor:
        if self.experts:
            table = table.unflatten(0, (self.experts, -1))[:, : self.outputs]
        return table.unflatten(-2, (-1, 2)).transpose(-3, -2).flatten(-3, -2) if self.paired else table


@dataclass(frozen=True)
class Regrouping:
    """How one run's groups are cut into pieces of one size, each padded to that size."""

    sizes: tuple[int, ...]
    piece: int
    step: int

    @classmethod
    def of(cls, run: Run, granularity: Granularity) -> "Regrouping":
        sizes, step = run.group_sizes, granularity.step
        if len(sizes) == 1:
            return cls(sizes, bits.round_up(run.inputs, step), step)
        pieces = {*granularity.small_groups, step, bits.round_up(max(sizes), step)}
        options = [cls(sizes, piece, step) for piece in sorted(pieces, reverse=True)]
        # Padding inside a run costs a gather of x, so it comes last; then the fewest bits, at 16 for a scale.
        return min(options, key=lambda o: (o.has_gaps, o.inputs * run.scalar.bits + 16 * sum(o.counts)))

    @property
    def counts(self) -> list[int]:
        return [bits.ceil_div(size, self.piece) for size in self.sizes]

    @property
    def has_gaps(self) -> bool:
        return any(size % self.piece for size in self.sizes[:-1])

    @property
    def inputs(self) -> int:
        return bits.round_up(sum(self.counts[:-1]) * self.piece + self.sizes[-1], self.step)

    def first_pieces(self) -> torch.Tensor:
        return torch.tensor([0, *itertools.accumulate(self.counts[:-1])])

    def columns(self) -> torch.Tensor:
        """Where each of the run's columns goes."""
        starts = torch.tensor([0, *itertools.accumulate(self.sizes[:-1])])
        shifts = self.first_pieces() * self.piece - starts
        return torch.arange(sum(self.sizes)) + shifts.repeat_interleave(torch.tensor(self.sizes))

    def spread_codes(self, run: Run) -> torch.Tensor:
        if self.inputs == run.inputs:
            return run.codes
        columns, width = self.columns() if self.has_gaps else slice(run.inputs), run.scalar.bits
        words = run.codes.new_empty(len(run.codes), bits.word_count(self.inputs, width))
        for rows in bits.slabs(len(words), self.inputs, words.device):
            codes = words.new_full((len(words[rows]), self.inputs), run.scalar.default_zero, dtype=torch.uint8)
            codes[:, columns] = bits.unpack(run.codes[rows], width, run.inputs)
            words[rows] = bits.pack(codes, width)
        return words

    def collect_codes(self, segment: Segment) -> torch.Tensor:
        inputs, width = sum(self.sizes), segment.scalar.bits
        if self.inputs == inputs:
            return segment.codes
        if not self.has_gaps:
            return bits.first(segment.codes, width, inputs)
        return repack.take_columns(segment.codes, width, self.columns().to(segment.codes.device))

    def spread_groups(self, per_group: torch.Tensor | None) -> torch.Tensor | None:
        if per_group is None:
            return None
        per_piece = per_group[:, torch.repeat_interleave(torch.tensor(self.counts))]
        return F.pad(per_piece, (0, bits.ceil_div(self.inputs, self.piece) - sum(self.counts)))

    def collect_groups(self, per_piece: torch.Tensor) -> torch.Tensor:
        return per_piece[:, self.first_pieces().clamp(max=per_piece.shape[1] - 1)]


def times_power_of_two(values: torch.Tensor, exponents: torch.Tensor) -> torch.Tensor:
    """Exact wherever the result fits: the power is built from its bits, in float64."""
    return (values.double() * (exponents.long() + 1023 << 52).view(torch.float64)).to(values.dtype)


def segment(weight: QuantizedWeight, granularity: Granularity, mode: Mode = PLAIN) -> tuple[Segmented, torch.Tensor]:
    """Returns the regular form, and for each row the power of two that moved from its scales to its factor."""
    plans, rows = [Regrouping.of(run, granularity) for run in weight.runs], Rows.of(weight, granularity, mode)
    float_zeros = weight.zeros is not None and weight.zeros.is_floating_point()
    runs = [replace(run, codes=rows.spread_codes(run.codes)) for run in weight.runs]
    scales, zeros = rows.spread(weight.group_scales()), weight.group_zeros()
    zeros = None if zeros is None else rows.spread(zeros)
    folded = scales.shape[1] == 1 and not float_zeros
    parts = zip(runs, plans, weight.by_run(None if folded else scales), weight.by_run(zeros), strict=True)
    segments = [
        Segment(r.scalar, p.inputs, p.piece, p.spread_codes(r), p.spread_groups(s), p.spread_groups(z), float_zeros)
        for r, p, s, z in parts
    ]
    peaks = torch.stack([_peak_weights(segment) for segment in segments]).amax(0)
    exponents = torch.zeros_like(peaks, dtype=torch.int16) if folded else (peaks.frexp()[1] - TOP_EXPONENT).short()
    factors = scales.double() if folded else times_power_of_two(torch.ones_like(peaks), exponents)[:, None]
    segmented = Segmented(
        inputs=weight.shape[-1],
        segments=tuple(_normalise(segment, exponents) for segment in segments),
        gather=_gather(weight, plans),
        factors=rows.spread(weight.apply_outer_scale(rows.collect(factors)))[:, 0].float(),
        bias=None if weight.bias is None else rows.spread(weight.bias[..., None])[:, 0].float(),
        mode=mode,
        experts=rows.experts,
        padding=rows.padding,
    )
    return segmented, exponents


def _peak_weights(segment: Segment) -> torch.Tensor:
    """float64 [N]: the largest magnitude that any code could have in each output."""
    scalar = segment.scalar
    if segment.scales is None:
        return torch.ones(len(segment.codes), dtype=torch.float64, device=segment.codes.device)
    magnitudes = segment.scales.abs().double()
    if segment.zeros is None:
        return magnitudes.amax(1) * (scalar.default_zero or scalar.largest)
    reach = torch.maximum(segment.zeros, scalar.largest - segment.zeros).clamp(min=1)
    return (magnitudes * reach).amax(1)


def _normalise(segment: Segment, exponents: torch.Tensor) -> Segment:
    if segment.scales is None:
        return segment
    scales = times_power_of_two(segment.scales, -exponents[:, None])
    tiny = (scales != 0) & (scales.abs() < SMALLEST_NORMAL_HALF)
    suspects = tiny.any(1).nonzero()[:, 0]
    for slab in bits.slabs(len(suspects), segment.inputs, scales.device):
        # Quantizers give an all-zero group their smallest scale, which must not pass for a wide range.
        rows = suspects[slab]
        values = replace(segment.cut(rows), scales=tiny[rows].float()).dequantize()
        values = F.pad(values, (0, -segment.inputs % segment.group_size)).unflatten(1, (-1, segment.group_size))
        scales[rows] = scales[rows].masked_fill(tiny[rows] & ~values.any(2), 0)
    return replace(segment, scales=scales)


def _gather(weight: QuantizedWeight, plans: list[Regrouping]) -> torch.Tensor | None:
    starts = itertools.accumulate((plan.inputs for plan in plans), initial=0)
    columns = torch.cat([start + plan.columns() for start, plan in zip(starts, plans, strict=False)])
    order = torch.arange(weight.shape[-1], dtype=torch.int32) if weight.order is None else weight.order.cpu()
    if order.ndim == 2 and (order == order[0]).all():
        order = order[0]
    if torch.equal(columns, order.long()):
        return None
    gather = torch.full((*order.shape[:-1], sum(plan.inputs for plan in plans)), -1, dtype=torch.int32)
    gather[..., columns] = order
    return gather.to(weight.device)
