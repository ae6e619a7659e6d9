"""Sharing out a dataset among whoever is there."""

import contextlib
import math
import time
import weakref
from collections import deque
from collections.abc import Iterator, Sized

import torch

from gradpool import _check
from gradpool._errors import InvalidArgumentError, error_for, warn
from gradpool._results import PartClaim
from gradpool.torch._optimizer import DistributedOptimizer, open_optimizers, world_size
from gradpool.torch._state import POLL_SECONDS

_DEFAULT_PARTS = 1024

# The epochs that each optimizer's worker has begun, and the sampler that began each.
_begun: "weakref.WeakKeyDictionary[DistributedOptimizer, dict[str, weakref.ref[ElasticSampler]]]"
_begun = weakref.WeakKeyDictionary()


class _Progress:
    """Tells how many of the indices that were drawn have been trained on.

    A DataLoader draws some batches ahead, but a fixed number. So what it draws between the first
    two steps is what one step consumes.
    """

    def __init__(self, optimizer: DistributedOptimizer) -> None:
        self.drawn = 0
        self._optimizer = optimizer
        self._steps_before = optimizer._job.steps_taken
        self._drawn_by_step: dict[int, int] = {}

    def draw(self) -> None:
        self.trained()
        self.drawn += 1

    def trained(self) -> int:
        steps = self._optimizer._job.steps_taken - self._steps_before
        if steps and len(self._drawn_by_step) < 2:
            self._drawn_by_step.setdefault(steps, self.drawn)
        if len(self._drawn_by_step) < 2:
            return 0
        (first, early), (second, later) = self._drawn_by_step.items()
        return min(self.drawn, steps * (later - early) // (second - first))


class ElasticSampler(torch.utils.data.Sampler[int]):
    """Replaces DistributedSampler, with no rank and no process group.

    An epoch is cut into parts, which workers claim as they need them: a fast worker gets more, and
    a late one gets what is left. The parts that a dead worker had not trained on go to another.

    dataset: Or its length.
    optimizer: By default the only DistributedOptimizer that is open when iteration starts.
    seed: The same on every worker.
    part_size: How many samples a claim is for. By default about a thousandth of the dataset.
    name: Tells apart the samplers of one job that have the same size and seed.
    """

    def __init__(
        self,
        dataset: Sized | int,
        optimizer: DistributedOptimizer | None = None,
        *,
        shuffle: bool = True,
        seed: int = 0,
        part_size: int | None = None,
        name: str = "data",
    ) -> None:
        self._size = len(dataset) if isinstance(dataset, Sized) else _check.integer("size", dataset)
        if optimizer is not None and not isinstance(optimizer, DistributedOptimizer):
            raise _check.wrong_type("optimizer", optimizer, "a DistributedOptimizer")
        if part_size is None:
            part_size = max(1, math.ceil(self._size / _DEFAULT_PARTS))
        elif _check.integer("part_size", part_size) < 1:
            raise InvalidArgumentError(f"part_size is {part_size}; it must be at least 1")
        self._optimizer = optimizer
        self._shuffle = _check.flag("shuffle", shuffle)
        self._seed = _check.integer("seed", seed)
        self._part_size = int(part_size)
        self._parts = math.ceil(self._size / self._part_size)
        self._name = _check.text("name", name)
        self.epoch = 0
        # The parts in this worker's hands, each with the count of draws at which it ends.
        self._held: deque[tuple[int, int]] = deque()
        self._key = ""

    def set_epoch(self, epoch: int) -> None:
        """Picks the epoch, which otherwise rises after each full pass. A finished one is empty."""
        self.epoch = _check.integer("epoch", epoch)

    def __len__(self) -> int:
        """An even share among $WORLD_SIZE workers. The true number depends on who is there."""
        return math.ceil(self._size / world_size())

    def _find_optimizer(self) -> DistributedOptimizer:
        if self._optimizer is not None:
            return self._optimizer
        if len(found := list(open_optimizers)) != 1:
            raise error_for(
                "FAILED_PRECONDITION",
                f"this process has {len(found)} open DistributedOptimizers, so ElasticSampler "
                "needs to be given one",
            )
        return found[0]

    def __iter__(self) -> Iterator[int]:
        optimizer = self._find_optimizer()
        epoch = self.epoch
        key = f"{self._name} of {self._size} samples with seed {self._seed}, epoch {epoch}"
        is_repeat = self._begin(optimizer, key)
        if key != self._key:  # The loop broke out of another epoch, and is done with it.
            self._finish(optimizer, math.inf)
        again = [part for part, _ in self._held]
        self._key = key
        self._held = deque((part, self._size + 1) for part in again)

        if self._shuffle:
            generator = torch.Generator().manual_seed(self._seed + epoch)
            order = torch.randperm(self._size, generator=generator, device="cpu")
        else:
            order = torch.arange(self._size, device="cpu")
        progress = _Progress(optimizer)
        while True:
            if again:
                part: int | None = again.pop(0)
                self._held.popleft()
            else:
                part = self._next_part(optimizer, progress.trained())
            if part is None:
                break
            indices = order[part * self._part_size : (part + 1) * self._part_size].tolist()
            self._held.append((part, progress.drawn + len(indices)))
            for index in indices:
                progress.draw()
                yield index
        self.epoch = epoch + 1
        if is_repeat and self._size and not progress.drawn:
            warn(
                f"this worker has been through {key} before, so it is empty now. For another "
                "pass, call set_epoch with a new epoch or give the sampler another name="
            )

    def _begin(self, optimizer: DistributedOptimizer, key: str) -> bool:
        """Whether this worker has begun this epoch before."""
        begun = _begun.setdefault(optimizer, {})
        is_repeat = key in begun
        if is_repeat and begun[key]() not in (None, self):
            raise InvalidArgumentError(
                f"another ElasticSampler of this optimizer has begun {key}, and the two would "
                "share one pass. Give each its own name="
            )
        begun[key] = weakref.ref(self)
        return is_repeat

    def _release(self, trained: float) -> list[int]:
        finished = []
        while self._held and self._held[0][1] <= trained:
            finished.append(self._held.popleft()[0])
        return finished

    def _finish(self, optimizer: DistributedOptimizer, trained: float) -> None:
        if finished := self._release(trained):
            with contextlib.suppress(InvalidArgumentError):  # As in _claim.
                optimizer.model.finish_parts(self._key, self._parts, finished)

    def _claim(self, optimizer: DistributedOptimizer, trained: float) -> PartClaim:
        try:
            return optimizer.model.claim_part(self._key, self._parts, self._release(trained))
        except InvalidArgumentError:
            # The job was rolled back, and the epoch begins again.
            self._held.clear()
            return optimizer.model.claim_part(self._key, self._parts)

    def _next_part(self, optimizer: DistributedOptimizer, trained: int) -> int | None:
        claim = self._claim(optimizer, trained)
        if claim.part is not None:
            return claim.part
        # The last few indices are trained on only after this iterator has ended. If their parts
        # stayed unfinished, the workers would wait for each other.
        claim = self._claim(optimizer, math.inf)

        # Others still hold parts, and may yet die. This worker stands by, and keeps their steps
        # from waiting for it. Once nothing has moved for longer than a lease, none of them is dead.
        seen, since = None, time.monotonic()
        while claim.part is None and claim.unfinished:
            info = optimizer.model.info()
            if (info.step, claim.unfinished) != seen:
                seen, since = (info.step, claim.unfinished), time.monotonic()
            elif time.monotonic() - since > 1.25 * info.settings["lease"]:
                break
            if info.num_accumulated and not info.settings["repeat_pushes"]:
                optimizer.skip()
            else:
                time.sleep(POLL_SECONDS)
            claim = self._claim(optimizer, math.inf)
        return claim.part
