"""`sailfin.load`."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from transformers import PreTrainedModel

from ...checkpoint.folder import CONFIG
from ...checkpoint.progress import Progress
from ...checkpoint.reader import Checkpoint
from ...checkpoint.recipe import Recipe
from ...errors import CheckpointError, InputError
from ...kernels.segments import PLAIN, Mode
from ...weight import FLOAT_DTYPES
from .architecture import blaming, model_class, read_config, read_generation_config
from .attention import avoid_cudnn_attention
from .devices import Device, DeviceMap, chosen_device
from .placement import missing_weights
from .quantizer import Job


def load(
    path: str | os.PathLike[str] | Checkpoint,
    device: Device | None = None,
    dtype: torch.dtype | str | None = None,
    quantize: str | None = None,
    *,
    group_size: int | None = None,
    symmetric: bool | None = None,
    activations: str | None = None,
    batch_invariant: bool = False,
    separate_experts: bool = False,
    attn_implementation: str | None = None,
    device_map: Mapping[str, Device] | Device | None = None,
    max_memory: Mapping[int | str, int | str] | None = None,
    mesh: DeviceMesh | None = None,
    progress: Progress | None = None,
) -> PreTrainedModel:
    """A folder or hub id as a transformers model whose quantized layers are Sailfin's.

    `device` defaults to the GPU if there is one, and `dtype` to the model's own. `quantize` names a scheme for a dense
    checkpoint, which `group_size` and `symmetric` adjust; the output head then becomes int8. `activations` and
    `batch_invariant` are those of `Linear`. `separate_experts` gives each expert its own layers, which are slower but
    take adapters. `device_map` and `max_memory` spread the model over devices, as in transformers. With a `mesh`, this
    process packs only its shard of each layer. `progress` is called with the number of layers done and their total.
    """
    if device_map is None:
        device_map = chosen_device(getattr(mesh, "device_type", None) if device is None else device)
    elif device is not None or mesh is not None:
        raise InputError("device_map places the model, so it cannot be combined with a device or a mesh")
    devices, mode = DeviceMap.of(device_map, max_memory), Mode(None, activations, bool(batch_invariant))
    recipe = None if quantize is None else Recipe(quantize, group_size, symmetric)
    if recipe is None and (group_size, symmetric) != (None, None):
        raise InputError("a group size or symmetry applies only together with a scheme to quantize to")
    checkpoint = path if isinstance(path, Checkpoint) else Checkpoint(path)
    if recipe is not None:
        checkpoint.require_dense()
    elif not checkpoint and mode != PLAIN:
        raise InputError(f"activations and batch_invariant apply to quantized layers, and {checkpoint.folder} has none")
    config = read_config(checkpoint)
    # Only separate layers promise that a row's bits depend on no other row.
    stacks = not (separate_experts or batch_invariant)
    job = Job(recipe, progress, checkpoint=checkpoint, device_map=devices, mode=mode, stacks=stacks, mesh=mesh)
    options: dict[str, Any] = {} if attn_implementation is None else {"attn_implementation": attn_implementation}
    with blaming(checkpoint.folder / CONFIG):
        model, report = model_class(config).from_pretrained(
            None,
            config=config,
            generation_config=read_generation_config(checkpoint),
            state_dict=job.dense,
            quantization_config=job,
            dtype=_chosen_dtype(dtype, config.dtype or config.get_text_config().dtype, checkpoint),
            ignore_mismatched_sizes=True,  # to get their names
            output_loading_info=True,
            **options,
        )
    if report["missing_keys"]:
        raise missing_weights(checkpoint, sorted(report["missing_keys"]))
    for name, stored, described in report["mismatched_keys"]:
        raise CheckpointError(f"{name} has shape {tuple(stored)}, but {CONFIG} describes {tuple(described)}")
    model.hf_quantizer.fill(model)
    avoid_cudnn_attention(model)
    model.name_or_path = model.config.name_or_path = str(checkpoint.folder)
    return model


def _chosen_dtype(asked: torch.dtype | str | None, declared: Any, checkpoint: Checkpoint) -> torch.dtype:
    if asked in (None, "auto"):
        return declared if declared in FLOAT_DTYPES else checkpoint.dense_dtype()
    dtype = getattr(torch, asked, None) if isinstance(asked, str) else asked
    if dtype not in FLOAT_DTYPES:
        raise InputError(f"dtype must be float16, bfloat16 or float32, not {asked}")
    return dtype
