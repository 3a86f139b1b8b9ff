"""The one packed form of a segment that every GPU kernel reads.

The unit is a tile of 16 outputs by a step of 128 inputs, in the register order of the tensor cores. Lane 4g + t of a
warp holds output 2g + h and input 16j + 8u + 2t + e as half e of pair 4j + 2u + h. Its 32 pairs are two bit streams
side by side, in the low and the high halves of 2 * bits words, so one mask yields a whole pair. With 3 bits:

    bit        31        19  16 15         3   0
    word 0      5 ...  1 | 0    | 5 ...  1 | 0      pair 5 goes on in word 1
                    e = 1            e = 0

Codes are stored as [tile][step][vector][lane][4 words], with a last vector of 2 words for odd widths. Scales and zero
points are a table of [tile][row][g][group in row][scale, zero][h]; a row is a step, or a group if that is longer.
"""

from dataclasses import dataclass
from typing import Literal

import torch

from ... import bits
from ...scalars import Scalar
from ..segments import Segment

STEP = 128
TILE = 16
TABLE_DTYPES = {1: torch.uint8, 2: torch.float16, 4: torch.float32}
BYTE_SHIFT = 7  # a one-byte scale is bits 14 to 7 of a float16: any E4M3 scale, or a power of two

# [N, K] is (tile, g, h, step, j, u, t, e); lanes hold it as (tile, step, g, t, e, j, u, h).
_LANE_ORDER = (0, 3, 1, 6, 7, 4, 5, 2)
_MATRIX_ORDER = tuple(_LANE_ORDER.index(axis) for axis in range(len(_LANE_ORDER)))
_CODES_PER_SLAB = 1 << 27  # bounds the temporaries of packing


