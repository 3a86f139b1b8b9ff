"""`sailfin.Gate` inside a kernel, for Gluon and plain Triton alike."""

import math

import triton
import triton.language as tl

_LOG2_E, _ROOT_HALF, _TANH_SLOPE = map(tl.constexpr, (math.log2(math.e), 0.5**0.5, 2 * (2 / math.pi) ** 0.5))


@triton.jit
def gated(g: tl.tensor, u: tl.tensor, V: tl.constexpr) -> tl.tensor:
    GATE: tl.constexpr = V.gate
    if GATE.limit < 1e38:
        g = tl.minimum(g, GATE.limit, tl.PropagateNan.ALL)
        u = tl.maximum(tl.minimum(u, GATE.limit, tl.PropagateNan.ALL), -GATE.limit, tl.PropagateNan.ALL)
    if GATE.offset != 0:
        u += GATE.offset
    if GATE.function == "relu":
        g = tl.maximum(g, 0.0, tl.PropagateNan.ALL)
    elif GATE.function == "gelu":
        g *= 0.5 + 0.5 * tl.erf(g * _ROOT_HALF)
    elif GATE.function == "gelu_tanh":
        g /= 1 + tl.exp2(g * (1 + 0.044715 * g * g) * -(_TANH_SLOPE * _LOG2_E))
    else:
        g /= 1 + tl.exp2(g * -(GATE.alpha * _LOG2_E))
    return g * u
