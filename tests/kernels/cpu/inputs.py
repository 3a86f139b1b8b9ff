"""Rows that suit the short forms of x least."""

import torch


def awkward_rows(inputs):
    """The gaps between fractions of bytes are widest beside 0, 1/2 and 1."""
    signs, seconds = torch.randn(inputs).sign(), torch.arange(inputs) // 2 % 2 == 1
    rows = [signs * torch.where(seconds, ratio, 1) for ratio in (1 / 255, 1 / 1000, 0.502, 0.996, 0.9995)]
    rows += [rows[3] * (torch.arange(inputs) % 32 < 4), 1 + torch.randn(inputs) / 200, torch.rand(inputs)]
    return torch.stack([*rows, torch.randn(inputs).relu(), torch.randn(inputs) ** 3, (4 * torch.randn(inputs)).exp()])
