"""accelerate.Accelerator, as one of a job's workers."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import accelerate
import torch
from accelerate.utils import recursively_apply
from torch.utils.hooks import RemovableHandle

from gradpool._errors import InvalidArgumentError, error_for
from gradpool._frontend import alone
from gradpool._frontend.duties import Hooks
from gradpool._frontend.order import order_of
from gradpool._frontend.pool import Pool, refuse_clipping
from gradpool._frontend.progress import Plan
from gradpool._frontend.resuming import Resumed
from gradpool._frontend.stand_ins import follows_steps
from gradpool.accelerate._prepared import Loader, Optimizer, Scheduler
from gradpool.torch import ElasticLoader, _state


class Accelerator(accelerate.Accelerator):
    """Takes accelerate.Accelerator's arguments, and one more.

    pool: The keywords of a DistributedOptimizer, or with "every" those of a LocalOptimizer.

    The worker joins when its loop begins to train, with whatever has been prepared and loaded.
    """

    def __init__(self, *arguments: Any, pool: Mapping[str, Any] | None = None, **options: Any):
        hooks = Hooks(self._remember, self._recall, self._on_main)
        self._pool = Pool({} if pool is None else pool, hooks)
        self._loaders: list[Loader] = []
        self._forward_hooks: list[RemovableHandle] = []
        self._is_in_epoch = self._is_rehearsing = False
        self._whole_passes = 0  # That are under way.
        self._trains_in_eval_mode = False
        self._triggers_set = self._triggers_seen = 0
        self._loaded_processes: int | None = None  # Of the run that saved the loaded state.
        self._skipped: int | None = None
        self._start_trackers: Callable[[], None] | None = None
        alone.leave_accelerates_group()
        gpu = alone.own_gpu()
        with alone.launcher_hidden():
            super().__init__(*arguments, **options)
        if gpu and self.device.type == "cuda":
            torch.cuda.set_device(gpu)
            self.state.device = accelerate.PartialState().device = gpu
        if self.split_batches or options.get("fsdp_plugin") or options.get("deepspeed_plugin"):
            raise InvalidArgumentError(
                "each worker of a gradpool job has the whole model and whole batches, so "
                "split_batches, FSDP and DeepSpeed cannot be used"
            )

    @property
    def num_processes(self) -> int:
        """The workers that the job is planned for."""
        return self._pool.workers

    @property
    def global_step(self) -> int:
        """The job's. A loop's own count lags on a worker that is slow or has joined late."""
        pool = self._pool
        return pool.progress.position(pool.member.step_count, True) if pool.has_joined else 0

    # ---- Preparing ----

    def prepare(self, *objects: Any, **options: Any) -> Any:
        if any(isinstance(one, ElasticLoader) for one in objects):
            raise InvalidArgumentError("prepare a plain DataLoader, which is then shared out")
        return super().prepare(*objects, **options)

    def prepare_model(self, model: torch.nn.Module, *arguments: Any, **options: Any) -> Any:
        self._trains_in_eval_mode |= not model.training  # As from_pretrained leaves it.
        hook = model.register_forward_pre_hook(lambda *_: self._join_without_loader())
        self._forward_hooks.append(hook)
        return super().prepare_model(model, *arguments, **options)

    def prepare_data_loader(self, data_loader: Any, device_placement: Any = None, **_: Any) -> Any:
        if isinstance(data_loader, Loader):
            return data_loader
        is_placed = self.device_placement if device_placement is None else device_placement
        whole = accelerate.data_loader.prepare_data_loader(
            data_loader, self.device, 1, 0, put_on_device=is_placed, non_blocking=self.non_blocking
        )
        self._loaders.append(Loader(self, data_loader, whole))
        return self._loaders[-1]

    def prepare_optimizer(self, optimizer: torch.optim.Optimizer, **_: Any) -> Any:
        if not isinstance(optimizer, Optimizer):
            self._optimizers.append(optimizer := Optimizer(self, optimizer))
        return optimizer

    def prepare_scheduler(self, scheduler: Any) -> Any:
        if not follows_steps(scheduler):
            return super().prepare_scheduler(scheduler)
        self._schedulers.append(Scheduler(self, scheduler))
        return self._schedulers[-1]

    # ---- Joining ----

    @property
    def _training_loader(self) -> Loader | None:
        if self._pool.has_joined:
            return self._joined_with
        return max(self._loaders, key=lambda loader: loader.is_shuffled, default=None)

    def _would_train_on(self, loader: Loader) -> bool:
        if loader is not self._training_loader or not self._optimizers:
            return False
        is_training = any(model.training for model in self._models)
        self._trains_in_eval_mode &= not is_training
        return torch.is_grad_enabled() and (is_training or self._trains_in_eval_mode)

    def _join_without_loader(self) -> None:
        if not self._loaders and self._optimizers and torch.is_grad_enabled():
            self._join()

    def _join(self) -> Pool:
        pool = self._pool
        if pool.has_joined:
            return pool
        if not self._models:
            raise InvalidArgumentError("prepare the model too, since its weights must travel")
        self._joined_with = loader = self._training_loader
        seed = self.dataloader_config.data_seed or 0
        order = None if loader is None else order_of(loader.source, seed, pool.workers)
        plan = pool.plan_for(order, self.gradient_accumulation_steps, is_by_epochs=True)
        net = self._models[0] if len(self._models) == 1 else torch.nn.ModuleList(self._models)
        pool.join(net, order, plan, self._resumed(plan))
        for hook in self._forward_hooks:
            hook.remove()
        pool.watch(self._optimizers[0])
        return pool

    def _resumed(self, plan: Plan) -> Resumed | None:
        """A plain checkpoint has its step only in the optimizer or in the scheduler."""
        if self._loaded_processes is None:
            return None
        steps = _state.count_updates(self._optimizers[0].optimizer.optimizer.state)
        if steps is None and self._pool.schedules:
            steps = self._pool.schedules[0].position // self._loaded_processes
        batches = plan.batches_for(steps or 0)
        if self._skipped is not None:
            skipped, whole = self._skipped * plan.workers, plan.batches
            batches = batches - batches % whole + min(skipped, whole) if whole else skipped
        return Resumed(steps or 0, batches)

    def _pool_for_gradients(self) -> Pool:
        if not self._pool.has_joined or (self._whole_passes and not self._is_in_epoch):
            raise error_for(
                "FAILED_PRECONDITION",
                "this gradient is not of a batch that the job has shared out. It trains on one "
                "prepared loader: the first that shuffles, or else the first. Loop over that one, "
                "after model.train() and with gradients enabled",
            )
        return self._pool

    # ---- Training ----

    def _do_sync(self) -> None:
        if not self._is_rehearsing:
            super()._do_sync()

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> Any:
        """The server clips the workers' mean. The norm that is returned is this worker's."""
        if self._is_rehearsing:
            return torch.zeros(())
        if self._pool.is_local:
            return super().clip_grad_norm_(parameters, max_norm, norm_type)
        given = [parameters] if torch.is_tensor(parameters) else list(parameters)
        self._pool_for_gradients().clip_average(max_norm, norm_type, given)
        return super().clip_grad_norm_(given, torch.inf)

    def clip_grad_value_(self, parameters: Iterable[torch.Tensor], clip_value: float) -> None:
        if not self._pool.is_local:
            refuse_clipping("by value")
        super().clip_grad_value_(parameters, clip_value)

    def _for_everyone(self, tensor: Any, scale: Callable[[torch.Tensor], torch.Tensor]) -> Any:
        """No worker waits for another's numbers, so in a training pass its own stand for all."""
        if not self._is_in_epoch or self._whole_passes:
            return tensor
        return recursively_apply(lambda t: scale(t) if t.numel() == 1 else t, tensor)

    def gather(self, tensor: Any) -> Any:
        return self._for_everyone(super().gather(tensor), lambda t: t.repeat(self.num_processes))

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        own = super().reduce(tensor, reduction, scale)
        return (
            self._for_everyone(own, lambda t: t * self.num_processes) if reduction == "sum" else own
        )

    def set_trigger(self) -> None:
        """The others' check_trigger is true within a second or so."""
        self._triggers_set = self._triggers_seen + 1
        self._pool.duties.remember()

    def check_trigger(self) -> bool:
        if self._pool.has_joined:
            self._pool.duties.poll(at_once=not self._is_in_epoch)
        is_set, self._triggers_seen = self._triggers_set > self._triggers_seen, self._triggers_set
        return is_set

    def _remember(self) -> int | None:
        return self._triggers_set or None

    def _recall(self, triggers: int) -> None:
        self._triggers_set = max(self._triggers_set, triggers)

    def end_training(self) -> None:
        self._pool.close()
        super().end_training()

    # ---- What rank 0 did ----

    @property
    def is_main_process(self) -> bool:
        """Whether this is the job's main worker. Until it has joined, a machine's first is."""
        return self._pool.duties.is_rank_zero(asks=not self._is_in_epoch)

    @property
    def is_local_main_process(self) -> bool:
        return self.is_main_process

    def on_main_process(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def if_main(*arguments: Any, **options: Any) -> Any:
            return function(*arguments, **options) if self.is_main_process else None

        return if_main

    on_local_main_process = on_main_process

    def main_process_first(self) -> Any:
        """The workers of a machine take turns."""
        return alone.machine_lock()

    local_main_process_first = main_process_first

    def print(self, *arguments: Any, **options: Any) -> None:
        if self.is_main_process:
            super().print(*arguments, **options)

    def init_trackers(self, *arguments: Any, **options: Any) -> None:
        """They start on a worker once it is the main worker."""
        self._start_trackers = functools.partial(super().init_trackers, *arguments, **options)
        self._on_main(self._pool.duties.is_main)

    def _on_main(self, is_main: bool) -> None:
        if is_main and (start := self._start_trackers):
            self._start_trackers = None
            start()

    def log(self, *arguments: Any, **options: Any) -> None:
        if self.is_main_process:
            self._on_main(True)
            super().log(*arguments, **options)

    def task(self, key: str) -> contextlib.AbstractContextManager[bool]:
        """`with accelerator.task("evaluate 3") as mine:` gives True to one worker.

        The others wait, and one takes over if that worker dies.
        """
        return self._join().duties.once(key)

    def save(self, obj: Any, f: Any, *arguments: Any, **options: Any) -> None:
        with self._pool.duties.saving_once(f) as is_mine:
            if is_mine:
                super().save(obj, f, *arguments, **options)

    def save_model(self, model: Any, save_directory: Any, *arguments: Any, **options: Any) -> None:
        with self._pool.duties.saving_once(save_directory) as is_mine:
            if is_mine:
                super().save_model(model, save_directory, *arguments, **options)

    def save_state(self, output_dir: Any = None, *arguments: Any, **options: Any) -> Path:
        """Every worker may call it. One saves, and the rest return when the files are there."""
        project = self.project_configuration
        with self._pool.duties.saving_once(output_dir) as is_mine:
            if is_mine and project.automatic_checkpoint_naming:
                project.iteration = self._last_checkpoint() + 1  # Others may have saved before.
            if is_mine:
                with self._pool.saving():
                    super().save_state(output_dir, *arguments, **options)
        if not project.automatic_checkpoint_naming:
            return Path(output_dir)
        return Path(self.project_dir, "checkpoints", f"checkpoint_{self._last_checkpoint()}")

    def _last_checkpoint(self) -> int:
        folders = Path(self.project_dir).glob("checkpoints/checkpoint_*")
        return max((int(re.sub(r"\D", "", folder.name) or -1) for folder in folders), default=-1)

    def load_state(self, input_dir: Any = None, *arguments: Any, **options: Any) -> None:
        """A worker that starts up while others train joins them, and loads nothing into the job."""

        def note_folder(models: Any, folder: str) -> None:
            self._loaded_processes = max(1, len(list(Path(folder).glob("random_states_*"))))

        with self.register_load_state_pre_hook(note_folder):
            super().load_state(input_dir, *arguments, **options)
        if self._pool.has_joined:
            self._pool.load_again(self._resumed(self._pool.plan) or Resumed(0, 0))
            if self._training_loader is not None:
                self._training_loader.epoch = None

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        """A checkpoint of gradpool's knows its batches. For a plain one, this tells them."""
        if dataloader is not self._training_loader:
            return super().skip_first_batches(getattr(dataloader, "whole", dataloader), num_batches)
        self._skipped = num_batches
        self._loaded_processes = self._loaded_processes or 1
        return dataloader
