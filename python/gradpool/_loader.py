"""Sharing out data among a model's workers, by the ledger that the server keeps."""

import contextlib
import enum
import itertools
import operator
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gradpool import _check
from gradpool._arrays import Array
from gradpool._errors import Error, InvalidArgumentError, error_for
from gradpool._handle import Native

# For a call that only spares others a wait, and so must not hold up this worker's exit.
PARTING_SECONDS = 2.0

# Its epoch, the begin and end of its positions, and for a stream its file and its first sample.
Piece: TypeAlias = tuple[int, int, int, int, int]


class Outcome(enum.IntEnum):
    """As the C++ Loader::Awaited::Outcome."""

    MORE = 0
    ENDED = 1
    STALE = 2
    BUSY = 3


class Drawn(NamedTuple):
    ticket: int
    epoch: int
    step: int
    is_first: bool
    pieces: list[Piece]


class Stream:
    """Data that is read from its start, in shards such as files, whose lengths need not be known.

    files: What names each, in the same order on every worker. Shuffling changes their order.
    read: Gives the samples of one, the same ones in the same order each time that it is called.
    by_epoch: Calls `read(file, epoch)`, which may then shuffle each epoch in its own way.
    """

    def __init__(
        self, files: Iterable[Any], read: Callable[..., Iterable[Any]], *, by_epoch: bool = False
    ) -> None:
        if isinstance(files, str | bytes | set | frozenset) or not isinstance(files, Iterable):
            raise _check.wrong_type("files", files, "a list")
        if not callable(read):
            raise _check.wrong_type("read", read, "a function that gives a file's samples")
        self.files = list(files)
        self._read = read
        self._by_epoch = _check.flag("by_epoch", by_epoch)

    def samples(self, file: int, epoch: int) -> Iterator[Any]:
        """Of the file at this place in the list."""
        return iter(self._read(self.files[file], *[epoch] * self._by_epoch))


class StreamReader:
    """Keeps one file open, since a piece mostly goes on where the last one ended."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._open: tuple[int, int] | None = None  # A file and an epoch.
        self._position = 0
        self._samples: Iterator[Any] = iter(())

    def read(self, piece: Piece) -> list[Any]:
        epoch, begin, end, file, first = piece
        if (file, epoch) != self._open or first < self._position:
            self._samples, self._position = self._stream.samples(file, epoch), 0
        # A reader that has raised would seem to have ended.
        self._open, skipped = None, first - self._position
        samples = list(itertools.islice(self._samples, skipped, skipped + end - begin))
        self._open, self._position = (file, epoch), first + end - begin
        return samples


def encode_dataset(fields: Mapping[str, Any]) -> dict[str, Any]:
    seed = fields["seed"]
    if not hasattr(seed, "__index__") or isinstance(seed, bool):
        raise _check.wrong_type("seed", seed, "an integer")
    dataset = {
        "size": _check.integer("the size of the data", fields["size"]),
        "batch_size": _check.integer("batch_size", fields["batch_size"]),
        "shuffle": _check.flag("shuffle", fields["shuffle"]),
        "seed": int(seed) % 2**64,
        "drop_last": _check.flag("drop_last", fields.get("drop_last", False)),
        "is_stream": _check.flag("is_stream", fields.get("is_stream", False)),
    }
    if dataset["batch_size"] < 1:
        raise InvalidArgumentError(f"batch_size is {dataset['batch_size']}; it must be at least 1")
    return dataset


def describe_dataset(
    data: Any, batch_size: int, shuffle: bool, seed: int, drop_last: bool
) -> dict[str, Any]:
    is_stream = isinstance(data, Stream)
    size = len(data.files) if is_stream else len(data) if isinstance(data, Sized) else data
    options = {"batch_size": batch_size, "shuffle": shuffle, "seed": seed, "drop_last": drop_last}
    return encode_dataset({"size": size, "is_stream": is_stream, **options})


class Passes:
    """The passes over one dataset of one handle. A later one takes the place of an earlier."""

    def __init__(self, native: Any, dataset: Mapping[str, Any]) -> None:
        self._native = native
        self._whole_size = dataset["batch_size"] if dataset["is_stream"] else None
        self._latest: object = None

    def is_whole(self, count: int) -> bool:
        """Whether a piece of so many samples is a batch, and not the end of a stream's file."""
        return self._whole_size in (None, count)

    def serve(
        self,
        await_batch: Callable[[], bool],
        fetch: Callable[[], tuple[Piece, int, Any] | None],
        join: Callable[[list[Any]], Any],
        num_to_keep: Callable[[], int],
        pick: Callable[[list[Any]], Any] = operator.itemgetter(0),
    ) -> Generator[tuple[Drawn, Any], None, None]:
        """One pass: each batch, which has yet to be begun, and its content.

        await_batch: False ends the pass.
        fetch: Reads a planned piece, if any, and gives its count of samples and its content. That
            is a batch's, but for a stream's piece that is short, whose content is its samples.
        join: Makes a batch's content of samples.
        num_to_keep: How many of the batches in hand were trained on, if the pass is cut short.
        pick: Makes the content from those of the batches that are drawn at once, one for each rank.
        """
        if self._latest is not None:
            self._put_back(num_to_keep())
        self._latest = mine = object()
        wholes: dict[Piece, Any] = {}
        samples: dict[tuple[int, int], Any] = {}
        try:
            while await_batch():
                if (fields := self._native.draw()) is None:
                    self._keep(fetch(), wholes, samples)
                    if (fields := self._native.draw()) is None:
                        continue
                drawn = Drawn(*fields)
                if drawn.pieces[0] in wholes:
                    yield drawn, pick([wholes.pop(piece) for piece in drawn.pieces])
                else:
                    keys = [(p[0], at) for p in drawn.pieces for at in range(p[1], p[2])]
                    yield drawn, join([samples.pop(key) for key in keys])
                if self._latest is not mine:
                    raise error_for(
                        "FAILED_PRECONDITION",
                        "another pass over this data has begun since this one; a loader has one "
                        "at a time",
                    )
        except BaseException:
            if self._latest is mine and not sys.is_finalizing():
                self._put_back(num_to_keep())
            raise
        finally:
            if self._latest is mine:
                self._latest = None

    def _keep(
        self,
        fetched: tuple[Piece, int, Any] | None,
        wholes: dict[Piece, Any],
        samples: dict[tuple[int, int], Any],
    ) -> None:
        if fetched is None or not self._native.deliver(*fetched[:2]):
            return
        piece, count, content = fetched
        if self.is_whole(count):
            wholes[piece] = content
        else:
            samples.update(((piece[0], piece[1] + i), one) for i, one in enumerate(content))

    def _put_back(self, keep: int) -> None:
        # If the server does not hear of it now, it does with this worker's next call.
        with contextlib.suppress(Error):
            self._native.put_back(keep, PARTING_SECONDS)


