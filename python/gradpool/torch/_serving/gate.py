"""Keeps a net's weights still while it is being called."""

import contextlib
import functools
import inspect
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

# A call may wait for threads of its own, which must then get past an update that waits for it.
_LONGEST_YIELD_SECONDS = 1


class Gate:
    """Any number of calls may be inside at once, or one update. A call may enter again."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._inside = 0  # Threads.
        self._is_wanted = self._is_shut = False
        self._own = threading.local()
        self.on_first_call_after_fork: Callable[[], None] | None = None
        self._is_forked = False
        _gates.add(self)

    def __reduce__(self) -> tuple[type["Gate"], tuple[()]]:
        """Nobody updates a copy of a net."""
        return Gate, ()

    @property
    def is_entered(self) -> bool:
        """By this thread."""
        return getattr(self._own, "depth", 0) > 0

    def __enter__(self) -> None:
        if self._is_forked and (report := self.on_first_call_after_fork):
            self._is_forked = False
            report()
        self._enter()

    def _leave_in_child(self) -> None:
        """The other threads are gone, and one of them may have held the lock."""
        self._changed, self._inside, self._is_wanted = threading.Condition(), 1, False
        self._is_forked = True
        self.__exit__()

    def _enter(self) -> None:
        depth = getattr(self._own, "depth", 0)
        if depth == 0:
            with self._changed:
                self._changed.wait_for(lambda: not self._is_wanted, _LONGEST_YIELD_SECONDS)
                self._changed.wait_for(lambda: not self._is_shut)
                self._inside += 1
        self._own.depth = depth + 1

    def __exit__(self, *exception: object) -> None:
        self._own.depth -= 1
        if self._own.depth == 0:
            with self._changed:
                self._inside -= 1
                self._changed.notify_all()

    @contextlib.contextmanager
    def shut(self) -> Iterator[None]:
        """For one update at a time, which may itself call the net."""
        try:
            with self._changed:
                self._is_wanted = True
                self._changed.wait_for(lambda: self._inside == 0)
                self._is_shut = True
            self._own.depth = 1
            yield
        finally:
            self._own.depth = 0
            with self._changed:
                self._is_wanted = self._is_shut = False
                self._changed.notify_all()


_gates: "weakref.WeakSet[Gate]" = weakref.WeakSet()
_forking = threading.local()


def _before_fork() -> None:
    """So that no child gets a net that is half updated."""
    _forking.gates = list(_gates)
    for gate in _forking.gates:
        gate._enter()


def _after_fork(leave: Callable[[Gate], None]) -> None:
    for gate in vars(_forking).pop("gates", ()):
        leave(gate)


os.register_at_fork(
    before=_before_fork,
    after_in_parent=functools.partial(_after_fork, Gate.__exit__),
    after_in_child=functools.partial(_after_fork, Gate._leave_in_child),
)


def _call_inside(gate: Gate, method: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
    with gate:
        return method(*arguments, **named)


def _call_inner(gate: Gate, method: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
    """torch.compile cannot trace a lock, and the net's outermost call has it anyway."""
    if torch.compiler.is_compiling():
        return method(*arguments, **named)
    return _call_inside(gate, method, *arguments, **named)


def _ways_in(module: torch.nn.Module) -> set[str]:
    """A call with its hooks, `forward`, and public methods such as a user's `score`."""
    own = [kind for kind in type(module).__mro__ if not kind.__module__.startswith("torch.")]
    names = {
        name for kind in own for name, value in vars(kind).items() if inspect.isfunction(value)
    }
    return {"_call_impl", "forward"} | {
        n for n in names if n[0] != "_" and not hasattr(torch.nn.Module, n)
    }


def guard(net: torch.nn.Module, gate: Gate) -> Callable[[], None]:
    """Has every call of the net or of a part go through the gate. Returns what undoes that."""
    undo = contextlib.ExitStack()
    for module in net.modules():
        call = _call_inside if module is net else _call_inner
        attributes = vars(module)
        for name in _ways_in(module):
            if name in attributes:
                undo.callback(attributes.__setitem__, name, attributes[name])
            else:
                undo.callback(attributes.pop, name, None)
            method = getattr(module, name)
            # Unlike a closure, a partial follows the module into a copy of the net.
            attributes[name] = functools.partial(call, gate, method)
            attributes[name].__wrapped__ = method
    return undo.close
