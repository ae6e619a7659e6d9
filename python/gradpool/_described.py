"""The optimizers and settings. `./run generate` writes this file from spec/, so do not edit it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypedDict

from gradpool import _check
from gradpool._optimizers import Optimizer

__all__ = [  # noqa: RUF022
    "SGD",
    "Adam",
    "AdamW",
    "SparseAdam",
    "Adagrad",
    "RMSprop",
    "FTRL",
    "RAdam",
    "NAdam",
    "Lion",
    "Settings",
]


@dataclass(frozen=True)
class SGD(Optimizer):
    """Stochastic gradient descent, as torch.optim.SGD."""

    _kind = 1
    _slots: ClassVar[dict[str, str]] = {
        "momentum_buffer": "momentum",
    }
    lr: float = 0.001
    momentum: float = 0.0
    dampening: float = 0.0
    weight_decay: float = 0.0
    nesterov: bool = False
    maximize: bool = False


@dataclass(frozen=True)
class Adam(Optimizer):
    """As torch.optim.Adam. With `decoupled_weight_decay=True` the result is an AdamW."""

    _kind = 2
    _slots: ClassVar[dict[str, str]] = {
        "exp_avg": "",
        "exp_avg_sq": "",
        "max_exp_avg_sq": "amsgrad",
    }
    lr: float = 0.001
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    amsgrad: bool = False
    maximize: bool = False


@dataclass(frozen=True)
class AdamW(Optimizer):
    """Adam with decoupled weight decay, as torch.optim.AdamW."""

    _kind = 3
    _slots: ClassVar[dict[str, str]] = {
        "exp_avg": "",
        "exp_avg_sq": "",
        "max_exp_avg_sq": "amsgrad",
    }
    lr: float = 0.001
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.01
    amsgrad: bool = False
    maximize: bool = False


@dataclass(frozen=True)
class SparseAdam(Optimizer):
    """Adam on the named rows alone, as torch.optim.SparseAdam."""

    _kind = 4
    _slots: ClassVar[dict[str, str]] = {
        "exp_avg": "",
        "exp_avg_sq": "",
    }
    lr: float = 0.001
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    maximize: bool = False


@dataclass(frozen=True)
class Adagrad(Optimizer):
    """As torch.optim.Adagrad. `rowwise` keeps one sum a row, which nearly halves a table."""

    _kind = 5
    _slots: ClassVar[dict[str, str]] = {
        "sum": "",
    }
    lr: float = 0.01
    lr_decay: float = 0.0
    weight_decay: float = 0.0
    initial_accumulator_value: float = 0.0
    eps: float = 1e-10
    rowwise: bool = False
    maximize: bool = False


@dataclass(frozen=True)
class RMSprop(Optimizer):
    """As torch.optim.RMSprop."""

    _kind = 6
    _slots: ClassVar[dict[str, str]] = {
        "square_avg": "",
        "grad_avg": "centered",
        "momentum_buffer": "momentum",
    }
    lr: float = 0.01
    alpha: float = 0.99
    eps: float = 1e-8
    weight_decay: float = 0.0
    momentum: float = 0.0
    centered: bool = False
    maximize: bool = False


@dataclass(frozen=True)
class FTRL(Optimizer):
    """Follow the regularized leader, as TensorFlow's. `l1` drives weights to exactly zero."""

    _kind = 7
    _slots: ClassVar[dict[str, str]] = {
        "accumulator": "",
        "linear": "",
    }
    lr: float = 0.001
    lr_power: float = -0.5
    initial_accumulator_value: float = 0.1
    l1: float = 0.0
    l2: float = 0.0
    l2_shrinkage: float = 0.0


@dataclass(frozen=True)
class RAdam(Optimizer):
    """Adam with a rectified variance, as torch.optim.RAdam."""

    _kind = 8
    _slots: ClassVar[dict[str, str]] = {
        "exp_avg": "",
        "exp_avg_sq": "",
    }
    lr: float = 0.001
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    decoupled_weight_decay: bool = False
    maximize: bool = False


@dataclass(frozen=True)
class NAdam(Optimizer):
    """Adam with Nesterov's momentum, as torch.optim.NAdam."""

    _kind = 9
    _slots: ClassVar[dict[str, str]] = {
        "exp_avg": "",
        "exp_avg_sq": "",
    }
    lr: float = 0.002
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    momentum_decay: float = 0.004
    decoupled_weight_decay: bool = False
    maximize: bool = False


@dataclass(frozen=True)
class Lion(Optimizer):
    """Moves each weight by the sign of its momentum, with decoupled weight decay."""

    _kind = 10
    _slots: ClassVar[dict[str, str]] = {
        "exp_avg": "",
    }
    lr: float = 0.0001
    betas: tuple[float, float] = (0.9, 0.99)
    weight_decay: float = 0.0


class Settings(TypedDict, total=False):
    """The keywords that say when a model takes a step. Times are in seconds.

    quorum ("live"): How many workers a step waits for. "live" is every lease holder but `backups`,
        at least `min_quorum`, and at first `start_quorum`.
    backups (0): How many lease holders a live quorum does without.
    min_quorum (1): The fewest workers in any step.
    start_quorum (1): The fewest in a live quorum's first step.
    deadline (None): This long after a step's first gradient, `min_quorum` is enough.
    grace (None): How long a step that has its quorum still waits for other holders. With None, a
        model with backups waits for those that are only a little slower.
    max_staleness (0): How many steps old a gradient may be. None admits any age.
    staleness_discount (0.0): A gradient s steps old is multiplied by (1 + s) **
        -staleness_discount.
    repeat_pushes (False): Counts pushes and not workers, and `step` does not wait.
    lease (10.0): A worker that is not heard from for this long loses its lease.
    max_idle (300.0): A worker that keeps a step waiting for this long loses its lease.
    max_norm (None): Clips the step's gradient by its global norm.
    start_wait (None): This long after the first gradient, `start_quorum` counts only the workers
        that have connected, less `backups`.
    target_weight (None): A step is taken once its pushes weigh this much. `step` only sums its
        gradients until the job has enough.
    """

    quorum: int | Literal["live"]
    backups: int
    min_quorum: int
    start_quorum: int
    deadline: float | None
    grace: float | None
    max_staleness: int | None
    staleness_discount: float
    repeat_pushes: bool
    lease: float
    max_idle: float
    max_norm: float | None
    start_wait: float | None
    target_weight: float | None


SETTING_CHECKS: dict[str, Callable[[str, Any], object]] = {
    "quorum": _check.quorum,
    "backups": _check.integer,
    "min_quorum": _check.integer,
    "start_quorum": _check.integer,
    "deadline": _check.optional(_check.seconds),
    "grace": _check.optional(_check.seconds),
    "max_staleness": _check.optional(_check.integer),
    "staleness_discount": _check.number,
    "repeat_pushes": _check.flag,
    "lease": _check.seconds,
    "max_idle": _check.seconds,
    "max_norm": _check.optional(_check.number),
    "start_wait": _check.optional(_check.seconds),
    "target_weight": _check.optional(_check.number),
}
