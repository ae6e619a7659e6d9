"""Lightning's loops, with the job's counts in place of a worker's own.

Lightning ends an epoch after len(loader) batches, and a pass here has no fixed length.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Trainer
from lightning.pytorch.loops import _FitLoop, _TrainingEpochLoop
from lightning.pytorch.trainer import call
from lightning.pytorch.utilities.exceptions import SIGTERMException

from gradpool._frontend.pool import Pool, refuse_short_epoch
from gradpool._frontend.share import Window
from gradpool.lightning import _reporting

if TYPE_CHECKING:
    from gradpool.lightning._strategy import Strategy


def _set(tracker: Any, count: int) -> None:
    """A tracker counts how many are ready, started, completed and so on."""
    for stage in vars(tracker):
        setattr(tracker, stage, count)


class _Fetcher:
    """Gives Lightning's own `advance` the batches of a window."""

    done = False

    def __init__(self, window: Window) -> None:
        self._batches: Iterator[Any] = iter(window)

    def __next__(self) -> tuple[Any, int, int]:
        return next(self._batches), 0, 0


class EpochLoop(_TrainingEpochLoop):
    """Monitors hear of each of the job's steps, also of those that this worker has missed."""

    def __init__(self, trainer: Trainer, strategy: "Strategy", **limits: Any) -> None:
        super().__init__(trainer, **limits)
        self._strategy = strategy
        self.position = 0  # The last of the job's that has been followed.
        self.is_counted = False  # Whether the last pass has finished its epoch.
        self.pass_batches = 0  # That this worker has trained on.
        self._stepped_to = 0  # The position after this worker's last step.
        self._is_in_window = False  # More of its batches are to come.
        self._has_stayed = False  # With workers missing, a step may leave the job where it was.

    @property
    def _pool(self) -> Pool:
        return self._strategy.pool

    def _should_accumulate(self) -> bool:
        """Lightning neither steps nor logs while this is true."""
        return self._is_in_window or self._has_stayed

    def _num_ready_batches_reached(self) -> bool:
        return self.is_counted

    def _update_learning_rates(self, interval: str, update_plateau_schedulers: bool) -> None:
        """The job moves the schedulers that it can, and a plateau is for one worker to find."""
        strategy, configs = self._strategy, self._strategy.lr_scheduler_configs
        moved = [schedule.scheduler for schedule in self._pool.schedules]
        strategy.lr_scheduler_configs = [
            config
            for config in configs
            if config.scheduler not in moved
            and (self._pool.duties.is_acting or not config.reduce_on_plateau)
        ]
        try:
            super()._update_learning_rates(interval, update_plateau_schedulers)
        finally:
            strategy.lr_scheduler_configs = configs

    @property
    def _is_over(self) -> bool:
        trainer = self.trainer
        return 0 <= self.max_steps <= self.global_step or (
            trainer.should_stop and trainer.fit_loop._can_stop_early
        )

    def run(self, data_fetcher: Any) -> None:
        pool, epoch = self._pool, self.trainer.current_epoch
        self.is_counted, self.pass_batches = False, 0
        self.val_loop.batch_progress.total.reset()
        if self._follow():
            with contextlib.closing(pool.windows(epoch)) as windows:
                for window in windows:
                    # The others may have gone on while this worker waited.
                    if not self._follow():
                        break
                    self._train(window)
                    if not self._follow():
                        break
                else:
                    self._follow()
        self.is_counted = self.batch_progress.is_last_batch = pool.has_counted(epoch)
        pool.tally.passes += 1

    def _train(self, window: Window) -> None:
        trainer, pool = self.trainer, self._pool
        self._strategy.check_unchanged()
        self.count()
        if not trainer.lightning_module.automatic_optimization:
            # A script that accumulates by hand goes by batch_idx, so that must rise by one.
            _set(self.batch_progress.current, self.pass_batches)
        fetcher: Any = _Fetcher(window)
        is_last = pool.steps_in_epoch + pool.windows_in_hand == pool.plan.epoch_steps - 1
        for left in reversed(range(len(window))):
            self._is_in_window, fetcher.done = left > 0, is_last and left == 0
            self.pass_batches += 1
            try:
                with _reporting.without_monitors(trainer):
                    self.advance(fetcher)
            except StopIteration:
                refuse_short_epoch("on_train_batch_start")
        pool.member.finish_window()
        if trainer.received_sigterm:
            raise SIGTERMException

    def note_step(self) -> None:
        """Just after an optimizer's step, for the hooks and the log that follow it."""
        position, period = self._pool.position, self.trainer.log_every_n_steps or 1
        # If this worker has missed a step that was to be logged, it logs the present one for that.
        due = position // period * period
        self._batches_that_stepped = (due if due > self._stepped_to else position) - 1
        self._has_stayed, self._stepped_to = position <= self._stepped_to, position
        self.automatic_optimization.optim_progress.optimizer.step.total.completed = position - 1

    def _batches_in_epoch(self) -> int:
        pool, most = self._pool, self.trainer.num_training_batches
        if pool.progress.epochs > self.trainer.current_epoch and math.isfinite(most):
            return int(most)
        return pool.steps_in_epoch * pool.plan.window

    def count(self) -> None:
        """Sets Lightning's counters to what they would be had every worker done an even share."""
        trainer, in_epoch = self.trainer, self._batches_in_epoch()
        total = self.position * self._pool.plan.window
        if self._pool.plan.is_by_epochs and math.isfinite(trainer.num_training_batches):
            total = trainer.current_epoch * int(trainer.num_training_batches) + in_epoch
        _set(self.batch_progress.current, in_epoch)
        _set(self.batch_progress.total, total)
        _set(self.automatic_optimization.optim_progress.optimizer.step.total, self.position)
        steps = self.position * len(trainer.optimizers)
        _set(self.manual_optimization.optim_step_progress.total, steps)
        self._batches_that_stepped = self.position
        self._is_in_window = self._has_stayed = False
        self.batch_progress.is_last_batch = self._pool.progress.epochs > trainer.current_epoch

    def _follow(self) -> bool:
        """Goes through the steps that the job has taken. Returns whether to train on."""
        pool = self._pool
        pool.duties.poll()
        self.position = pool.after_rollback(self.position)
        self.count()
        while self.position < pool.position and not 0 <= self.max_steps <= self.global_step:
            self.position += 1
            self.count()
            self._act()
        return not self._is_over

    def _is_validation_due(self) -> bool:
        """Within an epoch. One at its end is for the FitLoop."""
        trainer, pool = self.trainer, self._pool
        period = trainer.val_check_batch
        if not self._should_check_val_epoch() or period is None or math.isinf(period):
            return False
        if trainer.check_val_every_n_epoch is None:
            after = self.position * pool.plan.window
        elif pool.progress.epochs > trainer.current_epoch:
            return False
        else:
            after = (pool.steps_in_epoch - (pool.position - self.position)) * pool.plan.window
        return after > 0 and after // period > (after - pool.plan.window) // period

    def is_validation_due_at_end(self) -> bool:
        trainer, window = self.trainer, self._pool.plan.window
        period, batches = trainer.val_check_batch, trainer.num_training_batches
        if not self._should_check_val_epoch():
            return False
        if not self.is_counted:  # Early stopping has validated already.
            return trainer.should_stop and not self._strategy.is_job_stopped
        if period is None or math.isinf(period):
            return True
        if trainer.check_val_every_n_epoch is None or math.isinf(batches):
            return False
        return batches // period > (batches - 1) // window * window // period

    def _act(self) -> None:
        trainer, monitors = self.trainer, _reporting.monitors_of(self.trainer)
        periods = [getattr(monitor, "_every_n_train_steps", 0) for monitor in monitors]
        validates = self._is_validation_due()
        if validates or any(period and trainer.global_step % period == 0 for period in periods):
            with self._strategy.once(f"step {self.position}") as is_mine:
                if is_mine:
                    self._tell_monitors(monitors)
                    if validates:
                        self.validate()
                        self.update_lr_schedulers("step", update_plateau_schedulers=True)
        elif self._pool.duties.is_main:
            self._act_by_time(monitors)

    def _act_by_time(self, monitors: list[Any]) -> None:
        """Only the main worker's clock counts, and nobody waits for what it does then."""
        trainer = self.trainer
        before = [getattr(monitor, "_last_global_step_saved", 0) for monitor in monitors]
        self._tell_monitors(monitors)
        is_timed = trainer._val_check_time_interval is not None
        if validates := is_timed and self._should_check_val_fx(trainer.fit_loop._data_fetcher):
            self.validate()
        if validates or before != [getattr(m, "_last_global_step_saved", 0) for m in monitors]:
            self._strategy.share_decisions()

    def _tell_monitors(self, monitors: list[Any]) -> None:
        for monitor in monitors:
            monitor.on_train_batch_end(
                self.trainer, self.trainer.lightning_module, None, None, self.batch_idx
            )

    def validate(self) -> None:
        trainer = self.trainer
        trainer.validating = True
        first_loop_iter = trainer._logger_connector._first_loop_iter
        call._call_lightning_module_hook(trainer, "on_validation_model_zero_grad")
        self._batches_that_stepped -= 1  # Lightning logs it under the step that has just ended.
        self.val_loop.run()
        self._batches_that_stepped += 1
        trainer.training = True
        trainer._logger_connector._first_loop_iter = first_loop_iter


