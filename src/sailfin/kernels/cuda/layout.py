"""A layer's packed buffer: float32 factors, then bias, gather indices, and each segment's codes and table."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from ... import bits
from ..segments import Segment, Segmented
from .codec import STEP, TILE, Codec
from .decoder import BFLOAT16, FLOAT16, shortfall

ALIGNMENT = 128
MOST_CALLS = 2048  # remembered for each layout, at a few KB each


class Place(NamedTuple):
    """Where a segment lies, in bytes, and its length in steps."""

    codes_at: int
    table_at: int
    steps: int


@dataclass(frozen=True)
class Layout:
    outputs: int
    inputs: int
    codecs: tuple[Codec, ...]
    places: tuple[Place, ...]
    bias_at: int  # 0: none
    gather_at: int  # 0: none
    wide_for: tuple[torch.dtype, ...]  # operand types that cannot hold these weights
    calls: dict = field(default_factory=dict, repr=False, compare=False)

    @property
    def width(self) -> int:
        """Inputs with their padding."""
        return STEP * sum(place.steps for place in self.places)

    def multiply(self, buffer: torch.Tensor, x: torch.Tensor, out: torch.Tensor, rows: int) -> None:
        key = rows, x.dtype, buffer.get_device()
        if (call := self.calls.get(key)) is None:
            from .dispatch import first_call

            if len(self.calls) >= MOST_CALLS:
                self.calls.clear()
            self.calls[key] = first_call(self, buffer, x, out, rows)
        else:
            call(buffer, x, out)

    def unpack(self, buffer: torch.Tensor) -> Segmented:
        def vector(at: int, count: int, dtype: torch.dtype) -> torch.Tensor:
            return buffer[at : at + 4 * count].view(dtype).clone()

        segments = []
        for codec, place in zip(self.codecs, self.places, strict=True):
            codes, table = _views(buffer, codec, place, self.outputs)
            inputs = place.steps * STEP
            unpacked = codec.unpack_codes(codes, self.outputs), *codec.unpack_table(table, self.outputs)
            segments.append(
                Segment(codec.scalar, inputs, codec.group_size or inputs, *unpacked, codec.zeros == "float")
            )
        return Segmented(
            self.inputs,
            tuple(segments),
            gather=vector(self.gather_at, self.width, torch.int32) if self.gather_at else None,
            factors=vector(0, self.outputs, torch.float32),
            bias=vector(self.bias_at, self.outputs, torch.float32) if self.bias_at else None,
        )


def describe(weight: Segmented) -> tuple[Layout, int]:
    """The layout, and the size of its buffer."""
    size = 0

    def reserve(count: int) -> int:
        nonlocal size
        size += bits.round_up(count, ALIGNMENT)
        return size - bits.round_up(count, ALIGNMENT)

    reserve(4 * weight.outputs)
    bias_at = 0 if weight.bias is None else reserve(4 * weight.outputs)
    gather_at = 0 if weight.gather is None else reserve(weight.gather.nbytes)
    codecs, places = tuple(Codec.of(segment) for segment in weight.segments), []
    tiles = bits.ceil_div(weight.outputs, TILE)
    for codec, segment in zip(codecs, weight.segments, strict=True):
        steps = segment.inputs // STEP
        codes_at = reserve(tiles * steps * codec.step_bytes)
        places.append(Place(codes_at, reserve(tiles * codec.table_rows(steps) * codec.row_bytes), steps))
    wide_for = _wide_for(weight, codecs)
    return Layout(weight.outputs, weight.inputs, codecs, tuple(places), bias_at, gather_at, wide_for), size


def pack(weight: Segmented) -> tuple[Layout, torch.Tensor]:
    layout, size = describe(weight)
    buffer = torch.zeros(size, dtype=torch.uint8, device=weight.factors.device)
    for at, vector in ((0, weight.factors), (layout.bias_at, weight.bias), (layout.gather_at, weight.gather)):
        if vector is not None:
            buffer[at : at + vector.nbytes].view(vector.dtype).copy_(vector)
    for codec, place, segment in zip(layout.codecs, layout.places, weight.segments, strict=True):
        codes, table = _views(buffer, codec, place, weight.outputs)
        codec.pack_codes(segment.codes, codes)
        if codec.fields:
            table.copy_(bits.reinterpret(codec.pack_table(segment).flatten(1), torch.uint8))
    return layout, buffer


def _views(buffer: torch.Tensor, codec: Codec, place: Place, outputs: int) -> tuple[torch.Tensor, torch.Tensor]:
    """int32 [tiles, steps, words] codes, and the uint8 [tiles, bytes] table."""
    tiles, table_bytes = bits.ceil_div(outputs, TILE), codec.table_rows(place.steps) * codec.row_bytes
    codes = buffer[place.codes_at :][: tiles * place.steps * codec.step_bytes]
    table = buffer[place.table_at :][: tiles * table_bytes]
    return codes.view(torch.int32).view(tiles, place.steps, -1), table.view(tiles, table_bytes)


def _wide_for(weight: Segmented, codecs: tuple[Codec, ...]) -> tuple[torch.dtype, ...]:
    """The operand types in which some group's smallest weights would lose precision."""
    wide_for = []
    for activation in (FLOAT16, BFLOAT16):
        shortfalls = {shortfall(codec, activation) for codec in codecs}
        fits = len(shortfalls) == 1  # the epilogue restores one for all segments
        for segment in weight.segments:
            if fits and segment.scales is not None:
                smallest = segment.scales * (0.5 ** (max(shortfalls) + 1) if segment.scalar.is_float else 1)
                error = (smallest.to(activation.dtype) - smallest).abs()
                fits = bool((error <= smallest.abs() * 0.5**activation.mantissa_bits).all())
        if not fits:
            wide_for.append(activation.dtype)
    return tuple(wide_for)
