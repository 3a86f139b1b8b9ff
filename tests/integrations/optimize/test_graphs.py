import contextlib
import gc
from unittest.mock import Mock

import pytest
import torch

from sailfin.integrations.transformers.optimize import graphs
from sailfin.kernels.cuda.gpu import gpu_at
from sailfin.kernels.cuda.variant import Prepare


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


@pytest.mark.gpu
def test_a_capture_survives_a_triton_kernel_in_the_garbage():
    from sailfin.kernels.cuda.compiler import compile_variant

    kernels = [compile_variant(Prepare(torch.float16, gathers=False, dependent=False), gpu_at(0).arch)]
    kernels[0][1, 1, 1]  # loads it
    x = torch.ones(4, device="cuda")

    def step():
        cycle = [kernels.pop()]
        cycle.append(cycle)
        del cycle
        enough_to_set_the_collector_off = [[] for _ in range(100_000)]
        return x * len(enough_to_set_the_collector_off)

    graph = graphs.Lane(x.device).capture(step)
    graph.start()
    assert graph.finish().tolist() == [100_000] * 4
