"""What a framework holds in place of the user's optimizer and scheduler."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import TYPE_CHECKING, Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from gradpool._errors import InvalidArgumentError, error_for
from gradpool.torch import _state
from gradpool.torch._scheduler import Every, position_of
from gradpool.torch._worker import Worker

if TYPE_CHECKING:
    from gradpool._frontend.pool import Pool


class PooledOptimizer(torch.optim.Optimizer):
    """To a GradScaler it is a plain optimizer, so the framework unscales as it always does."""

    @staticmethod
    def check(optimizer: torch.optim.Optimizer) -> None:
        if isinstance(optimizer, Worker):
            raise InvalidArgumentError(
                f"give the framework the plain optimizer, and not a {type(optimizer).__name__}: "
                "the front end wraps it"
            )

    def __init__(self, optimizer: torch.optim.Optimizer, pool: "Pool") -> None:
        self.check(optimizer)
        super().__init__([{"params": []}], optimizer.defaults)
        self.optimizer, self._pool = optimizer, pool
        self.param_groups, self.state = optimizer.param_groups, optimizer.state
        # Of a state that was loaded before the worker joined: what PyTorch's load would drop.
        self.loaded_extras: dict[str, Any] | None = None

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        return self._pool.step(self, closure)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._pool.zero_grad(self, set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if hasattr(self, "optimizer"):
            self.optimizer.add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        """In PyTorch's format, with the job's own under the key "gradpool"."""
        if not self._pool.has_joined:
            return self.optimizer.state_dict()
        return self._pool.state_of(self)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        _state.load_in_place(self.optimizer, state_dict)
        self.state = self.optimizer.state
        self.loaded_extras = state_dict.get(_state.EXTRAS)


def follows_steps(scheduler: Any) -> bool:
    """Any other scheduler is left to the framework."""
    return isinstance(scheduler, LRScheduler) and not isinstance(scheduler, ReduceLROnPlateau)


@dataclass
class Tally:
    """What this worker's own loop has done."""

    steps: int = 0  # Of an optimizer.
    skips: int = 0  # Those with nothing to learn from.
    windows: int = 0
    passes: int = 0


class Schedule:
    """A scheduler that the job moves. It is replayed from how it was made, whatever is loaded."""

    def __init__(self, scheduler: LRScheduler, every: Every | None, rate: Fraction | int = 1):
        """With no `every`, the script's first call of `step` tells."""
        self.scheduler, self.every, self.rate = scheduler, every, rate
        self.is_attached = False
        self.is_stepped_by_script = every is None
        self.calls = 0  # Of `step`, by the script.
        self._origin = copy.deepcopy(scheduler.state_dict())

    @property
    def position(self) -> int:
        return position_of(self.scheduler)

    def rewind(self) -> None:
        self.scheduler.load_state_dict(copy.deepcopy(self._origin))

    def check_calls(self, tally: Tally) -> None:
        """The job keeps to the pace of the first call, so the script must too."""
        if not self.is_stepped_by_script or self.every is None:
            return
        if self.every == "epoch":
            due, slack = tally.passes, 0
        else:  # A pass may end in mid-window, and a script may leave out a step that overflowed.
            due, slack = tally.windows // self.every, 1 + tally.passes + tally.skips
        if abs(self.calls - due) > slack:
            pace = "epoch" if self.every == "epoch" else f"{self.every} batches or accumulations"
            raise error_for(
                "FAILED_PRECONDITION",
                f"the job moves this scheduler once for every {pace}, as the script first did, but "
                f"the script has called its step {self.calls} times and not {due}. Call it at a "
                "steady pace, and put any condition into the schedule, as with SequentialLR",
            )
