import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import sailfin
from sailfin.cli import main
from sailfin.kernels.cuda import cache, launch
from sailfin.kernels.cuda.gpu import Gpu
from sailfin.kernels.cuda.warmup import layout_of, needed
from tests.paths import forget_choices

pytest.importorskip("triton")
MODEL = Path(__file__).parents[1] / "data" / "checkpoints" / "awq-gemm-4bit-g128" / "model"
# sm75 has the fewest kernels.
COMMAND = ["warmup", str(MODEL), "--arch", "75", "--dtype", "float16"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SAILFIN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def warmup(arguments):
    with pytest.raises(SystemExit) as stop:
        main(arguments)
    return stop.value.code


def kernels():
    variants = needed(map(layout_of, sailfin.Checkpoint(MODEL).values()), torch.float16, Gpu(75))
    assert variants
    return variants


def missing():
    return [variant for variant in kernels() if cache.read(variant, 75) is None]


@pytest.mark.compiles
def test_the_folder_can_move_and_damage_is_repaired(folder, tmp_path, monkeypatch, capsys):
    assert warmup(COMMAND) == 0
    moved = Path(shutil.move(folder, tmp_path / "shipped"))
    monkeypatch.setenv("SAILFIN_CACHE_DIR", str(moved))
    assert not missing()
    cut, flipped, *_ = (cache.path_of(variant, 75) for variant in kernels())
    cut.write_bytes(cut.read_bytes()[:100])
    flipped.write_bytes(flipped.read_bytes()[:-1] + b"\xff")
    assert len(missing()) == 2
    assert warmup(COMMAND) == 0 and not missing()
    assert "2 of them new" in capsys.readouterr().err


@pytest.mark.compiles
def test_builds_may_be_killed_run_at_once_and_lack_a_c_compiler(tmp_path):
    environment = os.environ | {"TRITON_CACHE_DIR": str(tmp_path / "triton"), "PATH": "", "CC": "/nowhere"}

    def start():
        return subprocess.Popen([sys.executable, "-m", "sailfin", *COMMAND], env=environment)

    killed = start()
    while killed.poll() is None and not any((tmp_path / "triton").glob("*/*")):
        time.sleep(0.01)
    killed.kill()
    assert killed.wait() != 0 and missing()
    assert [process.wait(300) for process in (start(), start())] == [0, 0]
    assert not missing()


@pytest.mark.compiles
def test_a_cache_that_cannot_be_written_fails_warmup_but_no_call(folder, capsys):
    folder.write_text("a file, not a folder")
    assert cache.binary_of(missing()[0], 75).image
    assert warmup(COMMAND) == 1 and str(folder) in capsys.readouterr().err


def test_bad_options_name_their_cause(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert warmup(COMMAND[:2]) == 1 and "--arch 90" in capsys.readouterr().err
    assert warmup([*COMMAND, "--arch", "9"]) == 1 and "--arch must be one of" in capsys.readouterr().err
    assert warmup([*COMMAND, "--dtype", "int8"]) == 1 and "--dtype must be" in capsys.readouterr().err


@pytest.mark.gpu
@pytest.mark.parametrize("sample", ["awq-gemm-4bit-g128", "gptq-4bit-qwen3moe"])
def test_nothing_compiles_afterwards(sample, monkeypatch, caplog):
    path = MODEL.parents[1] / sample / "model"
    assert warmup(["warmup", str(path), "--dtype", "float16"]) == 0
    monkeypatch.setattr(cache, "build", None)
    launch.load.cache_clear()
    forget_choices()
    model = sailfin.load(path, "cuda", torch.float16)
    for shape in ((1, 1), (1, 7), (3, 11), (40, 50)):
        assert model(torch.randint(256, shape, device="cuda")).logits.isfinite().all()
    for shape in ((1, 5), (12, 30)):
        prompt = torch.randint(256, shape, device="cuda")
        assert sailfin.optimize(model).generate(prompt, min_new_tokens=4, max_new_tokens=4).shape[1] == shape[1] + 4
    assert "slower" not in caplog.text
