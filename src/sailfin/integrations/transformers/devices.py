"""Which device each part of a model is on. Every part runs where it lies, so no weight moves during a call."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only
from transformers import Cache

from ...errors import InputError
from ...kernels.packed import back_end

Device = torch.device | str | int
Devices = dict[str, torch.device]  # by module path; the longest match counts
STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")
_NO_DISK = "offloading to disk is not supported; layers that are mapped to cpu run there"


def chosen_device(device: Device | None) -> torch.device:
    if device in (None, "auto"):
        device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "disk":
        raise InputError(_NO_DISK)
    try:
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)  # type: ignore[arg-type]
    except (RuntimeError, TypeError) as error:
        raise InputError(f"{device!r} is not a device, such as cpu, cuda or cuda:1") from error
    if device.type == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
        raise InputError(f"there is no device {device}: torch finds {count} GPUs")
    back_end(device)
    if device.type == "cpu":
        return torch.device("cpu")
    return device if device.index is not None else torch.device("cuda", torch.cuda.current_device())


@dataclass(frozen=True)
class DeviceMap:
    """transformers' `device_map` and `max_memory`, checked: either the devices, or a strategy that chooses them."""

    devices: Devices
    strategy: str | None = None
    max_memory: Mapping[int | str, int | str] | None = None

    @classmethod
    def of(cls, asked: Mapping[str, Device] | Device | None, max_memory: Mapping | None = None) -> "DeviceMap":
        if isinstance(asked, str) and asked in STRATEGIES:
            return cls({}, asked, max_memory)
        if max_memory is not None:
            raise InputError(f"max_memory applies only where device_map is one of {', '.join(STRATEGIES)}")
        pairs = asked.items() if isinstance(asked, Mapping) else [("", asked)]
        return cls({path: chosen_device(device) for path, device in pairs})

    def resolve(self, model: Any, packed_bytes: Mapping[str, int]) -> Devices:
        """`model` holds no weights yet. `packed_bytes` has the size of each module that waits for quantized ones."""
        devices, tied = self.devices, [(_owner(a), _owner(b)) for a, b in model.all_tied_weights_keys.items()]
        if self.strategy:
            devices = {path: chosen_device(device) for path, device in self.plan(model, packed_bytes).items()}
            devices |= {a: device_of(b, devices) for a, b in tied if device_of(a, devices) != device_of(b, devices)}
        for unknown in devices.keys() - dict(model.named_modules(remove_duplicate=False)).keys():
            raise InputError(f"device_map names {unknown!r}, which is no module of {type(model).__name__}")
        for path in (*map(_owner, model.state_dict()), *packed_bytes):
            if not any(parent in devices for parent in _lineage(path)):
                raise InputError(f"device_map gives no device for {path}")
        for a, b in tied:
            if device_of(a, devices) != device_of(b, devices):
                raise InputError(f"device_map parts {a} and {b}, which share one weight")
        return devices

    def plan(self, model: Any, packed_bytes: Mapping[str, int]) -> dict[str, Device]:
        """accelerate's choice, as transformers would ask for it."""
        try:
            from accelerate.utils import get_balanced_memory, infer_auto_device_map
        except ImportError as error:
            raise InputError(f"device_map={self.strategy!r} needs accelerate: pip install accelerate") from error
        for path, size in packed_bytes.items():
            model.get_submodule(path)._buffers["packed"] = torch.empty(size, dtype=torch.uint8, device="meta")
        memory, whole = self.max_memory and dict(self.max_memory), list(model._no_split_modules or ())
        try:
            if self.strategy != "sequential":
                memory = get_balanced_memory(model, memory, whole, low_zero=self.strategy == "balanced_low_0")
            plan = infer_auto_device_map(model, memory, whole, offload_buffers=True)
        except ValueError as error:
            raise InputError(f"max_memory: {error}") from error
        finally:
            for path in packed_bytes:
                model.get_submodule(path)._buffers.clear()
        if "disk" in plan.values():
            raise InputError(f"the model does not fit the memory of these devices, and {_NO_DISK}")
        modules = dict(model.named_modules(remove_duplicate=False))
        return {path if path in modules else _owner(path): device for path, device in plan.items()}


def device_of(path: str, devices: Devices) -> torch.device:
    return next((devices[parent] for parent in _lineage(path) if parent in devices), None) or _home(devices)


def move(model: nn.Module, devices: Devices) -> None:
    for path, module in _units(model, "", devices):
        module.to(device_of(path, devices))
    for path, module in model.named_modules() if len(set(devices.values())) > 1 else ():
        if len(_devices_within(path, devices)) > 1:
            module._apply(lambda tensor: tensor.to(_home(devices)), recurse=False)


def connect(model: Any, devices: Devices) -> None:
    """The code between the parts runs on the first GPU: each other part takes its inputs over, and hands back."""
    units = [(device_of(path, devices), module) for path, module in _units(model, "", devices) if _tensors_of(module)]
    if len({device for device, _ in units}) < 2:
        return
    home = next((module for device, module in units if device == _home(devices)), units[0][1])
    visits = [(module, _Visit(module, home)) for device, module in units if device != _home(devices)]
    for module, visit in [*visits, (model, _Visit(home, model))]:
        module.register_forward_pre_hook(visit.enter, with_kwargs=True)
        module.register_forward_hook(visit.leave)


class _Visit:
    """Moves a call's tensors to one module's device and its results to another's, wherever those are by then."""

    def __init__(self, inside: nn.Module, outside: nn.Module) -> None:
        self._inside, self._outside = inside, outside

    def enter(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        return _moved((args, kwargs), self._inside)

    def leave(self, module: nn.Module, args: Any, result: Any) -> Any:
        return _moved(result, self._outside)


def _moved(values: Any, beside: nn.Module) -> Any:
    device = _tensors_of(beside)[0].device
    # A cache must stay the same object, and keeps each layer's part on that layer's device.
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), values, lambda v: isinstance(v, Cache))


def _tensors_of(module: nn.Module) -> list[torch.Tensor]:
    """Its first, if it has any."""
    return list(itertools.islice(itertools.chain(module.parameters(), module.buffers()), 1))


def _units(module: nn.Module, path: str, devices: Devices) -> Iterator[tuple[str, nn.Module]]:
    """The largest modules that are called and lie on one device."""
    if len(_devices_within(path, devices)) == 1 and not isinstance(module, nn.ModuleList | nn.ModuleDict):
        yield path, module
        return
    for name, child in module.named_children():
        yield from _units(child, f"{path}.{name}".lstrip("."), devices)


def _devices_within(path: str, devices: Devices) -> set[torch.device]:
    return {device_of(path, devices), *(device for key, device in devices.items() if path in _lineage(key))}


def _home(devices: Devices) -> torch.device:
    return min(devices.values(), key=lambda device: (device.type == "cpu", device.index))


def _lineage(path: str) -> list[str]:
    """The path and its parents, down to the model's own, which is empty."""
    names = path.split(".")
    return [".".join(names[:count]) for count in range(len(names), -1, -1)]


def _owner(tensor_name: str) -> str:
    return tensor_name.rpartition(".")[0]
