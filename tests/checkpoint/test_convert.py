import errno
import json
import os
import random
import signal
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

import sailfin
from sailfin import Checkpoint, CheckpointError, ConversionError
from sailfin.checkpoint import shards
from sailfin.checkpoint.convert import convert, find_target
from sailfin.checkpoint.schemas import TARGETS
from sailfin.checkpoint.survey import survey
from tests.folders import (
    GPTQ,
    SAMPLES,
    SHARDED,
    all_tensors,
    config_of,
    copy_of,
    edit_config,
    edit_tensors,
    sample,
    write_folder,
)
from tests.weights import assert_same_tensors, random_weight

AWQ, CT = "awq-gemm-4bit-g128", "compressed-tensors"


def run(source, out, to, **options):
    return convert(Checkpoint(source), out, find_target(to), **options)


def folder_of(folder, weights, dense=None):
    """As compressed-tensors, which holds the most kinds."""
    target = TARGETS[CT]
    plans = {module: sailfin.formats.plan(weight, CT) for module, weight in weights.items()}
    settings = target.describe({module: target.traits(plan) for module, plan in plans.items()}, [])
    return write_folder(folder, {module: plan.tensors() for module, plan in plans.items()}, settings, dense=dense)


def matrix(checkpoint, module, source):
    if module in checkpoint:
        return checkpoint[module].dequantize()
    dense = checkpoint.read_dense(source.weight_name(module)).float()
    return dense.mT if dense.ndim == 3 else dense


def assert_exact_or_refused(folder, tmp_path):
    source = Checkpoint(folder)
    exact = survey(source)["exact_targets"]
    for to in [*TARGETS, "dense"]:
        out = tmp_path / to
        if to not in exact:
            with pytest.raises(ConversionError, match=rf"^[\w.]+: .*Exact targets: {', '.join(exact)};"):
                run(folder, out, to)
            assert not out.exists()
            continue
        assert not run(folder, out, to).losses.errors
        result = Checkpoint(out)
        assert result.format == to and list(result) == list(source) * (to != "dense")
        for module, weight in source.items():
            assert torch.equal(matrix(result, module, source), weight.dequantize()), (to, module)
            if weight.bias is not None and to != "dense":
                assert torch.equal(result[module].bias.float(), weight.bias.float())
        assert_same_tensors(*({name: c.read_dense(name) for name in source.dense_names} for c in (result, source)))
    return exact


@pytest.mark.parametrize("name", SAMPLES)
def test_samples_convert_exactly_or_not_at_all(name, tmp_path):
    assert_exact_or_refused(sample(name), tmp_path)
    assert not [entry for entry in tmp_path.iterdir() if entry.name.startswith(".")]


@pytest.mark.parametrize("seed", range(12))
def test_mixed_models_convert_exactly_or_not_at_all(seed, tmp_path):
    pick = random.Random(seed).choice
    scalars, zeros = pick([["int4"], ["int2", "int3", "int4"], ["int8", "int5"], ["int4", "e4m3"]]), pick([None, "int"])
    weights = {}
    for index in range(3):
        scalar = pick(scalars)
        options = {"zeros": None if scalar == "e4m3" else zeros, "bias": pick([True, False])}
        weights[f"layers.{index}"] = random_weight(
            pick([64, 256]), pick([192, 256]), scalar, pick([-1, 32, 128]), **options
        )
    assert_exact_or_refused(folder_of(tmp_path / "source", weights), tmp_path)


def test_each_kernel_layout_is_reached_and_left_again(tmp_path):
    weight = random_weight(256, 256, groups=-1, bias=True)
    weights = {"a": replace(weight, scales=torch.full_like(weight.scales, 2**-6))}
    assert assert_exact_or_refused(folder_of(tmp_path / "source", weights), tmp_path) == [*TARGETS, "dense"]
    for to in ("marlin_legacy", "exl2", "eetq"):
        assert "gptq" in assert_exact_or_refused(tmp_path / to, tmp_path / f"from-{to}")


