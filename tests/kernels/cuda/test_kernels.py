import random

import pytest
import torch

import sailfin
from sailfin.kernels.cuda import call, tiles
from sailfin.kernels.cuda.gpu import gpu_at
from sailfin.kernels.cuda.variant import MAX_SPLIT
from tests.weights import DTYPES, KINDS, assert_matches, random_input, random_weight

pytestmark = pytest.mark.gpu
ALL_TILES = list(dict.fromkeys(tile for family in tiles.TILES.values() for tile in family))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_any_type_and_shape(gpu_path, kind, dtype):
    sizes = random.Random(f"{gpu_path}{kind}{dtype}")
    n = sizes.choice([sizes.randint(1, 300), 2 * sizes.randint(100, 3000)])
    weight = KINDS[kind](n, sizes.choice([sizes.randint(300, 3000), 64 * sizes.randint(5, 50)]), "cuda")
    layer = sailfin.Linear(weight)
    for rows in (sizes.randint(1, 16), sizes.randint(17, 700)):
        x = random_input(weight, rows, dtype)
        assert_matches(layer(x, out=torch.full((rows, n), torch.nan, dtype=dtype, device="cuda")), weight, x)


def _variant(layout, dtype, tile, gpu):
    paths = [path for path in gpu.paths if tile in tiles.TILES[path]]
    if not paths:
        pytest.skip("this GPU has no such tile")
    return tiles.fit(tile, layout.codecs, dtype, layout.outputs % 2 == 0, False, gpu) or pytest.skip("it does not fit")


@pytest.mark.parametrize(
    ("kind", "dtype", "odd"),
    [("int4", torch.float16, 0), ("exl2", torch.float32, 0), ("int8-g64-zeros", torch.bfloat16, 1)],
)
@pytest.mark.parametrize("tile", ALL_TILES, ids=lambda t: f"{t.kernel}-{t.tokens}x{t.outputs}-{t.warps_k}-{t.stages}")
def test_every_tile_and_split_at_the_edges_of_its_pipeline(tile, kind, dtype, odd):
    """From fewer steps than one queue holds to several rounds, with ragged ends and more tiles than processors."""
    gpu, full = gpu_at(0), tile.warps_k * max(tile.stages, tile.depth)
    shapes = [(tile.tokens + 1, tile.outputs + 2, 128 * steps - 64) for steps in (2, full - 1, full + 1, 2 * full + 3)]
    shapes += [(1, 2, 256), (2 * tile.tokens - 1, 45 * tile.outputs, 384), (1100, 30 * tile.outputs - 6, 640)]
    for rows, n, k in shapes:
        weight = KINDS[kind](n + odd, max(k, 192), "cuda")
        layer, x = sailfin.Linear(weight), random_input(weight, rows, dtype)
        variant = _variant(layer._layout, dtype, tile, gpu)
        for split in range(1, min(MAX_SPLIT, layer._layout.width // 128) + 1 if tile.splits else 2):
            if variant.shared_bytes(split) <= gpu.shared_bytes:
                pool = torch.full((rows + 2, n + odd), torch.nan, dtype=dtype, device="cuda")
                call.Call(layer._layout, rows, gpu, variant, split)(layer.packed, x, pool[1:-1])
                assert_matches(pool[1:-1], weight, x)
                assert pool[0].isnan().all() and pool[-1].isnan().all()


@pytest.mark.large
@pytest.mark.parametrize(("rows", "n", "k"), [(75_000, 28672, 128), (524_289, 64, 4096), (10_700, 28672, 1024)])
def test_more_than_two_billion_elements(gpu_path, rows, n, k):
    weight = random_weight(n, k, device="cuda")
    layer, x = sailfin.Linear(weight), torch.randn(rows, k, dtype=torch.float16, device="cuda")
    for view in (x, x.t().contiguous().t()):
        assert_matches(layer(view)[-3:], weight, x[-3:])
    torch.cuda.empty_cache()


def test_tritons_own_launcher_runs_the_plain_kernels(monkeypatch):
    """The way that AMD GPUs take."""
    monkeypatch.setattr(call, "_launch", call.launch_through_triton)
    weight = KINDS["exl2"](70, 500, "cuda")
    layer, x, y = sailfin.Linear(weight), random_input(weight, 5, torch.float32), torch.empty(5, 70, device="cuda")
    gpu = gpu_at(0)
    call.Call(layer._layout, 5, gpu, tiles.variants(layer._layout, x.dtype, gpu, "triton")[0])(layer.packed, x, y)
    assert_matches(y, weight, x)
