"""Files made by the original tools."""

from pathlib import Path

import pytest
import torch
from safetensors import safe_open

FOLDER = Path(__file__).parents[1] / "data" / "vectors"


def each_vector(*patterns):
    paths = [path for pattern in patterns for path in sorted(FOLDER.glob(f"{pattern}.safetensors"))]
    assert paths
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.stem)


def load(path, device):
    """The tensors, and the metadata with numbers and dtypes parsed."""
    with safe_open(path, "pt", device=device) as file:
        tensors, metadata = {name: file.get_tensor(name) for name in file.offset_keys()}, file.metadata()
    for key, value in metadata.items():
        if value.lstrip("-").isdigit():
            metadata[key] = int(value)
        elif key.endswith("dtype"):
            metadata[key] = getattr(torch, value)
    return tensors, metadata


def pick(tensors, *names):
    return {name: tensors[name] for name in names if name in tensors}
