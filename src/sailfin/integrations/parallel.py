"""Tensor parallelism on torch.distributed. Layers take and return plain tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.parallel import ParallelStyle

from ..errors import InputError, WeightError
from ..gates import Gate
from ..nn.experts import Experts
from ..nn.linear import Linear
from ..slicing import concat
from ..weight import QuantizedWeight

Collective = Callable[[torch.Tensor, DeviceMesh], torch.Tensor]


def _keep(x: torch.Tensor, mesh: DeviceMesh) -> torch.Tensor:
    return x


def _sum(x: torch.Tensor, mesh: DeviceMesh) -> torch.Tensor:
    total = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=mesh.get_group())
    return total


def _split(x: torch.Tensor, mesh: DeviceMesh) -> torch.Tensor:
    return x.tensor_split(mesh.size(), -1)[mesh.get_local_rank()]


def _gather(x: torch.Tensor, mesh: DeviceMesh) -> torch.Tensor:
    parts = [x.new_empty(x.shape) for _ in range(mesh.size())]
    dist.all_gather(parts, x.contiguous(), group=mesh.get_group())
    return torch.cat(parts, -1)


# Where every rank holds the same tensor, every rank gets its whole gradient.
_GRADIENTS: dict[Collective, Collective] = {_keep: _sum, _sum: _keep, _split: _gather, _gather: _split}


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, collective: Collective, mesh: DeviceMesh) -> torch.Tensor:
        ctx.collective, ctx.mesh = _GRADIENTS[collective], mesh
        return collective(x, mesh)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:  # type: ignore[override]
        return ctx.collective(grad, ctx.mesh), None, None


class Sharded(nn.Module):
    """One rank's part of a module, as `local`, between the exchanges that make it act as the whole."""

    def __init__(self, local: nn.Module, mesh: DeviceMesh) -> None:
        super().__init__()
        self.local, self._mesh = local, mesh

    def take_over(self, module: nn.Module) -> nn.Module:
        """`parallelize_module` drops what a style returns for a child, so the module itself has to change."""
        hooks = {name: value for name, value in vars(module).items() if "_hook" in name}
        module.__dict__ = vars(self.train(module.training)) | hooks
        module.__class__ = type(self)  # type: ignore[assignment]
        return module

    def _exchange(self, x: torch.Tensor, collective: Collective | None) -> torch.Tensor:
        if collective is None:
            return x
        return _Exchange.apply(x, collective, self._mesh) if torch.is_grad_enabled() else collective(x, self._mesh)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        raise WeightError(f"{prefix.rstrip('.') or 'this layer'} holds one rank's shard: save the model unsharded")


class ShardedLinear(Sharded):
    def __init__(self, local: nn.Module, mesh: DeviceMesh, before: Collective | None, after: Collective | None) -> None:
        super().__init__(local, mesh)
        self._before, self._after = before, after

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self._exchange(self.local(self._exchange(x, self._before)), self._after)


class ShardedExperts(Sharded):
    def __init__(self, local: Experts, mesh: DeviceMesh) -> None:
        super().__init__(local, mesh)
        self.num_experts, self._first = local.num_experts * mesh.size(), local.num_experts * mesh.get_local_rank()

    def forward(self, x: torch.Tensor, expert_ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """The ids of other ranks' experts fall outside the local stack, and add nothing."""
        x, weights = self._exchange(x, _keep), self._exchange(weights, _keep)
        return self._exchange(self.local(x, expert_ids - self._first, weights), _sum)


class Style(ParallelStyle):
    dim: ClassVar[int]

    def exchanges(self) -> tuple[Collective | None, Collective | None]:
        raise NotImplementedError

    def layer(
        self, weight: QuantizedWeight, mesh: DeviceMesh, device: torch.device | str | None = None, **options: Any
    ) -> ShardedLinear:
        """This rank's `Linear(**options)` on `device`, or else on the weight's. Only its shard is moved and packed."""
        if options.get("gate") is None:
            part = weight.shard(self.dim, *rank_and_size(mesh))
        elif self.dim == 0:
            part = concat(weight.shard(0, half, 2).shard(0, *rank_and_size(mesh)) for half in range(2))
        else:
            raise InputError("a gate needs whole sums, so a gated layer can only be cut by ColumnParallel")
        return ShardedLinear(Linear(part if device is None else part.to(device), **options), mesh, *self.exchanges())

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        if isinstance(module, Linear):
            sharded = self.layer(module.export(), device_mesh, **vars(module.mode))
        elif type(module) is nn.Linear:
            sharded = ShardedLinear(self._dense_part(module, device_mesh), device_mesh, *self.exchanges())
        else:
            raise _wrong_module(self, "a sailfin.Linear or a torch.nn.Linear", module)
        return sharded.take_over(module)

    def _dense_part(self, dense: nn.Linear, mesh: DeviceMesh) -> nn.Linear:
        """Checkpoints leave some layers dense, and one plan should serve both kinds."""
        rank, size = rank_and_size(mesh)
        if (length := dense.weight.shape[self.dim]) % size:
            raise WeightError(f"dimension {self.dim} has size {length}, which {size} ranks cannot share equally")
        weight = dense.weight.chunk(size, self.dim)[rank]
        part = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
        part.weight = nn.Parameter(weight.detach().clone(), dense.weight.requires_grad)
        if dense.bias is not None and (self.dim == 0 or rank == 0):
            bias = dense.bias.chunk(size)[rank] if self.dim == 0 else dense.bias
            part.bias = nn.Parameter(bias.detach().clone(), dense.bias.requires_grad)
        return part


@dataclass
class ColumnParallel(Style):
    """Each rank takes the whole input and computes its share of the outputs, which `gather_output` joins."""

    gather_output: bool = False
    dim: ClassVar[int] = 0

    def exchanges(self) -> tuple[Collective | None, Collective | None]:
        return _keep, _gather if self.gather_output else None


@dataclass
class RowParallel(Style):
    """Each rank takes its share of the inputs, or with `split_input` cuts it out. The results are summed."""

    split_input: bool = False
    dim: ClassVar[int] = 1

    def exchanges(self) -> tuple[Collective | None, Collective | None]:
        return _split if self.split_input else None, _sum


class ExpertParallel(ParallelStyle):
    """Each rank takes all tokens and holds an equal share of the experts. The results are summed."""

    def layer(
        self,
        gate_up: QuantizedWeight,
        down: QuantizedWeight,
        mesh: DeviceMesh,
        device: torch.device | str | None = None,
        activation: Gate | str = "silu",
    ) -> ShardedExperts:
        """This rank's `Experts` on `device`, or else on the stacks'. Only its share is moved and packed."""
        first, second = (stack.shard(0, *rank_and_size(mesh)).to(device or stack.device) for stack in (gate_up, down))
        return ShardedExperts(Experts(first, second, activation), mesh)

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        if not isinstance(module, Experts):
            raise _wrong_module(self, "a sailfin.Experts", module)
        return self.layer(*module.export(), device_mesh, activation=module.activation).take_over(module)


def _wrong_module(style: ParallelStyle, wanted: str, module: nn.Module) -> InputError:
    return InputError(
        f"{type(style).__name__} shards {wanted}, not a {type(module).__module__}.{type(module).__name__}"
    )


def rank_and_size(mesh: DeviceMesh) -> tuple[int, int]:
    if not isinstance(mesh, DeviceMesh) or mesh.ndim != 1:
        raise InputError(f"tensor parallelism needs a DeviceMesh of one dimension, such as mesh['tp'], not {mesh!r}")
    return mesh.get_local_rank(), mesh.size()
