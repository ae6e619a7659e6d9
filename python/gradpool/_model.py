"""A handle to a model on a server."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sized
from functools import partial
from typing import Any, Unpack

import numpy as np

from gradpool import _check
from gradpool._arrays import as_array, to_slices
from gradpool._described import Settings
from gradpool._future import Future
from gradpool._layout import Name, Tree, flatten
from gradpool._loader import Loader, Stream, describe_dataset
from gradpool._local import DEFAULT_EVERY, LocalSteps
from gradpool._native import are_ready
from gradpool._optimizers import encode_by_group, encode_hyperparameters
from gradpool._results import (
    Bookmark,
    ModelInfo,
    PartClaim,
    Snapshot,
    StepGradient,
    StepResult,
    TableChanges,
    Verdict,
    WarmStart,
    from_fields,
    model_info,
)
from gradpool._spec import encode_settings
from gradpool._state import encode_state
from gradpool._tables import Tables, encode_cursor
from gradpool._task import Task


class Model(Tables):
    """Variables and tables, an optimizer and a quorum rule, under one step. See Client.model.

    Every `timeout` is in seconds, and is by default the client's.
    """

    @property
    def warm_start(self) -> WarmStart | None:
        """What it took from another model, if opening it created it from that."""
        fields = self._native.warm_start()
        return None if fields is None else WarmStart(**fields)

    def pull(
        self,
        names: Iterable[Name] | None = None,
        *,
        min_step: int | None = None,
        changes: Mapping[str, str | None] | None = None,
        timeout: float | None = None,
    ) -> Snapshot:
        """The variables of exactly one step: all, or those in `names`. Waits for `min_step`.

        changes: Cursors by table, as for the method of that name. The result then has the tables'
            changes up to the same step.
        """
        return self._pull(names, None, min_step, timeout, changes=changes)

    def _pull(
        self,
        names: Iterable[Name] | None,
        since: Bookmark | None,
        min_step: int | None = None,
        timeout: float | None = None,
        is_rounded: bool = False,
        changes: Mapping[str, str | None] | None = None,
    ) -> Snapshot:
        fields = self._native.pull(
            self._layout.nesting,
            self._layout.select(names),
            _check.optional(_check.integer)("min_step", min_step),
            _check.timeout(timeout),
            since,
            is_rounded,
            {} if changes is None else _check.by_name("changes", changes, encode_cursor),
        )
        if changes is not None:
            by_table = fields.get("changes", {}).items()
            fields["changes"] = {table: TableChanges(**own) for table, own in by_table}
        return from_fields(Snapshot, fields)

    def pull_async(
        self,
        names: Iterable[Name] | None = None,
        *,
        min_step: int | None = None,
        timeout: float | None = None,
    ) -> Future[Snapshot]:
        """`pull` in the background."""
        selected = self._layout.select(names)
        return Future(lambda: self.pull(selected, min_step=min_step, timeout=timeout))

    def _encode_push(
        self, gradients: Any, local_step: Any, weight: Any, metrics: Any, values: Any, copy: bool
    ) -> tuple[object, ...]:
        return (
            self._layout.gradients(gradients, copy),
            _check.integer("local_step", local_step),
            _check.number("weight", weight),
            {} if metrics is None else _check.numbers("metrics", metrics),
            {} if values is None else encode_by_group(values),
        )

    def push(
        self,
        gradients: Mapping[str, Any],
        local_step: int,
        *,
        weight: float = 1,
        metrics: Mapping[str, Any] | None = None,
        hyperparameters: Mapping[str, Any] | None = None,
        timeout: float | None = None,
    ) -> Verdict:
        """Offers gradients that were computed at `local_step`. They count together or not at all.

        Being stale is a verdict and not an error. The first push takes a lease. A push names the
        batches that this handle's loaders have handed out since the last one.

        gradients: IndexedSlices for tables, and those or arrays for variables. A variable that no
            push of the step names is left alone.
        weight: This push's share of the mean, usually the size of its batch. At 0 the gradients
            and metrics are not sent, and may be NaN.
        metrics: Numbers, such as the loss, to be averaged over the step.
        hyperparameters: {"lr": 0.1} or {"group": {"lr": 0.1}}, each set from this step on unless
            an earlier push of the step carried it.
        """
        push = self._encode_push(gradients, local_step, weight, metrics, hyperparameters, False)
        return from_fields(Verdict, self._native.push(*push, _check.timeout(timeout)))

    def _step(self, *arguments: object) -> StepResult:
        return from_fields(StepResult, self._native.step(self._layout.nesting, *arguments))

    def step(
        self,
        gradients: Mapping[str, Any],
        local_step: int,
        *,
        weight: float = 1,
        metrics: Mapping[str, Any] | None = None,
        hyperparameters: Mapping[str, Any] | None = None,
        names: Iterable[Name] | None = None,
        timeout: float | None = None,
    ) -> StepResult:
        """Pushes, waits for the step that counted the push, and pulls, all in one exchange.

        A stale push waits for nothing. If the wait times out, the push still counts.

        With a `target_weight` it only sums the gradients, and returns the same variables with the
        reason "summed", until the job has enough.
        """
        layout = self._layout
        # The usual call skips the general checks: after a transfer, all that they touch is cold.
        if (
            metrics is None
            and hyperparameters is None
            and names is None
            and timeout is None
            and type(local_step) is int
            and 0 <= local_step < 2**63
            and (type(weight) is float or (type(weight) is int and 0 <= weight < 2**63))
            and are_ready(gradients, layout.dtypes)
        ):
            fields = self._native.step(
                layout.nesting, gradients, local_step, weight, {}, {}, None, None, None
            )
            return from_fields(StepResult, fields)
        return self._step_with(
            gradients, local_step, weight, metrics, hyperparameters, names, timeout, None
        )

    def _step_with(
        self,
        gradients: Mapping[str, Any],
        local_step: int,
        weight: float,
        metrics: Mapping[str, Any] | None,
        hyperparameters: Mapping[str, Any] | None,
        names: Iterable[Name] | None,
        timeout: float | None,
        riders: dict[str, Any] | None,
    ) -> StepResult:
        """`riders` are more of C++'s PushOptions, by name."""
        push = self._encode_push(gradients, local_step, weight, metrics, hyperparameters, False)
        return self._step(*push, self._layout.select(names), _check.timeout(timeout), riders)

    def _deposit(self, gradients: Mapping[str, Any], timeout: float | None) -> int:
        """As C++'s Model::Deposit."""
        encoded = self._layout.gradients(gradients, False)
        return int(self._native.deposit(encoded, _check.timeout(timeout)))

    def step_async(
        self,
        gradients: Mapping[str, Any],
        local_step: int,
        *,
        weight: float = 1,
        metrics: Mapping[str, Any] | None = None,
        hyperparameters: Mapping[str, Any] | None = None,
        names: Iterable[Name] | None = None,
        timeout: float | None = None,
    ) -> Future[StepResult]:
        """`step` in the background. It copies the gradients, so they may be reused at once."""
        push = self._encode_push(gradients, local_step, weight, metrics, hyperparameters, True)
        options = self._layout.select(names), _check.timeout(timeout)
        return Future(partial(self._step, *push, *options, {"hand": self._native.take_hand()}))

    def loader(
        self,
        data: int | Sized | Stream,
        batch_size: int = 1,
        *,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        name: str = "data",
    ) -> Loader:
        """Shares out data among the workers, so that each batch of an epoch is in exactly one step.

        data: The number of samples, anything that has that length, or a gradpool.Stream.
        name: Tells a job's datasets apart. The other arguments must be the same on every worker.
        """
        dataset = describe_dataset(data, batch_size, shuffle, seed, drop_last)
        return Loader(self._native.loader(dataset, _check.text("name", name)), self, data, dataset)

    def local_steps(
        self, every: int = DEFAULT_EVERY, *, fragments: int = 1, overlap: int = 0, wait: bool = True
    ) -> LocalSteps:
        """Gives this worker a copy of the variables to update itself, and merges it now and then.

        The weighted mean of (values received - values now) is the gradient of a step of the model.

        every: Local steps from one merge of a variable to its next. The same on every worker.
        fragments: The variables are cut into so many of about one size, which take turns.
        overlap: With `wait`, the local steps that are taken while a fragment travels.
        wait: If False, training goes on until a merge arrives, and slower workers send after fewer
            steps.
        """
        return LocalSteps(self, every, fragments, overlap, wait)

    def edit(
        self,
        variables: Mapping[str, Any],
        *,
        masks: Mapping[str, Any] | None = None,
        timeout: float | None = None,
    ) -> None:
        """Replaces these variables between two steps, and changes nothing else.

        masks: For some of them, bools of the same shape. Only the true elements are replaced.
        """
        self._edit(variables, masks or {}, {}, None, timeout)

    def _edit(
        self,
        variables: Mapping[str, Any],
        masks: Mapping[str, Any],
        extras: Mapping[str, Any],
        only_at: Bookmark | None,
        timeout: float | None = None,
    ) -> bool:
        bools = {
            name: as_array(f"the mask of {name!r}", mask, np.dtype(bool))
            for name, mask in flatten("masks", masks).items()
        }
        values = self._layout.variables(variables)
        return bool(self._native.edit(values, bools, extras, only_at, _check.timeout(timeout)))

    def gradient_buffers(self, names: Iterable[Name] | None = None) -> Tree:
        """New arrays of zeros, for each variable but the buffers, or for those in `names`.

        Gradients that are computed into them, or into any contiguous view of them, reach a server
        on this host with no copy. They can be used again as soon as a push has returned. A forked
        child may see what its parent writes to them later, but never the reverse.
        """
        buffers: Tree = self._native.gradient_buffers(
            self._layout.nesting, self._layout.select(names)
        )
        return buffers

    def skip(self, local_step: int, *, timeout: float | None = None) -> Verdict:
        """Counts towards this step's quorum, and adds nothing."""
        step = _check.integer("local_step", local_step)
        return Verdict(**self._native.skip(step, _check.timeout(timeout)))

    def leave(self, *, timeout: float | None = None) -> None:
        """Gives up the lease, so that no step waits for this worker until it pushes again."""
        self._native.leave(_check.timeout(timeout))

    def claim(self, key: str, *, timeout: float | None = None) -> bool:
        """True for the first caller with this key, and for no other until a rollback undoes it."""
        return bool(self._native.claim(_check.text("key", key), _check.timeout(timeout)))

    @contextlib.contextmanager
    def task(self, key: str, *, wait: bool = True, timeout: float | None = None) -> Iterator[bool]:
        """`with model.task("eval 3") as mine:` gives True to one worker: what "rank 0" was for.

        The task is done when that worker's block ends. If it dies or raises, another gets True.

        wait: While another has the task, waits to take over, for `max_idle` at most. No step waits
            for this worker meanwhile.
        """
        with Task(self, key, wait, timeout, lambda: None) as task:
            yield task.is_won

    def claim_part(
        self, key: str, parts: int, finished: Iterable[int] = (), *, timeout: float | None = None
    ) -> PartClaim:
        """Asks for one of the `parts` of the work named `key`, and reports `finished` ones.

        The unfinished parts of a worker that dies or closes are given out again.
        """
        return PartClaim(**self._native.claim_part(*_encode_parts(key, parts, finished, timeout)))

    def finish_parts(
        self, key: str, parts: int, finished: Iterable[int], *, timeout: float | None = None
    ) -> None:
        """Reports parts as done, and asks for none."""
        self._native.finish_parts(*_encode_parts(key, parts, finished, timeout))

    def set_hyperparameters(
        self, *, group: str = "", timeout: float | None = None, **values: Any
    ) -> None:
        """Changes the model's own values, or those of a group or a table, from this step on."""
        self._native.set_hyperparameters(
            encode_hyperparameters("hyperparameters", values),
            _check.text("group", group),
            _check.timeout(timeout),
        )

    def reconfigure(self, *, timeout: float | None = None, **settings: Unpack[Settings]) -> None:
        """Changes the named gradpool.Settings, at once."""
        self._native.reconfigure(encode_settings(settings), _check.timeout(timeout))

    def take(self, timeout: float | None = None) -> StepGradient:
        """For a model with no optimizer: waits for the quorum, and returns the step's gradient.

        It is the same one until `assign` publishes the next step.
        """
        fields = self._native.take(_check.timeout(timeout))
        gradients = fields["gradients"].items()
        fields["gradients"] = self._layout.nesting.nest(
            {name: to_slices(g) if isinstance(g, tuple) else g for name, g in gradients}
        )
        return StepGradient(**fields)

    def take_async(self, timeout: float | None = None) -> Future[StepGradient]:
        """`take` in the background."""
        return Future(lambda: self.take(timeout))

    def assign(self, variables: Mapping[str, Any], *, timeout: float | None = None) -> int:
        """For a model with no optimizer: publishes these values, and returns the new step."""
        return int(self._native.assign(self._layout.variables(variables), _check.timeout(timeout)))

    def state_dict(self, *, timeout: float | None = None) -> dict[str, Any]:
        """All that the model has learned, as plain dicts, numbers and arrays.

        The keys are "step", "variables", "optimizer_state" (by variable, under PyTorch's names),
        "tables" (the "ids", "values" and "state" of each) and "hyperparameters", and if it has any,
        "data" (the ledger), "claims" and "extras".
        """
        state: dict[str, Any] = self._native.state_dict(_check.timeout(timeout))
        state["variables"] = self._layout.nesting.nest(state["variables"])
        return state

    def load_state_dict(self, state: Mapping[str, Any], *, timeout: float | None = None) -> None:
        """Replaces what the model has learned. Every worker's pushes are stale until it pulls.

        It needs every variable. Optimizer state that is left out starts afresh, and the step at
        0; tables and hyperparameters that are left out stay. So do the ledger and the claims,
        unless the step goes back.
        """
        encoded = encode_state(state, self._layout)
        self._row_writes += 1
        self._native.load_state_dict(encoded, _check.timeout(timeout))

    def checkpoint(self, tag: str | None = None, *, timeout: float | None = None) -> int:
        """As Client.checkpoint. Returns the step of this model that has been saved."""
        return int(self._native.checkpoint(_check.tag(tag), _check.timeout(timeout)))

    def checkpoint_async(
        self, tag: str | None = None, *, timeout: float | None = None
    ) -> Future[int]:
        """`checkpoint` in the background."""
        return Future(lambda: self.checkpoint(tag, timeout=timeout))

    def info(self, *, timeout: float | None = None) -> ModelInfo:
        """Its step, settings and workers, and what the current step is waiting for."""
        return model_info(self._native.info(_check.timeout(timeout)))


def _encode_parts(key: Any, parts: Any, finished: Any, timeout: Any) -> tuple[object, ...]:
    return (
        _check.text("key", key),
        _check.integer("parts", parts),
        _check.each("finished", finished, _check.integer),
        _check.timeout(timeout),
    )
