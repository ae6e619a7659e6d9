"""Keeping an optimizer's parameter groups and the server's hyperparameters in step."""

import math
from collections.abc import Collection
from typing import Any

import torch

from gradpool._errors import warn
from gradpool._optimizers import Optimizer
from gradpool.torch._groups import ByGroup, hyperparameters_of


def _assign(group: dict[str, Any], name: str, value: float) -> None:
    if name in ("beta1", "beta2"):
        first, second = group["betas"]
        group["betas"] = (value, second) if name == "beta1" else (first, value)
    elif isinstance(group[name], torch.Tensor):
        group[name] = torch.full_like(group[name], value)
    else:
        group[name] = bool(value) if isinstance(group[name], bool) else value


class Hyperparameters:
    """A value is this worker's to send if it was changed here or is `scheduled`.

    Any other is the server's: sending it would undo a change that was made from outside.
    """

    def __init__(self, kind: type[Optimizer], param_groups: list[dict[str, Any]]) -> None:
        self._kind = kind
        self._groups = param_groups
        self._agreed = self.values()
        self._replaced: ByGroup = {}  # The values that this worker had before it joined.
        self._edited_at: dict[tuple[str, str], int] = {}  # The step with which a change was sent.

    def values(self) -> ByGroup:
        return hyperparameters_of(self._kind, self._groups)

    def outgoing(self, scheduled: Collection[str]) -> ByGroup:
        return _without_empty(
            {
                group: {
                    name: value
                    for name, value in values.items()
                    if name in scheduled or value != self._agreed[group][name]
                }
                for group, values in self.values().items()
            }
        )

    def mark_sent(self, sent: ByGroup, step: int) -> None:
        for group, values in sent.items():
            self._agreed[group].update(values)
            self._edited_at.update({(group, name): step for name in values})

    def resend_since(self, step: int) -> None:
        """The job has gone back to `step`, and so has lost the changes that were sent since."""
        for (group, name), sent_at in self._edited_at.items():
            if sent_at >= step:
                self._agreed[group][name] = math.nan

    def mark_loaded(self) -> None:
        """The groups' values are no edit of this worker's, and replace those it started with."""
        self._agreed, self._replaced, self._edited_at = self.values(), {}, {}

    def write(
        self, param_groups: list[dict[str, Any]], stored: ByGroup, scheduled: Collection[str]
    ) -> ByGroup:
        """Puts the values that are the server's in these groups, and returns those they replace."""
        outgoing = self.outgoing(scheduled)
        replaced: ByGroup = {}
        for param_group, (group, values) in zip(param_groups, self.values().items(), strict=True):
            for name, value in values.items():
                if name not in outgoing.get(group, {}) and stored[group][name] != value:
                    replaced.setdefault(group, {})[name] = value
                    _assign(param_group, name, stored[group][name])
        return replaced

    def receive(self, stored: ByGroup) -> ByGroup:
        """For a worker with no change of its own to send."""
        replaced = self.write(self._groups, stored, ())
        self._agreed = self.values()
        return replaced

    def join(self, stored: ByGroup) -> None:
        rates = [group["lr"] for group in self._groups]
        self._replaced = self.receive(stored)
        if any("lr" in values for values in self._replaced.values()):
            # A scheduler that is made later must not start from the rate that the job has reached.
            for group, rate in zip(self._groups, rates, strict=True):
                group.setdefault("initial_lr", rate)

    def warn_if_replaced(self, scheduled: Collection[str]) -> None:
        """Once, and not before a step, by when a scheduler or a load may have settled it."""
        if not self._replaced:
            return
        replaced, self._replaced = self._replaced, {}
        if lost := _without_empty(
            {
                group: {name: value for name, value in values.items() if name not in scheduled}
                for group, values in replaced.items()
            }
        ):
            warn(f"this optimizer joined with the hyperparameters {lost}; the job's replaced them")


def _without_empty(values: ByGroup) -> ByGroup:
    return {group: own for group, own in values.items() if own}
