import io
import json
import re
import subprocess
import sys

import pytest
import torch

import sailfin
from sailfin.quantize import SCHEMES
from tests.folders import (
    GPTQ,
    K_PROJ,
    SHARDED,
    all_tensors,
    config_of,
    copy_of,
    edit_config,
    edit_tensors,
    logits,
    sample,
    write_dense_model,
    write_folder,
)
from tests.weights import random_weight

TEMPLATE = "{% for m in messages %}t9 {{ m.content }} {% endfor %}t9"


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("dense")
    return write_dense_model(folder, hidden_size=256, num_key_value_heads=4, tie_word_embeddings=True)


def test_help_imports_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "sailfin", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(name in result.stdout for name in ("run", "quantize", "convert", "inspect"))
    assert not re.search(r"\| +(torch|transformers|triton|numba)$", result.stderr, re.MULTILINE)


def greedy_text(folder, text, count, device):
    from transformers import AutoTokenizer

    model, tokenizer = sailfin.load(folder, device, torch.float32), AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(text, return_tensors="pt")["input_ids"].to(device)
    tokens = model.generate(ids, max_new_tokens=count, do_sample=False)[0, ids.shape[1] :]
    return tokenizer.decode(tokens, skip_special_tokens=True)


def test_run_continues_a_text_without_a_template(sailfin_cli, device):
    options = ["--max-new-tokens", 5, "--temperature", 0, "--device", device, "--dtype", "float32"]
    code, out, err = sailfin_cli("run", sample(GPTQ), "--prompt", "t5 t6", *options)
    assert (code, out) == (0, greedy_text(sample(GPTQ), "t5 t6", 5, device) + "\n")
    assert re.search(r"5 tokens, [\d.]+ tokens/s", err)


def test_run_chats_with_the_whole_history(sailfin_cli, tmp_path, monkeypatch):
    folder = copy_of(GPTQ, tmp_path)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    monkeypatch.setattr("sys.stdin", io.StringIO("t5\r\n\nt6 t7\n"))
    options = ["--max-new-tokens", 3, "--temperature", 0, "--device", "cpu", "--dtype", "float32"]
    code, out, _ = sailfin_cli("run", folder, "--system", "t4", *options)
    first = greedy_text(folder, "t9 t4 t9 t5 t9", 3, "cpu")
    second = greedy_text(folder, f"t9 t4 t9 t5 t9 {first} t9 t6 t7 t9", 3, "cpu")
    assert (code, out.splitlines()) == (0, [first, second])


def test_run_quantizes_and_a_seed_repeats(sailfin_cli, dense):
    options = ["--quantize", "int4", "--prompt", "t5", "--max-new-tokens", 6, "--temperature", 1, "--device", "cpu"]
    answers = [sailfin_cli("run", dense, *options, "--seed", seed)[1] for seed in (1, 1, 2)]
    assert answers[0] == answers[1] != answers[2]


@pytest.mark.parametrize("scheme", SCHEMES)
def test_quantize_every_scheme(scheme, sailfin_cli, dense, tmp_path):
    assert sailfin_cli("quantize", dense, tmp_path / "out", "--scheme", scheme)[0] == 0
    written, source = sailfin.Checkpoint(tmp_path / "out"), all_tensors(dense)
    assert len(written) == 8 and written.format == "compressed-tensors"
    assert torch.equal(written[K_PROJ].dequantize(), sailfin.quantize(source[f"{K_PROJ}.weight"], scheme).dequantize())
    head = sailfin.quantize(source["model.embed_tokens.weight"], "int8")
    assert torch.equal(written["lm_head"].dequantize(), head.dequantize())


def test_quantize_writes_the_model_that_load_makes(sailfin_cli, dense, tmp_path):
    sailfin_cli("quantize", dense, tmp_path / "out", "--to", "gptq", "--group-size", 64, "--symmetric")
    loaded = sailfin.load(dense, "cpu", quantize="int4", group_size=64, symmetric=True)
    assert torch.equal(logits(sailfin.load(tmp_path / "out", "cpu")), logits(loaded))


@pytest.mark.parametrize(
    "options",
    [
        ["--to", "awq"],
        ["--to", "marlin_legacy"],
        ["--dense-head"],
        ["--to", "eetq", "--scheme", "int8", "--arch", 70, "--dense-head"],
    ],
)
def test_quantize_with_a_dense_head_keeps_the_tie(options, sailfin_cli, dense, tmp_path):
    assert sailfin_cli("quantize", dense, tmp_path / "out", *options)[0] == 0
    written = sailfin.Checkpoint(tmp_path / "out")
    assert len(written) == 7 and config_of(tmp_path / "out")["tie_word_embeddings"]
    wanted = all_tensors(dense)[f"{K_PROJ}.weight"].float()
    assert (written[K_PROJ].dequantize() - wanted).norm() < 0.15 * wanted.norm()


