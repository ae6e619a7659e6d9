"""What Accelerator.prepare gives back for a loader, an optimizer and a scheduler."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.scheduler import AcceleratedScheduler
from accelerate.utils import send_to_device
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, IterableDataset, SequentialSampler

from gradpool._frontend.stand_ins import Schedule

if TYPE_CHECKING:
    from gradpool.accelerate._accelerator import Accelerator


class Loader:
    """A pass that trains is this worker's share of an epoch, and any other has all the data."""

    remainder = -1  # For gather_for_metrics: no batch is padded.

    def __init__(self, accelerator: "Accelerator", source: DataLoader[Any], whole: Any) -> None:
        """`whole` is what the plain Accelerator makes of `source`."""
        self.source, self.whole, self._accelerator = source, whole, accelerator
        self.epoch: int | None = None  # Of the next pass that trains, once that is known.
        self.end_of_dataloader = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("whole"), name)

    @property
    def is_shuffled(self) -> bool:
        sampler = getattr(self.source.batch_sampler, "sampler", self.source.batch_sampler)
        is_iterable = isinstance(self.source.dataset, IterableDataset)
        return not is_iterable and not isinstance(sampler or self.source.sampler, SequentialSampler)

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch
        self.whole.set_epoch(epoch)

    def __len__(self) -> int:
        """For the training loader an even share, as under DDP. A pass may be longer or shorter."""
        is_shared = self is self._accelerator._training_loader
        return math.ceil(len(self.whole) / (self._accelerator.num_processes if is_shared else 1))

    def __iter__(self) -> Iterator[Any]:
        accelerator = self._accelerator
        if accelerator._would_train_on(self):
            yield from self._share()
            return
        accelerator._whole_passes += 1
        try:
            yield from self.whole
        finally:
            accelerator._whole_passes -= 1

    def _share(self) -> Iterator[Any]:
        accelerator = self._accelerator
        pool = accelerator._join()
        epoch = pool.resumed_epoch if self.epoch is None else self.epoch
        duties, steps_before = pool.duties, pool.tally.steps
        accelerator.gradient_state._add_dataloader(self)
        accelerator._is_in_epoch = True
        duties.ended_epoch, duties.is_catching_up = None, False
        has_ended = False
        try:
            with contextlib.closing(pool.windows(epoch)) as windows:
                for window in windows:
                    pool.duties.poll()
                    accelerator.step, accelerator.sync_gradients = 0, True
                    for i, batch in enumerate(window, 1):
                        # This makes `accumulate` step on a short window.
                        self.end_of_dataloader = i == len(window) < pool.plan.window
                        yield self._on_device(batch)
            if not pool.tally.windows:
                yield from self._rehearse()
            has_ended = True
            is_beyond = (pool.progress.epochs, pool.steps_in_epoch) > (epoch + 1, 0)
            duties.ended_epoch, duties.is_catching_up = epoch, is_beyond and not pool.tally.steps
        finally:
            accelerator._is_in_epoch = self.end_of_dataloader = False
            accelerator.gradient_state._remove_dataloader(self)
            if has_ended or pool.tally.steps > steps_before:  # And not for a look at one batch.
                self.epoch = epoch + 1
                pool.tally.passes += 1

    def _rehearse(self) -> Iterator[Any]:
        """One batch that counts for nothing, for a worker that has come too late for an epoch.

        After its loop, a script expects to have a loss.
        """
        accelerator = self._accelerator
        buffers = [buffer for model in accelerator._models for buffer in model.buffers()]
        before = [buffer.clone() for buffer in buffers]
        accelerator._is_rehearsing, accelerator.sync_gradients = True, False
        try:
            yield from map(self._on_device, itertools.islice(self.source, 1))
        finally:
            accelerator._is_rehearsing, accelerator.sync_gradients = False, True
            accelerator._pool.member.worker.zero_grad()
            for buffer, value in zip(buffers, before, strict=True):
                buffer.detach().copy_(value)

    def _on_device(self, batch: Any) -> Any:
        device = getattr(self.whole, "device", self._accelerator.device)
        if device is None:
            return batch
        return send_to_device(batch, device, non_blocking=self._accelerator.non_blocking)


class Optimizer(AcceleratedOptimizer):
    def __init__(self, accelerator: "Accelerator", optimizer: torch.optim.Optimizer) -> None:
        self._accelerator = accelerator
        super().__init__(accelerator._pool.adopt(optimizer), False, accelerator.scaler)

    def step(
        self, closure: Callable[[], Any] | None = None, *, weight: float | None = None
    ) -> None:
        """weight: This worker's share of the mean, such as its tokens. By default its samples."""
        if not self.gradient_state.sync_gradients:
            return
        pool = self._accelerator._pool_for_gradients()
        if pool.is_at_rest:  # The loader has stepped on what was left at the end of its pass.
            return
        pool.check_schedules()
        pool.weight, before = weight, self._accelerator.global_step
        with pool.stepping(self.optimizer):
            super().step(closure)
        # With workers missing, a step may leave the job where it was. A script that counts its
        # steps by sync_gradients then keeps to the job's count, and does not end before the data.
        if self._accelerator.global_step == before and len(pool.optimizers) == 1:
            self.optimizer.zero_grad()
            self._accelerator.sync_gradients = not self._accelerator._is_in_epoch
            pool.tally.skips += 1

    def attach(self, scheduler: LRScheduler) -> None:
        """For a scheduler that is not to be prepared: it moves once in each of the job's steps."""
        pool = self._accelerator._pool
        pool.schedules.append(Schedule(scheduler, 1))
        if pool.has_joined:
            pool.attach(pool.schedules[-1])


class Scheduler(AcceleratedScheduler):
    """The job moves it: at each step or at each epoch, by where the script first calls `step`."""

    def __init__(self, accelerator: "Accelerator", scheduler: LRScheduler) -> None:
        with_optimizer = accelerator.step_scheduler_with_optimizer
        super().__init__(scheduler, accelerator._optimizers, with_optimizer)
        self._accelerator = accelerator
        # Accelerate steps a scheduler once for each process.
        rate = accelerator.num_processes if with_optimizer else 1
        self.schedule = Schedule(scheduler, None, rate)
        accelerator._pool.schedules.append(self.schedule)

    def step(self) -> None:
        accelerator = self._accelerator
        is_by_steps = accelerator._is_in_epoch or accelerator._training_loader is None
        is_skipped = is_by_steps and self.step_with_optimizer and not accelerator.sync_gradients
        if not (is_skipped or accelerator._is_rehearsing):
            accelerator._pool.note_call(self.schedule, is_by_steps)
