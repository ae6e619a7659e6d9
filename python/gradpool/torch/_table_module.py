"""Modules whose rows live in a server's tables: their lookups, and their gradients."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import torch

from gradpool import _check
from gradpool._arrays import Array, IndexedSlices, dtype_name, signed_id
from gradpool._errors import InvalidArgumentError, error_for, warn
from gradpool._future import Future
from gradpool._mirror import Mirror
from gradpool._model import Model
from gradpool._results import Bookmark, LookupResult
from gradpool._spec import Table
from gradpool.torch._pooling import Groups, check_ids, group
from gradpool.torch._tensors import to_gradients

# Enough for a pipeline a few batches deep. Older ones were evidently not wanted.
_PREFETCHES_KEPT = 8


@dataclass
class Source:
    """Where a net's tables are, and the result whose dense weights go with their rows."""

    model: Model
    held: Bookmark = (0, 0, 0)
    is_trained: bool = True  # Until the optimizer is closed or dropped.
    admit_after: dict[str, int] = field(default_factory=dict)  # By table, as the server last said.


@dataclass
class _Query:
    """A lookup for one call of a module. The rows of the distinct ids come first in its answer."""

    groups: Groups
    sent: Array
    create: bool


@dataclass
class Rows:
    """What one call of a module needs."""

    module: "TableModule"
    ids: torch.Tensor
    groups: Groups
    rows: Array  # Of the distinct ids.

    def call_module(self, *arguments: Any) -> Any:
        """It takes these rows, and makes no lookup of its own."""
        before = _looked_up.set(self)
        try:
            return self.module(*arguments)
        finally:
            _looked_up.reset(before)


# From `call_module` to the module.
_looked_up: ContextVar[Rows | None] = ContextVar("looked_up")


@dataclass
class _Prefetch:
    ids: torch.Tensor
    is_for_training: bool
    query: _Query
    max_age: int
    result: Future[LookupResult]
    first: int  # As for _rows_of.
    row_writes: int  # The model's, when the lookup began.

    def is_current(self, source: Source) -> bool:
        """Whether the rows are young enough, and no load or import has come since."""
        found, (incarnation, step, _) = self.result.result(), source.held
        is_replaced = (
            found.incarnation != incarnation or self.row_writes != source.model._row_writes
        )
        return not is_replaced and step - found.step <= self.max_age


