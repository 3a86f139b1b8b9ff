"""A QuantizedWeight as plain tensors: the versioned form that `state_dict` and pickle hold."""

import json
from collections.abc import Mapping

import torch

from .errors import SailfinError, WeightError
from .scalars import SCALARS
from .weight import QuantizedWeight, Run

VERSION = 1
HEADER = "header"


def codes_name(run_index: int) -> str:
    return f"codes_{run_index}"


def to_state(weight: QuantizedWeight) -> dict[str, torch.Tensor]:
    """The header is JSON in a uint8 tensor, so that safetensors and `weights_only` loading both take it."""
    tensors = weight.side_tensors()
    header = {
        "version": VERSION,
        "tensors": list(tensors),
        "runs": [{"scalar": run.scalar.name, "group_sizes": run.group_sizes} for run in weight.runs],
        "block_rows": weight.block_rows,
        "outer_divides": weight.outer_divides,
    }
    text = bytearray(json.dumps(header, separators=(",", ":")), "ascii")
    state = {HEADER: torch.frombuffer(text, dtype=torch.uint8).to(weight.device, copy=True)}
    state |= {codes_name(index): run.codes for index, run in enumerate(weight.runs)}
    return state | tensors


def from_state(state: Mapping[str, torch.Tensor]) -> QuantizedWeight:
    try:
        header = json.loads(state[HEADER].cpu().numpy().tobytes())
        if header["version"] != VERSION:
            raise WeightError(f"this state has format version {header['version']}; this Sailfin reads {VERSION}")
        runs = tuple(
            Run(SCALARS[run["scalar"]], state[codes_name(index)], tuple(map(int, run["group_sizes"])))
            for index, run in enumerate(header["runs"])
        )
        optional: dict = {name: state[name] for name in header["tensors"]}
        return QuantizedWeight(
            runs, block_rows=int(header["block_rows"]), outer_divides=bool(header["outer_divides"]), **optional
        )
    except SailfinError:
        raise
    except KeyError as error:
        raise WeightError(f"the stored state lacks {error}") from error
    except (TypeError, ValueError) as error:
        raise WeightError(f"the stored state has a damaged header: {error}") from error
