"""Starts our kernels sooner in a CUDA graph, by editing the edges that lead to them. They still wait for their inputs.

Other libraries' kernels never signal that the next may start, so the graph would hold ours until they end, and it could
fetch no weights meanwhile.
"""

from collections.abc import Callable
from ctypes import POINTER, Structure, byref, c_int, c_size_t, c_uint, c_uint8, c_void_p

from .libcuda import check, library

_ON_END, _ON_SIGNAL, _ON_START = 0, 1, 2  # when an edge lets its later node start
_KERNEL_NODE, _PROGRAMMATIC = 0, 1


class _Kernel(Structure):
    _fields_ = (("function", c_void_p), ("sizes", c_uint * 6), ("rest", c_void_p * 12))  # of the grid and a block


own_functions: dict[int | None, int] = {}  # and their devices


def follows_other_work(stream: int, function: c_void_p, sizes: list[int]) -> bool:
    """Whether the stream has just captured a kernel, and not this one with the same grid and block."""
    if (node := _latest(stream)[1]) is None or (kernel := _kernel(node)) is None:
        return False
    return kernel.function != function.value or list(kernel.sizes) != sizes


def start_early(stream: int, device: int, bridges: bool, hurries: bool) -> None:
    """For the kernel that the stream has just captured.

    A bridge is an edge from our last kernel before the foreign ones. It adds no order, yet with it the driver starts
    this kernel half a microsecond sooner. It `hurries` behind a kernel whose first instruction is the signal: that
    kernel's start comes a little before even this.
    """
    cuda, (graph, node) = library(), _latest(stream)
    if node is None or (before := _only_dependency(node, _ON_SIGNAL)) is None or not (hurries or _is_foreign(before)):
        return

    def edit(change: Callable[..., int], earlier: c_void_p, moment: int) -> None:
        check(change(graph, byref(earlier), byref(node), (c_uint8 * 8)(moment, 0, _PROGRAMMATIC), c_size_t(1)))

    edit(cuda.cuGraphRemoveDependencies_v2, before, _ON_SIGNAL)
    edit(cuda.cuGraphAddDependencies_v2, before, _ON_START)
    while bridges and (before := _only_dependency(before, _ON_END)) is not None:
        if not _is_foreign(before):
            if own_functions.get(_function(before)) == device:
                edit(cuda.cuGraphAddDependencies_v2, before, _ON_SIGNAL)
            return


def _latest(stream: int) -> tuple[c_void_p, c_void_p | None]:
    """The graph, and the node that the stream's next one will follow, if there is just one."""
    graph, nodes, edges, count = c_void_p(), POINTER(c_void_p)(), c_void_p(), c_size_t()
    if hasattr(library(), "cuStreamGetCaptureInfo_v3"):  # from CUDA 12.3
        found = byref(c_int()), None, byref(graph), byref(nodes), byref(edges), byref(count)
        check(library().cuStreamGetCaptureInfo_v3(c_void_p(stream), *found))
    return graph, c_void_p(nodes[0]) if count.value == 1 else None


def _only_dependency(node: c_void_p, moment: int) -> c_void_p | None:
    """None unless the node has just one edge that leads to it, with this moment."""
    before, edge, count = c_void_p(), (c_uint8 * 8)(), c_size_t()
    check(library().cuGraphNodeGetDependencies_v2(node, None, None, byref(count)))
    if count.value != 1:
        return None
    check(library().cuGraphNodeGetDependencies_v2(node, byref(before), edge, byref(count)))
    return before if edge[0] == moment else None


def _is_foreign(node: c_void_p) -> bool:
    return (function := _function(node)) is not None and function not in own_functions


def _function(node: c_void_p) -> int | None:
    return None if (kernel := _kernel(node)) is None else kernel.function or 0


def _kernel(node: c_void_p) -> _Kernel | None:
    """None unless the node is a kernel."""
    kind, kernel = c_int(), _Kernel()
    check(library().cuGraphNodeGetType(node, byref(kind)))
    if kind.value != _KERNEL_NODE or library().cuGraphKernelNodeGetParams_v2(node, byref(kernel)):
        return None
    return kernel
