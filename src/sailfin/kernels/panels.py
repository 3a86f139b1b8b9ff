"""Products in torch alone, on panels of the weight that are decoded one at a time."""

from collections.abc import Iterator

import torch

from .segments import Segmented

PANEL_WEIGHTS = 1 << 24


def _panels(weight: Segmented) -> Iterator[tuple[slice, torch.Tensor]]:
    height = max(1, PANEL_WEIGHTS // weight.inputs)
    for start in range(0, weight.outputs, height):
        rows = slice(start, start + height)
        yield rows, weight.dequantize(rows)


def multiply(weight: Segmented, x: torch.Tensor, out: torch.Tensor) -> None:
    x, out = x.reshape(-1, weight.inputs).float(), out.view(-1, weight.outputs)
    with torch.autocast(x.device.type, enabled=False):
        for rows, dense in _panels(weight):
            out[:, rows] = torch.nn.functional.linear(x, dense, None if weight.bias is None else weight.bias[rows])


def input_gradient(weight: Segmented, grad: torch.Tensor) -> torch.Tensor:
    total = grad.new_zeros(*grad.shape[:-1], weight.inputs, dtype=torch.float32)
    with torch.autocast(grad.device.type, enabled=False):
        for rows, dense in _panels(weight):
            total += grad[..., rows].float() @ dense
    return total.to(grad.dtype)
