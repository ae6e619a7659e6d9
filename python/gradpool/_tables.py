"""A model's calls on the rows of its tables."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Unpack

import numpy as np

from gradpool import _check
from gradpool._arrays import Array, as_array, as_ids
from gradpool._future import Future
from gradpool._handle import Handle, Native
from gradpool._layout import Layout
from gradpool._results import LookupResult, TableChanges, TableRows, from_fields
from gradpool._spec import TableOptions, encode_table_options


def encode_default(default: Any) -> Array:
    return as_array("the default", default, np.dtype(np.float64))


def encode_cursor(name: str, cursor: Any) -> str:
    return "" if cursor is None else _check.text(name, cursor)


class Tables(Handle):
    """The base of gradpool.Model."""

    def __init__(self, native: Any, client: Native, given: Mapping[Any, Any] | None) -> None:
        super().__init__(native, client)
        self._layout = Layout(native.layout(), given)
        self._row_writes = 0  # Rises when this handle replaces rows other than by a step.

    def _lookup(
        self, ids: Any, create: Any, default: Any, timeout: Any, copy: bool
    ) -> Callable[[], dict[str, Any]]:
        ids = self._layout.ids(ids, copy)
        defaults = {}
        if default is not None:
            by_table = default if isinstance(default, Mapping) else dict.fromkeys(ids, default)
            defaults = _check.by_name("default", by_table, lambda _, row: encode_default(row))
        options = _check.flag("create", create), defaults, _check.timeout(timeout)
        return partial(self._native.lookup, ids, *options)

    def lookup(
        self,
        ids: Mapping[str, Any],
        create: bool = True,
        *,
        default: Any = None,
        timeout: float | None = None,
    ) -> LookupResult:
        """A row for each id, in order and all from one step. `ids` has integers for each table.

        create: If False, nothing is stored or counted.
        default: Without `create`, what an id with no row reads as: a number, a row, or a dict of
            those by table. Otherwise that is zeros for a client with the read-only token, and for
            any other the initial values that training would begin from.
        """
        return from_fields(LookupResult, self._lookup(ids, create, default, timeout, False)())

    def lookup_async(
        self,
        ids: Mapping[str, Any],
        create: bool = True,
        *,
        default: Any = None,
        timeout: float | None = None,
    ) -> Future[LookupResult]:
        """`lookup` in the background, to prefetch rows."""
        call = self._lookup(ids, create, default, timeout, True)
        return Future(lambda: from_fields(LookupResult, call()))

    def import_rows(
        self,
        table: str,
        ids: Any,
        values: Any,
        state: Mapping[str, Any] | None = None,
        *,
        timeout: float | None = None,
    ) -> None:
        """Creates or overwrites rows, with the optimizer's `state` as `export_rows` gives it."""
        rows = self._layout.rows(_check.text("table", table), ids, values, state)
        self._row_writes += 1
        self._native.import_rows(table, rows, _check.timeout(timeout))

    def export_rows(
        self,
        table: str,
        *,
        with_state: bool = False,
        part: int = 0,
        parts: int = 1,
        timeout: float | None = None,
    ) -> TableRows:
        """The rows of one step, or one of `parts` disjoint shares of them. Training goes on."""
        fields = self._native.export_rows(
            _check.text("table", table),
            _check.flag("with_state", with_state),
            _check.integer("part", part),
            _check.integer("parts", parts),
            _check.timeout(timeout),
        )
        return TableRows(**fields)

    def changes(
        self, table: str, since: str | None = None, *, timeout: float | None = None
    ) -> TableChanges:
        """What has changed since the result that had the cursor `since`. With None, the table.

        If the cursor is too old, or from before a load or a restart, the result `is_full`. The cost
        follows the rows that are returned, and training goes on meanwhile.
        """
        arguments = _check.text("table", table), encode_cursor("since", since)
        return TableChanges(**self._native.changes(*arguments, _check.timeout(timeout)))

    def delete_rows(self, table: str, ids: Any, *, timeout: float | None = None) -> None:
        """Removes the rows and the sightings of these ids, if they have any.

        Gradients that are under way do not bring them back, but a lookup that may create does. No
        checkpoint that begins after this call has any trace of them.
        """
        ids = as_ids(f"the ids for table {_check.text('table', table)!r}", ids)
        self._row_writes += 1
        self._native.delete_rows(table, ids, _check.timeout(timeout))

    def reconfigure_table(
        self, table: str, *, timeout: float | None = None, **options: Unpack[TableOptions]
    ) -> None:
        """Changes a table's admit_after, evict_after, expire_after or max_rows, at once."""
        values = encode_table_options(options)
        table = _check.text("table", table)
        self._native.reconfigure_table(table, values, list(values), _check.timeout(timeout))
