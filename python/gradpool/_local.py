"""Local steps for a worker with an update of its own."""

import contextlib
import sys
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, Protocol, Self

import numpy as np

from gradpool import _check, _native
from gradpool._arrays import Array
from gradpool._errors import Error
from gradpool._layout import Layout, Tree, flatten

DEFAULT_EVERY: int = _native.default_every
# For each wait of a merge at exit. A push whose wait runs out still counts.
_EXIT_SECONDS = 10.0


class Keeper(Protocol):
    """What has a worker's variables, as C++'s LocalVariables. One that can copy has `_rebase`."""

    def _read(self, names: list[str]) -> Mapping[str, Array]: ...
    def _write(self, values: Mapping[str, Array]) -> None: ...
    def _begin_copy(self, names: list[str], on_filled: Any) -> Mapping[str, Array] | None: ...
    def close(self, *, timeout: float | None = None) -> None: ...


class _Closable(Protocol):
    def close(self, *, timeout: float | None = None) -> None: ...


_keepers: "weakref.WeakSet[_Closable]" = weakref.WeakSet()


def merge_before_exit() -> None:
    """A script that ends without `close` loses nothing by it, unless it ends with an error."""
    for keeper in () if hasattr(sys, "last_value") else list(_keepers):
        with contextlib.suppress(Error):
            keeper.close(timeout=_EXIT_SECONDS)


def open_steps(
    model: Any,
    keeper: Keeper,
    names: Iterable[str] | None,
    every: int,
    fragments: int,
    overlap: int,
    wait: bool,
) -> Any:
    """Writes the job's values into `keeper`, and returns the native local steps."""
    native = _native.local_steps(
        model,
        _check.integer("every", every),
        _check.integer("fragments", fragments),
        _check.integer("overlap", overlap),
        _check.flag("wait", wait),
        None if names is None else list(names),
        weakref.ref(keeper),
        None,
    )
    _keepers.add(keeper)
    return native


def encode_step(weight: Any, metrics: Any, timeout: Any) -> tuple[object, ...]:
    numbers = {} if metrics is None else _check.numbers("metrics", metrics)
    return _check.number("weight", weight), numbers, _check.timeout(timeout)


class LocalSteps:
    """See Model.local_steps. Update `variables` in any way, and call `step` after each update."""

    def __init__(self, model: Any, *options: Any) -> None:
        self._model = model  # Keeps its client open.
        self._layout: Layout = model._layout
        self.variables: Tree = {}
        self._native = open_steps(model._native, self, None, *options)

    def _read(self, names: list[str]) -> dict[str, Array]:
        flat = flatten("variables", self.variables)
        return self._layout.variables({name: flat[name] for name in names if name in flat})

    def _begin_copy(self, names: list[str], on_filled: Any) -> None:
        """Arrays are read where they are."""

    def _write(self, values: Mapping[str, Array]) -> None:
        """In place where that can be done, so that the caller's references stay good."""
        flat = flatten("variables", self.variables)
        for name, value in values.items():
            own = flat.get(name)
            if type(own) is np.ndarray and own.shape == value.shape and own.flags.writeable:
                own[...] = value
                continue
            *parents, key = self._layout.path_of(name)
            tree = self.variables
            for parent in parents:
                tree = tree.setdefault(parent, {})
            tree[key] = value.copy()

    @property
    def global_step(self) -> int:
        """The merges that this worker has taken in. Each fragment's counts as one."""
        return int(self._native.bookmark[1])

    @property
    def local_step(self) -> int:
        """The local steps of all workers, over `start_quorum`."""
        return int(self._native.local_step)

    @property
    def metrics(self) -> dict[str, float]:
        """The weighted means over all workers, in the last merge."""
        return dict(self._native.metrics)

    def step(
        self,
        *,
        weight: float = 1,
        metrics: Mapping[str, Any] | None = None,
        timeout: float | None = None,
    ) -> None:
        """Counts one update, with the batches in hand, and sends and receives what is due.

        weight: Its share of a merge, usually the size of its batch.
        """
        self._native.step(*encode_step(weight, metrics, timeout))

    def merge(self, *, timeout: float | None = None) -> None:
        """Merges all that this worker has, and leaves the job's values in `variables`."""
        self._native.merge(_check.timeout(timeout))

    def close(self, *, timeout: float | None = None) -> None:
        """As `merge`, and no merge then waits for this worker until its next `step`."""
        _keepers.discard(self)
        self._native.close(_check.timeout(timeout))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        """After an error the variables may be half updated, and are not merged."""
        if kind is None:
            self.close()
            return
        _keepers.discard(self)
        with contextlib.suppress(Error):
            self._model.leave(timeout=_EXIT_SECONDS)
