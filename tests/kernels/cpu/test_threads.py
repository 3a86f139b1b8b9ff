import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from sailfin import Linear, QuantizedWeight
from sailfin.kernels.cpu import threads
from tests.weights import assert_matches, random_run, random_weight


@pytest.fixture(autouse=True)
def restored():
    count = torch.get_num_threads()
    threads.team()
    team = threads._team.copy()
    yield
    threads._team[:] = team
    torch.set_num_threads(count)
    torch.set_flush_denormal(False)


@pytest.fixture(params=["openmp", "posix"])
def team(request):
    threads._team["least_work"] = 0
    if request.param == "posix":
        threads._team["parallel"] = 0


@pytest.mark.parametrize(("rows", "outputs"), [(1, 3000), (3, 700), (7, 700), (70, 40), (301, 5)])
def test_any_thread_count_gives_the_same_bits(team, rows, outputs):
    weight, x = random_weight(outputs, 1000, "int4", 32, shuffled=True, bias=True), torch.randn(rows, 1000)
    x[:, 5] *= 1000
    layer, results = Linear(weight), []
    for count in (1, 2, 3, 7, threads.MOST_SHARES + 1):
        torch.set_num_threads(count)
        results.append(layer(x))
        assert torch.get_num_threads() == count
    torch.set_num_threads(1)
    assert_matches(results[0], weight, x)
    assert all(torch.equal(result, results[0]) for result in results)


def test_no_thread_multiplies_before_x_is_ready(team):
    """Rounding this x outlasts all that waiting threads fetch, and each call finds the last one's x in its scratch."""
    layer, inputs = Linear(random_weight(64, 1 << 17, "int4", 32)), torch.randn(8, 1, 1 << 17)
    torch.set_num_threads(1)
    expected = [layer(x) for x in inputs]
    torch.set_num_threads(2)
    assert all(torch.equal(layer(x), y) for x, y in zip(inputs, expected, strict=True))


def test_flushing_denormals_reaches_every_thread_and_only_for_the_call(team):
    weight = QuantizedWeight((random_run("int4", 2048, 1024, 32),), torch.full((2048, 32), 2.0**-20).half())
    layer, x = Linear(weight), torch.randn(32, 1024) * 2.0**-120
    torch.set_num_threads(2)
    before = layer(x)
    if not torch.set_flush_denormal(True):
        pytest.skip("this CPU cannot flush denormals")
    flushed = layer(x)
    torch.set_flush_denormal(False)
    assert before.count_nonzero() > 60_000 and flushed.count_nonzero() == 0
    assert torch.equal(layer(x), before)


def test_flushing_denormals_spares_small_scales_and_codes(isa):
    weight = random_weight(32, 64, "e4m3", 32)
    weight.scales[:, 1] = 2.0**-24
    layer, x = Linear(weight), torch.eye(64)
    expected = weight.dequantize().T
    torch.set_flush_denormal(True)
    assert torch.equal(layer(x), expected)


def test_python_threads_share_a_layer(team):
    torch.set_num_threads(2)
    layer, inputs = Linear(random_weight(200, 544, "int4", 32)), [torch.randn(rows, 544) for rows in range(1, 25)]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(layer, inputs))
    assert all(torch.equal(result, layer(x)) for result, x in zip(results, inputs, strict=True))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_runs_after_the_parent_used_threads():
    torch.set_num_threads(2)
    layer, x = Linear(random_weight(1024, 1024, "int4", 32)), torch.randn(16, 1024)
    expected = layer(x).numpy()
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(30)
            os._exit(0 if (layer(x).numpy() == expected).all() else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
