"""Every tile and split of K, at the edges of its pipeline.

Only Sailfin's kernels run on the GPU here, so this also suits a sanitizer:

    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer python -m tests.edges
"""

import itertools
from dataclasses import replace

import torch

import sailfin
from sailfin.bits import ceil_div
from sailfin.kernels import eight_bit, panels
from sailfin.kernels.cuda import GRANULARITY, pack, tiles
from sailfin.kernels.cuda.call import Call
from sailfin.kernels.cuda.experts import ExpertsCall
from sailfin.kernels.cuda.gpu import gpu_at
from sailfin.kernels.cuda.plans import plans
from sailfin.kernels.cuda.tiling import Tiling
from sailfin.kernels.cuda.variant import MAX_SPLIT
from sailfin.kernels.segments import PLAIN, Mode, segment
from tests.weights import ERROR_LIMITS, KINDS, assert_matches, random_input, random_stack

TILES, EXPERT_TILES = (
    list(dict.fromkeys(tile for family in families.values() for tile in family))
    for families in (tiles.TILES, tiles.EXPERT_TILES)
)
# The kind of weight, the dtype of x, and 1 for an odd number of outputs.
CASES = [("int4", torch.float16, 0), ("exl2", torch.float32, 0), ("int8-g64-zeros", torch.bfloat16, 1)]
GATHERED_CASES = [("exl2", torch.float16, 0), ("int4-act-order", torch.bfloat16, 1)]
RESIDENT_TILES = [tile for tile in TILES if tile.kernel == "resident"]
EIGHT_BIT_CASES = [("int4", torch.float16, 0, "int8"), ("exl2", torch.float32, 1, "fp8")]
GATE = sailfin.Gate("silu", 1.702, 7.0, 1.0)


