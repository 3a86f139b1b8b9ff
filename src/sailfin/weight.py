"""The one meaning of a quantized matrix, whatever its format or device."""

import math
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

import torch

from . import bits, repack, triton_guard
from .errors import WeightError
from .scalars import Scalar

FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
SCALE_DTYPES = (*FLOAT_DTYPES, torch.float8_e4m3fn, torch.float8_e8m0fnu)
SMALLEST_COMPILED = 1 << 20  # weights; below this, a GPU dequantizes in torch about as fast as it launches
TENSOR_FIELDS = ("scales", "scale_maxima", "zeros", "order", "outer_scale", "bias")


def split_into_groups(inputs: int, group_size: int) -> tuple[int, ...]:
    """The sizes of equal groups with a short last one. A `group_size` of -1 is one group."""
    if not isinstance(group_size, Integral) or isinstance(group_size, bool) or (group_size < 1 and group_size != -1):
        raise WeightError(f"group_size must be a positive integer or -1, not {group_size!r}")
    group_size = inputs if group_size == -1 else int(group_size)
    whole, rest = divmod(inputs, group_size)
    return (group_size,) * whole + (rest,) * bool(rest)


def column_groups(group_sizes: tuple[int, ...], device: torch.device) -> torch.Tensor:
    """The group of each stored column."""
    return torch.repeat_interleave(torch.tensor(group_sizes, device=device), output_size=sum(group_sizes))


def inverse_order(order: torch.Tensor) -> torch.Tensor:
    """int64 [..., K]: the stored column of each input."""
    natural = torch.arange(order.shape[-1], device=order.device).expand_as(order)
    return natural.new_empty(order.shape).scatter_(-1, order.long(), natural)


def unless_natural(order: torch.Tensor) -> torch.Tensor | None:
    """`order` as a weight holds it."""
    return None if (order == torch.arange(order.shape[-1], device=order.device)).all() else order.int()


def all_finite(tensor: torch.Tensor) -> bool:
    return all(math.isfinite(bound) for bound in tensor.detach().aminmax())


def decode_scale_codes(codes: torch.Tensor, maxima: torch.Tensor) -> torch.Tensor:
    """EXL2 defines its scales by these two float16 roundings."""
    unit = (maxima.float() / 256).half().float()
    return (codes.float().square() * unit[..., None, :]).half().float()


@dataclass(frozen=True, eq=False)
class Run:
    """Consecutive stored columns of one number type."""

    scalar: Scalar
    codes: torch.Tensor  # int32 [..., N, words] with any strides: a bit stream along each row
    group_sizes: tuple[int, ...]  # unequal, or 0, after a cut through scattered groups

    @property
    def inputs(self) -> int:
        return sum(self.group_sizes)

    @property
    def group_size(self) -> int | None:
        """The size of every group but a short last one, or None if there is no such size."""
        size = self.group_sizes[0]
        return size if size and self.group_sizes == split_into_groups(self.inputs, size) else None

    def unpacked(self) -> torch.Tensor:
        """uint8 [..., N, inputs]."""
        return bits.unpack(self.codes, self.scalar.bits, self.inputs)

    def dequantize(self, scales: torch.Tensor, zeros: torch.Tensor | None) -> torch.Tensor:
        """float32 [..., N, inputs], from this run's float32 [..., N, groups] scales and zero points."""
        values = self.scalar.decode(self.unpacked())
        groups: Any
        if len(set(self.group_sizes)) == 1:
            values, groups = values.unflatten(-1, (len(self.group_sizes), -1)), None
        else:
            groups = column_groups(self.group_sizes, values.device)
        values -= self.scalar.default_zero if zeros is None else zeros[..., groups]
        return values.mul_(scales[..., groups]).flatten(self.codes.ndim - 1)


