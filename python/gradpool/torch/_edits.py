"""Sending what a script has changed in its parameters, without undoing anyone's step."""

from collections.abc import Mapping

from gradpool._arrays import Array
from gradpool._errors import warn
from gradpool._model import Model
from gradpool._results import Bookmark
from gradpool.torch._replica import Replica
from gradpool.torch._slot import differing


def was_changed(changed: Mapping[str, object]) -> str:
    return f"{next(iter(changed))!r} was changed on this worker after the optimizer was wrapped"


def warn_of_loss(changed: Mapping[str, object], why: str) -> None:
    warn(
        f"{was_changed(changed)}, but {why}, so the server's weights replace it. "
        "optimizer.publish() would have made it the whole job's"
    )


def offer(model: Model, replica: Replica, changed: Mapping[str, Array], held: Bookmark) -> None:
    """If the job has moved on from `held`, only elements that it has left alone are replaced."""
    masks = replica.masks(changed)
    if model._edit(changed, masks, {}, held):
        return
    current = model._pull(list(changed), held).variables
    moved = replica.moved(current)
    lost = {
        name: value
        for name, value in changed.items()
        if (masks[name] & moved[name] & differing(value, current[name])).any()
    }
    masks = {name: kept for name in changed if (kept := masks[name] & ~moved[name]).any()}
    if masks:
        model._edit({name: changed[name] for name in masks}, masks, {}, None)
    if lost:
        warn_of_loss(lost, "the job has changed those elements since")
