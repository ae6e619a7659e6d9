"""An optimizer that takes its own steps, and whose weights the server merges now and then."""

import contextlib
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Unpack

import numpy as np
import torch
from torch.optim.lr_scheduler import LRScheduler

from gradpool import _check
from gradpool._client import Client, IfExists, Reduction, Transport
from gradpool._described import SGD, Settings
from gradpool._errors import Error, InvalidArgumentError, warn
from gradpool._future import Future
from gradpool._loader import PARTING_SECONDS
from gradpool._local import DEFAULT_EVERY, _keepers, encode_step
from gradpool._model import Model
from gradpool._optimizers import Optimizer
from gradpool._task import Task
from gradpool.torch import _gradients, _state
from gradpool.torch._loads import Loads
from gradpool.torch._local_job import POSITION, LocalJob, extras_at, refuse_extras
from gradpool.torch._scheduler import mark_stepped
from gradpool.torch._table_module import TableModule
from gradpool.torch._tensors import to_tensor
from gradpool.torch._worker import Worker, joint

_DEFAULT_OUTER = SGD(lr=0.7, momentum=0.5, nesterov=True)


def _listed(optimizers: Any) -> list[torch.optim.Optimizer]:
    listed = list(optimizers) if isinstance(optimizers, list | tuple) else [optimizers]
    is_plain = [isinstance(o, torch.optim.Optimizer) and not isinstance(o, Worker) for o in listed]
    if not listed or not all(is_plain):
        raise _check.wrong_type("optimizer", optimizers, "a torch.optim.Optimizer, or several")
    return listed


