"""A parameter server: workers send gradients, and it takes a step when enough fresh ones are in.

    model = gradpool.connect().model("net", variables={"w": w0}, optimizer=gradpool.Adam())
    now = model.pull()
    now = model.step({"w": gradient_at(now.variables["w"])}, local_step=now.step)

`gradpool.torch` moves a PyTorch job onto it.
"""

import importlib
from typing import TYPE_CHECKING

# NumPy goes first. In a conda environment it loads that environment's C++ runtime, which PyTorch
# needs there and which is newer than the system's.
import numpy  # noqa: F401

from gradpool import _described, _native
from gradpool._accumulator import Accumulator, SparseAccumulator
from gradpool._arrays import IndexedSlices
from gradpool._client import Client, Server, connect
from gradpool._described import *  # noqa: F403
from gradpool._errors import (
    DeadlineExceededError,
    Error,
    GradpoolWarning,
    InvalidArgumentError,
    NotFoundError,
    UnavailableError,
)
from gradpool._future import Future
from gradpool._loader import Batch, Loader, Stream
from gradpool._local import LocalSteps
from gradpool._mirror import Mirror, MirroredRows
from gradpool._model import Model
from gradpool._optimizers import Optimizer, Schedule
from gradpool._results import (
    AccumulatorInfo,
    CheckpointInfo,
    EpochCount,
    LookupResult,
    ModelInfo,
    PartClaim,
    ServerInfo,
    ShardInfo,
    Snapshot,
    StandbyInfo,
    StepGradient,
    StepResult,
    TableChanges,
    TableRows,
    Verdict,
    WarmStart,
    WorkerInfo,
)
from gradpool._spec import Group, Table

__version__: str = _native.version

__all__ = [
    "Accumulator",
    "AccumulatorInfo",
    "Batch",
    "CheckpointInfo",
    "Client",
    "DeadlineExceededError",
    "EpochCount",
    "Error",
    "Future",
    "GradpoolWarning",
    "Group",
    "IndexedSlices",
    "InvalidArgumentError",
    "Loader",
    "LocalSteps",
    "LookupResult",
    "Mirror",
    "MirroredRows",
    "Model",
    "ModelInfo",
    "NotFoundError",
    "Optimizer",
    "PartClaim",
    "Schedule",
    "Server",
    "ServerInfo",
    "ShardInfo",
    "Snapshot",
    "SparseAccumulator",
    "StandbyInfo",
    "StepGradient",
    "StepResult",
    "Stream",
    "Table",
    "TableChanges",
    "TableRows",
    "UnavailableError",
    "Verdict",
    "WarmStart",
    "WorkerInfo",
    "connect",
]
__all__ += _described.__all__

if TYPE_CHECKING:
    from gradpool import accelerate as accelerate
    from gradpool import lightning as lightning
    from gradpool import torch as torch
    from gradpool import transformers as transformers
else:

    def __getattr__(name):
        """Imports what needs PyTorch at its first use, so that the rest does without."""
        if name in ("accelerate", "lightning", "torch", "transformers"):
            return importlib.import_module(f"gradpool.{name}")
        raise AttributeError(f"module 'gradpool' has no attribute {name!r}")
