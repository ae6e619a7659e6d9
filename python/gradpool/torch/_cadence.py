"""Whether a script's calls of scheduler.step() agree with the unit that it was attached with."""

from typing import Literal, NamedTuple, NoReturn

from gradpool._errors import error_for

# Fewer may be a script that catches its scheduler up by hand.
_MOST_STEPS_WITH_EXTRA_CALLS = 2


class Moment(NamedTuple):
    """What one worker has done so far."""

    steps: int = 0  # Calls of the optimizer's `step` or `skip`.
    accepted: int = 0  # Those in which its gradient counted.
    passes: int = 0  # Of an ElasticLoader.


class Cadence:
    """One scheduler's. A script that never calls `step` contradicts nothing."""

    def __init__(self, every: int | Literal["epoch"], now: Moment) -> None:
        self._every = every
        self._last = now
        self._last_position: int | None = None
        self._has_extra_call = False  # Since the optimizer last stepped.
        self._steps_with_extra_calls = 0  # In a row.

    def check(self, now: Moment, position: int) -> None:
        """For each call."""
        last, self._last = self._last, now
        has_stayed, self._last_position = position == self._last_position, position
        accepted = now.accepted - last.accepted
        if self._every == 1 and accepted > 1:
            self._refuse(
                f"is attached to move at every step, but was called after {accepted} of them. If "
                'it counts epochs, use attach(scheduler, every="epoch"); or give every= a number '
                "of steps"
            )
        if self._every == "epoch" and now.steps and not now.passes:
            self._refuse(
                'is attached with every="epoch", but only an ElasticLoader counts epochs. Use one, '
                "or give every= the number of steps in an epoch"
            )
        if self._every != 1 and accepted == 1 and has_stayed and now.passes == last.passes:
            self._refuse(
                f"is attached with every={self._every!r}, but is called at every step. If it "
                "counts steps, use attach(scheduler) with no every="
            )
        if self._every == 1 and now.steps:
            self._count_extra_calls(now.steps == last.steps)

    def _count_extra_calls(self, is_extra: bool) -> None:
        if is_extra and not self._has_extra_call:
            self._steps_with_extra_calls += 1
        elif not is_extra and not self._has_extra_call:
            self._steps_with_extra_calls = 0
        self._has_extra_call = is_extra
        if self._steps_with_extra_calls > _MOST_STEPS_WITH_EXTRA_CALLS:
            self._refuse(
                "is attached to move once in each step, but is called more often. Size its "
                "schedule in the optimizer's steps, and call it once for each, or not at all"
            )

    @staticmethod
    def _refuse(why: str) -> NoReturn:
        raise error_for("FAILED_PRECONDITION", f"this scheduler {why}")
