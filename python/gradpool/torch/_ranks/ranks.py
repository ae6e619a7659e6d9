"""What makes one optimizer's copies on the ranks behave as one."""

import sys
import traceback
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from statistics import fmean
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import LRScheduler

from gradpool import _check
from gradpool._errors import Error, InvalidArgumentError, warn
from gradpool._results import Bookmark, StepResult, from_fields
from gradpool.torch import _gradients, _sharded
from gradpool.torch._ranks.channel import Channel, OnEachRank
from gradpool.torch._table_module import TableModule

_PARTING = timedelta(seconds=5)


@dataclass
class Shown:
    """What the other ranks have in place of the first one's job. Each field is the job's."""

    held: Bookmark = (0, 0, 0)
    steps_taken: int = 0
    scheduled: tuple[str, ...] = ()
    local_step: int = 0
    metrics: dict[str, float] = field(default_factory=dict)


class _View(NamedTuple):
    job: dict[str, Any]
    attributes: dict[str, Any]
    hyperparameters: list[dict[str, Any]]
    schedulers: list[dict[str, Any]]


class _Batch(NamedTuple):
    weight: float
    metrics: Mapping[str, float]
    overflowed: bool
    unaveraged: list[int]  # The places of the parameters whose gradients are this rank's own.


def _mean_metrics(batches: list[_Batch]) -> dict[str, float]:
    means = {}
    for name in dict.fromkeys(name for batch in batches for name in batch.metrics):
        if some := [batch for batch in batches if name in batch.metrics and batch.weight > 0]:
            total = sum(batch.weight for batch in some)
            means[name] = sum(batch.metrics[name] * batch.weight for batch in some) / total
    return means


def _tell_scaler_of_overflow(optimizer: torch.optim.Optimizer) -> None:
    """The ranks' scales must stay the same, and a GradScaler hears only of its own gradients."""
    for frame, _ in traceback.walk_stack(None):
        if isinstance(scaler := frame.f_locals.get("self"), torch.amp.GradScaler):
            for found in scaler._found_inf_per_device(optimizer).values():
                found.fill_(1)
            return


