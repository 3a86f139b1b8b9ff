"""`sailfin run`."""

import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from .options import Activations, Device, Dtype, GroupSize, Model, Quantize, Symmetric
from .terminal import progress_bar, quiet_libraries, say, say_notes, show

if TYPE_CHECKING:
    from ..integrations.transformers.conversation import Conversation


def run(
    model: Model,
    prompt: Annotated[str | None, typer.Option(help="Answer this and exit. Without it, chat line by line.")] = None,
    quantize: Quantize = None,
    group_size: GroupSize = None,
    symmetric: Symmetric = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text as it is, with no chat template.")] = False,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 512,
    temperature: Annotated[
        float | None, typer.Option(min=0, help="0 takes the likeliest token. [default: the model's own]")
    ] = None,
    seed: Annotated[int | None, typer.Option(min=0, max=2**63, help="Makes sampling repeatable.")] = None,
    device: Device = None,
    dtype: Dtype = None,
    activations: Activations = None,
    optimized: Annotated[
        bool, typer.Option("--optimize/--no-optimize", help="Fuse layers, and decode in a CUDA graph on a GPU.")
    ] = True,
) -> None:
    """Generate text with a model."""
    start = time.perf_counter()
    with progress_bar("starting"):
        import torch

        from ..checkpoint.reader import Checkpoint
        from ..integrations.transformers.conversation import Conversation, read_tokenizer
        from ..integrations.transformers.loading import load
        from ..integrations.transformers.optimize import compile_for_chat, optimize

    quiet_libraries()
    checkpoint = Checkpoint(model)
    with progress_bar("loading") as progress:
        tokenizer = read_tokenizer(checkpoint)
        options: dict = {"group_size": group_size, "symmetric": symmetric, "activations": activations}
        loaded = load(checkpoint, device, dtype, quantize, progress=progress, **options)
    conversation = Conversation(loaded, tokenizer, system, raw, max_new_tokens, temperature)
    if prompt is not None:
        conversation.encode(prompt)  # A prompt that is too long fails before the wait.
    with progress_bar("compiling"):
        if optimized:
            optimize(loaded)
        compile_for_chat(loaded)
        conversation.warm_up()
    say_notes()
    kind = quantize or checkpoint.format
    say(f"{model} ({kind}) is ready on {loaded.device} after {time.perf_counter() - start:.1f} s")

    torch.seed() if seed is None else torch.manual_seed(seed)
    for text in _lines() if prompt is None else [prompt]:
        _answer(conversation, text)


def _answer(conversation: "Conversation", text: str) -> None:
    timing = conversation.answer(text, lambda piece: show(piece, end=""))
    show("")
    speed = f"{timing.tokens_per_second:.1f} tokens/s" if timing.tokens > 1 else "too few for a speed in tokens/s"
    cut = "; stopped at the length limit" * timing.cut_short
    say(f"{timing.tokens} tokens, {speed}; first token after {timing.first_token_seconds:.2f} s{cut}")


def _lines() -> Iterator[str]:
    interactive = sys.stdin.isatty()
    if interactive:
        say("Type a message. Ctrl-D ends the chat.")
    while True:
        if interactive:
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.rstrip("\r\n")
