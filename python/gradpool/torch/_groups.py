"""From a PyTorch optimizer's kind and parameter groups to the server's."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any, TypeAlias

import torch

from gradpool import _optimizers
from gradpool._described import Adam, AdamW
from gradpool._errors import InvalidArgumentError
from gradpool._optimizers import LACKING, Optimizer, encode_hyperparameters
from gradpool._results import ByGroup
from gradpool._spec import Group

ParamGroups: TypeAlias = Sequence[Mapping[str, Any]]

# Where the classes are from whose `step` the server's optimizers of the same names match.
_MODULES = ("torch.optim.", "gradpool.torch._lion")


def _defines_step(kind: type) -> bool:
    """PyTorch puts a profiling wrapper of the inherited `step` on every class that it meets."""
    step = getattr(vars(kind).get("step"), "__module__", "torch.optim.")
    return not step.startswith(_MODULES)


def kind_of(optimizer: torch.optim.Optimizer) -> type[Optimizer]:
    """The server's counterpart. A subclass with a `step` of its own has none."""
    own_step = any(_defines_step(base) for base in type(optimizer).__mro__)
    kinds = _optimizers.kinds()
    bases = (base for base in type(optimizer).__mro__ if base.__module__.startswith(_MODULES))
    kind = next((kinds[base.__name__] for base in bases if base.__name__ in kinds), None)
    if kind is None or own_step:
        raise InvalidArgumentError(
            f"the server has no optimizer like {type(optimizer).__name__}; it has torch.optim's "
            + ", ".join(name for name in kinds if hasattr(torch.optim, name))
            + ", and gradpool.torch.Lion. A gradpool.torch.LocalOptimizer takes any optimizer"
        )
    if kind is Adam and optimizer.param_groups[0].get("decoupled_weight_decay"):
        return AdamW
    return kind


def _group_name(index: int) -> str:
    """The first group's values are the model's own."""
    return f"param_groups[{index}]" if index else ""


@functools.cache
def _arguments_of(kind: type[Optimizer]) -> list[str]:
    return [field.name for field in fields(kind) if not field.kw_only]


def _values_of(kind: type[Optimizer], group: Mapping[str, Any]) -> dict[str, float]:
    names = [name for name in _arguments_of(kind) if name in group]
    for option in LACKING:
        if group.get(option):
            raise InvalidArgumentError(
                f"the server's {kind.__name__} has no {option}; it has {', '.join(names)}"
            )
    decoupled = kind is AdamW
    differs = group.get("decoupled_weight_decay", decoupled) != decoupled
    if differs and group.get("weight_decay") and "decoupled_weight_decay" not in names:
        raise InvalidArgumentError(
            f"the server's optimizer is {kind.__name__}, so decoupled_weight_decay must be "
            f"{decoupled} in every group"
        )
    return encode_hyperparameters("param_groups", {name: group[name] for name in names})


def hyperparameters_of(kind: type[Optimizer], param_groups: ParamGroups) -> ByGroup:
    """Refuses an option that the server lacks."""
    return {_group_name(i): _values_of(kind, group) for i, group in enumerate(param_groups)}


def define(
    kind: type[Optimizer], values: ByGroup, members: Sequence[Sequence[str]]
) -> tuple[Optimizer, dict[str, Group]]:
    """The optimizer and groups of a model in which the i-th parameter group has members[i]."""
    own: dict[str, Any] = dict(values[""])
    if "beta1" in own:
        own["betas"] = (own.pop("beta1"), own.pop("beta2"))
    groups = {
        _group_name(i): Group(names, **values[_group_name(i)])
        for i, names in enumerate(members)
        if i
    }
    return kind(**own), groups
