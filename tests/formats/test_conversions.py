"""What holds for every format."""

import collections
import contextlib
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load, save

import sailfin
from sailfin import ConversionError, SailfinError, WeightError, repack
from sailfin.formats import FORMATS, obstacle, plan
from sailfin.state import to_state
from tests.formats.varied import assert_same_values, exl2_weight, varied_weight
from tests.weights import assert_same_tensors, random_weight

SEEDS = range(100)


def convert(weight, format, lossy=False, **options):
    planned = plan(weight, format, lossy, **options)
    return sailfin.from_tensors(format, planned.tensors(), **planned.options)


def example(format):
    """A weight that the format holds, with as many of its tensors as can be."""
    if format in ("fp8", "mxfp8", "mxfp4", "nvfp4"):
        return sailfin.quantize(torch.randn(64, 128), format, bias=torch.randn(64))
    if format == "exl2":
        return exl2_weight(40, [("int5", 64, 32), ("int4", 64, 64)])
    zeros = None if format.startswith(("marlin", "ft")) else "int"
    shuffled = format in ("gptq", "gptq_v2", "marlin", "compressed-tensors")
    groups = -1 if format in ("ft", "marlin_legacy") else 32
    return random_weight(256, 128, groups=groups, zeros=zeros, shuffled=shuffled, bias=True)


def test_every_pair_of_formats_is_exact_or_refuses():
    exact = collections.Counter()
    for weight in [*map(varied_weight, SEEDS), *map(example, FORMATS)]:
        before = {name: tensor.clone() for name, tensor in to_state(weight).items()}
        for source in FORMATS:
            if obstacle(weight, source):
                continue
            first = convert(weight, source)
            assert_same_values(first, weight)
            for target in FORMATS:
                if exact[source, target] < 12:
                    with contextlib.suppress(ConversionError):
                        assert_same_values(convert(first, target), weight)
                        exact[source, target] += 1
        assert_same_tensors(to_state(weight), before)
    integers = ("gptq", "gptq_v2", "awq", "awq_gemv", "marlin", "marlin_legacy", "ft", "hqq", "compressed-tensors")
    assert all(exact[source, target] for source in integers for target in integers)
    assert all(exact[format, format] for format in FORMATS)


def test_lossy_is_close_and_says_what_it_rounded():
    rounded = 0
    for weight in map(varied_weight, SEEDS):
        for format in FORMATS:
            with contextlib.suppress(ConversionError):
                losses = plan(weight, format, lossy=True).losses
                assert bool(losses) == bool(obstacle(weight, format))
                if losses:
                    error = convert(weight, format, lossy=True).dequantize() - weight.dequantize()
                    assert error.norm() < 0.5 * weight.dequantize().norm()
                    rounded += 1
    assert rounded > len(SEEDS) // 4


@pytest.mark.parametrize("format", FORMATS)
def test_tensors_survive_a_file_and_a_round_trip(format, device):
    weight = example(format)
    planned = plan(weight.to(device), format)
    assert {tensor.device.type for tensor in planned.tensors().values()} == {device}
    original = load(save(planned.tensors()))
    assert_same_tensors(original, weight.to_tensors(format))
    # Strided, as if sliced from stacked experts.
    tensors = {name: torch.stack([tensor, tensor], -1).to(device)[..., 1] for name, tensor in original.items()}
    back = sailfin.from_tensors(format, tensors, **planned.options)
    assert_same_values(back, weight)
    assert_same_tensors(back.to_tensors(format), original)
    assert_same_tensors(tensors, original)


@pytest.mark.parametrize("format", FORMATS)
def test_the_compiled_repacker_gives_the_same_tensors(format, monkeypatch):
    weight = example(format)
    expected = weight.to_tensors(format)
    monkeypatch.setattr(repack, "SMALLEST_COMPILED", 0)
    assert_same_tensors(convert(weight, format).to_tensors(format), expected)


def damaged(tensor):
    yield from (None, "text", tensor[None], tensor.flatten()[:1], tensor.flatten()[0], tensor.to("meta"))
    yield from (tensor.double(), tensor.float().long(), tensor.float().bool(), tensor.flatten()[:0])
    for value in (-1, 0, 127, 30000, torch.nan):
        yield torch.full(tensor.shape, value).to(tensor.dtype)
    for dim in range(tensor.ndim):
        yield from (tensor.narrow(dim, 1, tensor.shape[dim] - 1), torch.cat([tensor, tensor], dim))


@pytest.mark.parametrize("format", FORMATS)
def test_damaged_input_is_read_or_raises_our_error(format):
    planned = plan(example(format), format)
    tensors, options = planned.tensors(), planned.options
    cases = [(tensors | {name: bad}, options) for name, tensor in tensors.items() for bad in damaged(tensor)]
    values = (None, 0, -1, -7, 3, 64, 1 << 70, 4.0, 1.5, True, "4", [1], (2, 3), {}, torch.float64)
    cases += [(tensors, options | {name: value}) for name in options for value in values]
    refused = 0
    for bad_tensors, bad_options in cases:
        try:
            assert sailfin.from_tensors(format, bad_tensors, **bad_options).dequantize().ndim in (2, 3)
        except SailfinError:
            refused += 1
    assert refused > len(cases) // 3


