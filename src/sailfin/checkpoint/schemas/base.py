"""What every family of checkpoints says: which tensors form a layer, and how the config describes them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import torch

from ...errors import CheckpointError, ConversionError
from ...formats import Plan
from ...weight import QuantizedWeight

Tensors = dict[str, torch.Tensor]
Settings = dict[str, Any]

_REQUIRED: Any = object()
_KINDS = {int: "a whole number", bool: "true or false", str: "text", dict: "an object", list: "a list"}


class Schema:
    """A dense checkpoint, and the base of the quantized ones."""

    name = "dense"
    marks: ClassVar[frozenset[str]] = frozenset()  # a module that has one of these tensors is quantized
    others: ClassVar[frozenset[str]] = frozenset({"bias"})  # its remaining tensors
    separator = "."
    may_quantize_activations = False

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    @property
    def file_stems(self) -> list[str]:
        # ExLlama's output often lies beside the original model's index.
        return ["output", "model"]

    @property
    def unapplied(self) -> list[str]:
        """Quantization that is declared for something other than weights."""
        return []

    def read(self, module: str, tensors: Tensors) -> QuantizedWeight:
        raise NotImplementedError

    def write(self, module: str, weight: QuantizedWeight) -> Tensors:
        """The inverse of `read`, under the same settings."""
        raise NotImplementedError

    def expect_outputs(self, module: str, outputs: int) -> None:
        """Tell a layout that pads its outputs, and does not record their number, how many a layer has."""

    def why_dense(self, module: str, tensors: Tensors) -> str | None:
        """The reason, if only `read_dense` can read this layer."""
        return None

    def read_dense(self, module: str, tensors: Tensors) -> torch.Tensor:
        raise NotImplementedError

    def settings_to_save(self) -> Settings:
        """The settings as config.json spells them, for tensors that `write` made."""
        return self.settings


class Target:
    """A kind of folder that models can be converted to."""

    name: str
    quantizes_head = True
    quantizes_embeddings = False
    has_one_group_size = False
    side_file: str | None = None  # repeats the settings, for tools that look only there
    defaults: ClassVar[Settings] = {}  # for `quantize`, where the schemes' own would not fit

    def plan(self, weight: QuantizedWeight, lossy: bool, group_size: int | None) -> Plan:
        """`group_size` is the whole model's, if the target has only one and that is known yet."""
        raise NotImplementedError

    def nearest(self, bits: int, group_size: int | None) -> Settings:
        """Arguments of `quantize` for a layer that this target cannot hold even with rounded scales."""
        raise ConversionError(f"{self.name} is written only where the codes fit it")

    def traits(self, plan: Plan) -> Settings:
        """What the config has to say about a layer."""
        return plan.options

    def describe(self, layers: Mapping[str, Settings], dense: Sequence[str]) -> Settings:
        """The `quantization_config`, from each layer's traits and the names of the linear layers left dense."""
        raise NotImplementedError


def setting[T](settings: Mapping[str, Any], kind: type[T], *spellings: str, default: Any = _REQUIRED) -> T:
    """The first of a key's spellings that is there and not null."""
    for key in spellings:
        if (value := settings.get(key)) is None:
            continue
        if (kind is int and isinstance(value, float) and value.is_integer()) or (kind is bool and value in (0, 1)):
            value = kind(value)  # type: ignore[call-arg]
        if type(value) is not kind:
            raise CheckpointError(f"`{key}` must be {_KINDS[kind]}, not {value!r:.60}")
        return value
    if default is _REQUIRED:
        raise CheckpointError(f"the quantization config lacks `{spellings[0]}`")
    return default


def choice(settings: Mapping[str, Any], known: Iterable[str], *spellings: str, default: Any = _REQUIRED) -> str:
    """A setting that names one of the `known` layouts, in any case."""
    value = setting(settings, str, *spellings, default=default)
    if value.lower() not in known:
        key = next(key for key in spellings if settings.get(key) == value)
        raise CheckpointError(f"`{key}: {value}` is not supported; Sailfin reads {', '.join(known)}")
    return value.lower()


def refuse_if_set(settings: Mapping[str, Any], *keys: str) -> None:
    for key in keys:
        if settings.get(key):
            raise CheckpointError(f"`{key}` changes what the layers compute, and is not supported")


def grouped(layers: Mapping[str, Settings]) -> list[tuple[Settings, list[str]]]:
    """The layers that have the same traits, commonest first."""
    groups = defaultdict(list)
    for module, traits in layers.items():
        groups[repr(traits)].append(module)
    return [(layers[modules[0]], modules) for modules in sorted(groups.values(), key=len, reverse=True)]


def widest_bits(weight: QuantizedWeight) -> int:
    return max(run.scalar.bits for run in weight.runs)


def renamed(tensors: Tensors, names: Mapping[str, str]) -> Tensors:
    return {names.get(name, name): tensor for name, tensor in tensors.items()}


def is_head(module: str) -> bool:
    return module.rpartition(".")[2] in ("lm_head", "embed_out") or module == "output"


def is_embedding(module: str) -> bool:
    last = module.rpartition(".")[2]
    return not is_head(module) and ("embed" in last or last in ("wte", "wpe", "shared"))
