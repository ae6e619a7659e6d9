"""transformers.Trainer, as one of a job's workers."""

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import transformers
from accelerate import DistributedType
from accelerate.optimizer import AcceleratedOptimizer

from gradpool._errors import InvalidArgumentError
from gradpool._frontend import alone
from gradpool._frontend.duties import Hooks
from gradpool._frontend.order import order_of
from gradpool._frontend.pool import Pool
from gradpool._frontend.progress import Plan
from gradpool._frontend.resuming import Resumed
from gradpool._frontend.stand_ins import PooledOptimizer, Schedule, follows_steps
from gradpool.transformers import _callbacks
from gradpool.transformers._loop import Loop


def _stand_alone(args: transformers.TrainingArguments) -> None:
    """Undoes what the arguments have made of the launcher's variables, and picks the device."""
    if args.fsdp or args.deepspeed or args.auto_find_batch_size:
        raise InvalidArgumentError(
            "each worker of a gradpool job has the whole model and the same batch size, so fsdp, "
            "deepspeed and auto_find_batch_size cannot be used"
        )
    if args.distributed_state and args.distributed_state.distributed_type != DistributedType.NO:
        alone.leave_accelerates_group()
        del args._setup_devices
        with alone.launcher_hidden():
            args._setup_devices  # noqa: B018
    if not args.use_cpu and (gpu := alone.own_gpu()):
        torch.cuda.set_device(gpu)
        args._setup_devices = args.distributed_state.device = gpu
        args._n_gpu = 1


class _EvenShare:
    """A loader with the length that it would have under DDP."""

    def __init__(self, loader: Any, workers: int) -> None:
        self.dataset, self._loader, self._workers = loader.dataset, loader, workers

    def __len__(self) -> int:
        return math.ceil(len(self._loader) / self._workers)


