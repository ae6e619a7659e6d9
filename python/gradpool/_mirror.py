"""A table's weights in this process, for serving."""

from typing import Any, NamedTuple

from gradpool import _check, _native
from gradpool._arrays import Array, as_array, as_ids
from gradpool._results import TableChanges
from gradpool._tables import encode_default


class MirroredRows(NamedTuple):
    """Rows that all come from `step`."""

    rows: Array  # The shape of the ids, and then the table's dim.
    found: Array  # Bools in the shape of the ids: which have a row.
    step: int


class Mirror:
    """Equals a table as of the last changes that it was given. Thread-safe.

    mirror.apply(model.changes("user", since=mirror.cursor))
    """

    def __init__(self, _filled: _native.Mirror | None = None) -> None:
        self._native = _filled or _native.Mirror()

    @property
    def cursor(self) -> str | None:
        """That of the last changes, or None at first."""
        return self._native.cursor() or None

    def __len__(self) -> int:
        return self._native.size()

    def __getstate__(self) -> list[TableChanges]:
        contents = self._native.contents()
        return [] if contents is None else [TableChanges(**contents)]

    def __setstate__(self, state: list[TableChanges]) -> None:
        self._native = _native.Mirror()
        for changes in state:
            self.apply(changes)

    def apply(self, changes: TableChanges) -> None:
        """They must be full, or those since `cursor`."""
        fields = vars(_check.instance("changes", changes, TableChanges))
        arrays = {name: as_ids(name, fields[name]) for name in ("ids", "removed")}
        self._native.apply(fields | arrays | {"values": as_array("values", changes.values)})

    def lookup(self, ids: Any, default: Any = 0) -> MirroredRows:
        """A row for each id. One that has none reads as `default`, a number or a row."""
        return MirroredRows(**self._native.lookup(as_ids("ids", ids), encode_default(default)))