class Ranks(OnEachRank):
    """One rank's end. `worker` is the optimizer."""

    def __init__(self, worker: Any, net: torch.nn.Module, group: Any) -> None:
        if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
            raise _check.wrong_type("group", group, "a process group that this process is in")
        if tables := [key for key, part in net.named_modules() if isinstance(part, TableModule)]:
            raise InvalidArgumentError(
                f"a group cannot train the table {tables[0]!r}. Make each process a worker"
            )
        self._ddp = [m for m in net.modules() if isinstance(m, DistributedDataParallel)]
        members = dist.get_process_group_ranks(group)
        if any(dist.get_process_group_ranks(ddp.process_group) != members for ddp in self._ddp):
            raise InvalidArgumentError("DDP's process_group has other ranks than group= has")
        super().__init__(Channel.of(group))
        self.is_first = self.channel.rank == 0
        self.sharded_modules = _sharded.sharded_modules(net)
        self._distinct: list[float] = []  # As begin_batch was given it, for each batch in hand.
        self._signature: object = None  # Of the gradients, when the last of those began.
        self._worker: Callable[[], Any] = weakref.ref(worker)
        self._group = group
        self._schedulers: list[LRScheduler] = []

    @property
    def param_groups(self) -> Any:
        return self._worker().param_groups

    def begin(self) -> None:
        """For when the first rank has joined."""
        self.channel.watchers[self.key] = self
        self.channel.jointly("wrapping", lambda: None)

    def end(self) -> bool:
        """For before `close`. After an error the other ranks may not come, and then it is False."""
        if sys.exception() is None:
            self.channel.meet("close", lambda: None)
            return True
        try:
            self.channel.meet("close", lambda: None, _PARTING)
        except Error:
            self.channel.abandon()
        return self.channel.is_open

    def begin_batch(self, distinct: float, is_first: bool) -> None:
        """A batch that several ranks have must weigh less in a sum of gradients. The backward pass
        cannot be scaled, so the sum that it adds to is.

        distinct: The number of different batches, over that of the ranks.
        """
        if is_first:
            self._distinct.clear()
        # With no backward pass since the last, it is another loader's part of the same batch.
        if self._distinct and self._signature == _gradients.signature(self.param_groups):
            return
        if self._distinct:
            self._scale(self._distinct[-1] / distinct)
        self._distinct.append(distinct)
        self._signature = _gradients.signature(self.param_groups)

    def _scale(self, factor: float) -> None:
        for gradient in _gradients.of(self.param_groups) if factor != 1 else ():
            gradient.mul_(factor)

    def agree(self, weight: Any, metrics: Any, overflowed: bool) -> tuple[float, Any, bool]:
        """The step of the whole worker, from each rank's. Their gradients are then their mean."""
        parameters = [p for group in self.param_groups for p in group["params"]]

        def batch() -> _Batch:
            numbers = {} if metrics is None else _check.numbers("metrics", metrics)
            own = self._unaveraged(parameters)
            return _Batch(_check.number("weight", weight), numbers, overflowed, own)

        batches = self.channel.meet("step", batch)
        for place in sorted({place for batch in batches for place in batch.unaveraged}):
            self._average(parameters[place])
        distinct, self._distinct = self._distinct or [1.0], []
        self._scale(distinct[-1] / fmean(distinct))
        if any_overflowed := any(batch.overflowed for batch in batches):
            _tell_scaler_of_overflow(self._worker())
        weights = [batch.weight for batch in batches]
        total = sum(weights) * fmean(distinct) if min(weights) >= 0 else min(weights)
        return total, _mean_metrics(batches) or None, any_overflowed

    def averaging(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        """For a closure that the wrapped optimizer calls."""

        def call() -> Any:
            loss = closure()
            self.agree(1, None, False)
            return loss

        return call

    def _unaveraged(self, parameters: list[Any]) -> list[int]:
        """DDP leaves gradients so under no_sync, as at the end of an epoch."""
        synced = [ddp for ddp in self._ddp if ddp.require_forward_param_sync]
        averaged = {id(parameter) for ddp in synced for parameter in ddp.parameters()}
        return [
            place
            for place, p in enumerate(parameters)
            if p.grad is not None
            and (
                p.grad.placements != p.placements
                if _sharded.is_sharded(p)
                else id(p) not in averaged
            )
        ]

    def _average(self, parameter: Any) -> None:
        if _sharded.is_sharded(parameter):
            parameter.grad = parameter.grad.redistribute(placements=parameter.placements)
            return
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        dist.all_reduce(parameter.grad.div_(self.channel.size), group=self._group)

    def zero_grad(self) -> None:
        """On the first rank, for all."""
        self.channel.run_alike(self._zero_grad_here)

    def _zero_grad_here(self) -> None:
        self._worker().zero_grad()

    def warn_unless_at(self, step: int) -> None:
        """One rank may save alone, and so cannot bring the net to the step of what it saves."""
        if step != (held := self._worker().global_step):
            warn(
                f"the job has moved on, so the optimizer's state is of step {step} and the net's "
                f"weights of step {held}. For both of one step, save "
                "optimizer.model.checkpoint(), or optimizer.model.state_dict()"
            )

    def attach(self, scheduler: LRScheduler, on_load: Callable[[int], object]) -> None:
        """Once the first rank has attached its own, the others' only show where that is.

        on_load: The joint call that the first rank makes when its scheduler is loaded.
        """
        if any(scheduler is known for known in self._schedulers):
            return
        self._schedulers.append(scheduler)
        if not self.is_first:
            overrides = {"step": lambda *_, **__: None, "load_state_dict": lambda *_: on_load(0)}
            scheduler.__class__ = type(type(scheduler).__name__, (type(scheduler),), overrides)
        self.channel.jointly("attach", lambda: None)

    # ---- As a Watcher ----

    def owner(self) -> Any:
        return self._worker()

    def report(self) -> bool:
        """Whether the first rank's parts of the gradients may be zeros where these are not."""
        # The first rank's net.state_dict() would reshard, and the ranks must do that together.
        _sharded.reshard(self.sharded_modules)
        gradients = _gradients.of(self.param_groups)
        return not self.is_first and _gradients.any_nonzero(gradients)

    def hear(self, reports: list[bool]) -> None:
        _gradients.note_nonzero(self.param_groups, any(reports))

    def view(self) -> _View:
        worker, attributes = self._worker(), {}
        if result := getattr(worker, "result", None):
            result = from_fields(StepResult, vars(result) | {"variables": {}, "_extras": None})
            attributes = {"accepted": worker.accepted, "result": result}
        return _View(
            {name: getattr(worker._job, name, default) for name, default in vars(Shown()).items()},
            attributes,
            [
                {
                    k: v.item() if torch.is_tensor(v) else v
                    for k, v in group.items()
                    if k != "params"
                }
                for group in worker.param_groups
            ],
            [scheduler.state_dict() for scheduler in self._schedulers],
        )

    def show(self, view: _View) -> None:
        worker = self._worker()
        vars(worker).update(view.attributes)
        if self.is_first:
            return
        worker._job = Shown(**view.job)
        for group, values in zip(worker.param_groups, view.hyperparameters, strict=True):
            for name, value in values.items():
                group[name] = (
                    group[name].fill_(value) if torch.is_tensor(group.get(name)) else value
                )
        for scheduler, state in zip(self._schedulers, view.schedulers, strict=True):
            type(scheduler).__bases__[0].load_state_dict(scheduler, state)  # type: ignore[attr-defined]
