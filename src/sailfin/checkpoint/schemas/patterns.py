"""A config's regular expressions, which match from the start of a module's name."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import regex

from ...errors import CheckpointError

MAX_SECONDS = 1.0  # for one match
_ONE_NAME = regex.compile(r"\^?((?:\w|\\\.)+)\$")


class Patterns:
    """A model with many experts may have a pattern for each, so those that spell out one name are looked up."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._names: dict[str, int] = {}
        self._others = []
        for index, pattern in enumerate(patterns):
            if name := _ONE_NAME.fullmatch(pattern):
                self._names.setdefault(name[1].replace("\\", ""), index)
            else:
                with _blaming(pattern):
                    self._others.append((index, regex.compile(pattern)))

    def first(self, module: str) -> int | None:
        """The position of the first pattern that matches."""
        named = self._names.get(module)
        for index, pattern in self._others:
            if named is not None and named < index:
                break
            with _blaming(pattern.pattern):
                if pattern.match(module, timeout=MAX_SECONDS):
                    return index
        return named


@contextmanager
def _blaming(pattern: str) -> Iterator[None]:
    try:
        yield
    except (regex.error, RecursionError, TimeoutError) as error:
        raise CheckpointError(f"the config's pattern {pattern!r:.80} cannot be used: {error}") from error
