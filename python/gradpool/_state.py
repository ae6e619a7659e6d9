"""From a model's state as a user gives it, to what the C++ client reads."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from gradpool import _check
from gradpool._arrays import as_array
from gradpool._errors import InvalidArgumentError
from gradpool._layout import Layout
from gradpool._loader import encode_dataset
from gradpool._optimizers import encode_by_group

_KEYS = (
    *("step", "variables", "optimizer_state", "tables", "hyperparameters"),
    *("data", "claims", "extras"),
)


def _fields(name: str, value: Any, *needed: str) -> dict[str, Any]:
    fields = _check.by_name(name, value, lambda _, field: field)
    if not fields.keys() >= set(needed):
        raise InvalidArgumentError(f"{name} needs " + " and ".join(f'"{key}"' for key in needed))
    return fields


def _integers(count: int, name: str, value: Any) -> tuple[int, ...]:
    integers = tuple(_check.each(name, value, _check.integer))
    if len(integers) != count:
        raise _check.wrong_type(name, value, f"{count} integers")
    return integers


def _data(name: str, value: Any) -> dict[str, Any]:
    fields = _fields(name, value, "dataset", "epochs", "lacking", "finished_at")
    dataset = _fields(name, fields["dataset"], "size", "batch_size", "shuffle", "seed")
    return {
        "dataset": encode_dataset(dataset),
        "epochs": _check.each("epochs", fields["epochs"], partial(_integers, 2)),
        "lacking": _check.each("lacking", fields["lacking"], partial(_integers, 3)),
        "finished_at": _check.integer("finished_at", fields["finished_at"]),
    }


def _extra(name: str, value: Any) -> dict[str, Any]:
    fields = _fields(name, value, "form", "kind", "data")
    form = fields["form"]
    if form is not None:
        if not isinstance(form, list | tuple) or len(form) != 2:
            raise _check.wrong_type(f"the form of {name}", form, "a dtype and a shape")
        form = _check.text("a dtype", form[0]), _check.each("a shape", form[1], _check.integer)
    if not isinstance(fields["data"], bytes):
        raise _check.wrong_type(f"the data of {name}", fields["data"], "bytes")
    return {"form": form, "kind": _check.text("kind", fields["kind"]), "data": fields["data"]}


def encode_state(state: Any, layout: Layout) -> dict[str, Any]:
    if not isinstance(state, Mapping):
        raise _check.wrong_type("state", state, "a dict such as state_dict() returns")
    _check.keywords("a key of a model's state", state, _KEYS)
    tables = _check.by_name(
        "tables", state.get("tables", {}), lambda name, rows: _fields(name, rows, "ids", "values")
    )
    values = state.get("hyperparameters")
    return {
        "step": _check.integer("step", state.get("step", 0)),
        "variables": layout.variables(state.get("variables", {})),
        "optimizer_state": _check.by_name(
            "optimizer_state",
            state.get("optimizer_state", {}),
            lambda name, slots: _check.by_name(name, slots, as_array),
        ),
        "tables": {
            table: layout.rows(table, rows["ids"], rows["values"], rows.get("state"))
            for table, rows in tables.items()
        },
        "hyperparameters": {} if values is None else encode_by_group(values),
        "data": _check.by_name("data", state.get("data", {}), _data),
        "claims": _check.by_name("claims", state.get("claims", {}), _check.integer),
        "extras": _check.by_name("extras", state.get("extras", {}), _extra),
    }
