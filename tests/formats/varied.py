"""Seeded weights that cover every field of the weight model."""

import random
from dataclasses import replace

import torch

import sailfin
from sailfin.quantize import SCHEMES
from tests.weights import random_run, random_weight, weight_of_runs


def exl2_weight(n, runs, shuffled=True):
    """`runs` has the number type, inputs and group size of each run."""
    weight = weight_of_runs([random_run(name, n, k, size) for name, k, size in runs], shuffled=shuffled)
    codes = torch.randint(1, 17, weight.scales.shape, dtype=torch.uint8)
    return replace(weight, scales=codes, scale_maxima=(torch.rand(codes.shape[1]) / 50).half())


def varied_weight(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    n, k = rng.choice([(256, 128), (64, 256), (64, 128), (128, 192), (40, 160), (6, 76)])
    kind = rng.choice(["integer"] * 6 + ["quantized"] * 2 + ["float"] * 3 + ["exl2"])
    if kind == "quantized":
        dense = torch.randn(*rng.choice([(), (2,)]), n, k).to(rng.choice([torch.float16, torch.bfloat16]))
        scheme = rng.choice([*SCHEMES, "int4", "int8", "nvfp4"])
        return sailfin.quantize(dense, scheme, bias=rng.choice([None, dense[..., 0]]))
    if kind == "exl2":
        runs = rng.choice([[("int4", 256, 64)], [("int8", 32, 32), ("int4", 128, 64), ("int3", 96, 64)]])
        return exl2_weight(n, runs, rng.random() < 0.5)
    options = {"shuffled": rng.random() < 0.2, "bias": rng.random() < 0.4, "outer": rng.random() < 0.1}
    options["block_rows"] = rng.choice([1] * 5 + [16, n])
    dtypes = [torch.float16] * 4 + [torch.bfloat16, torch.float32, torch.float8_e8m0fnu]
    if kind == "integer":
        scalar = f"int{rng.choice([4] * 8 + [8] * 3 + [1, 2, 3, 5, 6, 7])}"
        groups = rng.choice([-1, -1, 16, 32, 64, 128, 128, (k - 40, 0, 40)])
        options["zeros"] = rng.choice([None, None, None, "int", "int", "float"])
    else:
        scalar, groups = rng.choice(["e2m1", "e4m3"]), rng.choice([-1, 16, 32, 32, 128])
        dtypes += [torch.float8_e8m0fnu] * 3 + [torch.float8_e4m3fn] * 4
    weight = random_weight(n, k, scalar, groups, scale_dtype=rng.choice(dtypes), **options)
    if weight.outer_scale is not None:
        outer = rng.choice([weight.outer_scale, torch.tensor([0.25]), 2.0 ** -torch.randint(0, 2, (n,))])
        weight = replace(weight, outer_scale=outer, outer_divides=rng.random() < 0.5)
    return weight


def assert_same_values(actual, expected):
    assert actual.shape == expected.shape
    assert torch.equal(actual.dequantize().cpu(), expected.dequantize().cpu())
    assert (actual.bias is None) == (expected.bias is None)
    assert actual.bias is None or torch.equal(actual.bias.float().cpu(), expected.bias.float().cpu())
