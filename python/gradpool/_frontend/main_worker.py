"""Who does what rank 0 did."""

import atexit
import contextlib
import sys
import time
import weakref
from collections.abc import Callable, Iterator

from gradpool._errors import Error
from gradpool._loader import PARTING_SECONDS
from gradpool._model import Model
from gradpool._results import Bookmark
from gradpool.torch._memos import Memos

# For so long the others leave a task to the main worker, which may be slow, or waiting for a batch.
_DEFERENCE_SECONDS = 2.0
_POLL_SECONDS = 0.01
_LAST_STEP = "main worker's last step"


def _retire(model: Model, memos: Memos) -> None:
    """After a script that has ended well, only a worker that trains on takes over."""
    if not hasattr(sys, "last_value"):
        with contextlib.suppress(Error):
            step = model._pull([], None, timeout=PARTING_SECONDS).step
            memos.put(_LAST_STEP, step, PARTING_SECONDS)


class MainWorker:
    """One live worker is the main worker, and stays so while it lives.

    So a job's logs and files are in one place, and callbacks that remember things see every call.
    The main worker holds a task that it never finishes, which its death gives to whoever asks next.
    """

    def __init__(self, model: Model, memos: Memos, held: Callable[[], Bookmark]) -> None:
        self._model = model
        self._native, self._memos, self._held = model._native, memos, held
        self.is_mine = False  # When last asked.
        self._retire: Callable[[], object] | None = None

    def _key(self) -> str:
        # A state that the main worker saves has its task as done, so a load needs another.
        return f"gradpool.main {self._held()[0]}"

    def ask(self) -> bool:
        """Becomes the main worker if there is none."""
        was_mine = self.is_mine
        self.is_mine = self._native.begin_task(self._key(), False, self._held(), None)[0]
        # A worker that is slower to end, or comes too late, must not end the job a second time.
        if self.is_mine and not was_mine and self._memos.get(_LAST_STEP) == self._held()[1]:
            self._native.abandon_task(self._key(), None)
            self.is_mine = False
        if self.is_mine and self._retire is None:
            self._retire = weakref.finalize(self, _retire, self._model, self._memos)
            atexit.register(self._retire)  # So that it comes before the client is closed.
        return self.is_mine

    def defer(self, key: str) -> None:
        """Returns once this worker may try for the task, or it is done."""
        deadline = time.monotonic() + _DEFERENCE_SECONDS
        while not self.ask() and time.monotonic() < deadline:
            if not self._native.begin_task(key, True, self._held(), None)[0]:
                return
            self._native.abandon_task(key, None)
            time.sleep(_POLL_SECONDS)


class Throttle:
    """For calls that a loop makes now and then. On any link they take a hundredth of its time."""

    def __init__(self) -> None:
        self._next = 0.0

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._next

    @contextlib.contextmanager
    def timing(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._next = began + min(100 * (time.monotonic() - began), 30)