class TableModule(torch.nn.Module):
    """What Embedding and EmbeddingBag share.

    The parameter `anchor` holds no values. Its `.grad` has the gradient of each row that was used,
    so that `zero_grad`, `clip_grad_norm_`, GradScaler and parameter groups all apply to the table.
    """

    def __init__(self, dim: int, padding_idx: int | None, options: dict[str, Any]) -> None:
        super().__init__()
        _check.keywords(
            "an option of a table", options, [f.name for f in dataclasses.fields(Table)]
        )
        self.table = Table(dim, **options)
        self.embedding_dim = _check.integer("dim", dim)
        if self.embedding_dim < 1:
            raise InvalidArgumentError(f"dim is {dim}; it must be at least 1")
        self.padding_idx = _check.optional(_check.integer)("padding_idx", signed_id(padding_idx))
        dtype = getattr(torch, dtype_name("dtype", self.table.dtype))
        self.anchor = torch.nn.Parameter(torch.zeros(0, self.embedding_dim, dtype=dtype))
        self._name = ""
        self._source: Source | None = None
        self._served: tuple[Mirror, Array] | None = None  # A Reader's rows, and its default.
        self._ids: Array = np.zeros(0, np.int64)  # Whose rows `anchor.grad` has.
        self._pushed = False
        self._prefetches: list[_Prefetch] = []

    def _define(self) -> Table:
        return dataclasses.replace(self.table, dtype=self.anchor.dtype)

    def _bind(self, name: str, source: Source) -> None:
        self._name, self._source, self._served = name, source, None
        self._prefetches.clear()

    def _serve(self, name: str, mirror: Mirror, default: Array) -> None:
        self._name, self._source, self._served = name, None, (mirror, default)

    def _bound_source(self) -> Source:
        if self._source is None:
            raise error_for(
                "FAILED_PRECONDITION",
                f"this {type(self).__name__} has no table yet; first give its parameters to an "
                "optimizer, and pass that and the net to gradpool.torch.DistributedOptimizer. To "
                "serve the net, pass it to gradpool.torch.Reader",
            )
        return self._source

    def _learns(self) -> bool:
        return torch.is_grad_enabled() and self.anchor.requires_grad and self._served is None

    def _creates(self) -> bool:
        return self.training and self._learns()

    def _fetch(self, ids: torch.Tensor) -> Rows:
        given = _looked_up.get(None)
        if given is None or given.module is not self or given.ids is not ids:
            return look_up([(self, ids)])[0]
        _looked_up.set(None)  # Rows serve one call, since its gradient may overwrite them.
        return given

    def _query(self, ids: torch.Tensor) -> _Query:
        groups = group(ids)
        distinct = groups.distinct
        most = self._bound_source().admit_after.get(self._name, self.table.admit_after)
        if most == 1 or not self._creates():
            return _Query(groups, distinct, self._creates())
        # An id is sent once for each occurrence, but more than admit_after would change nothing.
        repeats = np.minimum(groups.counts(), most) - 1
        sent = np.concatenate([distinct, distinct.repeat(repeats)])
        return _Query(groups, sent, create=True)

    def _query_again(self, earlier: _Query) -> _Query:
        """For a prefetch that is stale, and has given the server its sightings."""
        is_counted = self._bound_source().admit_after.get(self._name, self.table.admit_after) > 1
        create = earlier.create and not is_counted
        return _Query(earlier.groups, earlier.groups.distinct, create)

    def _rows_of(self, ids: torch.Tensor, query: _Query, result: LookupResult, first: int) -> Rows:
        """`first` is where the query's ids begin, among those that were sent for the table."""
        self._bound_source().admit_after[self._name] = result.admit_after.get(self._name, 1)
        rows = result.rows[self._name][first : first + len(query.groups.distinct)]
        return Rows(self, ids, query.groups, rows)

    def _take_prefetch(self, ids: torch.Tensor) -> _Prefetch | None:
        check_ids(ids)
        for i, ready in enumerate(self._prefetches):
            if ready.is_for_training == self._creates() and torch.equal(
                ready.ids.to(ids.device), ids.long()
            ):
                return self._prefetches.pop(i)
        return None

    def _gradient(self) -> torch.Tensor | None:
        """`zero_grad(set_to_none=False)` leaves zeros, which must not go on naming their rows."""
        gradient = self.anchor.grad
        return None if gradient is None or (self._pushed and not gradient.any()) else gradient

    def _add_gradient(self, ids: Array, gradient: torch.Tensor) -> None:
        if not self._bound_source().is_trained:
            warn(f"the table {self._name!r} learns nothing, for its DistributedOptimizer is gone")
        if (earlier := self._gradient()) is not None:
            ids, positions, *_ = group(torch.from_numpy(np.concatenate([self._ids, ids])))
            both = torch.cat([earlier, gradient])
            gradient = both.new_zeros(len(ids), self.embedding_dim)
            gradient.index_add_(0, torch.as_tensor(positions, device=both.device), both)
        # A gradient must have its parameter's shape, which an expanded scalar has at no cost.
        anchor = self.anchor
        anchor.grad = None
        anchor.data = gradient.new_zeros(()).expand_as(gradient)
        anchor.grad = gradient
        self._ids, self._pushed = ids, False

    def _slices(self) -> IndexedSlices | None:
        if (gradient := self._gradient()) is None:
            return None
        self._pushed = True
        return IndexedSlices(self._ids, to_gradients({self._name: gradient})[self._name])

    def _save_to_state_dict(self, *arguments: Any) -> None:
        """The rows are saved with the optimizer's state."""

    def _load_from_state_dict(
        self,
        state_dict: Mapping[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """The rows are loaded with the optimizer's state, so an nn.Embedding's have no place."""
        exported = {f"{prefix or 'table.'}{column}" for column in ("ids", "values")}
        if exported <= state_dict.keys():
            warn(
                f"the rows in {sorted(exported)} are not loaded with the net, as a table is on the "
                "server; optimizer.model.import_rows puts them there"
            )
        unexpected_keys.extend(
            key
            for key in state_dict
            if key.startswith(prefix)
            and key not in exported
            and key[len(prefix) :].partition(".")[0] not in self._modules
        )

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_prefetches": []}

    def extra_repr(self) -> str:
        return f"dim={self.embedding_dim}"


Inputs: TypeAlias = Mapping[TableModule, Any] | Iterable[tuple[TableModule, Any]]


def _pairs(inputs: Inputs) -> list[tuple[TableModule, Any]]:
    pairs = list(inputs.items() if isinstance(inputs, Mapping) else inputs)
    for module, _ in pairs:
        if not isinstance(module, TableModule):
            raise _check.wrong_type("a key", module, "a gradpool.torch.Embedding or EmbeddingBag")
    return pairs


@dataclass
class _Call:
    """One lookup for several queries."""

    model: Model
    create: bool
    _sent: dict[str, list[Array]] = field(default_factory=dict)
    firsts: dict[int, int] = field(default_factory=dict)  # As for _rows_of, by a query's number.

    def add(self, number: int, table: str, ids: Array) -> None:
        self.firsts[number] = sum(map(len, self._sent.setdefault(table, [])))
        self._sent[table].append(ids)

    def ids(self) -> dict[str, Array]:
        return {t: np.concatenate(own) if own[1:] else own[0] for t, own in self._sent.items()}


def _in_calls(queries: Mapping[int, tuple[TableModule, _Query]]) -> Iterable[_Call]:
    """As few as can be."""
    calls: dict[tuple[Model, bool], _Call] = {}
    for number, (module, query) in queries.items():
        key = module._bound_source().model, query.create
        calls.setdefault(key, _Call(*key)).add(number, module._name, query.sent)
    return calls.values()


def look_up(pairs: Sequence[tuple[TableModule, torch.Tensor]]) -> list[Rows]:
    """From a Reader's mirrors, from prefetches that are current, or else from the server."""
    if torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
        raise error_for(
            "FAILED_PRECONDITION",
            "a trace would keep the rows of this call's ids for every input. Trace the layers "
            "that come after the tables",
        )
    rows, queries = {}, {}
    for number, (module, ids) in enumerate(pairs):
        if module._served is not None:
            (mirror, default), groups = module._served, group(ids)
            rows[number] = Rows(module, ids, groups, mirror.lookup(groups.distinct, default).rows)
        elif (ready := module._take_prefetch(ids)) is None:
            queries[number] = module, module._query(ids)
        elif ready.is_current(module._bound_source()):
            rows[number] = module._rows_of(ids, ready.query, ready.result.result(), ready.first)
        else:
            queries[number] = module, module._query_again(ready.query)
    for call in _in_calls(queries):
        result = call.model.lookup(call.ids(), call.create)
        for number, first in call.firsts.items():
            module, query = queries[number]
            rows[number] = module._rows_of(pairs[number][1], query, result, first)
    return [rows[number] for number in range(len(pairs))]


def prefetch(ids: Inputs, *, max_age: int = 0) -> None:
    """Starts one lookup for all these modules. Calling one with the same ids then uses its rows.

    ids: As for `lookup`, with no other arguments.
    max_age: How many steps the rows may then be behind the dense weights; older ones are fetched
        again. With 1, the next batch's lookup can overlap this step, and misses its update.
    """
    max_age = _check.integer("max_age", max_age)
    pairs = [(module, given) for module, given in _pairs(ids) if module._served is None]
    queries = dict(enumerate((module, module._query(given)) for module, given in pairs))
    for call in _in_calls(queries):
        result, writes = call.model.lookup_async(call.ids(), call.create), call.model._row_writes
        for number, first in call.firsts.items():
            module, query = queries[number]
            wanted = pairs[number][1].to(torch.int64, copy=True)
            module._prefetches.append(
                _Prefetch(wanted, module._creates(), query, max_age, result, first, writes)
            )
            del module._prefetches[:-_PREFETCHES_KEPT]


def lookup(inputs: Inputs) -> list[torch.Tensor]:
    """Calls each module on its ids, or on its tuple of arguments, with one round trip for all.

    users, items = gradpool.torch.lookup({self.users: user_ids, self.items: (item_ids, offsets)})

    inputs: A dict by module, or a list of pairs, in which a module may come more than once.
    """
    calls = [(m, given if isinstance(given, tuple) else (given,)) for m, given in _pairs(inputs)]
    all_rows = look_up([(module, arguments[0]) for module, arguments in calls])
    return [rows.call_module(*given) for (_, given), rows in zip(calls, all_rows, strict=True)]
