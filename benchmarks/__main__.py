"""`python -m benchmarks NAME [options]`. Each benchmark lists its options under `--help`."""

import importlib
import sys

NAMES = ("gpu", "experts", "chat", "cpu", "model", "formats", "convert")

if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in NAMES:
        raise SystemExit(f"usage: python -m benchmarks {{{','.join(NAMES)}}} [options]")
    name = sys.argv.pop(1)
    sys.argv[0] = f"python -m benchmarks {name}"
    importlib.import_module(f"benchmarks.{name}").main()
