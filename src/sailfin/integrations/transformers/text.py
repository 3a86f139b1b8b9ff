"""A text file as a stream of tokens, in memory that does not grow with the file."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import InputError
from .architecture import blaming

PIECE = 1 << 16  # characters
MARGIN = 1 << 10  # A token does not depend on text further away than this.


class Token(NamedTuple):
    id: int
    start: int  # in characters


def read_pieces(path: Path) -> Iterator[str]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            while piece := file.read(PIECE):
                if "\0" in piece:
                    raise InputError(f"{path} holds NUL bytes, so it is not plain text: save it as UTF-8")
                yield piece
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text ({error.reason}): save it as UTF-8") from error


def tokenize(pieces: Iterable[str], tokenizer: Any) -> Iterator[Token]:
    """The tokens of the joined pieces. Names of special tokens in the text are plain text."""
    text, origin, done = "", 0, 0  # `text` starts at `origin`, and tokens that start before `done` have been given
    for piece in itertools.chain(pieces, [""]):
        text += piece
        end = origin + len(text) + (-MARGIN if piece else 1)
        with blaming("the tokenizer"):
            encoded = tokenizer(
                text, add_special_tokens=False, split_special_tokens=True, return_offsets_mapping=True, verbose=False
            )
            spans = zip(encoded["input_ids"], encoded["offset_mapping"], strict=True)
        yield from (Token(token, origin + start) for token, (start, _) in spans if done <= origin + start < end)
        kept = text[-2 * MARGIN :]
        text, origin, done = kept, origin + len(text) - len(kept), end


def opening(tokenizer: Any) -> list[int]:
    """The token that this tokenizer starts every text with, if any."""
    with blaming("the tokenizer"):
        return [token for token in tokenizer("")["input_ids"][:1] if token == tokenizer.bos_token_id]
