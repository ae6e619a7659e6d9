"""One parameter or buffer, and what the server last sent for it."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.autograd.graph import increment_version

from gradpool._arrays import Array, DType
from gradpool._native import same_bits
from gradpool.torch._rounding import edits_over, is_rounding_of
from gradpool.torch._tensors import to_arrays, view_of, write

# From this size, PyTorch's copy on several threads makes up for its slower start.
_PARALLEL_BYTES = 1 << 20


class Role(enum.IntEnum):
    TRAINED = enum.auto()  # One of the optimizer's parameters.
    BUFFER = enum.auto()  # Such as a batch norm's statistics. A push carries its new value.
    FROZEN = enum.auto()  # A parameter that the optimizer lacks. It travels only with a load.


def _fingerprint(tensor: torch.Tensor) -> object:
    """A write through `.data` leaves the version alone, but hardly the sum too."""
    return tensor._version, repr(tensor.detach().sum().item())


@dataclass(eq=False, slots=True)
class Slot:
    role: Role
    holder: Mapping[str, Any]  # A module may replace a buffer, so it is looked up each time.
    key: str
    closeness: int = 0  # A buffer's: the depth of the nearest module around it that is trained.
    known: Array | None = None  # The server's value, as last received.
    _fingerprint: object = None  # Stands in for `known` off the CPU.
    _rounding: DType | None = None  # To which `known` was rounded.
    _rounded_version: int = 0  # The tensor's, once it had that rounded value.
    _view: Array | None = None
    _viewed: object = None  # Where and how the tensor lay when `_view` was made.

    @property
    def tensor(self) -> torch.Tensor:
        tensor: torch.Tensor = self.holder[self.key]
        return tensor

    def _in_place(self, tensor: torch.Tensor) -> Array | None:
        """As view_of, which is too slow to repeat at every step."""
        place = tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.is_contiguous()
        if place != self._viewed:
            self._view, self._viewed = view_of(tensor), place
        return self._view

    def _read(self) -> Array:
        return to_arrays({self.key: self.tensor})[self.key]

    def _is_known(self, array: Array) -> bool:
        return self.known is array or (self.known is not None and same_bits(array, self.known))

    def holds(self, array: Array | None) -> bool:
        """Whether the tensor has these bits. Off the CPU, only those last received are known."""
        if array is None:
            return False
        tensor = self.holder[self.key]
        if (view := self._in_place(tensor)) is not None:
            return same_bits(view, array)
        if tensor.is_cpu or self._fingerprint is None:
            return same_bits(self._read(), array)
        return self._is_known(array) and self._fingerprint == _fingerprint(tensor)

    def stands_for(self, exact: Array) -> bool:
        """Whether this is the value that was last received, but for any rounding."""
        if self._rounding is None or self.known is None:
            return self._is_known(exact)
        return is_rounding_of(self.known, exact, self._rounding)

    def is_overwritten(self) -> bool:
        return self._rounding is not None and self.tensor._version != self._rounded_version

    def unrounded(self, local: Array, exact: Array) -> Array:
        if self._rounding is None or self.known is None:
            return local
        return edits_over(local, self.known, exact)

    def refine(self, exact: Array) -> None:
        """Requires stands_for(exact)."""
        if self._rounding is None:
            return
        tensor, value = self.tensor, self.unrounded(self._read(), exact)
        # These are the same step's weights, so a backward pass that is still to come may go on.
        write(tensor.data, value)
        self.known, self._rounding = exact, None
        is_unchanged = not tensor.is_cpu and same_bits(value, exact)
        self._fingerprint = _fingerprint(tensor) if is_unchanged else None

    def receive(self, array: Array, rounding: DType | None, is_owned: bool) -> None:
        if rounding is None and self._rounding is not None and is_owned and self.stands_for(array):
            self.refine(array)
        is_known = self._is_known(array)
        if self.role is Role.FROZEN:
            if is_known and is_owned:  # A local change to it stays.
                return
            array = array.copy()  # It is kept for long, and would keep all that came with it.
        tensor = self.holder[self.key]
        # Even a write that changes no bits breaks a backward pass that is still to come.
        if is_owned and not ((is_known or self.role is Role.BUFFER) and self.holds(array)):
            self._write(tensor, array)
        self.known = array
        self._fingerprint = _fingerprint(tensor) if is_owned and not tensor.is_cpu else None
        self._rounding = None
        if rounding is not None and self.role is Role.TRAINED and array.dtype == np.float32:
            self._rounding, self._rounded_version = rounding, tensor._version

    def _write(self, tensor: torch.Tensor, array: Array) -> None:
        view = self._in_place(tensor)
        if view is None or (view.nbytes >= _PARALLEL_BYTES and torch.get_num_threads() > 1):
            write(tensor, array)
        else:
            view[...] = array
            increment_version(tensor)
