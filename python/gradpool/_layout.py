"""Between a user's nested dicts of anything array-like, and a model's flat names and dtypes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from gradpool import _check, _native
from gradpool._arrays import (
    INT64,
    Array,
    DType,
    Slices,
    as_array,
    as_ids,
    as_slices,
    dtype_named,
    is_ready,
    is_slices,
)
from gradpool._errors import InvalidArgumentError

# A variable's name, or the keys that lead to it in a nested dict.
Name: TypeAlias = str | tuple[str, ...]
Tree: TypeAlias = dict[str, Any]

# Dots and slashes are common in flat names, which must come back flat for a worker that only joins.
_SEPARATOR = "::"


@dataclass(frozen=True)
class Rounded:
    """A float32 variable's gradient that is in bfloat16 already, for a client that takes that."""

    array: Array


def join_path(what: str, name: Any) -> str:
    keys = name if isinstance(name, tuple) else (name,)
    return _SEPARATOR.join(_check.text(what, key) for key in keys)


def flatten(what: str, tree: Any) -> dict[str, Any]:
    """{"a": {"b": x}} becomes {"a::b": x}."""
    if not isinstance(tree, Mapping):
        raise _check.wrong_type(what, tree, "a dict by name")
    flat: dict[str, Any] = {}
    _add_leaves(what, tree, "", flat)
    return flat


def _add_leaves(what: str, tree: Mapping[Any, Any], prefix: str, flat: dict[str, Any]) -> None:
    for key, value in tree.items():
        is_plain = type(key) is str and key.isascii()
        name = prefix + (key if is_plain else join_path(f"a key of {what}", key))
        if type(value) is not np.ndarray and isinstance(value, Mapping):
            _add_leaves(what, value, name + _SEPARATOR, flat)
        elif name in flat:
            raise InvalidArgumentError(f"{what} names {name!r} twice")
        else:
            flat[name] = value


def initial_values(flat: Mapping[str, Any], buffers: Mapping[str, object]) -> dict[str, Array]:
    """Arrays keep their dtype. Python's own numbers become float32, but for a buffer's integers."""
    arrays = {}
    for name, value in flat.items():
        array = as_array(f"variable {name!r}", value)
        if type(value) in (list, tuple, float, int) and (
            array.dtype.kind == "f" or name not in buffers
        ):
            array = array.astype(np.float32)
        arrays[name] = array
    return arrays


class Layout:
    """The names, dtypes and shapes of one model. A name that it lacks is left to the server."""

    def __init__(self, native: Mapping[str, Any], given: Mapping[Any, Any] | None) -> None:
        """`given` is the caller's dict of initial values, whose order and flat keys are kept."""
        everything = {**native["variables"], **native["tables"]}
        self.dtypes: dict[str, DType] = {n: dtype_named(d) for n, (d, _) in everything.items()}
        self._rows: dict[str, list[int]] = {n: shape[1:] for n, (_, shape) in everything.items()}
        order = native["variables"] if given is None else flatten("variables", given)
        self._paths = {
            name: [name] if name in (given or ()) else _split(name, everything)
            for name in [*order, *native["tables"]]
        }
        self._variables = list(order)
        self._id_dtypes = dict.fromkeys(native["tables"], INT64)
        self.nesting = _native.Nesting(self._paths)
        self._nested_names = self.nesting.nest({name: name for name in self._paths})

    def path_of(self, name: str) -> list[str]:
        """The keys that lead to a variable."""
        return self._paths[name]

    def select(self, names: Any) -> list[str] | None:
        """The variables that `names` mean, where the key of a nested dict means all within it."""
        if names is None:
            return None
        if type(names) is list and all(type(n) is str and n in self._paths for n in names):
            return names.copy()
        selected: list[str] = []
        for name in _check.each("names", [names] if isinstance(names, str) else names, join_path):
            prefix = name + _SEPARATOR
            within = () if name in self._paths else self._variables
            selected += [inner for inner in within if inner.startswith(prefix)] or [name]
        return selected

    def variables(self, tree: Any) -> dict[str, Array]:
        return {
            name: as_array(f"variable {name!r}", value, self.dtypes.get(name))
            for name, value in flatten("variables", tree).items()
        }

    def gradients(self, tree: Any, copy: bool) -> dict[str, Array | Slices]:
        """A gradient that is None is absent."""
        if not copy and _native.are_ready(tree, self.dtypes):
            return tree  # type: ignore[no-any-return]
        flat: dict[str, Any] = {}
        if not _native.flatten_like(self._nested_names, tree, flat):
            flat = flatten("gradients", tree)
        if not copy and _native.are_ready(flat, self.dtypes):
            return flat
        gradients: dict[str, Array | Slices] = {}
        for name, value in flat.items():
            dtype = self.dtypes.get(name)
            if not copy and is_ready(value, dtype):
                gradients[name] = value
                continue
            if type(value) is Rounded:
                gradients[name] = value.array
                continue
            what = f"the gradient of {name!r}"
            if is_slices(value):
                gradients[name] = as_slices(what, value, dtype, self._rows.get(name, ()), copy)
            elif value is not None:
                gradients[name] = as_array(what, value, dtype, copy)
        return gradients

    def ids(self, ids: Any, copy: bool) -> dict[str, Array]:
        if not copy and _native.are_ready(ids, self._id_dtypes):
            return ids  # type: ignore[no-any-return]
        return _check.by_name("ids", ids, lambda name, value: as_ids(name, value, copy))

    def rows(self, table: str, ids: Any, values: Any, state: Any) -> dict[str, Any]:
        array = as_array(f"the values for table {table!r}", values, self.dtypes.get(table))
        return {
            "ids": as_ids(f"the ids for table {table!r}", ids),
            "values": array.reshape(0, *self._rows.get(table, ())) if array.size == 0 else array,
            "state": _check.by_name("state", {} if state is None else state, as_array),
        }


def _split(name: str, names: Mapping[str, object]) -> list[str]:
    """The keys that lead to `name`. It stays flat if another variable is in the way."""
    path = name.split(_SEPARATOR)
    blocked = any(_SEPARATOR.join(path[:end]) in names for end in range(1, len(path)))
    return [name] if blocked else path
