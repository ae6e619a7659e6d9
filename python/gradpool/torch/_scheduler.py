"""Learning-rate schedulers whose position is the global step, or the number of finished epochs."""

import copy
import math
import weakref
from collections.abc import Callable, Collection, Mapping
from fractions import Fraction
from typing import Any, Literal, NoReturn, TypeAlias, TypeVar

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from gradpool._errors import InvalidArgumentError, WrongTypeError, error_for, warn
from gradpool.torch._cadence import Cadence, Moment

_T = TypeVar("_T")
Every: TypeAlias = int | Literal["epoch"]
# By the step for which the job last set them: what puts each value in a group, by name and group.
Adoptions: TypeAlias = dict[int, dict[tuple[str, str], Callable[[], None]]]
# What a scheduler sets on the `step` of its optimizer, in later and in earlier releases of PyTorch.
_MARKS = ("_wrapped_by_lr_sched", "_with_counter")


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


def mark_stepped(optimizer: Any) -> None:
    """A scheduler warns if it is stepped first. Later and earlier releases look at one of these."""
    optimizer._opt_called, optimizer._step_count = True, 1


def position_of(scheduler: Any) -> int:
    """A ChainedScheduler has no position but that of its members."""
    if hasattr(scheduler, "last_epoch"):
        return int(scheduler.last_epoch)
    return position_of(scheduler._schedulers[0])


def last_position(scheduler: Any) -> float:
    """OneCycleLR raises past its end, which a job that others lengthen may well reach."""
    members = getattr(scheduler, "_schedulers", None)
    if members is not None and not hasattr(scheduler, "_milestones"):
        return min(map(last_position, members))
    return float(getattr(scheduler, "total_steps", math.inf))


class _Attached:
    """One scheduler, and the state from which it can be replayed."""

    def __init__(
        self,
        scheduler: LRScheduler,
        every: Every,
        rate: Fraction | int,
        on_load: Callable[["_Attached"], None],
        now: Callable[[], Moment],
    ) -> None:
        self.scheduler = scheduler
        self.every = every
        self._rate = rate
        self.first = self.position = position_of(scheduler)
        self._origin = copy.deepcopy(scheduler.state_dict())
        self.loaded: dict[int, dict[str, Any]] = {}  # By the position that a state has.
        self.epochs_before = 0  # Those of its epochs that came before the ledger's first.
        self._kind = kind = type(scheduler)
        cadence = Cadence(every, now())

        def step(_: LRScheduler, *arguments: object, **options: object) -> None:
            """Moves nothing: the optimizer moves this scheduler along with the job."""
            cadence.check(now(), self.position)

        def load_state_dict(_: LRScheduler, state: dict[str, Any]) -> None:
            kind.load_state_dict(scheduler, state)
            position = position_of(scheduler)
            self.loaded = {position: copy.deepcopy(scheduler.state_dict())}
            if position < self.first:
                self.first, self._origin = position, self.loaded[position]
            on_load(self)

        def refuse_copy(_: LRScheduler, protocol: int) -> NoReturn:
            raise WrongTypeError("an attached scheduler cannot be copied; save its state_dict()")

        # Attributes of the instance would end up in its state_dict.
        overrides = {"step": step, "load_state_dict": load_state_dict, "__reduce_ex__": refuse_copy}
        scheduler.__class__ = type(kind.__name__, (kind,), overrides)

    def detach(self) -> None:
        self.scheduler.__class__ = self._kind

    def step_at(self, position: int) -> int:
        """The global step that a position stands for, as far as that can be told."""
        return 0 if self.every == "epoch" else position * self.every // self._rate

    def rewind(self) -> None:
        self._kind.load_state_dict(self.scheduler, copy.deepcopy(self._origin))
        self.position = self.first

    def advance(self, step: int, epochs: int) -> bool:
        """Goes one position towards these, and returns whether it has moved."""
        if self.every == "epoch":
            goal = math.floor(epochs * self._rate) + self.epochs_before
        else:
            goal = step * self._rate // self.every
        if self.position >= goal or self.position >= last_position(self.scheduler):
            return False
        mark_stepped(self.scheduler.optimizer)
        self._kind.step(self.scheduler)
        self.position += 1
        return True

    def restore_loaded(self) -> None:
        if self.position in self.loaded:
            self._kind.load_state_dict(self.scheduler, copy.deepcopy(self.loaded[self.position]))
            _take_last_rates(self.scheduler)


