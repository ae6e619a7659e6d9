"""This worker's copy of the variables: a module's parameters and buffers."""

import gc
import threading
import weakref
from collections.abc import Iterable, Mapping

import torch

from gradpool._arrays import Array, DType
from gradpool._errors import InvalidArgumentError
from gradpool.torch._embedding import TableModule
from gradpool.torch._groups import ParamGroups
from gradpool.torch._slot import Role, Slot
from gradpool.torch._tensors import to_arrays

_replicas: "weakref.WeakSet[Replica]" = weakref.WeakSet()
_replicas_lock = threading.Lock()


def _open_replicas() -> list["Replica"]:
    with _replicas_lock:
        return list(_replicas)


def _is_taken(module: TableModule) -> bool:
    def look() -> bool:
        return any(module in replica.tables.values() for replica in _open_replicas())

    if not look():
        return False
    gc.collect()  # An optimizer that was dropped lingers if it has a scheduler.
    return look()


def _tables_of(net: torch.nn.Module, trained: set[int]) -> dict[str, TableModule]:
    """Those that the optimizer lists, and those left over that have an optimizer of their own."""
    tables = {}
    for name, module in net.named_modules():
        if not isinstance(module, TableModule):
            continue
        name = name or "table"
        is_listed = id(module.anchor) in trained
        if is_listed and _is_taken(module):
            raise InvalidArgumentError(
                f"the table {name!r} belongs to another DistributedOptimizer, and can have only "
                "one. Close that one, or wrap the optimizer that lists the table first"
            )
        if is_listed or (module.table.optimizer is not None and not _is_taken(module)):
            tables[name] = module
    return tables


class Replica:
    """Names the tensors, copies the server's values in, and notices when anyone else has.

    Where several optimizers share a net, each leaves alone what is another's while that is open.
    """

    def __init__(self, net: torch.nn.Module, param_groups: ParamGroups) -> None:
        trained = {id(parameter) for group in param_groups for parameter in group["params"]}
        self.param_groups = param_groups
        self.tables = _tables_of(net, trained)
        anchors = {id(m.anchor) for m in net.modules() if isinstance(m, TableModule)}
        # A tied parameter is listed once, under its first name.
        everything = {id(p): (name, p) for name, p in net.named_parameters()}
        for i, group in enumerate(param_groups):
            for j, parameter in enumerate(group["params"]):
                everything.setdefault(id(parameter), (f"param_groups[{i}][{j}]", parameter))

        self._names = {key: name for key, (name, _) in everything.items()}
        self._names |= {id(module.anchor): name for name, module in self.tables.items()}
        self._slots = {
            name: Slot(Role.TRAINED if key in trained else Role.FROZEN, {name: tensor}, name)
            for key, (name, tensor) in everything.items()
            if key not in anchors
        }
        self._add_buffers(net, trained)
        for name, slot in self._slots.items():
            if torch.nn.parameter.is_lazy(slot.tensor):
                raise InvalidArgumentError(
                    f"{name!r} has no shape yet; run the module once before wrapping its optimizer"
                )
        self._by_role = {
            role: {name: slot for name, slot in self._slots.items() if slot.role is role}
            for role in Role
        }
        self.aliases = self._find_aliases(net)
        self._ceded: weakref.WeakKeyDictionary[Replica, set[str]] = weakref.WeakKeyDictionary()

    def _add_buffers(self, net: torch.nn.Module, trained: set[int]) -> None:
        """Those that are not persistent are caches, and stay local."""
        seen = set()
        closeness: dict[str, int] = {}
        for prefix, module in net.named_modules():
            closeness[prefix] = closeness.get(prefix.rpartition(".")[0], 0)
            if any(id(parameter) in trained for parameter in module.parameters()):
                closeness[prefix] += 1
            for key, buffer in module.named_buffers(recurse=False):
                if key not in module._non_persistent_buffers_set and id(buffer) not in seen:
                    seen.add(id(buffer))
                    name = f"{prefix}.{key}" if prefix else key
                    self._slots[name] = Slot(Role.BUFFER, module._buffers, key, closeness[prefix])

    def _find_aliases(self, net: torch.nn.Module) -> dict[str, str]:
        """The further keys that a state_dict has for tied tensors, each with its variable."""
        variables = {id(slot.tensor): name for name, slot in self._slots.items()}
        aliases = {}
        for prefix, module in net.named_modules(remove_duplicate=False):
            for key, tensor in [*module._parameters.items(), *module._buffers.items()]:
                name = f"{prefix}.{key}" if prefix else key
                is_saved = key not in module._non_persistent_buffers_set
                if is_saved and id(tensor) in variables and name not in self._slots:
                    aliases[name] = variables[id(tensor)]
        return aliases

    def open(self) -> None:
        """Settles with the other optimizers who owns each tensor that they have in common."""
        mine = {id(slot.tensor): (name, slot) for name, slot in self._slots.items()}
        for other in _open_replicas():
            for their_name, theirs in other._slots.items():
                if id(theirs.tensor) not in mine:
                    continue
                name, slot = mine[id(theirs.tensor)]
                if slot.role is not Role.BUFFER and slot.role is theirs.role:
                    continue
                if theirs.role is Role.TRAINED or theirs.closeness > slot.closeness:
                    self._ceded.setdefault(other, set()).add(name)
                else:
                    other._ceded.setdefault(self, set()).add(their_name)
        with _replicas_lock:
            _replicas.add(self)

    def retire(self) -> None:
        """Leaves the tensors and tables to other optimizers."""
        with _replicas_lock:
            _replicas.discard(self)
        for other in _open_replicas():
            other._ceded.pop(self, None)

    def _not_owned(self) -> set[str]:
        return set().union(*self._ceded.values()) if self._ceded else set()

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

    def owned(self) -> dict[str, Array]:
        not_owned = self._not_owned()
        return to_arrays(self.tensors(name for name in self._slots if name not in not_owned))

    def changed(self, *roles: Role) -> dict[str, Array]:
        """The owned values that are no longer what the server last sent."""
        not_owned = self._not_owned()
        tensors = {
            name: slot.tensor
            for role in roles or Role
            for name, slot in self._by_role[role].items()
            if name not in not_owned and not slot.holds(slot.known)
        }
        return to_arrays(tensors) if tensors else {}

    def overwritten(self) -> set[str]:
        """Those that were received rounded, and that PyTorch has written to since."""
        return {name for name, slot in self._slots.items() if slot.is_overwritten()}

    def unrounded(
        self, weights: Mapping[str, Array], exact: Mapping[str, Array]
    ) -> dict[str, Array]:
        """This worker's `weights`, with `exact` values for elements that are as a step rounded."""
        return {name: self._slots[name].unrounded(w, exact[name]) for name, w in weights.items()}

    def has_received(self, variables: Mapping[str, Array]) -> bool:
        """Whether these are the values that the server last sent, but for any rounding."""
        return all(self._slots[name].stands_for(array) for name, array in variables.items())

    def refine(self, variables: Mapping[str, Array]) -> None:
        """Takes the exact values of what was received rounded. Local changes stay."""
        not_owned = self._not_owned()
        for name, array in variables.items():
            if name not in not_owned:
                self._slots[name].refine(array)

    def receive(self, variables: Mapping[str, Array], rounding: DType | None = None) -> None:
        """`rounding` is the dtype to which the trained float32 variables have been rounded."""
        not_owned = self._not_owned()
        for name, array in variables.items():
            self._slots[name].receive(array, rounding, name not in not_owned)
