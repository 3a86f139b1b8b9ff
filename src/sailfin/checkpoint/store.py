"""The tensors of a folder's safetensors files, read one at a time."""

import glob
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from ..errors import CheckpointError
from .folder import read_json

MAX_SIDE = 1 << 32
MAX_ELEMENTS = 1 << 35
PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
# Pages of a mapped file count as the process's memory until the mapping goes.
_REMAP_BYTES = 32 << 20
_SHARD = re.compile(r"(.*)-(\d+)-of-(\d{1,5})\.safetensors")


@dataclass(frozen=True)
class Stored:
    file: Path
    dtype: str  # as safetensors names it: "F16", "I32", "F8_E4M3"
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        width = re.search(r"\d+", self.dtype)
        return math.prod(self.shape) * (int(width[0]) if width else 8) // 8


class TensorStore(Mapping[str, torch.Tensor]):
    """Tensors are private views of the files: changing one changes no file. `stems` are the likely file names."""

    def __init__(self, folder: Path, stems: Sequence[str]) -> None:
        self.stored: dict[str, Stored] = {}
        self._handles: dict[Path, Any] = {}
        self._mapped_bytes = 0
        files, index = _weight_files(folder, stems)
        for file in files:
            self._add(file, index)
        # Mapping a file again parses its header again, which must stay a small part of the work.
        self._remap_bytes = max(_REMAP_BYTES, 8192 * len(self.stored) // len(files))
        for name, file in index.items():
            if name not in self.stored:
                raise CheckpointError(f"{file} lacks {name}, which the index places there")

    def __getitem__(self, name: str) -> torch.Tensor:
        stored = self.stored[name]
        if self._mapped_bytes > self._remap_bytes:
            self._handles, self._mapped_bytes = {}, 0
        self._mapped_bytes += stored.nbytes
        handle = self._handles.get(stored.file) or self._handles.setdefault(stored.file, _open(stored.file))
        try:
            return handle.get_tensor(name)
        except (SafetensorError, RuntimeError) as error:
            raise CheckpointError(f"{stored.file}: cannot read {name}: {error}") from error

    def __contains__(self, name: object) -> bool:
        return name in self.stored

    def __iter__(self) -> Iterator[str]:
        return iter(self.stored)

    def __len__(self) -> int:
        return len(self.stored)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_handles": {}}

    def _add(self, file: Path, index: Mapping[str, Path]) -> None:
        handle = _open(file)
        for name in handle.keys():  # noqa: SIM118 (a handle is not iterable)
            if index.get(name, file) != file:
                continue
            if name in self.stored:
                raise CheckpointError(f"{name} is in both {self.stored[name].file} and {file}")
            view = handle.get_slice(name)
            shape = tuple(view.get_shape())
            if max(shape, default=0) > MAX_SIDE or math.prod(shape) > MAX_ELEMENTS:
                raise CheckpointError(f"{file}: {name} has shape {shape}; the limit is 2^32 a side and 2^35 in all")
            self.stored[name] = Stored(file, view.get_dtype(), shape)


def _open(file: Path) -> Any:
    if not file.is_file():
        raise CheckpointError(f"{file} is missing")
    try:
        return safe_open(file, framework="pt")
    except (SafetensorError, OSError, RuntimeError) as error:
        raise CheckpointError(f"{file} is truncated, damaged or not downloaded in full: {error}") from error


def _weight_files(folder: Path, stems: Sequence[str]) -> tuple[list[Path], dict[str, Path]]:
    """The files that hold the model, and the file of each tensor if there is an index."""
    for stem in (*map(glob.escape, stems), "[!.]*"):
        if whole := sorted(folder.glob(f"{stem}.safetensors")):
            return _with_all_shards(whole), {}
        if index_file := next(folder.glob(f"{stem}.safetensors.index.json"), None):
            index = _read_index(index_file)
            return sorted(set(index.values())), index
        if shards := sorted(folder.glob(f"{stem}-*-of-*.safetensors")):
            return _with_all_shards(shards), {}
    if pickles := sorted(file.name for file in folder.iterdir() if file.suffix in PICKLES):
        raise CheckpointError(
            f"{folder} has its weights only as a pickle ({pickles[0]}), which can run code; "
            "Sailfin reads safetensors files only"
        )
    raise CheckpointError(f"{folder} has no safetensors file; Sailfin reads no other kind, such as pickles or GGUF")


def _with_all_shards(files: list[Path]) -> list[Path]:
    """Without an index, only the numbers in the names show that a shard is missing."""
    series = {(match[1], len(match[2]), match[3]) for file in files if (match := _SHARD.fullmatch(file.name))}
    for stem, digits, count in series:
        first = 0 if files[0].with_name(f"{stem}-{0:0{digits}}-of-{count}.safetensors") in files else 1
        for number in range(first, int(count) + first):
            if not (shard := files[0].with_name(f"{stem}-{number:0{digits}}-of-{count}.safetensors")).is_file():
                raise CheckpointError(f"{shard} is missing")
    return files


def _read_index(path: Path) -> dict[str, Path]:
    weight_map = read_json(path).get("weight_map")
    if not weight_map or not isinstance(weight_map, dict) or not all(isinstance(f, str) for f in weight_map.values()):
        raise CheckpointError(f"{path}: weight_map must map tensor names to file names")
    files = {name: path.parent / name for name in set(weight_map.values())}
    for name in files:
        if PurePath(name).anchor or ".." in PurePath(name).parts:
            raise CheckpointError(f"{path} points outside the folder, to {name}")
    return {tensor: files[name] for tensor, name in weight_map.items()}
