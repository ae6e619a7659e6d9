"""An ElasticLoader's pass on the ranks of one worker, each of which reads its own batches."""

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterator
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from gradpool._loader import Piece
from gradpool.torch import _gradients
from gradpool.torch._ranks.channel import OnEachRank
from gradpool.torch._ranks.ranks import Ranks
from gradpool.torch._reading import Fetched, Reading

Pass: TypeAlias = Generator[tuple[Any, Callable[[], None]], None, None]


class _Kept(NamedTuple):
    """Stands for a batch, which stays on the rank that has read it."""

    rank: int
    number: int


class _Dealt(NamedTuple):
    distinct: float  # As Ranks.begin_batch takes these two. It is 0 once the pass has ended.
    is_first: bool
    epoch: int


def _assign(batches: list[_Kept], ranks: int) -> list[_Kept]:
    """A batch for each rank, and each as often: if it can be, one that the rank has itself."""
    left = batches * (ranks // len(batches))
    own = {batch.rank: batch for batch in batches}
    for batch in own.values():
        left.remove(batch)
    return [own.get(rank) or left.pop() for rank in range(ranks)]


@contextlib.contextmanager
def _reducing_every_batch(modules: list[Any]) -> Iterator[None]:
    """Gradients that FSDP keeps to itself could be neither discarded if stale, nor pushed at the
    epoch's end. Reducing them at once gives the same sum.
    """
    switches = ("set_requires_gradient_sync", "set_requires_all_reduce")
    for module in modules:
        module.set_requires_gradient_sync(True, recurse=False)
        vars(module).update(dict.fromkeys(switches, lambda *_, **__: None))
    try:
        yield
    finally:
        for module, switch in itertools.product(modules, switches):
            vars(module).pop(switch, None)


class Dealer(OnEachRank):
    """The first rank runs the pass, with `fetch` and `join`, and says who trains on what."""

    def __init__(
        self, ranks: Ranks, native: Any, reading: Reading, is_whole: Callable[[int], bool]
    ) -> None:
        super().__init__(ranks.channel)
        self._ranks = ranks
        self._native = native
        self._reading = reading
        self._is_whole = is_whole
        self._turn = 0
        self._numbers = itertools.count()
        self._planned: deque[Piece | None] = deque()
        self._fetched: deque[Fetched] = deque()
        self._kept: dict[int, Any] = {}
        self._batch: Any = None
        self._begin_in_ledger: Callable[[], None] = lambda: None

    def deal(self, rounds: Pass) -> Pass:
        """`rounds` gives the batches of all ranks at once, and runs on the first alone."""
        native, size = self._native, self.channel.size
        reading = self._reading.start(
            native, native.indices_of, lambda _: self._planned.popleft(), size
        )
        reducing = _reducing_every_batch(self._ranks.sharded_modules)
        with reading as self._read, reducing, contextlib.closing(rounds):
            while True:
                dealt = self.channel.jointly("a batch", partial(self._advance, rounds))
                if not self._ranks.is_first:
                    native.set_epoch(dealt.epoch)
                if not dealt.distinct:
                    return
                before = _gradients.signature(groups := self._ranks.param_groups)
                try:
                    yield self._batch, partial(self._begin, dealt, self._begin_in_ledger)
                finally:
                    # A loop may end here, and the other ranks cannot then be asked.
                    if self._ranks.sharded_modules and before != _gradients.signature(groups):
                        _gradients.note_nonzero(groups, True)

    def fetch(self) -> Fetched:
        if not self._fetched:
            # A DataLoader takes all that it reads ahead with its first result, and then one each.
            count = 1 if self._turn else 1 + self._reading.depth
            turns, self._turn = range(self._turn, self._turn + count), self._turn + count
            size = self.channel.size
            plans = [[self._native.plan(t * size + rank) for rank in range(size)] for t in turns]
            self._fetched += self.channel.run(self._fetch_here, lambda r: [[p[r] for p in plans]])
        return self._fetched.popleft()

    def join(self, samples: list[Any]) -> list[_Kept]:
        return [self._keep(self._reading.join(samples))]

    def _keep(self, batch: Any) -> _Kept:
        self._kept[number := next(self._numbers)] = batch
        return _Kept(self.channel.rank, number)

    def _fetch_here(self, pieces: list[Piece | None]) -> Fetched:
        self._planned += pieces
        fetched = self._read()
        if fetched is None or not self._is_whole(fetched[1]):
            return fetched
        return fetched[0], fetched[1], self._keep(fetched[2])

    def _advance(self, rounds: Pass) -> _Dealt:
        batches, self._begin_in_ledger = next(rounds, ([], self._begin_in_ledger))
        if batches:
            self.channel.run_alike(self._take_here, _assign(batches, self.channel.size))
        native = self._native
        return _Dealt(len(batches) / self.channel.size, not native.num_in_hand, native.epoch)

    def _begin(self, dealt: _Dealt, begin_in_ledger: Callable[[], None]) -> None:
        self._ranks.begin_batch(dealt.distinct, dealt.is_first)
        begin_in_ledger()

    def _take_here(self, assigned: list[_Kept]) -> None:
        rank = self.channel.rank
        mine = {kept: self._kept.pop(kept.number) for kept in set(assigned) if kept.rank == rank}
        batches = self.channel.exchange(lambda: [mine.get(kept) for kept in assigned])
        self._batch = batches[assigned[rank].rank]
