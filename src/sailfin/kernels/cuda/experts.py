"""A call of an expert layer: route, two grouped products, combine. The host never learns the routing."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from ...bits import ceil_div, round_up
from ...errors import InputError
from . import costs, launch
from .call import Call, reads_x
from .costs import Choice
from .gpu import Gpu
from .layout import Layout
from .plans import tile_rows
from .variant import Combine, Matmul, Route

MOST_EXPERTS = 2048  # the routing kernel keeps a count for each in registers
MOST_PAIRS = 1 << 15  # in one pass, which bounds the scratch memory, the grid and the fields of a route
SELF_ROUTED_PAIRS = 32  # one id for each lane


def plan(
    layouts: Sequence[Layout],
    candidates: Sequence[Sequence[Matmul]],
    ids: torch.Tensor,
    weights: torch.Tensor,
    gpu: Gpu,
) -> Callable[..., None]:
    """What runs calls with ids and weights like these."""
    if max(layouts[0].experts, ids.shape[1]) > MOST_EXPERTS:
        raise InputError(f"on a GPU, the number of experts and top_k are limited to {MOST_EXPERTS}")
    most = MOST_PAIRS // ids.shape[1]
    calls = {
        count: ExpertsCall(layouts, choose(layouts, candidates, count * ids.shape[1], gpu), ids[:count], weights, gpu)
        for count in set(map(len, ids.split(most)))
    }

    def in_passes(packed: torch.Tensor, down_packed: torch.Tensor, *per_token: torch.Tensor) -> None:
        for parts in zip(*(tensor.split(most) for tensor in per_token), strict=True):
            calls[len(parts[0])](packed, down_packed, *parts)

    return calls.get(len(ids), in_passes)


def choose(
    layouts: Sequence[Layout], candidates: Sequence[Sequence[Matmul]], pairs: int, gpu: Gpu
) -> tuple[Choice, Choice]:
    """Both products follow the same routes, so their tiles have the same number of rows."""
    first, down = (
        {
            tile_rows(*choice): (time, choice)
            for time, choice in sorted(costs.weighed(own, layout, pairs, gpu), key=lambda pair: -pair[0])
        }
        for layout, own in zip(layouts, candidates, strict=True)
    )
    height = min(sorted(first.keys() & down.keys()), key=lambda height: first[height][0] + down[height][0])
    return first[height][1], down[height][1]


def can_route_itself(layout: Layout, variant: Matmul) -> bool:
    return variant.dependent and (variant.tile.kernel, variant.tile.tokens) == ("mma", 8) and reads_x(layout, variant)


def route_variant(experts: int, pairs: int, dependent: bool) -> Route:
    return Route(max(32, 1 << (experts - 1).bit_length()), 128 if pairs <= 256 else 4096, dependent)


def combine_variant(down: Layout, variant: Matmul, weights_dtype: torch.dtype) -> Combine:
    return Combine(variant.dtype, weights_dtype, down.outputs % 8 == 0, variant.dependent)


class ExpertsCall:
    """For up to MOST_PAIRS (token, slot) pairs."""

    def __init__(
        self, layouts: Sequence[Layout], choices: Sequence[Choice], ids: torch.Tensor, weights: torch.Tensor, gpu: Gpu
    ) -> None:
        (first, down), (tokens, top_k), variant = layouts, ids.shape, choices[0][0]
        pairs, height, id_words = tokens * top_k, tile_rows(*choices[0]), ids.element_size() // 4
        products = [(layout, *choice) for layout, choice in zip(layouts, choices, strict=True)]
        self_routed = pairs <= SELF_ROUTED_PAIRS and all(can_route_itself(*product[:2]) for product in products)
        busy = pairs if self_routed else min(first.experts, pairs)
        entries = busy + (pairs - busy) // height
        self.first, self.down = (
            Call(layout, pairs, gpu, replace(chosen, self_routed=self_routed), own, (entries, top_k, id_words))
            for layout, chosen, own in products
        )
        self.route = None
        if not self_routed:
            route = route_variant(first.experts, pairs, variant.dependent)
            arguments: tuple = (0,) * 4 + (id_words, pairs, first.experts, top_k, height, entries)
            self.route = launch.launcher(route, gpu, (first.experts + 1, 1, 1), arguments)
        combine = combine_variant(down, variant, weights.dtype)
        arguments = (0,) * 4 + (id_words * self_routed, first.experts, top_k, down.outputs)
        self.combine = launch.launcher(combine, gpu, (tokens, ceil_div(down.outputs, combine.block), 1), arguments)
        row_bytes = (8, 4, down.inputs * variant.dtype.itemsize, down.outputs * variant.dtype.itemsize)
        sizes = (round_up(size, 128) for size in (8 * entries, *(pairs * size for size in row_bytes)))
        *self.offsets, self.scratch_bytes = itertools.accumulate(sizes, initial=0)

    def __call__(
        self,
        packed: torch.Tensor,
        down_packed: torch.Tensor,
        x: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
        out: torch.Tensor,
    ) -> None:
        scratch = packed.new_empty(self.scratch_bytes)
        start = scratch.data_ptr()
        routes, origins, rows, hidden, y = (start + offset for offset in self.offsets)
        if self.route:
            self.route(ids.data_ptr(), routes, origins, rows)
        else:
            routes = rows = ids.data_ptr()
            x = x.clone() if x.data_ptr() % 16 else x  # with no origins, the rows cannot be rewritten
        self.first.run(packed, x.data_ptr(), self.first.layout.inputs, 1, hidden, routes, origins)
        self.down.run(down_packed, hidden, self.down.layout.inputs, 1, y, routes, origins)
        self.combine(y, rows, weights.data_ptr(), out.data_ptr())
