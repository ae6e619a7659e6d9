"""An optimizer whose steps are taken by a gradpool server."""

import os
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, Self, Unpack

import torch
from torch.optim.lr_scheduler import LRScheduler

from gradpool import _check
from gradpool._arrays import Array
from gradpool._client import Client, IfExists, Reduction, connect
from gradpool._errors import InvalidArgumentError, NotFoundError, WrongTypeError, error_for, warn
from gradpool._results import Snapshot, StepResult
from gradpool._spec import Settings
from gradpool.torch import _groups, _state
from gradpool.torch._embedding import Source
from gradpool.torch._replica import Replica, Role
from gradpool.torch._scheduler import Schedulers, position_of
from gradpool.torch._tensors import to_gradients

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
    address, worker: As for gradpool.connect. Or pass a `client`.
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
        self._kind = _groups.kind_of(optimizer)
        self._sent = _groups.hyperparameters_of(self._kind, optimizer.param_groups)
        self._replica = Replica(net, optimizer.param_groups)
        self._adopt(optimizer)
        self._schedulers = Schedulers(self.param_groups)
        self._steps_taken = 0
        self._mismatch = ""
        self._told_to_attach = False
        self.accepted = False  # Whether the last step counted this worker's gradient.
        self.result: StepResult | None = None

        self._owns_client = client is None
        self._client = client or connect(
            address, worker=worker, timeout=timeout, default_timeout=timeout
        )
        options = {"reduction": reduction, "deterministic": deterministic, "if_exists": if_exists}
        self._open(name, {**options, **settings})
        if optimizer.state and _state.count_updates(optimizer.state) != 0:
            # The weights that go with this state are this worker's own, and are loaded with it.
            self._source.step = self.model.info().step
            self.load_state_dict(optimizer.state_dict())
            optimizer.state.clear()
        else:
            self._receive(self.model.pull())
        open_optimizers.add(self)

    def _adopt(self, optimizer: torch.optim.Optimizer) -> None:
        """Shares the groups, so that a scheduler may be made for either optimizer."""
        groups = optimizer.param_groups
        listed = {id(parameter) for group in groups for parameter in group["params"]}
        for name, module in self._replica.tables.items():
            if id(module.anchor) not in listed and module.table.optimizer is not None:
                groups[0]["params"].append(module.anchor)
                groups[0].get("param_names", []).append(f"{name}.anchor")
        super().__init__([{"params": []}], optimizer.defaults)
        self.param_groups = groups
        for hooks in _HOOKS:
            getattr(self, hooks).update(getattr(optimizer, hooks))
        self._wrapped = optimizer
        self._sizes = [len(group["params"]) for group in groups]
        self._names = [self._replica.name_of(p) for group in groups for p in group["params"]]
        self._tables = {n: m for n, m in self._replica.tables.items() if n in self._names}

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
        values = _groups.as_stored(self._sent, stored)
        if values != self._sent:
            self._mismatch = (
                f"model {name!r} has the hyperparameters {values}, and this optimizer has "
                f"{self._sent}; the model's hold until this worker changes its own"
            )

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
            self._replica.changed(),
            tables=tables,
            optimizer=optimizer,
            groups=groups,
            buffers=self._replica.buffer_rules(),
            **options,
        )
        self._source = Source(self.model)
        for table, module in self._replica.tables.items():
            module._bind(table, self._source)
        frozen = self._replica.names(Role.FROZEN)
        self._moving = self._replica.names(Role.TRAINED, Role.BUFFER) if frozen else None

    @property
    def global_step(self) -> int:
        """The step of the weights that are in the parameters."""
        return self._source.step

    def _receive(self, snapshot: Snapshot) -> None:
        self._replica.receive(snapshot.variables)
        self._source.step = snapshot.step
        self._schedulers.seek(snapshot.step)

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
        with torch.enable_grad():
            loss = None if closure is None else closure()
        overflowed = bool(getattr(self, "found_inf", False))
        if overflowed:
            self.result = self._exchange({}, 0, None, timeout)
        else:
            self.result = self._exchange(self._gradients(), weight, metrics, timeout)
        self.accepted = self.result.accepted and not overflowed
        self._steps_taken += 1
        return loss

    def skip(self, *, timeout: float | None = None) -> None:
        """Takes part in a step with no gradient, and copies in the new weights."""
        self._exchange({}, 0, None, timeout)

    def _gradients(self) -> dict[str, Any]:
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        if (scale := getattr(self, "grad_scale", None)) is not None:
            for parameter in parameters:
                if parameter.grad is not None:
                    parameter.grad.div_(scale.to(parameter.device))
        dense = {
            name: parameter.grad
            for name, parameter in zip(self._names, parameters, strict=True)
            if parameter.grad is not None and name not in self._tables
        }
        return {
            **to_gradients(dense),
            **{name: module._slices() for name, module in self._tables.items()},
            **self._replica.changed(Role.BUFFER),
        }

    def _exchange(
        self, gradients: dict[str, Any], weight: float, metrics: Any, timeout: float | None
    ) -> StepResult:
        self._keep_local_changes()
        values = self._hyperparameters()
        # Sending unchanged values would undo a `set_hyperparameters` from outside.
        riding = values if self._schedulers or values != self._sent else None
        self._warn_once(is_riding=riding is not None)
        result = self.model.step(
            gradients,
            self.global_step,
            weight=weight,
            metrics=metrics,
            hyperparameters=riding,
            names=self._moving,
            timeout=timeout,
        )
        if result.accepted:
            self._sent = values
        # No step leads to a state that was loaded, and a load may change frozen parameters too.
        was_loaded = not result.accepted and result.count == 0
        self._receive(self.model.pull() if was_loaded and self._moving is not None else result)
        return result

    def _hyperparameters(self) -> _groups.ByGroup:
        if [len(group["params"]) for group in self.param_groups] != self._sizes:
            _refuse_new_parameters()
        return _groups.hyperparameters_of(self._kind, self.param_groups)

    def _warn_once(self, is_riding: bool) -> None:
        mismatch, self._mismatch = self._mismatch, ""
        if mismatch and not is_riding:
            warn(mismatch)
        # A scheduler marks the `step` of the optimizer that it is made for.
        scheduled = any(hasattr(o.step, "_wrapped_by_lr_sched") for o in (self, self._wrapped))
        if scheduled and not self._schedulers and not self._told_to_attach:
            self._told_to_attach = True
            warn(
                "this optimizer has a scheduler that is not attached, so it counts this worker's "
                "calls and not the job's steps. Call optimizer.attach(scheduler)"
            )
        self._wrapped._opt_called = True  # type: ignore[attr-defined]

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
        if step > self.global_step and not self._steps_taken and not self._is_newcomer():
            self._load(f"step {step}", {"step": step}, {})
        self._schedulers.replay(self.global_step)
        if self._schedulers.first_step > self.global_step:
            warn(
                f"the scheduler was attached at step {self._schedulers.first_step} and cannot go "
                f"back to the job's step {self.global_step}; attach it before it is stepped"
            )

    def _is_newcomer(self) -> bool:
        """Whether others are training already, and this worker is only starting up."""
        if self._steps_taken:
            return False
        others = [w for w in self.model.info().workers if w.name != self._client.worker]
        # A handle of its own: a pull through ours would vouch for weights that it did not fetch.
        last_step = self._client.model(self.model.name).pull([])
        return last_step.count > 0 and any(worker.holds_lease for worker in others)

    def _load(self, what: str, parts: dict[str, Any], weights: Mapping[str, Array]) -> None:
        """Replaces these parts of the server's state and these weights, and keeps the rest."""

        def edit(current: dict[str, Any]) -> dict[str, Any]:
            return _state.merge(current, parts, weights)

        _state.edit_state(self.model, f"{what} at {self.global_step}", edit)
        # Between backward and a push, the buffers still hold what is to be pushed.
        self._receive(self.model.pull(None if parts else list(weights)))

    def _keep_local_changes(self) -> None:
        changed = self._replica.changed(Role.TRAINED)
        if not changed:
            return
        what = f"{next(iter(changed))!r} was changed on this worker after the optimizer was wrapped"
        if self.model.info().step != self.global_step or self._is_newcomer():
            warn(
                f"{what}, but others are training, so the server's weights replace it. "
                "optimizer.publish() would have made it the whole job's"
            )
            return
        warn(f"{what}, and is now the whole job's. optimizer.publish() does this with no warning")
        step = self.global_step
        self._load("weights", {}, changed | self._replica.changed(Role.FROZEN))
        self._source.step = min(step, self.global_step)

    def publish(self) -> None:
        """Makes what was changed in this worker's parameters and buffers the whole job's."""
        self._load("weights", {}, self._replica.changed())
        self._receive(self.model.pull())

    def pull(self, *, min_step: int | None = None, timeout: float | None = None) -> None:
        """Copies in the current weights without pushing, as an evaluator would."""
        self._keep_local_changes()
        self._receive(self.model.pull(min_step=min_step, timeout=timeout))

    def state_dict(self) -> dict[str, Any]:
        """The server's optimizer state, which a plain PyTorch optimizer can load."""
        server = self.model.state_dict()
        for name, parameter in self._replica.tensors(server["optimizer_state"]).items():
            if state := _state.to_pytorch(self._kind, server["optimizer_state"][name]):
                self.state[parameter] = state
        try:
            return _state.with_extras(super().state_dict(), server)
        finally:
            self.state.clear()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Sends a state from PyTorch or gradpool to the server, with any weights changed here.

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
        values = self._hyperparameters()
        if self._is_newcomer():
            self._sent = values
            self._receive(self.model.pull())
            if self.global_step != step:
                warn(
                    f"others are training, at step {self.global_step}, so this worker joins them "
                    f"and does not load the state of step {step}"
                )
            return
        parameters = self._replica.tensors(name for name in self._names if name not in self._tables)
        parts = _state.to_server(saved, step, self._names, parameters)
        self._load(f"step {step}", {**parts, "hyperparameters": values}, self._replica.changed())
        self._sent, self._mismatch = values, ""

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
        self._replica.retire()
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
