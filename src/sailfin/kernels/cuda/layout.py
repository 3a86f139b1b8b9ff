"""A layer's packed buffer: float32 factors, then bias, x's order, and each segment's codes and table.

A stack is one such buffer for each expert.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from ... import bits
from ..segments import PLAIN, Mode, Segment, Segmented
from .codec import STEP, TILE, Codec, lift_for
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
    sources_at: int  # the gather again, as 16-bit offsets of bytes in a row with zeros at its end; 0: none
    wide_for: tuple[torch.dtype, ...]  # operand types that cannot hold these weights
    size: int  # in bytes, of one expert
    mode: Mode = PLAIN
    experts: int = 0
    calls: dict = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def width(self) -> int:
        """Inputs with their padding."""
        return STEP * sum(place.steps for place in self.places)

    def multiply(self, buffer: torch.Tensor, x: torch.Tensor, out: torch.Tensor, rows: int) -> None:
        key = rows, x.dtype, buffer.get_device()
        if (call := self.calls.get(key)) is None:
            from .dispatch import first_call

            self._remember(key, first_call(self, buffer, x, out, rows))
        else:
            call(buffer, x, out)

    def multiply_experts(
        self,
        buffer: torch.Tensor,
        down: "Layout",
        down_buffer: torch.Tensor,
        x: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
        out: torch.Tensor,
    ) -> None:
        key = id(down), ids.shape, x.dtype, ids.dtype, weights.dtype, buffer.get_device()
        if (call := self.calls.get(key)) is None:
            from .dispatch import first_experts_call

            # The call holds `down`, so no other layout can get its id.
            self._remember(key, first_experts_call(self, down, buffer, down_buffer, x, ids, weights, out))
        else:
            call(buffer, down_buffer, x, ids, weights, out)

    def _remember(self, key: tuple, call: object) -> None:
        if len(self.calls) >= MOST_CALLS:
            self.calls.clear()
        self.calls[key] = call

    @property
    def pitch(self) -> int:
        return bits.round_up(self.outputs, TILE) if self.experts else self.outputs

    def vector(self, buffer: torch.Tensor, at: int, count: int, dtype: torch.dtype) -> torch.Tensor:
        """[experts, count]."""
        return buffer.view(-1, self.size)[:, at : at + dtype.itemsize * count].view(dtype)

    def views(self, buffer: torch.Tensor, codec: Codec, place: Place) -> tuple[torch.Tensor, torch.Tensor]:
        """int32 [experts, tiles, steps, words] codes, and the uint8 [experts, tiles, bytes] table."""
        tiles, table_bytes = bits.ceil_div(self.outputs, TILE), codec.table_rows(place.steps) * codec.row_bytes
        codes = self.vector(buffer, place.codes_at, tiles * place.steps * codec.step_bytes // 4, torch.int32)
        table = buffer.view(-1, self.size)[:, place.table_at :][:, : tiles * table_bytes]
        return codes.unflatten(1, (tiles, place.steps, -1)), table.unflatten(1, (tiles, table_bytes))

    def unpack(self, buffer: torch.Tensor) -> Segmented:
        def floats(at: int) -> torch.Tensor:
            return self.vector(buffer, at, self.pitch, torch.float32).flatten().clone()

        segments, factors = [], floats(0)
        for codec, place in zip(self.codecs, self.places, strict=True):
            codes, table = self.views(buffer, codec, place)
            inputs = place.steps * STEP
            unpacked = codec.unpack_codes(codes, len(factors)), *codec.unpack_table(table.flatten(0, 1), len(factors))
            segments.append(
                Segment(codec.scalar, inputs, codec.group_size or inputs, *unpacked, codec.zeros == "float")
            )
        gather = (
            self.vector(buffer, self.gather_at, self.width, torch.int32).squeeze(0).clone() if self.gather_at else None
        )
        bias, padding = floats(self.bias_at) if self.bias_at else None, self.pitch - self.outputs
        return Segmented(self.inputs, tuple(segments), gather, factors, bias, self.mode, self.experts, padding)


def describe(weight: Segmented) -> Layout:
    size = 0

    def reserve(count: int) -> int:
        nonlocal size
        size += bits.round_up(count, ALIGNMENT)
        return size - bits.round_up(count, ALIGNMENT)

    reserve(4 * weight.outputs)
    bias_at = 0 if weight.bias is None else reserve(4 * weight.outputs)
    gather_at = 0 if weight.gather is None else reserve(4 * weight.gather.shape[-1])
    has_sources = weight.gather is not None and not weight.experts and weight.inputs < 1 << 15
    sources_at = reserve(2 * sum(segment.inputs for segment in weight.segments)) if has_sources else 0
    lift = lift_for(weight.segments)
    codecs, places = tuple(Codec.of(segment, lift) for segment in weight.segments), []
    tiles = bits.ceil_div(weight.outputs, TILE)
    for codec, segment in zip(codecs, weight.segments, strict=True):
        steps = segment.inputs // STEP
        codes_at = reserve(tiles * steps * codec.step_bytes)
        places.append(Place(codes_at, reserve(tiles * codec.table_rows(steps) * codec.row_bytes), steps))
    wide_for = _wide_for(weight, codecs)
    shape = weight.outputs, weight.inputs
    return Layout(
        *shape, codecs, tuple(places), bias_at, gather_at, sources_at, wide_for, size, weight.mode, weight.experts
    )


def pack(weight: Segmented) -> tuple[Layout, torch.Tensor]:
    layout = describe(weight)
    buffer = torch.zeros(layout.size * max(layout.experts, 1), dtype=torch.uint8, device=weight.factors.device)
    sources = None
    if weight.gather is not None and layout.sources_at:
        sources = (2 * weight.gather.where(weight.gather >= 0, weight.inputs)).short()
    for at, vector, count in (
        (0, weight.factors, layout.pitch),
        (layout.bias_at, weight.bias, layout.pitch),
        (layout.gather_at, weight.gather, layout.width),
        (layout.sources_at, sources, layout.width),
    ):
        if vector is not None:
            layout.vector(buffer, at, count, vector.dtype).copy_(vector.reshape(-1, count))
    for codec, place, segment in zip(layout.codecs, layout.places, weight.segments, strict=True):
        codes, table = layout.views(buffer, codec, place)
        codec.pack_codes(segment.codes, codes)
        if codec.fields:
            table.copy_(bits.reinterpret(codec.pack_table(segment).flatten(1), torch.uint8).view(table.shape))
    return layout, buffer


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
