"""The disk cache."""

import os
import shutil
import subprocess
import sys

import numba

from sailfin.kernels.cpu import jit, vectors

SCRIPT = """
from installed import jit
def store(code, address):
    address.address().store(address)
print(jit.native(store).stats.cache_hits.total())
"""


def test_code_is_cached_when_the_package_folder_cannot_be_written(tmp_path):
    """On a copy of only the modules that compile, which spares the new processes importing torch."""
    (package := tmp_path / "installed").mkdir()
    for module in (jit, vectors):
        shutil.copy(module.__file__, package)
    (package / "__pycache__").touch()  # unlike permissions, this also stops root
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    environment |= {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path / "cache")}
    command = [sys.executable, "-c", SCRIPT]
    assert [int(subprocess.check_output(command, env=environment, cwd=tmp_path)) for _ in range(2)] == [0, 1]


def test_a_damaged_or_missing_cache_only_costs_a_compile(tmp_path, monkeypatch, caplog):
    def double(value):
        return 2 * value

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    jit._warn_once.cache_clear()
    assert jit.entry.__wrapped__(double)(4) == 8 and not caplog.text
    for index in tmp_path.rglob("*.nbi"):
        index.write_bytes(b"")
    assert jit.entry.__wrapped__(double)(5) == 10
    assert "disk cache failed" in caplog.text


def test_changed_sources_do_not_reuse_old_code(tmp_path, monkeypatch):
    monkeypatch.setattr(jit, "__file__", str(tmp_path / "jit.py"))
    stamps = set()
    for text in ("LANES = 8", "LANES = 16"):
        (tmp_path / "emitter.py").write_text(text)
        stamps.add(jit._source_stamp.__wrapped__())
    assert len(stamps) == 2
