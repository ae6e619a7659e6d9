"""Reading an ElasticLoader's pieces with a DataLoader, which has the processes and the pinning.

A DataLoader asks its sampler for a fixed number of tasks ahead, and stops when there is none. But
the ledger may give more batches at any time, so the sampler never ends: when nothing is planned,
its task is to do nothing.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeAlias

import torch
from torch.utils.data import DataLoader, Dataset, default_collate, default_convert, get_worker_info

from gradpool._errors import InvalidArgumentError, WrongTypeError
from gradpool._loader import Piece, Stream, StreamReader

# A piece, and unless the data is a stream its indices.
_Task: TypeAlias = tuple[Piece, list[int]] | None
Fetched: TypeAlias = tuple[Piece, int, Any] | None


def _only(convert: Callable[[Any], Any], samples: list[Any]) -> Any:
    return convert(samples[0])


def _as_it_is(fetched: Any) -> Any:
    return fetched


def _start_process(init: Callable[[int], None] | None, worker: int) -> None:
    """The user's code expects to find its own dataset there, and the class forbids setting it."""
    info = get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.dataset)  # type: ignore[union-attr]
    if init is not None:
        init(worker)


class _Pieces(Dataset[Fetched]):
    """Each of the DataLoader's processes has a copy."""

    def __init__(self, dataset: Any, batch_size: int, collate: Callable[[list[Any]], Any]) -> None:
        self.dataset = dataset
        self._batch_size = batch_size
        self._collate = collate
        self._reader: StreamReader | None = None

    def __getitem__(self, task: _Task) -> Fetched:
        if task is None:
            return None
        piece, indices = task
        if isinstance(self.dataset, Stream):
            self._reader = self._reader or StreamReader(self.dataset)
            samples = self._reader.read(piece)
            is_batch = len(samples) == self._batch_size
            return piece, len(samples), self._collate(samples) if is_batch else samples
        return piece, len(indices), self._collate(self.samples_at(indices))

    def samples_at(self, indices: list[int]) -> Any:
        if getattr(self.dataset, "__getitems__", None):
            return self.dataset.__getitems__(indices)
        return [self.dataset[index] for index in indices]

    def close(self) -> None:
        self._reader = None


class _Tasks:
    """The DataLoader gives these to its processes in turn, so each reader is one process."""

    def __init__(self) -> None:
        self.plan: Callable[[int], Piece | None] = lambda _: None
        self.indices_of: Callable[[Piece], list[Any]] = list

    def __iter__(self) -> Iterator[_Task]:
        plan, indices_of = self.plan, self.indices_of
        for turn in itertools.count():
            piece = plan(turn)
            yield None if piece is None else (piece, indices_of(piece))


class Reading:
    def __init__(self, dataset: Any, batch_size: int | None, options: dict[str, Any]) -> None:
        collate = options.pop("collate_fn", None)
        self._collate: Callable[[list[Any]], Any]
        if batch_size is None:
            self._collate = partial(_only, collate or default_convert)
        else:
            self._collate = collate or default_collate
        self._dataset, self._batch_size = dataset, batch_size or 1
        self._pieces = _Pieces(dataset, self._batch_size, self._collate)
        self._tasks = _Tasks()
        self._options = dict(options)
        # Results must come in turn, or a stream's file would pass from one process to another.
        options.pop("in_order", None)
        options["worker_init_fn"] = partial(_start_process, options.get("worker_init_fn"))
        try:
            self._loader = DataLoader(
                self._pieces, None, sampler=self._tasks, collate_fn=_as_it_is, **options
            )
        except TypeError as error:
            raise WrongTypeError(f"ElasticLoader takes DataLoader's options: {error}") from error
        except ValueError as error:
            raise InvalidArgumentError(str(error)) from error

    @property
    def depth(self) -> int:
        """How many pieces it reads ahead."""
        return self._loader.num_workers * (self._loader.prefetch_factor or 0)

    @contextlib.contextmanager
    def start(
        self,
        native: Any,
        indices_of: Callable[[Piece], list[Any]],
        plan: Callable[[int], Piece | None] | None = None,
        ranks: int = 1,
    ) -> Iterator[Callable[[], Fetched]]:
        """Gives the `fetch` of one pass. Processes start only once there is something to read.

        plan: In place of the native loader's, where so many `ranks` read.
        """
        native.read_ahead(self.depth * ranks, max(self._loader.num_workers, 1) * ranks, ranks)
        self._tasks.plan, self._tasks.indices_of = plan or native.plan, indices_of
        results: Iterator[Any] | None = None

        def fetch() -> Fetched:
            nonlocal results
            if results is None:
                results = iter(self._loader)
            if (fetched := next(results)) is None:
                return None
            # Pinning turns tuples into lists.
            return tuple(fetched[0]), fetched[1], fetched[2]

        try:
            yield fetch
        finally:
            results = None
            self._pieces.close()

    def join(self, samples: list[Any]) -> Any:
        """For a batch that is made of the ends of a stream's files."""
        if self._loader.pin_memory and torch.cuda.is_available():
            pinning = DataLoader([samples], None, collate_fn=self._collate, pin_memory=True)  # type: ignore[arg-type,var-annotated]
            return next(iter(pinning))
        return self._collate(samples)

    def everything(self, epoch: int, drop_last: bool) -> Iterator[Any]:
        """All the batches, in the data's own order."""
        size = self._batch_size
        if not isinstance(self._dataset, Stream):
            options = {**self._options, "drop_last": drop_last, "persistent_workers": False}
            yield from DataLoader(self._dataset, size, collate_fn=self._collate, **options)
            return
        files = range(len(self._dataset.files))
        samples = itertools.chain.from_iterable(self._dataset.samples(f, epoch) for f in files)
        while (batch := list(itertools.islice(samples, size))) and (
            len(batch) == size or not drop_last
        ):
            yield self.join(batch)
