import pytest
import torch

from tests.paths import GPU_PATHS, force


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", *GPU_PATHS])
def each_path(request, monkeypatch):
    """A device, once for each of its kernel paths."""
    yield from force(request.param, monkeypatch)


@pytest.fixture(params=GPU_PATHS)
def gpu_path(request, monkeypatch):
    for _ in force(request.param, monkeypatch):
        yield request.param
