import json
import logging
import pickle

import pytest
import torch
from safetensors.torch import save_file

import sailfin
from sailfin import Checkpoint, CheckpointError, SailfinError
from sailfin.checkpoint import folder as folders
from tests.folders import (
    GPTQ,
    K_PROJ,
    SAMPLES,
    SHARDED,
    all_tensors,
    copy_of,
    edit_config,
    edit_tensors,
    expected,
    sample,
    write_folder,
)
from tests.weights import assert_same_weight, random_weight

INDEX = "model.safetensors.index.json"
SHARD = "model-00002-of-00003.safetensors"


def read_all(folder):
    return dict(Checkpoint(folder))


@pytest.mark.parametrize("name", SAMPLES)
def test_samples_give_their_weights(name):
    checkpoint = Checkpoint(sample(name))
    weights = {key.removesuffix(".weight"): rows for key, rows in expected(name).items() if key.endswith(".weight")}
    assert weights
    for module, rows in weights.items():
        if module not in checkpoint:
            dense = checkpoint[module.replace(".experts.1.", ".experts.")].dequantize()[1]
        else:
            dense = checkpoint[module].dequantize()
        assert torch.equal(dense[: len(rows)], rows)


def test_is_a_lazy_mapping_of_quantized_layers_only(tmp_path):
    folder = copy_of(GPTQ, tmp_path)
    edit_tensors(folder, {f"{K_PROJ}.scales": torch.full((2, 128), torch.nan).half()})
    checkpoint = Checkpoint(folder)
    assert len(checkpoint) == 7 and K_PROJ in checkpoint and checkpoint.format == "gptq"
    assert "lm_head" not in checkpoint and checkpoint.get("lm_head") is None
    module = "model.layers.0.mlp.up_proj"
    assert_same_weight(pickle.loads(pickle.dumps(checkpoint))[module], checkpoint[module])


def test_changing_a_weight_changes_no_file(tmp_path):
    folder = copy_of(GPTQ, tmp_path)
    before = (folder / "model.safetensors").read_bytes()
    Checkpoint(folder)[K_PROJ].runs[0].codes.zero_()
    assert (folder / "model.safetensors").read_bytes() == before


def test_a_layer_split_over_two_files(tmp_path):
    weight = random_weight(32, 128)
    tensors = weight.to_tensors("gptq")
    first = {"qweight": tensors.pop("qweight")}
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 128}
    write_folder(tmp_path, {"a": first}, settings, "model-00001-of-00002.safetensors")
    write_folder(tmp_path, {"a": tensors}, settings, "model-00002-of-00002.safetensors")
    assert torch.equal(Checkpoint(tmp_path)["a"].dequantize(), weight.dequantize())


def test_hub_ids_are_downloaded_without_pickles(monkeypatch):
    import huggingface_hub

    calls = []
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *a, **k: calls.append((a, k)) or sample(GPTQ))
    assert len(Checkpoint("owner/name@4.0bpw")) == 7
    [((repo,), options)] = calls
    assert (repo, options["revision"]) == ("owner/name", "4.0bpw")
    files = ["config.json", "model.safetensors", "pytorch_model.bin", "original/model.safetensors", "a.gguf"]
    patterns = {key: options[key] for key in ("allow_patterns", "ignore_patterns")}
    assert list(huggingface_hub.utils.filter_repo_objects(files, **patterns)) == files[:2]


def test_a_failed_download_and_a_missing_folder(monkeypatch, tmp_path):
    def fail(*arguments, **options):
        raise RuntimeError("no route")

    monkeypatch.setattr("huggingface_hub.snapshot_download", fail)
    with pytest.raises(CheckpointError, match=r"owner/name is not a folder.*no route"):
        Checkpoint("owner/name")
    with pytest.raises(CheckpointError, match="absent: no such folder"):
        Checkpoint(str(tmp_path / "absent"))
    with pytest.raises(CheckpointError, match="is a file"):
        Checkpoint(sample(GPTQ) / "config.json")


@pytest.mark.parametrize("keep", [0, 4, 100, -1])
def test_truncated_shard(keep, tmp_path):
    shard = copy_of(SHARDED, tmp_path) / SHARD
    shard.write_bytes(shard.read_bytes()[:keep])
    with pytest.raises(CheckpointError, match=f"{SHARD} is truncated"):
        Checkpoint(shard.parent)


@pytest.mark.parametrize("indexed", [True, False])
def test_missing_shard(indexed, tmp_path):
    folder = copy_of(SHARDED, tmp_path)
    (folder / SHARD).unlink()
    if not indexed:
        (folder / INDEX).unlink()
    with pytest.raises(CheckpointError, match=f"{SHARD} is missing"):
        Checkpoint(folder)


def test_bad_index(tmp_path):
    folder = copy_of(SHARDED, tmp_path)
    outside = tmp_path / "outside.safetensors"
    save_file({"x": torch.ones(1)}, outside)
    weight_map = json.loads((folder / INDEX).read_text())["weight_map"]
    for file, message in [
        ("../outside.safetensors", "points outside the folder"),
        (str(outside), "points outside the folder"),
        (SHARD, f"{SHARD} lacks x"),
        (3, "must map tensor names to file names"),
    ]:
        (folder / INDEX).write_text(json.dumps({"weight_map": weight_map | {"x": file}}))
        with pytest.raises(CheckpointError, match=message):
            Checkpoint(folder)


def test_two_files_with_the_same_tensor(tmp_path):
    for file in ("a.safetensors", "b.safetensors"):
        write_folder(tmp_path, {"x": {"weight": torch.ones(2)}}, file=file)
    with pytest.raises(CheckpointError, match=r"x\.weight is in both"):
        Checkpoint(tmp_path)


