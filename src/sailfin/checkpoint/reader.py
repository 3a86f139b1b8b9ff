"""A model folder as a lazy mapping of quantized layers."""

import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping

import torch

from ..errors import CheckpointError
from ..weight import QuantizedWeight
from .folder import CONFIG, find_folder, naming, read_json
from .schemas import find_schema
from .schemas.base import is_embedding
from .store import TensorStore

logger = logging.getLogger(__name__)

# Parameters of activation and KV-cache quantization.
_ACTIVATION_PART = re.compile(r"(input|output|activation|[qkv]|kv|prob)_(global_scale|scale(_ub)?|zero_point)")
_QUANTIZED_PART = re.compile(r"q_?weight|qzeros|W_q|pre_quant_scale|weight_(packed|scale.*|zero_point)|.*_proj_blocks")
_DENSE_DTYPES = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float32}


class Checkpoint(Mapping[str, QuantizedWeight]):
    """Stored module name -> QuantizedWeight. Opening reads only the config and the files' headers.

    `path` is a folder, or a hub id such as `owner/name` or `owner/name@branch`.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.folder = find_folder(path)
        self.config = read_json(self.folder / CONFIG)
        self.schema = find_schema(self.folder, self.config)
        self.tensors = TensorStore(self.folder, self.schema.file_stems)
        self.dense_names: list[str] = []  # tensors that are not quantized
        self.activation_names: list[str] = []  # tensors that only activation or KV-cache quantization would use
        self._parts: dict[str, dict[str, str]] = {}
        self._sort_tensors()
        if unapplied := self.schema.unapplied:
            logger.warning("%s quantization is declared but not applied: only weights are", " and ".join(unapplied))

    @property
    def format(self) -> str:
        return self.schema.name if self._parts else "dense"

    def decode(self, module: str, device: torch.device | str = "cpu") -> QuantizedWeight:
        """A layer, read and checked on `device`. Unlike indexing, this leaves its name out of any error."""
        tensors = {part: self.tensors[name].to(device) for part, name in self._parts[module].items()}
        return self.schema.read(module, tensors)

    def weight_name(self, module: str) -> str:
        """What a dense checkpoint calls this layer's weight. An expert stack is a parameter, not a module."""
        return f"{module}.weight" if self.schema.separator == "." else module

    def read_dense(self, name: str, copy: bool = False) -> torch.Tensor:
        return self.tensors[name].clone() if copy else self.tensors[name]

    def dense_shape(self, name: str) -> tuple[int, ...]:
        return self.tensors.stored[name].shape

    def dense_dtype(self) -> torch.dtype:
        """The type of the largest dense tensor."""
        floats = [stored for name in self.dense_names if (stored := self.tensors.stored[name]).dtype in _DENSE_DTYPES]
        return _DENSE_DTYPES[max(floats, key=lambda stored: stored.nbytes).dtype] if floats else torch.float16

    def dense_layers(self, names: Iterable[str]) -> list[str]:
        """The modules that a config must list as left dense, if these tensors are: matrices, and a tied head."""
        matrices = [name for name in names if name.endswith(".weight") and name in self.tensors]
        modules = [name.removesuffix(".weight") for name in matrices if len(self.dense_shape(name)) == 2]
        return [module for module in dict.fromkeys([*modules, "lm_head"]) if not is_embedding(module)]

    def require_dense(self) -> None:
        if self._parts:
            raise CheckpointError(
                f"{self.folder} is already quantized, as {self.format}; quantize the original model, or convert this one"
            )

    def stored_bytes(self, module: str) -> int:
        return sum(self.tensors.stored[name].nbytes for name in self._parts[module].values())

    def __getitem__(self, module: str) -> QuantizedWeight:
        with naming(module):
            return self.decode(module)

    def __contains__(self, module: object) -> bool:
        return module in self._parts

    def __iter__(self) -> Iterator[str]:
        return iter(self._parts)

    def __len__(self) -> int:
        return len(self._parts)

    def __repr__(self) -> str:
        return f"Checkpoint({str(self.folder)!r}, format={self.format!r}, layers={len(self)})"

    def _sort_tensors(self) -> None:
        schema = self.schema
        names = {name: name.rpartition(schema.separator)[::2] for name in sorted(self.tensors, key=_natural_order)}
        self._parts = {module: {} for module, part in names.values() if part in schema.marks}
        for name, (module, part) in names.items():
            last = name.rpartition(".")[2]
            if module in self._parts and (part in schema.marks or part in schema.others):
                self._parts[module][part] = name
            elif _ACTIVATION_PART.fullmatch(last):
                self.activation_names.append(name)
            elif module in self._parts:
                raise CheckpointError(f"{module}: the tensor `{part}` is no part of a {schema.name} layer")
            elif _QUANTIZED_PART.fullmatch(last) or (
                last == "weight" and self.tensors.stored[name].dtype not in _DENSE_DTYPES
            ):
                kind = f"a whole {schema.name} layer" if schema.settings else "any quantization config"
                raise CheckpointError(f"{name} is quantized, but {self.folder} lacks {kind} for it")
            else:
                self.dense_names.append(name)


def _natural_order(name: str) -> list[tuple[int, str]]:
    """`layers.2` comes before `layers.10`."""
    return [(len(part), part) if part.isdigit() else (0, part) for part in name.split(".")]
