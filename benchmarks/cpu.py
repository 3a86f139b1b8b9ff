"""Sailfin's CPU kernels through `Linear`: against peers, by weight type, by path, and the cost of a call."""

import argparse
import functools
import itertools
import math
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Iterable
from typing import Any
from unittest import mock

import torch

import sailfin
from sailfin import bits
from sailfin.kernels.cpu import dense, slices, targets, units
from sailfin.weight import Run

from . import cpu_peers, report
from .cpu_peers import Bind, Call

# Outputs and inputs. The last three are from Qwen2.5-0.5B, Llama-3.2-1B and Qwen3-4B.
SHAPES = [(4096, 4096), (14336, 4096), (1536, 576), (896, 4864), (8192, 2048), (2560, 9728)]
TOKENS = [1, 4, 16, 256]
SCHEMES = [*(f"int{width}" for width in range(2, 9)), "mxfp4", "nvfp4", "fp8", "mxfp8"]

ROTATED_BYTES = 200e6  # copies of a large weight add up to this, so that a few tokens read it from memory
CACHED_BYTES = 1e6  # a weight under this stays in cache
SAMPLE_SECONDS = 2e-3
SPIN_SECONDS = 0.06  # until the last contender's idle threads stop spinning
OURS, DENSE = "Sailfin", "dense bfloat16"
READERS = {f"{streams}-stream read": functools.partial(cpu_peers.reading, streams) for streams in (1, 4)}


def weight_of(scheme: str, outputs: int, inputs: int, **options: Any) -> sailfin.QuantizedWeight:
    """A few quantized rows, repeated. Scales are exact in both 16-bit types, so all peers get the same weights."""
    seed = sailfin.quantize(torch.randn(61, inputs).bfloat16(), scheme, **options)
    rows = torch.arange(outputs) % 61
    tables = {name: table[rows] if table.ndim == 2 else table for name, table in seed.side_tensors().items()}
    return sailfin.QuantizedWeight(tuple(Run(r.scalar, r.codes[rows], r.group_sizes) for r in seed.runs), **tables)


def copies_of(weight: sailfin.QuantizedWeight) -> int:
    return 1 if weight.nbytes < CACHED_BYTES else math.ceil(ROTATED_BYTES / weight.nbytes)


def best_times(calls: dict[str, Call], rounds: int) -> dict[str, float]:
    """Seconds, interleaved in random order. One thread is timed by its CPU time, which other processes disturb less."""
    threaded = torch.get_num_threads() > 1
    clock, best = time.perf_counter if threaded else time.thread_time, dict.fromkeys(calls, math.inf)
    for call in calls.values():
        call()  # compiles
    for _ in range(rounds):
        for name in random.sample(list(calls), len(calls)):
            time.sleep(SPIN_SECONDS * threaded)
            # Short calls repeat, which also wakes their threads.
            spent = 0.0
            while spent < 5 * SAMPLE_SECONDS:
                repeats, start = max(1, int(SAMPLE_SECONDS / 10 / best[name])), clock()
                for _ in range(repeats):
                    calls[name]()
                spent += (seconds := clock() - start)
                best[name] = min(best[name], seconds / repeats)
    return best


def layer_times(layers: dict[str, tuple[Bind, int]], x: torch.Tensor, rounds: int) -> dict[str, float]:
    times = best_times({name: bind(x) for name, (bind, _) in layers.items()}, rounds)
    return {name: times[name] / copies for name, (_, copies) in layers.items()}


def build(contenders: dict[str, Any], weight: sailfin.QuantizedWeight, copies: int) -> dict[str, tuple[Bind, int]]:
    counts = dict.fromkeys(contenders, copies) | {DENSE: bits.ceil_div(copies, 3)}
    return {name: (make(weight, counts[name]), counts[name]) for name, make in contenders.items()}


def bandwidth_share(times: dict[str, float]) -> float:
    return min(times[name] for name in READERS) / times[OURS]


def error(bind: Bind, weight: sailfin.QuantizedWeight, x: torch.Tensor) -> float:
    expected = x.double() @ weight.dequantize().double().T
    return float((torch.as_tensor(bind(x)()).double() - expected).norm() / expected.norm())


def show(title: str, header: Iterable[str], rows: Iterable[Iterable[Any]]) -> None:
    report.show(f"{title}, on {torch.get_num_threads()} thread(s)", header, rows)


