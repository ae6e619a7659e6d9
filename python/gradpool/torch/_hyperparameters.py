"""Keeping an optimizer's parameter groups and the job's hyperparameters the same."""

import math
from collections.abc import Collection, Iterable
from functools import partial
from typing import Any, TypeAlias

import torch

from gradpool._errors import warn
from gradpool._optimizers import Optimizer
from gradpool._results import ByGroup
from gradpool.torch._groups import hyperparameters_of
from gradpool.torch._scheduler import Adoptions

# A group, and the name of one of its values.
Key: TypeAlias = tuple[str, str]
Values: TypeAlias = dict[Key, float]


def _flatten(values: ByGroup) -> Values:
    return {(group, name): value for group, own in values.items() for name, value in own.items()}


def from_server(stored: ByGroup) -> Values:
    """A group on the server has its model's values, but for those that it overrides."""
    return _flatten({group: {**stored.get("", {}), **own} for group, own in stored.items()})


def by_group(values: Values) -> ByGroup:
    nested: ByGroup = {}
    for (group, name), value in values.items():
        nested.setdefault(group, {})[name] = value
    return nested


def _assign(group: dict[str, Any], name: str, value: float) -> None:
    if name in ("beta1", "beta2"):
        first, second = group["betas"]
        group["betas"] = (value, second) if name == "beta1" else (first, value)
    elif isinstance(group[name], torch.Tensor):
        group[name] = torch.full_like(group[name], value)
    else:
        group[name] = bool(value) if isinstance(group[name], bool) else value


class Hyperparameters:
    """A value that the script has changed is an *edit*, until the job has it. Any other is the
    job's, or an attached scheduler's, which goes on from the job's.
    """

    def __init__(self, kind: type[Optimizer], param_groups: list[dict[str, Any]]) -> None:
        self._kind = kind
        self._groups = param_groups
        self._settled = self._values()  # The groups, less the edits.
        self._jobs: Values = {}  # As last heard.
        self._sent_at: dict[Key, int] = {}  # The step of each edit that a rollback would lose.
        self._told_of_conflict = False
        self.was_overruled = False  # Whether a rate in the groups has been replaced by the job's.

    def values(self) -> ByGroup:
        return hyperparameters_of(self._kind, self._groups)

    def _values(self) -> Values:
        return _flatten(self.values())

    def starting_values(self) -> ByGroup:
        """A scheduler that was made before the optimizer was wrapped has changed the rates."""
        groups = [{**group, "lr": group.get("initial_lr", group["lr"])} for group in self._groups]
        return hyperparameters_of(self._kind, groups)

    def edits(self) -> Values:
        return {key: value for key, value in self._values().items() if value != self._settled[key]}

    def scheduled(self, names: Collection[str]) -> Values:
        return {key: value for key, value in self._settled.items() if key[1] in names}

    def settle(self, still_edits: Iterable[Key] = ()) -> None:
        """The groups' values are no edits, but for these."""
        self._settled = self._values() | dict.fromkeys(still_edits, math.nan)

    def mark_sent(self, sent: Values, step: int) -> None:
        self._settled |= sent
        self._sent_at |= dict.fromkeys(sent, step)

    def discard_edits(self) -> None:
        edits = self.edits()
        for param_group, (group, values) in zip(self._groups, self.values().items(), strict=True):
            for name in values:
                if (group, name) in edits:
                    _assign(param_group, name, self._jobs[group, name])
        self.settle()

    def keep_starting_rates(self, jobs: Values) -> None:
        """A scheduler that is made later must start where the job's did."""
        for param_group, (group, values) in zip(self._groups, self.values().items(), strict=True):
            if values["lr"] != jobs[group, "lr"]:
                param_group.setdefault("initial_lr", param_group["lr"])

    def mark_loaded(self) -> None:
        self.settle()
        self._sent_at, self.was_overruled = {}, False

    def join(self, step: int) -> None:
        """At step 0, what a scheduler has already done to the rates is this worker's to send."""
        starting = _flatten(self.starting_values())
        self._jobs = starting
        if step == 0:
            self._settled = starting

    def go_back(self, step: int, jobs: Values, edits: Values, scheduled: Collection[str]) -> None:
        """Adds to `edits` those of this worker's that the job has lost by going back to `step`."""
        self._jobs, values = jobs, self._values()
        for key, sent_at in self._sent_at.items():
            if sent_at >= step and key[1] not in scheduled:
                edits[key] = values[key]

    def hear(
        self, jobs: Values, set_at: ByGroup, edits: Values, scheduled: Collection[str]
    ) -> Adoptions:
        """Puts the job's values in the groups, and takes out of `edits` those that they overrule.

        Those that are `scheduled` are returned instead, since each belongs to a step.
        """
        adoptions: Adoptions = {}
        before, self._jobs = self._jobs, jobs
        for param_group, (group, values) in zip(self._groups, self.values().items(), strict=True):
            for name, own in values.items():
                key, theirs = (group, name), jobs[group, name]
                if key in edits and (name in scheduled or theirs == before.get(key)):
                    continue
                if edits.pop(key, theirs) != theirs:
                    self.warn_of_conflict(key, own, theirs)
                if (step := set_at.get(group, {}).get(name)) is not None:
                    adoption = partial(_assign, param_group, name, theirs)
                    adoptions.setdefault(int(step), {})[name, group] = adoption
                if name not in scheduled and own != theirs:
                    self.was_overruled |= name == "lr"
                    self._sent_at.pop(key, None)
                    _assign(param_group, name, theirs)
        return adoptions

    def check_kept(self, sent: Values, jobs: Values) -> None:
        for key, value in sent.items():
            if value != jobs[key]:
                self.warn_of_conflict(key, value, jobs[key])

    def warn_of_conflict(self, key: Key, own: float, theirs: float) -> None:
        if not self._told_of_conflict:
            self._told_of_conflict = True
            warn(
                f"this worker set {key[1]} of {key[0] or 'param_groups[0]'} to {own:g}, but "
                f"another had set it to {theirs:g}, which holds for all"
            )

    def write(
        self, param_groups: list[dict[str, Any]], jobs: Values, scheduled: Collection[str]
    ) -> None:
        """Puts the job's values in a copy of the groups, but for edits and what is scheduled."""
        edits = self.edits()
        for param_group, (group, values) in zip(param_groups, self.values().items(), strict=True):
            for name, value in values.items():
                is_own = name in scheduled or (group, name) in edits
                if not is_own and jobs[group, name] != value:
                    _assign(param_group, name, jobs[group, name])
