"""Bit streams: value i of a row takes bits i*b to i*b + b - 1 of its little-endian int32 words."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F

# Work on unpacked values goes in slabs: small enough for a CPU's cache, or large enough to fill a GPU.
CPU_SLAB, GPU_SLAB = 1 << 19, 1 << 24
_LANE_TYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def ceil_div(count: int, unit: int) -> int:
    return -(-count // unit)


def round_up(count: int, unit: int) -> int:
    return ceil_div(count, unit) * unit


def word_count(values: int, bits: int) -> int:
    return ceil_div(values * bits, 32)


def reinterpret(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The same bytes as another type, resizing the last axis. Unlike `view`, this takes any strides and offset."""
    flat = tensor.reshape(-1)
    if flat.stride(0) != 1 or flat.storage_offset() * flat.element_size() % dtype.itemsize:
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(dtype).view(*tensor.shape[:-1], tensor.shape[-1] * tensor.element_size() // dtype.itemsize)


def slabs(rows: int, row_length: int, device: torch.device) -> Iterator[slice]:
    """Ranges of rows that bound the size of temporaries."""
    height = max(1, (CPU_SLAB if device.type == "cpu" else GPU_SLAB) // max(row_length, 1))
    return (slice(start, start + height) for start in range(0, rows, height))


def repeated(field: int, period: int, width: int = 32) -> int:
    """`field` at every `period` bits of a `width`-bit signed integer."""
    pattern = sum(field << shift for shift in range(0, width, period))
    return pattern - (pattern >> width - 1 << width)


def _period(bits: int) -> tuple[int, int]:
    """The fewest values that fill whole bytes, and how many bytes that is."""
    common = math.gcd(bits, 8)
    return 8 // common, bits // common


def _merges(bits: int) -> list[tuple[int, int]]:
    """Steps that pair up a period's values, given a byte each: the gap to close, and the mask of the lower value."""
    lanes = _period(bits)[0]
    spans = [span for span in (1, 2, 4) if span < lanes]
    return [(span * (8 - bits), repeated((1 << span * bits) - 1, 16 * span, 8 * lanes)) for span in spans]


def pack(values: torch.Tensor, bits: int) -> torch.Tensor:
    """uint8 [..., count] -> int32 [..., words]. Spare bits of the last word are 0."""
    count = values.shape[-1]
    lanes, period_bytes = _period(bits)
    periods = reinterpret(F.pad(values, (0, -count % 32)), _LANE_TYPES[lanes])
    for gap, mask in _merges(bits):
        lower = periods & mask
        periods.bitwise_xor_(lower).bitwise_right_shift_(gap).bitwise_or_(lower)
    if period_bytes == 1:
        octets = periods.to(torch.uint8)
    else:
        octets = reinterpret(periods[..., None], torch.uint8)[..., :period_bytes].flatten(-2)
    return reinterpret(octets, torch.int32)[..., : word_count(count, bits)]


def unpack(words: torch.Tensor, bits: int, count: int) -> torch.Tensor:
    """int32 [..., words] -> the first `count` values, as a new uint8 [..., count]."""
    lanes, period_bytes = _period(bits)
    if period_bytes == 1:
        periods = reinterpret(words, torch.uint8).to(_LANE_TYPES[lanes], copy=True)
    else:
        octets = reinterpret(F.pad(words, (0, -words.shape[-1] % period_bytes)), torch.uint8)
        octets = F.pad(octets.unflatten(-1, (-1, period_bytes)), (0, lanes - period_bytes))
        periods = reinterpret(octets.flatten(-2), _LANE_TYPES[lanes])
    for gap, mask in reversed(_merges(bits)):
        lower = periods & mask
        periods.bitwise_xor_(lower).bitwise_left_shift_(gap).bitwise_or_(lower)
    return reinterpret(periods, torch.uint8)[..., :count]


def first(words: torch.Tensor, bits: int, count: int) -> torch.Tensor:
    """The streams of the first `count` values, with 0 in the spare bits."""
    words = words[..., : word_count(count, bits)]
    if used := count * bits % 32:
        words = words.clone()
        words[..., -1] &= (1 << used) - 1
    return words


def pad(matrix: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    """[..., rows, columns], with zeros added."""
    if matrix.shape[-2:] == (rows, columns):
        return matrix
    return F.pad(matrix, (0, columns - matrix.shape[-1], 0, rows - matrix.shape[-2]))


def from_bytes(octets: torch.Tensor) -> torch.Tensor:
    """Rows of any byte-sized type as int32 words, the last filled with zeros."""
    octets = octets.view(torch.uint8)
    return reinterpret(pad(octets, octets.shape[-2], round_up(octets.shape[-1], 4)), torch.int32)
