"""What a model is made of, besides its variables and its optimizer."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, TypedDict

from gradpool import _check
from gradpool._arrays import dtype_number
from gradpool._errors import InvalidArgumentError
from gradpool._layout import Name, join_path
from gradpool._optimizers import Optimizer, encode_hyperparameters, encode_optimizer


class Settings(TypedDict, total=False):
    """The keywords that say when a model takes a step. Times are in seconds.

    quorum: How many workers a step waits for. The default, "live", is every lease holder but
        `backups` (0), at least `min_quorum` (1), and for the first step `start_quorum` (1).
    start_wait: This long after the first gradient, `start_quorum` counts only the workers that
        have connected, less `backups`. By default it waits on for those that have never come.
    deadline: This long after a step's first gradient, `min_quorum` is enough. By default never.
    grace: How long a step that has its quorum still waits for other holders. By default a model
        with backups waits for those that are only a little slower than the rest.
    max_staleness: How many steps old a gradient may be (0). None admits any age.
    staleness_discount: A gradient s steps old is multiplied by (1 + s) ** -staleness_discount (0).
    repeat_pushes: Counts pushes and not workers, and `step` does not wait (False).
    lease: A worker that is not heard from for this long loses its lease (10).
    max_idle: So does one that keeps a step waiting for this long (300).
    max_norm: Clips the step's gradient by its global norm. By default nothing is clipped.
    """

    quorum: int | Literal["live"]
    backups: int
    min_quorum: int
    start_quorum: int
    start_wait: float | None
    deadline: float | None
    grace: float | None
    max_staleness: int | None
    staleness_discount: float
    repeat_pushes: bool
    lease: float
    max_idle: float
    max_norm: float | None


def _quorum(name: str, value: Any) -> int | None:
    if isinstance(value, str) and value == "live":
        return None
    if not hasattr(value, "__index__"):
        raise _check.wrong_type(name, value, '"live" or an integer from 1 up')
    return _check.integer(name, value)


_SETTINGS: dict[str, Callable[[str, Any], object]] = {
    "quorum": _quorum,
    "backups": _check.integer,
    "min_quorum": _check.integer,
    "start_quorum": _check.integer,
    "start_wait": _check.optional(_check.seconds),
    "deadline": _check.optional(_check.seconds),
    "grace": _check.optional(_check.seconds),
    "max_staleness": _check.optional(_check.integer),
    "staleness_discount": _check.number,
    "repeat_pushes": _check.flag,
    "lease": _check.seconds,
    "max_idle": _check.seconds,
    "max_norm": _check.optional(_check.number),
}


def encode_settings(settings: Mapping[str, object]) -> dict[str, object]:
    _check.keywords("one of a model's settings", settings, _SETTINGS)
    return {name: _SETTINGS[name](name, value) for name, value in settings.items()}


def encode_reduction(reduction: object) -> int:
    return _check.choice("reduction", reduction, ("mean", "sum"))


@dataclass(frozen=True)
class Table:
    """An embedding table: a row of `dim` values for any int64 id, created at its first use.

    optimizer: By default the model's.
    init, init_scale, seed: A new row depends only on these and its id. `init_scale` is the
        standard deviation of "normal" and the bound of "uniform".
    admit_after: An id gets a row at this sighting. Until then it reads as its initial values.
    evict_after: A row is dropped once it has gone unused for this many steps.
    max_rows: Above this many rows, those unused for longest are dropped.
    """

    dim: int
    _: KW_ONLY
    dtype: Any = "float32"
    optimizer: Optimizer | None = None
    init: Literal["normal", "uniform", "zeros"] = "normal"
    init_scale: float = 0.01
    seed: int = 0
    admit_after: int = 1
    evict_after: int | None = None
    max_rows: int | None = None

    def _encode(self) -> dict[str, Any]:
        if not hasattr(self.seed, "__index__") or not 0 <= self.seed < 2**64:
            raise InvalidArgumentError(f"seed is {self.seed!r}; it must be from 0 to 2**64 - 1")
        return {
            "dim": _check.integer("dim", self.dim),
            "dtype": dtype_number("dtype", self.dtype),
            "optimizer": encode_optimizer("a table's optimizer", self.optimizer),
            "init": _check.choice("init", self.init, ("normal", "uniform", "zeros")),
            "init_scale": _check.number("init_scale", self.init_scale),
            "seed": int(self.seed),
            "admit_after": _check.integer("admit_after", self.admit_after),
            "evict_after": _check.optional(_check.integer)("evict_after", self.evict_after),
            "max_rows": _check.optional(_check.integer)("max_rows", self.max_rows),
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
