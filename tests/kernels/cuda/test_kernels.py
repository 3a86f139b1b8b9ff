import gc
import random

import pytest
import torch

import sailfin
from sailfin.kernels.cuda import call, launch, tiles
from sailfin.kernels.cuda.gpu import gpu_at
from tests import edges
from tests.weights import DTYPES, KINDS, assert_matches, random_input, random_weight

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_any_type_and_shape(gpu_path, kind, dtype):
    sizes = random.Random(f"{gpu_path}{kind}{dtype}")
    n = sizes.choice([sizes.randint(1, 300), 2 * sizes.randint(100, 3000)])
    weight = KINDS[kind](n, sizes.choice([sizes.randint(300, 3000), 64 * sizes.randint(5, 50)]), "cuda")
    layer = sailfin.Linear(weight)
    for rows in (sizes.randint(1, 4), sizes.randint(5, 16), sizes.randint(17, 700)):
        x = random_input(weight, rows, dtype)
        assert_matches(layer(x, out=torch.full((rows, n), torch.nan, dtype=dtype, device="cuda")), weight, x)


@pytest.mark.parametrize(("kind", "dtype"), [("int4", torch.float16), ("exl2", torch.float32)], ids=str)
def test_batch_invariance(gpu_path, kind, dtype):
    weight = KINDS[kind](2048, 1024, "cuda")
    layer, x = sailfin.Linear(weight, batch_invariant=True), random_input(weight, 4100, dtype)
    whole = layer(x)
    assert_matches(whole, weight, x)
    for rows in (1, 5, 16, 33, 64, 200, 1024):
        assert torch.equal(layer(x[7 : 7 + rows]), whole[7 : 7 + rows]), rows


def name_of(tile):
    return f"{tile.kernel}-{tile.tokens}x{tile.outputs}-{tile.warps_k}-{tile.stages}-{tile.depth}-{tile.registers}"


@pytest.mark.parametrize("case", edges.CASES, ids=lambda case: case[0])
@pytest.mark.parametrize("tile", edges.TILES, ids=name_of)
def test_every_tile_and_split_at_the_edges_of_its_pipeline(tile, case):
    if not edges.check(tile, *case):
        pytest.skip("this GPU has no such tile")


@pytest.mark.parametrize("case", edges.GATHERED_CASES, ids=lambda case: case[0])
@pytest.mark.parametrize("tile", edges.RESIDENT_TILES, ids=name_of)
def test_the_resident_kernel_gathers_x_itself(tile, case):
    if not edges.check(tile, *case):
        pytest.skip("this GPU has no such tile")


@pytest.mark.parametrize("case", edges.EIGHT_BIT_CASES, ids=lambda case: case[-1])
@pytest.mark.parametrize("tile", tiles.EIGHT_BIT, ids=name_of)
def test_every_8_bit_tile_and_split(tile, case):
    if not edges.check(tile, *case):
        pytest.skip("this GPU has no such tile")


@pytest.mark.parametrize("case", edges.CASES[:2], ids=lambda case: case[0])
@pytest.mark.parametrize("tile", edges.EXPERT_TILES, ids=name_of)
def test_every_tile_and_split_of_experts(tile, case):
    if not edges.check_experts(tile, *case[:2]):
        pytest.skip("this GPU has no such tile")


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
    monkeypatch.setattr(launch, "launcher", launch.launcher_of_triton)
    weight = KINDS["exl2"](70, 500, "cuda")
    layer, x, y = sailfin.Linear(weight), random_input(weight, 5, torch.float32), torch.empty(5, 70, device="cuda")
    gpu = gpu_at(0)
    variant, graph = tiles.variants(layer._layout, x.dtype, gpu, "triton")[0], torch.cuda.CUDAGraph()
    call.Call(layer._layout, 5, gpu, variant)(layer.packed, x, y)
    assert_matches(y, weight, x)

    with torch.cuda.graph(graph):
        call.Call(layer._layout, 5, gpu, variant)(layer.packed, x, y)
    gc.collect()  # the graph outlives the call and its launchers
    x.normal_()
    graph.replay()
    assert_matches(y, weight, x)
