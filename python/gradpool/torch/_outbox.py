"""Where dense gradients lie when they are pushed: if it saves a copy, in the client's buffers."""

from collections.abc import Mapping
from typing import Any

import torch

from gradpool._client import Client
from gradpool._model import Model
from gradpool._native import trim_heap
from gradpool.torch._tensors import has_own_memory, is_alone, to_gradients, to_tensor


class Outbox:
    """One optimizer's.

    On the CPU, the first push moves the gradients into buffers, which last for as long as they do.
    Later ones are new after each zero_grad(set_to_none=True), and putting those in a buffer would
    be the very copy that the client makes.
    """

    def __init__(self, client: Client, model: Model) -> None:
        self._client = client
        self._model = model
        self._has_pushed = False

    def pack(self, gradients: Mapping[str, torch.Tensor]) -> dict[str, Any]:
        """Arrays or slices that hold until the next call."""
        if gradients and not self._has_pushed and self._client.transport == "shm":
            self._has_pushed = True
            self._move(gradients)
        return to_gradients(gradients, self._client._takes_bfloat16)

    @torch.inference_mode(False)
    def _move(self, gradients: Mapping[str, torch.Tensor]) -> None:
        names = [
            name
            for name, gradient in gradients.items()
            if has_own_memory(gradient) and is_alone(gradient) and not gradient.requires_grad
        ]
        for name, array in self._model.gradient_buffers(names).items() if names else ():
            gradient, buffer = gradients[name], to_tensor(array)
            if (buffer.dtype, buffer.shape) == (gradient.dtype, gradient.shape):
                gradient.data = buffer.copy_(gradient)
        trim_heap()
