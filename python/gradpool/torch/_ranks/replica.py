"""A copy of the variables that is spread over the ranks."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from gradpool._arrays import Array, DType
from gradpool._errors import InvalidArgumentError
from gradpool.torch import _forms, _sharded
from gradpool.torch._extras import Extra
from gradpool.torch._groups import ParamGroups
from gradpool.torch._ranks.channel import Channel, OnEachRank
from gradpool.torch._replica import Replica
from gradpool.torch._slot import Role


class SpreadReplica(Replica, OnEachRank):
    """Each rank's slots have its own parts. On the first, the methods deal in whole variables.

    Of a tensor that is not sharded, the first rank's value counts, as DDP has it for buffers.
    """

    takes_sharded = True

    def __init__(
        self,
        channel: Channel,
        net: torch.nn.Module,
        param_groups: ParamGroups,
        stored: Mapping[str, Any] | None,
        share_frozen: bool,
    ) -> None:
        OnEachRank.__init__(self, channel)
        _sharded.reshard(_sharded.sharded_modules(net))
        # The model may have been created between two ranks' looks at it.
        stored = channel.meet("wrapping", lambda: stored)[0]
        Replica.__init__(self, net, param_groups, stored, share_frozen)
        self.pulled: Mapping[str, Array] = {}  # This rank's portion of a result, until `receive`.
        tensors = self.tensors(self.names())
        self._shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        if any(s != self._shapes for s in channel.meet("wrapping", lambda: self._shapes)):
            raise InvalidArgumentError("the ranks of this group have different nets")
        sharded = {name: tensor for name, tensor in tensors.items() if _sharded.is_sharded(tensor)}
        self._bounds = channel.meet(
            "wrapping", lambda: {name: _sharded.bounds_of(name, t) for name, t in sharded.items()}
        )
        self._sources = {name: self._find_sources(name, tensor) for name, tensor in sharded.items()}

    @property
    def is_sharded(self) -> bool:
        return bool(self._sources)

    def _find_sources(self, name: str, tensor: Any) -> list[int]:
        """One rank for each distinct part."""
        if self._slots[name].role is Role.BUFFER or not _forms.is_plain(tensor):
            raise InvalidArgumentError(f"{name!r} cannot travel while it is sharded")
        if sorted(mesh := tensor.device_mesh.mesh.flatten().tolist()) != sorted(
            self.channel.members
        ):
            raise InvalidArgumentError(
                f"{name!r} is on a mesh of the ranks {mesh}, and group= has "
                f"{list(self.channel.members)}. They must be the same"
            )
        ranks = {self._bounds[rank][name]: rank for rank in reversed(range(self.channel.size))}
        return list(ranks.values())

    def _is_source(self, name: str, rank: int, destination: int = 0) -> bool:
        return rank in self._sources.get(name, [destination])

    def _part(self, name: str, array: Array, rank: int) -> Array:
        if name not in self._sources:
            return array
        return np.ascontiguousarray(array[_sharded.index_of(self._bounds[rank][name])])

    def _join(self, by_rank: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """Each has only what its rank is the source of."""
        joined: dict[str, Any] = {}
        for rank, parts in enumerate(by_rank):
            for name, part in parts.items():
                if name not in self._sources:
                    joined[name] = part
                    continue
                if name not in joined:
                    joined[name] = np.empty(self._shapes[name], part.dtype)
                joined[name][_sharded.index_of(self._bounds[rank][name])] = part
        return joined

    def gather(
        self, read: Callable[[list[str]], Mapping[str, Any]], destinations: Mapping[str, int]
    ) -> dict[str, Any]:
        """On every rank: whole values for the names that are this rank's, from parts it `read`s."""
        rank, ranks = self.channel.rank, range(self.channel.size)

        def messages() -> list[dict[str, Any]]:
            parts = read([n for n, to in destinations.items() if self._is_source(n, rank, to)])
            return [{n: part for n, part in parts.items() if destinations[n] == r} for r in ranks]

        return self._join(self.channel.exchange(messages))

    def _call_here(self, method: str, *arguments: Any) -> Any:
        return getattr(Replica, method)(self, *arguments)

    def _read_here(self, method: str, *arguments: Any) -> dict[str, Array]:
        values = self._call_here(method, *arguments)
        return {n: value for n, value in values.items() if self._is_source(n, self.channel.rank)}

    def _by_parts(self, method: str, *arrays: Mapping[str, Array]) -> dict[str, Array]:
        """For a method that works element by element."""

        def arguments(rank: int) -> list[Any]:
            names = [name for name in next(iter(arrays), ()) if self._is_source(name, rank)]
            return [method, *({n: self._part(n, some[n], rank) for n in names} for some in arrays)]

        return self._join(self.channel.run(self._read_here, arguments))

    def _changed_here(self, roles: Sequence[Role]) -> set[str]:
        if self.channel.rank == 0:
            return set(Replica.changed(self, *roles))
        return self._sources.keys() & Replica.changed(self, *roles) if self._sources else set()

    def _receive_here(self, variables: Mapping[str, Array] | None, rounding: DType | None) -> None:
        wholes, self.pulled = self.pulled if variables is None else variables, {}
        ranks = range(self.channel.size)
        parts = self.channel.exchange(
            lambda: [{n: self._part(n, value, r) for n, value in wholes.items()} for r in ranks]
        )
        Replica.receive(self, {n: part for some in parts for n, part in some.items()}, rounding)

    def initial_values(self) -> dict[str, Array]:
        return self._by_parts("initial_values")

    def owned(self) -> dict[str, Array]:
        return self._by_parts("owned")

    def read(self, names: Iterable[str]) -> dict[str, Array]:
        names = list(names)
        parts = self.channel.run(
            self._call_here, lambda rank: ["read", [n for n in names if self._is_source(n, rank)]]
        )
        return self._join(parts)

    def changed(self, *roles: Role) -> dict[str, Array]:
        if not self._sources or roles == (Role.BUFFER,):
            return Replica.changed(self, *roles)
        names = set[str]().union(*self.channel.run_alike(self._changed_here, roles))
        return self.read(sorted(names)) if names else {}

    def masks(self, changed: Mapping[str, Array]) -> dict[str, Array]:
        return self._by_parts("masks", changed)

    def moved(self, variables: Mapping[str, Array]) -> dict[str, Array]:
        return self._by_parts("moved", variables)

    def unrounded(
        self, weights: Mapping[str, Array], exact: Mapping[str, Array]
    ) -> dict[str, Array]:
        return self._by_parts("unrounded", weights, exact)

    def has_received(self, variables: Mapping[str, Array]) -> bool:
        return all(self._with_parts("has_received", variables))

    def refine(self, variables: Mapping[str, Array]) -> None:
        self._with_parts("refine", variables)

    def _with_parts(self, method: str, variables: Mapping[str, Array]) -> list[Any]:
        return self.channel.run(
            self._call_here,
            lambda rank: [
                method,
                {n: self._part(n, value, rank) for n, value in variables.items()},
            ],
        )

    def overwritten(self) -> set[str]:
        return set[str]().union(*self.channel.run_alike(self._call_here, "overwritten"))

    def whole_and_owned(self, names: Collection[str]) -> None:
        return None

    def may_overlay(self) -> bool:
        return False

    def forget_received(self, role: Role) -> None:
        self.channel.run_alike(self._call_here, "forget_received", role)

    def receive_extras(
        self, news: Mapping[str, Extra], is_all: bool, offered: Mapping[str, Extra]
    ) -> None:
        due = {key: self.extras.known[key] for key in offered if key in self.extras.known}
        others = ["receive_extras", news if is_all else due | dict(news), is_all, {}]
        first = ["receive_extras", news, is_all, offered]
        self.channel.run(self._call_here, lambda rank: others if rank > 0 else first)

    def receive(
        self, variables: Mapping[str, Any], rounding: DType | None = None, is_usual: bool = False
    ) -> None:
        """None stands for a value that one of the ranks has `pulled`."""
        own = {name: value for name, value in variables.items() if value is not None}
        is_pulled = len(own) < len(variables)
        first = {**self.pulled, **own} if is_pulled else own
        others: dict[str, Array] | None = None if is_pulled else {}
        self.channel.run(self._receive_here, lambda rank: [others if rank > 0 else first, rounding])
