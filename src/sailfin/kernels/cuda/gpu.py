"""The facts about a GPU that decide which kernels it gets."""

import functools
from dataclasses import dataclass

import torch

# Shared memory that one block may have. Other capabilities get the least of these.
_SHARED_KIB = {80: 163, 87: 163, 90: 227, 100: 227, 103: 227, 110: 227}
_LEAST_SHARED_KIB = 99


@dataclass(frozen=True)
class Gpu:
    arch: int | str  # an NVIDIA capability such as 90, or an AMD name such as "gfx942"
    processors: int = 132
    index: int = 0

    @property
    def capability(self) -> int:
        return self.arch if isinstance(self.arch, int) else 0

    @property
    def shared_bytes(self) -> int:
        return 1024 * _SHARED_KIB.get(self.capability, _LEAST_SHARED_KIB)

    @property
    def paths(self) -> tuple[str, ...]:
        """The kinds of kernel that it can run, fastest first."""
        return ("wgmma",) * (self.capability == 90) + ("mma",) * (self.capability >= 80) + ("triton", "torch")


@functools.cache
def gpu_at(index: int) -> Gpu:
    facts = torch.cuda.get_device_properties(index)
    arch = facts.gcnArchName.split(":")[0] if torch.version.hip else 10 * facts.major + facts.minor
    return Gpu(arch, facts.multi_processor_count, index)
