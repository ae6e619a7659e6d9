"""Embedding and EmbeddingBag: what they compute from the rows of a batch's distinct ids."""

from typing import Any

import numpy as np
import torch
from torch.nn import functional

from gradpool import _check
from gradpool._arrays import Array
from gradpool.torch._pooling import Bags, are_bounds, pool_in_pytorch, sum_bags, weights_of_means
from gradpool.torch._table_module import Rows, TableModule
from gradpool.torch._tensors import to_device


def _padding_in(found: Rows) -> int | None:
    """Where the padding is among the distinct ids."""
    if found.module.padding_idx is None:
        return None
    places = np.flatnonzero(found.groups.distinct == found.module.padding_idx)
    return int(places[0]) if len(places) else None


def _can_sum(found: Rows) -> bool:
    """Whether sum_bags can stand in for PyTorch."""
    anchor = found.module.anchor
    is_float = anchor.is_cpu and anchor.dtype is torch.float32
    return is_float and found.groups.order is not None and _padding_in(found) is None


def _bags_of(found: Rows, bounds: Array, weights: Array | None) -> Bags:
    learn = found.module._add_gradient if found.module._learns() else None
    return Bags(found.rows.astype(np.float32, copy=False), found.groups, bounds, weights, learn)


def _for_pytorch(found: Rows) -> tuple[torch.Tensor, torch.Tensor, int | None]:
    """The rows of the distinct ids, each id's position among them, and the padding's."""
    module, distinct, padding = found.module, found.groups.distinct, _padding_in(found)
    rows = to_device(found.rows, module.anchor.device).to(module.anchor.dtype)
    if padding is not None:
        rows[padding] = 0
    if module._learns():
        kept = slice(None) if padding is None else distinct != module.padding_idx

        def collect(leaf: torch.Tensor) -> None:
            if leaf.grad is not None:
                module._add_gradient(distinct[kept], leaf.grad[kept])
            leaf.grad = None

        rows.requires_grad_().register_post_accumulate_grad_hook(collect)  # type: ignore[no-untyped-call]
    return rows, torch.as_tensor(found.groups.positions, device=rows.device), padding


class Embedding(TableModule):
    """As torch.nn.Embedding, with no size: any 64 bits are an id, and its row appears at first use.

    The table is named after the module, and is updated in the same step as the dense parameters.
    In `eval` mode or under `no_grad`, a lookup creates no rows.

    padding_idx: An id that reads as zeros and learns nothing.
    options: Those of gradpool.Table.
    """

    def __init__(self, dim: int, *, padding_idx: int | None = None, **options: Any) -> None:
        super().__init__(dim, padding_idx, options)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        found, count = self._fetch(ids), ids.numel()
        if count > 0 and _can_sum(found):
            bags = _bags_of(found, np.arange(count + 1), None)
            return sum_bags([bags], [*ids.shape, self.embedding_dim])
        rows, positions, padding = _for_pytorch(found)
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
        found = self._fetch(ids)
        if bags := self._to_sum(found, offsets, per_sample_weights):
            return sum_bags([bags], [len(bags.bounds) - 1, self.embedding_dim])
        rows, positions, padding = _for_pytorch(found)
        return pool_in_pytorch(
            rows,
            positions,
            offsets=offsets,
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=padding,
        )

    def _to_sum(
        self, found: Rows, offsets: torch.Tensor | None, weights: torch.Tensor | None
    ) -> Bags | None:
        """None for what PyTorch is left to compute, or to refuse."""
        if self.mode == "max" or not _can_sum(found):
            return None
        bounds = self._bounds_of(found.ids, offsets)
        if bounds is None or not are_bounds(bounds, found.ids.numel()):
            return None
        if weights is None:
            return _bags_of(
                found, bounds, weights_of_means(bounds) if self.mode == "mean" else None
            )
        is_fixed = weights.is_cpu and weights.dtype is torch.float32 and not weights.requires_grad
        if self.mode == "sum" and is_fixed and weights.shape == found.ids.shape:
            return _bags_of(found, bounds, weights.numpy(force=True).flatten())
        return None

    def _bounds_of(self, ids: torch.Tensor, offsets: torch.Tensor | None) -> Array | None:
        if offsets is None:
            return np.arange(len(ids) + 1) * ids.shape[1] if ids.dim() == 2 else None
        is_integer = offsets.is_cpu and offsets.dtype in (torch.int32, torch.int64)
        if not (is_integer and ids.dim() == offsets.dim() == 1):
            return None
        end = np.array([] if self.include_last_offset else [len(ids)], np.int64)
        return np.concatenate([offsets.numpy(), end])