def kinds_of_x(count: int, inputs: int) -> dict[str, torch.Tensor]:
    """The last has tails as heavy as those of the input of a model's down projections."""
    x, outliers = torch.randn(count, inputs), torch.arange(inputs) % 97 == 0
    kinds = {"Gaussian x": x, "1% of channels 100x": x.where(~outliers, 100 * x), "1000x": x.where(~outliers, 1000 * x)}
    return kinds | {"gated": x * torch.nn.functional.silu(torch.randn_like(x))}


def compare_errors(contenders: dict[str, Any]) -> None:
    weight, inputs = weight_of("int4", 256, 4096, symmetric=True), kinds_of_x(8, 4096)
    binds = {name: make(weight, 1) for name, make in contenders.items()}
    rows = [[name, *(f"{error(bind, weight, x):.1e}" for x in inputs.values())] for name, bind in binds.items()]
    show("Relative error against float64", ["", *inputs], rows)


def compare_inputs(shape: tuple[int, int], rounds: int) -> None:
    """Rows that need more bits take longer."""
    layer, inputs, rows = sailfin.Linear(weight_of("int4", *shape, symmetric=True)), kinds_of_x(16, shape[1]), []
    for dtype in (torch.float32, torch.bfloat16):
        times = best_times({name: functools.partial(layer, x.to(dtype)) for name, x in inputs.items()}, 2 * rounds)
        rows.append([dtype, *(f"{seconds / times['Gaussian x']:.2f}" for seconds in times.values())])
    show("int4 at 16 tokens: time over that for Gaussian x", ["", *inputs], rows)


def compare_peers(shapes: list[tuple[int, int]], tokens: list[int], rounds: int) -> None:
    contenders = {OURS: cpu_peers.ours, **cpu_peers.quantized_peers(), DENSE: cpu_peers.dense}
    compare_errors(contenders)
    rows, ratios = [], defaultdict(list)
    for outputs, inputs in shapes:
        weight = weight_of("int4", outputs, inputs, symmetric=True)
        built = functools.cache(functools.partial(build, contenders | READERS, weight))
        for count in tokens:
            layers = built(copies_of(weight) if count <= 4 else 1)
            times = layer_times(layers, torch.randn(count, inputs), rounds * (1 + (count <= 4)))
            if levels := [times.pop(name) for name in list(times) if name.startswith("ONNX")]:
                times["ONNX Runtime, fastest level"] = min(levels)
            ours, share = times[OURS], f"{bandwidth_share(times):.0%}"
            times = {name: seconds for name, seconds in times.items() if name != OURS and name not in READERS}
            for name, seconds in times.items():
                ratios[name].append(seconds / ours)
            cells = [f"{values[-1]:.2f}" for values in ratios.values()]
            share *= count == 1 and weight.nbytes >= CACHED_BYTES
            rows.append([f"{outputs}x{inputs}", count, f"{ours * 1e6:.1f}", *cells, share])
    for label, summary in (("geometric mean", statistics.geometric_mean), ("worst", min)):
        rows.append([label, "", "", *(f"{summary(values):.2f}" for values in ratios.values()), ""])
    show(
        "int4 in groups of 32: time over Sailfin's",
        ["shape", "tokens", "Sailfin, us", *ratios, "share of the bandwidth"],
        rows,
    )


def compare_types(schemes: list[str], shapes: list[tuple[int, int]], rounds: int) -> None:
    rows = []
    for scheme in schemes:
        weights, cells = [weight_of(scheme, *shape) for shape in shapes], [scheme]
        for weight in weights:
            layers = build({OURS: cpu_peers.ours, **READERS}, weight, copies_of(weight))
            # A shared machine's bandwidth drifts, so each round is compared with its own reads.
            samples = [layer_times(layers, torch.randn(1, weight.shape[1]), 1) for _ in range(6 * rounds)]
            rate = statistics.median(weight.nbytes / times[OURS] for times in samples)
            cells.append(f"{rate / 1e9:.1f} GB/s, {statistics.median(map(bandwidth_share, samples)):.0%}")
        contenders = {OURS: functools.partial(cpu_peers.ours, dtype=torch.bfloat16), DENSE: cpu_peers.dense}
        times = layer_times(build(contenders, weights[0], 1), torch.randn(256, shapes[0][1]), bits.ceil_div(rounds, 2))
        rows.append([*cells, f"{times[OURS] * 1e3:.1f} ms, {times[DENSE] / times[OURS]:.2f}x"])
    header = ["type", *(f"1 token, {n}x{k}" for n, k in shapes), "256 tokens, {}x{}".format(*shapes[0])]
    show(f"Share of the bandwidth of the faster read, and speed over {DENSE}", header, rows)


