"""Bit streams: value i of a row takes bits i*b to i*b + b - 1 of its little-endian int32 words."""

import math

import torch
import torch.nn.functional as F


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


def _period(bits: int) -> tuple[int, int]:
    """The fewest values that fill whole bytes, and how many bytes that is."""
    common = math.gcd(bits, 8)
    return 8 // common, bits // common


def pack(values: torch.Tensor, bits: int) -> torch.Tensor:
    """uint8 [..., count] -> int32 [..., words]. Spare bits of the last word are 0."""
    count = values.shape[-1]
    per_period, period_bytes = _period(bits)
    if count % 32:
        values = F.pad(values, (0, -count % 32))
    fields = values.unflatten(-1, (-1, per_period))
    octets = fields.new_zeros(*fields.shape[:-1], period_bytes)
    for index in range(per_period):
        byte, shift = divmod(index * bits, 8)
        octets[..., byte] |= fields[..., index] << shift
        if shift + bits > 8:
            octets[..., byte + 1] |= fields[..., index] >> 8 - shift
    return reinterpret(octets.flatten(-2), torch.int32)[..., : word_count(count, bits)]


def unpack(words: torch.Tensor, bits: int, count: int) -> torch.Tensor:
    """int32 [..., words] -> the first `count` values, as uint8 [..., count]."""
    per_period, period_bytes = _period(bits)
    if words.shape[-1] % period_bytes:
        words = F.pad(words, (0, -words.shape[-1] % period_bytes))
    octets = reinterpret(words, torch.uint8).unflatten(-1, (-1, period_bytes))
    fields = []
    for index in range(per_period):
        byte, shift = divmod(index * bits, 8)
        field = octets[..., byte] >> shift
        if shift + bits > 8:
            field |= octets[..., byte + 1] << 8 - shift
        fields.append(field & (1 << bits) - 1)
    return torch.stack(fields, -1).flatten(-2)[..., :count]
