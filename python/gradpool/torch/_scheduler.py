"""Learning-rate schedulers whose position is the global step."""

import copy
import math
from collections.abc import Callable
from typing import Any

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from gradpool._errors import InvalidArgumentError

# What PyTorch's schedulers write in a parameter group.
_SCHEDULED = ("lr", "betas", "momentum")


def position_of(scheduler: Any) -> int:
    """A ChainedScheduler has no position but that of its members."""
    if hasattr(scheduler, "last_epoch"):
        return int(scheduler.last_epoch)
    return position_of(scheduler._schedulers[0])


def _last_position(scheduler: Any) -> float:
    """OneCycleLR raises past its end, which a job that others lengthen may well reach."""
    members = getattr(scheduler, "_schedulers", None)
    if members is not None and not hasattr(scheduler, "_milestones"):
        return min(map(_last_position, members))
    return float(getattr(scheduler, "total_steps", math.inf))


class _Attached:
    """One scheduler, and the state from which it can be replayed."""

    def __init__(self, scheduler: LRScheduler, every: int, on_load: Callable[[int], None]) -> None:
        self.scheduler = scheduler
        self.every = every
        self.first = self.position = position_of(scheduler)
        self._origin = copy.deepcopy(scheduler.state_dict())
        self._kind = kind = type(scheduler)

        def step(_: LRScheduler, *arguments: object, **options: object) -> None:
            """Does nothing: the optimizer moves this scheduler to the global step."""

        def load_state_dict(_: LRScheduler, state: dict[str, Any]) -> None:
            kind.load_state_dict(scheduler, state)
            on_load(position_of(scheduler) * every)

        # Attributes of the instance would end up in its state_dict.
        overrides = {"step": step, "load_state_dict": load_state_dict}
        scheduler.__class__ = type(kind.__name__, (kind,), overrides)

    def rewind(self) -> None:
        self._kind.load_state_dict(self.scheduler, copy.deepcopy(self._origin))
        self.position = self.first

    def advance_to(self, step: int) -> None:
        while self.position < min(step // self.every, _last_position(self.scheduler)):
            self._kind.step(self.scheduler)
            self.position += 1


class Schedulers:
    """Those attached to one optimizer.

    Most schedulers compute a rate from the one before, so setting `last_epoch` would give wrong
    rates. They are stepped through every position, from their origin if the step went back.
    """

    def __init__(self, param_groups: list[dict[str, Any]]) -> None:
        self._groups = param_groups
        self._attached: list[_Attached] = []
        self._origin: list[dict[str, Any]] = []
        self._step = 0

    def __bool__(self) -> bool:
        return bool(self._attached)

    def __contains__(self, scheduler: object) -> bool:
        return any(attached.scheduler is scheduler for attached in self._attached)

    @property
    def first_step(self) -> int:
        """The earliest step whose rates are known."""
        return max((attached.first * attached.every for attached in self._attached), default=0)

    def add(self, scheduler: LRScheduler, every: int, on_load: Callable[[int], None]) -> None:
        """`on_load` hears of the step that a loaded state stands for, and must `replay`."""
        if isinstance(scheduler, ReduceLROnPlateau):
            raise InvalidArgumentError(
                "ReduceLROnPlateau follows a metric and not the global step, so it cannot be "
                "attached. Step it as usual, with the same metric on every worker"
            )
        if getattr(scheduler.optimizer, "param_groups", None) is not self._groups:
            raise InvalidArgumentError("this scheduler belongs to another optimizer")
        self._rewind()
        # The groups may have been loaded from a later step than the scheduler is at.
        self._origin = [
            {key: copy.deepcopy(group[key]) for key in _SCHEDULED if key in group} | {"lr": lr}
            for group, lr in zip(self._groups, scheduler.get_last_lr(), strict=True)
        ]
        self._attached.append(_Attached(scheduler, every, on_load))

    def _rewind(self) -> None:
        for attached in self._attached:
            attached.rewind()
        for group, values in zip(self._groups, self._origin, strict=False):
            group.update(copy.deepcopy(values))
        self._step = min(
            (attached.first * attached.every for attached in self._attached), default=0
        )

    def replay(self, step: int) -> None:
        """For when the groups or the schedulers have been overwritten."""
        self._rewind()
        self.seek(step)

    def seek(self, step: int) -> None:
        if not self._attached:
            return
        if step < self._step:
            self._rewind()
        while self._step < step:
            self._step += 1
            for attached in self._attached:
                attached.advance_to(self._step)
