import contextlib
import functools
import gc
import logging
import math
import random
from dataclasses import replace

import pytest
import torch

import sailfin
from sailfin.kernels.cuda import cache, costs, dispatch, launch, tiles
from sailfin.kernels.cuda.gpu import Gpu, gpu_at
from sailfin.kernels.cuda.tiling import Tiling
from sailfin.kernels.cuda.warmup import layout_of
from sailfin.kernels.segments import Mode
from tests.paths import forget_choices
from tests.weights import DTYPES, KINDS, assert_matches, random_input, random_weight


@pytest.fixture(autouse=True)
def fresh_choices(monkeypatch):
    monkeypatch.delenv(dispatch.FORCE, raising=False)
    forget_choices()
    yield
    forget_choices()


@pytest.mark.parametrize(
    ("arch", "fastest"), [(75, "triton"), (80, "mma"), (89, "mma"), (90, "wgmma"), (120, "mma"), ("gfx942", "triton")]
)
def test_each_gpu_gets_its_fastest_path(arch, fastest):
    assert dispatch.paths_for(Gpu(arch))[0] == fastest


def test_a_path_that_the_gpu_lacks_cannot_be_forced(monkeypatch):
    monkeypatch.setenv(dispatch.FORCE, "wgmma")
    with pytest.raises(sailfin.KernelError, match="this GPU runs mma, triton, torch"):
        dispatch.paths_for(Gpu(80))


@pytest.mark.parametrize("arch", [80, 86, 90, 100, 120])
@pytest.mark.parametrize("kind", KINDS)
def test_every_type_has_fast_tiles_that_fit(kind, arch):
    layout, gpu = layout_of(KINDS[kind](64, 1024, "cpu")), Gpu(arch)
    for dtype in DTYPES:
        candidates = tiles.variants(layout, dtype, gpu, gpu.paths[0])
        for rows in (1, 9, 65, 5000, 10**7):
            variant, plan = costs.choose(candidates, layout, rows, gpu)
            assert (plan or variant).shared_bytes <= gpu.shared_bytes
            assert getattr(plan, "split", 1) <= layout.width // 128
            assert variant.tile.tokens >= min(rows, 32) // 4


@pytest.mark.parametrize("kind", ["int4", "exl2"])
def test_a_few_tokens_take_the_narrowest_tile_that_holds_them(kind):
    layout, gpu = layout_of(KINDS[kind](1024, 1024, "cpu")), Gpu(90)
    candidates = tiles.variants(layout, torch.float16, gpu, "wgmma")
    widths = [costs.choose(candidates, layout, rows, gpu)[0].tile.tokens for rows in range(1, 9)]
    assert widths == [1, 4, 4, 4, 8, 8, 8, 8]


@pytest.mark.parametrize("processors", [60, 78, 114, 132])
@pytest.mark.parametrize("mode", [Mode(), Mode(batch_invariant=True), Mode(activations="int8")], ids=str)
def test_every_shape_has_a_plan_that_covers_it(mode, processors):
    sizes, gpu = random.Random(processors), Gpu(90, processors)
    for kind in KINDS:
        small = layout_of(KINDS[kind](64, 1024, "cpu"), mode)
        runs = tuple(place._replace(steps=int(2 ** sizes.uniform(0, 9))) for place in small.places)
        layout = replace(small, outputs=int(2 ** sizes.uniform(0, 20)), places=runs)
        rows = int(2 ** sizes.uniform(8 * bool(mode.activations), 22) if sizes.random() < 0.7 else 1)
        candidates = tiles.variants(layout, torch.bfloat16, gpu, "wgmma", bool(mode.activations))
        variant, plan = costs.choose(candidates, layout, rows, gpu)
        assert math.isfinite(costs.microseconds(variant, plan, layout, rows, gpu))
        if isinstance(plan, Tiling):
            assert plan.height <= variant.tile.tokens and plan.split <= (1 if mode.batch_invariant else 8)
            assert plan.memory.barriers_at < plan.shared_bytes <= gpu.shared_bytes_each(plan.places)
        elif plan:
            assert plan.blocks * plan.tiles * 16 >= layout.outputs and plan.warps <= 32
            assert plan.turns <= layout.width // 128 <= plan.turns * plan.rounds
            assert gpu.blocks_with(plan.shared_bytes) == plan.places <= 2 * math.ceil(plan.blocks / processors)


