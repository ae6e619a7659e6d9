"""Noticing that a net which takes local steps was given other weights."""

import weakref
from collections.abc import Callable

import torch

from gradpool.torch._devices import Fingerprint
from gradpool.torch._forms import to_stored
from gradpool.torch._ranks.channel import OnEachRank
from gradpool.torch._ranks.replica import SpreadReplica
from gradpool.torch._replica import Replica
from gradpool.torch._sharded import local
from gradpool.torch._slot import Role


class Loads:
    """Watches the parameters from `expect`, or from a load_state_dict, until `forget`."""

    def __init__(self, net: torch.nn.Module, replica: Replica) -> None:
        self._replica = replica
        self._before: Fingerprint | None = None
        hook = _Hook(weakref.WeakMethod(self._expect_here))
        self._hook = net._register_load_state_dict_pre_hook(hook)  # type: ignore[no-untyped-call]

    @staticmethod
    def of(net: torch.nn.Module, replica: Replica) -> "Loads":
        if isinstance(replica, SpreadReplica) and replica.is_sharded:
            return _ShardedLoads(net, replica)
        return Loads(net, replica)

    def expect(self) -> None:
        self._on_each_rank(self._expect_here)

    def has_happened(self) -> bool:
        return self._before is not None and any(self._on_each_rank(self._has_happened_here))

    def forget(self) -> None:
        if self._before is not None:
            self._on_each_rank(self._forget_here)

    def close(self) -> None:
        self._hook.remove()

    def _on_each_rank(self, method: Callable[[], bool | None]) -> list[bool | None]:
        return [method()]

    def _fingerprint(self) -> Fingerprint:
        tensors = self._replica.tensors(self._replica.names(Role.TRAINED, Role.FROZEN))
        return Fingerprint({name: to_stored(local(tensor)) for name, tensor in tensors.items()})

    def _expect_here(self) -> None:
        self._before = self._before or self._fingerprint()

    def _has_happened_here(self) -> bool:
        return self._before is not None and not self._before.matches(self._fingerprint())

    def _forget_here(self) -> None:
        self._before = None


class _ShardedLoads(Loads, OnEachRank):
    """A load may change no part that the first rank has."""

    def __init__(self, net: torch.nn.Module, replica: SpreadReplica) -> None:
        Loads.__init__(self, net, replica)
        OnEachRank.__init__(self, replica.channel)

    def _on_each_rank(self, method: Callable[[], bool | None]) -> list[bool | None]:
        return self.channel.run_alike(method)


class _Hook:
    """Calls a method for as long as its object lives. A copy of the net gets one that does not."""

    def __init__(self, method: "weakref.WeakMethod[Callable[[], None]] | None" = None) -> None:
        self._method = method

    def __call__(self, *arguments: object) -> None:
        if self._method is not None and (method := self._method()) is not None:
            method()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Hook, ()
