"""Perplexity of a model on windows of tokens, and its distance from another model."""

import math
from typing import Any

import torch

from ...errors import CheckpointError, InputError

DEFAULT_CONTEXT = 2048
ROWS = 64  # of logits that are held as probabilities at once


class Scorer:
    """Sums over windows. Each token of a window but the first is predicted from those before it."""

    def __init__(self, model: Any, reference: Any = None, context: int | None = None) -> None:
        self._models = [model] if reference is None else [model, reference]
        for each in self._models:
            if each.config.is_encoder_decoder or not each.can_generate():
                raise InputError(f"{type(each).__name__} is no causal language model, so it has no perplexity")
        configs = [each.config.get_text_config() for each in self._models]
        limit = min(getattr(config, "max_position_embeddings", None) or math.inf for config in configs)
        self.context = context or int(min(limit, DEFAULT_CONTEXT))
        if self.context > limit:
            raise InputError(f"a context of {self.context} tokens was asked for, but the model's holds {limit}")
        self._tokens = self._agreements = 0
        self._losses = torch.zeros(len(self._models), dtype=torch.float64)
        self._divergence = 0.0

    @torch.no_grad()
    def add(self, window: list[int]) -> None:
        if len(window) < 2:
            return
        ids = torch.tensor(window, device=self._models[0].device)
        logits = [_logits(model, ids[:-1], max(window)).split(ROWS) for model in self._models]
        for targets, *rows in zip(ids[1:, None].split(ROWS), *logits, strict=True):
            logs = [part.float().log_softmax(-1) for part in rows]
            self._losses -= torch.stack([part.gather(1, targets).double().sum() for part in logs]).cpu()
            if len(logs) == 2:
                self._compare(*logs)
        self._tokens += len(window) - 1
        if self._losses.isnan().any():
            raise InputError("the logits hold NaN or infinity: try the dtype bfloat16 or float32")

    def _compare(self, own: torch.Tensor, reference: torch.Tensor) -> None:
        self._agreements += int((own.argmax(-1) == reference.argmax(-1)).sum())
        # Models that share a tokenizer may pad their heads to different sizes.
        width = min(own.shape[1], reference.shape[1])
        own, reference = own[:, :width], reference[:, :width]
        chances = reference.exp()
        self._divergence += float(torch.where(chances > 0, chances * (reference - own), 0).sum(-1).double().sum())

    def summary(self) -> dict[str, float]:
        if not self._tokens:
            raise InputError("the text is too short: no token follows another")
        perplexity, *others = (self._losses / self._tokens).exp().tolist()
        figures = {"tokens": self._tokens, "context": self.context, "perplexity": perplexity}
        if others:
            figures["reference_perplexity"] = others[0]
            figures["kl_divergence"] = self._divergence / self._tokens
            figures["same_top_token"] = self._agreements / self._tokens
        return figures


def _logits(model: Any, ids: torch.Tensor, largest: int) -> torch.Tensor:
    if largest >= (size := model.get_input_embeddings().num_embeddings):
        raise CheckpointError(f"the tokenizer gives token {largest}, but the model has only {size} embeddings")
    return model(ids[None], use_cache=False).logits[0]