@dataclass(frozen=True, eq=False, repr=False)
class QuantizedWeight:
    """`W[n, order[j]] = (value(code[n, j]) - zero[n, group(j)]) * scale[n, group(j)] * outer_scale[n]`.

    Every tensor keeps the encoding it was stored in, so that formats convert exactly. All start with the expert
    axis, if there is one; experts that share an `order` may leave it out. G counts the groups of all runs.
    """

    runs: tuple[Run, ...]
    scales: torch.Tensor  # [ceil(N / block_rows), G], one of SCALE_DTYPES; uint8 with `scale_maxima`
    zeros: torch.Tensor | None = None  # shaped as `scales`: uint8, or a float type
    order: torch.Tensor | None = None  # int32 [K]: the input that each stored column multiplies
    outer_scale: torch.Tensor | None = None  # float32 [1] or [N]
    bias: torch.Tensor | None = None  # [N]
    block_rows: int = 1  # outputs that share a row of `scales`
    outer_divides: bool = False
    scale_maxima: torch.Tensor | None = None  # float16 [G]: a code c in `scales`, 1 to 16, means c^2 / 256 of this
    shape: tuple[int, ...] = field(init=False)

    def __post_init__(self) -> None:
        if not self.runs or self.runs[0].codes.ndim not in (2, 3):
            raise WeightError("a weight needs codes of shape [N, words] or [experts, N, words]")
        object.__setattr__(self, "shape", (*self.runs[0].codes.shape[:-1], sum(run.inputs for run in self.runs)))
        self._check_shapes()
        self._check_values()

    def __repr__(self) -> str:
        types = "+".join(run.scalar.name for run in self.runs)
        return f"QuantizedWeight({types}, shape={self.shape}, groups={self.scales.shape[-1]}, device={self.device})"

    @property
    def device(self) -> torch.device:
        return self.scales.device

    @property
    def nbytes(self) -> int:
        tensors = [run.codes for run in self.runs] + list(self.side_tensors().values())
        return sum(tensor.nbytes for tensor in tensors)

    def to(self, device: torch.device | str) -> "QuantizedWeight":
        runs = tuple(replace(run, codes=run.codes.to(device)) for run in self.runs)
        moved: dict = {name: tensor.to(device) for name, tensor in self.side_tensors().items()}
        return replace(self, runs=runs, **moved)

    def to_tensors(self, format: str, lossy: bool = False, **options: Any) -> dict[str, torch.Tensor]:
        """This weight in a format: exactly, or ConversionError says why not. `lossy` allows rounding the scales."""
        from .formats import plan

        return plan(self, format, lossy, **options).tensors()

    def shard(self, dim: int, rank: int, world_size: int) -> "QuantizedWeight":
        """One of `world_size` equal parts along an axis of `shape`. Of the parts of the inputs, rank 0 has the bias."""
        from .slicing import shard

        return shard(self, dim, rank, world_size)

    @property
    def group_sizes(self) -> tuple[int, ...]:
        return tuple(size for run in self.runs for size in run.group_sizes)

    def group_scales(self) -> torch.Tensor:
        """float32 [..., N, G], without the outer scale."""
        return self.per_output(self.decoded_scales())

    def group_zeros(self) -> torch.Tensor | None:
        """float32 [..., N, G], or None if each run has its type's default zero point."""
        return None if self.zeros is None else self.per_output(self.zeros.float())

    def by_run(self, per_group: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        """Each run's columns of a [..., G] tensor."""
        if per_group is None:
            return (None,) * len(self.runs)
        return per_group.split([len(run.group_sizes) for run in self.runs], -1)

    def apply_outer_scale(self, values: torch.Tensor) -> torch.Tensor:
        """Multiply or divide [..., N, any] by the outer scale."""
        if self.outer_scale is None:
            return values
        outer = self.outer_scale[..., None]
        return values / outer if self.outer_divides else values * outer

    def reciprocal_outer_scale(self) -> tuple[torch.Tensor, bool]:
        """The outer scale turned from a divisor to a multiplier or back, and whether that changes no weight."""
        assert self.outer_scale is not None
        outer = self.outer_scale.unique()
        turned = 1 / outer
        exact = bool((outer.frexp()[0].abs() == 0.5).all()) and all_finite(turned)
        if not exact and all(run.scalar.is_float for run in self.runs) and self.scales.dtype.itemsize == 1:
            # Few enough products exist to try them all.
            codes = torch.cat([run.scalar.decode(torch.arange(1 << run.scalar.bits)) for run in self.runs])
            products = (codes.nan_to_num().to(self.device)[:, None] * self.decoded_scales().unique()).unique()
            pairs = zip(outer, turned, strict=True) if self.outer_divides else zip(turned, outer, strict=True)
            exact = all(torch.equal(products / divisor, products * multiplier) for divisor, multiplier in pairs)
        return 1 / self.outer_scale, exact

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """The dense matrix, computed in float32 and then rounded to `dtype`."""
        if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
            raise WeightError(f"dequantize needs a floating-point dtype, not {dtype!r}")
        dense = torch.empty(self.shape, dtype=dtype, device=self.device)
        worth_compiling = dtype in FLOAT_DTYPES and dense.numel() >= SMALLEST_COMPILED
        one_order = self.order is None or self.order.ndim == 1
        if not (worth_compiling and one_order and triton_guard.attempt("dequantize_gpu", "dequantize", self, dense)):
            self._dequantize_slabs(dense)
        return dense

    def _dequantize_slabs(self, dense: torch.Tensor) -> None:
        scales, zeros = self.group_scales(), self.group_zeros()
        outer = None if self.outer_scale is None else self.outer_scale.expand(self.shape[:-1])[..., None]
        positions = None if self.order is None else inverse_order(self.order)[..., None, :]
        runs = [replace(run, codes=repack.contiguous(run.codes)) for run in self.runs]
        for rows in bits.slabs(self.shape[-2], dense[..., 0, :].numel(), self.device):
            tables = (self.by_run(None if table is None else table[..., rows, :]) for table in (scales, zeros))
            parts = zip(runs, *tables, strict=True)
            columns = [replace(run, codes=run.codes[..., rows, :]).dequantize(s, z) for run, s, z in parts]
            values = torch.cat(columns, -1) if len(columns) > 1 else columns[0]
            if outer is not None:
                values = (values.div_ if self.outer_divides else values.mul_)(outer[..., rows, :])
            dense[..., rows, :] = values if positions is None else values.gather(-1, positions.expand(values.shape))

    def explicit_zeros(self) -> torch.Tensor:
        """`zeros`, or the default ones as uint8."""
        if self.zeros is not None:
            return self.zeros
        defaults = [run.scalar.default_zero for run in self.runs for _ in run.group_sizes]
        return torch.tensor(defaults, dtype=torch.uint8, device=self.device).expand(self.scales.shape)

    def plain_scales(self) -> torch.Tensor:
        """`scales`, with EXL2's codes turned into the float16 numbers that they stand for."""
        return self.scales if self.scale_maxima is None else self.decoded_scales().half()

    def side_tensors(self) -> dict[str, torch.Tensor]:
        """Every tensor but the codes, by field name."""
        return {name: tensor for name in TENSOR_FIELDS if (tensor := getattr(self, name)) is not None}

    def decoded_scales(self) -> torch.Tensor:
        """float32, shaped as `scales`."""
        return self.scales.float() if self.scale_maxima is None else decode_scale_codes(self.scales, self.scale_maxima)

    def per_output(self, blocks: torch.Tensor) -> torch.Tensor:
        """A table shaped as `scales`, with a row for each output."""
        if self.block_rows == 1:
            return blocks
        return blocks.index_select(-2, torch.arange(self.shape[-2], device=self.device) // self.block_rows)

    def _check_shapes(self) -> None:
        *experts, outputs, inputs = self.shape
        if 0 in self.shape or self.block_rows < 1 or any(min(r.group_sizes, default=-1) < 0 for r in self.runs):
            raise WeightError(f"a weight needs positive sizes, not {self.shape} in blocks of {self.block_rows} rows")
        groups = sum(len(run.group_sizes) for run in self.runs)
        table = (*experts, bits.ceil_div(outputs, self.block_rows), groups)
        for run in self.runs:
            if run.inputs == 0:
                raise WeightError(f"the {run.scalar.name} run has no inputs")
            words = bits.word_count(run.inputs, run.scalar.bits)
            self._expect("codes", run.codes, (torch.int32,), (*experts, outputs, words))
        self._expect("scales", self.scales, SCALE_DTYPES if self.scale_maxima is None else (torch.uint8,), table)
        self._expect("scale_maxima", self.scale_maxima, (torch.float16,), (*experts, groups))
        self._expect("zeros", self.zeros, (torch.uint8, *FLOAT_DTYPES), table)
        self._expect("order", self.order, (torch.int32,), (inputs,), (*experts, inputs))
        self._expect("outer_scale", self.outer_scale, (torch.float32,), (*experts, 1), (*experts, outputs))
        self._expect("bias", self.bias, FLOAT_DTYPES, (*experts, outputs))

    def _expect(
        self, name: str, tensor: torch.Tensor | None, dtypes: tuple[torch.dtype, ...], *shapes: tuple[int, ...]
    ) -> None:
        if tensor is None:
            return
        if not isinstance(tensor, torch.Tensor):
            raise WeightError(f"{name} must be a tensor, not {type(tensor).__name__}")
        if tensor.dtype not in dtypes:
            raise WeightError(f"{name} must be {' or '.join(map(str, dtypes))}, not {tensor.dtype}")
        if tuple(tensor.shape) not in shapes:
            wanted = " or ".join(map(str, dict.fromkeys(shapes)))
            raise WeightError(f"{name} has shape {tuple(tensor.shape)}, but a {self.shape} weight needs {wanted}")
        if tensor.device != self.device:
            raise WeightError(f"{name} is on {tensor.device}, but the scales are on {self.device}")

    def _check_values(self) -> None:
        outer = self.outer_scale
        floats = {"scales": self.decoded_scales(), "zeros": self.zeros, "outer_scale": outer, "bias": self.bias}
        for name, tensor in floats.items():
            if tensor is not None and tensor.is_floating_point() and not all_finite(tensor):
                raise WeightError(f"{name} holds NaN or infinity")
        if outer is not None and self.outer_divides and not outer.all():
            raise WeightError("outer_scale divides by zero")
        if self.order is not None:
            natural = torch.arange(self.shape[-1], dtype=torch.int32, device=self.device)
            if not torch.equal(self.order.sort().values, natural.expand_as(self.order)):
                raise WeightError("order is not a permutation of the inputs")
        for run, zeros in zip(self.runs, self.by_run(self.zeros), strict=True):
            _check_run_values(run, zeros)


def _check_run_values(run: Run, zeros: torch.Tensor | None) -> None:
    scalar = run.scalar
    if zeros is not None and scalar.is_float:
        raise WeightError(f"{scalar.name} codes take no zero points")
    # A zero point stored as "minus one" can come back as 2^bits.
    if zeros is not None and not zeros.is_floating_point() and (largest := int(zeros.max())) > 1 << scalar.bits:
        raise WeightError(f"zero point {largest} is out of range for {scalar.name}")
    if scalar.has_nan:
        # NaN is the largest byte, read as signed or as unsigned.
        octets = bits.reinterpret(run.codes, torch.uint8)[..., : run.inputs]
        if octets.max() == 0xFF or octets.view(torch.int8).max() == 0x7F:
            raise WeightError(f"the {scalar.name} codes hold NaN")
