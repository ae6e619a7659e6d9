"""Where a Reader's weights come from."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from gradpool import _native
from gradpool._arrays import Array
from gradpool._client import Client, Path
from gradpool._errors import NotFoundError
from gradpool._mirror import Mirror
from gradpool._results import Bookmark, TableChanges
from gradpool.torch._extras import Extra

# A net that has its weights reports a silent server this soon. A failover takes less.
_PATIENCE_SECONDS = 5


@dataclass
class Update:
    """What takes a net from the step that it has to a later one."""

    held: Any  # The source's `held`, once the net has the update.
    step: int
    layout: Mapping[str, Any]
    variables: Mapping[str, Array]
    extras: Mapping[str, Extra]
    is_reset: bool  # It is of another history, and has all the variables and extras.
    mirrors: dict[str, Mirror] = field(default_factory=dict)  # These replace the net's.
    changes: dict[str, TableChanges] = field(default_factory=dict)


@dataclass
class Wanted:
    variables: Collection[str]
    frozen: Collection[str]  # Those of the variables that only an edit changes.
    mirrors: Mapping[str, Mirror]


class Daemon:
    def __init__(self, client: Client, name: str, timeout: float | None) -> None:
        self._client, self._name = client, name
        self._patience = _PATIENCE_SECONDS if timeout is None else timeout
        self._open()

    def _open(self) -> None:
        self._model = self._client.model(self._name)
        self.layout = self._model._native.layout()
        self.held: Bookmark = (0, 0, 0)

    def fetch(self, wanted: Wanted) -> Update | None:
        try:
            return self._fetch(wanted)
        except NotFoundError:
            self._open()  # It may have been created anew.
            return self._fetch(wanted)

    def _fetch(self, wanted: Wanted) -> Update | None:
        held = self.held
        timeout = self._patience if held[0] else None
        cursors = {name: m.cursor if held[0] else None for name, m in wanted.mirrors.items()}
        # Only a result can say which variables it needs, so the first asks for none.
        result = self._model._pull([], held, timeout=timeout)
        names: set[str] | None = None
        while True:
            due = {name for name in result.edited if name in wanted.variables}
            if result.incarnation != held[0]:
                due.update(wanted.variables)
            elif result.step != held[1]:
                due.update(name for name in wanted.variables if name not in wanted.frozen)
            if names is not None and due <= names:
                break
            names = due.union(names or ())
            result = self._model._pull(list(names), held, timeout=timeout, changes=cursors)
        now = result.incarnation, result.step, result._revision
        is_reset = result.incarnation != held[0]
        extras = result._extras or {}
        update = Update(now, result.step, self.layout, result.variables, extras, is_reset)
        for table, changes in (result.changes or {}).items():
            if changes.is_full:
                update.mirrors[table] = Mirror()
                update.mirrors[table].apply(changes)
            elif len(changes.ids) or len(changes.removed):
                update.changes[table] = changes
        return update if update.mirrors or update.changes or now != held else None


class Folder:
    """A data folder, whose newest checkpoint counts, or one checkpoint's."""

    def __init__(self, path: Path, name: str, tag: str) -> None:
        self._wish = os.fsencode(os.path.abspath(path)), name, tag
        self.held = b""
        self._unused = self._read()
        self.layout = (self._unused or {})["layout"]

    def _read(self) -> dict[str, Any] | None:
        return _native.read_checkpoint(*self._wish, self.held)

    def fetch(self, wanted: Wanted) -> Update | None:
        saved, self._unused = self._unused or self._read(), None
        if saved is None:
            return None
        variables = {n: v for n, v in saved["variables"].items() if n in wanted.variables}
        update = Update(
            saved["checkpoint"], saved["step"], saved["layout"], variables, saved["extras"], True
        )
        for table in wanted.mirrors.keys() & saved["layout"]["tables"].keys():
            update.mirrors[table] = Mirror(saved["read_table"](table))
        return update
