"""Compiles the kernels for GPUs that need not be here, and reads their machine code."""

import pytest
import torch

from sailfin import Gate
from sailfin.kernels.cuda import cache, tiles
from sailfin.kernels.cuda.gpu import Gpu
from sailfin.kernels.cuda.variant import Matmul
from sailfin.kernels.cuda.warmup import layout_of, needed
from sailfin.kernels.segments import Mode
from tests import sass
from tests.weights import DTYPES, KINDS, random_stack

pytest.importorskip("triton")
pytestmark = pytest.mark.compiles
MAIN = [("int4", torch.float16), ("int4-g32-zeros", torch.bfloat16), ("int8-channel", torch.bfloat16)]


def variants(kind, dtype, gpu, path, outputs=64, **mode):
    layout = layout_of(KINDS[kind](outputs, 1024, "cpu"), Mode(**mode))
    return tiles.variants(layout, dtype, gpu, path, "activations" in mode)


def checked_build(variant, gpu):
    binary = cache.binary_of(variant, gpu.capability)
    if variant.tile.kernel == "mma":
        assert binary.shared_bytes + variant.spare_bytes <= gpu.shared_bytes
    else:
        assert binary.shared_bytes == 0  # they lay it out themselves
    if variant.tile.kernel == "wgmma":
        code = sass.instructions(binary.image)
        assert sass.overlapped_wgmma(code)
        widths = {int(line.name.split("x")[1]) for line in code if line.name[1:].startswith("GMMA")}
        assert widths == set(variant.tile.widths)
        assert not sass.writes_to_operands_in_flight(code)
    return binary


@pytest.mark.parametrize("index", range(len(tiles.TILES["wgmma"])))
@pytest.mark.parametrize(("kind", "dtype"), MAIN, ids=str)
def test_the_main_hopper_kernels_do_not_spill(kind, dtype, index):
    variant = variants(kind, dtype, Gpu(90), "wgmma")[index]
    image = checked_build(variant, Gpu(90)).image
    if variant.tile.registers == 168:  # Three groups of warps leave too few for what a block keeps between its tiles.
        assert sass.spilled_bytes(image) <= 32
        assert len(sass.spills_in_loops(sass.instructions(image))) <= (4 if kind == "int4-g32-zeros" else 0)
    else:
        assert sass.spilled_bytes(image) == 0


@pytest.mark.parametrize(("index", "kind"), list(enumerate(KINDS)))
def test_every_type_compiles_for_hopper(index, kind):
    """Types take turns at the tiles and dtypes."""
    candidates = variants(kind, DTYPES[index % 3], Gpu(90), "wgmma", outputs=64 + index % 2)
    assert checked_build(candidates[index % len(candidates)], Gpu(90)).image


@pytest.mark.parametrize("activations", ["fp8", "int8"])
def test_the_8_bit_kernels_do_not_spill(activations):
    for variant in variants("int4", torch.float16, Gpu(90), "wgmma", activations=activations):
        assert sass.spilled_bytes(checked_build(variant, Gpu(90)).image) == 0
    assert cache.binary_of(variant.prepare(gathers=False, aligned=True), 90).image


@pytest.mark.parametrize(("arch", "tokens"), [(90, (1, 16, 2048)), (80, (1,))])
def test_the_kernels_of_experts_compile(arch, tokens):
    stack = random_stack("mxfp4", 32, 1024, 512, "cpu")
    for kernel in needed([layout_of(stack, Mode(Gate("silu"))), layout_of(stack)], torch.bfloat16, Gpu(arch), tokens):
        binary = checked_build(kernel, Gpu(arch)) if isinstance(kernel, Matmul) else cache.binary_of(kernel, arch)
        assert binary.image


@pytest.mark.parametrize("arch", [80, 86, 89, 100, 120])
def test_the_mma_path_compiles_for_other_gpus(arch):
    for (kind, dtype), index in zip(MAIN, (0, 4, -1), strict=True):
        variant = variants(kind, dtype, Gpu(arch), "mma")[index]
        binary = checked_build(variant, Gpu(arch))
        names = {line.name.split(".")[0] for line in sass.instructions(binary.image)}
        assert "HMMA" in names and ("LDGSTS" in names) == bool(variant.tile.stages)
    assert cache.binary_of(variant.prepare(gathers=True), arch).image


def test_the_largest_mma_tile_does_not_spill():
    variant = variants("int4", torch.float16, Gpu(80), "mma")[-1]
    assert sass.spilled_bytes(checked_build(variant, Gpu(80)).image) == 0


@pytest.mark.parametrize("arch", [75, 90, "gfx90a", "gfx942", "gfx1100"])
def test_the_plain_kernels_compile_for_any_gpu(arch):
    from sailfin.kernels.cuda.compiler import compile_variant

    for kind, dtype, index in (("int3-g256", torch.float32, 1), ("nvfp4", torch.bfloat16, 0)):
        variant = variants(kind, dtype, Gpu(arch), "triton")[index]
        for kernel in (compile_variant(variant, arch), compile_variant(variant.prepare(gathers=True), arch)):
            assert kernel.kernel and kernel.metadata.shared <= 64 * 1024


def test_an_overwritten_operand_is_noticed():
    lines = [
        ("HADD2", "R40, R1, R2"),
        ("HGMMA.64", "R24, R40, gdesc[UR4], R24, gsb0"),
        ("WARPGROUP.DEPBAR.LE", "gsb0, 0x1"),
    ]
    code = [sass.Instruction(16 * index, False, *line) for index, line in enumerate([*lines, ("BRA", "0x0")])]
    assert sass.writes_to_operands_in_flight(code) == {code[0]}
