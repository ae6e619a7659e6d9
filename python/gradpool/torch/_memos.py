"""Small values that a job's workers leave for each other.

They are extras with no form, so they are saved and rolled back with the model, and not exported.
"""

import contextlib
import io
import pickle
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from gradpool._errors import InvalidArgumentError
from gradpool._loader import PARTING_SECONDS
from gradpool._model import Model
from gradpool._results import Bookmark

_PREFIX = "gradpool."


def memos_among(extras: Mapping[str, Any]) -> dict[str, Any]:
    return {key: extra for key, extra in extras.items() if key.startswith(_PREFIX)}


def without_memos(extras: Mapping[str, Any]) -> dict[str, Any]:
    return {key: extra for key, extra in extras.items() if not key.startswith(_PREFIX)}


def _decode(data: bytes) -> Any:
    # Unpickling anything else would let whoever can push run code on every worker.
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


class Memos:
    """One worker's view. A value is made of tensors and Python's own types, and is never None."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._seen: Bookmark = (0, 0, 0)
        self._jobs: dict[str, Any] = {}
        self._known: dict[str, bytes] = {}  # As this worker last read or wrote each.

    def _fetch(self, key: str) -> bytes | None:
        news = self._model._pull([], self._seen)
        if news.incarnation != self._seen[0]:
            self._jobs = {}
        self._jobs |= memos_among(news._extras or {})
        self._seen = news.incarnation, news.step, news._revision
        data: bytes | None = self._jobs.get(_PREFIX + key, {}).get("data")
        return data

    def get(self, key: str) -> Any:
        data = self._fetch(key)
        return None if data is None else _decode(data)

    def get_if_new(self, key: str) -> Any:
        """None if this worker has had the value from here before, or has put it itself."""
        if (data := self._fetch(key)) in (None, self._known.get(key)):
            return None
        self._known[key] = data
        return _decode(data)

    def put(self, key: str, value: Any, timeout: float | None = None) -> None:
        file = io.BytesIO()
        torch.save(value, file)
        try:
            _decode(data := file.getvalue())
        except pickle.UnpicklingError as error:
            raise InvalidArgumentError(
                f"the {key} cannot be shared with the other workers, for "
                "torch.load(weights_only=True) refuses it. Make it of tensors and Python's own "
                "types, or allow its class on every worker with "
                "torch.serialization.add_safe_globals"
            ) from error
        extra = {"form": None, "kind": "", "data": data}
        self._model._edit({}, {}, {_PREFIX + key: extra}, None, timeout)
        self._known[key] = data

    def first(self, key: str, value: Any) -> Any:
        """The value of whichever worker came first with this key."""
        if (found := self.get(key)) is None:
            with self._alone():
                if (found := self.get(key)) is None:
                    self.put(key, found := value)
        return found

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        """A task that is never finished is a lock, which its holder's death releases."""
        key = f"{_PREFIX}memos"
        self._model._native.begin_task(key, True, None, None)
        try:
            yield
        finally:
            self._model._native.abandon_task(key, PARTING_SECONDS)
