"""Every tile and split of K, at the edges of its pipeline.

Only Sailfin's kernels run on the GPU here, so this also suits a sanitizer:

    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer python -m tests.edges
"""

import torch

from sailfin.kernels.cuda import GRANULARITY, pack, tiles
from sailfin.kernels.cuda.call import Call
from sailfin.kernels.cuda.gpu import gpu_at
from sailfin.kernels.cuda.variant import MAX_SPLIT
from sailfin.kernels.segments import segment
from tests.weights import KINDS, assert_matches, random_input

TILES = list(dict.fromkeys(tile for family in tiles.TILES.values() for tile in family))
# The kind of weight, the dtype of x, and 1 for an odd number of outputs.
CASES = [("int4", torch.float16, 0), ("exl2", torch.float32, 0), ("int8-g64-zeros", torch.bfloat16, 1)]


def shapes(tile, processors):
    """From fewer steps than the queue holds to several rounds, with ragged ends, and the grid's special cases."""
    full = tile.warps_k * max(tile.stages, tile.depth)
    for steps in (2, max(2, full - 1), full + 1, 2 * full + 3):
        yield tile.tokens + 1, tile.outputs + 2, 128 * steps - 64
    yield 3, 14, 200
    yield 3, (processors // 2 + 1) * tile.outputs, 192  # padded with blocks that store nothing
    yield 1100, (30 if tile.persistent else 2) * tile.outputs - 6, 192  # two bands, and several tiles in a block


def check(tile, kind, dtype, odd):
    """How many calls ran: none if this GPU lacks the tile."""
    gpu, calls = gpu_at(torch.cuda.current_device()), 0
    for rows, n, k in shapes(tile, gpu.processors) if tile.kernel in gpu.paths else ():
        weight = KINDS[kind](n + odd, k, "cpu")
        layout, packed = pack(segment(weight, GRANULARITY)[0])
        variant = tiles.fit(tile, layout.codecs, dtype, not odd, False, gpu)
        if variant is None:
            break
        x, packed = random_input(weight, rows, dtype), packed.cuda()
        splits = min(MAX_SPLIT, layout.width // 128) if variant.splits_on(gpu) else 1
        for split in range(1, splits + 1):
            y = torch.full((rows, n + odd), torch.nan, dtype=dtype).cuda()
            Call(layout, rows, gpu, variant, split)(packed, x.cuda(), y)
            assert_matches(y.cpu(), weight, x)
        calls += splits
    return calls


if __name__ == "__main__":
    for case in CASES:
        print(case[0], sum(check(tile, *case) for tile in TILES), "calls are right", flush=True)
