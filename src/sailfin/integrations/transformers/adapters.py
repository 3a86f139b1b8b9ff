"""Refusals of adapters that PEFT would accept and then not apply."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from ...errors import InputError
from ...nn.packed import PackedWeight


def refuse_strays(keys: Iterable[str]) -> None:
    """For stored tensors that lie inside a layer of experts and have no place there. Loaders would only warn."""
    for key in sorted(keys):
        raise InputError(
            f"{key} has no place in quantized experts. An adapter for dense experts must be merged into the dense "
            "model; one that was trained on a layer for each expert needs sailfin.load(..., separate_experts=True)"
        )


def guard_load_adapter(model: Any, experts: list[str]) -> None:
    """transformers' `load_adapter` has a loader of its own, which calls no module's hook."""
    if experts:
        model._load_pretrained_model = _CheckedLoader(tuple(f"{path}." for path in experts))


class _CheckedLoader:
    def __init__(self, prefixes: tuple[str, ...]) -> None:
        self._prefixes = prefixes

    def __call__(self, model: Any, *arguments: Any, **options: Any) -> Any:
        result = type(model)._load_pretrained_model(model, *arguments, **options)
        refuse_strays(key for key in result[0].unexpected_keys if key.startswith(self._prefixes))
        return result


def _refuse_full_training(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """PEFT would copy a quantized layer, find no parameters in it and train nothing. It offers no hook to say so."""
    is_copied = type(parent).__name__ == "ModulesToSaveWrapper" and name == "original_module"
    if is_copied and child is not None and any(isinstance(module, PackedWeight) for module in child.modules()):
        raise InputError("modules_to_save names a quantized layer, which cannot be trained: put it in target_modules")


nn.modules.module.register_module_module_registration_hook(_refuse_full_training)
