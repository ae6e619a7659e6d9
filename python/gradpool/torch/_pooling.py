"""The distinct ids of a batch, and bags of their rows."""

from typing import Any, NamedTuple

import torch
from torch.nn import functional

from gradpool import _check, _native


class Groups(NamedTuple):
    """A batch's ids, with the equal ones together."""

    distinct: torch.Tensor  # Sorted, and on the CPU.
    positions: torch.Tensor  # Of each id, in `distinct`.
    # These two only for ids on the CPU: their flat places in the order of `distinct`, and where
    # the places of each distinct id begin.
    order: torch.Tensor | None = None
    starts: torch.Tensor | None = None


def check_ids(ids: object) -> None:
    if not isinstance(ids, torch.Tensor) or ids.is_floating_point() or ids.is_complex():
        raise _check.wrong_type("the ids", ids, "a tensor of integers")


def group(ids: torch.Tensor) -> Groups:
    check_ids(ids)
    if ids.is_cpu:
        return Groups(*map(torch.from_numpy, _native.group_ids(ids.long().contiguous().numpy())))
    distinct, positions = torch.unique(ids.long(), return_inverse=True)
    return Groups(distinct.cpu(), positions)


class _Sums(torch.autograd.Function):
    """The gradient of a row is itself a bag, of the gradients of the bags that have the row.

    So it takes PyTorch's fast forward kernel, and none of the sorting of its backward one.
    """

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, groups: Groups, options: dict[str, Any]) -> Any:
        ctx.groups, ctx.mode = groups, options["mode"]
        ctx.save_for_backward(options["offsets"], options["per_sample_weights"])
        return functional.embedding_bag(groups.positions, rows.detach(), **options)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, of_bags: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        _, positions, order, starts = ctx.groups
        offsets, weights = ctx.saved_tensors
        if offsets is None:
            sizes = order.new_full([len(of_bags)], positions.shape[1])
        else:
            sizes = offsets[: len(of_bags)].diff(append=offsets.new_tensor([len(order)])).long()
        if ctx.mode == "mean":
            of_bags = of_bags / sizes.clamp(min=1)[:, None]
        bags = torch.repeat_interleave(sizes, output_size=len(order)).index_select(0, order)
        weights = None if weights is None else weights.flatten().index_select(0, order)
        of_rows = functional.embedding_bag(
            bags, of_bags.contiguous(), starts, mode="sum", per_sample_weights=weights
        )
        return of_rows, None, None


def _ids_in_bags(positions: torch.Tensor, options: dict[str, Any]) -> int:
    """How many of the ids come before the end of the last bag. Off the CPU, all are taken to."""
    offsets = options["offsets"]
    has_end = options["include_last_offset"] and offsets is not None and len(offsets) > 0
    if has_end and positions.is_cpu and positions.dim() == 1:
        return int(offsets[-1])
    return positions.numel()


def pool(rows: torch.Tensor, groups: Groups, **options: Any) -> torch.Tensor:
    """As functional.embedding_bag, for the rows of the distinct ids."""
    offsets, weights = options["offsets"], options["per_sample_weights"]
    positions = groups.positions.to(rows.device)
    used = _ids_in_bags(positions, options)
    is_plain = (
        rows.requires_grad
        and rows.is_cpu
        and rows.dtype is torch.float32
        and groups.order is not None
        and 0 < used == positions.numel()
        and (offsets is None or len(offsets) > 0)
        and options["mode"] != "max"
        and options["padding_idx"] is None
        and not (weights is not None and weights.requires_grad)
    )
    if is_plain:
        return _Sums.apply(rows, groups, options)  # type: ignore[no-any-return,no-untyped-call]
    if used < positions.numel():
        # For ids beyond the last offset, PyTorch's backward pass reads uninitialised memory.
        positions = positions[:used]
        options["per_sample_weights"] = None if weights is None else weights[:used]
    return functional.embedding_bag(positions, rows, **options)
