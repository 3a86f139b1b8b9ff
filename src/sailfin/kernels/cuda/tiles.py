"""The tiles that each path has, and which of them a layer can use."""

import functools
from dataclasses import replace

import torch

from .gpu import Gpu
from .layout import Layout
from .variant import Matmul, Tile, activation_of

_DIRECT = {turns: Tile("mma", 8, warps_n=1, rows=2, warps_k=turns, registers=128) for turns in (2, 4, 8)}
_STAGED = Tile("mma", 8, warps_n=2, warps_k=4, stages=5, depth=5, registers=128)
_WGMMA_64 = Tile("wgmma", 64, warps_n=8, stages=3, depth=3, registers=104)
_TALL = (144, 176, 208, 256)  # so that some number of tiles nearly fills the processors
TILES = {
    "wgmma": (
        Tile("resident", 8, warps_n=16, depth=4, window=1, registers=64),
        Tile("resident", 8, warps_n=16, depth=6, window=1, registers=64),
        _DIRECT[8],
        _STAGED,
        Tile("wgmma", 16, warps_n=4, stages=4, depth=4, window=2, registers=104),
        Tile("wgmma", 32, warps_n=4, stages=4, depth=4, window=2, registers=104),
        Tile("wgmma", 48, warps_n=4, stages=4, depth=4, window=2, registers=104),
        Tile("wgmma", 64, warps_n=4, stages=3, depth=3, registers=104),
        Tile("wgmma", 64, warps_n=4, stages=4, depth=4, window=2, registers=104),
        _WGMMA_64,
        *(Tile("wgmma", tokens, warps_n=4, stages=3, depth=3, registers=200) for tokens in (96, 128)),
        *(Tile("wgmma", tokens, warps_n=8, stages=4, depth=3, registers=232) for tokens in (80, 128)),
        *(Tile("wgmma", tokens, warps_n=8, stages=3, depth=3, registers=232, persistent=True) for tokens in _TALL),
    ),
    "mma": (
        _DIRECT[8],
        _DIRECT[2],
        _STAGED,
        Tile("mma", 8, warps_n=1, warps_k=8, stages=4, depth=4, registers=128),
        Tile("mma", 8, warps_n=1, rows=2, warps_k=4, stages=3, depth=3, registers=128),
        Tile("mma", 16, warps_n=2, warps_k=4, stages=4, depth=4, registers=128),
        Tile("mma", 16, warps_n=2, rows=4, warps_k=2, stages=4, depth=4),
        Tile("mma", 32, warps_n=2, rows=2, warps_k=4, stages=2, depth=2),
        Tile("mma", 32, warps_n=4, warps_k=2, stages=4, depth=4, registers=128),
        Tile("mma", 64, warps_n=4, rows=2, stages=3, depth=3),
        Tile("mma", 64, warps_n=8, rows=2, stages=3, depth=3),
    ),
    "triton": (Tile("triton", 16, warps_n=4), Tile("triton", 64, warps_n=4)),
    "torch": (),
}
# Experts make many blocks of little work, which small blocks balance best.
_FEW_ROWS_AN_EXPERT = (
    *_DIRECT.values(),
    Tile("mma", 8, warps_n=2, rows=2, registers=128),
    Tile("mma", 16, warps_n=4, rows=2, stages=4, depth=4, registers=128),
    Tile("mma", 32, warps_n=4, rows=2, stages=3, depth=3, registers=128),
)
EXPERT_TILES = TILES | {
    "wgmma": (
        *_FEW_ROWS_AN_EXPERT,
        Tile("wgmma", 32, warps_n=8, stages=4, depth=3, registers=104),
        _WGMMA_64,
        *(Tile("wgmma", tokens, warps_n=8, stages=5, depth=4, registers=232, persistent=True) for tokens in (80, 128)),
        Tile("wgmma", 160, warps_n=8, stages=3, depth=3, registers=232, persistent=True),
    ),
    "mma": (*_FEW_ROWS_AN_EXPERT, *TILES["mma"][-2:]),
}
EIGHT_BIT = (
    Tile("wgmma", 128, warps_n=8, stages=6, depth=4, registers=232),
    Tile("wgmma", 256, warps_n=8, stages=5, depth=4, registers=232, persistent=True),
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
    return tuple(filter(None, (variant_of(tile, layout, dtype, gpu, eight_bit) for tile in family)))


def variant_of(tile: Tile, layout: Layout, dtype: torch.dtype, gpu: Gpu, eight_bit: bool = False) -> Matmul | None:
    """None if it does not fit the GPU."""
    dependent, wide = gpu.capability >= 90 and tile.kernel != "triton", is_wide(layout, dtype) and not eight_bit
    options = layout.mode.gate, layout.experts > 0, layout.mode.activations if eight_bit else None
    scatters = tile.kernel == "resident" and layout.gather_at > 0 and dtype != torch.float32 and layout.inputs % 64 == 0
    return _fit(Matmul(tile, layout.codecs, dtype, layout.outputs % 2 == 0, dependent, wide, *options, scatters), gpu)


@functools.cache
def _fit(nominal: Matmul, gpu: Gpu) -> Matmul | None:
    """Wider types get a shorter queue: the same bytes are on their way, in the same registers or shared memory."""
    tile, widths = nominal.tile, sorted(codec.code_words + codec.table_words for codec in nominal.codecs)
    words = sum(widths[-1 if tile.queues_in_shared else -2 :])
    if tile.kernel == "mma" and not tile.stages:  # scaling the sums takes fewer registers
        nominal = replace(nominal, codecs=tuple(replace(codec, lift=0) for codec in nominal.codecs))
    shortest = 2 if tile.queues_in_shared else 1
    for depth in range(max(shortest, min(tile.depth, tile.depth * NOMINAL_WORDS // words)), shortest - 1, -1):
        stages = depth if tile.kernel == "mma" and tile.stages else tile.stages
        variant = replace(nominal, tile=replace(tile, depth=depth, stages=stages, window=min(tile.window, depth - 1)))
        if variant.shared_bytes(1) <= gpu.shared_bytes:
            return variant
    return None
