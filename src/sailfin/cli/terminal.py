"""Messages and progress bars on stderr. Names and text from a checkpoint are never markup or terminal commands."""

import logging
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str, kept: str = "") -> str:
    return _CONTROLS.sub(lambda match: match[0] if match[0] in kept else ascii(match[0])[1:-1], text)


def show(text: str, end: str = "\n") -> None:
    """A result, on stdout. What the terminal's encoding lacks is escaped."""
    encoding = sys.stdout.encoding or "utf-8"
    print(printable(text, "\n\t").encode(encoding, "backslashreplace").decode(encoding), end=end, flush=True)


def say(message: str) -> None:
    """One line on stderr."""
    print(printable(re.sub(r"\s*\n\s*", " ", message.strip())), file=sys.stderr, flush=True)


def in_units(count: float) -> str:
    from rich.filesize import decimal

    return decimal(int(count))


class LogLines(logging.Handler):
    """Says each note once, and holds them until `say_notes`, so that a command that fails prints only its error."""

    def __init__(self) -> None:
        super().__init__()
        self._notes: dict[str, bool] = {}  # whether each has been said

    def emit(self, record: logging.LogRecord) -> None:
        self._notes.setdefault(record.getMessage(), False)

    def say_notes(self) -> None:
        for note in [note for note, said in self._notes.items() if not said]:
            say(f"note: {note}")
            self._notes[note] = True


def say_notes() -> None:
    for handler in logging.getLogger("sailfin").handlers:
        if isinstance(handler, LogLines):
            handler.say_notes()


@contextmanager
def progress_bar(activity: str) -> Iterator[Callable[[int, int], None]]:
    """Yields a function of steps done and their total. Until that is called, the bar just pulses.

    Logs and pipes get no bar, so that an error stays the only line there.
    """
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    with Progress(
        *columns, console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task(activity, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def quiet_libraries() -> None:
    """Our own bars stand in for those of transformers. The hub's stay on a terminal, where downloads show."""
    import huggingface_hub.utils
    import transformers

    transformers.logging.disable_progress_bar()
    if sys.stderr.isatty():
        huggingface_hub.utils.enable_progress_bars()
