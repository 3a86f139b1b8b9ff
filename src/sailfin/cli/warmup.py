"""`sailfin warmup`."""

import time
import weakref
from typing import Annotated

import typer

from ..errors import InputError, KernelError, last_line
from .options import Activations, GroupSize, Model, Quantize, Symmetric
from .terminal import progress_bar, quiet_libraries, say, say_notes

# The compiler answers any other number with pages of PTX, or by ending the process.
CAPABILITIES = (70, 75, 80, 86, 87, 89, 90, 100, 103, 110, 120, 121)


def warmup(
    model: Model,
    arch: Annotated[
        list[int] | None,
        typer.Option(help="An NVIDIA compute capability, such as 90; may repeat. [default: this machine's]"),
    ] = None,
    dtype: Annotated[
        list[str] | None, typer.Option(help="Of activations; may repeat. [default: float16 and bfloat16]")
    ] = None,
    quantize: Quantize = None,
    group_size: GroupSize = None,
    symmetric: Symmetric = None,
    activations: Activations = None,
) -> None:
    """Compile a model's GPU kernels into the cache folder, with or without a GPU."""
    start = time.perf_counter()
    import torch

    from ..integrations.transformers.loading import load
    from ..integrations.transformers.optimize import multiplying_layers, optimize, small_kernels
    from ..kernels.cuda import cache, glue
    from ..kernels.cuda.gpu import Gpu, gpu_at
    from ..kernels.cuda.warmup import compile_all, layout_of, needed
    from ..weight import FLOAT_DTYPES

    dtypes: list = [getattr(torch, name, None) for name in dtype or ("float16", "bfloat16")]
    if any(found not in FLOAT_DTYPES for found in dtypes):
        raise InputError(f"--dtype must be float16, bfloat16 or float32, not {' and '.join(dtype or ())}")
    for unknown in set(arch or ()) - set(CAPABILITIES):
        raise InputError(f"--arch must be one of {', '.join(map(str, CAPABILITIES))}, not {unknown}")
    capabilities = set(arch or (gpu_at(index).capability for index in range(torch.cuda.device_count()))) - {0}
    if not capabilities:
        raise InputError("there is no NVIDIA GPU here: name the one to compile for, as in --arch 90")

    quiet_libraries()
    with progress_bar("loading") as progress:
        options: dict = {"group_size": group_size, "symmetric": symmetric, "activations": activations}
        loaded = load(model, "cpu", None, quantize, progress=progress, **options)
    with progress_bar("reading"):
        layouts, seen = set(), weakref.WeakSet[torch.nn.Module]()
        for prepare in (lambda model: model, optimize):
            for layer in (layer for layer in multiplying_layers(prepare(loaded).modules()) if layer not in seen):
                seen.add(layer)
                layouts.add(layout_of(layer.export(), layer.mode))
    if not layouts:
        raise InputError(
            f"{model} has no quantized layers: name the scheme that it will run with, as in --quantize int4"
        )
    for capability in sorted(capabilities):
        gpu, variants = Gpu(capability), set()
        for each in dtypes:
            variants |= needed(layouts, each, gpu) | glue.needed(small_kernels(loaded, each), gpu)
        with progress_bar(f"compiling for sm{capability}") as progress:
            try:
                compiled = compile_all(variants, capability, progress)
            except OSError:
                raise
            except Exception as error:
                raise KernelError(f"cannot compile for sm{capability}: {last_line(error)}") from error
        say_notes()
        say(f"sm{capability}: {len(variants)} kernels in {cache.folder()}, {compiled} of them new")
    say(f"done after {time.perf_counter() - start:.1f} s")
