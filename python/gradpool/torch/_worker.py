"""What the optimizers that join a job have in common."""

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Concatenate, NoReturn, ParamSpec, Protocol, Self, TypeVar

import torch

from gradpool import _check
from gradpool._client import Client, connect
from gradpool._errors import InvalidArgumentError, NotFoundError, WrongTypeError, error_for, warn
from gradpool._model import Model
from gradpool._results import Bookmark
from gradpool.torch import _gradients
from gradpool.torch._frameworks import refuse_plain_frameworks
from gradpool.torch._ranks.ranks import Ranks, Shown
from gradpool.torch._ranks.replica import SpreadReplica
from gradpool.torch._replica import Replica

_P = ParamSpec("_P")
_T = TypeVar("_T")
_W = TypeVar("_W", bound="Worker")

# Seconds for which the first step waits for one of $WORLD_SIZE workers that has not connected.
START_WAIT = 10

_open: "weakref.WeakSet[Worker]" = weakref.WeakSet()
_open_lock = threading.Lock()


def open_optimizers() -> list["Worker"]:
    with _open_lock:
        return list(_open)


def world_size() -> int:
    value = os.environ.get("WORLD_SIZE") or "1"
    if not value.isdecimal() or int(value) < 1:
        raise InvalidArgumentError(f"$WORLD_SIZE is {value!r}; it must be an integer from 1 up")
    return int(value)


def warn_of_unpushed(tails: dict[str, Any]) -> None:
    for name in tails:
        warn(
            f"the last pass over {name!r} ended with gradients that were never pushed, so its "
            "epoch lacks those batches. A pass may be shorter than len(loader): call "
            "optimizer.step() after the loop if there are gradients"
        )


def others_are_training(client: Client, model: Model) -> bool:
    others = [worker for worker in model.info().workers if worker.name != client.worker]
    return model._pull([], None).count > 0 and any(worker.holds_lease for worker in others)


def refuse_new_parameters() -> NoReturn:
    raise error_for(
        "FAILED_PRECONDITION",
        "a model's parameters are fixed once its optimizer is wrapped. List them all from the "
        "start, with requires_grad=False for those that are to be trained later",
    )


def joint(method: Callable[Concatenate[_W, _P], _T]) -> Callable[Concatenate[_W, _P], _T]:
    """In a group, every rank calls the method, and gets what it returns on the first."""

    @functools.wraps(method)
    def call(self: _W, /, *arguments: _P.args, **options: _P.kwargs) -> _T:
        if self._ranks is None:
            return method(self, *arguments, **options)
        action = functools.partial(method, self, *arguments, **options)
        return self._ranks.channel.jointly(method.__name__.lstrip("_"), action)

    return call


class Place(Protocol):
    """A worker's place in its job, as an ElasticLoader needs it."""

    steps_taken: int
    # By dataset, for a pass that has ended on unpushed gradients: what to do once they are in.
    tails: dict[str, Callable[[Any], None]]

    @property
    def held(self) -> Bookmark: ...
    def begin_pass(self) -> None: ...
    def begin_batch(self) -> None: ...
    def end_pass(self) -> None: ...
    def catch_up(self, keeps_buffers: bool = True) -> None: ...


