"""A worker's place in a job: the result that it holds, and how it comes to hold the next."""

import weakref
from collections.abc import Callable, Collection, Mapping
from typing import Any

from gradpool._arrays import DType
from gradpool._client import Client
from gradpool._errors import error_for, warn
from gradpool._model import Model
from gradpool._native import prepare_overlay
from gradpool._results import Bookmark, Snapshot, StepResult
from gradpool._task import Task
from gradpool.torch import _edits, _gradients, _state
from gradpool.torch._clock import Clock
from gradpool.torch._extras import Extra
from gradpool.torch._hyperparameters import Hyperparameters, Values, by_group, from_server
from gradpool.torch._memos import memos_among
from gradpool.torch._replica import Replica
from gradpool.torch._scheduler import Schedulers
from gradpool.torch._slot import Role
from gradpool.torch._table_module import Source
from gradpool.torch._worker import warn_of_unpushed


class Job:
    """Keeps the net, the groups and the schedulers at one of the model's results."""

    def __init__(
        self,
        client: Client,
        model: Model,
        replica: Replica,
        hyperparameters: Hyperparameters,
        schedulers: Schedulers,
        step_with: Callable[..., StepResult],
    ) -> None:
        """`step_with` is the model's, or stands in for it."""
        self.source = Source(model)
        self.clock = Clock()
        self.steps_taken = 0
        self.tails: dict[str, Callable[[Any], None]] = {}
        self._check_tails = weakref.finalize(self, warn_of_unpushed, self.tails)
        self._client = client
        self._model = model
        self._step_with = step_with
        self._replica = replica
        self._hyperparameters = hyperparameters
        self._schedulers = schedulers
        self._joined_at = 0
        self._frozen = frozenset(replica.names(Role.FROZEN))
        self._moving = replica.names(Role.TRAINED, Role.BUFFER)
        self._frozen_due: set[str] = set()  # Changed here, and not yet received back.
        self._ever_edited: set[str] = set()
        # Those in which this worker set a rate, and the step.
        self._rate_tasks: dict[str, int] = {}
        self._epoch_began_at = 0
        self._is_summing = False  # Its last push was only summed, and the loader may send that.
        self._is_replaying = False  # Whether its script is going through epochs that are over.
        self._abandon_tables = weakref.finalize(self, setattr, self.source, "is_trained", False)

    def close(self) -> None:
        self._abandon_tables()
        self._replica.retire()
        self._check_tails()

    @property
    def held(self) -> Bookmark:
        return self.source.held

    @property
    def step(self) -> int:
        return self.source.held[1]

    @property
    def scheduled(self) -> tuple[str, ...]:
        return self._schedulers.scheduled

    @property
    def position(self) -> int:
        """Of the attached schedulers."""
        return self.clock.position_at(self.step) or 0

    def join(self, keeps_own_weights: bool) -> None:
        if self._replica.may_overlay():
            prepare_overlay(self._model._native)
        if self._model.created and (extras := self._replica.changed_extras()):
            self._model._edit({}, {}, extras, None)
        snapshot = self._model._pull([] if keeps_own_weights else None, self.held)
        self._joined_at = snapshot.step
        self._hyperparameters.join(snapshot.step)
        if keeps_own_weights:
            self.source.held = 0, snapshot.step, 0
        else:
            self._take(snapshot)

    # ---- From the server ----

    def _names(self) -> list[str] | None:
        """Frozen parameters travel only when they have changed."""
        return [*self._moving, *self._frozen_due] if self._frozen else None

    def pull(self, **options: Any) -> None:
        self._take(self._model._pull(None, self.held, **options))

    def rejoin(self) -> None:
        """Takes all of the job's state, in place of whatever has been loaded into this worker."""
        self._hyperparameters.mark_loaded()
        self._rate_tasks.clear()
        offered = self._replica.changed_extras()
        self._take(self._model._pull(None, (0, 0, 0)), offered=offered)

    def catch_up(self, keeps_buffers: bool = True) -> None:
        """As `pull`, with no loss of local changes, and with only what may have changed."""
        self.settle_local_changes()
        result = self._model._pull(self._names(), self.held)
        is_starting_late = self._joined_at > 0 and not self.steps_taken
        keeps_buffers &= result.incarnation == self.held[0] and not is_starting_late
        keeps_buffers &= not (self._is_summing and result.step != self.step)
        self._take(result, kept=self._replica.changed(Role.BUFFER) if keeps_buffers else ())

    def push(
        self,
        gradients: dict[str, Any],
        computed_at: Bookmark,
        weight: float,
        metrics: Any,
        timeout: float | None,
    ) -> StepResult:
        edits = self._hyperparameters.edits()
        self._check_unattached(edits)
        if self._schedulers.end_loading():
            edits = self._hyperparameters.scheduled(self._schedulers.scheduled) | edits
        riders: dict[str, Any] = {"since": computed_at, "keeps_variables": True}
        if scheduled := self._schedulers.scheduled:
            values = self._hyperparameters.scheduled(scheduled)
            riders["scheduled"] = by_group({k: v for k, v in values.items() if k not in edits})
        extras = self._replica.changed_extras()
        if extras and weight != 0:
            riders["extras"] = extras
        result = self._step_with(
            gradients,
            computed_at[1],
            weight,
            metrics,
            by_group(edits),
            self._names(),
            timeout,
            riders,
        )
        self._is_summing = result.reason == "summed"
        if self._is_summing:
            return result
        if result.accepted:
            self._hyperparameters.mark_sent(edits, computed_at[1])
            if edits and result.hyperparameters:
                self._hyperparameters.check_kept(edits, from_server(result.hyperparameters))
        pending = {} if result.accepted else edits
        self._take(result, self._client._rounding, extras, pending, are_pushed=bool(gradients))
        if pending:  # A worker that is always stale must be heard too.
            self.send_hyperparameters()
        return result

    def _check_unattached(self, edits: Values) -> None:
        is_astray = self._hyperparameters.was_overruled and self._schedulers.has_unattached()
        if is_astray and any(name == "lr" for _, name in edits):
            raise error_for(
                "FAILED_PRECONDITION",
                "this optimizer's scheduler is not attached, and is out of step with the job, so "
                "it would give every worker a wrong rate. Call optimizer.attach(scheduler), with "
                'every="epoch" if it counts epochs',
            )

    def _take(
        self,
        result: Snapshot,
        rounding: DType | None = None,
        offered: Mapping[str, Extra] | None = None,
        edits: Values | None = None,
        kept: Collection[str] = (),
        are_pushed: bool = False,
    ) -> None:
        """`result` has every variable that moves, and news relative to the one that is held.

        are_pushed: The parameters' gradients have just been, so none outlasts its weights.
        """
        while missing := self._frozen_missing_from(result):
            self._frozen_due |= missing
            result, rounding = self._model._pull(self._names(), self.held), None
        old, self.source.held = self.held, (result.incarnation, result.step, result._revision)
        is_reset = result.incarnation != old[0]
        self._is_summing &= result.step == old[1]
        if old[0] and not are_pushed and (is_reset or result.step != old[1]):
            _gradients.note_result(self._replica.param_groups, old)
        if result._extras or offered or is_reset:
            self._replica.receive_extras(result._extras or {}, is_reset, offered or {})
        variables = {name: value for name, value in result.variables.items() if name not in kept}
        is_usual = rounding is self._client._rounding and len(result.variables) == len(self._moving)
        self._replica.receive(variables, rounding, is_usual)
        self._frozen_due.clear()
        self._follow(result, is_reset, edits)
        if is_reset:
            self._finish_rate_tasks_again()

    def _finish_rate_tasks_again(self) -> None:
        """A rate that a rollback has lost is sent again, so its task must not change it twice."""
        for key, step in self._rate_tasks.items():
            if step >= self.step:
                with Task(self._model, key, False, None, lambda: self.held):
                    pass

    def _frozen_missing_from(self, result: Snapshot) -> set[str]:
        changed = self._frozen if result.incarnation != self.held[0] else result.edited
        return {name for name in changed if name in self._frozen and name not in result.variables}

    def _follow(self, news: Snapshot, is_reset: bool, edits: Values | None) -> None:
        """Brings the groups to the step held. Those `edits` stay that the job has not overruled."""
        hyperparameters, schedulers, clock = self._hyperparameters, self._schedulers, self.clock
        counts, step = news._epochs or {}, self.step
        clock.hear(news.step, counts, news)
        schedulers.note_epochs(
            clock.in_positions(counts), clock.position_of(news.step, counts), is_reset
        )
        self._epoch_began_at = max((count[1] for count in counts.values()), default=0)
        if news.hyperparameters is None and not schedulers.scheduled:
            return
        if edits is None:
            edits = hyperparameters.edits()
        if news.hyperparameters is not None:
            jobs = from_server(news.hyperparameters)
            if step > 0 and not self.steps_taken and not schedulers.scheduled:
                hyperparameters.keep_starting_rates(jobs)
            if is_reset:
                hyperparameters.go_back(step, jobs, edits, schedulers.scheduled)
            by_step = hyperparameters.hear(jobs, news._set_at or {}, edits, schedulers.scheduled)
            placed = ((clock.position_at(at), by_step[at]) for at in sorted(by_step))
            schedulers.adopt({at: values for at, values in placed if at is not None})
        move = schedulers.replay if is_reset and not edits else schedulers.seek
        move(self.position)
        hyperparameters.settle(edits)

    def match(self, state: Mapping[str, Any]) -> None:
        """Takes the weights that go with a state that is being saved."""
        if state["step"] == self.step and self._replica.has_received(state["variables"]):
            self._replica.refine(state["variables"])
            return
        changed = self._replica.changed()
        lost = f" {_edits.was_changed(changed)}, and that change is lost." if changed else ""
        old = self.held
        # The news is asked for again with the next result, which may be of a later step.
        self.source.held = old[0], state["step"], old[2]
        _gradients.note_result(self._replica.param_groups, old)
        self._replica.receive_extras(state.get("extras", {}), True, {})
        self._replica.receive(state["variables"])
        self.clock.hear(self.step, _state.counts_in(state.get("data", {})))
        self._follow(self._model._pull([], old), False, None)
        warn(
            f"the job has moved on since this worker's weights of step {old[1]}, so the "
            f"optimizer's state is of step {self.step}, and the net now has the weights to match."
            f"{lost} Copy the net and the scheduler after optimizer.state_dict(), not before"
        )

    # ---- To the server ----

    def is_newcomer(self) -> bool:
        """Whether others are training already, and this worker is only starting up."""
        if self.steps_taken:
            return False
        others = [w for w in self._model.info().workers if w.name != self._client.worker]
        last_step = self._model._pull([], self.held)
        return last_step.count > 0 and any(worker.holds_lease for worker in others)

    def load(self, parts: Mapping[str, Any]) -> None:
        """Replaces these parts of the server's state, "step" among them, and the weights."""

        def edit(current: dict[str, Any]) -> dict[str, Any]:
            # At start-up another worker may have loaded this step already, and its weights after.
            is_repeat = not self.steps_taken and current["step"] == parts["step"]
            weights = self._replica.changed() if is_repeat else self._replica.owned()
            # What the net has loaded is meant as it is, even where it equals a rounded value.
            loaded = {name: weights[name] for name in self._replica.overwritten() & weights.keys()}
            exact = self._replica.unrounded(weights, current["variables"])
            kept = current.get("extras", {}) if is_repeat else self._replica.extras.known
            memos = memos_among(current.get("extras", {}))
            extras = {**memos, **kept, **self._replica.changed_extras()}
            return _state.merge(current, {**parts, "extras": extras}, exact | loaded)

        _state.edit_state(self._model, f"step {parts['step']} at {self.step}", edit)
        self.rejoin()

    def send_hyperparameters(self, **options: Any) -> None:
        if edits := self._hyperparameters.edits():
            self._check_unattached(edits)
            for group, values in by_group(edits).items():
                self._model.set_hyperparameters(group=group, **values, **options)
            self._hyperparameters.mark_sent(edits, self.step)

    def begin_pass(self) -> None:
        self._schedulers.begin_pass()

    def end_pass(self) -> None:
        """A late worker's script repeats changes of rate that the job has made long since."""
        if self._joined_at > 0 and not self.steps_taken:
            self._discard_edits() if self._is_replaying else self.send_hyperparameters()
            self._is_replaying = True

    def begin_batch(self) -> None:
        if self._is_replaying and (self.step > self._epoch_began_at or self.is_newcomer()):
            self._discard_edits()
        self._is_replaying = False

    def _discard_edits(self) -> None:
        if self._hyperparameters.edits():
            self._hyperparameters.discard_edits()
            self._schedulers.replay(self.position)
            self._hyperparameters.settle()

    def end_task(self, key: str) -> None:
        """Makes what the task has changed the job's."""
        has_edited = self.settle_local_changes()
        if self._hyperparameters.edits():
            self.send_hyperparameters()
            self._rate_tasks[key] = self.step
        buffers, extras = self._replica.changed(Role.BUFFER), self._replica.changed_extras()
        if buffers or extras:
            self._model._edit(buffers, self._replica.masks(buffers), extras, None)
        # The other ranks of a group learn of the first one's changes only from a result.
        if has_edited or buffers or extras:
            self._take(self._model._pull(self._names(), self.held), offered=extras)

    def before_leaving(self, **options: Any) -> None:
        if not self._is_replaying:
            self.send_hyperparameters(**options)

    def before_closing(self, **options: Any) -> None:
        """Sends the last of a series of edits, as of a clamp, but not weights loaded for a test."""
        self.before_leaving(**options)
        if self._ever_edited:
            changed = self._replica.changed(Role.TRAINED, Role.FROZEN)
            if changed and changed.keys() <= self._ever_edited:
                self._model._edit(changed, self._replica.masks(changed), {}, self.held, **options)

    def publish(self) -> None:
        changed, extras = self._replica.changed(), self._replica.changed_extras()
        if changed or extras:
            self._model._edit(changed, self._replica.masks(changed), extras, None)
        self.send_hyperparameters()
        self._take(self._model._pull(None, self.held), offered=extras)

    def settle_local_changes(self) -> bool:
        """For before the server's weights overwrite this worker's. False if there were none."""
        if changed := self._replica.changed(Role.TRAINED, Role.FROZEN):
            self._frozen_due |= self._frozen & changed.keys()
            # A late worker that loads or draws its starting weights must not undo the training.
            if self._joined_at > 0 and self.is_newcomer():
                _edits.warn_of_loss(changed, "others are training")
            else:
                if self.steps_taken:
                    self._ever_edited |= changed.keys()
                _edits.offer(self._model, self._replica, changed, self.held)
        return bool(changed)

    def warn_of_lost_buffers(self) -> None:
        if changed := self._replica.changed(Role.BUFFER):
            warn(
                f"{_edits.was_changed(changed)}, and the server's value replaces it. A buffer's "
                "change reaches the job with optimizer.step() or optimizer.publish()"
            )
