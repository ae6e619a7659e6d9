"""A Lightning strategy that makes its process one of a job's workers."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import GradClipAlgorithmType
from torch.utils.data import DataLoader

from gradpool import _check
from gradpool._errors import InvalidArgumentError
from gradpool._frontend import alone
from gradpool._frontend.duties import Hooks
from gradpool._frontend.order import Sampled, Striped, order_of
from gradpool._frontend.pool import Pool, refuse_clipping
from gradpool._frontend.progress import Plan
from gradpool._frontend.resuming import Resumed
from gradpool._frontend.stand_ins import PooledOptimizer, Schedule, follows_steps
from gradpool.lightning import _reporting
from gradpool.lightning._loops import FitLoop


class _EvenShare:
    """A training loader, with the length that it would have under DDP."""

    def __init__(self, source: DataLoader[Any], workers: int) -> None:
        self.source, self._workers = source, workers

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("source"), name)

    def __len__(self) -> int:
        return math.ceil(len(self.source) / self._workers)

    def __iter__(self) -> Iterator[Any]:
        yield from self.source


class _SteppedByHand:
    """Under manual optimization, the first call of `step` tells what a scheduler counts."""

    def __init__(self, strategy: "Strategy", schedule: Schedule) -> None:
        self._strategy, self._schedule = strategy, schedule

    def __getattr__(self, name: str) -> Any:
        return getattr(self._schedule.scheduler, name)

    def step(self) -> None:
        trainer = self._strategy._trainer
        is_in_epoch = not trainer.fit_loop.epoch_loop.batch_progress.is_last_batch
        self._strategy.pool.note_call(self._schedule, is_in_epoch)


class Strategy(SingleDeviceStrategy):
    """Takes the keywords of a DistributedOptimizer, or with `every` those of a LocalOptimizer.

    Each process is one worker, on one device. A launcher starts them, and Lightning starts none.
    """

    strategy_name = "gradpool"

    def __init__(self, name: str = "model", **options: Any) -> None:
        super().__init__()
        self.parallel_devices: list[torch.device] = []  # Lightning fills it in.
        self._options = {"name": name, **options}
        self._runs = 0
        self.is_job_stopped = False
        self._unlogged: tuple[int, dict[str, Any]] | None = None  # For the main worker to log.
        self._has_started_loggers = False
        self._preparing = contextlib.ExitStack()
        self.pool = self._new_pool()

    def _new_pool(self) -> Pool:
        hooks = Hooks(self._remember, self._recall, self._on_main)
        return Pool(self._options, hooks, max(1, self._runs))

    @property
    def _trainer(self) -> Trainer:
        assert self.lightning_module is not None
        return self.lightning_module.trainer

    @property
    def root_device(self) -> torch.device:
        devices = self.parallel_devices or [torch.device("cpu")]
        return devices[alone.local_rank() % len(devices)]

    # ---- Joining ----

    def setup_environment(self) -> None:
        super().setup_environment()
        trainer = self._trainer
        if trainer.state.fn == TrainerFn.FITTING:
            self._runs += 1
            self.is_job_stopped, self.pool = False, self._new_pool()
            if not isinstance(trainer.fit_loop, FitLoop):
                trainer.fit_loop = FitLoop(trainer, self)
            # No logger is to start before the job has a main worker.
            _reporting.set_speaking(False)
            self._logs_hparams, trainer.enable_autolog_hparams = (
                trainer.enable_autolog_hparams,
                False,
            )
        # Every worker prepares the data, so those of a machine take turns.
        self._preparing.enter_context(alone.machine_lock())

    def barrier(self, name: str | None = None) -> None:
        self._preparing.close()
        if name == "pre_setup" and not self.pool.has_joined:  # For the script's own hooks.
            _reporting.set_speaking(alone.launched_rank() == 0)

    def process_dataloader(self, dataloader: object) -> object:
        if not self._trainer.training:
            return dataloader
        if not isinstance(dataloader, DataLoader):
            raise _check.wrong_type("the training loader", dataloader, "a DataLoader")
        return _EvenShare(dataloader, self.pool.workers)

    def setup_optimizers(self, trainer: Trainer) -> None:
        super().setup_optimizers(trainer)
        pool = self.pool
        for optimizer in self.optimizers:
            pool.adopt(optimizer)
        for config in self.lr_scheduler_configs:
            if not follows_steps(scheduler := config.scheduler):
                continue
            if trainer.lightning_module.automatic_optimization:
                every: Any = "epoch" if config.interval == "epoch" else 1
                pool.schedules.append(Schedule(scheduler, every, Fraction(1, config.frequency)))
            else:
                pool.schedules.append(Schedule(scheduler, None))
                config.scheduler = _SteppedByHand(self, pool.schedules[-1])
        if not pool.is_local:
            self.precision_plugin.clip_gradients = self._clip_average

    def _order(self) -> Sampled | Striped:
        trainer = self._trainer
        self._loader = loader = trainer.train_dataloader
        if not isinstance(loader, _EvenShare):
            raise InvalidArgumentError(
                "a gradpool job trains on one DataLoader; join the datasets with ConcatDataset or "
                "StackDataset"
            )
        most = None
        if trainer.limit_train_batches != 1.0 or isinstance(trainer.limit_train_batches, int):
            most = trainer.num_training_batches * self.pool.workers
        seed = int(os.environ.get("PL_GLOBAL_SEED", 0))
        return order_of(loader.source, seed, self.pool.workers, most)

    def join(self) -> Pool:
        trainer, pool, order = self._trainer, self.pool, self._order()
        plan = pool.plan_for(order, trainer.accumulate_grad_batches, trainer.max_steps < 0)
        is_resumed = trainer.ckpt_path is not None or trainer.global_step > 0
        pool.join(
            trainer.lightning_module, order, plan, self._resumed(plan) if is_resumed else None
        )
        pool.watch(pool.optimizers[0])
        trainer.enable_autolog_hparams = self._logs_hparams
        _reporting.set_speaking(False)
        self._schedulers = [config.scheduler for config in self.lr_scheduler_configs]
        _reporting.agree_on_versions(trainer, pool.memos)
        if trainer.progress_bar_callback is not None:
            trainer.progress_bar_callback.disable()
        pool.duties.check_main()
        has_ended = 0 <= trainer.max_steps <= pool.position or self.is_job_stopped
        if has_ended or 0 <= (trainer.max_epochs or -1) <= pool.progress.epochs:
            pool.say_ended()
        return pool

    def _resumed(self, plan: Plan) -> Resumed:
        trainer, loop = self._trainer, self._trainer.fit_loop
        steps = trainer.global_step // len(self.optimizers)
        if plan.batches is None:
            return Resumed(steps, plan.batches_for(steps))
        begun, progress = loop.epoch_progress.current.ready, loop.epoch_loop.batch_progress
        if progress.is_last_batch or loop.epoch_progress.current.processed == begun:
            return Resumed(steps, begun * plan.batches)
        # A window that was not stepped on is trained again.
        windows = progress.current.processed // plan.window
        in_epoch = min(windows * plan.step_batches, plan.batches)
        return Resumed(steps, (begun - 1) * plan.batches + in_epoch)

    def check_unchanged(self) -> None:
        plan, schedulers = self.pool.plan, [one.scheduler for one in self.lr_scheduler_configs]
        if self._trainer.accumulate_grad_batches != plan.window or schedulers != self._schedulers:
            raise InvalidArgumentError(
                "a job keeps the accumulate_grad_batches and the schedulers that it began with, so "
                "callbacks that change them, such as GradientAccumulationScheduler and "
                "StochasticWeightAveraging, cannot be used"
            )

    def follow_loader(self) -> None:
        """For reload_dataloaders_every_n_epochs."""
        if self._trainer.train_dataloader is not self._loader:
            self.pool.read_from(self._order())

    def on_exception(self, exception: BaseException) -> None:
        self._preparing.close()
        self.pool.abandon()

    # ---- Training ----

    def _stand_in(self, optimizer: Any) -> PooledOptimizer:
        plain = getattr(optimizer, "_optimizer", optimizer)
        return next(one for one in self.pool.optimizers if one.optimizer is plain)

    def optimizer_step(
        self, optimizer: Any, closure: Callable[[], Any], model: Any = None, **options: Any
    ) -> Any:
        stand_in = self._stand_in(optimizer)
        # A worker may see an epoch's last batch twice or never, so calls at that are not counted.
        self.pool.check_schedules(units=(int,))
        with self.pool.stepping(stand_in):
            loss = super().optimizer_step(stand_in, closure, model, **options)
        self._trainer.fit_loop.epoch_loop.note_step()
        return loss

    def _clip_average(
        self,
        optimizer: Any,
        clip_val: float = 0,
        gradient_clip_algorithm: GradClipAlgorithmType = GradClipAlgorithmType.NORM,
    ) -> None:
        if clip_val > 0 and gradient_clip_algorithm == GradClipAlgorithmType.VALUE:
            refuse_clipping("by value")
        self.pool.clip_average(clip_val)

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        return self._stand_in(optimizer).state_dict()

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for stand_in, state in zip(
            self.pool.optimizers, checkpoint["optimizer_states"], strict=True
        ):
            stand_in.load_state_dict(state)

    # ---- What rank 0 did ----

    @property
    def is_global_zero(self) -> bool:
        """Whether this is the job's main worker. Until it has joined, a machine's first is."""
        is_training = self.lightning_module is not None and self._trainer.training
        return self.pool.duties.is_rank_zero(asks=not is_training)

    def _on_main(self, is_main: bool) -> None:
        trainer = self._trainer
        _reporting.set_speaking(is_main)
        if is_main and not self._has_started_loggers:
            self._has_started_loggers = True
            _reporting.start_loggers(trainer)
        if is_main and (bar := trainer.progress_bar_callback) is not None and trainer.training:
            bar.enable()
            if trainer.fit_loop.epoch_progress.current.started > trainer.current_epoch:
                bar.on_train_start(trainer, trainer.lightning_module)
                bar.on_train_epoch_start(trainer, trainer.lightning_module)

    @contextlib.contextmanager
    def once(self, key: str) -> Iterator[bool]:
        trainer = self._trainer
        with self.pool.duties.once(key) as is_mine:
            was_stopping, logged = trainer.should_stop, dict(trainer.logged_metrics)
            yield is_mine
            self.is_job_stopped |= is_mine and trainer.should_stop and not was_stopping
            if is_mine and not self.pool.duties.is_main:
                new = {k: v for k, v in trainer.logged_metrics.items() if v is not logged.get(k)}
                self._unlogged = trainer.global_step - 1, new
        self._unlogged = None

    def share_decisions(self) -> None:
        """For what the main worker has done outside of a task."""
        self.is_job_stopped |= self._trainer.should_stop
        self.pool.duties.remember()

    def _remember(self) -> dict[str, Any]:
        own = {"is_stopped": self.is_job_stopped, "unlogged": self._unlogged}
        return _reporting.remember(self._trainer) | own

    def _recall(self, memory: dict[str, Any]) -> None:
        trainer = self._trainer
        _reporting.recall(trainer, memory)
        self.is_job_stopped = memory["is_stopped"]
        trainer.should_stop |= self.is_job_stopped
        if self.pool.duties.is_main and memory["unlogged"]:
            step, metrics = memory["unlogged"]
            trainer._logger_connector.log_metrics(metrics, step)

    def save_checkpoint(self, checkpoint: Any, filepath: Any, storage_options: Any = None) -> None:
        """If every worker calls trainer.save_checkpoint after fit, one saves and the rest wait."""
        if self._trainer.training:  # It saves if this worker is the main one, or has the task.
            super().save_checkpoint(checkpoint, filepath, storage_options)
            return
        with self.pool.duties.saving_once(filepath) as is_mine:
            if is_mine:
                super().save_checkpoint(checkpoint, filepath, storage_options)
