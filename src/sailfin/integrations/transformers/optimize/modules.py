"""Looking at modules, and borrowing their code, without changing them."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

# transformers leaves these hooks on for good. They act only in a call that asks for hidden states or attentions.
_IDLE_HOOKS = "transformers.utils.output_capturing"


class Override:
    """Takes the place of one method of one module, and is copied and pickled with it."""

    method = "forward"

    def __init__(self, module: Any) -> None:
        self.module = module

    @property
    def __wrapped__(self) -> Any:
        """The class's own method. `inspect.signature` finds it by this name."""
        return getattr(type(self.module), self.method).__get__(self.module)


def is_untouched(module: nn.Module) -> bool:
    """Whether nobody has hooked or patched the module, so that skipping its call goes unnoticed."""
    state = vars(module)
    if "forward" in state and not isinstance(state["forward"], Override):
        return False
    hooks = state["_forward_hooks"].values()
    if hooks and any(getattr(hook, "__module__", None) != _IDLE_HOOKS for hook in hooks):
        return False
    return not (state["_forward_pre_hooks"] or state["_backward_hooks"] or state["_backward_pre_hooks"])


def all_untouched(modules: Iterable[nn.Module]) -> bool:
    everywhere = torch.nn.modules.module
    return not (everywhere._global_forward_hooks or everywhere._global_forward_pre_hooks) and all(
        map(is_untouched, modules)
    )


def shadow(module: nn.Module, **attributes: Any) -> Any:
    """A module that shares everything with this one but these attributes, which may stand for children."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module), **attributes)
    return copy
