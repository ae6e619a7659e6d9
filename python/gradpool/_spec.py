"""What a model is made of, besides its variables and its optimizer."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, TypedDict

from gradpool import _check
from gradpool._arrays import dtype_number
from gradpool._described import SETTING_CHECKS
from gradpool._errors import InvalidArgumentError
from gradpool._layout import Name, join_path
from gradpool._optimizers import Optimizer, encode_hyperparameters, encode_optimizer


def encode_settings(settings: Mapping[str, object]) -> dict[str, object]:
    _check.keywords("one of a model's settings", settings, SETTING_CHECKS)
    return {name: SETTING_CHECKS[name](name, value) for name, value in settings.items()}


def encode_reduction(reduction: object) -> int:
    return _check.choice("reduction", reduction, ("mean", "sum"))


class TableOptions(TypedDict, total=False):
    """Those of a gradpool.Table that can be changed while it trains."""

    admit_after: int
    evict_after: int | None
    max_rows: int | None
    expire_after: float | None


_TABLE_OPTION_CHECKS: dict[str, Callable[[str, Any], object]] = {
    "admit_after": _check.integer,
    "evict_after": _check.optional(_check.integer),
    "max_rows": _check.optional(_check.integer),
    "expire_after": _check.optional(_check.seconds),
}


def encode_table_options(options: Mapping[str, object]) -> dict[str, object]:
    _check.keywords("an option of a table that can be changed", options, _TABLE_OPTION_CHECKS)
    return {name: _TABLE_OPTION_CHECKS[name](name, value) for name, value in options.items()}


@dataclass(frozen=True)
class Table:
    """An embedding table: a row of `dim` values for any int64 id, created at its first use.

    optimizer: By default the model's.
    init, init_scale, seed: A new row depends only on these and its id. `init_scale` is the
        standard deviation of "normal" and the bound of "uniform". By default the seed comes from
        the table's name.
    admit_after: An id gets a row at this sighting. Until then it reads as its initial values.
    evict_after: A row is dropped once it has gone unused for this many steps.
    max_rows: Above this many rows, those unused for longest are dropped.
    expire_after: A row is dropped once it has gone unused for this many seconds.
    """

    dim: int
    _: KW_ONLY
    dtype: Any = "float32"
    optimizer: Optimizer | None = None
    init: Literal["normal", "uniform", "zeros"] = "normal"
    init_scale: float = 0.01
    seed: int | None = None
    admit_after: int = 1
    evict_after: int | None = None
    max_rows: int | None = None
    expire_after: float | None = None

    def _encode(self) -> dict[str, Any]:
        seed = self.seed
        if seed is not None and not (hasattr(seed, "__index__") and 0 <= seed < 2**64):
            raise InvalidArgumentError(f"seed is {self.seed!r}; it must be from 0 to 2**64 - 1")
        return {
            "dim": _check.integer("dim", self.dim),
            "dtype": dtype_number("dtype", self.dtype),
            "optimizer": encode_optimizer("a table's optimizer", self.optimizer),
            "init": _check.choice("init", self.init, ("normal", "uniform", "zeros")),
            "init_scale": _check.number("init_scale", self.init_scale),
            "seed": None if seed is None else int(seed),
            **encode_table_options({name: getattr(self, name) for name in _TABLE_OPTION_CHECKS}),
        }


class Group:
    """Variables or tables that override some hyperparameters: Group(["bias"], weight_decay=0)."""

    def __init__(self, variables: Iterable[Name], **hyperparameters: Any) -> None:
        self.variables = _check.each("a group's variables", variables, join_path)
        self.hyperparameters = hyperparameters

    def __repr__(self) -> str:
        return f"Group({self.variables}, **{self.hyperparameters})"

    def _encode(self) -> dict[str, Any]:
        return {
            "variables": self.variables,
            "hyperparameters": encode_hyperparameters("a group", self.hyperparameters),
        }
