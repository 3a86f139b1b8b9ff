"""`sailfin convert` and `sailfin quantize`."""

import math
from typing import TYPE_CHECKING, Annotated

import typer

from .options import SCHEMES, GroupSize, Model, Out, Overwrite, SourceArch, Symmetric
from .terminal import in_units, progress_bar, quiet_libraries, say, show

if TYPE_CHECKING:
    from ..checkpoint.convert import Written

_TARGETS = "gptq, gptq_v2, awq, compressed-tensors, marlin_legacy, eetq, exl2 or dense"
To = Annotated[str, typer.Option(metavar="FORMAT", help=f"{_TARGETS}.")]
Arch = Annotated[int | None, typer.Option(help="The GPU generation to pack eetq for: 70, 75 or 80. [default: 80]")]


def convert(
    model: Model,
    out: Out,
    to: To,
    lossy: Annotated[bool, typer.Option("--lossy", help="Let weights change if they must, and say how much.")] = False,
    overwrite: Overwrite = False,
    arch: Arch = None,
    source_arch: SourceArch = None,
) -> None:
    """Write a quantized model in another format, changing no weight."""
    from ..checkpoint import convert as conversion
    from ..checkpoint.reader import Checkpoint

    target = conversion.find_target(to, arch)
    checkpoint = Checkpoint(model, eetq_arch=source_arch)
    with progress_bar("converting") as progress:
        written = conversion.convert(checkpoint, out, target, lossy, overwrite, progress)
    _report(written, out, to)
    losses = written.losses
    if not losses.errors:
        show("The conversion is exact.")
        return
    worst = max(losses.errors, key=losses.errors.__getitem__)
    show(f"Lossy: {len(losses.errors)} layers changed, of which {len(losses.requantized)} were quantized again.")
    show(f"Their relative error is {losses.overall:.2e}; the largest is {losses.errors[worst]:.2e}, in {worst}.")


def quantize(
    model: Model,
    out: Out,
    scheme: Annotated[str, typer.Option(metavar="SCHEME", help=f"{SCHEMES}.")] = "int4",
    to: To = "compressed-tensors",
    group_size: GroupSize = None,
    symmetric: Symmetric = None,
    dense_head: Annotated[bool, typer.Option("--dense-head", help="Leave the output head dense, not int8.")] = False,
    overwrite: Overwrite = False,
    arch: Arch = None,
) -> None:
    """Quantize a dense model by rounding to nearest."""
    from ..checkpoint.convert import find_target, write_quantized
    from ..checkpoint.reader import Checkpoint
    from ..checkpoint.recipe import Recipe

    target, recipe = find_target(to, arch), Recipe(scheme, group_size, symmetric)
    checkpoint = Checkpoint(model)
    checkpoint.require_dense()
    with progress_bar("quantizing") as progress:
        from ..integrations.transformers.placement import linear_layers

        quiet_libraries()
        places = linear_layers(checkpoint)
        matrices = {
            place.module: place.dense
            for place in places
            if place.dense and len(place.shape) == 2 and not (dense_head and place.dense.is_head)
        }
        written = write_quantized(checkpoint, out, matrices, recipe, target, overwrite, progress)
    if stacked := sum(math.prod(place.shape) for place in places if len(place.shape) == 3):
        say(f"note: {stacked:,} weights stay dense, since {to} folders have no place for a stack of experts")
    _report(written, out, f"{scheme} in {to}")


def _report(written: "Written", out: str, format: str) -> None:
    show(f"Wrote {out}: {written.layers} layers as {format}, {in_units(written.total_bytes)} of tensors.")
