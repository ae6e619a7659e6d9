"""Where dense gradients lie when they are pushed: if it saves a copy, in the client's buffers."""

import weakref
from collections.abc import Mapping
from typing import Any

import torch

from gradpool._client import Client
from gradpool._model import Model
from gradpool.torch._tensors import to_gradients, to_tensor


def _can_move(gradient: torch.Tensor) -> bool:
    is_dense = gradient.is_cpu and gradient.layout is torch.strided and gradient.is_contiguous()
    return is_dense and not gradient.requires_grad and not gradient.untyped_storage().is_shared()


def _move(gradient: torch.Tensor, buffer: torch.Tensor) -> None:
    """Does nothing if anything else refers to its memory, which then outlives the move."""
    old, offset = weakref.ref(gradient.untyped_storage()), gradient.storage_offset()
    gradient.data = buffer.copy_(gradient)
    if (shared := old()) is not None:
        gradient.data = buffer.new_empty(0).set_(shared, offset, buffer.shape, buffer.stride())


class Outbox:
    """One optimizer's.

    After zero_grad(set_to_none=True), a backward pass makes new tensors, and putting those in a
    buffer would be the very copy that the client makes. So on the CPU only gradients that last from
    the first step to the second are moved, and each buffer serves that one tensor for good.
    """

    def __init__(self, client: Client, model: Model) -> None:
        self._client = client
        self._model = model
        self._pushes = 0
        self._first = weakref.WeakValueDictionary[str, torch.Tensor]()

    def pack(self, gradients: Mapping[str, torch.Tensor]) -> dict[str, Any]:
        """Arrays or slices that hold until the next call."""
        if gradients and self._pushes < 2 and self._client.transport == "shm":
            self._pushes += 1
            if self._pushes == 1:
                self._note_first(gradients)
            else:
                self._move_lasting(gradients)
        return to_gradients(gradients)

    def _note_first(self, gradients: Mapping[str, torch.Tensor]) -> None:
        for name, gradient in gradients.items():
            # Memory from elsewhere is not resizable, but neither is any that has been pushed.
            if _can_move(gradient) and gradient.untyped_storage().resizable():
                self._first[name] = gradient

    def _move_lasting(self, gradients: Mapping[str, torch.Tensor]) -> None:
        names = [n for n, g in gradients.items() if self._first.get(n) is g and _can_move(g)]
        for name, array in self._model.gradient_buffers(names).items() if names else ():
            gradient, buffer = gradients[name], to_tensor(array)
            if (buffer.dtype, buffer.shape) == (gradient.dtype, gradient.shape):
                _move(gradient, buffer)
