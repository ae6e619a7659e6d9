"""Work that one worker does, and that goes to another if that one fails."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any, Self

from gradpool import _check
from gradpool._errors import Error
from gradpool._loader import PARTING_SECONDS
from gradpool._results import Bookmark

# The client for which each thread is doing a task: by thread, server, model and key.
_doing: dict[tuple[int, str, str, str], Any] = {}


class Task:
    """`held` gives the result that the work is on, or None for the handle's last."""

    def __init__(
        self,
        model: Any,
        key: str,
        wait: bool,
        timeout: float | None,
        held: Callable[[], Bookmark | None],
    ) -> None:
        self._native, self._client = model._native, model._client
        self._key = _check.text("key", key)
        self._wait = _check.flag("wait", wait)
        self._timeout = _check.timeout(timeout)
        self._held = held
        self._place = threading.get_ident(), self._client.address, model.name, self._key
        self.is_won = False
        self.job: Bookmark | None = None  # What a pull would have given when the wait ended.

    def __enter__(self) -> Self:
        # A thread that is doing the task already would wait for itself.
        if self._place in _doing and not _doing[self._place]._is_closed:
            return self
        self.is_won, self.job = self._native.begin_task(
            self._key, self._wait, self._held(), self._timeout
        )
        if self.is_won:
            _doing[self._place] = self._client
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        if not self.is_won:
            return
        _doing.pop(self._place, None)
        if kind is None and not self._client._is_closed:
            self._native.finish_task(self._key, self._held(), self._timeout)
        else:
            with contextlib.suppress(Error):
                self._native.abandon_task(self._key, PARTING_SECONDS)
