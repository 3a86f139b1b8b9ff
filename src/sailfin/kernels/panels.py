"""Products in torch alone, on panels of the weight that are decoded one at a time."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F

from .. import bits
from .segments import Segmented

PANEL_WEIGHTS = 1 << 24


def _panels(weight: Segmented) -> Iterator[tuple[slice, torch.Tensor, torch.Tensor | None]]:
    """The columns of the result, and their weights and bias. No panel parts a gate's pair of rows."""
    height = bits.round_up(max(1, PANEL_WEIGHTS // weight.inputs), 2)
    for start in range(0, weight.outputs, height):
        rows, columns = slice(start, start + height), slice(*map(weight.mode.width, (start, start + height)))
        yield columns, weight.dequantize(rows), None if weight.bias is None else weight.bias[rows]


def multiply(weight: Segmented, x: torch.Tensor, out: torch.Tensor) -> None:
    mode = weight.mode
    x, out = x.reshape(-1, weight.inputs).float(), out.view(-1, mode.width(weight.outputs))
    # torch picks its kernel by shape and alignment, so only a lone, fresh row always gives the same bits.
    batches = [row.clone() for row in x.split(1)] if mode.batch_invariant else [x]
    with torch.autocast(x.device.type, enabled=False):
        for columns, dense, bias in _panels(weight):
            for batch, result in zip(batches, out.split(len(batches[0])), strict=True):
                sums = F.linear(batch, dense, bias)
                result[:, columns] = sums if mode.gate is None else mode.gate(sums[:, ::2], sums[:, 1::2])


def input_gradient(weight: Segmented, grad: torch.Tensor, x: torch.Tensor | None) -> torch.Tensor:
    """Only a gate needs x: its sums are computed again rather than kept."""
    total = grad.new_zeros(*grad.shape[:-1], weight.inputs, dtype=torch.float32)
    with torch.autocast(grad.device.type, enabled=False):
        for columns, dense, bias in _panels(weight):
            part = grad[..., columns].float()
            if weight.mode.gate and x is not None:
                sums = F.linear(x.float(), dense, bias)
                part = torch.stack(weight.mode.gate.gradients(sums[..., ::2], sums[..., 1::2], part), -1).flatten(-2)
            total += part @ dense
    return total.to(grad.dtype)


def _routes(ids: torch.Tensor, experts: int) -> Iterator[tuple[int, torch.Tensor, torch.Tensor]]:
    """Each expert with its tokens, and for each of those the slots that name it."""
    # A graph cannot ask the host which experts are idle, so there every expert takes every token.
    capturing = ids.is_cuda and torch.cuda.is_current_stream_capturing()
    for expert in range(experts) if capturing else (e for e in ids.unique().tolist() if 0 <= e < experts):
        named = ids == expert
        tokens = torch.arange(len(ids), device=ids.device) if capturing else named.any(1).nonzero()[:, 0]
        yield expert, tokens, named[tokens]


def _product(weight: Segmented, x: torch.Tensor) -> torch.Tensor:
    out = x.new_empty(len(x), weight.mode.width(weight.outputs), dtype=torch.float32)
    multiply(weight, x, out)
    return out


def multiply_experts(
    first: Segmented, down: Segmented, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, out: torch.Tensor
) -> None:
    total = torch.zeros_like(out, dtype=torch.float32)
    for expert, tokens, slots in _routes(ids, first.experts):
        y = _product(down.expert(expert), _product(first.expert(expert), x[tokens]))
        shares = weights[tokens].float().where(slots, 0).sum(1, keepdim=True)
        total[tokens] += (y * shares).where(slots.any(1, keepdim=True), 0)
    out.copy_(total)


def expert_gradients(
    first: Segmented, down: Segmented, grad: torch.Tensor, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Of x and of the routing weights."""
    of_x, of_weights = (t.new_zeros(t.shape, dtype=torch.float32) for t in (x, weights))
    for expert, tokens, slots in _routes(ids, first.experts):
        own_first, own_down, own_x, of_y = first.expert(expert), down.expert(expert), x[tokens], grad[tokens].float()
        of_hidden = input_gradient(own_down, of_y, None)
        of_share = (of_hidden * _product(own_first, own_x)).sum(1, keepdim=True)
        if own_down.bias is not None:
            of_share += (of_y * own_down.bias).sum(1, keepdim=True)
        of_weights[tokens] += of_share.where(slots, 0)
        shares = weights[tokens].float().where(slots, 0).sum(1, keepdim=True)
        of_x[tokens] += input_gradient(own_first, of_hidden * shares, own_x).where(slots.any(1, keepdim=True), 0)
    return of_x.to(x.dtype), of_weights.to(weights.dtype)
