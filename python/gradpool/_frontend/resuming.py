"""From a checkpoint that a framework has loaded into its own objects, to the job's state."""

from dataclasses import dataclass
from typing import Any

import torch

from gradpool._frontend.members import Member
from gradpool._frontend.order import Sampled, Striped
from gradpool._frontend.progress import DATA
from gradpool._frontend.stand_ins import PooledOptimizer
from gradpool._loader import encode_dataset
from gradpool.torch import _state


@dataclass(frozen=True)
class Resumed:
    """Where a checkpoint is, by the framework's count. A ledger in it goes before this."""

    steps: int
    batches: int  # Over all epochs.


def _is_frozen(value: Any) -> bool:
    return isinstance(value, torch.nn.Parameter) and not value.requires_grad


class Loaded:
    """Keeps the weights and the optimizers' states, since joining gives the net the job's."""

    def __init__(
        self, net: torch.nn.Module, optimizers: list[PooledOptimizer], at: Resumed, has_base: bool
    ) -> None:
        """`has_base` says that the frozen parameters are no part of the job."""
        self._net, self._at = net, at
        self._weights = {
            key: value.detach().to("cpu", copy=True) if torch.is_tensor(value) else value
            for key, value in net.state_dict(keep_vars=True).items()
            if not (has_base and _is_frozen(value))
        }
        self._states = [optimizer.optimizer.state_dict() for optimizer in optimizers]
        self._extras = {"data": {}, **(optimizers[0].loaded_extras or {})}
        for optimizer in optimizers:
            optimizer.optimizer.state.clear()

    def send(self, member: Member, order: Sampled | Striped | None) -> tuple[int, int]:
        """Returns the checkpoint's position, and its epoch. If others train, theirs stays."""
        extras, at, progress = self._extras, self._at, member.progress
        saved = extras["data"].get(DATA)
        if order and not (saved and encode_dataset(saved["dataset"]) == order.dataset):
            ledger = {**order.ledger_after(at.batches), "finished_at": 0}
            extras |= {"data": {DATA: ledger}, "step": at.steps}
        step = extras.get("step", at.steps) if progress.plan.is_by_epochs else at.steps
        self._net.load_state_dict(self._weights, strict=False)
        member.load(self._states, step, extras)
        counts = _state.counts_in(extras["data"])
        return progress.position_of(step, counts), counts[DATA].finished if DATA in counts else 0
