"""CUDA graphs of one step each, and a way to tell beforehand whether a step can be captured."""

import collections
import contextlib
import gc
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

DEVICE_TYPES = ("cuda",)

_lock = threading.Lock()
_generating: list[int] = []  # the thread of each call that is under way
_free_lanes: collections.defaultdict[torch.device, list["Lane"]] = collections.defaultdict(list)


@contextlib.contextmanager
def generating() -> Iterator[None]:
    """While torch captures, no thread can draw random numbers on that GPU. So only a lone caller captures."""
    with _lock:
        _generating.append(threading.get_ident())
    try:
        yield
    finally:
        with _lock:
            _generating.remove(threading.get_ident())


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Garbage may hold any library's Triton kernels, and unloading one spoils a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Graph:
    """A step that runs on a stream of its own, so that the caller can wait for its own work meanwhile."""

    def __init__(self, graph: torch.cuda.CUDAGraph, stream: torch.cuda.Stream, result: torch.Tensor) -> None:
        self._graph, self._stream, self._result = graph, stream, result

    def start(self) -> None:
        self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
        with torch.cuda.stream(self._stream):
            self._graph.replay()

    def finish(self) -> torch.Tensor:
        """Must follow each start, before the step's memory is written or freed. The host does not wait."""
        torch.cuda.current_stream(self._stream.device).wait_stream(self._stream)
        return self._result.clone()


class Lane:
    """A stream for graphs, and the latest graph, whose memory the next one reuses. It has one user at a time.

    torch keeps a dead graph's memory until its cache is emptied, so a new pool for each graph would pile up.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._graph: Any = None

    @classmethod
    def take(cls, device: torch.device) -> "Lane":
        with _lock:
            return _free_lanes[device].pop() if _free_lanes[device] else cls(device)

    def give_back(self) -> None:
        with _lock:
            _free_lanes[self._device].append(self)

    def capture(self, step: Callable[[], torch.Tensor]) -> Graph | None:
        """None if another thread is generating."""
        with _lock:
            if len(set(_generating)) > 1:
                return None
            pool = self._graph.pool() if self._graph else torch.cuda.graph_pool_handle()
            try:
                return self._capture(step, pool)
            except BaseException:
                # After a failure, torch's allocator and its random generator think that the capture goes on.
                with contextlib.suppress(RuntimeError):
                    torch._C._cuda_endAllocateToPool(self._device.index, pool)
                self._capture(lambda: torch.zeros(1, device=self._device), torch.cuda.graph_pool_handle())
                raise

    def _capture(self, step: Callable[[], torch.Tensor], pool: Any) -> Graph:
        graph = torch.cuda.CUDAGraph()
        with _collector_paused(), torch.cuda.stream(self._stream):
            # This may create state for all graphs to come, which inference mode would lock to itself.
            with torch.inference_mode(False):
                graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                result = step()
            finally:
                graph.capture_end()
        self._graph = graph
        return Graph(graph, self._stream, result)


class Watch(TorchDispatchMode):
    """Notes the first operator that a graph cannot hold. This is cheaper and safer than a capture that fails."""

    obstacle: str | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if self.obstacle is None and _needs_host(func, tree_leaves((args, kwargs)), tree_leaves(result)):
            self.obstacle = str(func)
        return result


def _needs_host(func: Any, inputs: list, outputs: list) -> bool:
    tensors = [leaf for leaf in (*inputs, *outputs) if isinstance(leaf, torch.Tensor)]
    name, devices = func.overloadpacket.__name__, {tensor.device for tensor in tensors}
    if "c10d" in func.namespace:
        return True
    # Other libraries' operators take settings in host tensors.
    if func.namespace != "aten" or all(device.type == "cpu" for device in devices):
        return False
    if len(devices) > 1:  # A number on the host goes into a kernel's arguments; anything else is copied.
        return "copy" in name or len({tensor.device for tensor in tensors if tensor.ndim or not tensor.is_cpu}) > 1
    if name in ("index", "index_put", "index_put_"):
        return any(tensor.dtype == torch.bool for tensor in tensors[1 : len(tensors) - 1])
    sized_by_data = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    return name == "lift_fresh" or not sized_by_data.isdisjoint(func.tags)