class FitLoop(_FitLoop):
    epoch_loop: EpochLoop

    def __init__(self, trainer: Trainer, strategy: "Strategy") -> None:
        plain = trainer.fit_loop
        super().__init__(trainer, plain.min_epochs, plain.max_epochs)
        self._data_source = plain._data_source
        self._strategy = strategy
        limits = {"min_steps": plain.min_steps, "max_steps": plain.max_steps}
        self.epoch_loop = EpochLoop(trainer, strategy, **limits)
        self.epoch_loop.val_loop = plain.epoch_loop.val_loop

    def _go_to(self, epoch: int) -> None:
        _set(self.epoch_progress.current, epoch)
        _set(self.epoch_progress.total, epoch)

    def reset(self) -> None:
        """The ledger says where to go on, so none of Lightning's ways of restarting is needed."""
        pool = self._strategy.join()
        for loop in (self, self.epoch_loop, self.epoch_loop.val_loop):
            loop.on_iteration_done()
        super().reset()
        at_end = pool.position, pool.progress.epochs
        position, epoch = at_end if self._strategy.is_job_stopped else pool.starting_point()
        self.epoch_loop.position = self.epoch_loop._stepped_to = position
        self._go_to(epoch)
        self.epoch_loop.count()

    def on_advance_start(self) -> None:
        super().on_advance_start()
        self._strategy.follow_loader()

    def _key_of(self, task: str) -> str:
        """Workers may hear at different steps that the job is stopped."""
        return task if self._strategy.is_job_stopped else f"{task} at {self.epoch_loop.position}"

    def on_advance_end(self) -> None:
        trainer, loop = self.trainer, self.epoch_loop
        if loop.is_counted:
            loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)
        key = f"epoch {trainer.current_epoch}" if loop.is_counted else self._key_of("stop")
        with self._strategy.once(key) as is_mine, contextlib.ExitStack() as hidden:
            if is_mine and loop.is_validation_due_at_end():
                loop.validate()
            if not is_mine:
                hidden.enter_context(_reporting.without_monitors(trainer))
            if not loop.pass_batches:
                hidden.enter_context(_reporting.without_epoch_hooks(trainer))
            super().on_advance_end()
        self._go_to(max(trainer.current_epoch, self._strategy.pool.progress.epochs))

    def on_run_end(self) -> None:
        strategy = self._strategy
        strategy.pool.close()
        with strategy.once(self._key_of("end")) as is_mine:
            for monitor in _reporting.monitors_of(self.trainer) if is_mine else ():
                monitor.on_train_end(self.trainer, self.trainer.lightning_module)
        with _reporting.without_monitors(self.trainer):
            super().on_run_end()
