"""Messages among the ranks of one worker, and calls that the first makes for all."""

import copy
import io
import itertools
import os
import pickle
import threading
import traceback
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
import torch.distributed as dist

from gradpool._errors import Error, error_for

_T = TypeVar("_T")

# The other ranks wait for as long as the first one's calls do, and those have their own timeouts.
_FOLLOWING = timedelta(days=1)
_MEETING = timedelta(minutes=30)  # As PyTorch's own collectives wait.

# By the world, which a script may make anew, and by the ranks in it.
_channels = weakref.WeakKeyDictionary[Any, dict[tuple[int, ...], "Channel"]]()
_made = Counter[tuple[int, ...]]()  # How many channels these ranks have had.


class _Failure(NamedTuple):
    error: Exception

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, for the other ranks. An exception of the user's may fail to be unpickled."""
        is_known = isinstance(self.error, Error) or type(self.error).__module__ == "builtins"
        sent = copy.copy(self.error) if is_known else Error(repr(self.error))
        if self.error.__traceback__ is not None and not hasattr(self.error, "__notes__"):
            trace = "".join(traceback.format_tb(self.error.__traceback__))
            sent.add_note(f"It came from this worker's process {os.getpid()}:\n{trace}")
        return _Failure, (sent,)


class _Request(NamedTuple):
    key: int
    method: str
    arguments: Sequence[Any]


class _End(NamedTuple):
    outcome: Any
    views: dict[int, Any]


