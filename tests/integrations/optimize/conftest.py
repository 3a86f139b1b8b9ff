import collections
import logging

import pytest

from sailfin.integrations.transformers.optimize import context, graphs


@pytest.fixture
def counts(monkeypatch, caplog):
    """How many fast steps and graphs a test made. No path may have been given up on the way."""
    counts = collections.Counter()

    def count(owner, method, name):
        original = getattr(owner, method)
        monkeypatch.setattr(owner, method, lambda *arguments: (counts.update([name]), original(*arguments))[1])

    count(context.Context, "advance", "steps")
    count(context.Context, "__init__", "contexts")
    count(context.Context, "feed_guess", "guesses")
    count(graphs.Lane, "capture", "graphs")
    yield counts
    records = caplog.get_records("call")
    assert not [r.getMessage() for r in records if "optimize" in r.name and r.levelno >= logging.WARNING]
