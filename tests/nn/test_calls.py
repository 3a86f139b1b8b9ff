"""What a call takes and returns, on every kernel path."""

from dataclasses import replace

import pytest
import torch

import sailfin
from tests.weights import DTYPES, KINDS, assert_matches, random_input, random_weight, reference


def test_an_empty_batch_launches_nothing(each_path, monkeypatch):
    layer = sailfin.Linear(random_weight(1408, 2048, device=each_path))
    monkeypatch.setattr(type(layer._layout), "multiply", None)
    for shape in ((0, 2048), (3, 0, 2048)):
        x = torch.empty(shape, dtype=torch.float16, device=each_path)
        assert layer(x).shape == layer(x, out=x.new_empty(*shape[:-1], 1408)).shape == (*shape[:-1], 1408)


@pytest.mark.parametrize("rows", [4, 100])
def test_any_strides_equal_a_contiguous_copy(each_path, rows):
    weight = random_weight(48, 512, device=each_path)
    layer, pool = sailfin.Linear(weight), torch.randn(rows, 1032, dtype=torch.float16, device=each_path)
    views = [
        pool[:, :512],
        pool[:, 1:513],
        pool[:, :1024:2],
        pool[:, :512].t().contiguous().t(),
        pool[0, :512].expand(rows, 512),
        pool.flatten()[3 : 3 + rows * 512].view(rows, 512),
        pool.flatten()[: rows * 515].view(rows, 515)[:, :512],
        pool[:, :1024].unflatten(1, (2, 512)).transpose(0, 1),
        pool[1, 8:520],
    ]
    for x in views:
        assert_matches(layer(x), weight, x)
        assert torch.equal(layer(x), layer(x.clone(memory_format=torch.contiguous_format)))


def test_what_lies_beside_x_is_never_used(each_path):
    for k in (192, 200):
        weight = random_weight(48, k, device=each_path)
        pool = torch.full((80, 256), torch.nan, dtype=torch.float16, device=each_path)
        for rows in (1, 3, 9, 70):
            pool[:rows, :k] = x = random_input(weight, rows)
            assert_matches(sailfin.Linear(weight)(pool[:rows, :k]), weight, x)


def test_a_weight_sliced_from_a_stack(each_path):
    stack = sailfin.quantize(torch.randn(3, 48, 256, device=each_path), "int4", group_size=128, symmetric=True)
    run = stack.runs[0]
    weight = sailfin.QuantizedWeight((replace(run, codes=run.codes[1]),), stack.scales[1])
    x = random_input(weight, 4)
    assert_matches(sailfin.Linear(weight)(x), weight, x)


def test_out_takes_any_view_and_nothing_around_it_changes(each_path):
    weight = random_weight(256, 256, device=each_path)
    layer, x = sailfin.Linear(weight), random_input(weight, 5)
    expected = layer(x)
    for select in (
        lambda p: p[8:1288].view(5, 256),
        lambda p: p[1:1281].view(5, 256),
        lambda p: p.view(5, 300)[:, :256],
    ):
        pool = torch.zeros(1500, dtype=torch.float16, device=each_path)
        out = select(pool)
        assert layer(x, out=out) is out and torch.equal(out, expected)
        out.zero_()
        assert not pool.any()
    assert torch.equal(layer(x, out=x), expected)


@pytest.mark.parametrize(("n", "k", "group"), [(32, 10944, 64), (464, 7392, -1), (2880, 2880, 32), (128, 4544, 128)])
def test_sizes_of_real_models_that_fit_no_tile(each_path, n, k, group):
    weight = random_weight(n, k, groups=group, device=each_path)
    layer = sailfin.Linear(weight)
    for rows in (1, 40):
        x = random_input(weight, rows)
        assert_matches(layer(x), weight, x)


def test_an_act_order_layer_grows_its_batch(each_path):
    weight = KINDS["int4-act-order"](64, 256, each_path)
    layer = sailfin.Linear(weight)
    for rows in (1, 2960, 1):
        x = random_input(weight, rows)
        assert_matches(layer(x), weight, x)


def test_bias_is_added_once_and_in_order(each_path):
    weight = random_weight(128, 4096, device=each_path)
    for rows in (1, 64):
        x = torch.zeros(rows, 4096, dtype=torch.float16, device=each_path)
        for bias in (torch.arange(128, device=each_path).half(), x[0, :128]):
            assert torch.equal(sailfin.Linear(replace(weight, bias=bias))(x), bias.expand(rows, 128))
        assert not sailfin.Linear(weight)(x).any()


@pytest.mark.parametrize("kind", ["int4-act-order", "exl2"])
def test_the_gradient_of_x(device, kind):
    weight = KINDS[kind](48, 256, device)
    x, grad = random_input(weight, 3, torch.float32).requires_grad_(), torch.randn(3, 48, device=device)
    (expected,) = torch.autograd.grad(reference(weight, x), x, grad.double())
    torch.testing.assert_close(torch.autograd.grad(sailfin.Linear(weight)(x), x, grad)[0], expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_nan_and_infinity_stay_in_their_rows(each_path, dtype):
    weight = random_weight(48, 256, device=each_path)
    x = random_input(weight, 5, dtype)
    x[1, 7], x[3, 200] = torch.nan, torch.inf
    y = sailfin.Linear(weight)(x)
    assert y[1].isnan().all() and not y[3].isfinite().any()
    assert_matches(y[::2], weight, x[::2])


@pytest.mark.parametrize(
    ("x", "out", "message"),
    [
        (torch.zeros(2, 128, dtype=torch.float64), None, "not torch.float64"),
        (torch.zeros(2, 127), None, "takes 128 inputs"),
        (torch.zeros(()), None, "takes 128 inputs"),
        (torch.zeros(2, 128, device="meta"), None, "x is on meta"),
        (torch.zeros(2, 128), torch.zeros(2, 15), "out must be"),
        (torch.zeros(2, 128), torch.zeros(2, 16).half(), "out must be"),
    ],
)
def test_bad_calls_name_their_cause(x, out, message):
    with pytest.raises(sailfin.InputError, match=message):
        sailfin.Linear(random_weight(16, 128))(x, out)


def test_tensors_that_only_wrap_others_reach_no_kernel(device):
    from torch.testing._internal.two_tensor import TwoTensor

    weight = random_weight(48, 512, device=device)
    layer, x = sailfin.Linear(weight), random_input(weight, 4)
    y = layer(TwoTensor(x, -x))
    assert_matches(y.b, weight, -x)
    assert_matches(layer(x, out=y).b, weight, x)
