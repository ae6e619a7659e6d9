"""A worker's place in a job, as a framework's loop needs it."""

import contextlib
import dataclasses
import functools
import inspect
import math
from collections.abc import Generator, Iterator, Mapping
from typing import Any, NoReturn

import torch

from gradpool import _check
from gradpool._client import Client, connect
from gradpool._described import SETTING_CHECKS
from gradpool._errors import InvalidArgumentError, NotFoundError, error_for, notify
from gradpool._frontend.duties import Duties, Hooks
from gradpool._frontend.members import Closure, LocalSteps, Member, ServerSteps
from gradpool._frontend.order import Sampled, Striped
from gradpool._frontend.progress import Plan, Progress
from gradpool._frontend.resuming import Loaded, Resumed
from gradpool._frontend.share import Share, Window
from gradpool._frontend.stand_ins import PooledOptimizer, Schedule, Tally
from gradpool._model import Model
from gradpool.torch import DistributedOptimizer, LocalOptimizer, _gradients
from gradpool.torch._memos import Memos
from gradpool.torch._worker import START_WAIT, refuse_new_parameters, world_size

_CONNECTION = ("address", "worker", "transport", "compression", "timeout")
_closed_here: set[tuple[str, str]] = set()  # The jobs that this process has been through.


def _checked(options: Any) -> dict[str, Any]:
    if not isinstance(options, Mapping):
        raise _check.wrong_type("pool", options, 'a dict, such as {"name": "lm"}')
    kind = LocalOptimizer if "every" in options else DistributedOptimizer
    own = inspect.signature(kind.__init__).parameters.values()
    names = [p.name for p in own if p.kind is p.KEYWORD_ONLY and p.name != "group"]
    _check.keywords(f"an option of a {kind.__name__}", options, ["name", *names, *SETTING_CHECKS])
    return {"name": "model", **options}


def _is_peft(net: torch.nn.Module) -> bool:
    return any("peft_config" in vars(module) for module in net.modules())


def refuse_clipping(how: str) -> NoReturn:
    raise InvalidArgumentError(
        f"the daemon clips the workers' mean gradient by its whole 2-norm, and cannot clip {how}. "
        "With every=, each worker clips its own in any way"
    )


def refuse_short_epoch(how: str) -> NoReturn:
    raise InvalidArgumentError(
        f"a job trains on all of each epoch, so {how} cannot end one. Limit the steps or the data"
    )


