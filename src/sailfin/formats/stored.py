"""Checked access to one layer's tensors and options, and the steps that readers share."""

from collections.abc import Collection, Mapping
from typing import Any

import torch

from .. import bits, repack
from ..errors import WeightError
from ..scalars import E2M1, E4M3, Scalar
from ..weight import FLOAT_DTYPES, QuantizedWeight, Run, split_into_groups, unless_natural

WORDS = (torch.int32,)
E8M0 = torch.float8_e8m0fnu
CODE_DTYPES = {E4M3: (torch.float8_e4m3fn, torch.uint8), E2M1: (torch.uint8, torch.float4_e2m1fn_x2)}
INDICES = (torch.int32, torch.int64, torch.int16)
# These scale activations, and play no part in a weight.
ACTIVATION_TENSORS = ("input_scale", "input_zero_point", "input_global_scale", "output_scale", "output_zero_point")


class Stored:
    """A layer's tensors. Each must be asked for: one that a reader does not know could change the weights."""

    def __init__(self, tensors: Mapping[str, torch.Tensor | None]) -> None:
        if not isinstance(tensors, Mapping):
            raise WeightError(f"tensors must map names to tensors, not be a {type(tensors).__name__}")
        self._tensors = {name: tensor for name, tensor in tensors.items() if tensor is not None}
        self._unread = set(self._tensors) - set(ACTIVATION_TENSORS)
        self.stack: tuple[int, ...] = ()  # the expert axis, if there is one
        for name, tensor in self._tensors.items():
            if not isinstance(tensor, torch.Tensor):
                raise WeightError(f"{name} must be a tensor, not {type(tensor).__name__}")

    def __contains__(self, name: str) -> bool:
        """Engines pass an empty tensor for an absent one."""
        if name in self._tensors and not self._tensors[name].numel():
            self.ignore(name)
            return False
        return name in self._tensors

    def ignore(self, *names: str) -> None:
        self._unread -= set(names)

    def drop(self, name: str) -> None:
        del self._tensors[name]

    def raw(self, name: str, dtypes: Collection[torch.dtype] | None = None) -> torch.Tensor:
        if name not in self:
            raise WeightError(f"{name} is missing or empty; the tensors are {', '.join(map(str, self._tensors))}")
        self.ignore(name)
        tensor = self._tensors[name].detach()
        if dtypes is not None and tensor.dtype not in dtypes:
            raise WeightError(f"{name} must be {' or '.join(map(str, dtypes))}, not {tensor.dtype}")
        if tensor.is_meta:
            raise WeightError(f"{name} is on the meta device, so it holds no values")
        return tensor

    def codes(self, name: str, dtypes: Collection[torch.dtype] = WORDS) -> torch.Tensor:
        """The main tensor, a matrix or a stack of them, which sets the device and the expert axis."""
        tensor = self.raw(name, dtypes)
        if tensor.ndim not in (2, 3):
            raise WeightError(f"{name} must be a matrix or a stack of them, not of shape {tuple(tensor.shape)}")
        self.stack, self.device = tuple(tensor.shape[:-2]), tensor.device
        return tensor

    def get(
        self, name: str, dtypes: Collection[torch.dtype] | None, *shape: int | None, stacked: bool = True
    ) -> torch.Tensor:
        """A tensor of this shape (None: any length) after the expert axis."""
        tensor = self.raw(name, dtypes)
        wanted = (*self.stack, *shape) if stacked else shape
        if tensor.ndim != len(wanted) or any(w not in (None, n) for n, w in zip(tensor.shape, wanted, strict=True)):
            expected = str(wanted).replace("None", "any")
            raise WeightError(
                f"{name} has shape {tuple(tensor.shape)}, but the other tensors and options need {expected}"
            )
        return self._on_device(name, tensor)

    def single(self, name: str, dtypes: Collection[torch.dtype]) -> torch.Tensor:
        """One number for each matrix, as [..., 1]."""
        tensor = self.raw(name, dtypes)
        if tensor.numel() != torch.Size(self.stack).numel():
            raise WeightError(f"{name} has shape {tuple(tensor.shape)}, but must hold one number for each matrix")
        return self._on_device(name, tensor).reshape(*self.stack, 1)

    def block_scales(
        self, name: str, dtypes: Collection[torch.dtype], shape: tuple[int, int], block: tuple[int, int]
    ) -> torch.Tensor:
        """A value for each block of a matrix. One block, or one column of them, may be stored with fewer axes."""
        rows, groups = bits.ceil_div(shape[0], block[0]), len(split_into_groups(shape[1], block[1]))
        if rows == groups == 1:
            return self.single(name, dtypes)[..., None]
        if groups == 1 and self.raw(name).ndim == len(self.stack) + 1:
            return self.get(name, dtypes, rows)[..., None]
        return self.get(name, dtypes, rows, groups)

    def bias(self, outputs: int) -> torch.Tensor | None:
        return self.get("bias", FLOAT_DTYPES, outputs) if "bias" in self else None

    def check_all_read(self) -> None:
        if unread := sorted(str(name) for name in list(self._unread) if name in self):
            raise WeightError(f"{', '.join(unread)} has no meaning in this format with these options")

    def grouped_run(
        self, scalar: Scalar, codes: torch.Tensor, inputs: int, group_size: int, groups: int, index_name: str
    ) -> tuple[Run, torch.Tensor | None]:
        """A run of `groups` groups and its order, from codes in the order of the inputs and an optional `g_idx`."""
        sizes, order = split_into_groups(inputs, group_size), None
        fits = len(sizes) == groups
        if index_name in self:
            index = self.get(index_name, INDICES, inputs, stacked=False).long()
            if not 0 <= index.min() <= index.max() < groups:
                span = f"{int(index.min())} to {int(index.max())}"
                raise WeightError(f"{index_name} runs from {span}, but there are scales for {groups} groups")
            if fits and groups > 1 and not index.any():
                raise WeightError(f"{index_name} is all zeros, but there are {groups} groups: it was never filled in")
            run = Run(scalar, codes, tuple(index.bincount(minlength=groups).tolist()))
            # A slice of an act-order layer keeps every group's scales, for unequal parts of the groups.
            fits = fits or (run.group_size is None and max(run.group_sizes) <= sizes[0])
            sizes, order = run.group_sizes, unless_natural(index.argsort(stable=True))
        if not fits:
            needed = len(split_into_groups(inputs, group_size))
            raise WeightError(
                f"there are scales for {groups} groups, but group_size {group_size} cuts {inputs} inputs into {needed}"
            )
        if order is not None:
            codes = repack.take_columns(codes, scalar.bits, order)
        return Run(scalar, bits.first(codes, scalar.bits, inputs), sizes), order

    def _on_device(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.device != self.device:
            raise WeightError(f"{name} is on {tensor.device}, but the codes are on {self.device}")
        return tensor


def one_run(
    scalar: Scalar, codes: torch.Tensor, inputs: int, group_size: int, scales: torch.Tensor, **fields: Any
) -> QuantizedWeight:
    run = Run(scalar, bits.first(codes, scalar.bits, inputs), split_into_groups(inputs, group_size))
    return QuantizedWeight((run,), scales, **fields)


def unless_symmetric(zeros: torch.Tensor, scalar: Scalar) -> torch.Tensor | None:
    """None where every zero point is the default, which lets kernels skip them."""
    low, high = zeros.aminmax()
    return None if low == high == scalar.default_zero else zeros


def check_permutation(name: str, index: torch.Tensor) -> torch.Tensor:
    values = index.cpu()
    if not 0 <= values.min() <= values.max() < len(values) or not values.bincount(minlength=len(values)).all():
        raise WeightError(f"{name} is not a permutation of the {len(index)} inputs")
    return index.int()


def choice(name: str, value: Any, allowed: Collection[Any]) -> Any:
    """The allowed value that equals an option."""
    for candidate in allowed:
        if not isinstance(value, torch.Tensor) and candidate == value:
            return candidate
    raise WeightError(f"{name} must be {either(allowed)}, not {value!r}")


def size_pair(name: str, value: Any) -> tuple[int, int]:
    if not isinstance(value, list | tuple) or len(value) != 2 or not all(type(n) is int and n > 0 for n in value):
        raise WeightError(f"{name} must be two positive integers, not {value!r}")
    return value[0], value[1]


def either(choices: Collection[Any]) -> str:
    *others, last = map(str, choices)
    return f"{', '.join(others)} or {last}" if others else last
