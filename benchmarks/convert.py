"""`sailfin convert` of a GPTQ checkpoint beside a copy of it through safetensors: time, and memory at two sizes."""

import argparse
import contextlib
import io
import multiprocessing
import re
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from safetensors.torch import load_file, save_file

from sailfin import cli

from .synthetic import SHAPES, write_gptq

COPY = "safetensors copy"
LAYER_BYTES = 113e6


def peak_bytes() -> int:
    """`ru_maxrss` would include the parent's peak."""
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure(job: str, source: Path, out: Path) -> tuple[float, float, int]:
    """Wall seconds, CPU seconds, and peak memory beyond the imports, mapped files included."""
    imports, wall, cpu = peak_bytes(), time.perf_counter(), time.process_time()
    if job == COPY:
        out.mkdir()
        for file in sorted(source.glob("*.safetensors")):
            save_file(load_file(file), out / file.name)
    else:
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                cli.main(["convert", str(source), str(out), "--to", job])
        except SystemExit as stop:
            if stop.code:
                raise RuntimeError(f"the conversion to {job} failed") from None
    return time.perf_counter() - wall, time.process_time() - cpu, peak_bytes() - imports


def compare(gigabytes: float, targets: Sequence[str], repeats: int, scratch: str | None) -> None:
    """Jobs take turns, each in a fresh process, with the source in the page cache."""
    layers = max(1, int(gigabytes * 0.9e9 / LAYER_BYTES))
    vocab = max(256, int(gigabytes * 1e9 - layers * LAYER_BYTES) // (4 * 4096))
    results = defaultdict(list)
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        source, out = Path(folder, "source"), Path(folder, "out")
        source.mkdir()
        write_gptq(source, **SHAPES["llama-3-8b"] | {"layers": layers, "vocab": vocab})
        size = sum(file.stat().st_size for file in source.iterdir())
        for job in [COPY, *targets] * repeats:
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                results[job].append(pool.apply(measure, (job, source, out)))
            shutil.rmtree(out)

    medians = {job: [statistics.median(column) for column in zip(*runs, strict=True)] for job, runs in results.items()}
    print(f"\n{size / 1e9:.2f} GB{'seconds':>22}{'x copy':>8}{'CPU seconds':>13}{'peak GB':>9}")
    for job, (wall, cpu, peak) in medians.items():
        print(f"{job:<20}{wall:9.2f}{wall / medians[COPY][0]:8.2f}{cpu:13.2f}{peak / 1e9:9.2f}", flush=True)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, nargs="+", default=[0.4, 4.0])
    parser.add_argument("--to", nargs="+", default=["compressed-tensors", "awq"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--scratch", help="where the folders go; it needs twice the largest size")
    options = parser.parse_args(arguments)
    for gigabytes in options.gigabytes:
        compare(gigabytes, options.to, options.repeats, options.scratch)


if __name__ == "__main__":
    main()
