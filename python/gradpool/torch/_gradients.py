"""An optimizer's gradients, and the step at which they were computed if the weights have moved on.

That step is noted on the gradients themselves, so that it is gone once they have been set to None.
"""

import torch

from gradpool.torch._groups import ParamGroups

_STEP = "_gradpool_step"
_PUSHED = "_gradpool_pushed_version"


def of(param_groups: ParamGroups) -> list[torch.Tensor]:
    gradients = (parameter.grad for group in param_groups for parameter in group["params"])
    return [gradient for gradient in gradients if gradient is not None]


def unpushed(param_groups: ParamGroups) -> list[torch.Tensor]:
    """Those that have been neither pushed nor zeroed since they were computed."""
    return [
        gradient
        for gradient in of(param_groups)
        if vars(gradient).get(_PUSHED) != gradient._version
        and (gradient._values() if gradient.is_sparse else gradient).any()
    ]


def note_step(param_groups: ParamGroups, step: int) -> None:
    """The weights have just left `step`."""
    for gradient in unpushed(param_groups):
        vars(gradient).setdefault(_STEP, step)


def forget_step(param_groups: ParamGroups) -> None:
    for gradient in of(param_groups):
        vars(gradient).pop(_STEP, None)


def take_step(param_groups: ParamGroups, current: int) -> int:
    """Marks the gradients as pushed, and returns the step to push them under."""
    steps = []
    for gradient in of(param_groups):
        notes = vars(gradient)
        notes[_PUSHED] = gradient._version
        if _STEP in notes:
            steps.append(notes.pop(_STEP))
    return int(min(steps, default=current))
