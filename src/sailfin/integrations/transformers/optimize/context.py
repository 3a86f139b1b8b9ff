"""A dynamic cache's contents at fixed addresses, with room to grow, so that a step copies nothing and can be graphed.

The cache stays the caller's, and stays true: after each step its tensors are views of these buffers.
"""

import functools
from typing import Any

import torch
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer, StaticLayer

from ....kernels.glue import History

# Room for a quarter more, or for this many tokens in each sequence and in all, whichever is less. More is rarely used.
ROOM_IN_SEQUENCE, ROOM_IN_BATCH, LEAST_ROOM = 512, 4096, 32


def is_ordinary(cache: Any) -> bool:
    """Whether it holds only keys and values, for every layer."""
    layers: list[Any] = cache.layers if type(cache) is DynamicCache and not cache.offloading else []
    return bool(layers) and all(
        type(layer) in (DynamicLayer, DynamicSlidingWindowLayer)
        and layer.is_initialized
        and layer.keys.ndim == layer.values.ndim == 4
        and not getattr(layer, "record_past", False)
        for layer in layers
    )


class Context:
    def __init__(self, cache: Any) -> None:
        self.cache, self.length, self.layers = cache, cache.get_seq_length(), list(cache.layers)
        self.batch, device = len(self.layers[0].keys), self.layers[0].keys.device
        room = max(self.length // 4, min(ROOM_IN_SEQUENCE, ROOM_IN_BATCH // self.batch), LEAST_ROOM)
        self.end = self.length + room
        self.ids, self.positions = (torch.zeros(self.batch, 1, dtype=torch.int64, device=device) for _ in range(2))
        self.mask = torch.ones(self.batch, self.end, dtype=torch.bool, device=device)
        self.device_length = torch.full((), self.length, dtype=torch.int64, device=device)
        self.histories, self._views = [], []
        # Zeros, since a masked NaN would still spoil torch's attention.
        zeros = functools.cache(
            lambda heads, size, dtype: self.ids.new_zeros(self.batch, heads, room, size, dtype=dtype)
        )
        for layer in self.layers:
            pair = layer.keys, layer.values
            keys, values = (torch.cat([t, zeros(t.shape[1], t.shape[3], t.dtype)], 2).contiguous() for t in pair)
            history = History(keys, values, self.length - layer.keys.shape[2], self.device_length, self.mask)
            self.histories.append(history)
            self._views.append(self._show(layer, history))

    def follows(self, cache: Any) -> bool:
        """Whether the next step can run here. Takes in a cache that was only reordered, as for beams."""
        if not self._is_next_for(cache):
            return False
        for layer, (keys, values) in zip(self.layers, self._views, strict=True):
            if layer.keys is not keys or layer.values is not values:
                if (layer.keys.shape, layer.values.shape) != (keys.shape, values.shape):
                    return False
                layer.keys, layer.values = keys.copy_(layer.keys), values.copy_(layer.values)
        return True

    def feed(self, ids: torch.Tensor, positions: torch.Tensor, mask: torch.Tensor | None) -> None:
        self.ids.copy_(ids)
        self.positions.copy_(positions)
        if mask is not None:
            self.mask.narrow(1, 0, self.length + 1).copy_(mask)

    def feed_guess(self, ids: torch.Tensor) -> None:
        """Tokens that directly follow the last ones."""
        self.ids.copy_(ids)
        self.positions.add_(1)

    def guessed(self, cache: Any, ids: torch.Tensor, positions: torch.Tensor, mask: torch.Tensor | None) -> bool:
        """Whether the guess was this very step."""
        if not self._is_next_for(cache) or ids.shape != self.ids.shape:
            return False
        pairs = zip(self.layers, self._views, strict=True)
        if any(layer.keys is not keys or layer.values is not values for layer, (keys, values) in pairs):
            return False
        same = (ids == self.ids) & (positions == self.positions)
        return bool((same if mask is None else same & (mask.bool() == self.mask[:, : self.length + 1])).all())

    def take_back(self) -> None:
        """Forgets the token that a step has stored."""
        self.device_length.fill_(self.length)

    def advance(self) -> None:
        """Lets the cache see the token that a step has stored."""
        self.length += 1
        self._views = [self._show(*pair) for pair in zip(self.layers, self.histories, strict=True)]

    def as_static_cache(self) -> Cache:
        """For one pass of a model's own attention code."""
        pairs = zip(self.layers, self.histories, strict=True)
        return Cache(layers=[_StaticLayer(history, layer.is_sliding) for layer, history in pairs])

    def _is_next_for(self, cache: Any) -> bool:
        return cache is self.cache and cache.layers == self.layers and cache.get_seq_length() == self.length < self.end

    def _show(self, layer: Any, history: History) -> tuple[torch.Tensor, torch.Tensor]:
        first, end = 0, self.length - history.start
        if layer.is_sliding:
            first, layer.cumulative_length = max(end - layer.sliding_window + 1, 0), self.length
        views = history.keys.narrow(2, first, end - first), history.values.narrow(2, first, end - first)
        layer.keys, layer.values = views
        return views


class _StaticLayer(StaticLayer):
    def __init__(self, history: History, is_sliding: bool) -> None:
        self.keys, self.values, self.is_initialized, self.is_sliding = history.keys, history.values, True, is_sliding
        self.max_cache_len, self.device = history.keys.shape[2], history.keys.device
        self._history, self._stored = history, False

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        history, self._stored = self._history, True
        slot = (history.length - history.start if history.start else history.length)[None]
        return history.keys.index_copy_(2, slot, key_states), history.values.index_copy_(2, slot, value_states)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.max_cache_len, self._history.start

    def get_seq_length(self) -> Any:
        return self._history.length + 1 if self._stored else self._history.length
