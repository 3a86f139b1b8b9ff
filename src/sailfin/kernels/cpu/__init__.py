"""CPU kernels."""

from dataclasses import dataclass

import torch

from ... import bits
from ...scalars import Scalar
from .. import panels
from ..segments import Granularity, Segment, Segmented

GRANULARITY = Granularity(32, (16,))


@dataclass(frozen=True)
class Layout:
    outputs: int
    inputs: int
    segments: tuple[tuple[Scalar, int, int, bool], ...]
    tensors: tuple[tuple[torch.dtype, tuple[int, ...]] | None, ...]

    def multiply(self, buffer: torch.Tensor, x: torch.Tensor, out: torch.Tensor, rows: int) -> None:
        panels.multiply(self.unpack(buffer), x, out)

    def unpack(self, buffer: torch.Tensor) -> Segmented:
        parts = buffer.split([4 * torch.Size(t[1]).numel() if t else 0 for t in self.tensors])
        found: list = [t and part.clone().view(t[0]).view(t[1]) for t, part in zip(self.tensors, parts, strict=True)]
        segments = [Segment(*s[:3], *found[3 + 3 * i : 6 + 3 * i], s[3]) for i, s in enumerate(self.segments)]
        return Segmented(self.inputs, tuple(segments), *found[:3])


def pack(w: Segmented) -> tuple[Layout, torch.Tensor]:
    tensors = [w.gather, w.factors, w.bias, *(t for s in w.segments for t in (s.codes, s.scales, s.zeros))]
    segments = tuple((s.scalar, s.inputs, s.group_size, s.float_zeros) for s in w.segments)
    shapes = tuple(None if t is None else (t.dtype, tuple(t.shape)) for t in tensors)
    buffer = torch.cat([bits.reinterpret(t, torch.uint8).flatten() for t in tensors if t is not None])
    return Layout(w.outputs, w.inputs, segments, shapes), buffer
