"""`sailfin eval`."""

import itertools
import json
from pathlib import Path
from typing import Annotated

import typer

from ..errors import InputError
from .options import Activations, Device, Dtype, GroupSize, Model, Quantize, Symmetric
from .terminal import progress_bar, quiet_libraries, show

_LINES = {
    "tokens": "tokens scored:         {:,}",
    "context": "context:               {:,}",
    "perplexity": "perplexity:            {:.3f}",
    "reference_perplexity": "reference perplexity:  {:.3f}",
    "kl_divergence": "KL divergence:         {:.5f}",
    "same_top_token": "same top token:        {:.1%}",
}


def evaluate(
    model: Model,
    text: Annotated[Path, typer.Option(metavar="FILE", help="The text to predict, in UTF-8.")],
    against: Annotated[
        str | None, typer.Option(metavar="MODEL", help="A reference model, loaded as it is stored.")
    ] = None,
    quantize: Quantize = None,
    group_size: GroupSize = None,
    symmetric: Symmetric = None,
    activations: Activations = None,
    context: Annotated[
        int | None, typer.Option(min=2, help="Tokens in a window. [default: 2048, or the model's limit if lower]")
    ] = None,
    max_tokens: Annotated[
        int | None, typer.Option(min=2, max=2**62, help="Read only this many tokens of the text.")
    ] = None,
    device: Device = None,
    dtype: Dtype = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Measure perplexity, and KL divergence from another model."""
    with progress_bar("starting"):
        from ..checkpoint.reader import Checkpoint
        from ..integrations.transformers.conversation import read_tokenizer
        from ..integrations.transformers.loading import load
        from ..integrations.transformers.scoring import Scorer
        from ..integrations.transformers.text import opening, read_pieces, tokenize
        from ..kernels.eight_bit import FEWEST_ROWS

    quiet_libraries()
    # A bad file fails before the wait. A pipe can be read only once.
    length = None if text.is_fifo() or text.is_char_device() else sum(map(len, read_pieces(text)))
    if length == 0:
        raise InputError(f"{text} is empty")
    checkpoint, other = Checkpoint(model), None if against is None else Checkpoint(against)
    with progress_bar("loading") as progress:
        tokenizer = read_tokenizer(checkpoint)
        if other is not None and read_tokenizer(other).get_vocab() != tokenizer.get_vocab():
            raise InputError(f"{model} and {against} have different vocabularies, so they cannot be compared")
        loaded = load(
            checkpoint,
            device,
            dtype,
            quantize,
            group_size=group_size,
            symmetric=symmetric,
            activations=activations,
            progress=progress,
        )
        scorer = Scorer(loaded, None if other is None else load(other, device, dtype, progress=progress), context)

    tokens, start = itertools.islice(tokenize(read_pieces(text), tokenizer), max_tokens), opening(tokenizer)
    with progress_bar("scoring") as progress:
        count = 0
        while window := list(itertools.islice(tokens, scorer.context - len(start))):
            if activations and not count and len(start) + len(window) <= FEWEST_ROWS:
                raise InputError(f"--activations applies only to windows of more than {FEWEST_ROWS} tokens")
            scorer.add(start + [token.id for token in window])
            count += len(window)
            if max_tokens:
                progress(count, max_tokens)
            elif length:
                progress(window[-1].start, length)
    figures = scorer.summary()
    show(json.dumps(figures, indent=2) if as_json else "\n".join(_LINES[k].format(v) for k, v in figures.items()))
