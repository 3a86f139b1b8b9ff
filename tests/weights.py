"""Random weights of every kind, and the checks that tests share."""

from dataclasses import replace

import torch

from sailfin import QuantizedWeight, bits, stack, unstack
from sailfin.scalars import SCALARS
from sailfin.state import to_state
from sailfin.weight import Run, split_into_groups

ERROR_LIMITS = {torch.float16: 1e-3, torch.bfloat16: 5e-3, torch.float32: 1e-3}
DTYPES = list(ERROR_LIMITS)


def make_run(scalar_name, codes, groups):
    """`groups` is a group size, or the size of each group."""
    scalar = SCALARS[scalar_name]
    sizes = split_into_groups(codes.shape[-1], groups) if isinstance(groups, int) else tuple(groups)
    return Run(scalar, bits.pack(codes.to(torch.uint8), scalar.bits), sizes)


def random_run(scalar_name, n, k, groups, device="cpu"):
    scalar = SCALARS[scalar_name]
    codes = torch.randint(0, 1 << scalar.bits, (n, k), dtype=torch.uint8, device=device)
    if scalar.has_nan:
        codes[codes & 127 == 127] = 0
    return make_run(scalar_name, codes, groups)


def weight_of_runs(runs, zeros=None, scale_dtype=torch.float16, shuffled=False, bias=False, block_rows=1, outer=False):
    """Random scales, and `zeros` of None, "int" or "float", that give weights of about 0.05."""
    n, k, device = len(runs[0].codes), sum(run.inputs for run in runs), runs[0].codes.device
    largest = torch.tensor([run.scalar.largest for run in runs for _ in run.group_sizes], device=device)
    shape = (bits.ceil_div(n, block_rows), len(largest))
    scales = (torch.rand(shape, device=device) + 0.5) * 0.1 / largest
    if scale_dtype == torch.float8_e4m3fn:
        scales, outer = scales * largest * 2000, True
    if scale_dtype != torch.float8_e8m0fnu and scale_dtype != torch.float8_e4m3fn:
        scales *= torch.randint(0, 2, shape, device=device) * 2 - 1
    points = torch.rand(shape, device=device) * (largest + 1)
    return QuantizedWeight(
        tuple(runs),
        scales.to(scale_dtype),
        zeros={None: None, "int": points.to(torch.uint8), "float": points.half()}[zeros],
        order=torch.randperm(k, device=device).int() if shuffled else None,
        outer_scale=torch.tensor([1.3e-4 if scale_dtype.itemsize == 1 else 0.7], device=device) if outer else None,
        bias=torch.randn(n, device=device).half() if bias else None,
        block_rows=block_rows,
    )


def random_weight(n, k, scalar="int4", groups=128, device="cpu", **options):
    return weight_of_runs([random_run(scalar, n, k, groups, device)], **options)


def reference(weight, x):
    y = x.double() @ weight.dequantize().to(x.device).double().mT
    return y if weight.bias is None else y + weight.bias.to(x.device).double()


def assert_matches(y, weight, x):
    """Within the promised error overall, and with no single output far off."""
    expected = reference(weight, x)
    assert y.shape == expected.shape and y.dtype == x.dtype
    error, limit = y.double() - expected, ERROR_LIMITS[x.dtype]
    assert error.norm() <= limit * expected.norm(), f"relative error {error.norm() / expected.norm():.2e}"
    assert error.abs().max() <= 4 * limit * expected.abs().max()


def assert_same_tensors(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (tensor.dtype, tensor.shape), name
        got, wanted = (bits.reinterpret(t.cpu().flatten(), torch.uint8) for t in (actual[name], tensor))
        assert torch.equal(got, wanted), name


def assert_same_weight(actual, expected):
    assert_same_tensors(to_state(actual), to_state(expected))


def _mixed_runs(n, k, device):
    """EXL2's shape: falling widths in runs of whole 32s, each with its own group size."""
    first, second = 32 * (k // 160 or 1), 32 * (k // 96 or 1)
    runs = [("int6", first, 32), ("int3", second, 64), ("int2", max(k - first - second, 1), 128)]
    return weight_of_runs([random_run(scalar, n, size, group, device) for scalar, size, group in runs], shuffled=True)


def _unequal_groups(n, k, device):
    """An act-order shard: groups of any size, some empty."""
    sizes = torch.bincount(torch.randint(0, 6, (k,)) * 2, minlength=12).tolist()
    return random_weight(n, k, "int4", sizes, device, zeros="int", shuffled=True)


def _kind(scalar, groups, **options):
    return lambda n, k, device: random_weight(n, k, scalar, groups, device, **options)


# Between them: every number type, group size, kind of zero point and encoding of scales.
KINDS = {
    "int4": _kind("int4", 128),
    "int4-g32-zeros": _kind("int4", 32, zeros="int", bias=True),
    "int4-g64-float-zeros": _kind("int4", 64, zeros="float"),
    "int4-channel-zeros": _kind("int4", -1, zeros="int"),
    "int4-act-order": _kind("int4", 128, shuffled=True, bias=True),
    "int4-unequal-groups": _unequal_groups,
    "int8-channel": _kind("int8", -1, bias=True),
    "int8-g64-zeros": _kind("int8", 64, zeros="int", scale_dtype=torch.bfloat16),
    "int1-g16": _kind("int1", 16),
    "int2-g96-zeros": _kind("int2", 96, zeros="int"),
    "int3-g256": _kind("int3", 256, scale_dtype=torch.float32),
    "int5-channel-float-zeros": _kind("int5", -1, zeros="float"),
    "int6-g32": _kind("int6", 32, outer=True),
    "int7-zeros": _kind("int7", 128, zeros="int"),
    "fp8-tensor": _kind("e4m3", -1, block_rows=1 << 20, scale_dtype=torch.float32),
    "fp8-block": _kind("e4m3", 128, block_rows=128, scale_dtype=torch.float32),
    "mxfp8": _kind("e4m3", 32, scale_dtype=torch.float8_e8m0fnu),
    "mxfp4": _kind("e2m1", 32, scale_dtype=torch.float8_e8m0fnu, bias=True),
    "nvfp4": _kind("e2m1", 16, scale_dtype=torch.float8_e4m3fn),
    "exl2": _mixed_runs,
}


def random_input(weight, rows, dtype=torch.float16):
    return torch.randn(rows, weight.shape[-1], device=weight.device).to(dtype)


def random_stack(kind, experts, n, k, device="cpu"):
    """Each expert has its own codes, scales and act-order."""
    weights = [KINDS[kind](n, k, device) for _ in range(experts)]
    sizes = [run.group_sizes for run in weights[0].runs]
    runs = [[replace(run, group_sizes=own) for run, own in zip(w.runs, sizes, strict=True)] for w in weights]
    return stack(replace(weight, runs=tuple(own)) for weight, own in zip(weights, runs, strict=True))


def random_routing(rows, experts, top_k, device="cpu", dtype=torch.float32):
    weights, ids = torch.randn(rows, experts, device=device).topk(top_k)
    return ids, weights.softmax(-1).to(dtype)


def experts_reference(gate_up, down, gate, x, ids, weights):
    """In float64, and differentiable."""
    total = x.new_zeros(len(x), down.shape[1], dtype=torch.float64)
    for expert, (first, second) in enumerate(zip(unstack(gate_up), unstack(down), strict=True)):
        tokens, slots = torch.where(ids == expert)
        y = reference(second, gate(*reference(first, x[tokens]).chunk(2, -1)))
        total = total.index_add(0, tokens, y * weights[tokens, slots, None].double())
    return total
