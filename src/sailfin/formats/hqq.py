"""HQQ: the weight as a matrix with a group in each row or column, cut into slabs that are overlaid, first on top."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from .. import repack
from ..bits import ceil_div, pack, pad, reinterpret, round_up, unpack
from ..errors import WeightError
from ..scalars import INTEGERS, Scalar
from ..weight import FLOAT_DTYPES, QuantizedWeight, all_finite
from .planning import Plan
from .stored import INDICES, Stored, choice, one_run, size_pair

# For each `nbits`: the bits of a field, and the type that holds the fields.
PACKINGS: dict[float, tuple[int, torch.dtype]] = {
    **{nbits: (math.ceil(nbits), torch.uint8) for nbits in (1, 1.58, 2, 4)},
    3: (3, torch.int32),
    **dict.fromkeys((5, 6, 8), (8, torch.uint8)),
}
UNUSED = ("compute_dtype", "unpack_view_dtype", "view_as_float", "packing", "channel_wise", "optimize", "round_zero")
FLAGS = ("quant_scale", "quant_zero", "offload_meta", "encoded_state_dict", "stores_quant_config")


@dataclass(frozen=True)
class _Layer:
    scalar: Scalar
    shape: tuple[int, int]
    axis: int
    codes: torch.Tensor  # uint8, with a group along `axis`
    scale: torch.Tensor  # one for each group
    zero: torch.Tensor


def read(stored: Stored, **config: Any) -> QuantizedWeight:
    """The layer describes itself. Of its config, `nbits`, `group_size`, `axis` and `shape` fill in or must agree."""
    layer = _read_layer(stored, config)
    if layer.axis == 0:
        raise WeightError("HQQ along axis 0 has a scale for each input, which no kernel runs: see hqq.dequantize")
    (outputs, inputs), stored_size = layer.shape, layer.codes.shape[1]
    # A group may run on into the next output.
    size = math.gcd(inputs, stored_size)
    scales, zeros = (t.repeat_interleave(stored_size // size).view(outputs, -1) for t in (layer.scale, layer.zero))
    codes = pack(layer.codes.reshape(layer.shape), layer.scalar.bits)
    return one_run(layer.scalar, codes, inputs, size, scales, zeros=zeros, bias=stored.bias(outputs))


def dequantize(tensors: dict[str, torch.Tensor], **config: Any) -> torch.Tensor:
    """The float32 matrix of a layer quantized along either axis."""
    layer = _read_layer(Stored(tensors), config)
    zero, scale = (table.float().unsqueeze(layer.axis) for table in (layer.zero, layer.scale))
    return layer.codes.float().sub_(zero).mul_(scale).reshape(layer.shape)


def _read_layer(stored: Stored, config: dict[str, Any]) -> _Layer:
    for name in ("quant_scale", "quant_zero"):
        if name in stored and stored.raw(name).any():
            raise WeightError(f"{name} is set: quantized scales and zero points are not supported")
    stored.ignore(*UNUSED, *FLAGS)
    nbits = choice("nbits", _setting(stored, config, "nbits"), PACKINGS)
    axis = choice("axis", _setting(stored, config, "axis", 1), (0, 1))
    shape = size_pair("shape", _setting(stored, config, "shape"))
    count = math.prod(shape)
    size = _setting(stored, config, "group_size", -1)
    size = shape[axis] if size == -1 else size
    if not isinstance(size, int) or size < 1 or count % size:
        raise WeightError(f"group_size must divide the {count} weights of shape {shape}, not be {size!r}")
    groups = count // size
    rows, columns = (groups, size) if axis == 1 else (size, groups)

    width, holder = PACKINGS[nbits]
    fields = 8 * holder.itemsize // width
    overlaid = stored.codes("W_q", (holder, *FLOAT_DTYPES))
    if overlaid.shape[:-1] != (ceil_div(rows, fields),) or overlaid.nbytes != len(overlaid) * columns * holder.itemsize:
        raise WeightError(
            f"W_q has shape {tuple(overlaid.shape)}, which is not {shape} in {nbits}-bit groups of {size}"
        )
    overlaid = reinterpret(overlaid, holder)
    codes = torch.cat([(overlaid >> shift).to(torch.uint8) & (1 << width) - 1 for shift in _shifts(nbits)])[:rows]
    scalar = INTEGERS[math.ceil(nbits)]
    if scalar.bits < width and codes.max() > scalar.largest:
        raise WeightError(f"W_q holds codes that are out of range for {nbits} bits")
    table = (groups, 1) if axis == 1 else (1, groups)
    scale, zero = (stored.get(name, FLOAT_DTYPES, *table).flatten() for name in ("scale", "zero"))
    if not (all_finite(scale) and all_finite(zero)):
        raise WeightError("scale or zero holds NaN or infinity")
    return _Layer(scalar, shape, axis, codes, scale, zero)


def _setting(stored: Stored, config: dict[str, Any], name: str, default: int | None = None) -> Any:
    given = config.get(name)
    if name not in stored:
        if given is None and default is None:
            raise WeightError(f"{name} is needed, as a tensor or as an option")
        return default if given is None else given
    tensor = stored.raw(name, (*INDICES, torch.float32)).flatten()[:3]
    found = tuple(tensor.tolist()) if len(tensor) > 1 else round(tensor.item(), 2)
    if given is not None and found != (tuple(given) if isinstance(given, list | tuple) else given):
        raise WeightError(f"the layer's {name} is {found}, but the config says {given!r}")
    return found


def _shifts(nbits: float) -> range:
    width, holder = PACKINGS[nbits]
    return range((8 * holder.itemsize // width - 1) * width, -1, -width)


def fit(plan: Plan, *, nbits: int | None = None, group_size: int | None = None) -> None:
    plan.require_matrix()
    plan.require_scalar([scalar for width, scalar in INTEGERS.items() if width in PACKINGS], nbits)
    sizes = (group_size, plan.inputs if plan.group_size == -1 else plan.group_size, 128, 64, 32, 16)
    whole = [size for size in sizes if isinstance(size, int) and size > 0 and plan.inputs % size == 0]
    plan.regroup([*whole, -1], asked=group_size)
    plan.reblock()
    fields, groups = len(_shifts(plan.bits)), plan.outputs * len(plan.group_sizes)
    if plan.bits != 3 and groups % fields:
        plan.refuse(f"it needs a multiple of {fields} groups in all, not {groups}")
    plan.float_scales()
    plan.zeros = plan.explicit_zeros()
    if not plan.zeros.is_floating_point():
        plan.zeros = plan.zeros.to(plan.scales.dtype)
    plan.options = {"nbits": plan.bits, "group_size": plan.group_sizes[0], "axis": 1}


def write(plan: Plan) -> dict[str, torch.Tensor]:
    width, holder = PACKINGS[plan.bits]
    shifts, size = _shifts(plan.bits), plan.group_sizes[0]
    codes = unpack(repack.contiguous(plan.codes()), plan.bits, plan.inputs).reshape(-1, size)
    slabs = pad(codes, round_up(len(codes), len(shifts)), size).chunk(len(shifts))
    overlaid = torch.zeros_like(slabs[0], dtype=holder)
    for slab, shift in zip(slabs, shifts, strict=True):
        overlaid |= slab.to(holder) << shift
    text = {
        "packing": f"{width}bit_{'u8' if holder == torch.uint8 else '32'}",
        "unpack_view_dtype": str(holder),
        "compute_dtype": str(plan.scales.dtype),
    }
    # As HQQ's defaults leave them. They play no part in decoding.
    set_flags: tuple[str, ...] = ("channel_wise", "optimize", "encoded_state_dict", "stores_quant_config")
    set_flags += ("round_zero",) * (plan.bits == 4)
    described = {
        **{name: torch.tensor(name in set_flags, dtype=torch.uint8) for name in (*UNUSED, *FLAGS)},
        **{name: torch.tensor(list(value.encode()), dtype=torch.uint8) for name, value in text.items()},
        **{name: torch.tensor(value, dtype=torch.int32) for name, value in plan.options.items()},
        "shape": torch.tensor(plan.weight.shape),
    }
    tables = {"scale": plan.scales.reshape(-1, 1), "zero": plan.explicit_zeros().reshape(-1, 1)}
    return {"W_q": overlaid} | tables | {name: tensor.to(overlaid.device) for name, tensor in described.items()}
