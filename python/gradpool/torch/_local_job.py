"""A worker's place in a job of local steps: its net, and the merges that it takes in."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from gradpool._arrays import Array
from gradpool._client import Client
from gradpool._errors import error_for, warn
from gradpool._local import _keepers, open_steps
from gradpool._model import Model
from gradpool._results import Bookmark
from gradpool.torch._departure import Departure, can_depart
from gradpool.torch._loads import Loads
from gradpool.torch._replica import Replica
from gradpool.torch._scheduler import Schedulers
from gradpool.torch._slot import Role
from gradpool.torch._worker import others_are_training, warn_of_unpushed

# The extra in which the job's `local_step` is saved, as client/stride.cc has it.
POSITION = "gradpool.local_step"


def extras_at(local_step: float) -> dict[str, Any]:
    return {POSITION: {"form": None, "kind": f"{local_step:.17g}", "data": b""}}


def refuse_extras(replica: Replica) -> None:
    if extras := replica.changed_extras():
        raise error_for(
            "FAILED_PRECONDITION",
            f"local steps cannot merge {', '.join(map(repr, extras))}: only tensors whose shape "
            "stays as it is can be averaged. Give a buffer its shape before wrapping, or keep it "
            "local with persistent=False",
        )


class Schedules:
    """The schedulers that are attached to any of a LocalOptimizer's optimizers."""

    def __init__(self) -> None:
        self._by_optimizer: dict[int, Schedulers] = {}

    def attach(self, scheduler: LRScheduler, every: int, resume: Callable[[int], int]) -> None:
        """`resume` hears of the step that the scheduler's state is of, and gives the job's."""
        groups, ask = scheduler.optimizer.param_groups, weakref.WeakMethod(resume)
        some = self._by_optimizer.setdefault(id(groups), Schedulers(groups))

        def on_load(step: int) -> None:
            if method := ask():
                some.resume(step, method(step))

        if scheduler not in some:
            some.add(scheduler, every, on_load)

    def seek(self, step: int, *, anew: bool = False) -> None:
        for some in self._by_optimizer.values():
            some.replay(step) if anew else some.seek(step)

    def end_step(self, step: int) -> None:
        for some in self._by_optimizer.values():
            some.end_loading()
            some.count_step(True)
        self.seek(step)


class LocalJob:
    """Whatever changes the net between two merges is this worker's progress, with one exception.

    Weights that are loaded into the net, or drawn anew before the first step, are far from the
    job's, and the outer optimizer would overshoot them. They replace the job's instead.
    """

    def __init__(
        self, client: Client, model: Model, loads: Loads, replica: Replica, *options: Any
    ) -> None:
        self.steps_taken = 0
        self.tails: dict[str, Callable[[Any], None]] = {}
        self._check_tails = weakref.finalize(self, warn_of_unpushed, self.tails)
        self.schedules = Schedules()
        self._client = client
        self._model = model
        self._replica = replica
        self._is_resumed = False
        self._loads = loads
        self._departure: Departure | None = None
        moving = replica.names(Role.TRAINED, Role.BUFFER)
        self.native = open_steps(model._native, self, moving, *options)
        loads.expect()

    def _read(self, names: list[str]) -> dict[str, Array]:
        refuse_extras(self._replica)
        return self._replica.read(names)

    def _begin_copy(
        self, names: list[str], on_filled: Callable[[], None]
    ) -> dict[str, Array] | None:
        refuse_extras(self._replica)
        self._departure = None
        tensors = self._replica.whole_and_owned(names)
        if tensors is None or not can_depart(tensors.values()):
            return None
        self._departure = Departure(tensors, on_filled)
        return self._departure.arrays

    def _rebase(self, names: list[str]) -> None:
        departure, self._departure = self._departure, None
        assert departure is not None
        self._before_writing()
        departure.rebase(names)

    def _before_writing(self) -> None:
        """So that the job's own values are not taken for a load."""
        if not self._loads.has_happened():
            self._loads.forget()

    def _write(self, values: Mapping[str, Array]) -> None:
        self._departure = None
        self._before_writing()
        self._replica.receive(values)
        self._replica.forget_received(Role.TRAINED)

    @property
    def held(self) -> Bookmark:
        held: Bookmark = self.native.bookmark
        return held

    @property
    def local_step(self) -> int:
        return int(self.native.local_step)

    @property
    def metrics(self) -> dict[str, float]:
        return dict(self.native.metrics)

    def begin_pass(self) -> None:
        self.settle_load()

    def begin_batch(self) -> None:
        self.settle_load()
        self.end_pass()

    def end_pass(self) -> None:
        """The loader may have merged."""
        self.schedules.seek(self.native.local_step)

    def catch_up(self, keeps_buffers: bool = True) -> None:
        """The native loader has done so."""

    def is_newcomer(self) -> bool:
        return not self.steps_taken and others_are_training(self._client, self._model)

    def settle_load(self) -> None:
        """For before the net is trained or merged."""
        was_loaded, is_resumed = self._loads.has_happened(), self._is_resumed
        self._loads.forget()
        self._is_resumed = False
        if not was_loaded:
            return
        if self.is_newcomer():
            warn("others are training, so the job's weights replace those loaded into this net")
        elif not is_resumed:
            self._model._edit(self._replica.owned(), {}, {}, None)
        self.native.reset(None)

    def resume(self) -> None:
        """For after the job's state was loaded. The net's own, from between merges, is not used."""
        self._loads.forget()
        self.native.reset(None)
        self.schedules.seek(self.native.local_step, anew=True)
        self._loads.expect()
        self._is_resumed = True

    def resume_schedule(self, step: int) -> int:
        """A checkpoint from plain PyTorch has its step nowhere but in the scheduler."""
        if step > self.native.local_step and not self.steps_taken and self.held[1] == 0:
            is_resumed = self._is_resumed
            self.settle_load()
            self._model._edit({}, {}, extras_at(step), None)
            self.native.reset(None)
            self._loads.expect()
            self._is_resumed = is_resumed
        return int(self.native.local_step)

    def merge(self, timeout: float | None) -> None:
        self.settle_load()
        self.native.merge(timeout)
        self.schedules.seek(self.native.local_step)

    def close(self, *, timeout: float | None = None, merges: bool = True) -> None:
        """Weights that were loaded after the last step, as for a test, stay this worker's own."""
        _keepers.discard(self)
        self._replica.retire()
        self._check_tails()
        if merges and not self._loads.has_happened():
            self.native.close(timeout)
