"""Rotary embeddings whose frequencies follow the length. They read it on the host, so they run outside the graph."""

from typing import Any

import torch


class Angles:
    """Stands for such a module, and answers for a step's positions from fixed addresses."""

    def __init__(self, module: Any, dtype: torch.dtype) -> None:
        self._module, self._dtype = module, dtype
        self._positions: torch.Tensor | None = None
        self._cos_and_sin: tuple[torch.Tensor, ...] = ()

    @staticmethod
    def suits(module: Any) -> bool:
        return getattr(module, "rope_type", None) in ("dynamic", "longrope")

    def refresh(self, positions: torch.Tensor) -> None:
        fresh = self._module(positions.new_empty(0, dtype=self._dtype), positions)
        if positions is not self._positions:
            self._positions, self._cos_and_sin = positions, fresh
            return
        for kept, new in zip(self._cos_and_sin, fresh, strict=True):
            kept.copy_(new)

    def __call__(self, x: torch.Tensor, position_ids: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return self._cos_and_sin if position_ids is self._positions else self._module(x, position_ids)
