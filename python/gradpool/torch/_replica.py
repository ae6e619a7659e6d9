"""This worker's copy of the variables: a module's parameters and buffers."""

import enum
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from gradpool import _native
from gradpool._arrays import Array
from gradpool._errors import InvalidArgumentError
from gradpool.torch._embedding import TableModule
from gradpool.torch._groups import ParamGroups
from gradpool.torch._tensors import to_arrays, write


class Role(enum.Enum):
    TRAINED = enum.auto()  # One of the optimizer's parameters.
    BUFFER = enum.auto()  # Such as a batch norm's statistics. A push carries its new value.
    FROZEN = enum.auto()  # A parameter that the optimizer lacks. It travels only with a load.


@dataclass(eq=False)
class _Slot:
    role: Role
    holder: Mapping[str, Any]  # A module may replace a buffer, so it is looked up each time.
    key: str
    known: Array | None = None  # The server's value, as last received.
    fingerprint: object = None  # Stands in for `known` off the CPU.

    @property
    def tensor(self) -> torch.Tensor:
        tensor: torch.Tensor = self.holder[self.key]
        return tensor


def _fingerprint(tensor: torch.Tensor) -> object:
    """A write through `.data` leaves the version alone, but hardly the sum too."""
    return tensor._version, repr(tensor.detach().sum().item())


_replicas: "weakref.WeakSet[Replica]" = weakref.WeakSet()


class Replica:
    """Names the tensors, copies the server's values in, and notices when anyone else has."""

    def __init__(self, net: torch.nn.Module, param_groups: ParamGroups) -> None:
        self.tables = {
            name or "table": module
            for name, module in net.named_modules()
            if isinstance(module, TableModule)
        }
        anchors = {id(module.anchor): name for name, module in self.tables.items()}
        # A tied parameter is listed once, under its first name.
        everything = {id(p): (name, p) for name, p in net.named_parameters()}
        trained = set()
        for i, group in enumerate(param_groups):
            for j, parameter in enumerate(group["params"]):
                everything.setdefault(id(parameter), (f"param_groups[{i}][{j}]", parameter))
                trained.add(id(parameter))

        self._names = {key: name for key, (name, _) in everything.items()} | anchors
        self._slots = {
            name: _Slot(Role.TRAINED if key in trained else Role.FROZEN, {name: tensor}, name)
            for key, (name, tensor) in everything.items()
            if key not in anchors
        }
        self._add_buffers(net)
        for name, slot in self._slots.items():
            if torch.nn.parameter.is_lazy(slot.tensor):
                raise InvalidArgumentError(
                    f"{name!r} has no shape yet; run the module once before wrapping its optimizer"
                )
        _replicas.add(self)

    def _add_buffers(self, net: torch.nn.Module) -> None:
        """Those that are not persistent are caches, and stay local."""
        seen = set()
        for prefix, module in net.named_modules():
            for key, buffer in module.named_buffers(recurse=False):
                if key not in module._non_persistent_buffers_set and id(buffer) not in seen:
                    seen.add(id(buffer))
                    name = f"{prefix}.{key}" if prefix else key
                    self._slots[name] = _Slot(Role.BUFFER, module._buffers, key)

    def name_of(self, parameter: torch.Tensor) -> str:
        return self._names[id(parameter)]

    def names(self, *roles: Role) -> list[str]:
        """Of all the variables, or of those in these roles."""
        return [name for name, slot in self._slots.items() if not roles or slot.role in roles]

    def tensors(self, names: Iterable[str]) -> dict[str, torch.Tensor]:
        return {name: self._slots[name].tensor for name in names}

    def buffer_rules(self) -> dict[str, str]:
        return {
            name: "average"
            if slot.role is Role.BUFFER and slot.tensor.is_floating_point()
            else "assign"
            for name, slot in self._slots.items()
            if slot.role is not Role.TRAINED
        }

    def changed(self, *roles: Role) -> dict[str, Array]:
        """The values that are no longer what the server last sent."""
        slots = {name: self._slots[name] for name in self.names(*roles)}
        on_host = to_arrays({n: s.tensor for n, s in slots.items() if s.tensor.is_cpu})
        changed = {}
        for name, slot in slots.items():
            if name in on_host:
                same = slot.known is not None and _native.same_bits(on_host[name], slot.known)
            elif slot.fingerprint is None:  # It has been moved off the CPU since.
                array = to_arrays({name: slot.tensor})[name]
                same = slot.known is not None and _native.same_bits(array, slot.known)
            else:
                same = slot.fingerprint == _fingerprint(slot.tensor)
            if not same:
                changed[name] = slot.tensor
        return to_arrays(changed)

    def receive(self, variables: Mapping[str, Array]) -> None:
        for name, array in variables.items():
            slot = self._slots[name]
            if slot.role is Role.FROZEN and not self._is_news(slot, array):
                continue
            tensor = slot.tensor
            write(tensor, array)
            slot.known = array
            slot.fingerprint = None if tensor.is_cpu else _fingerprint(tensor)

    def _is_news(self, slot: _Slot, array: Array) -> bool:
        """Another optimizer may be training this parameter, and must not be undone."""
        if slot.known is not None and _native.same_bits(array, slot.known):
            return False
        return not any(
            id(slot.tensor) in other._names and other._trains(slot.tensor) for other in _replicas
        )

    def _trains(self, parameter: torch.Tensor) -> bool:
        slot = self._slots.get(self.name_of(parameter))
        return slot is not None and slot.role is Role.TRAINED

    def retire(self) -> None:
        """Leaves the parameters to other optimizers."""
        _replicas.discard(self)
