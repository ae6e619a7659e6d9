"""How far a job is, in the steps that it was planned with."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from gradpool._results import EpochCount, Snapshot
from gradpool.torch._clock import Clock, Counts

DATA = "data"  # The ledger's name for the training set.
# A metric of each push. It tells a worker that has missed a step where the job was before it.
POSITION = "gradpool.position"
_STEPS_KEPT = 8


@dataclass(frozen=True)
class Plan:
    """What the framework sizes its schedule by."""

    workers: int
    window: int  # Batches that each worker accumulates for a step.
    batches: int | None  # In an epoch, if that is known.
    is_by_epochs: bool  # Whether the job ends with its data, and not after a number of steps.

    @property
    def step_batches(self) -> int:
        return self.workers * self.window

    @property
    def epoch_steps(self) -> int:
        return -(-(self.batches or 0) // self.step_batches)

    def steps_for(self, trained: int) -> int:
        """Needs `batches`."""
        epochs, rest = divmod(trained, self.batches or 1)
        return epochs * self.epoch_steps + rest // self.step_batches

    def batches_for(self, steps: int) -> int:
        if self.batches is None:
            return steps * self.step_batches
        epochs, rest = divmod(steps, self.epoch_steps)
        return epochs * self.batches + rest * self.step_batches


class Summary(NamedTuple):
    """Of one step, over all its workers."""

    metrics: Mapping[str, float]
    weight: float
    grad_norm: float


class Progress(Clock):
    """With fewer workers than planned an epoch has more steps, and with more it has fewer.

    A schedule that counted those would end too soon or never. So the position of a job that goes by
    epochs is the number of planned steps that its trained batches make.
    """

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.counts: Counts = {}  # As last heard.
        self.unread: deque[Summary] = deque(maxlen=_STEPS_KEPT)  # Of the steps heard of.
        self.pushes_in_step = 0
        self.step_windows = 1  # More if the script accumulates by hand.
        self._heard_at = 0
        self._positions: dict[int, int] = {}  # By step.
        self.counts_batches = plan.is_by_epochs and plan.batches is not None

    def _planned_steps(self, counts: Counts) -> int:
        count = EpochCount(*counts.get(DATA, (0, 0, 0, 0)))
        begun = count.finished + count.unfinished
        return self.plan.steps_for(begun * (self.plan.batches or 0) - count.lacking)

    def position_of(self, step: int, counts: Counts) -> int:
        return self._planned_steps(counts) if self.counts_batches else step

    def hear(self, step: int, counts: Counts, result: Snapshot | None = None) -> None:
        is_new, self.counts, self._heard_at = step != self._heard_at, counts, step
        self._positions = {s: p for s, p in self._positions.items() if abs(s - step) < _STEPS_KEPT}
        self._positions[step] = self.position_of(step, counts)
        if result is None or POSITION not in result.metrics:
            return
        self._positions[step - 1] = round(result.metrics[POSITION])
        self.pushes_in_step = result.count
        if is_new:
            self.unread.append(Summary(result.metrics, result.weight, result.grad_norm))

    def position_at(self, step: int) -> int | None:
        return self._positions.get(step) if self.counts_batches else step

    def in_positions(self, counts: Counts) -> Counts:
        if not self.counts_batches or DATA not in counts:
            return counts
        finished = counts[DATA][0]
        return {DATA: (finished, finished * self.plan.epoch_steps)}

    @property
    def epochs(self) -> int:
        """That are finished."""
        return self.counts.get(DATA, (0,))[0]

    def steps_in_epoch(self, step: int, may_end: bool = False) -> int:
        """Local steps are heard of only now and then, so `step` may be later than the last.

        The answer is then a guess, which reaches the epoch's end only if it `may_end`.
        """
        if self.plan.batches is None:
            return max(0, step - self.counts.get(DATA, (0, 0))[1])
        steps = self._planned_steps(self.counts) + (step - self._heard_at) * self.step_windows
        most = self.plan.epoch_steps - (0 if may_end else 1)
        return max(0, min(steps - self.epochs * self.plan.epoch_steps, most))

    def position(self, step: int, may_end: bool = False) -> int:
        if not self.counts_batches:
            return step
        if (known := self._positions.get(step)) is not None:
            return known
        return self.epochs * self.plan.epoch_steps + self.steps_in_epoch(step, may_end)
