"""Conversions, quantizing and dequantizing: `python -m benchmarks.formats [--device cpu|cuda] [--marlin LIBRARY]`.

Each figure is the median of interleaved rounds, after a first call that compiles. A GPU's time includes launching;
the CPU runs one thread, and its time is the process's.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch

import sailfin
from sailfin.formats import marlin

from .synthetic import GROUP_SIZE, random_layer

Cases = dict[str, Callable[[], object]]


def random_gptq(n: int, k: int, device: str, act_order: bool = False) -> dict[str, torch.Tensor]:
    tensors = random_layer(n, k)
    if act_order:
        tensors["g_idx"] = tensors["g_idx"][torch.randperm(k)]
    return {name: tensor.to(device) for name, tensor in tensors.items()}


def read(tensors: dict[str, torch.Tensor]) -> sailfin.QuantizedWeight:
    return sailfin.from_tensors("gptq", tensors, bits=4, group_size=GROUP_SIZE)


def cpu_cases(n: int = 14336, k: int = 4096) -> Cases:
    plain, scattered = random_gptq(n, k, "cpu"), random_gptq(n, k, "cpu", act_order=True)
    signed = torch.randint(-128, 128, (k, n // 2), dtype=torch.int8)
    unprocessed = {"weight": signed, "weight_scales": torch.rand(n).half()}
    dense = torch.randn(n, k, dtype=torch.bfloat16)
    return {
        "copy the GPTQ tensors": lambda: [tensor.clone() for tensor in plain.values()],
        **{
            f"GPTQ to {name}": partial(lambda name: read(plain).to_tensors(name), name)
            for name in ("compressed-tensors", "awq", "marlin")
        },
        "act-order GPTQ to compressed-tensors": lambda: read(scattered).to_tensors("compressed-tensors"),
        "FasterTransformer, unprocessed to sm80": lambda: sailfin.from_tensors(
            "ft", unprocessed, bits=4, arch=None
        ).to_tensors("ft", arch=80),
        "dequantize int4 to float16": partial(read(plain).dequantize, torch.float16),
        **{f"quantize to {name}": partial(sailfin.quantize, dense, name) for name in ("int4", "int8", "nvfp4")},
    }


def gpu_cases(n: int = 28672, k: int = 4096) -> Cases:
    tensors = random_gptq(n, k, "cuda")
    words, dense = tensors["qweight"], torch.randn(n, k, dtype=torch.float16, device="cuda")
    cases: Cases = {"copy the codes": words.clone}
    original = getattr(torch.ops.gptqmodel_marlin_fp16, "gptq_marlin_repack", None)
    for label, perm in (("", words.new_empty(0)), (", act-order", torch.randperm(k, device="cuda").int())):
        ours = cases[f"gptq_marlin_repack{label}"] = partial(marlin.gptq_marlin_repack, words, perm, k, n, 4)
        if original is not None:
            theirs = cases[f"Marlin's own repack{label}"] = partial(original, words, perm, k, n, 4)
            assert torch.equal(ours(), theirs())
    weights = {name: sailfin.quantize(dense, name) for name in ("int4", "nvfp4")}
    weights["act-order int4"] = read(random_gptq(n, k, "cuda", act_order=True))
    return cases | {
        "copy the float16 matrix": dense.clone,
        **{f"dequantize {name} to float16": partial(w.dequantize, torch.float16) for name, w in weights.items()},
        "quantize to int4": partial(sailfin.quantize, dense, "int4"),
    }


def measure(cases: Cases, device: str, rounds: int = 7) -> dict[str, float]:
    """Seconds for a call of each case."""
    wait, calls = (torch.cuda.synchronize, 20) if device == "cuda" else (lambda: None, 1)
    clock = time.perf_counter if device == "cuda" else time.process_time
    samples: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(rounds + 1):
        for name, case in cases.items():
            wait()
            start = clock()
            for _ in range(calls):
                case()
            wait()
            samples[name].append((clock() - start) / calls)
    return {name: statistics.median(times[1:]) for name, times in samples.items()}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--marlin", help="GPTQModel's compiled Marlin library, to time its repack too")
    options = parser.parse_args(arguments)
    if options.marlin:
        torch.ops.load_library(options.marlin)
    torch.manual_seed(0)
    if options.device == "cuda":
        print(f"28672x4096 on {torch.cuda.get_device_name()}")
    else:
        torch.set_num_threads(1)
        print("14336x4096 on one CPU thread")
    for name, seconds in measure(gpu_cases() if options.device == "cuda" else cpu_cases(), options.device).items():
        print(f"{name:42}{seconds * 1e3:10.3f} ms")


if __name__ == "__main__":
    main()
