"""Forcing each kernel path."""

import pytest
import torch

from sailfin import ops
from sailfin.kernels.cuda import dispatch
from sailfin.kernels.cuda.gpu import gpu_at

GPU_PATHS = [pytest.param(path, marks=pytest.mark.gpu) for path in ("wgmma", "mma", "triton", "torch")]


def forget_choices():
    dispatch.failed_paths.clear()
    dispatch._say_once.cache_clear()
    for layout in ops._layouts.values():
        getattr(layout, "calls", {}).clear()


def force(path, monkeypatch):
    """Yields the device that runs the path."""
    if path != "cpu":
        if path not in gpu_at(torch.cuda.current_device()).paths:
            pytest.skip(f"this GPU has no {path} path")
        monkeypatch.setenv(dispatch.FORCE, path)
    forget_choices()
    yield "cpu" if path == "cpu" else "cuda"
    forget_choices()