class Trainer(transformers.Trainer):
    """Takes transformers.Trainer's arguments, and one more.

    pool: The keywords of a DistributedOptimizer, or with "every" those of a LocalOptimizer.
    """

    optimizer: Any
    _losses: tuple[int, float]
    _reporters: _callbacks.Reporters

    def __init__(self, *arguments: Any, pool: Mapping[str, Any] | None = None, **options: Any):
        self._pool_options = {} if pool is None else pool
        self._runs = 0
        self._is_repeating = False  # What another worker has done and logged.
        self._is_job_stopped = False  # By a callback that only one worker has called.
        self._pool = self._new_pool()
        super().__init__(*arguments, **options)

    def create_accelerator_and_postprocess(self) -> None:
        _stand_alone(self.args)
        super().create_accelerator_and_postprocess()

    def _new_pool(self) -> Pool:
        hooks = Hooks(
            self._remember, self._recall, lambda is_main: self._reporters.on_main(is_main)
        )
        return Pool(self._pool_options, hooks, max(1, self._runs))

    def _remember(self) -> dict[str, Any]:
        own = {"is_stopped": self._is_job_stopped, "losses": self._losses}
        return _callbacks.remember(self) | own

    def _recall(self, memory: dict[str, Any]) -> None:
        self._is_job_stopped = memory["is_stopped"]
        self._losses = max(self._losses, memory["losses"])
        for entry in _callbacks.recall(self, memory):
            # Another worker has evaluated, since the main worker was too late.
            if self._pool.duties.is_main and "loss" not in entry:
                self._reporters.call("on_log", logs={k: entry[k] for k in entry if k != "step"})

    # ---- Planning ----

    def get_total_train_batch_size(self, args: transformers.TrainingArguments) -> int:
        return int(super().get_total_train_batch_size(args)) * self._pool.workers

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        share = _EvenShare(dataloader, self._pool.workers)
        return super().set_initial_training_values(args, share)

    def _inner_training_loop(self, *arguments: Any, **options: Any) -> Any:
        self._runs += 1
        if self._runs > 1:
            self._reporters.set_active(True)
            self._is_job_stopped, self._pool = False, self._new_pool()
            if isinstance(self.optimizer, PooledOptimizer):
                self.optimizer = self.optimizer.optimizer
        self._reporters = _callbacks.Reporters(self)
        self._losses = 0, 0.0  # How many steps' are known, and their sum.
        try:
            return super()._inner_training_loop(*arguments, **options)
        finally:
            self._pool.abandon()

    def _prepare_for_training(
        self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None
    ) -> Any:
        pool, args = self._pool, self.args
        if self.optimizer is not None:
            PooledOptimizer.check(self.optimizer)
        model, loader = super()._prepare_for_training(max_steps, train_dataloader, None)
        plain = self.optimizer
        while isinstance(plain, AcceleratedOptimizer):
            plain = plain.optimizer
        self.optimizer = self.callback_handler.optimizer = pool.adopt(plain)
        if follows_steps(self.lr_scheduler):
            pool.schedules.append(Schedule(self.lr_scheduler, 1))
        self._load_optimizer_and_scheduler(resume_from_checkpoint)
        self._load_scaler(resume_from_checkpoint)
        self._load_rng_state(resume_from_checkpoint)

        source = getattr(loader, "base_dataloader", loader)
        if isinstance(seeding := source.worker_init_fn, functools.partial):
            source.worker_init_fn = functools.partial(seeding, rank=alone.launched_rank())
        seed = args.seed if args.data_seed is None else args.data_seed
        order = order_of(source, seed, pool.workers)
        plan = pool.plan_for(order, args.gradient_accumulation_steps, args.max_steps <= 0)
        resumed = None if resume_from_checkpoint is None else self._resumed(plan)
        pool.join(self.model, order, plan, resumed)
        if not pool.is_local:
            pool.clip_average(args.max_grad_norm)
        self.state.global_step = pool.position
        # Any worker may come to be the main one, so each one's callbacks must get ready for that.
        _callbacks.set_process_zero(self.state, True)
        if self._is_job_stopped or pool.position >= max_steps:
            pool.say_ended()
        return model, loader

    def _resumed(self, plan: Plan) -> Resumed:
        steps, epochs = self.state.global_step, self.state.epoch or 0
        batches = plan.batches_for(steps)
        # The checkpoint's steps may have been of another size than ours.
        if plan.batches and abs(batches - epochs * plan.batches) >= plan.workers:
            batches = round(epochs * plan.batches)
        if self.args.ignore_data_skip:
            batches -= batches % (plan.batches or batches or 1)
        return Resumed(steps, batches)

    # ---- Training ----

    def _run_epoch(self, model: torch.nn.Module, **context: Any) -> None:
        """Runs them all, since only the job knows how many there are and where it is in them."""
        _callbacks.set_process_zero(self.state, False)
        self._pool.duties.check_main()
        Loop(self, self._pool, model, **context).run()
        self.control.should_training_stop = True

    def _evaluate(self, trial: Any, ignore_keys_for_eval: Any, skip_scheduler: bool = False) -> Any:
        evaluate = functools.partial(super()._evaluate, trial, ignore_keys_for_eval, skip_scheduler)
        if self._pool.duties.is_acting:
            return evaluate()
        with self._once(f"start at {self._pool.resumed_at}") as is_mine:  # For eval_on_start.
            return evaluate() if is_mine else {}

    def _finalize_training(self, *arguments: Any, **options: Any) -> Any:
        """It deletes old checkpoints, so one worker goes first."""
        steps = self.state.global_step - self._initial_global_step
        self._total_loss_scalar = steps * self._losses[1] / max(1, self._losses[0])
        self._pool.close()
        with self._pool.duties.once(self._key_of("end")) as is_mine:
            # As at on_train_begin, which every worker's callbacks have heard as process zero.
            _callbacks.set_process_zero(self.state, True)
            self._is_repeating = not is_mine
            try:
                return super()._finalize_training(*arguments, **options)
            finally:
                self._is_repeating = False

    # ---- What rank 0 did ----

    def _key_of(self, task: str) -> str:
        """Workers may hear at different steps that the job is stopped."""
        return task if self._is_job_stopped else f"{task} at {self.state.global_step}"

    @contextlib.contextmanager
    def _once(self, key: str) -> Iterator[bool]:
        with self._pool.duties.once(key) as is_mine:
            _callbacks.set_process_zero(self.state, is_mine)
            yield is_mine
        _callbacks.set_process_zero(self.state, self._pool.duties.is_main)

    def is_world_process_zero(self) -> bool:
        """Whether this is the job's main worker."""
        return self._pool.duties.is_rank_zero()

    def is_local_process_zero(self) -> bool:
        return self.is_world_process_zero()

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Every worker keeps the history, and the callbacks of one hear of it."""
        if self._is_repeating:
            return
        handler, everyone = self.callback_handler, self.callback_handler.callbacks
        if not self._pool.duties.is_rank_zero(asks=False):
            handler.callbacks = []
        try:
            super().log(logs, start_time)
        finally:
            handler.callbacks = everyone

    def _save_checkpoint(self, *arguments: Any, **options: Any) -> None:
        with self._pool.saving():
            super()._save_checkpoint(*arguments, **options)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Every worker may call it. One saves, and the rest return when the files are there."""
        duties = self._pool.duties
        if _internal_call or self.is_in_train:
            if _internal_call or duties.is_rank_zero():
                super().save_model(output_dir, _internal_call)
            return
        with duties.saving_once(output_dir or self.args.output_dir, "training_args.bin") as is_mine:
            if is_mine:
                super().save_model(output_dir)


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):
    """transformers.Seq2SeqTrainer, with the argument `pool`."""
