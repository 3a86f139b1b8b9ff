"""For kernels whose launch chooses the numbers of warps and of shared bytes, which Triton would fix.

Such a kernel has no tensors and no Gluon allocations: each value is a scalar of one thread, and it lays out shared
memory itself.
"""

import re

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .intrinsics import evaluate, shuffle

_MEMORY = ".shared .align 1024 .b8 memory[1];"
_DECLARE = gl.constexpr(_MEMORY + "mov.u32 $0, %ntid.x;")


def leave_sizes_open(ptx: str) -> str:
    """Also keeps loops rolled: the assembler's copies of short ones cost more to fetch than they save."""
    ptx = re.sub(r"\.reqntid.*", "", ptx).replace(_MEMORY, "")
    outside = f'.pragma "nounroll"; .extern {_MEMORY.replace("[1]", "[]")}'
    return ptx.replace(".address_size 64", f".address_size 64\n{outside}")


@gluon.jit
def open_block() -> gl.tensor:
    """Comes first in a kernel. Returns the number of warps."""
    return evaluate(_DECLARE, 1, "", ())[0] >> 5


@gluon.jit
def locate() -> gl.tuple:
    """The warp, the lane and the start of shared memory.

    The shuffles show the assembler that lanes agree, and keep it from reading a slow register in each step.
    """
    thread, shared = evaluate("mov.u32 $0, %tid.x; mov.u32 $1, memory;", 2, "", ())
    return shuffle(thread >> 5, 0), thread & 31, shuffle(shared, 0)


@gluon.jit
def pin(value: gl.tensor, lane: gl.tensor) -> gl.tensor:
    """Makes the assembler work a value out here, rather than where it is used."""
    return shuffle(value, lane)
