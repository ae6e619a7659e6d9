"""The batches of a user's DataLoader, as something that a ledger can share out."""

import contextlib
import hashlib
import itertools
import random
from collections.abc import Iterator, Sized
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from gradpool import _check
from gradpool._errors import InvalidArgumentError
from gradpool._loader import Piece, Stream, describe_dataset
from gradpool.torch._reading import Reading

_PROCESS_OPTIONS = (
    *("num_workers", "timeout", "worker_init_fn", "multiprocessing_context"),
    *("prefetch_factor", "persistent_workers"),
)
_FILE_POSITIONS = 2**40  # Of each of a stream's files, as data.proto has it.


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """A sampler may draw from any of these, and the training must not notice."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


class Sampled:
    """Every worker runs the loader's own sampler with the same seed, so any sampler will do.

    Position i of an epoch in the ledger is that sampler's i-th batch.
    """

    def __init__(self, loader: DataLoader[Any], seed: int, most: int | None = None) -> None:
        """An epoch ends after `most` batches."""
        self._is_batched = loader.batch_sampler is not None
        self._sampler: Any = loader.batch_sampler if self._is_batched else loader.sampler
        self._seed, self._most = seed, most
        self._epoch = lru_cache(maxsize=2)(self._sample)
        self.batches: int = len(self._epoch(0))
        if not self.batches:
            raise InvalidArgumentError("the training DataLoader has no batches")
        self.dataset = describe_dataset(self.batches, 1, False, 0, False)
        options = {name: getattr(loader, name) for name in (*_PROCESS_OPTIONS, "pin_memory")}
        options["collate_fn"] = loader.collate_fn
        self.reading = Reading(loader.dataset, 1 if self._is_batched else None, options)

    def _sample(self, epoch: int) -> list[Any]:
        for sampler in (self._sampler, getattr(self._sampler, "sampler", None)):
            if isinstance(sampler, DistributedSampler):  # The ledger does its sharing.
                sampler.rank, sampler.num_replicas = 0, 1
                sampler.num_samples = sampler.total_size = len(sampler.dataset)  # type: ignore[arg-type]
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)  # type: ignore[union-attr]
            if isinstance(getattr(sampler, "generator", 0), torch.Generator | None):
                sampler.generator = torch.Generator().manual_seed(self._seed + epoch)  # type: ignore[union-attr]
        with _seeded(self._seed + epoch):
            return list(itertools.islice(self._sampler, self._most))

    def _batch(self, piece: Piece) -> Any:
        epoch, place = piece[:2]
        if len(batches := self._epoch(epoch)) != self.batches:
            raise InvalidArgumentError(
                f"the sampler has {len(batches)} batches in epoch {epoch}, and had {self.batches} "
                "in the first. A job needs the same number in each"
            )
        return batches[place]

    def indices_of(self, piece: Piece) -> list[Any]:
        batch = self._batch(piece)
        return list(batch) if self._is_batched else [batch]

    def size_of(self, pieces: list[Piece]) -> int:
        batch = self._batch(pieces[0])
        return len(batch) if isinstance(batch, Sized) and not isinstance(batch, str) else 1

    def checksum(self) -> str:
        digest = hashlib.sha256()
        for batch in self._epoch(0):
            digest.update(repr(batch).encode())
        return digest.hexdigest()[:16]

    def ledger_after(self, batches: int) -> dict[str, Any]:
        """The state of a ledger in which the first so many, over all epochs, are trained."""
        epoch, place = divmod(batches, self.batches)
        lacking = [(epoch, place, self.batches)]
        return {"dataset": self.dataset, "epochs": [(0, epoch + 1)], "lacking": lacking}


def _stripe(dataset: Any, size: int, stripes: int, stripe: int, epoch: int) -> Iterator[Any]:
    if hasattr(dataset, "set_epoch"):
        dataset.set_epoch(epoch)
    return (sample for i, sample in enumerate(dataset) if i // size % stripes == stripe)


class Striped:
    """For an IterableDataset: a stream whose i-th file of n has every n-th batch, from the i-th.

    The worker reads it itself. In a loader's process, such a dataset may give only a share.
    """

    batches = None

    def __init__(self, loader: DataLoader[Any], stripes: int) -> None:
        self._size, self._stripes = loader.batch_size or 1, stripes
        read = partial(_stripe, loader.dataset, self._size, stripes)
        stream = Stream(range(stripes), read, by_epoch=True)
        self.dataset = describe_dataset(stream, self._size, False, 0, loader.drop_last)
        options = {"collate_fn": loader.collate_fn, "pin_memory": loader.pin_memory}
        self.reading = Reading(stream, loader.batch_size, options)

    def indices_of(self, piece: Piece) -> list[Any]:
        return []

    def size_of(self, pieces: list[Piece]) -> int:
        return sum(end - begin for _, begin, end, _, _ in pieces)

    def checksum(self) -> str:
        return "a stream"

    def ledger_after(self, batches: int) -> dict[str, Any]:
        """As Sampled's. The length is unknown, so they are taken to be of the first epoch."""
        lacking = [
            (0, start + len(range(stripe, batches, self._stripes)) * self._size, end)
            for stripe in range(self._stripes)
            for start, end in [(stripe * _FILE_POSITIONS, (stripe + 1) * _FILE_POSITIONS)]
        ]
        return {"dataset": self.dataset, "epochs": [(0, 1)], "lacking": lacking}


def order_of(loader: Any, seed: int, workers: int, most: int | None = None) -> Sampled | Striped:
    if not isinstance(loader, DataLoader):
        raise _check.wrong_type("the training loader", loader, "one torch.utils.data.DataLoader")
    if not isinstance(loader.dataset, IterableDataset):
        return Sampled(loader, seed, most)
    if most is not None:
        raise InvalidArgumentError(
            "an epoch of an IterableDataset cannot be cut short in a gradpool job; limit the steps"
        )
    return Striped(loader, workers)