class LocalOptimizer(Worker):
    """Wraps any PyTorch optimizers, and shares their `param_groups`.

    `step` is theirs. Every so many steps, the weighted mean of (weights received - weights now)
    over the workers is the gradient of one step of `outer`, and all go on from its result.

    optimizer: One, or a list.
    net, name: As for DistributedOptimizer.
    every: Local steps from one merge of a parameter to its next.
    outer: The server's optimizer. By default SGD(lr=0.7, momentum=0.5, nesterov=True).
    fragments: The parameters are cut into so many of about one size, which take turns.
    overlap: With `wait`, the local steps that are taken while a fragment travels.
    wait: If False, training goes on until a merge arrives, and slower workers send after fewer
        steps. Use it on slow links and on machines of mixed speed.
    compression: "int4" packs both directions. The other options are as for DistributedOptimizer.
    """

    _job: LocalJob

    def __init__(
        self,
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
        net: torch.nn.Module,
        name: str = "model",
        *,
        every: int = DEFAULT_EVERY,
        outer: Optimizer | None = None,
        fragments: int = 1,
        overlap: int = 0,
        wait: bool = True,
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
        self.optimizers = _listed(optimizer)
        super().__init__([{"params": []}], self.optimizers[0].defaults)
        first, *others = self.optimizers
        groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        self.param_groups = groups if others else first.param_groups
        self._share_state()
        for other in ("target_weight", "repeat_pushes"):
            if settings.get(other):
                raise InvalidArgumentError(f"local steps cannot be combined with {other}")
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
        tables = [key for key, part in net.named_modules() if isinstance(part, TableModule)]
        if tables:
            raise InvalidArgumentError(
                f"local steps need this worker's own copy of all that is trained, so they cannot "
                f"train the table {tables[0]!r}. Use torch.nn.Embedding, or a DistributedOptimizer"
            )
        self._replica = self._replicate(net, self.param_groups, stored, share_frozen, group)
        options = {"reduction": reduction, "deterministic": deterministic, "if_exists": if_exists}
        outer = outer or _DEFAULT_OUTER
        definition = {**options, **settings, "optimizer": outer, "warm_start": warm_start}
        self._loads = Loads.of(net, self._replica)
        self._join(name, stored, definition, (every, fragments, overlap, wait))
        self._follow_first_rank(name)
        self._replica.open()
        self._set_open(True)
        if self._ranks is not None:
            _keepers.add(self)  # The merge at exit needs every rank.

    @joint
    def _join(
        self,
        name: str,
        stored: Model | None,
        options: dict[str, Any],
        rhythm: tuple[int, int, int, bool],
    ) -> None:
        replica = self._replica
        refuse_extras(replica)
        self._expect_workers(stored, options)
        self.model = self._client.model(
            name,
            replica.initial_values(),
            buffers=replica.buffer_rules(),
            _exports=replica.exports(),
            **options,
        )
        replica.base.compare(self.model)
        self._job = LocalJob(self._client, self.model, self._loads, replica, *rhythm)
        if self._ranks is not None:
            _keepers.discard(self._job)

    def _share_state(self) -> None:
        """An optimizer's state grows in its first step, and is replaced by a load."""
        first, *others = self.optimizers
        entries = (entry for optimizer in self.optimizers for entry in optimizer.state.items())
        self.state = defaultdict(dict, entries) if others else first.state

    @property
    def global_step(self) -> int:
        """The merges that this worker has taken in. Each fragment's counts as one."""
        return self._job.held[1]

    @property
    def local_step(self) -> int:
        """The local steps of all workers, over the number that the job starts with."""
        return self._job.local_step

    @property
    def metrics(self) -> dict[str, float]:
        """The weighted means over all workers, in the last merge."""
        return self._job.metrics

    def step(
        self,
        closure: Callable[[], Any] | None = None,
        *,
        weight: float = 1,
        metrics: Mapping[str, Any] | None = None,
        timeout: float | None = None,
    ) -> Any:
        """Steps the optimizers, and sends and receives what is due. Returns what `closure` did.

        weight: This step's share of a merge, such as the size of its batch. At 0 nothing is learned
            from the batch, and its loss may be NaN.
        metrics: Numbers to be averaged over the workers, into `metrics`.
        """
        self._check_caller()
        overflowed = not self._unscale()
        if self._ranks is not None:
            weight, metrics, overflowed = self._ranks.agree(weight, metrics, overflowed)
            closure = closure and self._ranks.averaging(closure)
        step = encode_step(weight, metrics, timeout)
        self._settle_load()
        loss = None
        if weight != 0 and not overflowed:
            first, *others = self.optimizers
            loss = first.step() if closure is None else first.step(closure)
            for other in others:
                other.step()
        else:
            step = encode_step(0, None, timeout)
            for optimizer in self.optimizers:
                mark_stepped(optimizer)
        self._share_state()
        self._count(step)
        return loss

    @joint
    def _settle_load(self) -> None:
        self._job.settle_load()

    @joint
    def _count(self, step: tuple[object, ...]) -> None:
        """For when the wrapped optimizers have stepped. `step` is from encode_step."""
        self._replica.base.check_frozen()
        self._thread = threading.get_ident()
        self._share_state()
        _gradients.mark_pushed(self.param_groups, self._job.held)
        self._job.steps_taken += 1
        self._job.native.step(*step)
        self._end_tails()
        self._job.schedules.end_step(self.local_step)

    def zero_grad(self, set_to_none: bool = True) -> None:
        for optimizer in self.optimizers:
            optimizer.zero_grad(set_to_none)

    def attach(self, scheduler: LRScheduler, *, every: int = 1) -> None:
        """Makes `local_step // every` the scheduler's position. Its own `step` then moves nothing.

        A scheduler that is not attached works as ever, by this worker's own calls. So it starts
        from its beginning on a worker that joins late, and lags on one that is slow.
        """
        if not isinstance(scheduler, LRScheduler):
            raise _check.wrong_type(
                "scheduler", scheduler, "a torch.optim.lr_scheduler.LRScheduler"
            )
        if not hasattr(every, "__index__") or every < 1:
            raise InvalidArgumentError(
                f"every is {every!r}; it must be a number of steps. With local steps, leave a "
                "scheduler that counts epochs unattached, and step it after each"
            )
        if not any(scheduler.optimizer is optimizer for optimizer in (self, *self.optimizers)):
            raise InvalidArgumentError("this scheduler belongs to another optimizer")
        self._attach(scheduler, every)
        if self._ranks is not None:
            self._ranks.attach(scheduler, self._resume_schedule)

    @joint
    def _attach(self, scheduler: LRScheduler, every: int) -> None:
        self._job.schedules.attach(scheduler, every, self._resume_schedule)

    @joint
    def _resume_schedule(self, step: int) -> int:
        return self._job.resume_schedule(step)

    @joint
    def merge(self, *, timeout: float | None = None) -> None:
        """Merges all that this worker has learned, and leaves the job's weights in the net."""
        self._job.merge(_check.timeout(timeout))

    @contextlib.contextmanager
    def _task(self, key: str, wait: bool) -> Iterator[bool]:
        self.merge()
        with Task(self.model, key, wait, None, lambda: self._job.held) as task:
            if wait and task.job not in (None, self._job.held):
                self.merge()
            yield task.is_won

    def state_dict(self) -> dict[str, Any]:
        """This worker's "inner" states, and the job's "outer" one with the last merge's weights."""
        self._check_caller()
        outer = self.model.state_dict()
        position = outer.pop("extras", {}).get(POSITION)
        return {
            "inner": [optimizer.state_dict() for optimizer in self.optimizers],
            "outer": _state.map_leaves(
                lambda leaf: to_tensor(leaf) if isinstance(leaf, np.ndarray) else leaf, outer
            ),
            "local_step": float(position["kind"]) if position else 0.0,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes the job back to the state's last merge, whose weights the net receives.

        Every worker may call it. One that is starting up while others train takes only the inner
        states, so a restarted worker does not take the job back to its last checkpoint.
        """
        if not isinstance(state_dict, Mapping) or not {"inner", "outer"} <= state_dict.keys():
            raise InvalidArgumentError(
                "this is not the state of a LocalOptimizer. Load a plain optimizer's state into "
                "that optimizer, before it is wrapped"
            )
        if len(state_dict["inner"]) != len(self.optimizers):
            raise InvalidArgumentError(
                f"the state is of {len(state_dict['inner'])} optimizers, and this wraps "
                f"{len(self.optimizers)}"
            )
        outer = _state.to_arrays(state_dict["outer"])
        for optimizer, inner in zip(self.optimizers, state_dict["inner"], strict=True):
            _state.load_in_place(optimizer, inner)
        self._share_state()
        self._load_outer(outer, state_dict.get("local_step", 0))

    @joint
    def _load_outer(self, outer: dict[str, Any], local_step: float) -> None:
        if not (is_newcomer := self._job.is_newcomer()):
            key = f"merge {outer['step']} at {self.global_step}"
            position = extras_at(local_step)
            _state.edit_state(
                self.model, key, lambda now: {**outer, "extras": now.get("extras", {}) | position}
            )
        self._job.resume()
        if is_newcomer and self.global_step != outer["step"]:
            warn(
                f"others are training, at merge {self.global_step}, so this worker joins them "
                f"and does not take the job back to merge {outer['step']}"
            )

    def _step_aside(self) -> Callable[[], None]:
        # Others may be waiting for a merge of the loader's model, so neither can come first.
        left = Future(self.leave)

        def come_back() -> None:
            left.result()
            self.merge()

        return come_back

    @joint
    def leave(self) -> None:
        """Merges, and no merge then waits for this worker until it steps again."""
        self._job.settle_load()
        self._job.native.close(None)

    def close(self, *, timeout: float | None = None) -> None:
        """Merges what is left, leaves the job's weights in the net, and leaves the job for good."""
        self._close(_check.timeout(timeout), merges=True)

    def _close(self, timeout: float | None, merges: bool) -> None:
        if not self._set_open(False):
            return
        try:
            if (self._ranks is None or self._ranks.end()) and merges:
                self._close_job(timeout)
        finally:
            self._job.close(merges=False) if self._is_in_job else self._replica.retire()
            self._loads.close()
            with contextlib.suppress(Error):
                if self._owns_client:
                    self._client.close()
                else:
                    self.model.leave(timeout=PARTING_SECONDS)

    @joint
    def _close_job(self, timeout: float | None) -> None:
        self._job.close(timeout=timeout)

    def __exit__(self, *exception: object) -> None:
        """After an error the weights may be half updated, and are not merged."""
        self._close(None, merges=exception[0] is None)
