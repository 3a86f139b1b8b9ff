from dataclasses import replace

import pytest
import torch

import sailfin
from sailfin import WeightError
from tests.formats.varied import assert_same_values, exl2_weight, varied_weight
from tests.weights import assert_matches, assert_same_weight, random_weight, reference


def joined(weights):
    return torch.cat([weight.dequantize() for weight in weights], -2)


def test_joining_works_under_autocast():
    weight = random_weight(16, 64, bias=True)
    with torch.autocast("cpu", torch.bfloat16):
        results = sailfin.concat([weight, weight]).shard(0, 1, 2), sailfin.unstack(sailfin.stack([weight, weight]))[1]
    for result in results:
        assert_same_weight(result, weight)


def test_shards_of_any_weight_are_its_slices(device):
    for weight in (varied_weight(seed).to(device) for seed in range(60)):
        dense = weight.dequantize()
        for dim, length in enumerate(weight.shape):
            world = next(count for count in (4, 2) if length % count == 0)
            shards = [weight.shard(dim, rank, world) for rank in range(world)]
            assert torch.equal(torch.cat([shard.dequantize() for shard in shards], dim), dense)
            assert all(shard.nbytes < weight.nbytes for shard in shards)
            if dim == dense.ndim - 2:
                assert_same_values(sailfin.concat(shards), weight)


@pytest.mark.parametrize(
    "options", [{"k": 256, "groups": 32, "shuffled": True}, {"k": 128, "groups": 128}, {"k": 100, "scalar": "int3"}]
)
def test_input_shards_sum_to_the_whole_with_one_bias(options):
    weight = random_weight(24, zeros="int", bias=True, **options)
    x = torch.randn(3, weight.shape[1])
    halves = [weight.shard(-1, rank, 2) for rank in range(2)]
    assert_matches(sum(sailfin.Linear(half)(part) for half, part in zip(halves, x.chunk(2, 1), strict=True)), weight, x)
    assert torch.equal(sum(reference(half, 0 * x[:1, : half.shape[1]]) for half in halves)[0], weight.bias.double())


def test_shards_keep_their_encoding_and_free_the_rest():
    weight = random_weight(256, 256, "e4m3", 128, block_rows=128)
    shard = weight.shard(0, 1, 2)
    assert (shard.block_rows, shard.scales.shape) == (128, (1, 2))
    for part in (shard, weight.shard(1, 0, 2)):
        assert part.runs[0].codes.untyped_storage().nbytes() == 128 * 256
    assert_same_weight(sailfin.concat([weight.shard(0, 0, 2), shard]), weight)


@pytest.mark.parametrize(
    ("arguments", "reason"), [((0, 0, 5), "24, which 5"), ((2, 0, 2), "no dim"), ((0, 2, 2), "rank")]
)
def test_bad_shards(arguments, reason):
    with pytest.raises(WeightError, match=reason):
        random_weight(24, 128).shard(*arguments)


def test_concat_joins_different_encodings(device):
    parts = [
        random_weight(8, 192, groups=128, zeros="int", bias=True),
        random_weight(5, 192, groups=-1, scale_dtype=torch.bfloat16, outer=True, shuffled=True),
        random_weight(9, 192, groups=48, zeros="float", block_rows=4),
        exl2_weight(4, [("int4", 192, 64)], shuffled=False),
    ]
    fused = sailfin.concat([part.to(device) for part in parts])
    assert torch.equal(fused.dequantize().cpu(), joined(parts))
    assert torch.equal(fused.bias.cpu(), torch.cat([parts[0].bias, torch.zeros(18).half()]))


@pytest.mark.parametrize("divides", [False, True])
def test_fused_nvfp4_keeps_each_global_scale(divides):
    parts = [
        replace(
            sailfin.quantize(torch.randn(16, 64), "nvfp4"), outer_scale=torch.tensor([outer]), outer_divides=divides
        )
        for outer in (1e-4, 1e-3)
    ]
    fused = sailfin.concat(parts)
    assert torch.equal(fused.dequantize(), joined(parts)) and fused.scales.dtype == torch.float8_e4m3fn
    assert_same_values(fused.shard(0, 1, 2), parts[1])
    assert "weight_scale" in fused.shard(0, 1, 2).to_tensors("compressed-tensors" if divides else "nvfp4")


def test_concat_takes_any_order_inside_the_groups():
    first = random_weight(8, 128, groups=32, shuffled=True)
    second = replace(random_weight(8, 128, groups=32), order=first.order.view(4, 32).flip(1).flatten())
    third = replace(random_weight(8, 128, groups=32), order=first.order.flip(0))
    assert torch.equal(sailfin.concat([first, second, third]).dequantize(), joined([first, second, third]))


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        ({"k": 64}, "only their numbers of outputs"),
        ({"scalar": "int8"}, "types differ"),
        ({"shuffled": True}, "act-order"),
    ],
)
def test_concat_refuses(other, reason):
    with pytest.raises(WeightError, match=reason):
        sailfin.concat([random_weight(8, 128, groups=32), random_weight(**{"n": 8, "k": 128, "groups": 32} | other)])
    with pytest.raises(WeightError, match="one or more"):
        sailfin.concat([])


def test_a_stack_keeps_each_experts_encoding_and_order(device):
    options = [{"shuffled": True}, {"zeros": "int", "block_rows": 8}, {"bias": True, "outer": True, "shuffled": True}]
    experts = [random_weight(24, 96, groups=32, device=device, **own) for own in options]
    stack, dense = sailfin.stack(experts), torch.stack([expert.dequantize() for expert in experts])
    assert stack.order.shape == (3, 96) and torch.equal(stack.dequantize(), dense)
    assert torch.equal(stack.bias[2], experts[2].bias) and not stack.bias[:2].any()
    assert torch.equal(sailfin.unstack(stack)[2].dequantize(), dense[2]) and sailfin.unstack(stack)[1].order is None
    assert torch.equal(stack.shard(0, 2, 3).dequantize(), dense[2:])
    assert torch.equal(stack.shard(1, 1, 2).dequantize(), dense[:, 12:])
    whole_rows = sailfin.stack(random_weight(5, 96, groups=-1, device=device) for _ in experts)
    assert torch.equal(sailfin.concat([stack, whole_rows]).dequantize(), torch.cat([dense, whole_rows.dequantize()], 1))
    with pytest.raises(sailfin.WeightError, match="groups differ"):
        stack.shard(2, 0, 2)
    with pytest.raises(sailfin.ConversionError, match="its own act-order"):
        stack.to_tensors("gptq")
    with pytest.raises(sailfin.WeightError, match="unstack takes"):
        sailfin.unstack(experts[0])


@pytest.mark.parametrize("other", [(8, 64, "int4", 32), (16, 64, "int8", 32), (16, 64, "int4", 64)])
def test_unlike_matrices_do_not_stack(other):
    with pytest.raises(sailfin.WeightError, match="cannot stack"):
        sailfin.stack([random_weight(16, 64, "int4", 32), random_weight(*other)])
