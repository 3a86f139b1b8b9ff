"""The tiles that each path has, and which of them a layer can use."""

import functools
from dataclasses import replace
from typing import Any

import torch

from .gpu import Gpu
from .layout import Layout
from .residence import MOST_WARPS
from .variant import Matmul, Tile, activation_of


def _mma(tokens: int, warps_n: int, rows: int = 1, stages: int = 0, **options: Any) -> Tile:
    parts = 2 if tokens * rows < 64 else 4
    return Tile("mma", tokens, warps_n, rows, stages=stages, depth=stages or 2, parts=parts, **options)


def _resident(tokens: int, registers: int) -> Tile:
    return Tile("resident", tokens, MOST_WARPS, depth=4, window=1, registers=registers)


def _wgmma(*widths: int, registers: int, **options: Any) -> Tile:
    return Tile("wgmma", widths[-1], min(512 // registers, 4) * 4, registers=registers, narrower=widths[:-1], **options)


_DIRECT = {turns: _mma(8, warps_n=1, rows=2, warps_k=turns, registers=128) for turns in (2, 4, 8)}
TILES = {
    "wgmma": (
        _resident(1, registers=56),
        _resident(4, registers=64),
        _resident(8, registers=64),
        _DIRECT[8],
        _wgmma(16, 24, 32, registers=80, depth=4, window=2, parts=2),
        _wgmma(16, 24, 32, registers=128, depth=3, window=2, parts=2, rows=2),
        _wgmma(40, 48, 56, 64, registers=128, depth=4, window=2, parts=2),
        _wgmma(72, 80, 96, 104, 112, 128, registers=128, depth=3),
        _wgmma(144, 160, 176, 192, registers=168, depth=3, persistent=True),
        _wgmma(200, 208, 216, 224, 240, 256, registers=255, depth=3, persistent=True),
    ),
    "mma": (
        _DIRECT[8],
        _DIRECT[2],
        _mma(8, warps_n=2, warps_k=4, stages=5, registers=128),
        _mma(8, warps_n=1, warps_k=8, stages=4, registers=128),
        _mma(8, warps_n=1, rows=2, warps_k=4, stages=3, registers=128),
        _mma(16, warps_n=2, warps_k=4, stages=4, registers=128),
        _mma(16, warps_n=2, rows=4, warps_k=2, stages=4),
        _mma(32, warps_n=2, rows=2, warps_k=4, stages=2),
        _mma(32, warps_n=4, warps_k=2, stages=4, registers=128),
        _mma(64, warps_n=4, rows=2, stages=3),
        _mma(64, warps_n=8, rows=2, stages=3),
    ),
    "triton": (Tile("triton", 16, warps_n=4), Tile("triton", 64, warps_n=4)),
    "torch": (),
}
# Experts make many blocks of little work, which small blocks balance best.
_FEW_ROWS_AN_EXPERT = (
    *_DIRECT.values(),
    _mma(8, warps_n=2, rows=2, registers=128),
    _mma(16, warps_n=4, rows=2, stages=4, registers=128),
    _mma(32, warps_n=4, rows=2, stages=3, registers=128),
)
EXPERT_TILES = TILES | {
    "wgmma": (
        *_FEW_ROWS_AN_EXPERT,
        _wgmma(16, 32, 48, 64, registers=128, depth=4, parts=2),
        _wgmma(16, 32, 48, 64, registers=128, depth=4, persistent=True),
        _wgmma(48, 64, 80, 96, 112, 128, registers=128, depth=3),
        _wgmma(128, 160, 192, 256, registers=255, depth=3, persistent=True),
    ),
    "mma": (*_FEW_ROWS_AN_EXPERT, *TILES["mma"][-2:]),
}
EIGHT_BIT = (
    _wgmma(96, 112, 128, registers=128, depth=3, parts=2),
    _wgmma(160, 176, 192, 208, 224, 256, registers=255, depth=4, parts=2, persistent=True),
)
NOMINAL_WORDS = 12  # the most that a lane's share of a step may be at the depths above


def is_wide(layout: Layout, dtype: torch.dtype) -> bool:
    return activation_of(dtype).dtype in layout.wide_for


def variants(layout: Layout, dtype: torch.dtype, gpu: Gpu, path: str, eight_bit: bool = False) -> tuple[Matmul, ...]:
    """Every matmul kernel that this path may use for a layout."""
    eight_bit &= path == "wgmma"
    if is_wide(layout, dtype) and path != "triton" and not eight_bit:
        return ()
    family = EIGHT_BIT if eight_bit else (EXPERT_TILES if layout.experts else TILES)[path]
    if layout.mode.batch_invariant:
        # These add a row's products in one order: step by step, with scaled weights.
        family = tuple(tile for tile in family if tile.kernel == path and (path == "wgmma" or tile.tokens == 64))
    found = list(filter(None, (variant_of(tile, layout, dtype, gpu, eight_bit) for tile in family)))
    return *found, *(replace(variant, gathers=False) for variant in found if variant.gathers)


def variant_of(tile: Tile, layout: Layout, dtype: torch.dtype, gpu: Gpu, eight_bit: bool = False) -> Matmul | None:
    """None if it does not fit the GPU."""
    dependent, wide = gpu.capability >= 90 and tile.kernel != "triton", is_wide(layout, dtype) and not eight_bit
    options = layout.mode.gate, layout.experts > 0, layout.mode.activations if eight_bit else None
    gathers = tile.kernel == "resident" and layout.sources_at > 0 and dtype != torch.float32 and layout.inputs % 64 == 0
    return _fit(Matmul(tile, layout.codecs, dtype, layout.outputs % 2 == 0, dependent, wide, *options, gathers), gpu)


@functools.cache
def _fit(nominal: Matmul, gpu: Gpu) -> Matmul | None:
    """Wider types get a shorter queue: the same bytes are on their way, in the same registers or shared memory."""
    tile, widths = nominal.tile, sorted(codec.code_words + codec.table_words for codec in nominal.codecs)
    words = sum(widths[-1 if tile.queues_in_shared else -2 :])
    if tile.kernel == "mma" and not tile.stages:  # scaling the sums takes fewer registers
        nominal = replace(nominal, codecs=tuple(replace(codec, lift=0) for codec in nominal.codecs))
    shortest = 3 if tile.kernel == "resident" else 2 if tile.queues_in_shared else 1
    for depth in range(max(shortest, min(tile.depth, tile.depth * NOMINAL_WORDS // words)), shortest - 1, -1):
        stages = depth if tile.kernel == "mma" and tile.stages else tile.stages
        variant = replace(nominal, tile=replace(tile, depth=depth, stages=stages, window=min(tile.window, depth - 1)))
        if tile.kernel != "mma" or variant.shared_bytes <= gpu.shared_bytes:  # the others' plans check this
            return variant
    return None
