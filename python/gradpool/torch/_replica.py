"""This worker's copy of the variables: a module's parameters and buffers."""

import gc
import math
import threading
import weakref
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from gradpool._arrays import Array, DType
from gradpool._errors import InvalidArgumentError
from gradpool.torch import _forms, _sharded
from gradpool.torch._base import Base
from gradpool.torch._bulk import Bulk
from gradpool.torch._extras import Extra, Extras
from gradpool.torch._groups import ParamGroups
from gradpool.torch._keys import join_key, owner_of, plain_key, stored_name
from gradpool.torch._memos import without_memos
from gradpool.torch._slot import Role, Slot
from gradpool.torch._table_module import TableModule
from gradpool.torch._tensors import to_arrays, write
from gradpool.torch._watch import Watch

_replicas: "weakref.WeakSet[Replica]" = weakref.WeakSet()
_replicas_lock = threading.Lock()


def _open_replicas() -> list["Replica"]:
    with _replicas_lock:
        return list(_replicas)


def _is_finite(tensor: torch.Tensor) -> bool:
    return bool(tensor.to_dense().isfinite().all())


def _cannot_be_averaged(slot: Slot) -> bool:
    return slot.known is not None and not slot.holds(slot.known) and not _is_finite(slot.tensor)


def _is_taken(module: TableModule) -> bool:
    def look() -> bool:
        return any(module in replica.tables.values() for replica in _open_replicas())

    if not look():
        return False
    gc.collect()  # An optimizer that was dropped lingers if it has a scheduler.
    return look()


