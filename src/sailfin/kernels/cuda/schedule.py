"""Which tiles of y a block of the `wgmma` kernel works on.

The grid is (split of K, tokens, outputs), or (split of K, outputs, routes). If the tiles do not all fit on the GPU at
once, a persistent kernel's is (1, stride, 1) instead, and each block takes every `stride`-th tile.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .routing import read_route, take_route

BAND = gl.constexpr(6)  # tiles of tokens that sweep over the outputs together, so that their x stays in L2


class Work(NamedTuple):
    M: gl.tensor
    routes: gl.tensor
    height: gl.tensor
    token_tiles: gl.tensor
    output_tiles: gl.tensor
    stride: gl.tensor


class Origin(NamedTuple):
    expert: gl.tensor
    token: gl.tensor  # -1: no such tile
    rows: gl.tensor
    column: gl.tensor  # which of the tiles of outputs


@gluon.jit
def _origin(work: Work, row: gl.tensor, column: gl.tensor, V: gl.constexpr) -> Origin:
    expert, token, end = gl.to_tensor(0), row * work.height, work.M
    if V.grouped:
        expert, token, end, _ = read_route(work.routes, row)
    return Origin(expert, gl.where(token < end, token, -1), gl.minimum(end - token, work.height), column)


@gluon.jit
def nth_origin(work: Work, tile: gl.tensor, V: gl.constexpr) -> Origin:
    """With no stride there is no such tile."""
    origin = Origin(gl.to_tensor(0), gl.to_tensor(-1), gl.to_tensor(0), gl.to_tensor(0))
    if V.tile.persistent and (work.stride > 0) & (tile < work.token_tiles * work.output_tiles):
        band = 1 if V.grouped else BAND
        top = tile // (band * work.output_tiles) * band
        down, tile = gl.minimum(work.token_tiles - top, band), tile - top * work.output_tiles
        origin = _origin(work, top + tile % down, tile // down, V)
    return origin


@gluon.jit
def begin(M: gl.tensor, routes: gl.tensor, tiling: gl.tuple, V: gl.constexpr) -> gl.tuple:
    """The work, and this block's first tile."""
    height, token_tiles, output_tiles, stride = tiling
    if V.grouped:
        token_tiles = take_route(routes, gl.program_id(2), V)[3]
    work = Work(M, routes, height, token_tiles, output_tiles, stride)
    if V.tile.persistent and stride > 0:
        origin = nth_origin(work, gl.program_id(1), V)
    else:
        origin = _origin(work, gl.program_id(2 if V.grouped else 1), gl.program_id(1 if V.grouped else 2), V)
    return work, origin
