"""The distinct ids of a batch, and bags of their rows."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional

from gradpool import _check, _native
from gradpool._arrays import Array
from gradpool.torch._tensors import to_tensor


class Groups(NamedTuple):
    """A batch's ids, with the equal ones together."""

    distinct: Array  # Sorted.
    positions: Array | torch.Tensor  # Of each id, in `distinct`. A tensor if they are off the CPU.
    # These two only for ids on the CPU: their flat places in the order of `distinct`, and where
    # the places of each distinct id begin, followed by their end.
    order: Array | None = None
    starts: Array | None = None

    def counts(self) -> Array:
        """How often each distinct id came."""
        if isinstance(self.positions, torch.Tensor):
            return self.positions.flatten().bincount().cpu().numpy()
        return np.bincount(self.positions.ravel())


def check_ids(ids: object) -> None:
    if not isinstance(ids, torch.Tensor) or ids.is_floating_point() or ids.is_complex():
        raise _check.wrong_type("the ids", ids, "a tensor of integers")


def group(ids: torch.Tensor) -> Groups:
    check_ids(ids)
    if ids.is_cpu:
        return Groups(*_native.group_ids(ids.long().contiguous().numpy()))
    distinct, positions = torch.unique(ids.long(), return_inverse=True)
    return Groups(distinct.cpu().numpy(), positions)


class Bags(NamedTuple):
    """One table's part of a batch on the CPU: a bag for each sample, feature after feature."""

    rows: Array  # Of the distinct ids, in float32. The backward pass overwrites them.
    groups: Groups
    bounds: Array  # Where each bag's ids begin, followed by their end. They pass are_bounds.
    weights: Array | None  # For each id, in float32.
    learn: Callable[[Array, torch.Tensor], None] | None  # Takes the distinct ids and the gradient.


def are_bounds(bounds: Array, ids: int) -> bool:
    """Whether they cut so many ids into one or more bags, and leave none out."""
    has_ends = len(bounds) > 1 and bounds[0] == 0 and bounds[-1] == ids
    return bool(has_ends and (bounds[1:] >= bounds[:-1]).all())


def weights_of_means(bounds: Array) -> Array:
    sizes = np.diff(bounds)
    return np.repeat(1 / sizes.clip(min=1).astype(np.float32), sizes)


class _Pooling:
    """One call's bags, from their sums to their gradients."""

    def __init__(self, tables: list[Bags], shape: Sequence[int]) -> None:
        self.of_sums: torch.Tensor | None = None  # Their gradient, until it has been learned.
        self._tables, self._shape = tables, shape
        self._flat = math.prod(shape[:-1]), shape[-1]

    def sums(self) -> torch.Tensor:
        sums = torch.empty(self._shape, dtype=torch.float32, device="cpu")
        _native.sum_bags(self._tables, sums.numpy().reshape(self._flat), torch.get_num_threads())
        return sums

    def learn(self, _: object) -> None:
        """The gradients take the rows' memory, which a daemon on this host reads in place."""
        of_sums, self.of_sums = self.of_sums, None
        if of_sums is None:
            return
        tables = [bags if len(bags.rows) else _with_new_rows(bags) for bags in self._tables]
        self._tables = [bags._replace(rows=bags.rows[:0].copy()) for bags in tables]
        gradient = of_sums.contiguous().numpy(force=True).reshape(self._flat)
        _native.sum_gradients(tables, gradient, torch.get_num_threads())
        for bags in tables:
            if bags.learn is not None:
                bags.learn(bags.groups.distinct, to_tensor(bags.rows))


def _with_new_rows(bags: Bags) -> Bags:
    """For a second backward pass through one graph."""
    shape = len(bags.groups.distinct), bags.rows.shape[1]
    return bags._replace(rows=np.empty(shape, np.float32))


class _Sums(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, leaf: torch.Tensor, pooling: _Pooling) -> torch.Tensor:
        ctx.pooling = pooling
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(leaf)  # So that a graph that was not retained refuses a second pass.
        return pooling.sums()

    @staticmethod
    def backward(ctx: Any, of_sums: torch.Tensor | None) -> tuple[torch.Tensor, None]:
        (leaf,) = ctx.saved_tensors
        ctx.pooling.of_sums = of_sums
        return torch.empty_like(leaf), None


def sum_bags(tables: list[Bags], shape: Sequence[int]) -> torch.Tensor:
    """The last axis of `shape` has the sums of a sample's bags, side by side."""
    pooling = _Pooling(tables, shape)
    if not any(bags.learn for bags in tables):
        return pooling.sums()
    # It stands for the rows. Nobody else has it, so only a backward pass for all leaves reaches it.
    leaf = torch.empty(0, device="cpu", requires_grad=True)
    leaf.register_hook(pooling.learn)  # type: ignore[no-untyped-call]
    return _Sums.apply(leaf, pooling)  # type: ignore[no-any-return,no-untyped-call]


def pool_in_pytorch(rows: torch.Tensor, positions: torch.Tensor, **options: Any) -> torch.Tensor:
    """As functional.embedding_bag, for whatever sum_bags cannot do."""
    offsets, weights = options["offsets"], options["per_sample_weights"]
    has_end = options["include_last_offset"] and offsets is not None and len(offsets) > 0
    if has_end and positions.is_cpu and positions.dim() == 1 and offsets[-1] < len(positions):
        # For ids beyond the last offset, PyTorch's backward pass reads uninitialised memory.
        positions = positions[: offsets[-1]]
        options["per_sample_weights"] = None if weights is None else weights[: offsets[-1]]
    return functional.embedding_bag(positions, rows, **options)
