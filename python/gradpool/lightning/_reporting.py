"""A Lightning Trainer's loggers and monitors, as the workers of a job share them."""

import contextlib
import csv
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.loggers.utilities import _log_hyperparams
from lightning.pytorch.utilities import rank_zero_only

from gradpool.torch._memos import Memos


def monitors_of(trainer: Trainer) -> list[Any]:
    """The callbacks that save or stop. One worker calls them for all."""
    return [one for one in trainer.callbacks if isinstance(one, Checkpoint | EarlyStopping)]


@contextlib.contextmanager
def _with_only(trainer: Trainer, callbacks: list[Any]) -> Iterator[None]:
    everyone, trainer.callbacks = trainer.callbacks, callbacks
    try:
        yield
    finally:
        trainer.callbacks = everyone


def without_monitors(trainer: Trainer) -> contextlib.AbstractContextManager[None]:
    monitors = monitors_of(trainer)
    return _with_only(trainer, [one for one in trainer.callbacks if one not in monitors])


@contextlib.contextmanager
def without_epoch_hooks(trainer: Trainer) -> Iterator[None]:
    """For a worker that had no batch of the epoch, since such hooks sum up what they have seen."""
    module = trainer.lightning_module
    module.on_train_epoch_end = lambda: None
    try:
        with _with_only(trainer, monitors_of(trainer)):
            yield
    finally:
        del module.on_train_epoch_end


def _plateaus(trainer: Trainer) -> list[Any]:
    return [config.scheduler for config in trainer.lr_scheduler_configs if config.reduce_on_plateau]


def remember(trainer: Trainer) -> dict[str, Any]:
    """What a validation changes."""
    return {
        "metrics": dict(trainer.callback_metrics),
        "monitors": [monitor.state_dict() for monitor in monitors_of(trainer)],
        "plateaus": [
            (one.state_dict(), [float(group["lr"]) for group in one.optimizer.param_groups])
            for one in _plateaus(trainer)
        ],
    }


def recall(trainer: Trainer, memory: dict[str, Any]) -> None:
    trainer.callback_metrics.update(memory["metrics"])
    for monitor, state in zip(monitors_of(trainer), memory["monitors"], strict=True):
        # On another machine the same folder may have another path.
        own = {"dirpath": monitor.dirpath} if isinstance(monitor, ModelCheckpoint) else {}
        monitor.load_state_dict(state | own)
    for scheduler, (state, rates) in zip(_plateaus(trainer), memory["plateaus"], strict=True):
        scheduler.load_state_dict(state)
        for group, rate in zip(scheduler.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate


def set_speaking(is_speaking: bool) -> None:
    """Loggers write, and Lightning prints, only on rank 0."""
    rank_zero_only.rank = 0 if is_speaking else 1


def agree_on_versions(trainer: Trainer, memos: Memos) -> None:
    """A late worker's loggers would take the next free folder, version_1, for a new run."""
    loggers: list[Any] = [one for one in trainer.loggers if isinstance(one.version, int)]
    folders = [Path(logger.log_dir) for logger in loggers]
    versions = memos.first("loggers' versions", [logger.version for logger in loggers])
    for logger, folder, version in zip(loggers, folders, versions, strict=False):
        logger._version = version
        for monitor in trainer.checkpoint_callbacks:
            if isinstance(monitor, ModelCheckpoint) and monitor.dirpath == str(
                folder / "checkpoints"
            ):
                monitor.dirpath = str(Path(logger.log_dir, "checkpoints"))


def start_loggers(trainer: Trainer) -> None:
    for logger in trainer.loggers:
        if isinstance(logger, CSVLogger):
            _go_on_with_csv(logger)
    if trainer.enable_autolog_hparams:
        _log_hyperparams(trainer)


def _go_on_with_csv(logger: CSVLogger) -> None:
    """A CSVLogger begins by deleting the file, which has what an earlier main worker has logged."""
    file = Path(logger.log_dir, "metrics.csv")
    if logger._experiment is not None or not file.exists():
        return
    aside = file.replace(file.with_suffix(".earlier"))
    with warnings.catch_warnings(action="ignore"):
        writer = logger.experiment
    with aside.replace(file).open(newline="") as lines:
        writer.metrics_keys = next(csv.reader(lines), [])
