"""A model folder as a lazy mapping of quantized layers."""

import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping

import torch

from ..errors import CheckpointError
from ..weight import QuantizedWeight
from .folder import CONFIG, find_folder, naming, read_json
from .schemas import find_schema, schema_of
from .schemas.base import is_embedding
from .shapes import described_shape
from .store import TensorStore

logger = logging.getLogger(__name__)

# Parameters of activation and KV-cache quantization.
_ACTIVATION_PART = re.compile(r"(input|output|activation|[qkv]|kv|prob)_(global_scale|scale(_ub)?|zero_point)")
_QUANTIZED_PART = re.compile(r"q_?weight|qzeros|W_q|pre_quant_scale|weight_(packed|scale.*|zero_point)|.*_proj_blocks")
_DENSE_DTYPES = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float32}


class Checkpoint(Mapping[str, QuantizedWeight]):
    """Stored module name -> QuantizedWeight. Opening reads only the config and the files' headers.

    `path` is a folder, or a hub id such as `owner/name` or `owner/name@branch`. EETQ folders do not record the GPU
    generation that they were packed for: pass `eetq_arch=70` for one from a V100.
    """

    def __init__(self, path: str | os.PathLike[str], *, eetq_arch: int | None = None) -> None:
        self.folder = find_folder(path)
        self.config = read_json(self.folder / CONFIG)
        self.schema = find_schema(self.folder, self.config)
        if eetq_arch is not None:
            if self.schema.name != "eetq":
                raise CheckpointError(f"{self.folder} is not an EETQ checkpoint, so it takes no GPU generation")
            self.schema = schema_of(self.schema.settings | {"arch": eetq_arch})
        with naming(self.folder / CONFIG):
            stems = self.schema.file_stems
        self.tensors = TensorStore(self.folder, stems)
        if not self.schema.settings and any(name.endswith(".q_weight") for name in self.tensors):
            self.schema = schema_of({"quant_method": "exl2"})  # Its early releases wrote no settings.

        self.dense_names: list[str] = []  # for `read_dense`
        self.activation_names: list[str] = []  # tensors that only activation or KV-cache quantization would use
        self._parts: dict[str, dict[str, str]] = {}
        self._decoded_parts: dict[str, dict[str, str]] = {}
        self._sort_tensors()
        self._set_aside_dense_layers()
        for module in self._parts:
            if outputs := described_shape(self.config, module)[0]:
                self.schema.expect_outputs(module, outputs)
        if (self.folder / "adapter_config.json").exists():
            logger.warning("%s also holds a PEFT adapter, which is not applied", self.folder)
        if unapplied := " and ".join(self.schema.unapplied):
            logger.warning("the checkpoint's %s quantization is not applied: Sailfin quantizes only weights", unapplied)

    @property
    def format(self) -> str:
        return self.schema.name if self._parts else "dense"

    def decode(self, module: str, device: torch.device | str = "cpu") -> QuantizedWeight:
        """A layer, read and checked on `device`. Unlike indexing, this leaves its name out of any error."""
        return self.schema.read(module, self._gather(self._parts[module], device))

    def weight_name(self, module: str) -> str:
        """What a dense checkpoint calls this layer's weight. An expert stack is a parameter, not a module."""
        return f"{module}.weight" if self.schema.separator == "." else module

    def read_dense(self, name: str, copy: bool = False) -> torch.Tensor:
        """One of `dense_names`. Unless it is a `copy`, it may keep its file mapped."""
        if name not in self._decoded_parts:
            return self.tensors[name].clone() if copy else self.tensors[name]
        with naming(module := name.removesuffix(".weight")):
            return self.schema.read_dense(module, self._gather(self._decoded_parts[name]))

    def dense_shape(self, name: str) -> tuple[int, ...]:
        return self.tensors.stored[name].shape if name in self.tensors else tuple(self.read_dense(name).shape)

    def dense_dtype(self) -> torch.dtype:
        """The type of the largest dense tensor."""
        stored = (self.tensors.stored[name] for name in self.dense_names if name in self.tensors)
        floats = [tensor for tensor in stored if tensor.dtype in _DENSE_DTYPES]
        return _DENSE_DTYPES[max(floats, key=lambda tensor: tensor.nbytes).dtype] if floats else torch.float16

    def dense_layers(self, names: Iterable[str]) -> list[str]:
        """The modules that a config must list as left dense, if these tensors are: matrices, and a tied head."""
        matrices = [name for name in names if name.endswith(".weight") and name in self.tensors]
        modules = [name.removesuffix(".weight") for name in matrices if len(self.dense_shape(name)) == 2]
        return [module for module in dict.fromkeys([*modules, "lm_head"]) if not is_embedding(module)]

    def require_dense(self) -> None:
        if self._parts:
            raise CheckpointError(
                f"{self.folder} is already quantized ({self.format}); quantize the original model instead"
            )

    def part_dtypes(self, module: str) -> dict[str, torch.dtype]:
        """Of a layer's tensors, by short name."""
        return {part: self.tensors[name].dtype for part, name in self._parts[module].items()}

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

    def _gather(self, parts: dict[str, str], device: torch.device | str = "cpu") -> dict[str, torch.Tensor]:
        return {part: self.tensors[name].to(device) for part, name in parts.items()}

    def _set_aside_dense_layers(self) -> None:
        reason = None
        for module, parts in list(self._parts.items()):
            with naming(module):
                why = self.schema.why_dense(module, self._gather({"axis": parts["axis"]} if "axis" in parts else {}))
            if why:
                reason, self._decoded_parts[f"{module}.weight"] = why, self._parts.pop(module)
                self.dense_names += filter(None, (f"{module}.weight", parts.get("bias")))
        if reason:
            logger.warning("%s, so %d layers are decoded to dense weights", reason, len(self._decoded_parts))

    def _sort_tensors(self) -> None:
        schema = self.schema
        names = {name: name.rpartition(schema.separator)[::2] for name in sorted(self.tensors, key=_natural_order)}
        self._parts = {module: {} for module, part in names.values() if part in schema.marks}
        for name, (module, part) in names.items():
            last = name.rpartition(".")[2]
            if module in self._parts and (part in schema.marks or part in schema.others):
                self._parts[module][part] = name
            elif schema.may_quantize_activations and _ACTIVATION_PART.fullmatch(last):
                self.activation_names.append(name)
            elif module in self._parts:
                raise CheckpointError(f"{module}: the tensor `{part}` is no part of a {schema.name} layer")
            elif _is_quantized(last, self.tensors.stored[name].dtype):
                if not schema.settings:
                    raise CheckpointError(f"{name} is quantized, but {self.folder} lacks any quantization config")
                raise CheckpointError(f"{name} is quantized, but is no part of a whole {schema.name} layer")
            else:
                self.dense_names.append(name)


def _is_quantized(part: str, dtype: str) -> bool:
    """Such a tensor would be cast and used as if it were a dense weight. Masks and positions are integers too."""
    holds_codes = dtype not in _DENSE_DTYPES and (dtype.startswith("F") or part.endswith(("weight", "_proj")))
    return holds_codes or _QUANTIZED_PART.fullmatch(part) is not None


def _natural_order(name: str) -> list[tuple[int, str]]:
    """`layers.2` comes before `layers.10`."""
    return [(len(part), part) if part.isdigit() else (0, part) for part in name.split(".")]