def shapes(tile, processors):
    """From fewer steps than the queue holds to several rounds, with ragged ends, and the grid's special cases."""
    if tile.kernel == "resident":
        for rows, n, k in (
            *[(1, 14, 200), (2, 30, 128 * 17), (8, 70, 128 * 67 - 64), (1, 18, 128 * 115), (7, 16, 128 * 3)],
            *[(3, 16 * 3 * processors - 6, 128 * 27), (5, 16 * 33 * processors, 320)],
        ):
            yield min(rows, tile.tokens), n, k
        return
    full = tile.warps_k * max(tile.stages, tile.depth)
    heights = itertools.cycle([tile.tokens + 1, 2 * tile.tokens, *(width - 3 for width in tile.narrower)])
    steps = itertools.cycle([2, max(2, full - 1), full + 1, 2 * full + 3])
    for _ in range(max(4, 2 + len(tile.narrower))):
        yield next(heights), tile.outputs + 2, 128 * next(steps) - 64
    yield 3, 14, 200
    yield 3, (processors // 2 + 1) * tile.outputs, 192  # padded with blocks that store nothing
    if tile.kernel == "mma":
        yield 1100, 2 * tile.outputs - 6, 192  # two bands
    if tile.persistent:  # two bands and several tiles in a block, with fewer steps than stages and with more
        yield from [(7 * tile.tokens - 20, 3 * 64 - 6, 100), (2 * tile.tokens, 10 * 64, 128 * 7)]


def small_gpu():
    """With so few processors, small shapes take several waves, and persistent blocks several tiles."""
    return replace(gpu_at(torch.cuda.current_device()), processors=6)


def has(gpu, tile):
    return ("wgmma" if tile.kernel == "resident" else tile.kernel) in gpu.paths


def tilings(variant, layout, height, gpu):
    """Every split, with the numbers of warps and the ring's room in turn."""
    warp_counts = itertools.cycle(range(4, variant.tile.warps_n + 1, 4))
    for split in (1, *range(1, min(MAX_SPLIT, layout.width // 128) + 1)):
        warps = next(warp_counts)
        fitting = [Tiling.of(variant, layout, height, warps, split, places, gpu) for places in range(1, 7)]
        yield from [plan for plan in fitting if plan][:: -1 if split % 2 else 1][:1]


def plans_to_try(variant, layout, rows, gpu):
    if variant.tile.kernel == "wgmma":
        return tilings(variant, layout, ceil_div(rows, ceil_div(rows, variant.tile.tokens)), gpu)
    return plans(variant, layout, rows, gpu)


def assert_close(y, expected, limit):
    assert (y.float() - expected).norm() <= limit * expected.norm()
    assert (y.float() - expected).abs().max() <= 8 * limit * expected.abs().max()


def check(tile, kind, dtype, odd, activations=None):
    """How many calls ran: none if this GPU lacks the tile."""
    gpu, calls = small_gpu(), 0
    for rows, n, k in shapes(tile, gpu.processors) if has(gpu, tile) else ():
        weight = KINDS[kind](n + odd, k, "cpu")
        segmented = segment(weight, GRANULARITY, Mode(activations=activations))[0]
        layout, packed = pack(segmented)
        variant = tiles.variant_of(tile, layout, dtype, gpu, bool(activations))
        if variant is None:
            break
        x, packed = random_input(weight, rows, dtype), packed.cuda()
        for plan in plans_to_try(variant, layout, rows, gpu):
            y = torch.full((rows, n + odd), torch.nan, dtype=dtype).cuda()
            Call(layout, rows, gpu, variant, plan)(packed, x.cuda(), y)
            if activations:
                eight_bit.multiply(segmented, x, expected := torch.empty(y.shape))
                assert_close(y.cpu(), expected, 1e-2)  # some weights round the other way
            else:
                assert_matches(y.cpu(), weight, x)
            calls += 1
    return calls


def check_experts(tile, kind, dtype):
    """Experts with no rows, one row and several tiles of rows, and pairs with no expert."""
    gpu = small_gpu()
    if not has(gpu, tile):
        return 0
    stacks = random_stack(kind, 5, 2 * 320, 448, "cpu"), random_stack(kind, 5, 90, 320, "cpu")
    first, down = (
        segment(stack, GRANULARITY, mode)[0] for stack, mode in zip(stacks, (Mode(GATE), PLAIN), strict=True)
    )
    layouts, buffers = zip(pack(first), pack(down), strict=True)
    variants = [tiles.variant_of(tile, layout, dtype, gpu) for layout in layouts]
    if not all(variants):
        return 0
    calls = 0
    # Up to 32 pairs, blocks may route themselves.
    for tokens, id_dtype in ((10, torch.int64), (2 * tile.tokens + 3, torch.int32)):
        ids = torch.tensor([-1, 1, 1, 3, 5], dtype=id_dtype)[torch.randint(5, (tokens, 3))]
        ids[-1, -1], ids[0, 0] = 4, torch.iinfo(id_dtype).min + 2
        x, weights, expected = torch.randn(tokens, 448).to(dtype), torch.rand(ids.shape), torch.empty(tokens, 90)
        panels.multiply_experts(first, down, x, ids, weights, expected)
        options = (tilings(*pair, tile.tokens, gpu) for pair in zip(variants, layouts, strict=True))
        for both in zip(*options, strict=False) if tile.kernel == "wgmma" else [(None, None)]:
            y = torch.full(expected.shape, torch.nan, dtype=dtype).cuda()
            call = ExpertsCall(layouts, list(zip(variants, both, strict=True)), ids, weights, gpu)
            call(*[operand.cuda() for operand in (*buffers, x, ids, weights)], y)
            assert_close(y.cpu(), expected, 2 * ERROR_LIMITS[dtype])
            calls += 1
    return calls


if __name__ == "__main__":
    for case in CASES:
        print(case[0], sum(check(tile, *case) for tile in TILES), "calls are right", flush=True)
    for case in EIGHT_BIT_CASES:
        print(case[-1], sum(check(tile, *case) for tile in tiles.EIGHT_BIT), "calls are right", flush=True)
    for case in GATHERED_CASES:
        print("gathered", sum(check(tile, *case) for tile in RESIDENT_TILES), "calls are right", flush=True)
    print("experts", sum(check_experts(tile, *CASES[0][:2]) for tile in EXPERT_TILES), "calls are right", flush=True)
