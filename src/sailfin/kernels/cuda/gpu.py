"""The facts about a GPU that decide which kernels it gets."""

import functools
from dataclasses import dataclass

import torch

from ...bits import round_up

# Shared memory that one block may have. Other capabilities get the least of these.
_SHARED_KIB = {80: 163, 87: 163, 90: 227, 100: 227, 103: 227, 110: 227}
_LEAST_SHARED_KIB = 99
_DRIVER_BYTES = 1024  # of shared memory, for each block
# A cluster of more than two blocks lies within one of these groups of processors. Cards differ a little.
_H100_GROUPS = (18, 18, 16, 16, 16, 16, 16, 8)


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

    def shared_bytes_each(self, blocks: int) -> int:
        """If this many share a processor."""
        return (self.shared_bytes + _DRIVER_BYTES) // blocks // 128 * 128 - _DRIVER_BYTES

    def shared_bytes_for_at_most(self, blocks: int) -> int:
        """The least that keeps any more off a processor."""
        return self.shared_bytes_each(blocks + 1) + 128

    def blocks_with(self, shared_bytes: int) -> int:
        """How many of them fit in a processor's shared memory."""
        return (self.shared_bytes + _DRIVER_BYTES) // (round_up(shared_bytes, 128) + _DRIVER_BYTES)

    def clusters(self, split: int, places: int) -> int:
        """How many clusters of `split` blocks run at once, if each processor has this many places."""
        if split <= 2:
            return self.processors * places // split
        within_groups = sum(size * places // split for size in _H100_GROUPS) * self.processors / 132
        return int(within_groups * (1.045 if places > 1 and split <= 4 else 1))  # as timed

    def places_for(self, clusters: int, split: int, most: int) -> int:
        """The blocks on the busiest processor, or 0 if that is more than `most`."""
        return next((places for places in range(1, most + 1) if self.clusters(split, places) >= clusters), 0)

    @property
    def paths(self) -> tuple[str, ...]:
        """The kinds of kernel that it can run, fastest first."""
        return ("wgmma",) * (self.capability == 90) + ("mma",) * (self.capability >= 80) + ("triton", "torch")


@functools.cache
def gpu_at(index: int) -> Gpu:
    facts = torch.cuda.get_device_properties(index)
    arch = facts.gcnArchName.split(":")[0] if torch.version.hip else 10 * facts.major + facts.minor
    return Gpu(arch, facts.multi_processor_count, index)
