"""Reporting on long work."""

from collections.abc import Callable, Collection, Iterator
from typing import TypeVar

Progress = Callable[[int, int], None]  # steps done, and their total
T = TypeVar("T")


def tracked(items: Collection[T], progress: Progress | None) -> Iterator[T]:
    report = progress or (lambda done, total: None)
    for done, item in enumerate(items):
        report(done, len(items))
        yield item
    report(len(items), len(items))
