"""Streams, graphs, threads, and kernels that start before the previous one ends."""

import ctypes
import functools
import gc
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import sailfin
from sailfin.kernels.cuda import launch, libcuda
from sailfin.state import to_state
from tests.weights import KINDS, assert_matches, random_input, random_routing, random_stack, random_weight

pytestmark = pytest.mark.gpu
TOKENS = pytest.mark.parametrize("rows", [1, 64])


def keep_busy():
    torch.cuda._sleep(5_000_000)


def captured(function, x, stream=None):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        y = function(x)
    return graph, y


@TOKENS
@pytest.mark.parametrize("kind", ["int4", "exl2", "nvfp4"])
def test_the_first_call_may_come_inside_a_capture(gpu_path, kind, rows):
    weight = KINDS[kind](256, 4000, "cuda")
    layer, x = sailfin.Linear(weight), random_input(weight, rows)
    x.float() @ x.float().t()  # cuBLAS cannot start inside a capture
    launch.load.cache_clear()
    gc.collect()  # or compiling would, and unload other tests' Triton kernels inside the capture
    graph, y = captured(layer, x)
    x.normal_()
    graph.replay()
    assert_matches(y, weight, x)
    assert torch.equal(y, layer(x))


@TOKENS
def test_a_call_runs_on_the_current_stream(gpu_path, rows):
    weight = random_weight(256, 4096, device="cuda")
    layer, x = sailfin.Linear(weight), random_input(weight, rows)
    layer(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        keep_busy()
        y = layer(x.neg_())
    torch.cuda.synchronize()
    assert_matches(y, weight, x)


@TOKENS
def test_two_streams_in_two_threads_share_a_layer(gpu_path, rows):
    weight = random_weight(256, 4096, device="cuda")
    layer, inputs = sailfin.Linear(weight), [random_input(weight, rows) for _ in range(2)]
    expected = [layer(x) for x in inputs]
    torch.cuda.synchronize()

    def work(x):
        with torch.cuda.stream(torch.cuda.Stream()):
            keep_busy()
            return [layer(x) for _ in range(1000 if gpu_path != "torch" else 20)]

    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(work, inputs))
    torch.cuda.synchronize()
    for outputs, y in zip(results, expected, strict=True):
        assert (torch.stack(outputs) == y).all()


def mixed_calls():
    layers = [
        sailfin.Linear(KINDS["int4"](4096, 2048, "cuda")),
        sailfin.Linear(KINDS["int4"](512, 4096, "cuda"), activations="int8"),
        sailfin.Linear(KINDS["exl2"](700, 1024, "cuda"), gate="silu"),
    ]
    experts = sailfin.Experts(random_stack("int4", 16, 512, 512, "cuda"), random_stack("int4", 16, 512, 256, "cuda"))
    for rows in (1, 3, 16, 60, 300):
        for layer in layers:
            yield functools.partial(layer, torch.randn(rows, layer.in_features, device="cuda").half())
        yield functools.partial(
            experts, torch.randn(rows, 512, device="cuda").half(), *random_routing(rows, 16, 4, "cuda")
        )


def test_100_000_mixed_calls_on_two_streams_change_no_bit_and_keep_no_memory():
    cases = [(call, call().flatten()) for call in mixed_calls()]
    streams = [torch.cuda.Stream() for _ in range(2)]
    wrong = torch.zeros(2, dtype=torch.int64, device="cuda")
    torch.cuda.synchronize()

    def work(index, count):
        order = random.Random(count + index)
        with torch.cuda.stream(streams[index]):
            for _ in range(count // 50):
                calls, expected = zip(*order.choices(cases, k=50), strict=True)
                torch.cuda._sleep(1_000_000)  # calls queue up behind it, and so overlap
                wrong[index] += (torch.cat([call().flatten() for call in calls]) != torch.cat(expected)).sum()

    held = []
    for count in (1000, 50_000):
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(work, range(2), (count, count)))
        torch.cuda.synchronize()
        held.append(torch.cuda.memory_allocated())
    assert not wrong.any() and held[1] <= held[0]


