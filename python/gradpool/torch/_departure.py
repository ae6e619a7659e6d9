"""The variables that leave a GPU for a merge of local steps, while training goes on."""

import functools
import threading
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch.autograd.graph import increment_version

from gradpool._arrays import Array, as_array
from gradpool._errors import InvalidArgumentError
from gradpool.torch._devices import buckets, host_buffer, join, split
from gradpool.torch._forms import is_plain


def _backend(device: torch.device) -> Any:
    return getattr(torch, device.type, None)


@functools.cache
def _side_stream(device: torch.device) -> Any:
    return _backend(device).Stream(device)


def can_depart(tensors: Collection[torch.Tensor]) -> bool:
    """Whether they are dense, and all on one device that has streams."""
    device, *others = {tensor.device for tensor in tensors}
    has_streams = device.type != "cpu" and hasattr(_backend(device), "stream")
    return has_streams and not others and all(map(is_plain, tensors))


class Departure:
    """Keeps the variables' values on their device, and copies those to the host on a side stream.

    arrays: Where they land. The merge puts the job's values there afterwards.
    """

    def __init__(self, tensors: Mapping[str, torch.Tensor], on_filled: Callable[[], None]) -> None:
        """`on_filled` is called on another thread."""
        names, values = list(tensors), list(tensors.values())
        self.arrays: dict[str, Array] = {}
        self._buckets: list[tuple[dict[str, torch.Tensor], torch.Tensor, torch.Tensor]] = []
        for places in buckets(values):
            bucket = [values[place] for place in places]
            members = {names[place]: values[place] for place in places}
            host = host_buffer(bucket)
            self._buckets.append((members, join(bucket).clone(), host))
            for name, part in zip(members, split(host, bucket), strict=True):
                self.arrays[name] = as_array(repr(name), part)
        device = values[0].device
        backend, side = _backend(device), _side_stream(device)
        side.wait_stream(backend.current_stream(device))
        with backend.stream(side):
            for _, kept, host in self._buckets:
                host.copy_(kept, non_blocking=True)
        # The thread holds this object, so that the device's memory is not reused under the copies.
        waiter = threading.Thread(target=self._await, args=[side.record_event(), on_filled])
        waiter.daemon = True
        waiter.start()

    def _await(self, copied: Any, on_filled: Callable[[], None]) -> None:
        copied.synchronize()
        on_filled()

    @torch.no_grad()
    def rebase(self, names: Collection[str]) -> None:
        """Each becomes (its value - its value at departure) + its array. It waits for nothing."""
        wanted = set(names)
        for members, kept, host in self._buckets:
            if wanted.isdisjoint(members):
                continue
            bucket = [tensor.data for tensor in members.values()]
            for name, tensor in members.items():
                if (tensor.dtype, tensor.shape) != (kept.dtype, self.arrays[name].shape):
                    raise InvalidArgumentError(f"{name!r} has changed its dtype or its shape")
            # The net may have left the device since, as it does to be saved.
            values = join(tensor.to(kept.device) for tensor in bucket)
            wide = torch.promote_types(kept.dtype, torch.float32)
            merged = host.to(kept.device, non_blocking=True)
            flat = (values.to(wide) - kept).add_(merged).to(kept.dtype)
            parts = zip(members, bucket, split(flat, bucket), strict=True)
            pairs = [(own, part.to(own.device)) for name, own, part in parts if name in wanted]
            torch._foreach_copy_([own for own, _ in pairs], [part for _, part in pairs])
            for name in wanted.intersection(members):
                increment_version(members[name])