def test_awq_cuts_groups_to_one_size(tmp_path):
    weights = {name: random_weight(32, 256, groups=size) for name, size in {"a": 128, "b": 64, "c": -1}.items()}
    assert "awq" in assert_exact_or_refused(folder_of(tmp_path / "source", weights), tmp_path)
    assert config_of(tmp_path / "awq")["quantization_config"]["group_size"] == 64


def test_there_and_back_gives_the_producers_tensors(tmp_path):
    run(sample(AWQ), tmp_path / "a", "gptq")
    run(tmp_path / "a", tmp_path / "b", CT)
    run(tmp_path / "b", tmp_path / "c", "awq")
    assert_same_tensors(all_tensors(tmp_path / "c"), all_tensors(sample(AWQ)))
    assert config_of(tmp_path / "c") == config_of(sample(AWQ))


def test_skip_lists_name_dense_layers_and_no_others(tmp_path):
    dense = {f"{name}.weight": torch.ones(4, 128) for name in ("mlp.gate", "self_attn.o_proj", "embed_tokens")}
    source = folder_of(tmp_path / "source", {"mlp.gate_proj": random_weight(32, 128)}, dense)
    assert_exact_or_refused(source, tmp_path)
    settings = {to: config_of(tmp_path / to)["quantization_config"] for to in ("awq", "gptq", CT)}
    assert settings["awq"]["modules_to_not_convert"] == ["self_attn.o_proj"]
    assert list(settings["gptq"]["dynamic"]) == [r"-:mlp\.gate$", r"-:self_attn\.o_proj$"]
    assert settings[CT]["ignore"] == ["mlp.gate", "self_attn.o_proj", "lm_head"]


@pytest.mark.parametrize(("name", "to"), [(SHARDED, "awq"), (AWQ, "eetq"), ("gptoss-mxfp4", "gptq"), (GPTQ, "dense")])
def test_lossy_reports_the_true_error(name, to, tmp_path):
    source = Checkpoint(sample(name))
    if name == "gptoss-mxfp4":
        with pytest.raises(ConversionError, match="stack of experts"):
            run(sample(name), tmp_path / "out", to, lossy=True)
        return
    losses = run(sample(name), tmp_path / "out", to, lossy=True).losses
    result = Checkpoint(tmp_path / "out")
    assert 0 < losses.overall < 0.12
    for module, weight in source.items():
        error = (matrix(result, module, source) - weight.dequantize()).norm() / weight.dequantize().norm()
        assert losses.errors.get(module, 0) == pytest.approx(float(error), rel=1e-3)


def test_lossy_rounds_scales_before_it_changes_codes(tmp_path):
    source = folder_of(tmp_path / "source", {"a": random_weight(32, 128, scale_dtype=torch.float32)})
    losses = run(source, tmp_path / "out", "gptq", lossy=True).losses
    assert 0 < losses.overall < 1e-3 and not losses.requantized


def test_side_files_are_copied_and_stale_ones_are_not(tmp_path, caplog):
    source = copy_of(GPTQ, tmp_path)
    (source / "templates").mkdir()
    (tmp_path / "private").write_text("secret")
    for name in ("LICENSE", "templates/tools.jinja", "pytorch_model.bin", ".env"):
        (source / name).write_text(name)
    (source / "notes.txt").symlink_to(tmp_path / "private")
    run(source, tmp_path / "out", CT)
    copied = {"LICENSE", "templates/tools.jinja", "generation_config.json", "tokenizer.json", "tokenizer_config.json"}
    files = {str(path.relative_to(tmp_path / "out")) for path in (tmp_path / "out").rglob("*") if path.is_file()}
    assert files == copied | {"config.json", "model.safetensors"}
    assert all((tmp_path / "out" / name).read_bytes() == (source / name).read_bytes() for name in copied)
    assert "notes.txt is a link" in caplog.text