def test_a_new_thread_needs_no_set_up():
    weight = random_weight(256, 4096, device="cuda")
    layer = sailfin.Linear(weight)
    for rows in (1, 64):
        x = random_input(weight, rows)
        y = layer(torch.zeros_like(x))
        with ThreadPoolExecutor(1) as pool:
            pool.submit(layer, x, y).result()
        assert_matches(y, weight, x)


@TOKENS
def test_two_graphs_replay_at_once(gpu_path, rows):
    weight = KINDS["int4-act-order"](256, 4096, "cuda")
    layer, inputs = sailfin.Linear(weight), [random_input(weight, rows) for _ in range(2)]
    expected = [layer(x) for x in inputs]
    # torch gives cuBLAS one workspace for each capturing stream, so only that path needs a stream for each graph.
    streams = [torch.cuda.Stream() if gpu_path == "torch" else None for _ in inputs]
    many = lambda x: torch.stack([layer(x) for _ in range(30)])  # noqa: E731
    graphs = [captured(many, x, stream) for x, stream in zip(inputs, streams, strict=True)]
    for graph, _ in graphs:
        with torch.cuda.stream(torch.cuda.Stream()):
            keep_busy()
            for _ in range(5):
                graph.replay()
    torch.cuda.synchronize()
    for (_, outputs), y in zip(graphs, expected, strict=True):
        assert (outputs == y).all()


@pytest.mark.parametrize("rows", [1, 16, 64, 1024])
def test_the_same_call_gives_the_same_bits(gpu_path, rows):
    weight = random_weight(4096, 4096, device="cuda")
    layer, x = sailfin.Linear(weight), random_input(weight, rows)
    outputs = torch.stack([layer(x) for _ in range(100)])
    assert (outputs == outputs[0]).all()


@pytest.mark.parametrize("rows", [1, 3, 16, 64, 1024])
@pytest.mark.parametrize("kind", ["int4", "int4-act-order"])
def test_a_chain_waits_for_its_input_and_for_readers_of_its_output(kind, rows):
    """Two buffers take turns, so a block that read or wrote early would change the result."""
    layer = sailfin.Linear(KINDS[kind](512, 512, "cuda"))
    start = torch.randn(rows, 512, dtype=torch.float16, device="cuda")

    def chain(x, wait=lambda: None):
        x, y = x.clone(), torch.empty_like(x)
        for _ in range(8):
            x, y = layer(x, out=y), x
            wait()
        return x

    expected = chain(start, torch.cuda.synchronize)
    assert expected.isfinite().all()
    keep_busy()
    assert torch.equal(chain(start), expected)
    graph, y = captured(chain, start)
    for _ in range(20):
        graph.replay()
        assert torch.equal(y, expected)