def test_convert_says_whether_it_was_exact(sailfin_cli, tmp_path):
    code, out, err = sailfin_cli("convert", sample(GPTQ), tmp_path / "a", "--to", "awq")
    assert (code, err) == (0, "") and "exact" in out
    code, out, err = sailfin_cli("convert", sample(SHARDED), tmp_path / "b", "--to", "awq")
    assert code == 1 and re.fullmatch(r"error: lm_head: .* Exact targets: gptq, .*--lossy\n", err)
    code, out, err = sailfin_cli("convert", sample(SHARDED), tmp_path / "b", "--to", "awq", "--lossy")
    assert code == 0 and re.search(r"relative error is \d", out)


def test_inspect(sailfin_cli):
    code, out, _ = sailfin_cli("inspect", sample(SHARDED), "--json")
    summary = json.loads(out)
    assert (code, summary["format"], summary["types"]) == (0, "gptq", {"int4": 10, "int8": 4})
    assert summary["total_bytes"] == sum(tensor.nbytes for tensor in all_tensors(sample(SHARDED)).values())
    assert summary["exact_targets"] == ["gptq", "gptq_v2", "compressed-tensors", "dense"]
    # 8 bits, with a 16-bit scale and an 8-bit zero point for 32 inputs, and a 32-bit index for 256 outputs.
    assert summary["layers"][0]["bits_per_weight"] == 8 + 24 / 32 + 32 / 256
    assert re.search(
        r"model\.layers\.\*\.mlp\.down_proj +2 +128x256 +int8 +32 ", sailfin_cli("inspect", sample(SHARDED))[1]
    )
    assert "model.layers.1.mlp.down_proj" in sailfin_cli("inspect", sample(SHARDED), "--all")[1]


def test_names_stay_text(sailfin_cli, tmp_path):
    name, tensors = "[red]a\x1b[2J\nb[/]", random_weight(8, 128).to_tensors("gptq")
    write_folder(tmp_path, {name: tensors}, {"bits": 4, "group_size": 128})
    assert r"[red]a\x1b[2J\nb[/]" in sailfin_cli("inspect", tmp_path)[1]
    edit_config(tmp_path, {"bits": 8})
    err = sailfin_cli("inspect", tmp_path)[2]
    assert r"[red]a\x1b[2J" in err and err.count("\n") == 1


def truncate(folder):
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-1])


DAMAGE = {
    r"model\.safetensors is truncated": truncate,
    r"model\.layers\.0\.mlp\.down_proj: .*config\.json describes": lambda f: edit_config(f, intermediate_size=128),
    f"{K_PROJ}: scales holds NaN": lambda f: edit_tensors(f, {f"{K_PROJ}.scales": torch.full((2, 128), torch.nan)}),
    "only as a pickle": lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"),
    r"config\.json: no such file": lambda f: (f / "config.json").unlink(),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_bad_input_gets_one_line(message, sailfin_cli, tmp_path):
    DAMAGE[message](folder := copy_of(GPTQ, tmp_path))
    for command in (
        ["inspect"],
        ["convert", tmp_path / "out", "--to", "awq"],
        ["run", "--prompt", "t5", "--device", "cpu"],
    ):
        code, out, err = sailfin_cli(command[0], folder, *command[1:])
        assert (code, out) == (1, "") and re.fullmatch(f"error: .*{message}.*\n", err), command
    assert [entry.name for entry in tmp_path.iterdir()] == ["model"]


@pytest.mark.parametrize(
    ("file", "values"),
    [
        ("tokenizer_config.json", {"model_max_length": "long"}),
        ("generation_config.json", {"do_sample": True, "temperature": -1}),
    ],
)
def test_bad_values_in_side_files_get_one_line(file, values, sailfin_cli, tmp_path):
    path = copy_of(GPTQ, tmp_path) / file
    path.write_text(json.dumps(json.loads(path.read_text()) | values))
    code, _, err = sailfin_cli("run", path.parent, "--prompt", "t5", "--device", "cpu")
    assert code == 1 and re.fullmatch(f"error: .*{file.partition('_')[0]}.*\n", err)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", sample(SHARDED), "--prompt", "t5"], "has no tokenizer"),
        (
            ["run", sample(GPTQ), "--prompt", "t5 " * 9000, "--device", "cpu"],
            "9000 tokens, and the model's context holds",
        ),
        (["run", sample(GPTQ), "--prompt", "", "--device", "cpu"], "the prompt is empty"),
        (["quantize", sample(GPTQ), "out"], "already quantized"),
        (["quantize", sample(GPTQ), "out", "--scheme", "int9"], "unknown scheme 'int9'"),
        (["convert", sample(GPTQ), "out", "--to", "gguf"], "unknown target 'gguf'; the targets are gptq"),
        (["convert", sample(GPTQ), "out", "--to", "awq", "--arch", 70], "only eetq"),
    ],
)
def test_bad_requests_get_one_line(arguments, message, sailfin_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code, _, err = sailfin_cli(*arguments)
    assert code == 1 and re.fullmatch(f"error: .*{message}.*\n", err) and not list(tmp_path.iterdir())
