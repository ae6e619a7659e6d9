"""An optimizer whose steps are taken by a gradpool server."""

import os
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, Self, Unpack

import torch
from torch.optim.lr_scheduler import LRScheduler

from gradpool import _check
from gradpool._client import Client, IfExists, Reduction, Transport, connect
from gradpool._errors import InvalidArgumentError, NotFoundError, WrongTypeError, error_for, warn
from gradpool._results import StepResult
from gradpool._spec import Settings
from gradpool.torch import _gradients, _groups, _state
from gradpool.torch._hyperparameters import Hyperparameters
from gradpool.torch._job import Job
from gradpool.torch._outbox import Outbox
from gradpool.torch._replica import Replica
from gradpool.torch._scheduler import Schedulers, position_of
from gradpool.torch._slot import Role

_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")

open_optimizers: "weakref.WeakSet[DistributedOptimizer]" = weakref.WeakSet()


def world_size() -> int:
    value = os.environ.get("WORLD_SIZE") or "1"
    if not value.isdecimal() or int(value) < 1:
        raise InvalidArgumentError(f"$WORLD_SIZE is {value!r}; it must be an integer from 1 up")
    return int(value)


class DistributedOptimizer(torch.optim.Optimizer):
    """Wraps a PyTorch optimizer, and shares its `param_groups`.

    The first worker creates the model from its own weights, and each later one receives the
    current ones. `step` pushes the gradients and leaves the new weights in the parameters.

    optimizer: SGD, Adam, AdamW, SparseAdam, Adagrad or RMSprop. Any state that it has goes along.
    net: The module, for the names of its parameters, and for its buffers and tables.
    name: The model's, the same on every worker.
    address, worker, transport, compression: As for gradpool.connect. Or pass a `client`.
    timeout: For connecting and for each later wait.
    reduction, deterministic, if_exists: As for Client.model.
    settings: See gradpool.Settings. `start_quorum` is by default $WORLD_SIZE.
    """

    # GradScaler then calls `step` even after an overflow, so that the others need not wait.
    _step_supports_amp_scaling = True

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
        reduction: Reduction | None = None,
        deterministic: bool | None = None,
        if_exists: IfExists = "join",
        **settings: Unpack[Settings],
    ) -> None:
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise _check.wrong_type("optimizer", optimizer, "a torch.optim.Optimizer")
        if not isinstance(net, torch.nn.Module):
            raise _check.wrong_type("net", net, "a torch.nn.Module")
        if client is not None and (address, worker, timeout) != (None, None, None):
            raise InvalidArgumentError("a client has its own address, worker and timeout")
        if client is not None and (transport, compression) != (None, None):
            raise InvalidArgumentError("a client has its own transport and compression")
        self._kind = _groups.kind_of(optimizer)
        self._hyperparameters = Hyperparameters(self._kind, optimizer.param_groups)
        self._replica = Replica(net, optimizer.param_groups)
        self._adopt(optimizer)
        self._schedulers = Schedulers(self.param_groups)
        self.accepted = False  # Whether the last step counted this worker's gradient.
        self.result: StepResult | None = None

        self._owns_client = client is None
        self._client = client or connect(
            address,
            worker=worker,
            transport=transport,
            compression=compression,
            timeout=timeout,
            default_timeout=timeout,
        )
        options = {"reduction": reduction, "deterministic": deterministic, "if_exists": if_exists}
        self._open(name, {**options, **settings})
        try:
            self._replica.open()
            self._start(optimizer)
        except BaseException:
            self._job.close()
            raise
        open_optimizers.add(self)

    def _start(self, optimizer: torch.optim.Optimizer) -> None:
        info = self.model.info()
        self._job.source.step = info.step
        self._job.record_aliases()
        if optimizer.state and _state.count_updates(optimizer.state) != 0:
            # The weights that go with this state are this worker's own, and are loaded with it.
            self.load_state_dict(optimizer.state_dict())
            optimizer.state.clear()
        else:
            self._hyperparameters.join(info.hyperparameters)
            self._job.pull()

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
        for hooks in _HOOKS:
            getattr(self, hooks).update(getattr(optimizer, hooks))
        self._wrapped = optimizer
        self._sizes = [len(group["params"]) for group in groups]
        self._names = [self._replica.name_of(p) for group in groups for p in group["params"]]
        self._tables = self._replica.tables

    def _open(self, name: str, options: dict[str, Any]) -> None:
        # A worker that joins late has other rates than the job, which its scheduler will cure, and
        # may have been started with another $WORLD_SIZE. Neither deserves a warning.
        try:
            info = self._client.model(name).info()
            stored, start_quorum = info.hyperparameters, info.settings["start_quorum"]
        except (NotFoundError, InvalidArgumentError):
            stored, start_quorum = {}, world_size()
        if options.get("quorum", "live") == "live":
            options.setdefault("start_quorum", start_quorum)
        values = _groups.as_stored(self._hyperparameters.values(), stored)

        tables = {name: module._define(name) for name, module in self._replica.tables.items()}
        members = [
            [
                member
                for member in map(self._replica.name_of, group["params"])
                if member not in tables or tables[member].optimizer is None
            ]
            for group in self.param_groups
        ]
        optimizer, groups = _groups.define(self._kind, values, members)
        self.model = self._client.model(
            name,
            self._replica.owned(),
            tables=tables,
            optimizer=optimizer,
            groups=groups,
            buffers=self._replica.buffer_rules(),
            **options,
        )
        self._job = Job(self._client, self.model, self._replica, self._schedulers)
        self._outbox = Outbox(self._client, self.model)
        for table, module in self._replica.tables.items():
            module._bind(table, self._job.source)
        frozen = self._replica.names(Role.FROZEN)
        self._moving = self._replica.names(Role.TRAINED, Role.BUFFER) if frozen else None

    @property
    def global_step(self) -> int:
        """The step of the weights that are in the parameters."""
        return self._job.step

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

        weight: This worker's share of the mean, such as the size of its batch.
        metrics: Numbers to be averaged over the workers, into `result.metrics`.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        overflowed = bool(getattr(self, "found_inf", False))
        gradients = {} if overflowed else self._to_push()
        step = _gradients.take_step(self.param_groups, self.global_step)
        # Gradients from before a rollback are of a step that the server would refuse.
        is_void = overflowed or step > self.global_step
        if is_void:
            self.result = self._exchange({}, self.global_step, 0, None, timeout)
        else:
            self.result = self._exchange(gradients, step, weight, metrics, timeout)
        self.accepted = self.result.accepted and not is_void
        self._job.steps_taken += 1
        return loss

    def skip(self, *, timeout: float | None = None) -> None:
        """Takes part in a step with no gradient, and copies in the new weights.

        Gradients that were computed before it are stale afterwards.
        """
        # What a batch did to the buffers goes the way of its gradients.
        if not _gradients.unpushed(self.param_groups):
            self._job.warn_of_lost_buffers()
        self._exchange({}, self.global_step, 0, None, timeout)

    def zero_grad(self, set_to_none: bool = True) -> None:
        _gradients.forget_step(self.param_groups)
        super().zero_grad(set_to_none)

    def _to_push(self) -> dict[str, Any]:
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        if (scale := getattr(self, "grad_scale", None)) is not None:
            for gradient in _gradients.of(self.param_groups):
                gradient.div_(scale.to(gradient.device))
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
        step: int,
        weight: float,
        metrics: Any,
        timeout: float | None,
    ) -> StepResult:
        self._check_sizes()
        self._job.settle_local_changes()
        self._schedulers.end_loading()
        self._hyperparameters.warn_if_replaced(self._schedulers.scheduled)
        self._schedulers.warn_if_unattached(self, self._wrapped)
        self._wrapped._opt_called = True  # type: ignore[attr-defined]
        riding = self._hyperparameters.outgoing(self._schedulers.scheduled)
        step = min(step, self.global_step)
        result = self.model.step(
            gradients,
            step,
            weight=weight,
            metrics=metrics,
            hyperparameters=riding,
            names=self._moving,
            timeout=timeout,
        )
        if result.accepted:
            self._hyperparameters.mark_sent(riding, step)
        # No step leads to a loaded or restored state, and only such a state is behind a push.
        is_reset = not result.accepted and (result.count == 0 or result.step <= step)
        if is_reset:
            self._job.record_aliases()  # The checkpoint may be from before they were recorded.
            self._hyperparameters.resend_since(result.step)
        if is_reset and self._moving is not None:  # Frozen parameters may have changed too.
            self._job.pull()
        else:
            self._job.receive(result.step, result.variables, self._client._rounding)
        return result

    def _check_sizes(self) -> None:
        if [len(group["params"]) for group in self.param_groups] != self._sizes:
            _refuse_new_parameters()

    def attach(self, scheduler: LRScheduler, *, every: int = 1) -> None:
        """Makes the global step the scheduler's position. Its own `step` then does nothing.

        every: Global steps to one of the scheduler's, for one that counts epochs.
        """
        if not isinstance(scheduler, LRScheduler):
            raise _check.wrong_type(
                "scheduler", scheduler, "a torch.optim.lr_scheduler.LRScheduler"
            )
        if _check.integer("every", every) < 1:
            raise InvalidArgumentError(f"every is {every}; it must be at least 1")
        if scheduler in self._schedulers:
            return
        step = position_of(scheduler) * every
        self._schedulers.add(scheduler, every, self._resume_schedule)
        # The scheduler checks that it is not stepped before its optimizer has been.
        scheduler.optimizer._opt_called = True  # type: ignore[attr-defined]
        self._resume_schedule(step)

    def _resume_schedule(self, step: int) -> None:
        """A checkpoint from plain PyTorch may have its step nowhere but in the scheduler."""
        if step > self.global_step and not self._job.steps_taken and not self._job.is_newcomer():
            self._job.load({"step": step})
        self._schedulers.resume(step, self.global_step)

    def publish(self) -> None:
        """Makes what was changed in this worker's parameters and buffers the whole job's."""
        self._job.publish()

    def pull(self, *, min_step: int | None = None, timeout: float | None = None) -> None:
        """Copies in the current weights without pushing, as an evaluator would."""
        self._job.settle_local_changes()
        self._job.warn_of_lost_buffers()
        self._job.pull(min_step=min_step, timeout=timeout)

    def state_dict(self) -> dict[str, Any]:
        """The server's optimizer state, which a plain PyTorch optimizer can load.

        If the job has moved on, the net receives the weights that go with it, with a warning.
        """
        self._check_sizes()
        server = self.model.state_dict()
        self._job.catch_up(server)
        for name, parameter in self._replica.tensors(server["optimizer_state"]).items():
            if state := _state.to_pytorch(self._kind, server["optimizer_state"][name]):
                self.state[parameter] = state
        try:
            saved = _state.with_extras(super().state_dict(), server)
        finally:
            self.state.clear()
        # Not into this worker's groups: it may have yet to make a change that the others have made.
        stored, scheduled = server["hyperparameters"], self._schedulers.scheduled
        self._hyperparameters.write(saved["param_groups"], stored, scheduled)
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Sends a state from PyTorch or gradpool to the server, with this worker's weights.

        Every worker may call it. One that is starting up while others train keeps to their state,
        so a restarted worker does not take the job back to its last checkpoint.
        """
        groups, before = self.param_groups, [dict(group) for group in self.param_groups]
        try:
            super().load_state_dict({**state_dict, "state": {}})
            for group, loaded in zip(groups, self.param_groups, strict=True):
                group.update(loaded)
            self.param_groups = groups
            self._send_state(state_dict)
        except BaseException:
            for group, values in zip(groups, before, strict=True):
                group.update(values)
            raise
        finally:
            self.param_groups = groups
            self._schedulers.replay(self.global_step)

    def _send_state(self, saved: dict[str, Any]) -> None:
        step = _state.step_of(saved, self.global_step)
        self._check_sizes()
        values = self._hyperparameters.values()
        if self._job.is_newcomer():
            self._job.pull()
            self._hyperparameters.mark_loaded()
            self._hyperparameters.receive(self.model.info().hyperparameters)
            if self.global_step != step:
                warn(
                    f"others are training, at step {self.global_step}, so this worker joins them "
                    f"and does not load the state of step {step}"
                )
        else:
            parameters = self._replica.tensors(n for n in self._names if n not in self._tables)
            parts = _state.to_server(saved, step, self._names, parameters)
            self._job.load({**parts, "hyperparameters": values})
            self._hyperparameters.mark_loaded()
        self._schedulers.note_loaded_groups(saved["param_groups"], step)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Refused: a model's variables are fixed when it is created."""
        if hasattr(self, "_wrapped"):
            _refuse_new_parameters()
        super().add_param_group(param_group)

    def claim(self, key: str) -> bool:
        """True for the first worker to ask with this key: what "rank 0" was for."""
        return self.model.claim(key)

    def leave(self) -> None:
        """No step waits for this worker until it steps again, as during a long evaluation."""
        self.model.leave()

    def close(self) -> None:
        """Leaves the job for good. Exit does so too."""
        open_optimizers.discard(self)
        self._job.close()
        if self._owns_client:
            self._client.close()
        else:
            self.leave()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> NoReturn:
        raise WrongTypeError("a DistributedOptimizer cannot be copied; save its state_dict()")


def _refuse_new_parameters() -> NoReturn:
    raise error_for(
        "FAILED_PRECONDITION",
        "a model's parameters are fixed once its optimizer is wrapped. List them all from the "
        "start, with requires_grad=False for those that are to be trained later",
    )
