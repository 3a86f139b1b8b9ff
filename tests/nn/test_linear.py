"""`Linear` as a torch module."""

import copy
import io
import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch

import sailfin
from sailfin.state import to_state
from tests.weights import KINDS, assert_matches, assert_same_tensors, assert_same_weight, random_input, random_weight

STORED = Path(__file__).parents[1] / "data" / "state" / "version1.safetensors"


@pytest.fixture
def weight(device):
    return KINDS["int4-g32-zeros"](48, 256, device)


def test_importing_loads_no_heavy_library():
    code = "import sys, sailfin; sys.exit(sorted({'transformers', 'triton', 'numba'} & set(sys.modules)) or 0)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_layer_shares_nothing_with_the_weight_or_its_exports(weight):
    original = copy.deepcopy(weight)
    layer = sailfin.Linear(weight)
    assert_same_weight(weight, original)
    for tensor in (*to_state(weight).values(), *layer.state_dict().values()):
        tensor.zero_()
    assert_same_weight(layer.export(), original)


def test_casts_change_no_stored_bit(weight):
    layer, x = sailfin.Linear(weight), random_input(weight, 3)
    expected = layer(x)
    torch.nn.Sequential(layer).half().bfloat16().double().to(torch.float32).type(torch.float16)
    assert_same_weight(layer.export(), weight)
    assert torch.equal(layer(x), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["int4", "nvfp4", "exl2"])
def test_moves_repack_and_the_state_is_the_same_everywhere(kind):
    weight = KINDS[kind](48, 256, "cpu")
    layer, x = sailfin.Linear(weight), random_input(weight, 3)
    on_cpu = layer.state_dict()
    assert_matches(layer.cuda()(x.cuda()), weight, x.cuda())
    assert_same_tensors(layer.state_dict(), on_cpu)
    assert_same_weight(layer.cpu().export(), weight)


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_copies_work_and_stand_alone(weight, clone):
    layer, x = sailfin.Linear(weight), random_input(weight, 3)
    expected, twin = layer(x), clone(layer)
    layer.load_state_dict(to_state(KINDS["int4-g32-zeros"](48, 256, "cpu")))
    assert torch.equal(twin(x), expected)
    assert not torch.equal(layer(x), expected)


@pytest.mark.parametrize("kind", ["mxfp4", "nvfp4"])
def test_scales_of_one_byte_survive_pickle(kind):
    weight = KINDS[kind](48, 256, "cpu")
    assert_same_weight(pickle.loads(pickle.dumps(sailfin.Linear(weight))).export(), weight)


def test_a_pickle_loads_onto_another_device(weight):
    file = io.BytesIO()
    torch.save(sailfin.Linear(weight), file)
    file.seek(0)
    layer, x = torch.load(file, map_location="cpu", weights_only=False), torch.randn(2, 256)
    assert_matches(layer(x), weight, x)


def test_loading_a_state_refills_the_same_memory(weight, device):
    model, source = (torch.nn.Sequential(sailfin.Linear(w)) for w in (KINDS["int4-g32-zeros"](48, 256, device), weight))
    address = model[0].packed.data_ptr()
    model.load_state_dict(safetensors.torch.load(safetensors.torch.save(source.state_dict())))
    assert model[0].packed.data_ptr() == address
    assert_same_weight(model[0].export(), weight)


def test_a_state_of_another_type_loads(weight):
    layer, x = sailfin.Linear(random_weight(48, 256, "int8", -1, weight.device)), random_input(weight, 2)
    layer.load_state_dict(to_state(weight))
    assert_matches(layer(x), weight, x)


def test_a_layer_built_in_inference_mode_reloads_outside_it(weight):
    with torch.inference_mode():
        layer = sailfin.Linear(weight)
    layer.load_state_dict(to_state(weight))
    assert_same_weight(layer.export(), weight)


def test_states_of_version_1_still_load():
    stored = safetensors.torch.load_file(STORED)
    x, y = stored.pop("x"), stored.pop("y")
    layer = sailfin.Linear(random_weight(y.shape[1], x.shape[1]))
    layer.load_state_dict(stored)
    assert (layer(x) - y).norm() < 1e-3 * y.norm()
    assert torch.equal(pickle.loads(STORED.with_suffix(".pickle").read_bytes())(x), layer(x))


def _with_header(state, **changes):
    header = json.loads(bytes(state["header"].tolist())) | changes
    return state | {"header": torch.tensor(list(json.dumps(header).encode()), dtype=torch.uint8)}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: _with_header(state, version=2), "format version 2"),
        (lambda state: _with_header(state, runs=3), "damaged header"),
        (lambda state: state | {"header": state["header"][:9]}, "damaged header"),
        (lambda state: {name: t for name, t in state.items() if name != "zeros"}, "lacks 'zeros'"),
        (lambda state: state | {"scales": state["scales"][:5]}, "scales has shape"),
        (lambda state: to_state(random_weight(48, 128)), r"is \(48, 128\), not \(48, 256\)"),
    ],
)
def test_a_bad_state_is_refused_and_changes_nothing(weight, damage, message):
    layer = sailfin.Linear(weight)
    with pytest.raises(sailfin.WeightError, match=message):
        layer.load_state_dict(damage(layer.state_dict()))
    assert_same_weight(layer.export(), weight)


def test_missing_and_unexpected_keys_are_reported(weight):
    layer = sailfin.Linear(weight)
    assert layer.load_state_dict({"weight": torch.zeros(1)}, strict=False) == (["header"], ["weight"])
    assert layer.load_state_dict(layer.state_dict() | {"extra": torch.zeros(1)}, strict=False) == ([], ["extra"])


def test_an_emptied_layer_gives_shapes_but_never_values(weight, device):
    layer, x = sailfin.Linear(weight).to("meta"), random_input(weight, 2)
    assert layer(x.to("meta")).shape == (2, 48)
    with pytest.raises(sailfin.WeightError, match="holds no weights"):
        layer.to_empty(device=device)(x)
    layer.load_state_dict(to_state(weight))
    assert_matches(layer(x), weight, x)


def test_compiles_as_one_graph(weight):
    layer = sailfin.Linear(weight)
    backend = "inductor" if weight.device.type == "cuda" else "aot_eager"
    compiled = torch.compile(lambda x: layer(x * 2) * 2, fullgraph=True, backend=backend)
    for rows in (1, 5, 70):
        x = random_input(weight, rows)
        assert torch.equal(compiled(x), layer(x * 2) * 2)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no tracing")
@pytest.mark.filterwarnings("ignore")
def test_a_trace_records_the_product(weight):
    traced = torch.jit.trace(sailfin.Linear(weight).forward, random_input(weight, 2), check_trace=False)
    x = random_input(weight, 2)
    assert_matches(traced(x), weight, x)


def test_only_one_matrix_is_a_layer():
    with pytest.raises(sailfin.WeightError, match="not Tensor"):
        sailfin.Linear(torch.zeros(4, 4))
    with pytest.raises(sailfin.WeightError, match="stack"):
        sailfin.Linear(sailfin.quantize(torch.zeros(2, 4, 32), "int4"))
