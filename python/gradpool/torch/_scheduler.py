"""Learning-rate schedulers whose position is the global step."""

import copy
import math
from collections.abc import Callable
from typing import Any, NoReturn

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from gradpool._errors import InvalidArgumentError, WrongTypeError, warn


def _scheduled_values(group: dict[str, Any]) -> dict[str, Any]:
    """What PyTorch's schedulers write in a parameter group."""
    keys = ("lr", "betas", "momentum") if "max_momentum" in group else ("lr",)
    return {key: copy.deepcopy(group[key]) for key in keys if key in group}


def _rates(groups: list[dict[str, Any]]) -> list[float]:
    return [float(group["lr"]) for group in groups]


def _take_last_rates(scheduler: LRScheduler) -> None:
    for group, rate in zip(scheduler.optimizer.param_groups, scheduler.get_last_lr(), strict=True):
        group["lr"] = copy.deepcopy(rate)


def _start_again(scheduler: Any) -> None:
    """Repeats the constructor's step, which may have built on a rate that is from a later step."""
    # SequentialLR goes back to `initial_lr` itself, and another's `step` may count its calls.
    if hasattr(scheduler, "_milestones") or not type(scheduler).step.__module__.startswith(
        "torch."
    ):
        _take_last_rates(scheduler)
    elif hasattr(scheduler, "_schedulers"):
        for member in scheduler._schedulers:
            _start_again(member)
        scheduler._last_lr = scheduler._schedulers[-1].get_last_lr()
    else:
        scheduler.last_epoch = -1
        scheduler._initial_step()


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
        self.loaded: dict[int, dict[str, Any]] = {}  # By the step that a state stands for.
        self._kind = kind = type(scheduler)

        def step(_: LRScheduler, *arguments: object, **options: object) -> None:
            """Does nothing: the optimizer moves this scheduler to the global step."""

        def load_state_dict(_: LRScheduler, state: dict[str, Any]) -> None:
            kind.load_state_dict(scheduler, state)
            step = position_of(scheduler) * every
            self.loaded = {step: copy.deepcopy(scheduler.state_dict())}
            if position_of(scheduler) < self.first:
                self.first, self._origin = position_of(scheduler), self.loaded[step]
            on_load(step)

        def refuse_copy(_: LRScheduler, protocol: int) -> NoReturn:
            raise WrongTypeError("an attached scheduler cannot be copied; save its state_dict()")

        # Attributes of the instance would end up in its state_dict.
        overrides = {"step": step, "load_state_dict": load_state_dict, "__reduce_ex__": refuse_copy}
        scheduler.__class__ = type(kind.__name__, (kind,), overrides)

    def rewind(self) -> None:
        self._kind.load_state_dict(self.scheduler, copy.deepcopy(self._origin))
        self.position = self.first

    def advance_to(self, step: int) -> None:
        while self.position < min(step // self.every, _last_position(self.scheduler)):
            self._kind.step(self.scheduler)
            self.position += 1

    def restore_loaded(self, step: int) -> None:
        if step in self.loaded:
            self._kind.load_state_dict(self.scheduler, copy.deepcopy(self.loaded[step]))
            self.position = step // self.every
            _take_last_rates(self.scheduler)


class Schedulers:
    """Those attached to one optimizer.

    Most schedulers compute a rate from the one before, so setting `last_epoch` would give wrong
    rates. They are stepped through every position, from their origin if the step went back.
    On reaching the step of a checkpoint that was loaded, they go on from what it holds.
    """

    def __init__(self, param_groups: list[dict[str, Any]]) -> None:
        self._groups = param_groups
        self._attached: list[_Attached] = []
        self._origin: list[dict[str, Any]] = []
        self._step = 0
        self._loaded: dict[int, list[dict[str, Any]]] = {}  # The groups' values, by their step.
        self._loading: dict[str, int] = {}  # The step of each part loaded since the last push.
        self._disagreement = ""
        self._told_to_attach = False

    def __contains__(self, scheduler: object) -> bool:
        return any(attached.scheduler is scheduler for attached in self._attached)

    @property
    def scheduled(self) -> tuple[str, ...]:
        """The server's names for the hyperparameters that the schedulers set."""
        if not self._attached:
            return ()
        if "max_momentum" not in self._groups[0]:
            return ("lr",)
        return ("lr", "beta1", "momentum")

    def warn_if_unattached(self, *optimizers: Optimizer) -> None:
        if self._attached or self._told_to_attach:
            return
        # A scheduler marks the `step` of the optimizer that it is made for.
        if any(hasattr(o.step, "_wrapped_by_lr_sched") for o in optimizers):
            self._told_to_attach = True
            warn(
                "this optimizer has a scheduler that is not attached, so it counts this worker's "
                "calls and not the job's steps. Call optimizer.attach(scheduler)"
            )

    def add(self, scheduler: LRScheduler, every: int, on_load: Callable[[int], None]) -> None:
        """`on_load` hears of the step that a loaded state stands for, and must `resume`."""
        if isinstance(scheduler, ReduceLROnPlateau):
            raise InvalidArgumentError(
                "ReduceLROnPlateau follows a metric and not the global step, so it cannot be "
                "attached. Step it as usual, with the same metric on every worker"
            )
        if getattr(scheduler.optimizer, "param_groups", None) is not self._groups:
            raise InvalidArgumentError("this scheduler belongs to another optimizer")
        for attached in self._attached:
            attached.rewind()
        self._assign(self._origin)
        if position_of(scheduler) > 0:
            _take_last_rates(scheduler)
        else:
            if not self._attached:
                self._assign([{"lr": g.get("initial_lr", g["lr"])} for g in self._groups])
            _start_again(scheduler)
        self._origin = [_scheduled_values(group) for group in self._groups]
        self._attached.append(_Attached(scheduler, every, on_load))

    def note_loaded_groups(self, saved: list[dict[str, Any]], step: int) -> None:
        """An optimizer's state was loaded. Rates that no scheduler had set bind no later one."""
        if self._attached or "initial_lr" in saved[0]:
            self._loaded = {step: [_scheduled_values(group) for group in saved]}
            self._note_load("optimizer", step)

    def _note_load(self, part: str, step: int) -> None:
        """The optimizer's count may be missing or lack overflowed steps; a scheduler's does not."""
        self._loading[part] = step
        if "optimizer" in self._loading:
            self._loaded = {max(self._loading.values()): v for v in self._loaded.values()}

    def resume(self, scheduler_step: int, step: int) -> None:
        """Goes to `step`, once a scheduler has been attached or loaded at `scheduler_step`."""
        self._note_load("scheduler", scheduler_step)
        self.replay(step)
        if (first := max(attached.first * attached.every for attached in self._attached)) > step:
            warn(
                f"the scheduler was attached at step {first} and cannot go back to the job's step "
                f"{step}; attach it before it is stepped"
            )

    def end_loading(self) -> None:
        """For before a push, by when all of a checkpoint's parts have been loaded."""
        if not self._attached:
            self._loaded = {}
        if self._loading and self._disagreement:
            warn(self._disagreement)
        self._loading = {}

    def _assign(self, values: list[dict[str, Any]]) -> None:
        for group, own in zip(self._groups, values, strict=False):
            group.update(copy.deepcopy(own))

    def _restore_loaded(self) -> None:
        if not self._loaded and not any(attached.loaded for attached in self._attached):
            return
        replayed = _rates(self._groups)
        for attached in self._attached:
            attached.restore_loaded(self._step)
        self._assign(self._loaded.get(self._step, []))
        loaded = _rates(self._groups)
        if not all(math.isclose(*r, rel_tol=1e-6) for r in zip(replayed, loaded, strict=True)):
            self._disagreement = (
                f"the checkpoint has the rates {loaded} at step {self._step}, where the attached "
                f"scheduler gives {replayed}. This worker goes on from the checkpoint; one that "
                "does not load it will send other rates"
            )

    def _rewind(self) -> None:
        for attached in self._attached:
            attached.rewind()
        self._assign(self._origin)
        self._step = min(
            (attached.first * attached.every for attached in self._attached), default=0
        )
        self._disagreement = ""
        self._restore_loaded()

    def replay(self, step: int) -> None:
        """For when the groups or the schedulers have been overwritten."""
        if self._attached:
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
            self._restore_loaded()
