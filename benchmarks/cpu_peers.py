"""The CPU contenders. Each takes a weight and a number of copies, and for an x gives a call that runs every copy.

The peers take symmetric int4 in groups of 32, and x in the dtype that they are fastest with.
"""

import ctypes
import functools
import importlib.util
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import sailfin
from sailfin.kernels.cpu import threads
from sailfin.kernels.cpu.jit import at

Call = Callable[[], Any]  # returns the last copy's result
Bind = Callable[[torch.Tensor], Call]
Contender = Callable[[sailfin.QuantizedWeight, int], Bind]

GGML_VARIABLE = "GGML_CPU_LIB"
HOW_TO_ADD = f"To add peers, install onnxruntime and onnx, and set {GGML_VARIABLE} to a natively built libggml-cpu.so."
GROUP = 32


def _in_turn(layers: list[Callable[[torch.Tensor], torch.Tensor]], dtype: torch.dtype) -> Bind:
    def run(x: torch.Tensor) -> torch.Tensor:
        for layer in layers:
            y = layer(x)
        return y

    return lambda x: functools.partial(run, x.to(dtype))


def ours(weight: sailfin.QuantizedWeight, copies: int, dtype: torch.dtype = torch.float32) -> Bind:
    return _in_turn([sailfin.Linear(weight) for _ in range(copies)], dtype)


def dense(weight: sailfin.QuantizedWeight, copies: int) -> Bind:
    matrix = weight.dequantize(torch.bfloat16)
    linear = torch.nn.functional.linear
    return _in_turn([functools.partial(linear, weight=matrix.clone()) for _ in range(copies)], torch.bfloat16)


def torch_int4(weight: sailfin.QuantizedWeight, copies: int) -> Bind:
    codes = torch.ops.aten._convert_weight_to_int4pack_for_cpu(weight.runs[0].unpacked().int(), 1)
    table = torch.stack([weight.scales.T, torch.zeros_like(weight.scales.T)], 2).bfloat16()
    tensors = [(codes.clone(), table.clone()) for _ in range(copies)]
    layers = [lambda x, w=w, t=t: torch._weight_int4pack_mm_for_cpu(x, w, GROUP, t) for w, t in tensors]
    return _in_turn(layers, torch.bfloat16)


def onnx_runtime(level: int, weight: sailfin.QuantizedWeight, copies: int) -> Bind:
    """All copies are in one session, so that they share its threads."""
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    outputs, inputs = weight.shape
    codes = weight.runs[0].codes.contiguous().view(torch.uint8).view(outputs, -1, GROUP // 2).numpy()
    sizes = {"K": inputs, "N": outputs, "bits": 4, "block_size": GROUP, "accuracy_level": level}
    nodes, constants, results = [], [], []
    for i in range(copies):
        # Equal copies would be merged into one that stays in cache.
        constants += [numpy_helper.from_array(np.roll(codes, copies - 1 - i), f"w{i}")]
        constants += [numpy_helper.from_array(weight.scales.float().numpy(), f"s{i}")]
        nodes += [helper.make_node("MatMulNBits", ["x", f"w{i}", f"s{i}"], [f"y{i}"], domain="com.microsoft", **sizes)]
        results += [helper.make_tensor_value_info(f"y{i}", TensorProto.FLOAT, ["M", outputs])]
    x_info = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["M", inputs])
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(nodes, "layers", [x_info], results, constants)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    model = helper.make_model(graph, ir_version=9, opset_imports=opsets).SerializeToString()
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return lambda x: functools.partial(lambda feed: session.run(None, feed)[-1], {"x": x.numpy()})


class _ContextOptions(ctypes.Structure):
    _fields_ = (("size", ctypes.c_int64), ("buffer", ctypes.c_void_p), ("no_alloc", ctypes.c_bool))


_DISCARD_LOG = ctypes.CFUNCTYPE(None)(lambda: None)


