"""The two ways of training, behind one face: steps on the server, and local steps."""

import abc
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch

from gradpool._errors import GradpoolWarning, InvalidArgumentError
from gradpool._frontend.progress import DATA, POSITION, Progress
from gradpool._frontend.stand_ins import Schedule
from gradpool._local import encode_step
from gradpool._results import Bookmark
from gradpool.torch import DistributedOptimizer, LocalOptimizer, _state
from gradpool.torch._scheduler import Schedulers

Optimizers = list[torch.optim.Optimizer]
Closure = Callable[[], Any] | None
State = dict[str, Any]


class Member(abc.ABC):
    """An `index` is an optimizer's, among those that it was made with."""

    worker: DistributedOptimizer | LocalOptimizer
    progress: Progress
    is_open = True

    @property
    def held(self) -> Bookmark:
        return self.worker._job.held

    @property
    def position(self) -> int:
        return self.progress.position(self.step_count)

    @property
    @abc.abstractmethod
    def step_count(self) -> int:
        """The job's steps, or its local steps."""

    @abc.abstractmethod
    def hear(self) -> None:
        """Brings the progress up to date. This worker has nothing that the job lacks."""

    @abc.abstractmethod
    def settle(self) -> None:
        """Sees that the job has all of this worker's steps."""

    @abc.abstractmethod
    def step(self, index: int, closure: Closure, weight: float, metrics: dict[str, float]) -> Any:
        """Returns what `closure` did."""

    @abc.abstractmethod
    def finish_window(self) -> None:
        """For a window in which not every optimizer has stepped."""

    @abc.abstractmethod
    def zero_grad(self, index: int, set_to_none: bool) -> None: ...

    @abc.abstractmethod
    def attach(self, schedule: Schedule) -> None: ...

    @abc.abstractmethod
    def states(self) -> list[State]:
        """Each is a plain optimizer's. The first has the job's own as well."""

    @abc.abstractmethod
    def load(self, states: list[State], step: int, extras: Mapping[str, Any]) -> None:
        """With the net's weights. The states may be from either way of training, or plain."""

    @abc.abstractmethod
    def close(self) -> None: ...

    def abandon(self) -> None:
        self.is_open = False
        self.worker.__exit__(Exception)


class ServerSteps(Member):
    worker: DistributedOptimizer

    def __init__(
        self, optimizers: Optimizers, net: torch.nn.Module, progress: Progress, **options: Any
    ) -> None:
        if len(optimizers) != 1:
            raise InvalidArgumentError(
                f"there are {len(optimizers)} optimizers, and the daemon takes the steps of one. "
                "Pass every= to train with local steps, which take any number"
            )
        with warnings.catch_warnings():
            if "max_norm" not in options:  # The framework sets it later, as its script asks.
                warnings.filterwarnings("ignore", r".*: max_norm is \S+ on the", GradpoolWarning)
            self.worker = DistributedOptimizer(optimizers[0], net, **options)
        self.progress = self.worker._job.clock = progress
        self.hear()

    @property
    def step_count(self) -> int:
        return self.worker.global_step

    def hear(self) -> None:
        job = self.worker._job
        news = self.worker.model._pull([], job.held)
        if (news.incarnation, news.step) != job.held[:2]:
            return job.catch_up()
        job._follow(news, False, None)

    def settle(self) -> None:
        """Each has been pushed."""

    def step(self, index: int, closure: Closure, weight: float, metrics: dict[str, float]) -> Any:
        metrics = {**metrics, POSITION: self.position}
        return self.worker.step(closure, weight=weight, metrics=metrics if weight else None)

    def finish_window(self) -> None:
        """There is only one."""

    def zero_grad(self, index: int, set_to_none: bool) -> None:
        self.worker.zero_grad(set_to_none)

    def attach(self, schedule: Schedule) -> None:
        worker, every = self.worker, schedule.every or 1
        worker._schedulers.add(schedule.scheduler, every, worker._resume_schedule, schedule.rate)

    def states(self) -> list[State]:
        # The net and the progress follow a state that is later than they are.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "the job has moved on", GradpoolWarning)
            return [self.worker.state_dict()]

    def load(self, states: list[State], step: int, extras: Mapping[str, Any]) -> None:
        own = {key: value for key, value in extras.items() if key != "outer"}
        self.worker.load_state_dict({**states[0], _state.EXTRAS: own | {"step": step}})

    def close(self) -> None:
        self.is_open = False
        self.worker.close()
        self.worker._schedulers.detach()


