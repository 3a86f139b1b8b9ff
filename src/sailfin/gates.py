"""The gated activations that kernels apply to a projection's sums."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real

import torch
import torch.nn.functional as F

from .errors import InputError

FUNCTIONS = ("silu", "gelu", "gelu_tanh", "relu")


@dataclass(frozen=True)
class Gate:
    """`function(min(g, limit)) * (clamp(u, -limit, limit) + offset)`, where silu(g) is `g * sigmoid(alpha * g)`."""

    function: str
    alpha: float = 1.0
    limit: float = math.inf
    offset: float = 0.0

    def __post_init__(self) -> None:
        if self.function not in FUNCTIONS:
            raise InputError(f"a gate's function is one of {', '.join(FUNCTIONS)}, not {self.function!r}")
        for name in ("alpha", "limit", "offset"):
            if not isinstance(value := getattr(self, name), Real):
                raise InputError(f"a gate's {name} must be a number, not {value!r}")
            object.__setattr__(self, name, float(value))  # Equal gates get one `repr`, and so one kernel.
        if not (0 < self.alpha < math.inf and self.limit > 0 and math.isfinite(self.offset)):
            raise InputError(f"a gate needs a positive, finite alpha, a positive limit and a finite offset: {self}")
        if self.alpha != 1 and self.function != "silu":
            raise InputError(f"alpha applies to silu, not to {self.function}")

    @classmethod
    def of(cls, gate: "Gate | str") -> "Gate":
        return gate if isinstance(gate, Gate) else cls(gate)

    def __call__(self, g: torch.Tensor, u: torch.Tensor) -> torch.Tensor:
        return self._activate(g.clamp(max=self.limit)) * (u.clamp(-self.limit, self.limit) + self.offset)

    def gradients(self, g: torch.Tensor, u: torch.Tensor, grad: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Of g and u, given that of the result. Autograd does not run inside an operator."""
        limited, outer = g.clamp(max=self.limit), grad * (u.clamp(-self.limit, self.limit) + self.offset)
        if self.function == "silu":
            inner = torch.ops.aten.silu_backward(outer, self.alpha * limited)
        elif self.function == "relu":
            inner = outer * (limited > 0)
        else:
            inner = torch.ops.aten.gelu_backward(outer, limited, approximate=self._approximation)
        return inner * (g <= self.limit), grad * self._activate(limited) * (u.abs() <= self.limit)

    def _activate(self, g: torch.Tensor) -> torch.Tensor:
        if self.function == "silu":
            return g * torch.sigmoid(self.alpha * g)
        return g.relu() if self.function == "relu" else F.gelu(g, approximate=self._approximation)

    @property
    def _approximation(self) -> str:
        return "tanh" if self.function == "gelu_tanh" else "none"


def recognise(function: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]) -> Gate | None:
    """The gate that behaves as `function(g, u)` does on two CPU matrices, if there is one. Names say too little."""

    def values(g: torch.Tensor, u: torch.Tensor) -> torch.Tensor:
        with torch.no_grad():
            return function(g.clone(), u.clone()).double()

    def tidy(number: float) -> float:
        return float(f"{number:.6g}") if abs(number) > 1e-6 else 0.0

    small, huge = 0.5, 2.0**20
    u = torch.tensor([[0, small, huge]], dtype=torch.float64, device="cpu")
    at_zero, at_small, at_huge = values(torch.full_like(u, small), u)[0].tolist()
    activated = (at_small - at_zero) / small
    if not activated > 0:
        return None
    offset, limit = tidy(at_zero / activated), tidy((at_huge - at_zero) / activated)
    alpha = tidy(math.log(activated / (small - activated)) / small) if small / 2 < activated < small else 1.0
    if not (limit > 0 and alpha > 0 and math.isfinite(offset)):
        return None

    sizes = torch.logspace(-6, 16, 67, base=2, dtype=torch.float64, device="cpu")
    g, u = torch.meshgrid(*[torch.cat([-sizes, sizes])] * 2, indexing="ij")
    expected = values(g, u)
    for name in FUNCTIONS:
        gate = Gate(name, alpha if name == "silu" else 1.0, limit if limit < huge / 2 else math.inf, offset)
        tolerance = 1e-5 * (expected.abs() + u.abs().clamp(max=gate.limit) + abs(offset))
        if ((gate(g, u) - expected).abs() <= tolerance).all():
            return gate
    return None