def test_dropped_activation_quantization_is_said(tmp_path, caplog):
    source = copy_of("ct-mixed-w4-w8-fp8-h192", tmp_path)
    edit_config(source, {"kv_cache_scheme": {"num_bits": 8}})
    edit_tensors(source, {"model.layers.0.self_attn.k_scale": torch.ones(1)})
    run(source, tmp_path / "out", CT)
    assert "KV-cache quantization is dropped" in caplog.text
    assert not [name for name in all_tensors(tmp_path / "out") if name.endswith(".k_scale")]


def test_overwrites_only_when_told_to_and_never_the_source(tmp_path):
    source, out = copy_of(GPTQ, tmp_path), tmp_path / "out"
    out.mkdir()
    run(source, out, "awq")
    with pytest.raises(CheckpointError, match="--overwrite"):
        run(source, out, CT)
    with pytest.raises(ConversionError):
        run(source, out, "eetq", overwrite=True)
    assert Checkpoint(out).format == "awq"
    run(source, out, CT, overwrite=True)
    assert Checkpoint(out).format == CT
    for precious in (source, tmp_path):
        with pytest.raises(CheckpointError, match="holds the model that is being read"):
            run(source, precious, CT, overwrite=True)
    (tmp_path / "home" / "photos").mkdir(parents=True)
    with pytest.raises(CheckpointError, match="other folders and no model"):
        run(source, tmp_path / "home", CT, overwrite=True)


def test_a_full_disk_leaves_nothing(tmp_path, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(shards.ShardWriter, "copy", full)
    with pytest.raises(CheckpointError, match=r"cannot write .*out.*No space left"):
        run(sample(GPTQ), tmp_path / "out", "awq")
    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_kill_leaves_no_output_and_the_next_run_cleans_up(tmp_path):
    from sailfin.checkpoint.output import staged_folder

    if not (child := os.fork()):
        try:
            with staged_folder(tmp_path / "out", False, []) as folder:
                (folder / "config.json").write_text("{}")
                os.kill(os.getpid(), signal.SIGKILL)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    assert [entry.name[:15] for entry in tmp_path.iterdir()] == [".out.unfinished"]
    run(sample(GPTQ), tmp_path / "out", "awq")
    assert [entry.name for entry in tmp_path.iterdir()] == ["out"]


def test_two_runs_to_one_folder_do_not_mix(tmp_path):
    def start_another(done, total):
        if done == 1:
            run(sample(GPTQ), tmp_path / "out", "awq")

    with pytest.raises(CheckpointError, match="cannot write"):
        run(sample(GPTQ), tmp_path / "out", CT, progress=start_another)
    assert Checkpoint(tmp_path / "out").format == "awq" and len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize(("shard_bytes", "header_bytes"), [(10**9, 10**5), (700, 10**5), (10**9, 1)])
def test_shards_are_what_safetensors_reads(shard_bytes, header_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", shard_bytes)
    monkeypatch.setattr(shards, "_CHUNK_BYTES", 48)
    pick, tensors = random.Random(0).choice, {}
    with shards.ShardWriter(tmp_path, header_bytes) as writer:
        for index in range(60):
            dtype = pick([torch.uint8, torch.bfloat16, torch.float8_e4m3fn, torch.int32, torch.int64, torch.bool])
            tensor = (torch.rand(pick([(), (0, 3), (3,), (5, 7), (4, 16)])) * 9).to(dtype).t()
            tensors[name := f'é"{index}'] = tensor
            writer.add({name: tensor}) if index % 2 else writer.copy(name, tensor.detach)
        writer.finish()
    read = all_tensors(tmp_path)
    assert read.keys() == tensors.keys()
    assert all(read[n].dtype == t.dtype and torch.equal(read[n].float(), t.float()) for n, t in tensors.items())
    if shard_bytes == 700 or header_bytes == 1:
        weight_map = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
        assert len(weight_map) == 60 and all(name in load_file(tmp_path / file) for name, file in weight_map.items())