class LlamaCpp:
    """Q4_0 through llama.cpp's `libggml-cpu`, in the repacked buffer type that llama.cpp itself loads it into."""

    F32, Q4_0 = 0, 2

    def __init__(self, weight: sailfin.QuantizedWeight, copies: int) -> None:
        self.library, self.buffers = ctypes.CDLL(os.environ[GGML_VARIABLE]), []
        self.outputs, self.inputs = weight.shape
        self.c("ggml_log_set", _DISCARD_LOG, 0)
        self.backend = self.c("ggml_backend_cpu_init")
        self.context = self.c("ggml_init", _ContextOptions(1 << 24, None, True))
        self.c("ggml_backend_cpu_set_n_threads", self.backend, torch.get_num_threads())
        self.weights = [self.matrix(self.Q4_0, self.outputs) for _ in range(copies)]
        repacked = self.c("_Z35ggml_backend_cpu_repack_buffer_typev")
        self.buffers.append(self.c("ggml_backend_alloc_ctx_tensors_from_buft", self.context, repacked))
        codes = weight.runs[0].unpacked().view(self.outputs, -1, GROUP)
        blocks = torch.cat(
            [weight.scales.half()[..., None].view(torch.uint8), codes[..., :16] | codes[..., 16:] << 4], 2
        )
        for tensor in self.weights:
            self.c("ggml_backend_tensor_set", tensor, blocks.data_ptr(), 0, blocks.nbytes)

    def c(self, name: str, *arguments: Any) -> Any:
        types = [ctypes.c_int64 if isinstance(argument, int) else type(argument) for argument in arguments]
        return ctypes.CFUNCTYPE(ctypes.c_void_p, *types)((name, self.library))(*arguments)

    def matrix(self, kind: int, rows: int) -> int:
        return self.c("ggml_new_tensor_2d", self.context, kind, self.inputs, rows)

    def __call__(self, x: torch.Tensor) -> Call:
        source, graph = self.matrix(self.F32, len(x)), self.c("ggml_new_graph", self.context)
        for tensor in self.weights:
            result = self.c("ggml_mul_mat", self.context, tensor, source)
            self.c("ggml_build_forward_expand", graph, result)
        self.buffers.append(self.c("ggml_backend_alloc_ctx_tensors", self.context, self.backend))
        self.c("ggml_backend_tensor_set", source, x.data_ptr(), 0, x.nbytes)
        pointer = ctypes.cast(self.c("ggml_get_data", result), ctypes.POINTER(ctypes.c_float))
        y = np.ctypeslib.as_array(pointer, (len(x), self.outputs))
        compute, arguments = self.library.ggml_backend_graph_compute, tuple(map(ctypes.c_void_p, (self.backend, graph)))
        return lambda: (compute(*arguments), y)[1]

    def __del__(self) -> None:
        for buffer in self.buffers:
            self.c("ggml_backend_buffer_free", buffer)
        self.c("ggml_free", self.context)
        self.c("ggml_backend_free", self.backend)


@functools.cache
def _reader(streams: int) -> Callable[[int, int], int]:
    def read_share(address: int, task: int) -> int:
        start, words = at(address, np.int64)[0], at(address, np.int64)[1]
        share, total = at(start + 8 * task * streams * words, np.int64), 0
        for index in range(words):
            for stream in range(streams):
                total += share[stream * words + index]
        return total

    return read_share


def reading(streams: int, weight: sailfin.QuantizedWeight, copies: int) -> Bind:
    """The limit at one token: only reading the stored bytes, from huge pages, in so many streams a thread.

    It runs on the kernels' own team, since the system may wake two Python threads on one core.
    """
    count = torch.get_num_threads()
    memory = np.ones((count, streams, copies * weight.nbytes // (8 * streams * count)), np.int64)
    return lambda x: lambda: threads.run_tasks(_reader(streams), np.array([memory.ctypes.data, memory.shape[2]]), count)


def quantized_peers() -> dict[str, Contender]:
    """Those that are installed."""
    peers: dict[str, Contender] = {"torch int4": torch_int4}
    if importlib.util.find_spec("onnxruntime") and importlib.util.find_spec("onnx"):
        peers |= {f"ONNX Runtime level {level}": functools.partial(onnx_runtime, level) for level in (1, 4)}
    if GGML_VARIABLE in os.environ:
        peers["llama.cpp Q4_0"] = LlamaCpp
    return peers