@dataclass(frozen=True)
class Codec:
    """All that a kernel is compiled for about a segment: nothing here depends on its size."""

    scalar: Scalar
    group_size: int  # 0: one group
    scaled: bool
    zeros: Literal["none", "int", "float"]
    entry_bytes: int
    lift: int = 0  # if not 0, codes are read as subnormal floats, and their scales may grow by this power of two

    @classmethod
    def of(cls, segment: Segment, lift: int = 0) -> "Codec":
        entries = [table for table in (segment.scales, segment.zeros) if table is not None]
        entry_bytes = 2 if all(torch.equal(table.half().float(), table) for table in entries) else 4
        if entry_bytes == 2 and segment.scalar.is_float and segment.group_size < STEP:
            entry_bytes = 2 if (entries[0].half().view(torch.int16) & ~(0xFF << BYTE_SHIFT)).any() else 1
        return cls(
            segment.scalar,
            group_size=segment.group_size if segment.groups > 1 else 0,
            scaled=segment.scales is not None,
            zeros="none" if segment.zeros is None else "float" if segment.float_zeros else "int",
            entry_bytes=entry_bytes,
            lift=lift,
        )

    @property
    def code_words(self) -> int:
        """Per lane and step."""
        return 2 * self.scalar.bits

    @property
    def step_bytes(self) -> int:
        """Of codes, per tile."""
        return 32 * 4 * self.code_words

    @property
    def groups_per_row(self) -> int:
        return max(1, STEP // (self.group_size or STEP))

    @property
    def steps_per_row(self) -> int:
        """0 if all steps share one row."""
        return bits.ceil_div(self.group_size, STEP)

    @property
    def fields(self) -> int:
        return self.scaled + (self.zeros != "none")

    @property
    def exact_values(self) -> bool:
        """Whether the weights are small integers times a scale, which may then be applied later."""
        return self.scaled and not self.scalar.is_float and self.zeros != "float" and not self.lift

    def scales_sums(self, tokens: int) -> bool:
        """With few tokens, a group has fewer sums to scale than weights."""
        return self.exact_values and self.groups_per_row * tokens <= 32

    @property
    def table_words(self) -> int:
        """Per lane and row."""
        return self.groups_per_row * self.fields * 2 * self.entry_bytes // 4

    @property
    def row_bytes(self) -> int:
        """Of the table, per tile."""
        return 8 * 4 * self.table_words

    def table_rows(self, steps: int) -> int:
        return bits.ceil_div(steps, self.steps_per_row or steps)

    def pack_codes(self, codes: torch.Tensor, into: torch.Tensor) -> None:
        """Row streams int32 [N, words] -> int32 [experts, tiles, steps, words of a step]."""
        width, steps, vectors = self.scalar.bits, into.shape[2], self.code_words // 4
        for rows, packed in _slabs(codes, into):
            values = bits.unpack(rows, width, steps * STEP)
            values = torch.nn.functional.pad(values, (0, 0, 0, -len(rows) % TILE))
            streams = values.reshape(-1, 8, 2, steps, 8, 2, 4, 2).permute(_LANE_ORDER).reshape(-1, 32)
            halves = bits.reinterpret(bits.pack(streams, width), torch.int16).view(-1, steps, 32, 2, self.code_words)
            words = bits.reinterpret(halves.transpose(3, 4), torch.int32)[..., 0]
            words = words.unflatten(0, packed.shape[:2])
            whole = words[..., : vectors * 4].unflatten(4, (vectors, 4)).transpose(3, 4)
            packed[..., : vectors * 128] = whole.flatten(3)
            packed[..., vectors * 128 :] = words[..., vectors * 4 :].flatten(3)

    def unpack_codes(self, packed_codes: torch.Tensor, outputs: int) -> torch.Tensor:
        width, steps, vectors = self.scalar.bits, packed_codes.shape[2], self.code_words // 4
        codes = packed_codes.new_empty(outputs, bits.word_count(steps * STEP, width))
        for rows, slab in _slabs(codes, packed_codes):
            packed = slab.flatten(0, 1)
            whole = packed[..., : vectors * 128].unflatten(2, (vectors, 32, 4)).transpose(2, 3).flatten(3)
            words = torch.cat([whole, packed[..., vectors * 128 :].unflatten(2, (32, self.code_words % 4))], 3)
            halves = bits.reinterpret(words[..., None], torch.int16).transpose(3, 4)
            streams = bits.unpack(bits.reinterpret(halves, torch.int32), width, 32)
            values = streams.reshape(-1, steps, 8, 4, 2, 8, 2, 2).permute(_MATRIX_ORDER).reshape(-1, steps * STEP)
            rows[:] = bits.pack(values[: len(rows)], width)
        return codes

    def pack_table(self, segment: Segment) -> torch.Tensor:
        """-> [tiles, rows, 8, groups in row, fields, 2]."""
        entries = torch.stack([table for table in (segment.scales, segment.zeros) if table is not None], 2)
        entries = torch.nn.functional.pad(entries, (0, 0, 0, 0, 0, -len(entries) % TILE))
        if self.entry_bytes == 1:
            entries = entries.half().view(torch.int16) >> BYTE_SHIFT
        entries = entries.to(TABLE_DTYPES[self.entry_bytes]).unflatten(1, (-1, self.groups_per_row))
        return entries.unflatten(0, (-1, 8, 2)).permute(0, 3, 1, 4, 5, 2)

    def unpack_table(self, table: torch.Tensor, outputs: int) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        """uint8 [tiles, bytes] -> float32 [N, groups] scales and zero points."""
        if not self.fields:
            return None, None
        entries = table.view(TABLE_DTYPES[self.entry_bytes]).unflatten(1, (-1, 8, self.groups_per_row, self.fields, 2))
        if self.entry_bytes == 1:
            entries = (entries.short() << BYTE_SHIFT).view(torch.float16)
        entries = entries.permute(4, 0, 2, 5, 1, 3).reshape(self.fields, len(table) * TILE, -1)[:, :outputs].float()
        return entries[0] if self.scaled else None, entries[-1] if self.zeros != "none" else None


def lift_for(segments: tuple[Segment, ...]) -> int:
    """Symmetric integers decode in one instruction less, if their scales are near enough for float16's last places."""
    lift = min(segment.scalar.bits for segment in segments)
    for segment in segments:
        if lift == 1 or segment.scalar.is_float or segment.scales is None or segment.zeros is not None:
            return 0
        lifted = segment.scales.abs().half() * 2.0**lift
        if not ((segment.scales == 0) | (lifted >= 2.0 ** (12 - segment.scalar.bits)) & lifted.isfinite()).all():
            return 0
    return lift


def _slabs(codes: torch.Tensor, packed: torch.Tensor) -> zip:
    """Whole experts at a time, or parts of the only matrix."""
    axis = int(len(packed) == 1)
    rows = TILE * (1 if axis else packed.shape[1])
    count = max(1, _CODES_PER_SLAB // (packed.shape[2] * STEP * rows))
    return zip(codes.split(count * rows), packed.split(count, axis), strict=True)
