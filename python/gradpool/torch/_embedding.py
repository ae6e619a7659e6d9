"""Embeddings whose rows live in a server's tables."""

import dataclasses
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

from gradpool import _check
from gradpool._arrays import IndexedSlices, dtype_name, signed_id
from gradpool._errors import InvalidArgumentError, error_for, warn
from gradpool._future import Future
from gradpool._model import Model
from gradpool._results import Bookmark, LookupResult
from gradpool._spec import Table
from gradpool.torch._tensors import to_arrays, to_device

# Enough for a pipeline a few batches deep. Older ones were evidently not wanted.
_PREFETCHES_KEPT = 8


@dataclass
class Source:
    """Where a net's tables are, and the result whose dense weights go with their rows."""

    model: Model
    held: Bookmark = (0, 0, 0)
    is_trained: bool = True  # Until the optimizer is closed or dropped.


@dataclass
class _Query:
    """A lookup for one call of a module. The rows of `distinct` come first in its answer."""

    distinct: torch.Tensor
    positions: torch.Tensor  # Of each id, in `distinct`.
    sent: torch.Tensor
    create: bool


@dataclass
class _Prefetch:
    ids: torch.Tensor
    is_for_training: bool
    query: _Query
    max_age: int
    result: Future[LookupResult]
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
        self._has_seed = "seed" in options
        self._name = ""
        self._source: Source | None = None
        self._ids = torch.zeros(0, dtype=torch.int64)  # Whose rows `anchor.grad` has.
        self._pushed = False
        self._prefetches: list[_Prefetch] = []

    def _define(self, name: str) -> Table:
        """With one seed, a user and an item that share an id would start out equal."""
        seed = self.table.seed if self._has_seed else zlib.crc32(name.encode())
        return dataclasses.replace(self.table, dtype=self.anchor.dtype, seed=seed)

    def _bind(self, name: str, source: Source) -> None:
        self._name, self._source = name, source
        self._prefetches.clear()

    def _bound_source(self) -> Source:
        if self._source is None:
            raise error_for(
                "FAILED_PRECONDITION",
                f"this {type(self).__name__} has no table yet; first give its parameters to an "
                "optimizer, and pass that and the net to gradpool.torch.DistributedOptimizer",
            )
        return self._source

    def _learns(self) -> bool:
        return torch.is_grad_enabled() and self.anchor.requires_grad

    def _creates(self) -> bool:
        return self.training and self._learns()

    def _fetch(self, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, int | None]:
        """The distinct rows, where each id's row is among them, and where the padding's is."""
        source = self._bound_source()
        ready = self._take_prefetch(ids)
        if ready is not None and ready.is_current(source):
            query, result = ready.query, ready.result.result()
        else:
            query = self._query(ids, is_counted=ready is not None)
            result = source.model.lookup({self._name: query.sent}, query.create)
        distinct = query.distinct
        rows = to_device(result.rows[self._name][: len(distinct)], self.anchor.device)
        rows = rows.to(self.anchor.dtype)

        is_real = None if self.padding_idx is None else distinct != self.padding_idx
        padding = None
        if is_real is not None and not is_real.all():
            padding = int(is_real.int().argmin())
            rows[padding] = 0
        if self._learns():
            kept = slice(None) if padding is None else is_real

            def collect(leaf: torch.Tensor) -> None:
                if leaf.grad is not None:
                    self._add_gradient(distinct[kept], leaf.grad[kept])
                leaf.grad = None

            rows.requires_grad_().register_post_accumulate_grad_hook(collect)  # type: ignore[no-untyped-call]
        return rows, query.positions.to(rows.device), padding

    def _query(self, ids: torch.Tensor, *, is_counted: bool) -> _Query:
        """is_counted: Whether an earlier lookup has given the server these sightings."""
        distinct, positions = _distinct(ids)
        most = self.table.admit_after
        if most == 1 or not self._creates():
            return _Query(distinct, positions, distinct, self._creates())
        if is_counted:
            return _Query(distinct, positions, distinct, create=False)
        # An id is sent once for each occurrence, but more than admit_after would change nothing.
        repeats = positions.flatten().bincount().cpu().clamp(max=most) - 1
        sent = torch.cat([distinct, distinct.repeat_interleave(repeats)])
        return _Query(distinct, positions, sent, create=True)

    def _take_prefetch(self, ids: torch.Tensor) -> _Prefetch | None:
        _check_ids(ids)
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

    def _add_gradient(self, ids: torch.Tensor, gradient: torch.Tensor) -> None:
        if not self._bound_source().is_trained:
            warn(f"the table {self._name!r} learns nothing, for its DistributedOptimizer is gone")
        if (earlier := self._gradient()) is not None:
            ids, positions = _distinct(torch.cat([self._ids, ids]))
            both = torch.cat([earlier, gradient])
            gradient = both.new_zeros(len(ids), self.embedding_dim)
            gradient.index_add_(0, positions.to(both.device), both)
        # A gradient must have its parameter's shape, which an expanded scalar has at no cost.
        self.anchor.grad = None
        self.anchor.data = gradient.new_zeros(()).expand_as(gradient)
        self.anchor.grad = gradient
        self._ids, self._pushed = ids, False

    def _slices(self) -> IndexedSlices | None:
        if (gradient := self._gradient()) is None:
            return None
        self._pushed = True
        return IndexedSlices(self._ids, to_arrays({self._name: gradient})[self._name])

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


