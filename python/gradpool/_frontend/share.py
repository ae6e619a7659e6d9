"""One worker's share of an epoch, in the windows over which it accumulates gradients."""

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterator
from typing import Any

from gradpool._frontend.order import Sampled, Striped
from gradpool._frontend.progress import DATA
from gradpool._loader import Drawn, Passes
from gradpool.torch._loader import Hand
from gradpool.torch._worker import Worker


class Window:
    """The batches of one step. Each is in hand once it has been iterated over."""

    def __init__(self, drawn: list[tuple[Drawn, Any]], begin: Callable[[Drawn], None]) -> None:
        self._drawn, self._begin = drawn, begin

    def __len__(self) -> int:
        return len(self._drawn)

    def __iter__(self) -> Iterator[Any]:
        for drawn, batch in self._drawn:
            self._begin(drawn)
            yield batch


class Share:
    """A framework must know a step's last batch before it trains on it, so a window is drawn whole.

    A window is short only when no more batches are free.
    """

    def __init__(self, worker: Worker, order: Sampled | Striped, window: int) -> None:
        self.order = order
        self._worker, self._window = worker, window
        self._native = worker.model._native.loader(order.dataset, DATA)
        self._passes = Passes(self._native, order.dataset)
        self._sizes: list[int] = []  # Of the batches in hand.

    @property
    def sizes_in_hand(self) -> list[int]:
        return self._sizes if self._native.num_in_hand else []

    def put_back(self) -> None:
        self._native.put_back(0, None)

    def windows(self, epoch: int, push_rest: Callable[[], None]) -> Generator[Window, None, None]:
        """Until the epoch is counted, also if a worker dies with the last of it.

        push_rest: Steps on the batches that the loop has left in hand when no more are free.
        """
        native, reading = self._native, self.order.reading
        native.set_epoch(epoch)
        hand = Hand(self._worker, native)
        hand.put_back_if_discarded()
        self._worker._job.begin_pass()

        def begin(drawn: Drawn) -> None:
            self._sizes = [*self.sizes_in_hand, self.order.size_of(drawn.pieces)]
            hand.begin(drawn)

        with reading.start(native, self.order.indices_of) as fetch:
            while True:
                batches = self._passes.serve(
                    hand.await_batch, fetch, reading.join, hand.num_trained
                )
                with contextlib.closing(batches):
                    while len(drawn := list(itertools.islice(batches, self._window))) > 0:
                        yield Window(drawn, begin)
                        if len(drawn) < self._window:
                            break
                if native.num_in_hand:
                    push_rest()
                elif not drawn:
                    return
                native.set_epoch(epoch)
