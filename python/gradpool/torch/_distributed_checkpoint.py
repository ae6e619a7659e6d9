"""What torch.distributed.checkpoint's get_state_dict and set_state_dict need of an optimizer.

They take a step with a rate of 0 if an optimizer seems to have no state, keep only the "state" and
"param_groups" of its state_dict, and load a checkpoint into the tensors of a new optimizer's.
"""

import io
import sys
import zlib
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import Any

import torch

from gradpool import _optimizers
from gradpool._described import SGD, NAdam, SparseAdam
from gradpool._errors import InvalidArgumentError
from gradpool.torch._state import EXTRAS

# A tensor, which is loaded even where other values are not.
_CHECKSUM = f"{EXTRAS}_checksum"


def caller() -> FrameType | None:
    """The innermost of their frames, if they are calling."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__") != "torch.distributed.checkpoint.state_dict":
        frame = frame.f_back
    return frame


def _slots(
    kind: type[_optimizers.Optimizer], param_groups: Sequence[Mapping[str, Any]]
) -> dict[torch.Tensor, list[str]]:
    """The keys of the state of each parameter that is trained. The first has what is ours, too."""
    slots = {
        parameter: [
            *["step"] * (kind is not SGD),
            *["mu_product"] * (kind is NAdam),
            *(name for name, needs in kind._slots.items() if not needs or group.get(needs)),
        ]
        for group in param_groups
        for parameter in group["params"]
        if parameter.requires_grad
    }
    if slots:
        next(iter(slots.values())).extend([EXTRAS, _CHECKSUM])
    return slots


class State(dict[torch.Tensor, Any]):
    """An optimizer's `state`, which is on the server, and so is never missing."""

    def __init__(
        self, kind: type[_optimizers.Optimizer], param_groups: Sequence[Mapping[str, Any]]
    ) -> None:
        self._kind, self._groups = kind, param_groups

    def __bool__(self) -> bool:
        return True

    def __missing__(self, parameter: torch.Tensor) -> dict[str, Any]:
        keys = _slots(self._kind, self._groups).get(parameter, []) if caller() else []
        return dict.fromkeys(keys)


def adapt(
    saved: dict[str, Any],
    kind: type[_optimizers.Optimizer],
    param_groups: Sequence[Mapping[str, Any]],
    extras: Mapping[str, Any],
    frame: FrameType,
) -> dict[str, Any]:
    """Gives a state_dict the same keys and shapes at every step, and no key but those two."""
    file = io.BytesIO()
    torch.save(extras, file)
    # Loading gives a tensor the size that it has already, so the extras must be some other value.
    # With this option the only one that is allowed, and can be of any size, is an integer.
    is_flat = getattr(frame.f_locals.get("info"), "flatten_optimizer_state_dict", False)
    packed = int.from_bytes(file.getvalue()) if is_flat else file.getvalue()
    parameters = [parameter for group in param_groups for parameter in group["params"]]
    slots = _slots(kind, param_groups)
    for index, parameter in enumerate(parameters):
        if parameter not in slots:
            continue
        state = saved["state"].setdefault(index, {})
        for key in slots[parameter]:
            if key == EXTRAS:
                state[key] = packed
            elif key == _CHECKSUM:
                state[key] = torch.tensor(zlib.crc32(file.getvalue()))
            elif key == "step":
                state.setdefault(key, 0 if kind is SparseAdam else torch.tensor(0.0))
            elif key == "mu_product":
                state.setdefault(key, torch.tensor(1.0))
            elif key not in state:
                # A table's anchor has the shape of its last gradient, and no state.
                state[key] = (
                    torch.zeros_like(parameter)
                    if parameter.is_contiguous() and parameter.numel()
                    else torch.zeros(0)
                )
    return {"state": saved["state"], "param_groups": saved["param_groups"]}


def restore(saved: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse, as far as loading needs it. Any other state_dict stays as it is."""
    for state in saved["state"].values():
        if data := state.get(EXTRAS):
            if isinstance(data, int):
                data = data.to_bytes((data.bit_length() + 7) // 8)
            if zlib.crc32(data) != state[_CHECKSUM]:
                raise InvalidArgumentError(
                    "only the tensors of this optimizer's state were loaded, as PyTorch 2.3's "
                    "dcp.load does with a plain dict. Load into a Stateful, or upgrade PyTorch"
                )
            states = {
                key: {name: value for name, value in one.items() if name not in (EXTRAS, _CHECKSUM)}
                for key, one in saved["state"].items()
            }
            return {
                EXTRAS: torch.load(io.BytesIO(data), weights_only=True),
                **saved,
                "state": states,
            }
    return dict(saved)
