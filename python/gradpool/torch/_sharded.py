"""Tensors of which each rank has a part, as FSDP2 leaves a net's parameters."""

from typing import Any, TypeAlias

import torch

from gradpool._errors import InvalidArgumentError

# The begin and the end of a rank's part in each dimension.
Bounds: TypeAlias = tuple[tuple[int, int], ...]


def is_sharded(tensor: object) -> bool:
    """Whether it is a DTensor, whose module takes long to import."""
    return hasattr(tensor, "_local_tensor")


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part. Unlike `to_local`, it is the same object each time."""
    part: torch.Tensor = getattr(tensor, "_local_tensor", tensor)
    return part


def whole(tensor: Any) -> Any:
    """Every rank must call it. Anything that is not sharded stays as it is."""
    return tensor.full_tensor().cpu() if is_sharded(tensor) else tensor


def bounds_of(key: str, tensor: Any) -> Bounds:
    from torch.distributed.tensor import Replicate, Shard

    bounds, mesh = [(0, size) for size in tensor.shape], tensor.device_mesh
    for axis, placement in enumerate(tensor.placements):
        if type(placement) is Shard:
            begin, end = bounds[placement.dim]
            size = -((begin - end) // mesh.size(axis))  # As torch.chunk rounds.
            begin = min(begin + size * mesh.get_coordinate()[axis], end)
            bounds[placement.dim] = begin, min(begin + size, end)
        elif type(placement) is not Replicate:
            raise InvalidArgumentError(
                f"{key!r} is placed as {placement!r}, and only Shard and Replicate can travel"
            )
    return tuple(bounds)


def index_of(bounds: Bounds) -> tuple[slice, ...]:
    return tuple(slice(*pair) for pair in bounds)


def placed_like(value: torch.Tensor, like: Any) -> torch.Tensor:
    """The inverse of `whole`, for which no other rank is needed."""
    if not is_sharded(like) or value.shape != like.shape:
        return value
    from torch.distributed.tensor import DTensor

    part = value[index_of(bounds_of("", like))].clone(memory_format=torch.contiguous_format)
    return DTensor.from_local(
        part, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
    )


def reshard(modules: list[Any]) -> None:
    """After a forward pass FSDP keeps some parameters gathered, and would miss their change."""
    for module in modules:
        module.reshard()


def sharded_modules(net: torch.nn.Module) -> list[Any]:
    """Those that FSDP2's fully_shard was applied to."""
    return [module for module in net.modules() if hasattr(module, "set_requires_gradient_sync")]