def _attempt(action: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return action(*arguments)
    except Exception as error:
        return _Failure(error)


def _unwrap(outcome: Any) -> Any:
    if isinstance(outcome, _Failure):
        raise outcome.error
    return outcome


class Watcher(Protocol):
    """Takes part in the beginning and the end of every joint call, while its owner lives."""

    def owner(self) -> object | None: ...
    def report(self) -> Any: ...
    def hear(self, reports: list[Any]) -> None: ...
    def view(self) -> Any: ...
    def show(self, view: Any) -> None: ...


class Channel:
    """All optimizers of the same ranks share one. Its sockets outlast the process group's.

    What fails on one rank is raised on all. Once a rank is gone, every use raises UNAVAILABLE.
    """

    def __init__(self, group: dist.ProcessGroup, members: tuple[int, ...]) -> None:
        self.rank, self.size, self.members = group.rank(), group.size(), members
        self.watchers = weakref.WeakValueDictionary[int, Watcher]()
        self._targets = weakref.WeakValueDictionary[int, "OnEachRank"]()
        self._keys = itertools.count()
        self._is_leading = False
        self._lock = threading.Lock()
        _made[members] += 1
        # torchrun's store still has the addresses of the processes that it has replaced.
        prefix = f"gradpool/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{_made[members]}"
        store = dist.PrefixStore(prefix, group.get_group_store())  # type: ignore[attr-defined]
        self._gloo: Any = dist.ProcessGroupGloo(store, self.rank, self.size, _MEETING)

    @staticmethod
    def of(group: dist.ProcessGroup) -> "Channel":
        channels = _channels.setdefault(dist.group.WORLD, {})
        members = tuple(dist.get_process_group_ranks(group))
        if members not in channels or not channels[members].is_open:
            channels[members] = Channel(group, members)
        return channels[members]

    @property
    def is_open(self) -> bool:
        return self._gloo is not None

    def abandon(self) -> None:
        """The other ranks then fail where they would have waited for this one."""
        self._gloo = None

    def add(self, target: "OnEachRank") -> int:
        self._targets[key := next(self._keys)] = target
        return key

    def _transfer(
        self,
        outgoing: Mapping[int, torch.Tensor],
        senders: Iterable[int],
        patience: timedelta = _FOLLOWING,
    ) -> dict[int, Any]:
        """Sends and receives at once, by rank."""
        received = {}
        try:
            if self._gloo is None:
                raise RuntimeError("an earlier call was cut short")
            parts = [
                (rank, part)
                for rank, data in outgoing.items()
                for part in (torch.tensor([len(data)], device="cpu"), data)
            ]
            sends = [self._gloo.send([part], rank, 0) for rank, part in parts]
            for rank in senders:
                size = torch.zeros(1, dtype=torch.int64, device="cpu")
                self._gloo.recv([size], rank, 0).wait(patience)
                received[rank] = bytearray(int(size))
                self._gloo.recv([_as_tensor(received[rank])], rank, 0).wait()
            for send in sends:
                send.wait(patience)
            return {rank: pickle.loads(data) for rank, data in received.items()}
        except BaseException as error:
            self.abandon()
            if isinstance(error, RuntimeError):
                raise error_for("UNAVAILABLE", f"this worker has lost a rank: {error}") from error
            raise

    def _others(self) -> list[int]:
        return [rank for rank in range(self.size) if rank != self.rank]

    def exchange(
        self, make: Callable[[], Sequence[Any]], patience: timedelta = _MEETING
    ) -> list[Any]:
        """On every rank: `make` gives a message for each. Returns the message from each."""
        try:
            messages = make()
            own, outgoing = messages[self.rank], {r: _pack(messages[r]) for r in self._others()}
        except Exception as error:
            own = _Failure(error)
            outgoing = dict.fromkeys(self._others(), _pack(own))
        received = self._transfer(outgoing, self._others(), patience) | {self.rank: _unwrap(own)}
        return [_unwrap(received[rank]) for rank in range(self.size)]

    def meet(self, call: str, make: Callable[[], _T], patience: timedelta = _MEETING) -> list[_T]:
        """On every rank: returns what `make` gives on each."""
        messages = self.exchange(lambda: [(call, make())] * self.size, patience)
        calls, values = zip(*messages, strict=True)
        if len(set(calls)) > 1:
            raise error_for(
                "FAILED_PRECONDITION",
                f"the ranks of a worker must make the same calls, and these are at {list(calls)}",
            )
        return list(values)

    def jointly(self, call: str, action: Callable[[], _T]) -> _T:
        """On every rank: returns what `action` does on the first, where alone it runs."""
        if self._is_leading:
            return action()
        # Holding the owners keeps the garbage collector from taking one in mid-call.
        owned = [(key, one, one.owner()) for key, one in self.watchers.items()]
        watchers = {key: one for key, one, owner in owned if owner is not None}
        reports = self.meet(call, lambda: {key: one.report() for key, one in watchers.items()})
        try:
            end = self._follow() if self.rank > 0 else self._lead(action, watchers, reports)
        except BaseException:
            self.abandon()
            raise
        for key in watchers.keys() & end.views.keys():
            watchers[key].show(end.views[key])
        outcome: _T = _unwrap(end.outcome)
        return outcome

    def _lead(
        self, action: Callable[[], Any], watchers: dict[int, Watcher], reports: list[dict[int, Any]]
    ) -> _End:
        for key, watcher in watchers.items():
            watcher.hear([report[key] for report in reports[1:] if key in report])
        self._is_leading = True
        try:
            outcome = _attempt(action)
        finally:
            self._is_leading = False
        if not self.is_open:
            _unwrap(outcome)
        end = _End(outcome, {key: watcher.view() for key, watcher in watchers.items()})
        self._transfer(dict.fromkeys(self._others(), _pack(end)), ())
        return end

    def _follow(self) -> _End:
        while isinstance(message := self._transfer({}, [0])[0], _Request):
            method = getattr(self._targets[message.key], message.method)
            self._transfer({0: _pack(_attempt(method, *message.arguments))}, ())
        end: _End = message
        return end

    def run(self, method: Callable[..., _T], arguments: Callable[[int], Sequence[Any]]) -> list[_T]:
        """Within a joint call: has each rank call its own `method`, of an OnEachRank, with the
        `arguments` for that rank. The method may begin with an `exchange`. Returns the results.
        """
        if not self._is_leading:
            raise error_for("FAILED_PRECONDITION", "every rank of the worker must make this call")
        key, name = method.__self__.key, method.__name__  # type: ignore[attr-defined]
        own = arguments(0)
        requests = {r: _pack(_Request(key, name, arguments(r))) for r in self._others()}
        # An optimizer may step aside on a thread of its own, while a loader waits.
        with self._lock:
            self._transfer(requests, ())
            results = {0: _attempt(method, *own)} | self._transfer({}, self._others())
        return [_unwrap(results[rank]) for rank in range(self.size)]

    def run_alike(self, method: Callable[..., _T], *arguments: Any) -> list[_T]:
        """As `run`, with the same arguments for all."""
        return self.run(method, lambda _: arguments)


class OnEachRank:
    """Every rank makes one, in the same order, so that Channel.run can address it."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.key = channel.add(self)


def _pack(message: Any) -> torch.Tensor:
    pickle.dump(message, file := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
    return _as_tensor(file.getbuffer())


def _as_tensor(data: bytearray | memoryview) -> torch.Tensor:
    return torch.frombuffer(data, dtype=torch.uint8)
