"""`sailfin.optimize`: fused layers, and a `generate` whose steps are a few kernels in a CUDA graph."""

from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from ....errors import InputError
from ....kernels.glue import Spec
from .blocks import Plan, family_of, join_dense_layers
from .fusion import fuse
from .generation import Generate
from .joined import multiplying_layers

__all__ = ["compile_for_chat", "multiplying_layers", "optimize", "small_kernels"]


def optimize[Model: nn.Module](model: Model) -> Model:
    """Speeds up a transformers model, or a wrapper such as PEFT's, in place, and returns it.

    Layers keep their names and weights, and `generate` its options. Calling this again does no harm.
    """
    modules = model.modules() if isinstance(model, nn.Module) else ()
    root = next((module for module in modules if isinstance(module, PreTrainedModel)), None)
    if root is None:
        raise InputError(f"optimize takes a transformers model, not {type(model).__name__}; see sailfin.load")
    fuse(root)
    join_dense_layers(root)
    if root.can_generate() and "generate" not in vars(root):
        vars(root)["generate"] = Generate(root)
    return model


def small_kernels(model: nn.Module, dtype: torch.dtype) -> set[Spec]:
    """What an optimized model, now on any device, would run between its layers on a GPU."""
    family = family_of(model)
    plan = family and Plan(model, family, torch.device("cuda"), dtype)
    return plan.specs if plan and plan.supported else set()


def compile_for_chat(model: Any) -> None:
    """Compiles side by side the GPU kernels that the first calls would compile one after another."""
    if model.device.type != "cuda":
        return
    from ....kernels.cuda import glue, gpu, warmup

    specs = small_kernels(model, model.dtype) if isinstance(model.generate, Generate) else set()
    warmup.warm_model(model, model.dtype, glue.needed(specs, gpu.gpu_at(model.device.index)))
