"""Arguments that several commands take."""

from typing import Annotated

import typer

SCHEMES = "int1 to int8, fp8, mxfp8, mxfp4 or nvfp4"

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A folder, or a hub id such as owner/name[@branch].")]
Out = Annotated[str, typer.Argument(metavar="OUT", help="The folder to write.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace OUT if it is an earlier model folder.")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. [default: the GPU if there is one]")]
Dtype = Annotated[str | None, typer.Option(help="float16, bfloat16 or float32. [default: the model's own]")]
Quantize = Annotated[
    str | None, typer.Option(metavar="SCHEME", help=f"Quantize a dense model while loading: {SCHEMES}.")
]
Activations = Annotated[
    str | None,
    typer.Option(
        metavar="TYPE", help="Round each token's activations to fp8 or int8: faster on long prompts on a GPU."
    ),
]
GroupSize = Annotated[
    int | None, typer.Option(help="Inputs that share a scale; -1 for all of them. [default: the scheme's own]")
]
Symmetric = Annotated[
    bool | None,
    typer.Option("--symmetric/--zero-points", help="Integers without or with zero points. [default: the scheme's own]"),
]
SourceArch = Annotated[
    int | None, typer.Option(help="The GPU generation that an EETQ MODEL was packed for: 70, 75 or 80. [default: 80]")
]
