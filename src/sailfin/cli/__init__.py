"""The `sailfin` command. Each command imports what it needs when it runs, so that help comes quickly."""

import logging
import os
import signal
import sys
from collections.abc import Sequence

import typer

from ..errors import SailfinError
from .convert import convert, quantize
from .evaluate import evaluate
from .inspect import inspect
from .run import run
from .terminal import LogLines, say
from .warmup import warmup

app = typer.Typer(
    help="Run, quantize, convert, inspect and evaluate weight-only quantized language models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(run)
app.command()(quantize)
app.command()(convert)
app.command()(inspect)
app.command("eval")(evaluate)
app.command()(warmup)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print("sailfin", version("sailfin"))
        raise typer.Exit


@app.callback()
def _options(
    version: bool = typer.Option(False, "--version", help="Print the version.", callback=_print_version, is_eager=True),
) -> None:
    pass


def main(arguments: Sequence[str] | None = None) -> None:
    """Exits with 0, with 1 after bad input, or with 2 after a wrong command line."""
    logger, lines = logging.getLogger("sailfin"), LogLines()
    logger.addHandler(lines)
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # As an exception, a polite kill lets commands remove their unfinished output.
    earlier = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        app(arguments, prog_name="sailfin")
    except SystemExit as stop:
        if not stop.code:
            lines.say_notes()
        raise
    except Exception as error:
        is_memory = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
        if os.environ.get("SAILFIN_TRACEBACK") or not (is_memory or isinstance(error, (SailfinError, OSError))):
            raise
        say(f"error: {'out of memory. ' * is_memory}{error}")
        sys.exit(1)
    finally:
        signal.signal(signal.SIGTERM, earlier)
        logger.removeHandler(lines)
