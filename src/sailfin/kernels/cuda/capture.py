"""Starts our kernels sooner in a CUDA graph, by editing the edges that lead to them. They still wait for their inputs.

Other libraries' kernels never signal that the next may start, so the graph would hold ours until they end, and it could
fetch no weights meanwhile.
"""

from collections.abc import Callable
from ctypes import POINTER, Structure, byref, c_int, c_size_t, c_uint, c_uint8, c_void_p
from typing import NamedTuple

from .libcuda import check, library

_ON_END, _ON_SIGNAL, _ON_START = 0, 1, 2  # when an edge lets its later node start
_KERNEL_NODE, _PROGRAMMATIC = 0, 1

own_functions: dict[int | None, int] = {}  # and their devices


class _Parameters(Structure):
    _fields_ = (("function", c_void_p), ("sizes", c_uint * 6), ("rest", c_void_p * 12))


class KernelNode(NamedTuple):
    handle: c_void_p
    function: int | None
    sizes: list[int]  # of the grid and a block

    @property
    def is_foreign(self) -> bool:
        return self.function not in own_functions


def latest_kernel(stream: int) -> KernelNode | None:
    """None unless the last thing that the stream captured is one kernel."""
    return _as_kernel(_latest(stream)[1])


def start_early(stream: int, device: int, previous: KernelNode, bridges: bool) -> None:
    """Lets the kernel that the stream has just captured start as soon as the previous one has.

    A bridge is an edge from our last kernel before the foreign ones. It adds no order, yet with it the driver starts
    this kernel half a microsecond sooner.
    """
    cuda, (graph, node) = library(), _latest(stream)
    if node is None or _only_dependency(node, _ON_SIGNAL) is None:
        return

    def edit(change: Callable[..., int], earlier: KernelNode, moment: int) -> None:
        edge = (c_uint8 * 8)(moment, 0, _PROGRAMMATIC)
        check(change(graph, byref(earlier.handle), byref(node), edge, c_size_t(1)))

    edit(cuda.cuGraphRemoveDependencies_v2, previous, _ON_SIGNAL)
    edit(cuda.cuGraphAddDependencies_v2, previous, _ON_START)
    if bridges and (own := _own_kernel_before(previous)) and own_functions[own.function] == device:
        edit(cuda.cuGraphAddDependencies_v2, own, _ON_SIGNAL)


def _own_kernel_before(foreign: KernelNode) -> KernelNode | None:
    """None unless a plain chain of foreign kernels leads from it to this one."""
    kernel: KernelNode | None = foreign
    while kernel and kernel.is_foreign:
        kernel = _as_kernel(_only_dependency(kernel.handle, _ON_END))
    return kernel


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


def _as_kernel(node: c_void_p | None) -> KernelNode | None:
    if node is None:
        return None
    kind, parameters = c_int(), _Parameters()
    check(library().cuGraphNodeGetType(node, byref(kind)))
    if kind.value != _KERNEL_NODE or library().cuGraphKernelNodeGetParams_v2(node, byref(parameters)):
        return None
    return KernelNode(node, parameters.function, list(parameters.sizes))
