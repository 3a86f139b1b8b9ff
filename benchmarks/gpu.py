"""Times `sailfin.Linear` on a GPU beside the peers that are installed and the hardware's limit."""

import argparse
import functools
import itertools
import json
import multiprocessing
import statistics
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

import sailfin

from . import report
from .gpu_peers import PEERS, Contender, Layer, ours
from .gpu_weights import TYPES, random_weight

GRID = ["6144x4096", "4096x4096", "28672x4096", "4096x14336", "2048x2048", "1024x3072", "8192x28672"]
TOKENS = [1, 4, 16, 32, 64, 128, 256, 1024, 4096]
BANDS = ((1, 4), (5, 64), (65, 256), (257, 2**31), (1, 2**31))
MODES = ("back to back", "with a kernel between calls")
ERROR_LIMITS = {"float16": 1e-3, "bfloat16": 5e-3}
EIGHT_BIT_LIMIT = 5e-2
REPLAYS = 9


class Cell(NamedTuple):
    kind: str
    shape: str
    tokens: int
    mode: str
    microseconds: dict[str, float]
    small_kernel: float  # alone. The driver's gap between a graph's kernels changes from time to time.


def capture(layers: list[Layer], x: torch.Tensor, between: bool, stream: torch.cuda.Stream) -> tuple:
    calls = layers * -(-24 // len(layers)) if len(x) <= 256 else layers[:4]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        graph.capture_begin()
        for layer in calls:
            layer(x.mul_(1) if between else x)
        graph.capture_end()
    return graph, len(calls)


def time_in_turn(graphs: list[tuple]) -> list[float]:
    """Median microseconds a call. Contenders take turns, in rotating order, because the card throttles as it warms."""
    events: list[list] = [[] for _ in graphs]
    for graph, _ in graphs:
        graph.replay()
    for turn, offset in itertools.product(range(REPLAYS), range(len(graphs))):
        index = (turn + offset) % len(graphs)
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graphs[index][0].replay()
        end.record()
        events[index].append((start, end))
    torch.cuda.synchronize()
    medians = [statistics.median(start.elapsed_time(end) for start, end in pairs) for pairs in events]
    return [1000 * median / calls for median, (_, calls) in zip(medians, graphs, strict=True)]


def is_right(name: str, layer: Layer, x: torch.Tensor, expected: torch.Tensor, limit: float) -> bool:
    """A peer may be five times less accurate than Sailfin promises. A wrong or failed one is left out of the cell."""
    try:
        error = float((layer(x) - expected).norm() / expected.norm())
        if not error < limit * (1 if name == "Sailfin" else 5):
            raise ValueError(f"its relative error is {error:.1e}")
    except Exception as failure:
        if name == "Sailfin":
            raise
        print(f"{name} is left out at {tuple(x.shape)} -> {expected.shape[1]}: {str(failure)[-200:]}")
        return False
    return True


def build(name: str, contender: Contender, weight: sailfin.QuantizedWeight, dtype: torch.dtype) -> list[Layer]:
    try:
        return contender(weight, dtype)
    except Exception as failure:
        if name == "Sailfin":
            raise
        print(f"{name} does not take {weight}: {str(failure)[-200:]}")
        return []


def contenders(options: argparse.Namespace) -> list[tuple[str, Contender]]:
    mode = {"activations": options.activations, "batch_invariant": options.batch_invariant}
    found = [("Sailfin", functools.partial(ours, **mode))]
    for name, make in PEERS:
        if name in options.peers:
            eight_bit = name == "Humming" and options.activations
            found.append((name, functools.partial(make, activations=options.activations) if eight_bit else make))
    return found + [("default", ours)] * any(mode.values())


def measure(kind: str, shape: str, options: argparse.Namespace, stream: torch.cuda.Stream) -> Iterator[Cell]:
    (n, k), dtype = map(int, shape.split("x")), getattr(torch, options.dtype)
    weight = random_weight(kind, n, k, dtype)
    dense = weight.dequantize()
    built = [(name, layers) for name, make in contenders(options) if (layers := build(name, make, weight, dtype))]
    for tokens in options.tokens:
        x = torch.randn(tokens, k, dtype=dtype, device="cuda")
        expected = x.float() @ dense.t()
        most_error = EIGHT_BIT_LIMIT if options.activations else ERROR_LIMITS[options.dtype]
        right = [item for item in built if is_right(item[0], item[1][0], x, expected, most_error)]
        limit = max(weight.nbytes / options.terabytes, 2 * tokens * n * k / options.teraflops) / 1e6
        for mode in MODES[: 1 if options.back_to_back else 2]:
            torch.cuda.synchronize()
            graphs = [capture(layers, x, mode != MODES[0], stream) for _, layers in right]
            small_kernel, *times = time_in_turn([capture([lambda x: x] * 24, x[:1], True, stream), *graphs])
            best: dict[str, float] = {}
            for (name, _), microseconds in zip(right, times, strict=True):
                best[name] = min(microseconds, best.get(name, microseconds))
            yield Cell(kind, shape, tokens, mode, best | {"limit": limit}, small_kernel)
        torch.cuda.empty_cache()


def compile_ahead(job: tuple[str, str, int, argparse.Namespace]) -> None:
    """Fills the disk caches of the contenders that compile on first use, from a process of its own."""
    kind, shape, index, options = job
    (n, k), dtype = map(int, shape.split("x")), getattr(torch, options.dtype)
    try:
        layer = contenders(options)[index][1](random_weight(kind, n, k, dtype), dtype)[0]
        for tokens in options.tokens:
            layer(torch.zeros(tokens, k, dtype=dtype, device="cuda"))
    except Exception:  # the timed run meets it again, and reports it
        pass
    torch.cuda.empty_cache()


def over_ours(cell: Cell) -> dict[str, float]:
    ratios = {name: value / cell.microseconds["Sailfin"] for name, value in cell.microseconds.items()}
    peers = [ratio for name, ratio in ratios.items() if name not in ("Sailfin", "default", "limit")]
    del ratios["Sailfin"]
    return ratios | ({"best peer": min(peers)} if peers else {})


def summarise(kind: str, cells: list[Cell]) -> None:
    names = list(dict.fromkeys(name for cell in cells for name in over_ours(cell)))
    modes = list(dict.fromkeys(cell.mode for cell in cells))
    rows = []
    for fewest, most in BANDS:
        by_mode = [[over_ours(c) for c in cells if c.mode == mode and fewest <= c.tokens <= most] for mode in modes]
        if counts := [cell.tokens for cell in cells if fewest <= cell.tokens <= most]:
            means = [" / ".join(report.mean_ratio(r[n] for r in ratios if n in r) for ratios in by_mode) for n in names]
            worst = " / ".join(f"{min(r.get('best peer', 1) for r in ratios):.2f}" for ratios in by_mode)
            rows.append([f"{min(counts)}-{max(counts)}", *means, worst])
    report.show(f"{kind}: their time over ours, {' / '.join(modes)}", ["tokens", *names, "worst cell"], rows)
    alone = [cell.small_kernel for cell in cells]
    print(
        f"A small kernel alone took {min(alone):.2f} to {max(alone):.2f} us, {statistics.mean(alone):.2f} on average."
    )
    first = [cell for cell in cells if cell.mode == modes[0]]
    rows = [
        [shape, *(f"{cell.microseconds['Sailfin']:.1f}" for cell in row)]
        for shape, row in itertools.groupby(first, lambda cell: cell.shape)
    ]
    tokens = map(str, dict.fromkeys(cell.tokens for cell in first))
    report.show(f"{kind}: our microseconds by token count, {modes[0]}", ["N x K", *tokens], rows)


def chart(path: Path, title: str, cells: list[Cell]) -> None:
    speeds: dict = {}
    for cell in cells:
        for name, microseconds in cell.microseconds.items():
            line = speeds.setdefault(cell.mode, {}).setdefault(name, {})
            line.setdefault(cell.tokens, []).append(cell.microseconds["cuBLAS"] / microseconds)
    for line in (line for panel in speeds.values() for line in panel.values()):
        line.update({tokens: statistics.geometric_mean(values) for tokens, values in line.items()})
    report.draw(path, title, speeds)


def host_costs() -> None:
    """The layer is so small that the GPU keeps up, so wall time is the host's."""
    weight = random_weight("int4", 1024, 512, torch.float16)
    layer, dense = sailfin.Linear(weight), weight.dequantize(torch.float16)
    rows = []
    for tokens in (1, 64):
        inputs = list(torch.randn(500, tokens, 512, dtype=torch.float16, device="cuda"))
        best = [float("inf")] * 2
        for _, (index, call) in itertools.product(
            range(10), enumerate((layer, lambda x: torch.nn.functional.linear(x, dense)))
        ):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for x in inputs:
                call(x)
            best[index] = min(best[index], (time.perf_counter() - start) / len(inputs))
        rows.append([tokens, *(f"{1e6 * seconds:.1f}" for seconds in best)])
    report.show("Host microseconds for an eager call", ["tokens", "sailfin.Linear", "F.linear"], rows)


def main(arguments: Sequence[str] | None = None) -> None:
    peers = list(dict.fromkeys(name for name, _ in PEERS))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--types", nargs="+", choices=TYPES, default=["int4"])
    parser.add_argument("--shapes", nargs="+", default=GRID, metavar="NxK")
    parser.add_argument("--tokens", nargs="+", type=int, default=TOKENS)
    parser.add_argument("--dtype", choices=ERROR_LIMITS, default="float16")
    parser.add_argument("--activations", choices=("fp8", "int8"), help="for Sailfin and Humming")
    parser.add_argument("--batch-invariant", action="store_true")
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers)
    parser.add_argument("--library", nargs="+", default=[], help="gptqmodel's built Marlin and Machete libraries")
    parser.add_argument("--back-to-back", action="store_true", help="skip the mode with a kernel between calls")
    parser.add_argument("--terabytes", type=float, default=3.14, help="a second, for the limit (default: an H100's)")
    parser.add_argument("--teraflops", type=float, default=798, help="for the limit (default: an H100's)")
    parser.add_argument("--jobs", type=int, default=min(8, multiprocessing.cpu_count()), help="processes that compile")
    parser.add_argument("--chart", type=Path, default=Path("gpu.png"), help="of the first type, beside cuBLAS")
    parser.add_argument("--json", type=Path, help="gets a line for each cell")
    options = parser.parse_args(arguments)
    if not torch.cuda.device_count():
        raise SystemExit("this benchmark needs a CUDA device")

    compiling = [index for index, (name, _) in enumerate(contenders(options)) if name in ("Sailfin", "Humming")]
    if options.jobs > 1:
        with multiprocessing.get_context("fork").Pool(options.jobs) as pool:
            pool.map(compile_ahead, itertools.product(options.types, options.shapes, compiling, [options]), 1)
    for library in options.library:
        torch.ops.load_library(library)
    torch.manual_seed(0)
    stream = torch.cuda.Stream()
    for kind in options.types:
        cells = [cell for shape in options.shapes for cell in measure(kind, shape, options, stream)]
        summarise(kind, cells)
        if options.json:
            with options.json.open("a") as file:
                file.writelines(json.dumps(cell._asdict() | {"dtype": options.dtype}) + "\n" for cell in cells)
        if kind == options.types[0] and "cuBLAS" in options.peers:
            chart(options.chart, f"{kind} weights, {options.dtype} input, {torch.cuda.get_device_name()}", cells)
    host_costs()
