"""The two multipliers of bfloat16: Intel's matrix unit, and AMD's vector instruction.

Both read tiles of 16 rows of 64 bytes: 16 rows of x by 32 inputs, or 16 pairs of inputs by 16 outputs.
"""

import itertools
import math
from collections.abc import Sequence

import torch

from . import targets
from .driver import SUMS_BYTES
from .spans import Variant
from .vectors import CACHE_LINE, F32, I8, I16, I32, I64, VOID, Address, Code, Value, Variable, vector

TILE_HEIGHT, TILE_WIDTH, TILE_BYTES, TILE_INPUTS = 16, 64, 1024, 32


class Unit:
    BLOCK_ROWS: int

    def __init__(self, code: Code) -> None:
        self.code = code

    @staticmethod
    def least_rows(variants: Sequence[Variant]) -> float:
        """Where its products have paid for decoding to bfloat16."""
        raise NotImplementedError

    def add_products(self, x: Value, x_stride: Value, blocks: Value, weights: Value, steps: Value, sums: Value) -> None:
        """Adds blocks of rows times a slice to their sums. `x_stride` leads to the tiles of the next 16 rows."""
        raise NotImplementedError

    def round_pairs(self, first: Value, second: Value) -> Value:
        """Each lane gets both vectors' values as bfloat16."""
        halves = self.code.call("x86.avx512bf16.cvtne2ps2bf16.512", vector(I16, 32), second, first)
        return halves.pick(lane // 2 + 16 * (lane % 2) for lane in range(32))


class MatrixUnit(Unit):
    """AMX has eight tile registers: four for sums, and two for each operand."""

    BLOCK_ROWS = 2 * TILE_HEIGHT

    @staticmethod
    def least_rows(variants: Sequence[Variant]) -> float:
        return 20

    def add_products(self, x: Value, x_stride: Value, blocks: Value, weights: Value, steps: Value, sums: Value) -> None:
        corners = list(itertools.product(range(2), range(2)))
        self.start()
        with self.code.loop(blocks) as block:
            block_sums = sums.address() + block * (self.BLOCK_ROWS * SUMS_BYTES)
            places = [block_sums + (down * TILE_HEIGHT * SUMS_BYTES + across * TILE_WIDTH) for down, across in corners]
            for tile, place in enumerate(places):
                self.load(tile, place, SUMS_BYTES, passing=True)
            with self.code.loop(steps) as step:
                for tile, (down, across) in enumerate(corners):
                    if across == 0:
                        source = x.address() + (block * 2 + down) * x_stride + step * TILE_BYTES
                        self.load(4 + down, source, TILE_WIDTH, passing=True)
                    if down == 0:
                        self.load(6 + across, weights.address() + (step * 2 + across) * TILE_BYTES, TILE_WIDTH)
                    self.multiply_add(tile, 4 + down, 6 + across)
            for tile, place in enumerate(places):
                self.store(tile, place, SUMS_BYTES)
        self.end()

    def _emit(self, name: str, tiles: Sequence[int], *arguments: Value | Address) -> None:
        self.code.call(f"x86.{name}", VOID, *(self.code.constant(I8, [tile]) for tile in tiles), *arguments)

    def start(self) -> None:
        palette, widths, heights = [1] + [0] * 15, [TILE_WIDTH, 0] * 8 + [0] * 16, [TILE_HEIGHT] * 8 + [0] * 8
        shapes = self.code.stack(64)
        shapes.store(self.code.constant(I8, palette + widths + heights))
        self._emit("ldtilecfg", [], shapes)

    def end(self) -> None:
        self._emit("tilerelease", [])

    def load(self, tile: int, source: Address, stride: int, passing: bool = False) -> None:
        """Data that is `passing` does not displace the first-level cache."""
        self._emit("tileloaddt164" if passing else "tileloadd64", [tile], source, self.code.constant(I64, [stride]))

    def store(self, tile: int, destination: Address, stride: int) -> None:
        self._emit("tilestored64", [tile], destination, self.code.constant(I64, [stride]))

    def multiply_add(self, sums: int, x: int, weights: int) -> None:
        self._emit("tdpbf16ps", [sums, x, weights])


class VectorUnit(Unit):
    """AVX-512's product of pairs, which on AMD's CPUs is as fast as that of 16-bit integers and needs no scaling."""

    BLOCK_ROWS = TILE_HEIGHT // 2

    @staticmethod
    def least_rows(variants: Sequence[Variant]) -> float:
        if any(variant.coding.uses_floats for variant in variants):
            return 12
        # Only the shortest spans, or short ones with zero points, spend enough on scaling.
        costly = (v.small_group == 16 or (v.small_group and v.zeros and not v.triples) for v in variants)
        return 64 if all(costly) else math.inf

    def add_products(self, x: Value, x_stride: Value, blocks: Value, weights: Value, steps: Value, sums: Value) -> None:
        cells = list(itertools.product(range(self.BLOCK_ROWS), range(2)))
        with self.code.loop(blocks) as block:
            block_x = x.address() + (block >> 1) * x_stride + (block & 1) * (TILE_BYTES // 2)
            block_sums = sums.address() + block * (self.BLOCK_ROWS * SUMS_BYTES)
            places = {(row, across): block_sums + (row * SUMS_BYTES + across * TILE_WIDTH) for row, across in cells}
            totals = {cell: Variable(place.load(F32, 16)) for cell, place in places.items()}
            with self.code.loop(steps) as step:
                step_x, step_weights = block_x + step * TILE_BYTES, weights.address() + step * (2 * TILE_BYTES)
                for pair in range(TILE_HEIGHT):
                    if pair % 2 == 0:
                        (step_x + (TILE_BYTES + pair // 2 * CACHE_LINE)).prefetch()
                    terms = [(step_weights + (n * TILE_BYTES + pair * TILE_WIDTH)).load(I32, 16) for n in range(2)]
                    for row in range(self.BLOCK_ROWS):
                        # Folded into both products, the load would run twice.
                        inputs = self.pin((step_x + (row * TILE_WIDTH + 4 * pair)).load(I32).spread(16))
                        for across, term in enumerate(terms):
                            totals[row, across].value = self.dot(totals[row, across].value, term, inputs)
            for cell, place in places.items():
                place.store(totals[cell].value)

    def dot(self, total: Value, weights: Value, x: Value) -> Value:
        # Older LLVMs declare the intrinsic on words, and newer ones upgrade that form.
        return self.pin(self.code.call("x86.avx512bf16.dpbf16ps.512", total.type, total, weights, x))

    def pin(self, value: Value) -> Value:
        return value.pinned("v")


def choose(target: targets.Target) -> type[Unit] | None:
    features = targets.cpu_features()
    if target.name != "avx512" or "avx512bf16" not in features:
        return None
    if features >= {"amx-tile", "amx-bf16"} and torch.cpu._init_amx():  # which asks the system for use of the tiles
        return MatrixUnit
    return VectorUnit if "sse4a" in features else None  # only AMD has SSE4a
