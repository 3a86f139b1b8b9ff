"""Compiled kernels on disk. The folder names no path and no machine, so it can be shipped."""

import contextlib
import functools
import hashlib
import importlib.util
import logging
import os
import tempfile
from pathlib import Path
from typing import NamedTuple

import safetensors
import safetensors.torch
import torch

from ...errors import KernelError
from .variant import Kernel

log = logging.getLogger(__name__)


class Binary(NamedTuple):
    name: str
    threads: int
    shared_bytes: int
    image: bytes


def folder() -> Path:
    if chosen := os.environ.get("SAILFIN_CACHE_DIR"):
        return Path(chosen, "gpu")
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "sailfin", "gpu")


@functools.cache
def source_digest() -> str:
    """Of our kernels, and of the file that holds Triton's version: importing it would cost more than a cache hit."""
    triton = importlib.util.find_spec("triton")
    if triton is None or triton.origin is None:
        raise KernelError("Triton is not installed")
    paths = [*sorted(Path(__file__).parent.rglob("*.py")), Path(triton.origin)]
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def key_of(variant: Kernel) -> str:
    return hashlib.sha256(f"{source_digest()}{variant}".encode()).hexdigest()[:32]


def path_of(variant: Kernel, arch: int) -> Path:
    return folder() / f"sm{arch}-{key_of(variant)}.safetensors"


def read(variant: Kernel, arch: int) -> Binary | None:
    """None if the kernel is missing or damaged."""
    with (
        contextlib.suppress(OSError, safetensors.SafetensorError),
        safetensors.safe_open(path_of(variant, arch), "np") as file,
    ):
        facts, image = file.metadata(), file.get_tensor("image").tobytes()
        if facts["sha256"] == hashlib.sha256(image).hexdigest():
            return Binary(facts["name"], int(facts["threads"]), int(facts["shared_bytes"]), image)
    return None


def build(variant: Kernel, arch: int) -> Binary:
    from .compiler import compile_variant, machine_code

    kernel = compile_variant(variant, arch)
    facts = kernel.metadata
    return Binary(facts.name, 32 * facts.num_warps, facts.shared, machine_code(variant, kernel))


def write(variant: Kernel, arch: int, binary: Binary) -> None:
    """A file appears whole or not at all, so builds may be killed or run at once without a lock."""
    facts = {name: str(getattr(binary, name)) for name in ("name", "threads", "shared_bytes")}
    facts["sha256"] = hashlib.sha256(binary.image).hexdigest()
    content = safetensors.torch.save({"image": torch.frombuffer(bytearray(binary.image), dtype=torch.uint8)}, facts)
    path = path_of(variant, arch)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".partial-") as staging:
        Path(staging, path.name).write_bytes(content)
        Path(staging, path.name).replace(path)


def binary_of(variant: Kernel, arch: int) -> Binary:
    if (binary := read(variant, arch)) is None:
        binary = build(variant, arch)
        try:
            write(variant, arch, binary)
        except OSError as error:
            log.info("compiled kernel not saved: %s", error)
    return binary
