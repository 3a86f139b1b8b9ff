"""Writing safetensors files a tensor at a time. The library can only write a file that is wholly in memory."""

import json
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import BinaryIO, Self

import torch

from ..bits import reinterpret, round_up
from ..errors import ConversionError
from .folder import write_json

SHARD_BYTES = 5_000_000_000
MAX_HEADER_BYTES = 1 << 20
_CHUNK_BYTES = 32 << 20
_ALIGNMENT = 16
_DTYPES = {
    torch.bool: "BOOL",
    torch.bfloat16: "BF16",
    torch.complex64: "C64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.float8_e8m0fnu: "F8_E8M0",
    **{getattr(torch, f"float{bits}"): f"F{bits}" for bits in (16, 32, 64)},
    **{
        getattr(torch, f"{kind}{bits}"): f"{kind[0].upper()}{bits}"
        for kind in ("int", "uint")
        for bits in (8, 16, 32, 64)
    },
}


class ShardWriter:
    """Files under the names, and with the index, that transformers uses.

    Each starts with room for its header, which is filled in last and padded with spaces, as the format allows.
    `header_bytes` is a guess at the room that all tensors need: a full header just ends a file early.
    """

    def __init__(self, folder: Path, header_bytes: int) -> None:
        self.total_bytes = 0
        self._folder = folder
        self._room = round_up(min(header_bytes, MAX_HEADER_BYTES), _ALIGNMENT)
        self._names: list[list[str]] = []
        self._file: BinaryIO | None = None
        self._header: dict[str, object] = {}
        self._held: dict[str, torch.Tensor] = {}
        self._start = self._offset = self._header_left = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._file is not None:
            self._file.close()

    def add(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """These stay together in one file."""
        self._make_room(tensors)
        for name, tensor in tensors.items():
            # The format allows no gaps, so a tensor that would misalign the next ones waits for the end.
            if tensor.nbytes % _ALIGNMENT:
                self._held[name] = tensor.clone()
            else:
                self._write(name, tensor, [_octets(tensor)])

    def copy(self, name: str, read: Callable[[], torch.Tensor]) -> None:
        """A view of another file. It is read anew for each chunk, so that the pages already copied can go."""
        tensor = read()
        if tensor.nbytes % _ALIGNMENT:
            return self.add({name: tensor})
        self._make_room({name: tensor})
        chunks = (_octets(read())[start : start + _CHUNK_BYTES] for start in range(0, tensor.nbytes, _CHUNK_BYTES))
        return self._write(name, tensor, chunks)

    def finish(self) -> None:
        self._end_file()
        count = len(self._names)
        weight_map: dict[str, str] = {}
        for number, names in enumerate(self._names, 1):
            file = f"model-{number:05}-of-{count:05}.safetensors" if count > 1 else "model.safetensors"
            (self._folder / f"{number}.shard").rename(self._folder / file)
            weight_map |= dict.fromkeys(names, file)
        if count > 1:
            index = {"metadata": {"total_size": self.total_bytes}, "weight_map": weight_map}
            write_json(self._folder / "model.safetensors.index.json", index)

    def _make_room(self, tensors: Mapping[str, torch.Tensor]) -> None:
        size = sum(tensor.nbytes for tensor in tensors.values())
        entries = sum(len(_json({name: _entry(name, tensor, 10**12)})) for name, tensor in tensors.items())
        if self._file is not None and (self._offset + size > SHARD_BYTES or entries > self._header_left):
            self._end_file()
        if self._file is None:
            self._header, self._held = {"__metadata__": {"format": "pt"}}, {}
            self._header_left = max(self._room, round_up(entries, _ALIGNMENT))
            self._start, self._offset = 4 * _ALIGNMENT + self._header_left, 0
            self._names.append([])
            self._file = (self._folder / f"{len(self._names)}.shard").open("wb")
            self._file.seek(self._start)
        self._names[-1] += tensors
        self._header_left -= entries
        self.total_bytes += size

    def _write(self, name: str, tensor: torch.Tensor, chunks: Iterable[torch.Tensor]) -> None:
        assert self._file is not None
        self._header[name] = _entry(name, tensor, self._offset)
        self._offset += tensor.nbytes
        for chunk in chunks:
            self._file.write(chunk.numpy().data)

    def _end_file(self) -> None:
        if self._file is None:
            return
        for name, tensor in sorted(self._held.items(), key=lambda item: -item[1].element_size()):
            self._write(name, tensor, [_octets(tensor)])
        self._file.seek(0)
        self._file.write((self._start - 8).to_bytes(8, "little") + _json(self._header).ljust(self._start - 8))
        self._file.close()
        self._file = None


def _entry(name: str, tensor: torch.Tensor, offset: int) -> dict[str, object]:
    if tensor.dtype not in _DTYPES:
        raise ConversionError(f"{name} is {tensor.dtype}, which Sailfin does not write")
    return {"dtype": _DTYPES[tensor.dtype], "shape": tensor.shape, "data_offsets": [offset, offset + tensor.nbytes]}


def _json(content: object) -> bytes:
    return json.dumps(content, separators=(",", ":")).encode()


def _octets(tensor: torch.Tensor) -> torch.Tensor:
    return reinterpret(tensor.reshape(-1), torch.uint8)