class Pool:
    """The framework makes and loads its objects as ever, and then the worker joins.

    options: Those of a DistributedOptimizer, or with `every` of a LocalOptimizer.
    run: Counts a script's trainings with these options. Each later one is a model of its own.
    """

    member: Member
    memos: Memos

    def __init__(self, options: Any, hooks: Hooks, run: int = 1) -> None:
        self._options = _checked(options)
        self._connection = {key: self._options.pop(key, None) for key in _CONNECTION}
        if run > 1:
            self._options["name"] += f"-{run}"
        self.name: str = self._options["name"]
        self.is_local = "every" in options
        self.duties = Duties(hooks)
        self.optimizers: list[PooledOptimizer] = []
        self.schedules: list[Schedule] = []
        self.has_joined = False
        self.resumed_at = self.resumed_epoch = 0  # Of the checkpoint that this worker has loaded.
        self.tally = Tally()
        # For the next step. With no weight, that of the samples in hand.
        self.weight: float | None = None
        self.metrics: dict[str, float] = {}
        self._launched = world_size()
        self._share: Share | None = None
        self._max_norm: float | None = math.nan  # As this worker last set it.
        self._states: list[dict[str, Any]] | None = None

    # ---- Joining ----

    @functools.cached_property
    def _client(self) -> Client:
        client: Client | None = self._options.get("client")
        return client or connect(**self._connection, default_timeout=self._connection["timeout"])

    def _stored(self) -> Model | None:
        try:
            return self._client.model(self.name)
        except NotFoundError:
            return None

    @functools.cached_property
    def workers(self) -> int:
        """How many the job is planned for. A late worker may have been started in any way."""
        if (model := self._stored()) and (plan := Memos(model).get("plan")):
            return int(plan["workers"])
        quorum = self._options.get("quorum", "live")
        planned = self._options.get("start_quorum", self._launched if quorum == "live" else quorum)
        return _check.integer("start_quorum", planned)

    def adopt(self, optimizer: torch.optim.Optimizer) -> PooledOptimizer:
        if self.has_joined:
            raise error_for("FAILED_PRECONDITION", "an optimizer cannot be added once a job trains")
        self.optimizers.append(PooledOptimizer(optimizer, self))
        return self.optimizers[-1]

    def plan_for(self, order: Sampled | Striped | None, window: int, is_by_epochs: bool) -> Plan:
        return Plan(self.workers, window, order.batches if order else None, is_by_epochs)

    def join(
        self,
        net: torch.nn.Module,
        order: Sampled | Striped | None,
        plan: Plan,
        resumed: Resumed | None = None,
    ) -> None:
        """`resumed` says that the net and the optimizers have been loaded from a checkpoint."""
        plain = [optimizer.optimizer for optimizer in self.optimizers]
        if resumed is None and any(optimizer.state for optimizer in plain):
            resumed = Resumed(0, 0)
        options = {"share_frozen": not _is_peft(net), **self._options, "client": self._client}
        if options.get("quorum", "live") == "live" and not self._stored():
            options = {"start_quorum": plan.workers, "start_wait": START_WAIT, **options}
        self._set_aside = functools.partial(
            Loaded, net, self.optimizers, has_base=not options["share_frozen"]
        )
        loaded = self._set_aside(resumed) if resumed else None
        self.plan, self.progress = plan, Progress(plan)
        kind = LocalSteps if self.is_local else ServerSteps
        self.member = kind(plain, net, self.progress, **options)
        self._joined_sizes = self._group_sizes()
        self.has_joined, self.memos = True, Memos(self.member.worker.model)
        try:
            self._agree_on_plan(order)
            if order:
                self.read_from(order)
            for schedule in self.schedules:
                self.attach(schedule)
            self._begin(loaded)
        except BaseException:
            self.abandon()
            raise

    def _agree_on_plan(self, order: Sampled | Striped | None) -> None:
        own = {
            "workers": self.plan.workers,
            "batches to a step": self.plan.window,
            "batches to an epoch": self.plan.batches,
            "checksum of the first epoch's order": order and order.checksum(),
        }
        for what, jobs in self.memos.first("plan", own).items():
            if own[what] != jobs:
                raise error_for(
                    "FAILED_PRECONDITION",
                    f"this worker and model {self.name!r} differ in the {what}: {own[what]} "
                    f"against {jobs}. Give every worker the same data, seed and settings, or give "
                    "a new job another name",
                )

    def _begin(self, loaded: Loaded | None) -> None:
        if loaded:
            order = self._share.order if self._share else None
            self.resumed_at, self.resumed_epoch = loaded.send(self.member, order)
        self.duties.begin(self.member, self.memos, loaded is not None)

    def load_again(self, resumed: Resumed) -> None:
        """For a checkpoint that the framework has loaded after the worker had joined."""
        self._begin(self._set_aside(resumed))

    def _unit_key(self, schedule: Schedule) -> str:
        return f"unit of scheduler {self.schedules.index(schedule)}"

    def attach(self, schedule: Schedule) -> None:
        """Does nothing until this worker or another has found what the scheduler counts."""
        schedule.every = schedule.every or self.memos.get(self._unit_key(schedule))
        if schedule.every is not None and not schedule.is_attached:
            schedule.rewind()
            self.member.attach(schedule)
            schedule.is_attached = True

    def watch(self, optimizer: torch.optim.Optimizer) -> None:
        """Warns if a scheduler that is made for `optimizer` is never attached."""
        if isinstance(self.member, ServerSteps):
            self.member.worker._schedulers.watch(optimizer, is_expected=bool(self.schedules))

    def note_call(self, schedule: Schedule, is_in_epoch: bool) -> None:
        """The script has called the scheduler's `step`, which tells what it counts."""
        schedule.calls += self.has_joined
        if self.has_joined and not schedule.is_attached:
            # A job that goes by steps has one position for each, however many windows it had.
            windows = self.tally.windows if self.progress.counts_batches else self.tally.steps
            unit = max(1, windows) if is_in_epoch else "epoch"
            schedule.every = self.memos.first(self._unit_key(schedule), unit)
            self.attach(schedule)

    def close(self) -> None:
        """The duties go on working, for what a script saves at its end."""
        if self.has_joined and self.member.is_open:
            self.member.close()
            _closed_here.add((self._client.address, self.name))

    def say_ended(self) -> None:
        """For a worker that finds nothing left to train, as one that is very late does."""
        fact = f"the job {self.name!r} has ended at step {self.position}"
        if (self._client.address, self.name) in _closed_here and not self.resumed_at:
            raise error_for(
                "FAILED_PRECONDITION",
                f"{fact}, earlier in this script. Give each of its trainings another name",
            )
        notify(f"{fact}, so nothing is left to train. A new job needs another name")

    def abandon(self) -> None:
        """After an error the weights may be half updated, and are not merged."""
        if self.has_joined and self.member.is_open:
            self.member.abandon()

    # ---- Where the job is ----

    @property
    def position(self) -> int:
        """The job's step, as the framework and its schedules count."""
        return self.member.position

    @property
    def steps_in_epoch(self) -> int:
        return self.progress.steps_in_epoch(self.member.step_count)

    def starting_point(self) -> tuple[int, int]:
        """The last position that needs nothing more, and the epoch to go on with.

        Whoever was to evaluate the job's latest step or epoch may have died doing so.
        """
        is_late = self.position > self.resumed_at
        is_between_epochs = is_late and self.progress.epochs > 0 and not self.steps_in_epoch
        return self.position - int(is_late), self.progress.epochs - int(is_between_epochs)

    def after_rollback(self, followed: int) -> int:
        """`followed`, unless the job has gone back. Local steps are guessed a little ahead."""
        is_guess = self.is_local and self.position >= followed - self.plan.workers
        return followed if is_guess else min(followed, self.position)

    def has_counted(self, epoch: int) -> bool:
        """For after a pass, which may have been cut short."""
        if self.is_local and self.progress.epochs <= epoch:
            self.member.settle()
            self.member.hear()
        return self.progress.epochs > epoch

    # ---- Training ----

    def read_from(self, order: Sampled | Striped) -> None:
        self._share = Share(self.member.worker, order, self.plan.window)

    def windows(self, epoch: int) -> Generator[Window, None, None]:
        assert self._share is not None
        self._check_unchanged()
        steps_before = self.tally.steps
        for schedule in self.schedules:
            self.attach(schedule)

        def push_rest() -> None:
            self._push_rest(has_trained=self.tally.steps > steps_before)

        with contextlib.closing(self._share.windows(epoch, push_rest)) as windows:
            for window in windows:
                self._check_unchanged()
                self.tally.windows += 1
                yield window
                self.member.finish_window()
        self.member.hear()
        if not self.member.step_count:
            raise InvalidArgumentError("the training DataLoader has no batches")

    def _group_sizes(self) -> list[int]:
        return [len(group["params"]) for one in self.optimizers for group in one.param_groups]

    def _check_unchanged(self) -> None:
        if self._group_sizes() != self._joined_sizes:
            refuse_new_parameters()

    def check_schedules(self, units: tuple[type, ...] = (int, str)) -> None:
        """For before a step. `units` are the types of `every` that this loop's calls can tell."""
        tally = self.tally
        steps = tally.windows if self.progress.counts_batches else tally.steps + 1
        for schedule in self.schedules:
            if isinstance(schedule.every, units):
                schedule.check_calls(dataclasses.replace(tally, windows=steps - 1))

    @property
    def _has_gradients(self) -> bool:
        return _gradients.has_unpushed(self.member.worker.param_groups)

    def _push_rest(self, has_trained: bool) -> None:
        assert self._share is not None
        has_gradients = self._has_gradients
        if not (has_gradients or has_trained) and len(self._share.sizes_in_hand) > self.plan.window:
            self._share.put_back()
            raise error_for(
                "FAILED_PRECONDITION",
                "a pass over the training loader has computed no gradient, and was given only this "
                "worker's share. To evaluate on it, put torch.no_grad() around the loop",
            )
        for optimizer in self.optimizers:
            self.weight = None if has_gradients else 0
            self.step(optimizer)
        self.member.worker.zero_grad()

    @property
    def is_at_rest(self) -> bool:
        """Whether there is nothing to step on."""
        return self._share is not None and not (self._share.sizes_in_hand or self._has_gradients)

    @property
    def windows_in_hand(self) -> int:
        """More than one if the script accumulates by hand."""
        return len(self._share.sizes_in_hand) // self.plan.window if self._share else 0

    @property
    def samples_in_hand(self) -> int:
        return sum(self._share.sizes_in_hand) if self._share else 0

    def _weight_in_hand(self) -> float:
        """Accelerate and Lightning divide a short window's losses as they do a whole one's."""
        sizes = (self._share.sizes_in_hand if self._share else None) or [1]
        return sum(sizes) * max(1, self.plan.window / len(sizes))

    def step(self, optimizer: PooledOptimizer, closure: Closure = None) -> Any:
        weight = self._weight_in_hand() if self.weight is None else self.weight
        metrics, self.weight, self.metrics = self.metrics, None, {}
        if not self.tally.steps:
            self.progress.step_windows = max(1, self.windows_in_hand)
        self.tally.steps += 1
        self.tally.skips += not weight
        return self.member.step(self.optimizers.index(optimizer), closure, weight, metrics)

    @contextlib.contextmanager
    def stepping(self, optimizer: PooledOptimizer) -> Iterator[None]:
        """For around a GradScaler's step, so that an overflow does not leave the others waiting."""
        before = self.tally.steps
        yield
        if self.tally.steps == before:
            self.weight = 0
            self.step(optimizer)

    def zero_grad(self, optimizer: PooledOptimizer, set_to_none: bool) -> None:
        if not self.has_joined:
            return optimizer.optimizer.zero_grad(set_to_none)
        self.member.zero_grad(self.optimizers.index(optimizer), set_to_none)

    def clip_average(
        self, max_norm: float, norm_type: float = 2, parameters: list[Any] | None = None
    ) -> None:
        """From the next step on, the server clips the workers' mean gradient."""
        if norm_type != 2:
            refuse_clipping(f"by a norm of type {norm_type}")
        if parameters is not None:
            clipped = {id(parameter.grad) for parameter in parameters}
            if any(id(g) not in clipped for g in _gradients.of(self.member.worker.param_groups)):
                refuse_clipping("some parameters and not others")
        norm = float(max_norm) if 0 < max_norm < math.inf else None
        if norm != self._max_norm and "max_norm" not in self._options:
            self.member.worker.model.reconfigure(max_norm=norm)
            self._max_norm = norm

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        """The net, the progress and the optimizers' states are of one step while this lasts."""
        self._states = self.member.states() if self.has_joined else None
        try:
            yield
        finally:
            self._states = None

    def state_of(self, optimizer: PooledOptimizer) -> dict[str, Any]:
        return (self._states or self.member.states())[self.optimizers.index(optimizer)]
