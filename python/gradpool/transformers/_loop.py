"""A Trainer's loop over the job's epochs, in which a pass has no fixed length."""

import contextlib
import itertools
import math
from typing import TYPE_CHECKING, Any

import torch

from gradpool._frontend.pool import Pool, refuse_short_epoch
from gradpool._frontend.progress import Summary
from gradpool._frontend.share import Window

if TYPE_CHECKING:
    from gradpool.transformers._trainer import Trainer


class Loop:
    """Callbacks hear of each of the job's steps once, also of those that this worker has missed."""

    def __init__(self, trainer: "Trainer", pool: Pool, model: torch.nn.Module, **context: Any):
        """`context` has the `trial`, `ignore_keys_for_eval` and `start_time` of the training."""
        self._trainer, self._pool, self._model, self._context = trainer, pool, model, context
        self._epoch = 0
        self._losses: list[float] = []  # Of the steps since the last log.
        self._last_step: dict[str, float] = {}  # Its norm and its rate.

    def _call(self, event: str) -> None:
        trainer = self._trainer
        call = getattr(trainer.callback_handler, event)
        trainer.control = call(trainer.args, trainer.state, trainer.control)

    @property
    def _is_over(self) -> bool:
        return bool(self._trainer.control.should_training_stop or self._trainer._is_job_stopped)

    def run(self) -> None:
        """The Trainer has begun the first epoch."""
        pool, state = self._pool, self._trainer.state
        state.global_step, self._epoch = pool.starting_point()
        self._follow()
        while True:
            is_counted = self._run_epoch()
            self._call("on_epoch_end")
            self._act(f"epoch {self._epoch}" if is_counted else self._trainer._key_of("stop"))
            if self._is_over or state.global_step >= state.max_steps:
                return
            self._epoch = max(self._epoch + 1, pool.progress.epochs)
            self._call("on_epoch_begin")

    def _run_epoch(self) -> bool:
        """Returns whether the epoch is counted."""
        pool, state = self._pool, self._trainer.state
        if not self._is_over and state.global_step < state.max_steps:
            with contextlib.closing(pool.windows(self._epoch)) as windows:
                for window in windows:
                    if not self._follow():  # The others may have gone on while this worker waited.
                        break
                    self._train(window)
                    if not self._follow():
                        break
                else:
                    self._follow()
        return pool.has_counted(self._epoch)

    def _train(self, window: Window) -> None:
        trainer, pool, model = self._trainer, self._pool, self._model
        args, state = trainer.args, trainer.state
        batches, items = trainer.get_batch_samples(iter(window), len(window), args.device)
        trainer.current_gradient_accumulation_steps = len(batches)
        self._call("on_step_begin")
        loss, flos = torch.zeros((), device=args.device), 0
        tokens_before = state.num_input_tokens_seen
        for i, inputs in enumerate(batches):
            trainer.accelerator.gradient_state._set_sync_gradients(i == len(batches) - 1)
            loss += trainer.training_step(model, inputs, items).mean()
            flos += trainer.floating_point_ops(inputs)
            trainer._track_num_input_tokens(inputs)
            if i < len(batches) - 1:
                self._call("on_substep_end")
        # The Trainer has divided the loss by its tokens if it has counted them.
        is_by_tokens = items is not None and trainer.loss_is_scaled_for_ga is not False
        weight = float(items) if is_by_tokens else pool.samples_in_hand
        tokens = state.num_input_tokens_seen - tokens_before
        state.num_input_tokens_seen = tokens_before
        self._step(loss.item(), weight, flos, tokens)
        model.zero_grad()

    def _step(self, loss: float, weight: float, flos: float, tokens: float) -> None:
        trainer, pool = self._trainer, self._pool
        args, optimizer = trainer.args, pool.optimizers[0]
        trainer.accelerator.unscale_gradients(optimizer)
        # Metrics are weighted means, so these two times the step's weight are sums.
        own = {"flos": flos / (weight or 1), "tokens": tokens / (weight or 1)}
        own |= {"loss": loss, "learning_rate": trainer._get_learning_rate()}
        pool.weight, pool.metrics = weight, {k: v for k, v in own.items() if math.isfinite(v)}
        if pool.is_local:  # Between merges, this worker stands for all.
            most = args.max_grad_norm if args.max_grad_norm > 0 else math.inf
            norm = torch.nn.utils.clip_grad_norm_(self._model.parameters(), most).item()
            self._count(Summary(pool.metrics, weight * pool.plan.workers, norm))
        self._call("on_pre_optimizer_step")
        with pool.stepping(optimizer):
            if (scaler := trainer.accelerator.scaler) is None:
                optimizer.step()
            else:
                scaler.step(optimizer)
                scaler.update()
        self._call("on_optimizer_step")

    def _count(self, step: Summary) -> None:
        state, means = self._trainer.state, step.metrics
        state.total_flos += means.get("flos", 0) * step.weight
        state.num_input_tokens_seen += round(means.get("tokens", 0) * step.weight)
        if "loss" in means:
            self._last_step = {"grad_norm": step.grad_norm, "learning_rate": means["learning_rate"]}
            self._losses.append(means["loss"])
            count, total = self._trainer._losses
            self._trainer._losses = count + 1, total + means["loss"]

    def _follow(self) -> bool:
        """Goes through the steps that the job has taken. Returns whether to train on."""
        trainer, pool, state = self._trainer, self._pool, self._trainer.state
        pool.duties.poll()
        while pool.progress.unread:
            self._count(pool.progress.unread.popleft())
        if (step := pool.after_rollback(state.global_step)) < state.global_step:
            state.global_step = step
            state.log_history = [entry for entry in state.log_history if entry["step"] <= step]
        while state.global_step < pool.position and not trainer.control.should_training_stop:
            state.global_step += 1
            state.epoch = self._epochs_done()
            self._call("on_step_end")
            self._act(f"step {state.global_step}")
        if trainer.control.should_epoch_stop and not self._is_over:
            refuse_short_epoch("should_epoch_stop")
        return not self._is_over

    def _epochs_done(self) -> float:
        pool, plan = self._pool, self._pool.plan
        if plan.batches is None:
            return self._epoch + pool.steps_in_epoch / self._trainer.state.max_steps
        share = math.ceil(plan.batches / plan.workers)
        return pool.progress.epochs + pool.steps_in_epoch * plan.window / share

    def _act(self, key: str) -> None:
        """Logs, evaluates and saves, as the callbacks have asked."""
        trainer, state = self._trainer, self._trainer.state
        if trainer.control.should_log and self._losses:
            self._log()
        control = trainer.control
        if control.should_evaluate or control.should_save:
            was_stopping, control.should_training_stop = control.should_training_stop, False
            control.should_log = False
            with trainer._once(key) as is_mine:
                if is_mine:
                    self._evaluate_and_save()
            trainer.control.should_training_stop |= was_stopping
        control = trainer.control
        control.should_log = control.should_evaluate = control.should_save = False
        trainer._globalstep_last_logged = state.global_step

    def _log(self) -> None:
        trainer, was_stopping = self._trainer, self._trainer.control.should_training_stop
        logs = {"loss": sum(self._losses) / len(self._losses), **self._last_step}
        self._losses = []
        # A worker that is behind may have been told of this entry already.
        step, history = trainer.state.global_step, trainer.state.log_history
        later = itertools.takewhile(lambda entry: entry["step"] >= step, reversed(history))
        if any(entry["step"] == step and "loss" in entry for entry in later):
            return
        if not self._pool.is_local:  # On a slow link, local steps would wait for the answer.
            self._pool.duties.check_main()
        trainer.log(logs, self._context["start_time"])
        if trainer.control.should_training_stop and not was_stopping:
            trainer._is_job_stopped = True
            self._pool.duties.remember()

    def _evaluate_and_save(self) -> None:
        trainer, context = self._trainer, self._context
        trainer._maybe_log_save_evaluate(
            trainer._tr_loss,
            None,
            self._model,
            context["trial"],
            self._epoch,
            context["ignore_keys_for_eval"],
            context["start_time"],
        )
        trainer._is_job_stopped |= trainer.control.should_training_stop
