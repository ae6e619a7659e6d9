"""What the attached schedulers of a DistributedOptimizer count."""

from collections.abc import Mapping
from typing import TypeAlias

from gradpool._results import Snapshot

# By dataset, the fields of a gradpool.EpochCount.
Counts: TypeAlias = Mapping[str, tuple[int, ...]]


class Clock:
    """Gives each step a *position*. Here that is the step itself; a front end counts batches."""

    def position_of(self, step: int, counts: Counts) -> int:
        """Of a state that need not be the job's."""
        return step

    def hear(self, step: int, counts: Counts, result: Snapshot | None = None) -> None:
        """Of a step that the job has reached."""

    def position_at(self, step: int) -> int | None:
        """Known at least for the step that was last heard of."""
        return step

    def in_positions(self, counts: Counts) -> Counts:
        """With the position at which the latest epoch was finished, in place of the step."""
        return counts