@pytest.mark.parametrize("file", ["pytorch_model.bin", "qmodel.pt"])
def test_pickles_are_refused_unread(file, tmp_path):
    folder = copy_of(GPTQ, tmp_path)
    (folder / "model.safetensors").rename(folder / file)
    with pytest.raises(CheckpointError, match=rf"only as a pickle \({file}\)"):
        Checkpoint(folder)


def test_limits(tmp_path, monkeypatch):
    write_folder(tmp_path, {"x": {"weight": torch.ones(0, 1 << 40)}})
    with pytest.raises(CheckpointError, match=r"x\.weight has shape.*limit is 2\^32"):
        Checkpoint(tmp_path)
    monkeypatch.setattr(folders, "MAX_JSON_BYTES", 1)
    with pytest.raises(CheckpointError, match=r"config\.json.*limit is 1"):
        Checkpoint(tmp_path)


@pytest.mark.parametrize("text", ["", "{", "[]", "[" * 100_000, "\xff"], ids=lambda text: ascii(text[:3]))
def test_damaged_config(text, tmp_path):
    folder = copy_of(GPTQ, tmp_path)
    (folder / "config.json").write_bytes(text.encode("latin-1"))
    with pytest.raises(CheckpointError, match=r"config\.json"):
        Checkpoint(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_config_as_windows_saves_it(encoding, tmp_path):
    config = copy_of(GPTQ, tmp_path) / "config.json"
    config.write_text(config.read_text(), encoding=encoding, newline="\r\n")
    assert_same_weight(Checkpoint(config.parent)[K_PROJ], Checkpoint(sample(GPTQ))[K_PROJ])


@pytest.mark.parametrize(
    ("part", "tensor", "message"),
    [
        ("g_idx", torch.full((256,), 2, dtype=torch.int32), "g_idx runs from 2"),
        ("g_idx", torch.full((256,), -1, dtype=torch.int32), "g_idx runs from -1"),
        ("scales", torch.full((2, 128), torch.inf).half(), "NaN or infinity"),
        ("scales", torch.ones(3, 128).half(), "3 groups|shape"),
        ("scales", None, "scales is missing"),
        ("qweight", None, "qweight is missing"),
        ("qweight", torch.ones(32, 128), "qweight must be torch.int32"),
        ("lora_A", torch.ones(4), "`lora_A` is no part of a gptq layer"),
    ],
)
def test_bad_tensors_name_the_layer(part, tensor, message, tmp_path):
    folder = copy_of(GPTQ, tmp_path)
    edit_tensors(folder, {f"{K_PROJ}.{part}": tensor})
    with pytest.raises(SailfinError, match=f"{K_PROJ}: .*({message})"):
        read_all(folder)


@pytest.mark.parametrize("settings", [{"bits": 8}, {"bits": 2}, {"group_size": 64}, {"group_size": -1}, {"bits": 5}])
def test_config_that_contradicts_the_shapes(settings, tmp_path):
    folder = copy_of(GPTQ, tmp_path)
    edit_config(folder, settings)
    with pytest.raises(SailfinError, match=r"model\.layers\.0\."):
        read_all(folder)


def test_exl2_groups_out_of_range(tmp_path):
    tensors = random_weight(32, 128, groups=32).to_tensors("gptq")
    tensors = sailfin.from_tensors("gptq", tensors | {"scales": tensors["scales"].abs()}, bits=4, group_size=32)
    tensors = tensors.to_tensors("exl2", lossy=True)
    tensors["q_groups"][-1] = 999
    with pytest.raises(SailfinError, match="a: q_groups"):
        read_all(write_folder(tmp_path, {"a": tensors}, {"quant_method": "exl2"}))


@pytest.mark.parametrize("tensors", [{"qweight": torch.ones(2, 2).int()}, {"weight": torch.ones(2, 2).char()}])
def test_quantized_tensors_without_settings(tensors, tmp_path):
    with pytest.raises(CheckpointError, match="lacks any quantization config"):
        Checkpoint(write_folder(tmp_path, {"a": tensors}))


def test_a_stack_in_an_unknown_layout_is_not_taken_for_dense(tmp_path):
    stack = {"gate_up_proj": torch.ones(2, 4, 4).to(torch.float8_e4m3fn), "gate_up_proj_scale_inv": torch.ones(2, 1, 1)}
    with pytest.raises(CheckpointError, match=r"experts\.gate_up_proj is quantized, but is no part of a whole fp8"):
        Checkpoint(write_folder(tmp_path, {"experts": stack}, {"quant_method": "fp8"}))


def test_a_dense_parameter_may_be_named_like_an_activation_scale(tmp_path):
    assert Checkpoint(write_folder(tmp_path, {"a": {"output_scale": torch.ones(1)}})).dense_names == ["a.output_scale"]


def test_activation_quantization_gives_one_log_line(tmp_path, caplog):
    folder = copy_of("ct-mixed-w4-w8-fp8-h192", tmp_path)
    edit_config(folder, {"kv_cache_scheme": {"num_bits": 8}})
    extras = {f"{K_PROJ}.input_scale": torch.ones(1), "model.layers.0.self_attn.k_scale": torch.ones(1)}
    dense_before = Checkpoint(sample("ct-mixed-w4-w8-fp8-h192")).dense_names
    edit_tensors(folder, extras)
    with caplog.at_level(logging.WARNING, "sailfin"):
        checkpoint = Checkpoint(folder)
        dict(checkpoint)
    assert len(caplog.messages) == 1 and "KV-cache quantization is not applied" in caplog.text
    assert set(checkpoint.activation_names) == extras.keys() <= all_tensors(folder).keys()
    assert checkpoint.dense_names == dense_before
