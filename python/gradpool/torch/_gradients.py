"""An optimizer's gradients, and the result that they go with if the weights have moved on.

That is noted on the gradients themselves, so that it is gone once they have been set to None.
"""

import itertools
from collections.abc import Iterator

import torch

from gradpool._results import Bookmark
from gradpool.torch._devices import download
from gradpool.torch._groups import ParamGroups
from gradpool.torch._sharded import local

_COMPUTED_AT = "_gradpool_computed_at"
_PUSHED = "_gradpool_pushed_version"
_NONZERO = "_gradpool_nonzero_version"


def of(param_groups: ParamGroups) -> list[torch.Tensor]:
    """Of those that are sharded, this rank's parts."""
    gradients = [parameter.grad for group in param_groups for parameter in group["params"]]
    return [g if type(g) is torch.Tensor else local(g) for g in gradients if g is not None]


def has_unpushed(param_groups: ParamGroups) -> bool:
    """Whether any has been neither pushed nor zeroed since it was computed."""
    return any_nonzero(_changed_since_push(param_groups))


def _changed_since_push(param_groups: ParamGroups) -> list[torch.Tensor]:
    return [g for g in of(param_groups) if vars(g).get(_PUSHED) != g._version]


def any_nonzero(gradients: list[torch.Tensor]) -> bool:
    return any(_are_nonzero(gradients[:1])) or any(_are_nonzero(gradients[1:]))


def _are_nonzero(gradients: list[torch.Tensor]) -> Iterator[bool]:
    """In order. Off the CPU they are all looked at before one wait."""

    def look(gradient: torch.Tensor) -> torch.Tensor:
        return (gradient._values() if gradient.is_sparse else gradient).any()

    away = download({str(at): look(g) for at, g in enumerate(gradients) if not g.is_cpu})
    for at, gradient in enumerate(gradients):
        is_noted = vars(gradient).get(_NONZERO) == gradient._version
        yield is_noted or bool(look(gradient) if gradient.is_cpu else away[str(at)])


def note_nonzero(param_groups: ParamGroups, is_nonzero: bool) -> None:
    """Whether another rank's parts of them are, whatever this rank's are."""
    for gradient in of(param_groups):
        vars(gradient)[_NONZERO] = gradient._version if is_nonzero else None


def signature(param_groups: ParamGroups) -> list[tuple[int, int]]:
    """Every backward pass changes it."""
    return [(id(gradient), gradient._version) for gradient in of(param_groups)]


def note_result(param_groups: ParamGroups, old: Bookmark) -> None:
    """The weights have just left `old`."""
    changed = _changed_since_push(param_groups)
    for gradient in itertools.compress(changed, _are_nonzero(changed)):
        vars(gradient).setdefault(_COMPUTED_AT, old)


def forget_result(param_groups: ParamGroups) -> None:
    for gradient in of(param_groups):
        vars(gradient).pop(_COMPUTED_AT, None)


def _oldest(notes: list[Bookmark], current: Bookmark) -> Bookmark:
    """With the current revision, for the news that this worker has had is not old."""
    if not notes:
        return current
    incarnation, step, _ = min(notes, key=lambda note: (note[0] == current[0], note[1]))
    return incarnation, step, current[2]


def computed_at(param_groups: ParamGroups, current: Bookmark) -> Bookmark:
    notes = [vars(gradient).get(_COMPUTED_AT) for gradient in of(param_groups)]
    return _oldest([note for note in notes if note], current)


def mark_pushed(param_groups: ParamGroups, current: Bookmark) -> Bookmark:
    """Returns what computed_at did."""
    found = []
    for gradient in of(param_groups):
        notes = vars(gradient)
        notes[_PUSHED] = gradient._version
        if _COMPUTED_AT in notes:
            found.append(notes.pop(_COMPUTED_AT))
    return _oldest(found, current)