def test_bad_write_options_raise_our_error():
    names = ("bits", "num_bits", "nbits", "group_size", "scale_dtype", "dtype", "arch", "block_size")
    values = (0, -1, -7, 3, 8, 64, 1 << 70, 4.0, 1.5, "4", [1], (2, 16), {}, torch.int8)
    accepted = 0
    for format in FORMATS:
        weight = example(format)
        for options in ({name: value} for name in names for value in values):
            try:
                plan(weight, format, **options)
            except SailfinError:
                continue
            assert_same_values(convert(weight, format, **options), weight)
            accepted += 1
    assert accepted > 20


@pytest.mark.parametrize(
    ("format", "change", "options", "reason"),
    [
        ("ggml", {}, {}, "unknown format"),
        ("gptq", {}, {"bits": 4}, "group_size"),
        ("gptq", {}, {"bits": 4, "group_size": 32, "groupsize": 32}, "groupsize"),
        ("gptq", {}, {"bits": 4, "group_size": 64}, "4 groups, but group_size 64"),
        ("gptq", {}, {"bits": 8, "group_size": 32}, "qweight has shape"),
        ("gptq", {"g_idx": torch.full((128,), 4)}, {"bits": 4, "group_size": 32}, "g_idx runs from 4"),
        ("gptq", {"g_idx": torch.full((128,), 0)}, {"bits": 4, "group_size": 32}, "g_idx is all zeros"),
        ("gptq", {"scales": torch.full((4, 256), torch.inf)}, {"bits": 4, "group_size": 32}, "scales holds NaN"),
        ("gptq", {"qzero": torch.ones(1)}, {"bits": 4, "group_size": 32}, "qzero has no meaning"),
    ],
)
def test_errors_name_the_cause(format, change, options, reason):
    with pytest.raises(WeightError, match=reason):
        sailfin.from_tensors(format, example("gptq").to_tensors("gptq") | change, **options)


@pytest.mark.parametrize(
    ("weight", "format", "options", "expected"),
    [
        ({"groups": 256}, "marlin_legacy", {}, {"group_size": 128}),
        ({"groups": 96}, "marlin", {}, {"group_size": 32}),
        ({"groups": -1, "shuffled": True}, "ft", {}, {}),
        ({"groups": (64, 320, 128)}, "awq", {}, {"group_size": 64}),
        ({"scalar": "int3"}, "marlin", {"bits": 4}, {"scheme": "int4"}),
        ({"scalar": "int5", "zeros": "int", "shuffled": True}, "gptq", {"bits": 8}, {"bits": 8}),
        ({"block_rows": 64}, "gptq", {}, {"sym": True}),
        ({"scale_dtype": torch.bfloat16}, "marlin_legacy", {}, {}),
        ({"scalar": "e2m1", "groups": 32, "scale_dtype": torch.float8_e8m0fnu}, "nvfp4", {}, {}),
        ({"scalar": "e4m3", "groups": 32, "scale_dtype": torch.float8_e8m0fnu}, "fp8", {}, {"block_size": (1, 32)}),
    ],
)
def test_another_encoding_is_used_where_it_is_exact(weight, format, options, expected):
    weight = random_weight(256, 512, **weight)
    assert plan(weight, format, **options).options.items() >= expected.items()
    assert_same_values(convert(weight, format, **options), weight)


def test_repeated_scales_merge_again():
    weight = random_weight(64, 256, "int8", groups=-1)
    assert_same_values(convert(convert(convert(weight, "gptq", group_size=32), "hqq"), "ft"), weight)


@pytest.mark.parametrize(
    ("weight", "format", "reason"),
    [
        ({"shuffled": True}, "awq", "no act-order"),
        ({"zeros": "int"}, "marlin_legacy", "has zero points"),
        ({"zeros": "float"}, "gptq", "zero points are integers"),
        ({"groups": 64}, "marlin_legacy", "groups of 64"),
        ({"scale_dtype": torch.float32}, "marlin_legacy", "float16 does not hold its scales"),
        ({"outer": True}, "gptq", "no outer scale"),
        ({"scalar": "e4m3"}, "gptq", "not e4m3"),
    ],
)
def test_refusals_say_why(weight, format, reason):
    assert reason in obstacle(random_weight(256, 256, **weight), format)


def test_planning_reads_no_codes():
    for format in FORMATS:
        weight = example(format)
        object.__setattr__(weight, "runs", tuple(replace(run, codes=None) for run in weight.runs))
        assert obstacle(weight, format) is None
