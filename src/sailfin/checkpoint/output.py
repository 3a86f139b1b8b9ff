"""Writing a model folder that appears whole or not at all."""

import glob
import logging
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from ..errors import CheckpointError
from .folder import CONFIG
from .schemas import SIDE_FILES
from .store import PICKLES

logger = logging.getLogger(__name__)

_WEIGHT_FILES = (*PICKLES, ".safetensors", ".index.json", ".gguf", ".onnx", ".onnx_data", ".h5", ".msgpack", ".ot")
# These describe the source's quantization, and would mislead a reader of the new folder.
_STALE_FILES = (CONFIG, *SIDE_FILES, "recipe.yaml", "measurement.json", "quant_log.csv")


@contextmanager
def staged_folder(out: str | os.PathLike[str], overwrite: bool, inputs: Iterable[Path]) -> Iterator[Path]:
    """A hidden folder to fill, which then becomes `out`. What a killed run left behind goes on the next run."""
    out = Path(os.path.expanduser(out)).resolve()
    _check_destination(out, overwrite, inputs)
    prefix = f".{out.name[:100]}.unfinished-"
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        for lock in out.parent.glob(f"{glob.escape(prefix)}*/lock"):
            with suppress(OSError), FileLock(lock, timeout=0):
                shutil.rmtree(lock.parent)
        with tempfile.TemporaryDirectory(prefix=prefix, dir=out.parent) as work, FileLock(Path(work, "lock")):
            new, old = Path(work, "new"), Path(work, "old")
            new.mkdir()
            yield new
            try:
                if overwrite and out.exists():
                    out.rename(old)
                new.rename(out)
            finally:
                if old.exists() and not out.exists():
                    old.rename(out)
    except OSError as error:
        raise CheckpointError(f"cannot write {out}: {error}") from error


def _check_destination(out: Path, overwrite: bool, inputs: Iterable[Path]) -> None:
    if not out.exists():
        return
    if any(path.resolve().is_relative_to(out) for path in inputs):
        raise CheckpointError(f"{out} holds the model that is being read; choose another folder")
    if not out.is_dir() or out.is_mount() or Path.cwd().is_relative_to(out):
        raise CheckpointError(f"{out} is a file, a mount point or the working directory; choose a new folder")
    entries = list(out.iterdir())
    if entries and not overwrite:
        raise CheckpointError(f"{out} exists and is not empty; pass --overwrite to replace it")
    if not (out / CONFIG).exists() and any(entry.is_dir() for entry in entries):
        raise CheckpointError(f"{out} holds other folders and no model, so even --overwrite leaves it alone")


def copy_side_files(source: Path, destination: Path) -> None:
    """The tokenizer, the licence and all else but weights, hidden files and other models."""
    for entry in sorted(source.iterdir()):
        if entry.name.startswith(".") or entry.name.endswith(_WEIGHT_FILES) or entry.name in _STALE_FILES:
            continue
        if entry.is_symlink() and not _is_model_file(entry):
            logger.warning("%s is a link to something outside the model, and is not copied", entry)
        elif entry.is_dir() and not entry.is_symlink():
            if not (entry / CONFIG).exists() and not destination.is_relative_to(entry.resolve()):
                (destination / entry.name).mkdir()
                copy_side_files(entry, destination / entry.name)
        elif entry.is_file():
            shutil.copyfile(entry, destination / entry.name)


def _is_model_file(link: Path) -> bool:
    """Links lead into the hub's cache or another model's folder; any other could put a private file in the output."""
    target = link.resolve()
    same_file = target.name == link.name and (target.parent / CONFIG).exists()
    return target.is_file() and (same_file or "blobs" in target.parts or target.is_relative_to(link.parent.resolve()))