@pytest.mark.parametrize("processors", [78, 132])
def test_spreading_leaves_room_for_exactly_a_processors_share(processors):
    sizes, gpu = random.Random(processors), Gpu(90, processors)
    for _ in range(200):
        blocks, shared_bytes = sizes.randint(1, 6 * processors), sizes.randint(1, gpu.shared_bytes)
        block = launch._with_spread((4, shared_bytes), gpu, (blocks, 1, 1), 1)
        assert block.shared_bytes == shared_bytes <= block.spread_bytes <= gpu.shared_bytes
        assert gpu.blocks_with(block.spread_bytes) == min(gpu.blocks_with(shared_bytes), math.ceil(blocks / processors))


def test_a_kernel_that_triton_loaded_outlives_its_launchers(monkeypatch):
    events = []

    class Compiled:
        def __getitem__(self, grid):
            return functools.partial(self.run, grid)

        def run(self, grid, *arguments):
            events.append(grid)

        def __del__(self):
            events.append("unloaded")

    monkeypatch.setattr(pytest.importorskip("sailfin.kernels.cuda.compiler"), "compile_variant", lambda *_: Compiled())
    monkeypatch.setattr(torch.cuda, "device", lambda index: contextlib.nullcontext())
    for grid in ((1, 1, 1), (2, 1, 1)):
        launch.launcher(object(), Gpu("gfx942"), grid, ())()
        gc.collect()
    assert events == [(1, 1, 1), (2, 1, 1)]


def test_only_scales_that_matter_make_a_layer_wide():
    dense = torch.randn(16, 128)
    dense[:, :32] = 0
    assert layout_of(sailfin.quantize(dense, "mxfp4")).wide_for == ()
    dense[:, :32] = 1e-12
    assert layout_of(sailfin.quantize(dense, "mxfp4")).wide_for == (torch.float16,)


@pytest.fixture
def breaking(monkeypatch):
    """Makes the kernels of these paths fail to build."""

    def fail(*kernels):
        def binary_of(variant, arch, build=cache.binary_of):
            if variant.tile.kernel in kernels:
                raise RuntimeError("details\nno compiler here")
            return build(variant, arch)

        monkeypatch.setattr(cache, "binary_of", binary_of)
        launch.load.cache_clear()

    return fail


@pytest.mark.gpu
@pytest.mark.parametrize("broken", [("resident", "wgmma", "mma"), ("resident", "wgmma", "mma", "triton")])
def test_a_failed_build_falls_back_and_says_why_once(breaking, broken, caplog):
    breaking(*broken)
    weight = random_weight(64, 256, device="cuda")
    with caplog.at_level(logging.WARNING):
        for rows in (1, 2, 300):
            x = random_input(weight, rows)
            assert_matches(sailfin.Linear(weight)(x), weight, x)
    assert len(caplog.messages) == 1 and caplog.messages[0].endswith("no compiler here")


@pytest.mark.gpu
def test_a_forced_path_never_falls_back(breaking, monkeypatch):
    breaking("triton")
    monkeypatch.setenv(dispatch.FORCE, "triton")
    weight = random_weight(64, 256, device="cuda")
    with pytest.raises(sailfin.KernelError, match="no compiler here"):
        sailfin.Linear(weight)(random_input(weight, 1))


@pytest.mark.gpu
def test_kernels_that_the_driver_rejects_fall_back(monkeypatch, caplog):
    """As when the driver is older than the assembler."""
    monkeypatch.setattr(cache, "binary_of", lambda *_: cache.Binary("kernel", 32, 0, b".version 99.0\n.target sm_90\n"))
    launch.load.cache_clear()
    weight = random_weight(64, 256, device="cuda")
    x = random_input(weight, 1)
    assert_matches(sailfin.Linear(weight)(x), weight, x)
    assert "CUDA error" in caplog.text


@pytest.mark.gpu
@pytest.mark.parametrize("arch", [80, 86])
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_code_for_older_gpus_is_right(monkeypatch, arch, dtype):
    """The driver translates their PTX for the GPU at hand."""
    from sailfin.kernels.cuda.compiler import compile_variant

    def binary_of(variant, _):
        kernel = compile_variant(variant, arch)
        return cache.Binary(
            kernel.metadata.name, 32 * kernel.metadata.num_warps, kernel.metadata.shared, kernel.asm["ptx"].encode()
        )

    monkeypatch.setattr(cache, "binary_of", binary_of)
    monkeypatch.setattr(dispatch, "gpu_at", lambda index: replace(gpu_at(index), arch=arch))
    monkeypatch.setenv(dispatch.FORCE, "mma")
    weight = KINDS["int4-g32-zeros" if arch == 80 else "exl2"](4100, 1000, "cuda")
    for rows in (1, 16, 500):
        x = random_input(weight, rows, dtype)
        assert_matches(sailfin.Linear(weight)(x), weight, x)