@dataclass(frozen=True, eq=False)
class Batch:
    """It is in hand until the next push of the loader's model."""

    indices: Array | None  # Of its samples, unless the data is a stream.
    samples: list[Any] | None  # For a stream.
    epoch: int  # Earlier than the loader's if that epoch still lacked it.
    step: int  # The newest that this worker has heard of. Pull if your weights are older.
    # No other batch is in hand, so a sum of gradients begins here. Discard any that is unpushed: it
    # has gone stale, and its batches have been given back.
    is_first: bool


class Loader(Native):
    """See Model.loader. Each pass gives this worker's batches of one epoch.

    A pass also serves what earlier epochs still lack. It ends when they are counted, or when no
    batch is free and some in hand have not been pushed: the step then waits for that push.
    """

    def __init__(self, native: Any, model: object, data: Any, dataset: Mapping[str, Any]) -> None:
        super().__init__(native)
        self._model = model  # Keeps its client open.
        self._reader = StreamReader(data) if isinstance(data, Stream) else None
        self._passes = Passes(native, dataset)

    @property
    def epoch(self) -> int:
        """That of the pass in progress or to come. It begins at 0, and rises when a pass ends."""
        return int(self._native.epoch)

    def set_epoch(self, epoch: int) -> None:
        """Picks the epoch of the next pass. One that is finished is empty."""
        self._native.set_epoch(_check.integer("epoch", epoch))

    def __iter__(self) -> Iterator[Batch]:
        native = self._native
        batches = self._passes.serve(self._await_batch, self._fetch, list, self._num_to_keep)
        with contextlib.closing(batches):
            for drawn, content in batches:
                native.begin(drawn.ticket)
                indices, samples = (None, content) if self._reader else (content, None)
                yield Batch(indices, samples, drawn.epoch, drawn.step, drawn.is_first)

    def _num_to_keep(self) -> int:
        """A sum of gradients has its batches, but one batch may only have been looked at."""
        return count if (count := int(self._native.num_in_hand)) > 1 else 0

    def _await_batch(self) -> bool:
        while (outcome := self._native.await_batch(True, None)[0]) == Outcome.STALE:
            pass
        return bool(outcome == Outcome.MORE)

    def _fetch(self) -> tuple[Piece, int, Any] | None:
        if (piece := self._native.plan(0)) is None:
            return None
        if self._reader is None:
            return piece, piece[2] - piece[1], np.array(self._native.indices_of(piece), np.int64)
        samples = self._reader.read(piece)
        return piece, len(samples), samples