def _tables_of(
    net: torch.nn.Module, trained: set[int], stored: Collection[str]
) -> dict[str, TableModule]:
    """Those that the optimizer lists, and those left over that have an optimizer of their own."""
    tables = {}
    for name, module in net.named_modules():
        if not isinstance(module, TableModule):
            continue
        name = stored_name(plain_key(net, name) or "table", stored)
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

    takes_sharded = False

    def __init__(
        self,
        net: torch.nn.Module,
        param_groups: ParamGroups,
        stored: Mapping[str, Any] | None,
        share_frozen: bool,
    ) -> None:
        """`stored` is the layout of the model, if that exists."""
        listed = {id(parameter) for group in param_groups for parameter in group["params"]}
        self.param_groups = param_groups
        self.base = Base()
        self.tables = _tables_of(net, listed, stored["tables"] if stored else ())
        self._stored = stored["variables"] if stored else None
        self._slots: dict[str, Slot] = {}
        self._names = {id(module.anchor): name for name, module in self.tables.items()}
        self._variables: dict[str, str] = {}  # By each key that a state_dict has for them.
        self._unfit: dict[str, Slot] = {}  # Those that now travel as extras.
        if stored:
            self._add_missing_buffers(net, stored)
        self._add_modules(net, listed, share_frozen)
        self.base.take_checksums()
        for i, group in enumerate(param_groups):
            for j, parameter in enumerate(group["params"]):
                if id(parameter) not in self._names:
                    key = f"param_groups[{i}][{j}]"
                    self._add_parameter(key, {key: parameter}, key, listed)
        self._by_role = {
            role: {name: slot for name, slot in self._slots.items() if slot.role is role}
            for role in Role
        }
        self._bulk = Bulk(self._by_role[Role.TRAINED])
        self._watches = {role: Watch() for role in Role}
        self._ceded: weakref.WeakKeyDictionary[Replica, set[str]] = weakref.WeakKeyDictionary()
        self._unbounded = {
            name
            for name, slot in self._by_role[Role.BUFFER].items()
            if _forms.has_arithmetic(slot.tensor) and not _is_finite(slot.tensor)
        }
        is_variable = weakref.WeakMethod(self._is_variable)
        self.extras = Extras(net, lambda key, value: is_variable()(key, value))  # type: ignore[misc]
        self._find_unfit(Role.BUFFER)

    def _add_missing_buffers(self, net: torch.nn.Module, stored: Mapping[str, Any]) -> None:
        """The job's first worker may have filled in buffers that this net fills in at first use."""
        own = {
            plain_key(net, path): t for path, t in [*net.named_buffers(), *net.named_parameters()]
        }
        for name, form in stored["buffers"].items():
            old = own.get(name)
            if old is not None and (is_lazy(old) or old.numel() > 1 or list(old.shape) == form[1]):
                continue
            module, key = owner_of(net, name)
            if module is not None and (key in module._buffers or not hasattr(module, key)):
                like = old if old is not None else next(net.parameters(), torch.zeros(0))
                module._buffers[key] = _forms.zeros(form, like.device)

    def _add_modules(self, net: torch.nn.Module, listed: set[int], share_frozen: bool) -> None:
        """A tied tensor is one variable, under the first of its keys."""
        closeness: dict[str, int] = {}
        saved = {id(v): k for k, v in reversed(net.state_dict(keep_vars=True).items())}
        for prefix, module in net.named_modules(remove_duplicate=False):
            closeness[prefix] = closeness.get(prefix.rpartition(".")[0], 0)
            if any(id(parameter) in listed for parameter in module.parameters()):
                closeness[prefix] += 1
            for holder in (module._parameters, module._buffers):
                for attribute, tensor in holder.items():
                    # Buffers that are not persistent are caches, and stay local.
                    is_cache = (
                        holder is module._buffers
                        and attribute in module._non_persistent_buffers_set
                    )
                    is_anchor = isinstance(module, TableModule) and tensor is module.anchor
                    if tensor is None or is_cache or is_anchor or tensor.is_quantized:
                        continue
                    path = join_key(prefix, attribute)
                    if holder is module._parameters and not (share_frozen or tensor.requires_grad):
                        self._names[id(tensor)] = key = plain_key(net, path)
                        self.base.parameters[key] = tensor
                        continue
                    if id(tensor) in self._names:
                        self._variables[plain_key(net, path)] = self._names[id(tensor)]
                        continue
                    key = plain_key(net, saved.get(id(tensor), path))
                    if self._stored and key not in self._stored and path in self._stored:
                        key = path
                    if holder is module._parameters:
                        self._add_parameter(key, holder, attribute, listed)
                    else:
                        self._add_buffer(key, holder, attribute, closeness[prefix])

    def _add(self, key: str, role: Role, holder: dict[str, Any], attribute: str) -> Slot:
        tensor = holder[attribute]
        _forms.check_can_travel(key, tensor)
        if _sharded.is_sharded(tensor):
            if not self.takes_sharded:
                raise InvalidArgumentError(
                    f"{key!r} is sharded, so its ranks are one worker. Pass their process group, "
                    "as group="
                )
            holder = {attribute: tensor}  # FSDP puts the gathered one in its place for a while.
        name = self._variables[key] = self._names[id(tensor)] = stored_name(key, self._stored or ())
        slot = self._slots[name] = Slot(role, holder, attribute, _sharded.local(tensor).shape)
        return slot

    def _add_parameter(
        self, key: str, holder: dict[str, Any], attribute: str, listed: set[int]
    ) -> None:
        parameter = holder[attribute]
        if id(parameter) in listed and _forms.has_arithmetic(parameter):
            self._add(key, Role.TRAINED, {attribute: parameter}, attribute)
        elif id(parameter) in listed and parameter.requires_grad:
            raise InvalidArgumentError(
                f"{key!r} is {parameter.dtype}, which no optimizer can train; freeze it"
            )
        else:
            self._add(key, Role.FROZEN, holder, attribute)

    def _add_buffer(self, key: str, holder: dict[str, Any], attribute: str, closeness: int) -> None:
        form = self._stored.get(stored_name(key, self._stored)) if self._stored else None
        if self._stored and form is None:  # It appeared after the job began.
            return
        slot = self._add(key, Role.BUFFER, holder, attribute)
        slot.closeness = closeness
        slot.own()
        if form is not None and math.prod(form[1]) <= 1 and _forms.is_plain(slot.tensor):
            slot.shape = torch.Size(form[1])  # It may have got its shape after the job began.

    def _is_variable(self, key: str, value: Any) -> bool:
        name = self._variables.get(key)
        if name is None and self.base.has_key(key):
            return True
        if name is None and isinstance(value, torch.Tensor):
            slot = self._slots.get(name := self._names.get(id(value), ""))
            return (
                slot is not None and slot.holder.get(slot.key) is value and name not in self._unfit
            )
        return name is not None and name not in self._unfit

    def _find_unfit(self, *roles: Role) -> None:
        self._make_extras(
            [
                name
                for role in roles
                if role is not Role.TRAINED
                for name, slot in self._by_role[role].items()
                if not slot.fits() or (name in self._unbounded and _cannot_be_averaged(slot))
            ]
        )

    def _make_extras(self, names: Iterable[str]) -> None:
        for name in names:
            self._unfit[name] = self._by_role[self._slots[name].role].pop(name)
            self.extras.look_again()

    def changed_extras(self) -> dict[str, Extra]:
        self._find_unfit(Role.BUFFER, Role.FROZEN)
        keys = self._variables.items() if self._unfit else ()
        return self.extras.changed(tuple(key for key, name in keys if name in self._unfit))

    def receive_extras(
        self, news: Mapping[str, Extra], is_all: bool, offered: Mapping[str, Extra]
    ) -> None:
        news = without_memos(news)
        names = {self._variables[key] for key in news if key in self._variables}
        self._make_extras(
            n for n in names - self._unfit.keys() if self._slots[n].role is not Role.TRAINED
        )
        self.extras.receive(news, is_all, offered)

    def exports(self) -> dict[str, Any]:
        """For the keys that `gradpool export` cannot tell from the variables."""
        keys_of = Counter(self._variables.values())
        exports = {}
        for key, name in self._variables.items():
            tensor = self.tensors([name])[name]
            if keys_of[name] > 1 or not _forms.is_plain(tensor):
                exports[key] = {"variable": name, "form": _forms.form_of(tensor)}
        return exports

    def initial_values(self) -> dict[str, Array]:
        """Of every variable."""
        return to_arrays(
            {
                name: slot.tensor.new_zeros(slot.shape) if name in self._unfit else slot.shared()
                for name, slot in self._slots.items()
            }
        )

    def open(self) -> None:
        """Settles with the other optimizers who owns each tensor that they have in common."""
        mine = {id(s.tensor): (name, s) for name, s in self._slots.items() if s.fits()}
        for other in _open_replicas():
            for their_name, theirs in other._slots.items():
                if not theirs.fits() or id(theirs.tensor) not in mine:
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
        self._bulk.stop_mapping()
        with _replicas_lock:
            _replicas.discard(self)
        for other in _open_replicas():
            other._ceded.pop(self, None)

    def _not_owned(self) -> set[str]:
        """Another optimizer's, or no longer a variable."""
        return set(self._unfit).union(*self._ceded.values()) if self._ceded else set(self._unfit)

    def name_of(self, parameter: torch.Tensor) -> str:
        return self._names[id(parameter)]

    def names(self, *roles: Role) -> list[str]:
        """Of all the variables, or of those in these roles."""
        return [name for name, slot in self._slots.items() if not roles or slot.role in roles]

    def tensors(self, names: Iterable[str]) -> dict[str, torch.Tensor]:
        """As the net has them, sharded or not."""
        return {name: (slot := self._slots[name]).holder[slot.key] for name in names}

    def buffer_rules(self) -> dict[str, str]:
        return {
            name: "average"
            if slot.role is Role.BUFFER and _forms.has_arithmetic(slot.tensor)
            else "assign"
            for name, slot in self._slots.items()
            if slot.role is not Role.TRAINED
        }

    def read(self, names: Iterable[str]) -> dict[str, Array]:
        return to_arrays({name: self._slots[name].shared() for name in names})

    def whole_and_owned(self, names: Collection[str]) -> dict[str, torch.Tensor] | None:
        """Their tensors, unless this process may not simply write to them."""
        return self.tensors(names) if self._not_owned().isdisjoint(names) else None

    def may_overlay(self) -> bool:
        return self._bulk.may_move

    def forget_received(self, role: Role) -> None:
        """Frees the values last received, for a caller that never asks what has changed."""
        for slot in self._by_role[role].values():
            slot.known = None

    def owned(self) -> dict[str, Array]:
        self._find_unfit(*Role)
        not_owned = self._not_owned()
        return to_arrays({n: s.shared() for n, s in self._slots.items() if n not in not_owned})

    def changed(self, *roles: Role) -> dict[str, Array]:
        """The owned values that are no longer what the server last sent."""
        self._find_unfit(*roles or Role)
        not_owned = self._not_owned()
        changed: dict[str, Array] = {}
        tensors: dict[str, torch.Tensor] = {}
        for role in roles or Role:
            if role is Role.TRAINED and self._bulk.are_unchanged():
                continue
            if away := self._off_cpu(role, not_owned):
                changed |= self._watches[role].changed(away)
            for name, slot in self._by_role[role].items():
                if name in not_owned or name in away:
                    continue
                if slot.holds(slot.known, view := slot.in_place()):
                    continue
                if view is None:
                    tensors[name] = slot.shared()
                else:
                    changed[name] = view
        return changed | to_arrays(tensors) if tensors else changed

    def _off_cpu(self, role: Role, not_owned: Collection[str]) -> dict[str, Slot]:
        slots = self._by_role[role].items()
        return {n: slot for n, slot in slots if n not in not_owned and slot.is_off_cpu()}

    def masks(self, changed: Mapping[str, Array]) -> dict[str, Array]:
        """The elements that this worker has changed."""
        return {name: self._slots[name].mask(array) for name, array in changed.items()}

    def moved(self, variables: Mapping[str, Array]) -> dict[str, Array]:
        """The elements that the server has changed since this worker received them."""
        return {name: self._slots[name].moved(array) for name, array in variables.items()}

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

    def receive(
        self, variables: Mapping[str, Array], rounding: DType | None = None, is_usual: bool = False
    ) -> None:
        """`rounding` is the dtype to which the trained float32 variables have been rounded.

        is_usual: As for Bulk.receive.
        """
        not_owned = self._not_owned()
        if self._by_role[Role.TRAINED].keys().isdisjoint(not_owned):
            variables = self._bulk.receive(variables, rounding, is_usual)
        roles = {self._slots[name].role for name in variables}
        away = {role: self._off_cpu(role, not_owned) for role in roles}
        current = to_arrays(
            {
                name: slot.tensor
                for slots in away.values()
                for name, slot in slots.items()
                if name in variables and slot.may_hold(variables[name])
            }
        )
        exact: list[tuple[torch.Tensor, Array]] = []
        rounded: list[tuple[torch.Tensor, Array]] = []
        narrows = rounding is not None and rounding.name == "bfloat16"
        for name, array in variables.items():
            slot = self._slots[name]
            is_owned = name not in not_owned and (slot.role is Role.TRAINED or slot.fits())
            writes = rounded if narrows and slot.role is Role.TRAINED else exact
            slot.receive(array, rounding, is_owned, current.get(name), writes)
        write(exact)
        write(rounded, narrows=True)
        for role, slots in away.items():
            if slots:
                self._watches[role].note_received(slots, variables)
