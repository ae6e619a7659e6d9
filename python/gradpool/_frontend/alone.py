"""Keeps a worker a single process in its framework's eyes, whatever its launcher has set."""

import contextlib
import functools
import os
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

# Accelerate starts a process group if it finds any of these.
_OF_LAUNCHERS = (
    "LOCAL_RANK",
    "WORLD_SIZE",
    "PMI_SIZE",
    "OMPI_COMM_WORLD_SIZE",
    "MV2_COMM_WORLD_SIZE",
)


def launched_rank() -> int:
    return int(os.environ.get("RANK") or 0)


def local_rank() -> int:
    return max(0, int(os.environ.get("LOCAL_RANK") or 0))


def own_gpu() -> torch.device | None:
    """If a launcher has started several workers on a machine that has GPUs."""
    if "LOCAL_RANK" not in os.environ or not torch.cuda.is_available():
        return None
    return torch.device("cuda", local_rank() % torch.cuda.device_count())


@contextlib.contextmanager
def launcher_hidden() -> Iterator[None]:
    hidden = {name: os.environ.pop(name) for name in _OF_LAUNCHERS if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(hidden)


@functools.cache
def keep_accelerate_alone() -> None:
    """For a front end's import, since TrainingArguments would start a group before any of ours."""
    from accelerate import PartialState

    start = PartialState.__init__

    @functools.wraps(start)
    def start_alone(state: Any, *arguments: Any, **options: Any) -> None:
        is_worker = "GRADPOOL_ADDRESS" in os.environ and not PartialState._shared_state
        with launcher_hidden() if is_worker else contextlib.nullcontext():
            start(state, *arguments, **options)

    PartialState.__init__ = start_alone


def leave_accelerates_group() -> None:
    """For one that was started all the same. Under it, one worker's death would end the rest."""
    from accelerate.state import AcceleratorState, PartialState

    if PartialState._shared_state and PartialState().num_processes > 1:
        PartialState().destroy_process_group()
        AcceleratorState._reset_state(reset_partial_state=True)


def machine_lock() -> FileLock:
    """For what a machine's first process did while the others waited, such as a download."""
    job = zlib.crc32(os.fsencode(os.environ.get("GRADPOOL_ADDRESS", "") + os.getcwd()))
    path = Path(tempfile.gettempdir(), f"gradpool-{os.getuid()}-{job:x}.lock")
    return FileLock(path, is_singleton=True)
