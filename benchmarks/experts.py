"""Times `sailfin.Experts` on a GPU beside Humming's expert layer, on uniformly random routing.

Humming's layer is put together as vLLM does it: two indexed products, Humming's activation kernel and a weighted sum.
Its sorting of the tokens is done ahead and is not timed. Sailfin's is.
"""

import argparse
import functools
import importlib.util
import itertools
import json
import multiprocessing
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl

import sailfin

from . import report
from .gpu import ERROR_LIMITS, capture, is_right, time_in_turn
from .gpu_peers import Layer, humming_layer

TOKENS = [1, 4, 16, 64, 256, 1024, 4096]
Routed = Callable[[torch.Tensor, torch.Tensor], Layer]


class Shape(NamedTuple):
    experts: int
    top_k: int
    hidden: int
    intermediate: int
    scheme: str
    gate: sailfin.Gate
    biased: bool


SHAPES = {
    "qwen3-30b-a3b": Shape(128, 8, 2048, 768, "int4", sailfin.Gate("silu"), False),
    "gpt-oss-20b": Shape(32, 4, 2880, 2880, "mxfp4", sailfin.Gate("silu", 1.702, 7.0, 1.0), True),
    "mixtral-8x7b": Shape(8, 2, 4096, 14336, "int4", sailfin.Gate("silu"), False),
}


def random_stacks(shape: Shape, dtype: torch.dtype) -> list[sailfin.QuantizedWeight]:
    options = {"group_size": 128, "symmetric": True} if shape.scheme == "int4" else {}
    stacks = []
    for n, k in ((2 * shape.intermediate, shape.hidden), (shape.hidden, shape.intermediate)):
        dense = torch.randn(shape.experts, n, k, dtype=dtype, device="cuda") * k**-0.5
        bias = dense[:, :, 0].clone() if shape.biased else None
        stacks.append(replace(sailfin.quantize(dense, shape.scheme, **options), bias=bias))
    return stacks


def reference(stacks: list, gate: sailfin.Gate, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor):
    def product(index: int, expert: int, rows: torch.Tensor) -> torch.Tensor:
        dense, bias = stacks[index]
        return rows @ dense[expert].t() + (0 if bias is None else bias[expert])

    total = torch.zeros_like(x, dtype=torch.float32)
    for expert in ids.unique().tolist():
        tokens, slots = torch.where(ids == expert)
        y = product(1, expert, gate(*product(0, expert, x[tokens].float()).chunk(2, 1)))
        total.index_add_(0, tokens, y * weights[tokens, slots, None])
    return total


def ours(shape: Shape, stacks: list, dtype: torch.dtype) -> Routed:
    layer = sailfin.Experts(*stacks, shape.gate)
    return lambda ids, weights: lambda x: layer(x, ids, weights)


@triton.jit
def _weighted_sum(y, weights, out, H: tl.constexpr, TOP_K: tl.constexpr):
    token, columns = tl.program_id(0), tl.program_id(1) * 1024 + tl.arange(0, 1024)
    total = tl.zeros([1024], tl.float32)
    for slot in tl.static_range(TOP_K):
        pair = token * TOP_K + slot
        total += tl.load(weights + pair) * tl.load(y + pair * H + columns, columns < H)
    tl.store(out + token * H + columns, total, columns < H)


def humming(shape: Shape, stacks: list, dtype: torch.dtype, dependent_launch: bool) -> Routed:
    from humming.forward import may_process_input
    from humming.testing.data import generate_moe_tensors
    from humming.tune import get_heuristics_config

    options = {"num_experts": shape.experts, "pad_n_to_multiple": 256, "pad_k_to_multiple": 128}
    first, down = (humming_layer(stack, dtype, **options) for stack in stacks)
    activation = "a / (1.0f + __expf(-a)) * b"
    if shape.gate.offset:
        g, (_, alpha, limit, offset) = f"fminf(a, {shape.gate.limit}f)", vars(shape.gate).values()
        activation = f"{g} / (1.0f + __expf(-{alpha}f * {g})) * (fminf(fmaxf(b, -{limit}f), {limit}f) + {offset}f)"

    def product(layer: torch.nn.Module, ids: torch.Tensor, top_k: int) -> Layer:
        tuning = get_heuristics_config(layer.humming_config, ids.numel(), gemm_type="indexed")
        routing = generate_moe_tensors(ids, shape.experts, "indexed", tuning["block_shape"][0])[2:]
        return functools.partial(
            layer,
            **dict(zip(("sorted_ids", "expert_ids", "num_tokens_padded"), routing, strict=True)),
            top_k=top_k,
            valid_shape_m=ids.numel(),
            compute_config=json.dumps({"gemm_type": "indexed"}),
            tuning_config=json.dumps(tuning | {"use_pdl": True} if dependent_launch else tuning),
        )

    def routed(ids: torch.Tensor, weights: torch.Tensor) -> Layer:
        products = product(first, ids, shape.top_k), product(down, ids, 1)
        settings = {"activation_type": "binary_split", "activation_impl": activation, "use_pdl": dependent_launch}

        def run(x: torch.Tensor) -> torch.Tensor:
            y, out = (
                products[1](may_process_input(down.humming_config, products[0](x), **settings)[0]),
                x.new_empty(x.shape),
            )
            _weighted_sum[len(x), triton.cdiv(shape.hidden, 1024)](y, weights, out, shape.hidden, shape.top_k)
            return out

        return run

    return routed


