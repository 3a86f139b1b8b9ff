"""For a few (token, slot) pairs, the blocks of an expert find their rows in the ids, which saves the routing kernel.

Each pair has its blocks. Those of an expert's first, ninth, ... pair take 8 pairs, and the others exit. A pair's row is
its own index.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language.extra.cuda import gdc_wait

from .intrinsics import evaluate, exit_if, shuffle
from .routing import await_routing, experts_of

_MATCH = gl.constexpr("""{ .reg .pred p; .reg .b32 below; setp.eq.s32 p, $2, $3; vote.sync.ballot.b32 $0, p, -1;
bmsk.clamp.b32 below, 0, $4; and.b32 below, below, $0; popc.b32 $1, below; xor.b32 $0, $0, below; }""")


@gluon.jit
def find_pairs(ids: gl.tensor, pair: gl.tensor, P: gl.tensor, stack: gl.tuple, V: gl.constexpr) -> gl.tuple:
    """The expert, and a mask of its pairs from this one on."""
    lane = evaluate("mov.u32 $0, %laneid;", 1, "", ())[0]
    E, _, id_words = stack
    await_routing(V)
    experts = experts_of(ids, id_words, lane, lane < P, E, V.gate is None)
    expert = shuffle(experts.to(gl.int32), pair)
    pairs, earlier = evaluate(_MATCH, 2, ",r,r,r", (experts, expert, pair))
    if (expert == E) & (pair == 0):
        gdc_wait()  # even with no rows at all, a kernel must end after the one before it
    exit_if((expert == E) | (earlier % 8 != 0))
    return expert, pairs


@gluon.jit
def nth_pair(pairs: gl.tensor, n: gl.tensor) -> gl.tensor:
    """For n below 8. It is 32 if there are no more."""
    for skipped in gl.static_range(7):
        pairs = gl.where(n > skipped, pairs & (pairs - 1), pairs)
    return gl.inline_asm_elementwise("popc.b32 $0, $1;", "=r,r", (~pairs & (pairs - 1),), gl.int32, True, 1)
