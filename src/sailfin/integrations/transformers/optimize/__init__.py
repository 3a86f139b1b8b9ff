"""`sailfin.optimize`: fused layers, and a `generate` whose steps are a few kernels in a CUDA graph."""

from typing import Any, TypeVar

import torch
from torch import nn
from transformers import PreTrainedModel

from ....errors import InputError
from ....gates import Gate
from ....kernels.glue import Spec
from ..architecture import model_class
from .blocks import Plan, family_of, join_dense_layers
from .fusion import GATE_UP, fuse, gate_of
from .generation import Generate

Model = TypeVar("Model", bound=nn.Module)


def optimize(model: Model) -> Model:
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


def additions(config: Any, dtype: torch.dtype) -> tuple[set[Gate], set[Spec]]:
    """The gates and the small kernels that `optimize` would give such a model on a GPU. This needs no weights."""
    with torch.device("meta"):
        model = model_class(config)._from_config(config, dtype=dtype).eval()
    gates = {gate_of(module) for module in model.modules() if module._modules.keys() >= set(GATE_UP)}
    plan = (family := family_of(model)) and Plan(model, family, torch.device("cuda"))
    return {gate for gate in gates if gate}, plan.specs if plan and plan.supported else set()