def _check_ids(ids: object) -> None:
    if not isinstance(ids, torch.Tensor) or ids.is_floating_point() or ids.is_complex():
        raise _check.wrong_type("the ids", ids, "a tensor of integers")


def _distinct(ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    _check_ids(ids)
    distinct, positions = torch.unique(ids.long(), return_inverse=True)
    return distinct.cpu(), positions


class Embedding(TableModule):
    """As torch.nn.Embedding, with no size: any 64 bits are an id, and its row appears at first use.

    The table is named after the module, and is updated in the same step as the dense parameters.
    In `eval` mode or under `no_grad`, a lookup creates no rows.

    padding_idx: An id that reads as zeros and learns nothing.
    options: Those of gradpool.Table. The default seed depends on the module's name.
    """

    def __init__(self, dim: int, *, padding_idx: int | None = None, **options: Any) -> None:
        super().__init__(dim, padding_idx, options)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        rows, positions, padding = self._fetch(ids)
        return functional.embedding(positions, rows, padding)


class EmbeddingBag(TableModule):
    """As torch.nn.EmbeddingBag, over a table as Embedding is."""

    def __init__(
        self,
        dim: int,
        *,
        mode: str = "mean",
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(dim, padding_idx, options)
        _check.choice("mode", mode, ("sum", "mean", "max"))
        self.mode = mode.lower()
        self.include_last_offset = include_last_offset

    def forward(
        self,
        ids: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        rows, positions, padding = self._fetch(ids)
        return functional.embedding_bag(
            positions,
            rows,
            offsets,
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=padding,
        )


def _check_modules(modules: Iterable[object]) -> None:
    for module in modules:
        if not isinstance(module, TableModule):
            raise _check.wrong_type("a key", module, "a gradpool.torch.Embedding or EmbeddingBag")


def _start(
    ids: Mapping[TableModule, torch.Tensor], queries: Mapping[TableModule, _Query], max_age: int
) -> dict[TableModule, _Prefetch]:
    """Sends the queries in as few calls as can be."""
    calls: dict[tuple[Model, bool], list[TableModule]] = {}
    for module, query in queries.items():
        calls.setdefault((module._bound_source().model, query.create), []).append(module)
    started = {}
    for (model, create), modules in calls.items():
        result = model.lookup_async({m._name: queries[m].sent for m in modules}, create)
        for module in modules:
            wanted = ids[module].to(torch.int64, copy=True)
            started[module] = _Prefetch(
                wanted, module._creates(), queries[module], max_age, result, model._row_writes
            )
    return started


def prefetch(ids: Mapping[TableModule, torch.Tensor], *, max_age: int = 0) -> None:
    """Starts one lookup for all these modules. Calling one with the same ids then uses its rows.

    max_age: How many steps the rows may then be behind the dense weights; older ones are fetched
        again. With 1, the next batch's lookup can overlap this step, and misses its update.
    """
    max_age = _check.integer("max_age", max_age)
    _check_modules(ids)
    queries = {module: module._query(given, is_counted=False) for module, given in ids.items()}
    for module, started in _start(ids, queries, max_age).items():
        module._prefetches.append(started)
        del module._prefetches[:-_PREFETCHES_KEPT]


def lookup(inputs: Mapping[TableModule, Any]) -> list[torch.Tensor]:
    """Calls each module on its ids, or on its tuple of arguments, with one round trip for all.

    users, items = gradpool.torch.lookup({self.users: user_ids, self.items: (item_ids, offsets)})
    """
    arguments = {m: given if isinstance(given, tuple) else (given,) for m, given in inputs.items()}
    _check_modules(arguments)
    ids = {module: given[0] for module, given in arguments.items()}
    current, queries = {}, {}
    for module in ids:
        ready = module._take_prefetch(ids[module])
        if ready is not None and ready.is_current(module._bound_source()):
            current[module] = ready
        else:
            queries[module] = module._query(ids[module], is_counted=ready is not None)
    for module, ready in (current | _start(ids, queries, max_age=0)).items():
        module._prefetches.insert(0, ready)  # Ahead of one for a later batch with the same ids.
    return [module(*given) for module, given in arguments.items()]
