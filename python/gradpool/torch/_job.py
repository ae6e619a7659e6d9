"""A worker's place in a job: taking the server's weights, and putting its own there."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

from gradpool._arrays import Array, DType
from gradpool._client import Client
from gradpool._errors import warn
from gradpool._layout import Tree
from gradpool._model import Model
from gradpool.torch import _gradients, _state
from gradpool.torch._embedding import Source
from gradpool.torch._replica import Replica
from gradpool.torch._scheduler import Schedulers
from gradpool.torch._slot import Role

_PARAMETERS = (Role.TRAINED, Role.FROZEN)
# `gradpool export` reads these claims, and writes a tied variable under each of its names.
_ALIAS_CLAIM = "gradpool.alias {}={}"
_LONGEST_KEY = 1024


class Job:
    """The step that this worker is at, and every way but a push in which its weights travel."""

    def __init__(
        self, client: Client, model: Model, replica: Replica, schedulers: Schedulers
    ) -> None:
        self.source = Source(model)
        self.steps_taken = 0
        self._client = client
        self._model = model
        self._replica = replica
        self._schedulers = schedulers
        self._told_of_frozen = False
        self._abandon_tables = weakref.finalize(self, setattr, self.source, "is_trained", False)

    def close(self) -> None:
        self._abandon_tables()
        self._replica.retire()

    @property
    def step(self) -> int:
        return self.source.step

    def receive(self, step: int, variables: Tree, rounding: DType | None = None) -> None:
        self._replica.receive(variables, rounding)
        old, self.source.step = self.step, step
        if step != old:
            _gradients.note_step(self._replica.param_groups, old)
            self._schedulers.seek(step)

    def pull(self, names: list[str] | None = None, **options: Any) -> None:
        snapshot = self._model.pull(names, **options)
        self.receive(snapshot.step, snapshot.variables)

    def record_aliases(self) -> None:
        for alias, variable in self._replica.aliases.items():
            key = _ALIAS_CLAIM.format(alias, variable)
            if len(key.encode()) <= _LONGEST_KEY:
                self._model.claim(key)

    def is_newcomer(self) -> bool:
        """Whether others are training already, and this worker is only starting up."""
        if self.steps_taken:
            return False
        others = [w for w in self._model.info().workers if w.name != self._client.worker]
        # A handle of its own: a pull through ours would vouch for weights that it did not fetch.
        last_step = self._client.model(self._model.name).pull([])
        return last_step.count > 0 and any(worker.holds_lease for worker in others)

    def _is_behind(self, state: Mapping[str, Any]) -> bool:
        return state["step"] != self.step or not self._replica.has_received(state["variables"])

    def load(self, parts: Mapping[str, Any]) -> None:
        """Replaces these parts of the server's state, "step" among them, and the weights."""

        def edit(current: dict[str, Any]) -> dict[str, Any]:
            # At start-up another worker may have loaded this step already, and its weights after.
            is_repeat = not self.steps_taken and current["step"] == parts["step"]
            weights = self._replica.changed() if is_repeat else self._replica.owned()
            # What the net has loaded is meant as it is, even where it equals a rounded value.
            loaded = {name: weights[name] for name in self._replica.overwritten() & weights.keys()}
            exact = self._replica.unrounded(weights, current["variables"])
            return _state.merge(current, parts, exact | loaded)

        _state.edit_state(self._model, f"step {parts['step']} at {self.step}", edit)
        self.pull()

    def publish(self) -> None:
        self._edit_weights(self._replica.changed(), lambda _: True)
        self.pull()

    def _edit_weights(
        self, weights: Mapping[str, Array], may: Callable[[dict[str, Any]], bool]
    ) -> bool:
        """Whether the server has these weights afterwards."""

        def edit(current: dict[str, Any]) -> dict[str, Any]:
            exact = self._replica.unrounded(weights, current["variables"])
            return _state.merge(current, {}, exact) if may(current) else current

        stored = _state.edit_state(self._model, f"weights at {self.step}", edit)["variables"]
        wanted = self._replica.unrounded(weights, stored)
        return _state.same(wanted, {name: stored[name] for name in weights})

    def _harms_nobody(self, current: dict[str, Any]) -> bool:
        """A load drops the pushes that wait, which is right only while the job is starting up."""
        if self._is_behind(current):
            return False
        return not self.steps_taken or self._model.info().num_accumulated == 0

    def settle_local_changes(self) -> None:
        """For before the server's weights overwrite this worker's."""
        if changed := self._replica.changed(Role.TRAINED):
            self._offer(changed)
        if not self._told_of_frozen and (frozen := self._replica.changed(Role.FROZEN)):
            self._told_of_frozen = True
            warn(
                f"{_was_changed(frozen)}. The optimizer lacks it, so the server and the other "
                "workers keep the old value until optimizer.publish()"
            )

    def _offer(self, changed: dict[str, Array]) -> None:
        is_kept = False
        if self._model.info().step == self.step and not self.is_newcomer():
            weights = changed | self._replica.changed(Role.FROZEN)
            is_kept = self._edit_weights(weights, self._harms_nobody)
            # Between backward and a push, the buffers still hold what is to be pushed.
            self.pull(self._replica.names(*_PARAMETERS))
        if is_kept:
            warn(
                f"{_was_changed(changed)}, and is now the whole job's. optimizer.publish() does "
                "this with no warning"
            )
        else:
            warn(
                f"{_was_changed(changed)}, but others are training, so the server's weights "
                "replace it. optimizer.publish() would have made it the whole job's"
            )

    def warn_of_lost_buffers(self) -> None:
        if changed := self._replica.changed(Role.BUFFER):
            warn(
                f"{_was_changed(changed)}, and the server's value replaces it. A buffer's change "
                "reaches the job with optimizer.step() or optimizer.publish()"
            )

    def catch_up(self, state: Mapping[str, Any]) -> None:
        """Takes the weights that go with a state that is being saved."""
        if not self._is_behind(state):
            self._replica.refine(state["variables"])
            return
        changed = self._replica.changed(Role.TRAINED, Role.BUFFER)
        lost = f" {_was_changed(changed)}, and that change is lost." if changed else ""
        old = self.step
        self.receive(state["step"], state["variables"])
        warn(
            f"the job has moved on since this worker's weights of step {old}, so the optimizer's "
            f"state is of step {self.step}, and the net now has the weights to match.{lost} Copy "
            "the net and the scheduler after optimizer.state_dict(), not before"
        )


def _was_changed(changed: Mapping[str, Array]) -> str:
    return f"{next(iter(changed))!r} was changed on this worker after the optimizer was wrapped"
