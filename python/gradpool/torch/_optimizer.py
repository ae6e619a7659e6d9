"""An optimizer whose steps are taken by a gradpool server."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Unpack

import torch
from torch.optim.lr_scheduler import LRScheduler

from gradpool import _check
from gradpool._client import Client, IfExists, Reduction, Transport
from gradpool._described import Settings
from gradpool._errors import (
    Error,
    InvalidArgumentError,
    warn,
)
from gradpool._loader import PARTING_SECONDS
from gradpool._model import Model
from gradpool._results import Bookmark, StepResult, from_fields
from gradpool._task import Task
from gradpool.torch import _distributed_checkpoint, _gradients, _groups, _sharded, _state
from gradpool.torch._copies import Copies
from gradpool.torch._hyperparameters import Hyperparameters, from_server
from gradpool.torch._job import Job
from gradpool.torch._outbox import Outbox
from gradpool.torch._ranks.portions import Portions
from gradpool.torch._ranks.replica import SpreadReplica
from gradpool.torch._scheduler import Every, Schedulers, mark_stepped
from gradpool.torch._slot import Role
from gradpool.torch._worker import Worker, joint, refuse_new_parameters

_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")


class DistributedOptimizer(Worker):
    """Wraps a PyTorch optimizer, and shares its `param_groups`.

    The first worker creates the model from its own weights, and each later one receives the
    current ones. `step` pushes the gradients and leaves the new weights in the parameters.

    optimizer: One that the server has too, such as SGD or AdamW. Any state that it has goes along.
    net: The module, for the names of its parameters, and for its buffers and tables.
    name: The model's, the same on every worker.
    address, worker, transport, compression: As for gradpool.connect. Or pass a `client`.
    timeout: For connecting and for each later wait.
    share_frozen: If False, parameters that need no gradient stay out of the job, as the base of a
        LoRA model should. Workers then only compare checksums of them.
    group: A process group whose ranks, under DDP or FSDP2, are one worker. All of them then make
        every call.
    reduction, deterministic, if_exists, warm_start: As for Client.model.
    settings: See gradpool.Settings. `start_quorum` is by default $WORLD_SIZE over the size of any
        group, and `start_wait` is then 10.
    """

    _job: Job

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        net: torch.nn.Module,
        name: str = "model",
        *,
        address: str | None = None,
        worker: str | None = None,
        transport: Transport | None = None,
        compression: str | None = None,
        client: Client | None = None,
        timeout: float | None = None,
        share_frozen: bool = True,
        group: "torch.distributed.ProcessGroup | None" = None,
        reduction: Reduction | None = None,
        deterministic: bool | None = None,
        if_exists: IfExists = "join",
        warm_start: str | None = None,
        **settings: Unpack[Settings],
    ) -> None:
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise _check.wrong_type("optimizer", optimizer, "a torch.optim.Optimizer")
        self._kind = _groups.kind_of(optimizer)
        self._hyperparameters = Hyperparameters(self._kind, optimizer.param_groups)
        self.accepted = False  # Whether the last step counted this worker's gradient.
        self.result: StepResult | None = None
        stored = self._connect(
            net,
            name,
            client,
            address=address,
            worker=worker,
            transport=transport,
            compression=compression,
            timeout=timeout,
        )
        self._replica = replica = self._replicate(
            net, optimizer.param_groups, stored, share_frozen, group
        )
        self._portions = Portions(replica) if isinstance(replica, SpreadReplica) else None
        self._adopt(optimizer)
        self._schedulers = Schedulers(self.param_groups, self, optimizer)
        has_state = bool(optimizer.state) and _state.count_updates(optimizer.state) != 0
        options = {"reduction": reduction, "deterministic": deterministic, "if_exists": if_exists}
        self._open(name, stored, {**options, "warm_start": warm_start, **settings})
        try:
            replica.open()
            # The weights that go with such a state are this worker's own, and are loaded with it.
            self._join(keeps_own_weights=has_state)
            self._follow_first_rank(name)
            if self._portions is not None:
                self._portions.model = self.model
            if has_state:
                self.load_state_dict(optimizer.state_dict())
                optimizer.state.clear()
        except BaseException:
            self._retire()
            raise
        self._set_open(True)

    def _adopt(self, optimizer: torch.optim.Optimizer) -> None:
        """Shares the groups, so that a scheduler may be made for either optimizer."""
        groups = optimizer.param_groups
        listed = {id(parameter) for group in groups for parameter in group["params"]}
        for name, module in self._replica.tables.items():
            if id(module.anchor) not in listed:
                groups[0]["params"].append(module.anchor)
                groups[0].get("param_names", []).append(f"{name}.anchor")
        super().__init__([{"params": []}], optimizer.defaults)
        self.param_groups = groups
        self._forget_state()
        for hooks in _HOOKS:
            getattr(self, hooks).update(getattr(optimizer, hooks))
        self._wrapped = optimizer
        self._sizes = [len(group["params"]) for group in groups]
        self._names = [self._replica.name_of(p) for group in groups for p in group["params"]]
        self._tables = self._replica.tables

    def _forget_state(self) -> None:
        self.state = _distributed_checkpoint.State(self._kind, self.param_groups)  # type: ignore[assignment]

    @joint
    def _open(self, name: str, stored: Model | None, options: dict[str, Any]) -> None:
        self._expect_workers(stored, options)
        tables = {name: module._define() for name, module in self._replica.tables.items()}
        trained = set(self._replica.names(Role.TRAINED))
        members = [
            [
                member
                for member in map(self._replica.name_of, group["params"])
                if member in trained or (member in tables and tables[member].optimizer is None)
            ]
            for group in self.param_groups
        ]
        optimizer, groups = _groups.define(
            self._kind, self._hyperparameters.starting_values(), members
        )
        self.model = self._client.model(
            name,
            self._replica.initial_values(),
            tables=tables,
            optimizer=optimizer,
            groups=groups,
            buffers=self._replica.buffer_rules(),
            _exports=self._replica.exports(),
            **options,
        )
        step = self._portions.step if self._portions else self.model._step_with
        self._job = Job(
            self._client, self.model, self._replica, self._hyperparameters, self._schedulers, step
        )
        self._outbox = self._portions or Outbox(self._client, self.model)
        for table, module in self._replica.tables.items():
            module._bind(table, self._job.source)

    @joint
    def _join(self, keeps_own_weights: bool) -> None:
        self._replica.base.compare(self.model)
        self._job.join(keeps_own_weights)

    def _retire(self) -> None:
        self._job.close() if self._is_in_job else self._replica.retire()

    @property
    def global_step(self) -> int:
        """The step of the weights that are in the parameters."""
        return self._job.held[1]

    def step(
        self,
        closure: Callable[[], Any] | None = None,
        *,
        weight: float = 1,
        metrics: Mapping[str, Any] | None = None,
        timeout: float | None = None,
    ) -> Any:
        """Pushes the gradients, waits for the step, and copies in the new weights.

        Afterwards `accepted` is False if the gradients were stale, or had overflowed under a
        GradScaler; the parameters are current all the same. Returns what `closure` did.

        With a `target_weight` it only sums the gradients, and leaves the weights and `global_step`
        as they are, until the job has enough.

        weight: This worker's share of the mean, such as the size of its batch. At 0 nothing is
            learned from the batch, and its loss may be NaN.
        metrics: Numbers to be averaged over the workers, into `result.metrics`.
        """
        self._check_caller()
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        overflowed = not self._unscale()
        if self._ranks is not None:
            weight, metrics, overflowed = self._ranks.agree(weight, metrics, overflowed)
            mark_stepped(self._wrapped)
        self._step(weight, metrics, overflowed, timeout)
        return loss

    @joint
    def _step(self, weight: float, metrics: Any, overflowed: bool, timeout: float | None) -> None:
        self._replica.base.check_frozen()
        gradients = {} if overflowed else self._to_push()
        computed_at = _gradients.mark_pushed(self.param_groups, self._job.held)
        # As in PyTorch, a step with nothing to learn from changes nothing, and so not the mean.
        is_empty = overflowed or (not metrics and all(g is None for g in gradients.values()))
        self.result = self._exchange(
            gradients, computed_at, 0 if is_empty else weight, metrics, timeout
        )
        self.accepted = self.result.accepted and not overflowed
        self._job.steps_taken += 1
        self._schedulers.count_step(self.accepted and self.result.reason != "summed")

    @joint
    def skip(self, *, timeout: float | None = None) -> None:
        """Takes part in a step with no gradient, and copies in the new weights.

        Gradients that were computed before it are stale afterwards, and their batches count as
        trained.
        """
        self._replica.base.check_frozen()
        # What a batch did to the buffers goes the way of its gradients.
        if not _gradients.has_unpushed(self.param_groups):
            self._job.warn_of_lost_buffers()
        self._exchange({}, self._job.held, 0, None, timeout)
        self._schedulers.count_step(False)

    def zero_grad(self, set_to_none: bool = True) -> None:
        _gradients.forget_result(self.param_groups)
        super().zero_grad(set_to_none)

    def _to_push(self) -> dict[str, Any]:
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        dense = {
            name: gradient
            for name, parameter in zip(self._names, parameters, strict=True)
            if (gradient := parameter.grad) is not None and name not in self._tables
        }
        return {
            **self._outbox.pack(dense),
            **{name: module._slices() for name, module in self._tables.items()},
            **self._replica.changed(Role.BUFFER),
        }

    def _exchange(
        self,
        gradients: dict[str, Any],
        computed_at: Bookmark,
        weight: float,
        metrics: Any,
        timeout: float | None,
    ) -> StepResult:
        self._check_sizes()
        self._thread = threading.get_ident()
        self._job.settle_local_changes()
        self._schedulers.warn_if_unattached()
        self._schedulers.check_datasets()
        mark_stepped(self._wrapped)
        result = self._job.push(gradients, computed_at, weight, metrics, timeout)
        self._end_tails()
        return from_fields(StepResult, vars(result) | {"variables": Copies(result.variables)})

    def _check_sizes(self) -> None:
        if [len(group["params"]) for group in self.param_groups] != self._sizes:
            refuse_new_parameters()

    def attach(
        self, scheduler: LRScheduler, *, every: Every = 1, data: str | Sequence[str] | None = None
    ) -> None:
        """Makes the job's progress the scheduler's position. Its own `step` then moves nothing.

        every: Global steps to one of the scheduler's, or "epoch" for each that an ElasticLoader
            finishes. Calls of its `step` that contradict this are an error.
        data: In a job with several loaders, the names of those whose epochs count.
        """
        if not isinstance(scheduler, LRScheduler):
            raise _check.wrong_type(
                "scheduler", scheduler, "a torch.optim.lr_scheduler.LRScheduler"
            )
        if every != "epoch" and (not hasattr(every, "__index__") or int(every) < 1):
            raise InvalidArgumentError(f'every is {every!r}; it must be "epoch", or at least 1')
        if data is not None and every != "epoch":
            raise InvalidArgumentError('data= goes with every="epoch"')
        self._attach(scheduler, every, data)
        if self._ranks is not None:
            self._ranks.attach(scheduler, self._resume_schedule)

    @joint
    def _attach(self, scheduler: LRScheduler, every: Every, data: Any) -> None:
        if scheduler in self._schedulers:
            return
        if data is not None:
            names = data if isinstance(data, list | tuple) else [data]
            self._schedulers.follow({_check.text("data", name) for name in names})
        self._schedulers.add(scheduler, every, self._resume_schedule)

    @joint
    def _resume_schedule(self, step: int) -> None:
        """A checkpoint from plain PyTorch may have its step nowhere but in the scheduler."""
        if step > self._job.position and not self._job.steps_taken and not self._job.is_newcomer():
            self._job.load({"step": step})
        edits = self._hyperparameters.edits()
        self._schedulers.resume(step, self._job.position)
        self._hyperparameters.settle(k for k in edits if k[1] not in self._schedulers.scheduled)

    @joint
    def publish(self) -> None:
        """Makes what was changed in this worker's net and groups the whole job's, at once.

        Only the elements that were changed are replaced, whatever steps have been taken since.
        """
        self._job.publish()

    @joint
    def pull(self, *, min_step: int | None = None, timeout: float | None = None) -> None:
        """Copies in the current weights without pushing, as an evaluator would."""
        self._job.settle_local_changes()
        self._job.warn_of_lost_buffers()
        self._job.pull(min_step=min_step, timeout=timeout)

    def state_dict(self) -> dict[str, Any]:
        """The server's optimizer state, which a plain PyTorch optimizer can load.

        If the job has moved on, the net receives the weights that go with it, with a warning.
        """
        self._check_caller()
        self._check_sizes()
        caller = _distributed_checkpoint.caller()
        if self._ranks is None or self._ranks.sharded_modules or caller:
            server = self._fetch_state()
        else:
            server = self.model.state_dict()
            self._ranks.warn_unless_at(server["step"])
        slots = server["optimizer_state"]
        for name, parameter in self._replica.tensors(slots).items():
            if state := _state.to_pytorch(self._kind, slots[name], parameter):
                self.state[parameter] = state
        try:
            saved = super().state_dict()
        finally:
            self._forget_state()
        saved["state"] = dict(sorted(saved["state"].items()))
        # Not into this worker's groups: it may have yet to make a change that the others have made.
        jobs, scheduled = from_server(server["hyperparameters"]), self._job.scheduled
        self._hyperparameters.write(saved["param_groups"], jobs, scheduled)
        extras = _state.extras_of(server)
        if caller:
            return _distributed_checkpoint.adapt(
                saved, self._kind, self.param_groups, extras, caller
            )
        return _state.with_extras(saved, extras)

    @joint
    def _fetch_state(self) -> dict[str, Any]:
        server = self.model.state_dict()
        self._job.match(server)
        return {**server, "variables": {}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Sends a state from PyTorch or gradpool to the server, with this worker's weights.

        Every worker may call it. One that is starting up while others train keeps to their state,
        so a restarted worker does not take the job back to its last checkpoint.
        """
        if self._ranks is not None:
            # Every rank helps to make each tensor whole, and only the first keeps it.
            def whole(leaf: Any) -> Any:
                value = _sharded.whole(leaf)
                return value if self._is_in_job else None

            state_dict = {**state_dict, "state": _state.map_leaves(whole, state_dict["state"])}
        self._load_state_dict(state_dict)

    @joint
    def _load_state_dict(self, state_dict: dict[str, Any]) -> None:
        groups, before = self.param_groups, [dict(group) for group in self.param_groups]
        try:
            super().load_state_dict({**state_dict, "state": {}})
            for group, loaded in zip(groups, self.param_groups, strict=True):
                group.update(loaded)
            self.param_groups = groups
            self._send_state(_distributed_checkpoint.restore(state_dict))
        except BaseException:
            for group, values in zip(groups, before, strict=True):
                group.update(values)
            raise
        finally:
            self.param_groups = groups
            self._forget_state()
        self._schedulers.replay(self._job.position)
        self._hyperparameters.mark_loaded()

    def _send_state(self, saved: dict[str, Any]) -> None:
        step = _state.step_of(saved, self.global_step)
        self._check_sizes()
        values = self._hyperparameters.values()
        trained = self._replica.tensors(self._replica.names(Role.TRAINED))
        parts = _state.to_server(saved, step, self._names, trained, self._tables)
        if self._job.is_newcomer():
            self._job.rejoin()
            if self.global_step != step:
                warn(
                    f"others are training, at step {self.global_step}, so this worker joins them "
                    f"and does not load the state of step {step}"
                )
        else:
            self._job.load({**parts, "hyperparameters": values})
        counts = _state.counts_in(parts["data"])
        position = self._job.clock.position_of(step, counts)
        epochs = {name: count[0] for name, count in counts.items()}
        self._schedulers.note_loaded_groups(saved["param_groups"], position, epochs)

    @contextlib.contextmanager
    def _task(self, key: str, wait: bool) -> Iterator[bool]:
        job = self._job
        with Task(self.model, key, wait, None, lambda: job.held) as task:
            is_behind = wait and task.job not in (None, job.held)
            if is_behind and not task.is_won and not _gradients.has_unpushed(self.param_groups):
                job.catch_up()
            yield task.is_won
            if task.is_won and not self._client._is_closed:
                job.end_task(key)

    @joint
    def leave(self) -> None:
        """No step waits for this worker until it steps again, as during a long evaluation."""
        self._job.before_leaving()
        self.model.leave()

    def close(self) -> None:
        """Leaves the job for good. Exit does so too."""
        was_open = self._set_open(False)
        try:
            with contextlib.suppress(Error):
                if was_open and (self._ranks is None or self._ranks.end()):
                    self._before_closing()
        finally:
            self._retire()
            self._client.close() if self._owns_client else self.model.leave()

    @joint
    def _before_closing(self) -> None:
        self._job.before_closing(timeout=PARTING_SECONDS)
