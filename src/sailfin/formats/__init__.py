"""One layer's tensors in every format. Each format has three functions:

- `read(stored, **options)` gives the QuantizedWeight;
- `fit(plan, **options)` re-encodes the scales and zero points as the format needs them, or refuses;
- `write(plan)` lays out the tensors.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from ..errors import ConversionError, WeightError
from ..weight import QuantizedWeight
from . import awq, compressed_tensors, exl2, floats, ft, gptq, hqq, marlin
from .planning import Plan
from .stored import Stored

__all__ = ["FORMATS", "Plan", "from_tensors", "obstacle", "plan"]


class Format(NamedTuple):
    read: Callable[..., QuantizedWeight]
    fit: Callable[..., None]
    write: Callable[[Plan], dict[str, torch.Tensor]]


FORMATS = {
    "gptq": Format(partial(gptq.read, 1), partial(gptq.fit, 1), partial(gptq.write, 1)),
    "gptq_v2": Format(partial(gptq.read, 2), partial(gptq.fit, 2), partial(gptq.write, 2)),
    "awq": Format(awq.read_gemm, awq.fit_gemm, awq.write_gemm),
    "awq_gemv": Format(awq.read_gemv, awq.fit_gemv, awq.write_gemv),
    "marlin": Format(marlin.read, marlin.fit, marlin.write),
    "marlin_legacy": Format(marlin.read_legacy, marlin.fit_legacy, marlin.write_legacy),
    "exl2": Format(exl2.read, exl2.fit, exl2.write),
    "ft": Format(ft.read, ft.fit, ft.write),
    "hqq": Format(hqq.read, hqq.fit, hqq.write),
    "compressed-tensors": Format(compressed_tensors.read, compressed_tensors.fit, compressed_tensors.write),
    "fp8": Format(floats.read_fp8, floats.fit_fp8, floats.write),
    **{
        scheme: Format(partial(floats.read_microscaled, scheme), partial(floats.fit_microscaled, scheme), floats.write)
        for scheme in ("mxfp8", "mxfp4", "nvfp4")
    },
}


def from_tensors(format: str, tensors: Mapping[str, torch.Tensor], /, **options: Any) -> QuantizedWeight:
    """One layer, from its tensors by short name. The weight may share memory with them, and never changes them."""
    read = _find(format).read
    _check_options(f"reading {format}", read, options)
    stored = Stored(tensors)
    weight = read(stored, **options)
    stored.check_all_read()
    return weight


def plan(weight: QuantizedWeight, format: str, /, lossy: bool = False, **options: Any) -> Plan:
    """How `weight.to_tensors(format, lossy, **options)` stores the weight, or ConversionError. Reads no codes."""
    target = _find(format)
    _check_options(f"writing {format}", target.fit, options)
    planned = Plan(weight, format, lossy, target.write)
    target.fit(planned, **options)
    return planned


def obstacle(weight: QuantizedWeight, format: str, /, **options: Any) -> str | None:
    """Why the format cannot hold the weight exactly, or None if it can."""
    try:
        plan(weight, format, **options)
    except ConversionError as error:
        return str(error)
    return None


def _find(format: str) -> Format:
    if not isinstance(format, str) or format not in FORMATS:
        raise WeightError(f"unknown format {format!r}; the formats are {', '.join(FORMATS)}")
    return FORMATS[format]


_signature = functools.cache(inspect.signature)


def _check_options(action: str, function: Callable[..., Any], options: dict[str, Any]) -> None:
    signature = _signature(function)
    try:
        signature.bind(None, **options)
    except TypeError as error:
        known = [name for name, option in signature.parameters.items() if option.kind == option.KEYWORD_ONLY]
        raise WeightError(f"{action}: {error}; its options are {', '.join(known) or 'none'}") from None