@pytest.mark.parametrize("rows", [1, 3, 16, 1024])
@pytest.mark.parametrize("kind", ["int4", "int4-act-order"])
@pytest.mark.parametrize("branches", [1, 2])
def test_a_graph_waits_for_another_librarys_slow_kernel(kind, rows, branches):
    """Its blocks have all started long before they write x, and a layer starts as soon as they have."""
    weight = KINDS[kind](512, 512, "cuda")
    layer, x = sailfin.Linear(weight), random_input(weight, rows)
    terms = torch.randn(2**25 // x.numel(), *x.shape, dtype=x.dtype, device="cuda")

    def step(x):
        stream, side = torch.cuda.current_stream(), torch.cuda.Stream()
        if branches == 2:
            side.wait_stream(stream)
            with torch.cuda.stream(side):
                keep_busy()
        torch.amax(terms, 0, out=x)
        if branches == 2:
            stream.wait_stream(side)
        return layer(x)

    graph, y = captured(step, x)
    for _ in range(10):
        terms.normal_()
        graph.replay()
        assert torch.equal(y, layer(terms.amax(0)))


@pytest.mark.parametrize("rows", [1, 4, 64, 300])
@pytest.mark.parametrize("between", ["one kernel", "two kernels", "a copy", "a copy and a kernel", "cuBLAS"])
def test_what_runs_between_two_layers_of_a_graph_waits_for_the_first(between, rows):
    """A layer lets its successors start long before it stores, and that must not reach other libraries' work."""
    mixer, *matrices = torch.randn(9, 2048, 2048, dtype=torch.float16, device="cuda") / 2048**0.5
    layers = [sailfin.Linear(sailfin.quantize(matrix, "int4")) for matrix in matrices]
    function = {
        "one kernel": torch.tanh,
        "two kernels": lambda y: y.tanh() * 0.5,
        "a copy": torch.clone,
        "a copy and a kernel": lambda y: y.clone().tanh(),
        "cuBLAS": lambda y: y @ mixer,
    }[between]

    def chain(x):
        return functools.reduce(lambda x, layer: function(layer(x)), layers, x)

    x = torch.randn(rows, 2048, dtype=torch.float16, device="cuda")
    chain(x)  # cuBLAS cannot start inside a capture
    graph, y = captured(chain, x)
    for _ in range(20):
        x.normal_()
        graph.replay()
        assert torch.equal(y, chain(x))


@pytest.mark.parametrize(("kernels", "copies", "bridges"), [(0, 0, 0), (1, 0, 2), (3, 0, 2), (1, 1, 0)])
def test_only_other_libraries_kernels_are_bridged(kernels, copies, bridges):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only Hopper's kernels have bridges")
    weight = random_weight(512, 512, device="cuda")
    layer, x = sailfin.Linear(weight), random_input(weight, 1)
    graph = torch.cuda.CUDAGraph(keep_graph=True)
    with torch.cuda.graph(graph):
        for _ in range(3):
            for function in [torch.clone] * copies + [torch.tanh] * kernels + [layer]:
                x = function(x)
    raw, edges = ctypes.c_void_p(graph.raw_cuda_graph()), ctypes.c_size_t()
    libcuda.check(libcuda.library().cuGraphGetEdges_v2(raw, None, None, None, ctypes.byref(edges)))
    assert edges.value == 3 * (copies + kernels + 1) - 1 + bridges


@TOKENS
@pytest.mark.parametrize("write", ["pack", "move", "load"])
def test_weights_are_written_before_any_call_can_fetch_them(write, rows):
    weight, other = (random_weight(2048, 2048, device="cuda") for _ in range(2))
    layer, x, state = sailfin.Linear(other), random_input(weight, rows), to_state(weight)
    on_cpu = sailfin.Linear(weight.to("cpu")) if write == "move" else None
    layer(x)
    with torch.cuda.stream(writer := torch.cuda.Stream()):
        keep_busy()
        if write == "load":
            layer.load_state_dict(state)
        else:
            layer = on_cpu.cuda() if on_cpu else sailfin.Linear(weight)
        assert writer.query()
    assert_matches(layer(x), weight, x)


def test_a_graph_follows_a_reloaded_layer_or_the_load_is_refused():
    weight, other = (random_weight(256, 1024, device="cuda") for _ in range(2))
    layer, x = sailfin.Linear(other), random_input(weight, 1)
    graph, y = captured(layer, x)
    layer.load_state_dict(to_state(weight))
    with pytest.raises(sailfin.WeightError, match="CUDA graphs"):
        layer.load_state_dict(to_state(random_weight(256, 1024, "int8")))
    graph.replay()
    assert_matches(y, weight, x)


def test_inductors_own_graphs():
    weight = random_weight(256, 1024, device="cuda")
    layer = sailfin.Linear(weight)
    compiled = torch.compile(lambda x: layer(x.neg()), fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        x = random_input(weight, 2)
        assert_matches(compiled(x), weight, -x)
