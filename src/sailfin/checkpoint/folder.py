"""Finding a model's folder, and reading its JSON files."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..errors import CheckpointError, SailfinError

CONFIG = "config.json"
MAX_JSON_BYTES = 128 << 20
_HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*(/\w[\w.-]*)?)(@(?P<revision>[\w./-]+))?")
_WANTED = ["*.json", "*.safetensors", "*.txt", "*.model", "*.tiktoken", "*.jinja", "*.py", "*.md", "LICENSE*"]
# Repositories often hold the weights a second time, for other runtimes.
_UNWANTED = ["*/*", "consolidated*"]


def find_folder(model: str | os.PathLike[str]) -> Path:
    """A local folder, or the download of a hub id such as `owner/name` or `owner/name@branch`."""
    path = Path(os.path.expanduser(model))
    if path.is_dir():
        return path
    if path.exists():
        raise CheckpointError(f"{path} is a file; give the model's folder")
    hub_id = _HUB_ID.fullmatch(model) if isinstance(model, str) else None
    if hub_id is None:
        raise CheckpointError(f"{path}: no such folder")

    from huggingface_hub import snapshot_download

    try:
        repo, revision = hub_id["repo"], hub_id["revision"]
        return Path(snapshot_download(repo, revision=revision, allow_patterns=_WANTED, ignore_patterns=_UNWANTED))
    except Exception as error:  # The hub client passes on the errors of whichever HTTP library it uses.
        raise CheckpointError(f"{model} is not a folder, and its download from the hub failed: {error}") from error


def read_json(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise CheckpointError(f"{path}: no such file")
    try:
        if (size := path.stat().st_size) > MAX_JSON_BYTES:
            raise ValueError(f"it has {size} bytes, and the limit is {MAX_JSON_BYTES}")
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} cannot be read as JSON: {error}") from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} must hold a JSON object, not {type(content).__name__}")
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


@contextmanager
def naming(subject: object) -> Iterator[None]:
    """Put the file or layer in front of the message of any of Sailfin's errors."""
    try:
        yield
    except SailfinError as error:
        raise type(error)(f"{subject}: {error}") from error
