"""A DataLoader whose batches the job's ledger shares out."""

import contextlib
import gc
import math
import threading
import weakref
from collections.abc import Callable, Iterator, Sized
from functools import partial
from typing import Any

import torch
from torch.utils.data import IterableDataset

from gradpool import _check
from gradpool._errors import InvalidArgumentError, WrongTypeError, error_for
from gradpool._loader import Drawn, Outcome, Passes, Stream, describe_dataset
from gradpool.torch import _gradients
from gradpool.torch._ranks.dealer import Dealer, Pass
from gradpool.torch._reading import Fetched, Reading
from gradpool.torch._worker import Worker, open_optimizers, world_size

_NOT_TAKEN = {
    "sampler": "To train on some samples, or on some more often, pass a torch.utils.data.Subset",
    "batch_sampler": "To choose the batches, pass a dataset of batches and batch_size=None",
}

# The loader that each optimizer's worker last used under each name.
_users: "weakref.WeakKeyDictionary[Worker, dict[str, weakref.ref[ElasticLoader]]]"
_users = weakref.WeakKeyDictionary()


class ElasticLoader:
    """Replaces a DataLoader and its DistributedSampler, with no rank and no process group.

    Each batch of an epoch is in exactly one step of the job, whatever is stale, killed or restored
    on the way. `optimizer.step()` names the batches that were handed out since the last step.

    dataset: One that can be indexed, or a gradpool.Stream.
    batch_size, shuffle, seed, drop_last: The same on every worker. In a group, each rank gets
        batches of that size.
    name: Tells a job's datasets apart.
    optimizer: By default the only one of gradpool's that is open when a pass begins.
    options: The rest of DataLoader's, such as `num_workers`, `collate_fn` and `pin_memory`.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool = True,
        *,
        seed: int = 0,
        drop_last: bool = False,
        name: str = "data",
        optimizer: Worker | None = None,
        **options: Any,
    ) -> None:
        if isinstance(dataset, IterableDataset) or not (
            isinstance(dataset, Stream)
            or (isinstance(dataset, Sized) and hasattr(dataset, "__getitem__"))
        ):
            raise _check.wrong_type(
                "dataset", dataset, "a dataset that can be indexed, or gradpool.Stream(files, read)"
            )
        if optimizer is not None and not isinstance(optimizer, Worker):
            raise _check.wrong_type(
                "optimizer", optimizer, "a DistributedOptimizer or a LocalOptimizer"
            )
        for option, cure in _NOT_TAKEN.items():
            if options.pop(option, None) is not None:
                raise InvalidArgumentError(f"ElasticLoader is its own {option}. {cure}")
        self.dataset, self.batch_size, self.drop_last = dataset, batch_size, drop_last
        size = 1 if batch_size is None else batch_size
        self._describe = partial(describe_dataset, dataset, size, shuffle, seed, drop_last)
        self._describe()
        self._name = _check.text("name", name)
        self._optimizer = optimizer
        self._reading = Reading(dataset, batch_size, options)
        self._bound: tuple[weakref.ref[Worker], Any, Passes] | None = None
        self._chosen_epoch: int | None = None

    @property
    def epoch(self) -> int:
        """That of the pass in progress or to come."""
        if self._chosen_epoch is not None:
            return self._chosen_epoch
        return 0 if self._bound is None else int(self._bound[1].epoch)

    def set_epoch(self, epoch: int) -> None:
        """Picks the next pass's epoch, which otherwise begins at 0 and rises when a pass ends."""
        if _check.integer("epoch", epoch) < 0:
            raise InvalidArgumentError(f"epoch is {epoch}; it must be at least 0")
        self._chosen_epoch = int(epoch)

    def __len__(self) -> int:
        """An even share of the batches among $WORLD_SIZE workers, or the ranks of `start_quorum`
        groups. A pass may have more or fewer.
        """
        if isinstance(self.dataset, Stream):
            raise WrongTypeError("a loader of a stream has no length")
        batches = len(self.dataset) / (self.batch_size or 1)
        optimizers = self._possible_optimizers()
        processes = max([world_size(), *(optimizer._planned_ranks for optimizer in optimizers)])
        return math.ceil((math.floor if self.drop_last else math.ceil)(batches) / processes)

    def __iter__(self) -> Iterator[Any]:
        with contextlib.closing(self.read_ahead()) as batches:
            for batch, begin in batches:
                begin()
                yield batch

    def read_ahead(self) -> Pass:
        """A pass for a wrapper that fetches batches before the loop has them.

        It gives each batch with a function, which the wrapper calls as it hands that batch on.
        """
        if not torch.is_grad_enabled():
            yield from self._read_everything()
            return
        optimizer = self._find_optimizer()
        native, passes = self._bind(optimizer)
        if self._chosen_epoch is not None:
            native.set_epoch(self._chosen_epoch)
            self._chosen_epoch = None
        reading = self._reading
        if optimizer._ranks is None:
            with reading.start(native, native.indices_of) as fetch:
                yield from self._serve(optimizer, native, passes.serve, fetch, reading.join)
        else:
            dealer = Dealer(optimizer._ranks, native, reading, passes.is_whole)
            serve = partial(passes.serve, pick=list)
            yield from dealer.deal(self._serve(optimizer, native, serve, dealer.fetch, dealer.join))

    def _serve(
        self,
        optimizer: Worker,
        native: Any,
        serve: Callable[..., Any],
        fetch: Callable[[], Fetched],
        join: Callable[[list[Any]], Any],
    ) -> Pass:
        hand = Hand(optimizer, native)
        hand.put_back_if_discarded()
        optimizer._job.begin_pass()
        optimizer._job.tails.pop(self._name, None)
        with contextlib.closing(serve(hand.await_batch, fetch, join, hand.num_trained)) as batches:
            for drawn, batch in batches:
                optimizer._job.begin_batch()
                yield batch, partial(hand.begin, drawn)
        hand.end_pass(self._name)

    def _read_everything(self) -> Iterator[tuple[Any, Callable[[], None]]]:
        """Under no_grad nothing is trained, so the pass is this worker's alone."""
        optimizers = self._possible_optimizers()
        steps = [optimizer._job.steps_taken for optimizer in optimizers]
        for batch in self._reading.everything(self.epoch, self.drop_last):
            yield batch, lambda: None
            if steps != [optimizer._job.steps_taken for optimizer in optimizers]:
                raise error_for(
                    "FAILED_PRECONDITION",
                    "this pass began under no_grad, so its batches are not counted, and yet the "
                    "optimizer has stepped. Begin a training pass with gradients enabled",
                )

    def _possible_optimizers(self) -> list[Worker]:
        return [self._optimizer] if self._optimizer else _of_this_thread()

    def _find_optimizer(self) -> Worker:
        if self._optimizer is not None:
            return self._optimizer
        for collects in (False, True):
            if collects:
                gc.collect()  # An optimizer that was dropped lingers if it has a scheduler.
            if len(found := _of_this_thread() or open_optimizers()) == 1:
                return found[0]
            count = len(found)
            del found
        raise error_for(
            "FAILED_PRECONDITION",
            f"this process has {count} open optimizers of gradpool's, so ElasticLoader needs to be "
            "given one, as optimizer=",
        )

    def _bind(self, optimizer: Worker) -> tuple[Any, Passes]:
        dataset = self._describe()
        native = optimizer.model._native.loader(dataset, self._name)
        users = _users.setdefault(optimizer, {})
        if self._has_rival(users):
            gc.collect()
            if self._has_rival(users):
                raise InvalidArgumentError(
                    f"another ElasticLoader of this optimizer has other data under the name "
                    f"{self._name!r}. Give each its own name="
                )
        users[self._name] = weakref.ref(self)
        if self._bound is None or self._bound[0]() is not optimizer:
            self._bound = weakref.ref(optimizer), native, Passes(native, dataset)
        return self._bound[1:]

    def _has_rival(self, users: dict[str, "weakref.ref[ElasticLoader]"]) -> bool:
        other = users[self._name]() if self._name in users else None
        return other is not None and other.dataset is not self.dataset


