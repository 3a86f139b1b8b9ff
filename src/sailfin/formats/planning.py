"""A weight on its way into a format: the exact changes of encoding that all writers choose from."""

import copy
import math
from collections.abc import Callable, Collection, Iterable
from typing import Any, NoReturn

import torch

from .. import bits, repack
from ..errors import ConversionError
from ..scalars import E4M3, INTEGERS, Scalar
from ..weight import (
    FLOAT_DTYPES,
    QuantizedWeight,
    all_finite,
    column_groups,
    inverse_order,
    split_into_groups,
    unless_natural,
)
from .stored import E8M0, choice, either, unless_symmetric

SMALLEST_GROUP = 16  # for groups that we cut: below this, scales cost more than the codes save


class Plan:
    """What `tensors()` will write. Making a plan reads no codes, so it is a cheap way to learn these:

    - `options`: the keywords with which `from_tensors` reads the result. For hqq and compressed-tensors they are
      those tools' own config keys.
    - `bits`, `scalar`, `group_size` (-1: one group), `symmetric`, `act_order`, and `scales.dtype`.
    - `losses`: what `lossy=True` had to round. It is empty if the result is exact.
    """

    def __init__(
        self, weight: QuantizedWeight, format: str, lossy: bool, write: Callable[["Plan"], dict[str, torch.Tensor]]
    ) -> None:
        self.weight, self.format, self.lossy, self._write = weight, format, lossy, write
        self.options: dict[str, Any] = {}
        self.losses: list[str] = []
        *self.stack, self.outputs, self.inputs = weight.shape
        self.scalar = max((run.scalar for run in weight.runs), key=lambda scalar: scalar.bits)
        self.group_sizes = weight.group_sizes
        self.group_size = -1 if len(self.group_sizes) == 1 else max(self.group_sizes)
        self.order = None if weight.order is None else unless_natural(weight.order)
        if weight.order is not None and weight.order.ndim > 1:
            self.refuse("each expert has its own act-order, so store them one by one")
        self.scales = weight.plain_scales()
        self.scale_maxima: torch.Tensor | None = None
        self.zeros, self.block_rows, self.bias = weight.zeros, weight.block_rows, weight.bias
        self.outer_scale, self.outer_divides = weight.outer_scale, weight.outer_divides
        tables = zip(weight.runs, weight.by_run(weight.zeros), strict=True)
        self._default_zeros = all(zeros is None or unless_symmetric(zeros, run.scalar) is None for run, zeros in tables)

    @property
    def bits(self) -> int:
        return self.scalar.bits

    @property
    def symmetric(self) -> bool:
        return self.zeros is None or self._default_zeros

    @property
    def act_order(self) -> bool:
        """Whether it takes an index to tell each input's group."""
        return self.order is not None or self.group_sizes != split_into_groups(self.inputs, self.group_size)

    def tensors(self) -> dict[str, torch.Tensor]:
        """Contiguous tensors, which may share memory with the weight."""
        tensors = ({} if self.bias is None else {"bias": self.bias}) | self._write(self)
        return {name: repack.contiguous(tensor) for name, tensor in tensors.items()}

    def refuse(self, reason: str) -> NoReturn:
        raise ConversionError(f"{self.format} cannot hold this weight: {reason}")

    def lose(self, reason: str) -> None:
        if not self.lossy:
            raise ConversionError(f"{self.format} cannot hold this weight exactly: {reason} (lossy conversion rounds)")
        self.losses.append(reason)

    def require_scalar(self, scalars: Collection[Scalar], widen_to: int | None = None) -> None:
        """Integers are widened only on request, since that makes the file larger."""
        own = {run.scalar for run in self.weight.runs}
        integers = not any(scalar.is_float for scalar in own)
        wider = [s.bits for s in scalars if integers and not s.is_float and s.bits >= self.bits]
        if widen_to in wider:
            self.scalar = INTEGERS[choice("bits", widen_to, wider)]
            if self._default_zeros and own != {self.scalar}:
                self.zeros = None
        elif len(own) > 1 or self.scalar not in scalars or widen_to not in (None, self.bits):
            names = "+".join(run.scalar.name for run in self.weight.runs)
            asked = "" if widen_to is None else f" as {widen_to} bits"
            hint = f"; bits={min(wider)} widens them exactly" if wider else ""
            self.refuse(f"it stores {either([s.name for s in scalars])} codes, not {names}{asked}{hint}")

    def require_multiples(self, outputs: int = 1, inputs: int = 1) -> None:
        for name, size, unit in (("outputs", self.outputs, outputs), ("inputs", self.inputs, inputs)):
            if size % unit:
                self.refuse(f"it needs a multiple of {unit} {name}, not {size}")

    def require_matrix(self) -> None:
        if self.stack:
            self.refuse("it stores one matrix, not a stack of experts")

    def require_symmetric(self) -> None:
        if not self.symmetric:
            self.refuse("it is symmetric, and this weight has zero points")
        self.zeros = None

    def has_integer_zeros(self) -> bool:
        zeros = self.zeros
        return zeros is None or torch.equal(
            zeros, zeros.clamp(0, int(self.scalar.largest)).to(torch.uint8).to(zeros.dtype)
        )

    def integer_zeros(self, reason: str = "its zero points are integers") -> None:
        if self.zeros is None:
            return
        if not self.has_integer_zeros():
            low, high = map(float, self.zeros.aminmax())
            if round(low) < 0 or round(high) > self.scalar.largest:
                self.refuse(f"{reason}; as integers, {low:g} to {high:g} do not fit {self.bits} bits")
            self.lose(reason)
        self.zeros = self.zeros.round().to(torch.uint8)

    def explicit_zeros(self) -> torch.Tensor:
        if self.zeros is not None:
            return self.zeros
        return torch.full_like(self.scales, self.scalar.default_zero, dtype=torch.uint8)

    def has_groups(self, size: int) -> bool:
        return copy.copy(self)._try_groups(size, act_order=False)

    def regroup(self, sizes: Iterable[int] | None = None, act_order: bool = False, asked: int | None = None) -> None:
        """Groups of the first of `sizes` (default: any) that is exact, by repeating scales or dropping repeats.

        The weight's own size goes first. With `act_order`, groups may be scattered over the inputs.
        """
        if asked is not None:
            split_into_groups(self.inputs, asked)
            if sizes is not None and asked not in sizes:
                self.refuse(f"its group size is {either(list(sizes))}, not {asked}")
            candidates = [asked]
        elif sizes is None:
            common = math.gcd(*self.group_sizes[:-1])
            candidates = [self.group_size, *(size for size in (common, 128, 64, 32, 16) if size >= SMALLEST_GROUP)]
        else:
            candidates = sorted(sizes, key=lambda size: size != self.group_size)
        if any(self._try_groups(size, act_order) for size in candidates):
            return
        if act_order and sizes is None and asked is None:
            return
        if self.order is not None and not act_order:
            self.refuse("it has no act-order, and this weight's groups are scattered over the inputs")
        wanted = either(["all inputs" if size == -1 else size for size in dict.fromkeys(candidates)])
        own = "unequal sizes" if len(set(self.group_sizes[:-1])) > 1 else max(self.group_sizes)
        self.refuse(f"its group size must be {wanted}, and this weight has groups of {own}")

    def reblock(self, rows: int = 1) -> None:
        """One row of scales for every `rows` outputs."""
        if rows == self.block_rows:
            return
        outputs = torch.arange(self.outputs, device=self.weight.device)
        if not self._try_select(-2, outputs // self.block_rows, min(rows, self.outputs)):
            self.refuse(f"its scales are shared by {rows} outputs, and this weight's are not")
        self.block_rows = rows

    def float_scales(self, dtype: torch.dtype | None = None, allowed: Collection[torch.dtype] = FLOAT_DTYPES) -> None:
        """Scales that include the outer scale: of `dtype`, or else of their own type or the first that is exact."""
        dtypes = allowed if dtype is None else [choice("the scale type", dtype, allowed)]
        self.scales = self.cast("scales", self._take_outer(None), dtypes)

    def is_mx(self) -> bool:
        """Whether the weight is nearer to an MX format than to FP8 or NVFP4."""
        if self.scales.dtype != E8M0:
            return False
        if self.scalar == E4M3:
            return self.group_sizes == split_into_groups(self.inputs, 32) and self.block_rows == 1
        return self.outer_scale is None and self.has_groups(32)

    def mx_scales(self) -> None:
        """Powers of two for groups of 32."""
        self.regroup([32])
        self.reblock()
        self.float_scales(allowed=[E8M0])

    def nvfp4_scales(self, divides: bool, act_order: bool = False) -> None:
        """E4M3 scales for groups of 16, and one outer scale for each matrix."""
        self.regroup([16], act_order)
        self.reblock()
        if self.outer_scale is None:
            self.outer_scale, self.outer_divides = self.scales.new_ones(*self.stack, 1, dtype=torch.float32), divides
        if self.outer_divides != divides:
            self.outer_scale, exact = self.weight.reciprocal_outer_scale()
            self.outer_divides = divides
            if not exact:
                self.lose(
                    f"its global scale {'divides' if divides else 'multiplies'}, and a reciprocal changes last bits"
                )
        outer = self.outer_scale[..., :1]
        scales = self._take_outer(outer)
        if scales.dtype != torch.float8_e4m3fn and not _holds(scales, torch.float8_e4m3fn):
            shift = self.e4m3_headroom(scales)
            scales = scales.double() * shift[..., None]
            outer = self.cast("global scale", outer * shift if divides else outer / shift, [torch.float32])
        self.scales, self.outer_scale = self.cast("scales", scales, [torch.float8_e4m3fn]), outer

    @staticmethod
    def e4m3_headroom(scales: torch.Tensor) -> torch.Tensor:
        """float64 [..., 1]: for each matrix, the largest power of two that leaves its scales within E4M3's range."""
        peak = scales.double().abs().amax((-2, -1))[..., None]
        ratio = torch.where(peak > 0, torch.full_like(peak, E4M3.largest) / peak, 1)
        return (ratio.view(torch.int64) >> 52 << 52).view(torch.float64)

    def cast(self, name: str, tensor: torch.Tensor, dtypes: Collection[torch.dtype]) -> torch.Tensor:
        """`tensor` in the first of `dtypes` that holds it exactly; failing that, rounded to the first in range."""
        if tensor.dtype in dtypes:
            return tensor
        tensor = tensor if tensor.dtype == torch.float64 else tensor.float()
        for dtype in dtypes:
            if _holds(tensor, dtype):
                return tensor.to(dtype)
        for dtype in dtypes:
            rounded = tensor.to(dtype)
            if all_finite(rounded.float()) and (dtype != E8M0 or tensor.min() >= 0):
                break
        else:
            self.refuse(f"{either(dtypes)} lacks the range for its {name}")
        self.lose(f"{dtype} does not hold its {name}")
        return rounded

    def input_groups(self) -> torch.Tensor:
        """int32 [K]: the group of each input, which formats call `g_idx`."""
        groups = column_groups(self.group_sizes, self.weight.device).int()
        return groups if self.order is None else groups[inverse_order(self.order)]

    def codes(self, order: torch.Tensor | None = None) -> torch.Tensor:
        """Bit streams [..., N, words] with any strides, whose columns are the inputs in `order` (default: natural)."""
        weight, width = self.weight, self.bits
        if len(weight.runs) == 1 and weight.runs[0].scalar == self.scalar:
            codes = bits.first(weight.runs[0].codes, width, self.inputs)
        else:
            codes = self._widened_codes()
        if weight.order is not None:
            order = inverse_order(weight.order) if order is None else inverse_order(weight.order)[order]
        return codes if order is None or unless_natural(order) is None else repack.take_columns(codes, width, order)

    def code_bytes(self) -> torch.Tensor:
        """uint8 [..., N, bytes]: the streams of `codes()`, cut to whole bytes."""
        octets = bits.reinterpret(repack.contiguous(self.codes()), torch.uint8)
        return octets[..., : bits.ceil_div(self.inputs * self.bits, 8)]

    def _widened_codes(self) -> torch.Tensor:
        runs, parts = self.weight.runs, []
        for rows in bits.slabs(self.outputs, self.inputs * math.prod(self.stack), self.weight.device):
            values = [bits.unpack(run.codes[..., rows, :], run.scalar.bits, run.inputs) for run in runs]
            for run, part in zip(runs, values, strict=True):
                # Codes follow a default zero point to its new value; stored ones stay as they are.
                part += (self.scalar.default_zero - run.scalar.default_zero) * self._default_zeros
            parts.append(bits.pack(torch.cat(values, -1), self.bits))
        return torch.cat(parts, -2)

    def _try_groups(self, size: int, act_order: bool) -> bool:
        sizes = split_into_groups(self.inputs, size)
        if sizes == self.group_sizes and (self.order is None or len(sizes) == 1):
            self.order = None
        elif sizes == self.group_sizes and act_order:
            self.order = unless_natural(self.input_groups().argsort(stable=True))
        elif self._try_select(-1, self.input_groups().long(), sizes[0]):
            self.order = None
        elif not (act_order and self._try_select(-1, column_groups(self.group_sizes, self.weight.device), sizes[0])):
            return False
        self.group_sizes, self.group_size = sizes, size
        return True

    def _try_select(self, dim: int, owners: torch.Tensor, size: int) -> bool:
        """Keep a table entry for every `size` of `owners`, if the entries that each one replaces equal it."""
        kept = owners[::size]
        leaders, count = kept.repeat_interleave(size)[: len(owners)], self.scales.shape[dim]
        pairs = (leaders * count + owners)[leaders != owners].unique()
        tables = [self.scales] if self.zeros is None else [self.scales, self.zeros]
        for chunk in pairs.split(64):
            for table in tables:
                if not torch.equal(
                    *(table.index_select(dim, index).float() for index in (chunk // count, chunk % count))
                ):
                    return False
        self.scales = self.scales.index_select(dim, kept)
        self.zeros = None if self.zeros is None else self.zeros.index_select(dim, kept)
        return True

    def _take_outer(self, kept: torch.Tensor | None) -> torch.Tensor:
        """The scales times the outer scale, or times the part of it that `kept` leaves."""
        outer, self.outer_scale = self.outer_scale, kept
        if outer is None or (kept is not None and bool((outer == kept).all())):
            return self.scales
        if outer.shape[-1] > 1:
            self.reblock()
        ratio = outer.double() if kept is None else outer.double() / kept.double()
        if not (ratio.frexp()[0].abs() == 0.5).all():
            self.lose("it has no outer scale" if kept is None else "it has one global scale, not one for each output")
        return self.scales.double() * (1 / ratio if self.outer_divides else ratio)[..., None]


def _holds(tensor: torch.Tensor, dtype: torch.dtype) -> bool:
    tensor = tensor if tensor.dtype == torch.float64 else tensor.float()
    return torch.equal(tensor.to(dtype).to(tensor.dtype), tensor)