def compare_paths(shape: tuple[int, int], tokens: list[int], rounds: int) -> None:
    """Each way of multiplying many rows, forced on and off."""

    def run(path: Any, least_rows: float, layer: sailfin.Linear, x: torch.Tensor) -> torch.Tensor:
        vars(layer.layout)["_least_sliced_rows"] = least_rows if path is slices else math.inf
        with (
            mock.patch.object(dense, "LEAST_ROWS", least_rows if path is dense else math.inf),
            mock.patch.object(dense, "is_faster", lambda _: True),
        ):
            return layer(x)

    rows, paths = [], {"torch's float32 matmul": (dense, torch.float32)}
    if units.choose(targets.choose()):
        paths["bfloat16 slices"] = (slices, torch.bfloat16)
    for (name, (path, dtype)), scheme in itertools.product(paths.items(), ("int4", "int5", "fp8")):
        layer, cells = sailfin.Linear(weight_of(scheme, *shape)), [name, scheme]
        for count in tokens:
            x = torch.randn(count, shape[1]).to(dtype)
            calls = {
                state: functools.partial(run, path, least, layer, x) for state, least in (("on", 1), ("off", math.inf))
            }
            times = best_times(calls, rounds)
            cells.append(f"{times['on'] / times['off']:.2f}")
        del vars(layer.layout)["_least_sliced_rows"]
        rows.append(cells)
    show("Time over the ordinary kernels'", ["path", "type", *(f"{count} tokens" for count in tokens)], rows)


def time_a_call(rounds: int) -> None:
    layer, x, out = sailfin.Linear(weight_of("int4", 64, 64)), torch.randn(1, 1, 64), torch.empty(64)
    program = layer.layout._program(1)  # type: ignore[attr-defined]
    addresses = (program.plan_address, layer.packed.data_ptr(), x.data_ptr(), out.data_ptr())
    calls = {
        "kernel alone": functools.partial(program.run, *addresses, 1, 0, 1),
        "sailfin.Linear": functools.partial(layer, x),
        "torch.nn.Linear": functools.partial(torch.nn.Linear(64, 64, bias=False).requires_grad_(False), x),
    }
    show("A 64x64 layer", ["", "us"], [[name, f"{t * 1e6:.2f}"] for name, t in best_times(calls, 3 * rounds).items()])


def shape_of(text: str) -> tuple[int, int]:
    outputs, inputs = map(int, text.split("x"))
    return outputs, inputs


def main(arguments: list[str] | None = None) -> None:
    parts = ["peers", "inputs", "types", "paths", "call"]
    parser = argparse.ArgumentParser(description=__doc__, epilog=cpu_peers.HOW_TO_ADD)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--shapes", nargs="+", type=shape_of, metavar="NxK", help="to compare with the peers on")
    parser.add_argument("--tokens", nargs="+", type=int, default=TOKENS, help="likewise")
    parser.add_argument("--threads", nargs="+", type=int, help="default: 1 and 2")
    parser.add_argument(
        "--rounds", type=int, help="the best of this many counts, or twice as many from memory; default: 5"
    )
    parser.add_argument("--quick", action="store_true", help="one thread, two rounds and fewer cases")
    options = parser.parse_args(arguments)
    quick, rounds = options.quick, options.rounds or (2 if options.quick else 5)

    torch.manual_seed(0)
    print(f"torch {torch.__version__}, {targets.choose()} kernels; peers: {', '.join(cpu_peers.quantized_peers())}")
    for threads in options.threads or ([1] if quick else [1, 2]):
        torch.set_num_threads(threads)
        if "peers" in options.only:
            compare_peers(options.shapes or (SHAPES[0:3:2] if quick else SHAPES), options.tokens, rounds)
        if "inputs" in options.only:
            compare_inputs(SHAPES[0], rounds)
        if "types" in options.only:
            compare_types(["int3", "int4", "int8", "mxfp4", "fp8"] if quick else SCHEMES, SHAPES[: 2 - quick], rounds)
        if "paths" in options.only:
            compare_paths((2048, 4096) if quick else SHAPES[0], [8, 16, 64, 256] + [1024] * (not quick), min(rounds, 3))
        if "call" in options.only:
            time_a_call(rounds)


if __name__ == "__main__":
    main()