class Worker(torch.optim.Optimizer):
    """The base of DistributedOptimizer and LocalOptimizer."""

    # GradScaler then calls `step` even after an overflow, so that the others need not wait.
    _step_supports_amp_scaling = True

    model: Model
    _job: Place
    _ranks: Ranks | None = None
    _planned_ranks = 1  # Of all the groups that the job is planned for, if they are like this one.

    def _connect(
        self, net: torch.nn.Module, name: str, client: Client | None, **options: Any
    ) -> Model | None:
        """`options` are those of gradpool.connect. Returns the model, if it exists."""
        if not isinstance(net, torch.nn.Module):
            raise _check.wrong_type("net", net, "a torch.nn.Module")
        refuse_plain_frameworks()
        given = {option for option, value in options.items() if value is not None}
        if client is not None and given & {"address", "worker", "timeout"}:
            raise InvalidArgumentError("a client has its own address, worker and timeout")
        if client is not None and given:
            raise InvalidArgumentError("a client has its own transport and compression")
        self._thread = threading.get_ident()
        self._owns_client = client is None
        self._client = client or connect(**options, default_timeout=options["timeout"])
        try:
            return self._client.model(name)
        except (NotFoundError, InvalidArgumentError):
            return None

    def _replicate(
        self,
        net: torch.nn.Module,
        param_groups: Any,
        stored: Model | None,
        share_frozen: bool,
        group: Any,
    ) -> Replica:
        options = net, param_groups, stored._native.layout() if stored else None, share_frozen
        if group is None:
            return Replica(*options)
        self._ranks = Ranks(self, net, group)
        return SpreadReplica(self._ranks.channel, *options)

    @property
    def _is_in_job(self) -> bool:
        """False on every rank of a group but the first."""
        return self._ranks is None or self._ranks.is_first

    def _follow_first_rank(self, name: str) -> None:
        """For when the first rank of a group has joined the job."""
        if not self._is_in_job:
            self.model, self._job = self._client.model(name), Shown()  # type: ignore[assignment]
        if self._ranks is not None:
            self._ranks.begin()
            settings = self.model.info().settings
            counts = settings["start_quorum"], settings["quorum"]
            workers = max(count for count in counts if isinstance(count, int))
            self._planned_ranks = workers * self._ranks.channel.size

    def _expect_workers(self, stored: Model | None, settings: dict[str, Any]) -> None:
        if settings.get("quorum", "live") == "live" and "start_quorum" not in settings:
            # A worker that joins late may have been started with another $WORLD_SIZE.
            workers = max(1, world_size() // (self._ranks.channel.size if self._ranks else 1))
            start = stored.info().settings if stored else {"start_quorum": workers}
            settings["start_quorum"] = start["start_quorum"]
            settings.setdefault("start_wait", start.get("start_wait", START_WAIT))

    def _set_open(self, is_open: bool) -> bool:
        """Returns whether it was."""
        with _open_lock:
            was_open = self in _open
            _open.add(self) if is_open else _open.discard(self)
        return was_open

    def _check_caller(self) -> None:
        if not self._job.steps_taken:
            refuse_plain_frameworks()

    def _unscale(self) -> bool:
        """Does a GradScaler's part of a step. False if the gradients have overflowed."""
        if getattr(self, "found_inf", False):
            return False
        if (scale := getattr(self, "grad_scale", None)) is not None:
            for gradient in _gradients.of(self.param_groups):
                gradient.div_(scale.to(gradient.device))
        return True

    def _end_tails(self) -> None:
        while self._job.tails:
            self._job.tails.popitem()[1](self)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Refused: a model's variables are fixed when it is created."""
        if hasattr(self, "model"):
            refuse_new_parameters()
        super().add_param_group(param_group)

    @joint
    def claim(self, key: str) -> bool:
        """True for the first worker to ask with this key, even if that one then dies."""
        return self.model.claim(key)

    @contextlib.contextmanager
    def task(self, key: str, *, wait: bool = True) -> Iterator[bool]:
        """`with optimizer.task("epoch 3") as mine:` gives True to one worker: what rank 0 was for.

        The task is done when that worker's block ends. If it dies or raises, another gets True. A
        rollback to before the task makes it due again, unless this worker is still there to restore
        a rate that it set. What the winner has changed in the net and the rates is then the job's.
        With local steps, it merges first, so that the task sees the job's weights. A change to
        them then counts as a local step's does, and in a group every rank must make it.

        wait: While another has the task, waits to take over, for `max_idle` at most. No step waits
            for this worker meanwhile.
        """
        with contextlib.ExitStack() as stack:
            yield self._begin_task(stack, key, wait)
            self._end_task(stack)

    @joint
    def _begin_task(self, stack: contextlib.ExitStack, key: str, wait: bool) -> bool:
        return stack.enter_context(self._task(key, wait))

    def _end_task(self, stack: contextlib.ExitStack) -> None:
        # The block may have closed this optimizer.
        if self._ranks is not None and self in _open:
            self._ranks.channel.jointly("the end of a task", stack.close)

    def _task(self, key: str, wait: bool) -> contextlib.AbstractContextManager[bool]:
        raise NotImplementedError

    def _step_aside(self) -> Callable[[], None]:
        """For while another optimizer's loader waits. Returns what to call after that."""
        self.leave()
        return self._job.catch_up

    def leave(self) -> None:
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> NoReturn:
        raise WrongTypeError(f"a {type(self).__name__} cannot be copied; save its state_dict()")
