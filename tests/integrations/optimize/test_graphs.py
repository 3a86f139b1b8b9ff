import contextlib
import gc
from unittest.mock import Mock

import pytest
import torch

from sailfin.integrations.transformers.optimize import graphs


@pytest.fixture
def lane(monkeypatch):
    for name in ("Stream", "CUDAGraph", "graph_pool_handle"):
        monkeypatch.setattr(torch.cuda, name, Mock())
    monkeypatch.setattr(torch.cuda, "stream", lambda stream: contextlib.nullcontext())
    monkeypatch.setattr(torch._C, "_cuda_endAllocateToPool", Mock(), raising=False)
    yield graphs.Lane(torch.device("cpu"))
    gc.enable()


@pytest.mark.parametrize("collecting", [True, False])
@pytest.mark.parametrize("fails", [False, True])
def test_no_garbage_is_collected_inside_a_capture(lane, collecting, fails):
    seen = []

    def step():
        seen.append(gc.isenabled())
        if fails:
            raise RuntimeError("the step failed")

    if not collecting:
        gc.disable()
    with pytest.raises(RuntimeError, match="the step failed") if fails else contextlib.nullcontext():
        lane.capture(step)
    assert seen == [False] and gc.isenabled() == collecting