def _of_this_thread() -> list[Worker]:
    return [o for o in open_optimizers() if o._thread == threading.get_ident()]


class Hand:
    """Keeps the batches that the loop has been handed in step with its gradients."""

    def __init__(self, optimizer: Worker, native: Any) -> None:
        self._optimizer = optimizer
        self._groups = optimizer.param_groups
        self._native = native
        self._epoch = native.epoch
        self._at_start = _gradients.signature(self._groups)
        self._num_begun = 0
        self._before_last: object = None  # The gradients' signature when the last batch was begun.

    def begin(self, drawn: Drawn) -> None:
        is_summing = self._native.num_in_hand > 0
        self._before_last = _gradients.signature(self._groups) if is_summing else None
        self._native.begin(drawn.ticket)
        self._num_begun += 1

    def num_trained(self) -> int:
        """How many of the batches in hand the gradients have."""
        if not (count := int(self._native.num_in_hand)) or not _gradients.has_unpushed(
            self._groups
        ):
            return 0
        return count - (self._before_last == _gradients.signature(self._groups))

    def put_back_if_discarded(self) -> None:
        if self._native.num_in_hand and not _gradients.has_unpushed(self._groups):
            self._native.put_back(0, None)

    def end_pass(self, name: str) -> None:
        native, job = self._native, self._optimizer._job
        job.end_pass()
        if not (in_hand := native.num_in_hand):
            return
        has_unpushed = _gradients.has_unpushed(self._groups)
        is_unchanged = self._at_start == _gradients.signature(self._groups)
        if 0 < self._num_begun <= in_hand and (is_unchanged or not has_unpushed):
            # Nothing was trained, as when the loop evaluates or takes statistics.
            native.put_back(in_hand - self._num_begun, None)
            native.set_epoch(self._epoch)
        elif has_unpushed:
            job.tails[name] = partial(_await_rest_of_epoch, native)

    def await_batch(self) -> bool:
        optimizer, job = self._optimizer, self._optimizer._job
        others: list[Callable[[], None]] | None = None
        while True:
            is_summing = self._native.num_in_hand > 0
            at = _gradients.computed_at(self._groups, job.held) if is_summing else job.held
            outcome, latest = self._native.await_batch(others is not None, at)
            if outcome == Outcome.BUSY:
                # Whoever has the missing batches may need a step of those to get on.
                name = optimizer.model.name
                others = [o._step_aside() for o in _of_this_thread() if o.model.name != name]
                continue
            if outcome == Outcome.STALE:
                (optimizer._ranks or optimizer).zero_grad()
            if latest not in (None, job.held) and not _gradients.has_unpushed(self._groups):
                job.catch_up(keeps_buffers=outcome != Outcome.STALE)
            for come_back in others or ():
                come_back()
            if outcome != Outcome.STALE:
                break
        return bool(outcome == Outcome.MORE)


def _await_rest_of_epoch(native: Any, optimizer: Worker) -> None:
    """A tail may be pushed while others still train, and what follows it expects the epoch over."""
    next_epoch = native.epoch
    native.set_epoch(next_epoch - 1)
    try:
        if Hand(optimizer, native).await_batch():
            native.put_back(0, None)  # Batches have come free, and are left to a later pass.
    finally:
        native.set_epoch(next_epoch)