class LocalSteps(Member):
    """The framework steps its optimizers one by one, and together they make one local step."""

    worker: LocalOptimizer

    def __init__(
        self, optimizers: Optimizers, net: torch.nn.Module, progress: Progress, **options: Any
    ) -> None:
        self.worker = LocalOptimizer(optimizers, net, **options)
        self.progress = progress
        self._schedulers = [Schedulers(optimizer.param_groups) for optimizer in optimizers]
        self._stepped: set[int] = set()
        self._weight = 0.0
        self._incarnation = 0
        self.hear()

    @property
    def step_count(self) -> int:
        if self.held[0] != self._incarnation:
            self.hear()
        return self.worker.local_step

    def hear(self) -> None:
        held, step = self.held, self.worker.local_step
        is_reset, self._incarnation = held[0] != self._incarnation, held[0]
        counts = self.worker.model._pull([], held)._epochs or {}
        if DATA in counts:  # The ledger's own step counts merges.
            counts = {DATA: (counts[DATA][0], step, *counts[DATA][2:])}
        self.progress.hear(step, counts)
        for some in self._schedulers:
            some.note_epochs(self.progress.in_positions(counts), self.position, is_reset)
        self._seek()

    def _seek(self) -> None:
        for some in self._schedulers:
            some.seek(self.position)

    def settle(self) -> None:
        if self.is_open:
            self.worker.merge()

    def step(self, index: int, closure: Closure, weight: float, metrics: dict[str, float]) -> Any:
        if index in self._stepped:
            self.finish_window()
        self.worker._job.settle_load()
        optimizer, loss = self.worker.optimizers[index], None
        if weight:
            loss = optimizer.step() if closure is None else optimizer.step(closure)
        self._stepped.add(index)
        self._weight = max(self._weight, weight)
        if len(self._stepped) == len(self.worker.optimizers):
            self.finish_window()
        return loss

    def finish_window(self) -> None:
        if self._stepped:
            weight, self._weight, self._stepped = self._weight, 0, set()
            self.worker._count(encode_step(weight, None, None))
            self._seek()

    def zero_grad(self, index: int, set_to_none: bool) -> None:
        self.worker.optimizers[index].zero_grad(set_to_none)

    def attach(self, schedule: Schedule) -> None:
        groups = [optimizer.param_groups for optimizer in self.worker.optimizers]
        own = schedule.scheduler.optimizer.param_groups
        some = self._schedulers[next((i for i, g in enumerate(groups) if g is own), 0)]

        def resume(step: int) -> None:
            some.resume(step, self.position)

        some.add(schedule.scheduler, schedule.every or 1, resume, schedule.rate)

    def states(self) -> list[State]:
        self.settle()
        saved = self.worker.state_dict()
        first, *others = saved["inner"]
        outer = saved["outer"]
        extras = {"step": round(saved["local_step"]), "data": outer.pop("data", {}), "outer": outer}
        return [{**first, _state.EXTRAS: extras}, *others]

    def load(self, states: list[State], step: int, extras: Mapping[str, Any]) -> None:
        """A state that was not saved by local steps starts the outer optimizer afresh."""
        replica = self.worker._replica
        outer = extras.get("outer") or {
            **self.worker.model.state_dict(),
            "step": 0,
            "variables": replica.read(replica.names()),
            "optimizer_state": {},
        }
        outer = {**outer, "data": extras["data"]}
        self.worker.load_state_dict({"inner": states, "outer": outer, "local_step": step})
        self.hear()

    def close(self) -> None:
        self.finish_window()
        self.is_open = False
        self.worker.close()
        for some in self._schedulers:
            some.detach()
