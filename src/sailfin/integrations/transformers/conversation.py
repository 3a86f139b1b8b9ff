"""Turns of text with a model, streamed and timed."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoTokenizer, DynamicCache, TextStreamer

from ...checkpoint.reader import Checkpoint
from ...errors import CheckpointError, InputError
from .architecture import blaming, read_config

_VOCABULARIES = ("tokenizer.json", "tekken.json", "vocab.*", "*.model", "*.tiktoken")


def read_tokenizer(checkpoint: Checkpoint) -> Any:
    folder = checkpoint.folder
    # Given no file, transformers would make up a tokenizer with an empty vocabulary.
    if not any(any(folder.glob(pattern)) for pattern in _VOCABULARIES):
        raise CheckpointError(f"{folder} has no tokenizer: copy tokenizer.json there from the original model")
    config = read_config(checkpoint)
    with blaming(folder / "tokenizer*"):
        return AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)


@dataclass(frozen=True)
class Timing:
    tokens: int
    first_token_seconds: float
    tokens_per_second: float  # after the first
    cut_short: bool


class _TimedStreamer(TextStreamer):
    def __init__(self, tokenizer: Any, show: Callable[[str], None]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.show = show
        self.times: list[float] = []  # of the prompt, then of each token

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.show(text)


class Conversation:
    """A chat if the tokenizer has a template. Otherwise, or if `raw`, each text is continued on its own."""

    def __init__(
        self, model: Any, tokenizer: Any, system: str | None, raw: bool, max_new_tokens: int, temperature: float | None
    ) -> None:
        if not model.can_generate():
            raise InputError(f"{type(model).__name__} does not generate text")
        self._model, self._tokenizer, self._max_new_tokens = model, tokenizer, max_new_tokens
        self._is_chat = bool(tokenizer.chat_template) and not raw
        if system is not None and not self._is_chat:
            raise InputError("a system message needs a chat template, and none is in use")
        self._messages = [] if system is None else [{"role": "system", "content": system}]
        self._context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or math.inf
        self._seen: list[int] = []
        self._cache: dict[str, Any] = {}  # under the name that this release of transformers gives it

        settings = model.generation_config
        ends = settings.eos_token_id if isinstance(settings.eos_token_id, list) else [settings.eos_token_id]
        self._ends = [token for token in dict.fromkeys([*ends, tokenizer.eos_token_id]) if token is not None]
        settings.eos_token_id = self._ends or None
        settings.pad_token_id = next(iter(self._ends), 0)
        settings.max_length, settings.num_beams, settings.use_cache = None, 1, True
        settings.return_dict_in_generate = True
        if temperature is not None:
            settings.do_sample, settings.temperature = temperature > 0, temperature or None
        if temperature == 0:
            settings.top_k = settings.top_p = settings.min_p = None

    def warm_up(self) -> None:
        """Builds the kernels for a prompt and a single token, and a first graph, so that timings are the model's."""
        with blaming("generating with this model and its generation_config.json"):
            self._generate([0] * 8, 3, min_new_tokens=3)

    def encode(self, text: str) -> list[int]:
        if any("\ud800" <= character <= "\udfff" for character in text):
            raise InputError("the prompt is not valid text in this terminal's encoding")
        with blaming("the tokenizer or its chat template"):
            if self._is_chat:
                messages = [*self._messages, {"role": "user", "content": text}]
                text = self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
            ids = self._tokenizer(text, add_special_tokens=not self._is_chat, verbose=False)["input_ids"]
        if not ids:
            raise InputError("the prompt is empty")
        if len(ids) >= self._context:
            raise InputError(f"the text has {len(ids)} tokens, and the model's context holds {self._context}")
        if max(ids) >= (size := self._model.get_input_embeddings().num_embeddings):
            raise CheckpointError(f"the tokenizer gives token {max(ids)}, but the model has only {size} embeddings")
        return ids

    def answer(self, text: str, show: Callable[[str], None]) -> Timing:
        ids = self.encode(text)
        continues = self._is_chat and len(ids) > len(self._seen) > 0 and ids[: len(self._seen)] == self._seen
        options = self._cache if continues else {}
        self._cache = {}
        streamer = _TimedStreamer(self._tokenizer, show)
        limit = int(min(self._max_new_tokens, self._context - len(ids)))
        start = time.perf_counter()
        result = self._generate(ids, limit, streamer=streamer, **options)

        times = streamer.times[1:]
        sequence = result.sequences[0].tolist()
        # The last token was never fed back, so the cache does not hold it.
        self._seen = sequence[:-1]
        self._cache = {name: value for name, value in result.items() if isinstance(value, DynamicCache)}
        reply = self._tokenizer.decode(sequence[-len(times) :], skip_special_tokens=True)
        self._messages += [{"role": "user", "content": text}, {"role": "assistant", "content": reply}]
        speed = (len(times) - 1) / (times[-1] - times[0]) if len(times) > 1 else 0.0
        return Timing(len(times), times[0] - start, speed, sequence[-1] not in self._ends)

    def _generate(self, ids: list[int], limit: int, **options: Any) -> Any:
        tokens = torch.tensor([ids], device=self._model.device)
        with torch.inference_mode():
            return self._model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=limit, **options)
