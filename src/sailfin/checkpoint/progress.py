"""Reporting on long work."""

from collections.abc import Callable, Collection, Iterator

Progress = Callable[[int, int], None]  # steps done, and their total


def tracked[T](items: Collection[T], progress: Progress | None) -> Iterator[T]:
    report = progress or (lambda done, total: None)
    for done, item in enumerate(items):
        report(done, len(items))
        yield item
    report(len(items), len(items))
