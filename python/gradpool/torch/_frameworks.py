"""Stops a framework that runs a gradpool optimizer without knowing it.

Each of its processes would train on the same batches, or under its DDP on a share that is lost with
the process.
"""

import sys
import traceback

import torch

from gradpool._errors import error_for

_FRONT_ENDS = ("gradpool.transformers", "gradpool.accelerate", "gradpool.lightning")
_LIGHTNING = "lightning.Trainer(strategy=gradpool.lightning.Strategy())"
_LINES = {
    "transformers.trainer": "from gradpool.transformers import Trainer",
    "lightning.pytorch.trainer": _LIGHTNING,
    "pytorch_lightning.trainer": _LIGHTNING,
}


def refuse_plain_frameworks() -> None:
    """Looks at who is calling, since none of them tells an optimizer."""
    frames = traceback.walk_stack(sys._getframe())
    callers = {str(frame.f_globals.get("__name__")) for frame, _ in frames}
    if any(caller.startswith(_FRONT_ENDS) for caller in callers):
        return
    lines = dict(_LINES)
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        lines["accelerate."] = "from gradpool.accelerate import Accelerator"
    for module, line in lines.items():
        if any(caller.startswith(module) for caller in callers):
            raise error_for(
                "FAILED_PRECONDITION",
                f"{module.partition('.')[0]} does not know how to share out the batches of a "
                f"gradpool job. Give it the plain optimizer, and change one line:\n    {line}",
            )
