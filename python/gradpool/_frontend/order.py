"""The batches of a user's DataLoader, as something that a ledger can share out."""

import contextlib
import copy
import hashlib
import itertools
import random
from collections.abc import Iterator, Sized
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

from gradpool import _check
from gradpool._errors import InvalidArgumentError, error_for
from gradpool._loader import Piece, Stream, StreamReader, describe_dataset
from gradpool.torch._reading import Reading

_PROCESS_OPTIONS = (
    *("num_workers", "timeout", "worker_init_fn", "multiprocessing_context"),
    *("prefetch_factor", "persistent_workers"),
)
# A sampler that gives more samples than both of these is taken to be endless.
_ENDLESS_SAMPLES, _ENDLESS_REPEATS = 10_000_000, 20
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


def _size_of(batch: Any) -> int:
    return len(batch) if isinstance(batch, Sized) and not isinstance(batch, str | tuple) else 1


def _checksum(batches: list[Any]) -> str:
    digest = hashlib.sha256()
    for batch in batches:
        digest.update(repr(batch).encode())
    return digest.hexdigest()[:16]


def _undistribute(sampler: Any) -> None:
    """The ledger does a DistributedSampler's sharing."""
    sampler.rank, sampler.num_replicas = 0, 1
    sampler.num_samples = sampler.total_size = len(sampler.dataset)


class Sampled:
    """Every worker runs the loader's own sampler with the same seed, so any sampler will do.

    Position i of an epoch in the ledger is that sampler's i-th batch.
    """

    def __init__(self, loader: DataLoader[Any], seed: int, most: int | None = None) -> None:
        """An epoch ends after `most` batches."""
        self._is_batched = loader.batch_sampler is not None
        self._sampler: Any = loader.batch_sampler if self._is_batched else loader.sampler
        self._seed, self._most = seed, most
        size = len(loader.dataset) if isinstance(loader.dataset, Sized) else 0
        self._most_samples = max(_ENDLESS_SAMPLES, _ENDLESS_REPEATS * size)
        self._epochs = {0: self._sample(0)}  # The latest few.
        self._checksum = _checksum(self._epochs[0])
        # One with a generator of its own gives an epoch's order only after those of all before.
        self._has_state = _checksum(self._sample(0)) != self._checksum
        if self._has_state:  # The script's other passes must not move it on.
            self._sampler = copy.deepcopy(self._sampler, {id(loader.dataset): loader.dataset})
        self.batches: int = len(self._epochs[0])
        if not self.batches:
            raise InvalidArgumentError("the training DataLoader has no batches")
        self.dataset = describe_dataset(self.batches, 1, False, 0, False)
        options = {name: getattr(loader, name) for name in (*_PROCESS_OPTIONS, "pin_memory")}
        options["collate_fn"] = loader.collate_fn
        self.reading = Reading(loader.dataset, 1 if self._is_batched else None, options)

    def _sample(self, epoch: int) -> list[Any]:
        samplers: list[Any] = [self._sampler, getattr(self._sampler, "sampler", None)]
        for sampler in samplers:
            if isinstance(sampler, DistributedSampler):
                _undistribute(sampler)
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
            if isinstance(getattr(sampler, "generator", 0), torch.Generator | None):
                sampler.generator = torch.Generator().manual_seed(self._seed + epoch)
        batches, samples = [], 0
        with _seeded(self._seed + epoch):
            for batch in itertools.islice(self._sampler, self._most):
                batches.append(batch)
                if (samples := samples + _size_of(batch)) > self._most_samples:
                    raise InvalidArgumentError(
                        "the sampler seems never to end. Give it an epoch's length, and the job "
                        "will go on to further epochs"
                    )
        return batches

    def _batches_of(self, epoch: int) -> list[Any]:
        if epoch not in self._epochs:
            first = max(self._epochs) + 1 if self._has_state else epoch
            if first > epoch:
                raise error_for(
                    "FAILED_PRECONDITION",
                    f"the job has gone back to epoch {epoch}, and this worker's sampler cannot. "
                    "Start the worker again, or seed the sampler in its set_epoch",
                )
            for drawn in range(first, epoch + 1):
                self._epochs = dict(list(self._epochs.items())[-1:]) | {drawn: self._sample(drawn)}
        if len(batches := self._epochs[epoch]) != self.batches:
            raise InvalidArgumentError(
                f"the sampler has {len(batches)} batches in epoch {epoch}, and had {self.batches} "
                "in the first. A job needs the same number in each"
            )
        return batches

    def indices_of(self, piece: Piece) -> list[Any]:
        batch = self._batches_of(piece[0])[piece[1]]
        return list(batch) if self._is_batched else [batch]

    def size_of(self, pieces: list[Piece]) -> int:
        return _size_of(self._batches_of(pieces[0][0])[pieces[0][1]])

    def checksum(self) -> str:
        return self._checksum

    def ledger_after(self, batches: int) -> dict[str, Any]:
        """The state of a ledger in which the first so many, over all epochs, are trained."""
        epoch, place = divmod(batches, self.batches)
        lacking = [(epoch, place, self.batches)]
        return {"dataset": self.dataset, "epochs": [(0, epoch + 1)], "lacking": lacking}


class _ByPlace(Dataset[Any]):
    """An IterableDataset that has a length, indexed by an epoch and a place in it."""

    def __init__(self, dataset: Any) -> None:
        self._length, self._epoch = len(dataset), 0
        self._reader = StreamReader(Stream([0], partial(_stripe, dataset, 1, 1), by_epoch=True))

    def __len__(self) -> int:
        return self._length

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __iter__(self) -> Iterator[tuple[int, int]]:
        """As its own sampler."""
        return ((self._epoch, place) for place in range(self._length))

    def __getitem__(self, index: tuple[int, int]) -> Any:
        epoch, place = index
        if not (samples := self._reader.read((epoch, 0, 1, 0, place))):
            raise InvalidArgumentError(
                f"the dataset has the length {self._length}, and yet has no sample {place}"
            )
        return samples[0]


def _stripe(dataset: Any, size: int, stripes: int, stripe: int, epoch: int) -> Iterator[Any]:
    if hasattr(dataset, "set_epoch"):
        dataset.set_epoch(epoch)
    return (sample for i, sample in enumerate(dataset) if i // size % stripes == stripe)


class Striped:
    """For an IterableDataset of no length: a stream whose i-th file of n has every n-th batch.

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
    if isinstance(loader.dataset, Sized):
        data = _ByPlace(loader.dataset)
        options = {
            name: getattr(loader, name) for name in ("collate_fn", "pin_memory", "drop_last")
        }
        return Sampled(DataLoader(data, loader.batch_size, sampler=data, **options), seed, most)
    if most is not None:
        raise InvalidArgumentError(
            "an epoch of a dataset with no length cannot be cut short; limit the steps"
        )
    return Striped(loader, workers)
