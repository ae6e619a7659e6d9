"""Calls that run in the background."""

import concurrent.futures
import threading
from collections.abc import Callable, Generator
from typing import Any, TypeVar

from gradpool import _native
from gradpool._errors import Error

T = TypeVar("T")


class Future(concurrent.futures.Future[T]):
    """What an `_async` call returns: a standard future that can also be awaited.

    The call has a thread of its own, which never delays the exit of the process.
    """

    def __init__(self, call: Callable[[], T]) -> None:
        super().__init__()
        self._interrupter = _native.Interrupter()
        self._cancelling = False
        self._thread = threading.Thread(target=self._run, args=(call,), daemon=True)
        self._thread.start()

    def _run(self, call: Callable[[], T]) -> None:
        self._interrupter.govern_this_thread()
        try:
            self.set_result(call())
        except BaseException as error:
            if self._cancelling and isinstance(error, Error) and error.code == "CANCELLED":
                super().cancel()
                self.set_running_or_notify_cancel()
            else:
                self.set_exception(error)

    def running(self) -> bool:
        return not self.done()

    def cancel(self) -> bool:
        """Ends the call. Returns False if it had completed first, and so has a result.

        A cancelled take consumes nothing. A cancelled step's push may still count.
        """
        if not self.done():
            self._cancelling = True
            self._interrupter.fire()
            self._thread.join()
        return self.cancelled()

    def __await__(self) -> Generator[Any, None, T]:
        import asyncio

        return asyncio.wrap_future(self).__await__()