class Schedulers:
    """Those attached to one optimizer.

    Most schedulers compute a rate from the one before, so setting `last_epoch` would give wrong
    rates. They are stepped through every position, from their origin if the step went back. On
    reaching the step of a checkpoint that was loaded, or one for which the job has set a value,
    they go on from that.
    """

    def __init__(self, param_groups: list[dict[str, Any]], *optimizers: Optimizer) -> None:
        self._groups = param_groups
        self._optimizers = [weakref.ref(optimizer) for optimizer in optimizers]
        self._attached: list[_Attached] = []
        self._origin: list[dict[str, Any]] = []
        self._step = 0
        self._epochs = 0
        self._epochs_at: dict[int, int] = {}  # How many were finished at the steps that are known.
        self._adoptions: Adoptions = {}
        self._loaded: dict[int, list[dict[str, Any]]] = {}  # The groups' values, by their step.
        self._data: Collection[str] | None = None  # The datasets whose epochs count, or all.
        self._before_follow = 0  # How many epochs of any dataset were finished when it was chosen.
        self._counts: Mapping[str, tuple[int, ...]] = {}  # The job's, as last heard.
        # The step of the optimizer's loaded state, and the epochs that it has finished by dataset.
        self._loaded_epochs: tuple[int, Mapping[str, int]] | None = None
        self._loading: dict[str, int] = {}  # The step of each part loaded since the last push.
        self._disagreement = ""
        self._told_to_attach = False
        self._now = Moment()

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

    def watch(self, optimizer: Optimizer, is_expected: bool) -> None:
        """For a framework's own wrapper. `is_expected` says that a scheduler will be attached."""
        self._optimizers.append(weakref.ref(optimizer))
        self._told_to_attach = is_expected

    def has_unattached(self) -> bool:
        steps = (getattr(optimizer(), "step", None) for optimizer in self._optimizers)
        return not self._attached and any(hasattr(s, mark) for s in steps for mark in _MARKS)

    def warn_if_unattached(self) -> None:
        if not self._told_to_attach and self.has_unattached():
            self._told_to_attach = True
            warn(
                "this optimizer has a scheduler that is not attached, so it counts this worker's "
                "calls, and a worker that misses a step or joins late will fail. Call "
                'optimizer.attach(scheduler), with every="epoch" if it counts epochs'
            )

    def count_step(self, is_accepted: bool) -> None:
        calls, accepted, passes = self._now
        self._now = Moment(calls + 1, accepted + is_accepted, passes)

    def begin_pass(self) -> None:
        self._now = self._now._replace(passes=self._now.passes + 1)

    def add(
        self,
        scheduler: LRScheduler,
        every: Every,
        on_load: Callable[[int], None],
        rate: Fraction | int = 1,
    ) -> None:
        """`on_load` hears of the step that its state is of, now and later, and must `resume`.

        rate: How far the scheduler moves for each `every`.
        """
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

        def loaded(attached: _Attached) -> None:
            on_load(attached.step_at(position_of(scheduler)))

        self._attached.append(_Attached(scheduler, every, rate, loaded, lambda: self._now))
        loaded(self._attached[-1])

    def detach(self) -> None:
        """The schedulers stay where they are, and their own `step` moves them again."""
        while self._attached:
            self._attached.pop().detach()

    def follow(self, data: Collection[str]) -> None:
        """From now on, and in what has been heard so far, only these datasets' epochs count."""
        self._data, self._epochs_at = data, {}
        self._before_follow = sum(count[0] for count in self._counts.values())
        self.note_epochs(self._counts, 0, False)
        if self._loaded_epochs is not None:
            step, epochs = self._loaded_epochs
            self._epochs_at.setdefault(step, sum(self._followed(epochs)))

    def _followed(self, by_dataset: Mapping[str, _T]) -> list[_T]:
        return [v for name, v in by_dataset.items() if self._data is None or name in self._data]

    def check_datasets(self) -> None:
        if not any(attached.every == "epoch" for attached in self._attached):
            return
        names = sorted(name for name, count in self._counts.items() if count[0])
        if len(names) > 1 and self._data is None:
            raise error_for(
                "FAILED_PRECONDITION",
                f"the job has finished epochs of each of {names}, so the scheduler needs to be "
                'told whose epochs count: attach(scheduler, every="epoch", data=[...])',
            )
        if sum(count[0] for count in self._counts.values()) > self._before_follow and not (
            self._followed(self._counts)
        ):
            raise InvalidArgumentError(f"the scheduler's data= names none of the job's, {names}")

    def note_loaded_groups(
        self, saved: list[dict[str, Any]], step: int, epochs: Mapping[str, int]
    ) -> None:
        """An optimizer's state was loaded. Rates that no scheduler had set bind no later one."""
        self._loaded_epochs = step, epochs
        self._epochs_at.setdefault(step, sum(self._followed(epochs)))
        if self._attached or "initial_lr" in saved[0]:
            self._loaded = {step: [_scheduled_values(group) for group in saved]}
            self._note_load("optimizer", step)

    def _note_load(self, part: str, step: int) -> None:
        """The optimizer's count may be missing or lack overflowed steps; a scheduler's does not."""
        self._loading[part] = step
        if "optimizer" in self._loading:
            self._loaded = {max(self._loading.values()): v for v in self._loaded.values()}

    def note_epochs(self, counts: Mapping[str, tuple[int, ...]], step: int, is_reset: bool) -> None:
        """`counts` are those of a result at `step`."""
        self._counts = counts
        finished = sum(count[0] for count in self._followed(counts))
        finished_at = max((count[1] for count in self._followed(counts)), default=0)
        if is_reset:
            known = self._epochs_at.items()
            self._epochs_at = {at: n for at, n in known if at <= step and n <= finished}
        if finished:
            self._epochs_at[finished_at] = finished
            self._epochs_at.setdefault(finished_at - 1, finished - 1)

    def adopt(self, adoptions: Adoptions) -> None:
        self._adoptions = adoptions
        self._apply_adoptions()

    def _apply_adoptions(self) -> None:
        for (name, _), adopt in self._adoptions.get(self._step, {}).items():
            if name in self.scheduled:
                adopt()

    def resume(self, scheduler_step: int, step: int) -> None:
        """Goes to `step`, once a scheduler has been attached or loaded at `scheduler_step`."""
        self._note_load("scheduler", scheduler_step)
        self.replay(step)
        if (first := max(attached.step_at(attached.first) for attached in self._attached)) > step:
            warn(
                f"the scheduler was attached at step {first} and cannot go back to the job's step "
                f"{step}; attach it before it is stepped"
            )

    def end_loading(self) -> bool:
        """For before a push, by when all of a checkpoint's parts have been loaded.

        Returns whether the checkpoint's rates are not the schedule's, and so are news to the job.
        """
        if not self._attached:
            self._loaded = {}
        is_news = bool(self._loading and self._disagreement)
        self._loading = {}
        if is_news:
            warn(self._disagreement)
        return is_news

    def _assign(self, values: list[dict[str, Any]]) -> None:
        for group, own in zip(self._groups, values, strict=False):
            group.update(copy.deepcopy(own))

    def _restore(self, restore: Callable[[], None]) -> None:
        replayed = _rates(self._groups)
        restore()
        loaded = _rates(self._groups)
        if not all(math.isclose(*r, rel_tol=1e-6) for r in zip(replayed, loaded, strict=True)):
            self._disagreement = (
                f"the checkpoint has the rates {loaded} at step {self._step}, where the attached "
                f"scheduler gives {replayed}. The job goes on from the checkpoint's"
            )

    def _arrive(self) -> None:
        """Brings each scheduler to the step that has been reached."""
        self._epochs = max(self._epochs, self._epochs_at.get(self._step, 0))
        moved = []
        for attached in self._attached:
            while attached.advance(self._step, self._epochs):
                if attached.position in attached.loaded:
                    moved.append(attached)
                    break
        if moved or self._step in self._loaded:
            self._restore(lambda: self._take_loaded(moved))
        for attached in moved:
            while attached.advance(self._step, self._epochs):
                pass
        self._apply_adoptions()

    def _take_loaded(self, schedulers: list[_Attached]) -> None:
        for attached in schedulers:
            attached.restore_loaded()
        self._assign(self._loaded.get(self._step, []))

    def _rewind(self) -> None:
        for attached in self._attached:
            attached.rewind()
            # A checkpoint from plain PyTorch has its epochs nowhere but in the scheduler.
            counted = max(self._epochs_at.values(), default=0)
            if self._loaded_epochs is not None:
                counted = sum(self._followed(self._loaded_epochs[1]))
            if "scheduler" in self._loading:
                attached.epochs_before = max(
                    0, max(attached.loaded, default=attached.first) - counted
                )
        self._assign(self._origin)
        self._step = min(attached.step_at(attached.first) for attached in self._attached)
        self._epochs = max((n for at, n in self._epochs_at.items() if at <= self._step), default=0)
        self._disagreement = ""
        for attached in self._attached:
            attached.restore_loaded()
        self._arrive()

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
        elif self._epochs_at.get(self._step, 0) > self._epochs:
            # A stream's epoch can end between steps, when its last file turns out to have ended.
            self._epochs = self._epochs_at[self._step]
            for attached in self._attached:
                while attached.advance(self._step, self._epochs):
                    pass
        while self._step < step:
            self._step += 1
            self._arrive()