def contenders() -> list[tuple[str, Callable[..., Routed]]]:
    settings = (False, True) if importlib.util.find_spec("humming") else ()
    return [("Sailfin", ours), *(("Humming", functools.partial(humming, dependent_launch=on)) for on in settings)]


def random_routing(shape: Shape, tokens: int) -> tuple[torch.Tensor, torch.Tensor]:
    scores, ids = torch.randn(tokens, shape.experts, device="cuda").topk(shape.top_k)
    return ids, scores.softmax(1)


def compile_ahead(job: tuple[str, int, int, torch.dtype]) -> None:
    name, index, tokens, dtype = job
    shape = SHAPES[name]
    layer = contenders()[index][1](shape, random_stacks(shape, dtype), dtype)(*random_routing(shape, tokens))
    layer(torch.zeros(tokens, shape.hidden, dtype=dtype, device="cuda"))
    torch.cuda.empty_cache()


def measure(name: str, options: argparse.Namespace) -> None:
    shape, dtype, stream = SHAPES[name], getattr(torch, options.dtype), torch.cuda.Stream()
    stacks = random_stacks(shape, dtype)
    dense = [(stack.dequantize(), stack.bias) for stack in stacks]
    built = [(name, make(shape, stacks, dtype)) for name, make in contenders()]
    rows, ratios = [], {}
    for tokens in options.tokens:
        x = torch.randn(tokens, shape.hidden, dtype=dtype, device="cuda")
        routings = [random_routing(shape, tokens) for _ in range(24 if tokens <= 256 else 4)]
        expected, most_error = reference(dense, shape.gate, x, *routings[0]), 2 * ERROR_LIMITS[options.dtype]
        layers = [(name, list(itertools.starmap(routed, routings))) for name, routed in built]
        layers = [item for item in layers if is_right(item[0], item[1][0], x, expected, most_error)]
        torch.cuda.synchronize()
        times = time_in_turn([capture(calls, x, False, stream) for _, calls in layers])
        row = [tokens, f"{times[0]:.1f}"]
        if times[1:]:
            ratios[tokens] = min(times[1:]) / times[0]
            row += [f"{min(times[1:]):.1f}", f"{ratios[tokens]:.2f}"]
        rows.append(row)
    for most in (16, max(options.tokens)):
        rows.append([f"up to {most}", "", "", report.mean_ratio(ratios[count] for count in ratios if count <= most)])
    report.show(f"{name}, {shape.scheme}: microseconds", ["tokens", "Sailfin", "Humming", "theirs over ours"], rows)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES)[:2])
    parser.add_argument("--tokens", nargs="+", type=int, default=TOKENS)
    parser.add_argument("--dtype", choices=ERROR_LIMITS, default="bfloat16")
    parser.add_argument("--jobs", type=int, default=min(8, multiprocessing.cpu_count()), help="processes that compile")
    options = parser.parse_args(arguments)
    if not torch.cuda.device_count():
        raise SystemExit("this benchmark needs a CUDA device")
    if options.jobs > 1:
        jobs = options.shapes, range(len(contenders())), options.tokens, [getattr(torch, options.dtype)]
        with multiprocessing.get_context("fork").Pool(options.jobs) as pool:
            pool.map(compile_ahead, itertools.product(*jobs), 1)
    torch.manual_seed(0)
    for name in options.shapes:
        measure(name, options)
