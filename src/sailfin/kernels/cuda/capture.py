"""Gives a kernel in a CUDA graph a head start on another library's kernel before it.

Those never signal that the next may start, so the graph would hold ours until they end, and it could fetch no weights
meanwhile. It still waits for their results.
"""

from ctypes import POINTER, byref, c_int, c_size_t, c_uint8, c_void_p

from .libcuda import check, library

_ON_SIGNAL, _ON_START = 1, 2  # the first byte of an edge

own_functions: set[int | None] = set()  # These choose their own moment.


def start_early(stream: int) -> None:
    """For the kernel that the stream has just captured."""
    cuda = library()
    if not hasattr(cuda, "cuStreamGetCaptureInfo_v3"):  # before CUDA 12.3
        return
    graph, latest, edges, count = c_void_p(), POINTER(c_void_p)(), c_void_p(), c_size_t()
    found = byref(c_int()), None, byref(graph), byref(latest), byref(edges), byref(count)
    check(cuda.cuStreamGetCaptureInfo_v3(c_void_p(stream), *found))
    if count.value != 1:
        return
    node, before, edge = c_void_p(latest[0]), c_void_p(), (c_uint8 * 8)()
    check(cuda.cuGraphNodeGetDependencies_v2(node, None, None, byref(count)))
    if count.value != 1:
        return
    check(cuda.cuGraphNodeGetDependencies_v2(node, byref(before), edge, byref(count)))
    if edge[0] == _ON_SIGNAL and _is_foreign(before):
        operands = graph, byref(before), byref(node), edge, count
        check(cuda.cuGraphRemoveDependencies_v2(*operands))
        edge[0] = _ON_START
        check(cuda.cuGraphAddDependencies_v2(*operands))


def _is_foreign(kernel_node: c_void_p) -> bool:
    parameters = (c_void_p * 16)()  # the function is first
    return not library().cuGraphKernelNodeGetParams_v2(kernel_node, parameters) and parameters[0] not in own_functions
