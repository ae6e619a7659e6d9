"""One parameter or buffer, and what the server last sent for it."""

import enum
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.autograd.graph import increment_version
from torch.utils.dlpack import from_dlpack

from gradpool._arrays import Array, DType
from gradpool._native import same_bits
from gradpool.torch import _forms
from gradpool.torch._rounding import edits_over, unless_rounded
from gradpool.torch._sharded import local
from gradpool.torch._tensors import to_arrays, view_of, write


class Role(enum.IntEnum):
    TRAINED = enum.auto()  # One of the optimizer's parameters.
    BUFFER = enum.auto()  # Such as a batch norm's statistics. A push carries its new value.
    FROZEN = enum.auto()  # A parameter that is not trained. It travels only when it has changed.


def is_for_threads(array: Array) -> bool:
    """Whether PyTorch's copy on several threads would make up for its slower start."""
    return array.nbytes >= 1 << 20


def differing(left: Array, right: Array) -> Array:
    """Where their bits differ, once `left` has the dtype of `right`."""
    bits = f"u{right.itemsize}"
    return np.asarray(left.astype(right.dtype, copy=False).view(bits) != right.view(bits))


@dataclass(eq=False, slots=True)
class Slot:
    role: Role
    holder: dict[str, Any]  # A module may replace a tensor, so it is looked up each time.
    key: str
    shape: torch.Size  # Of the variable, as the net has it.
    closeness: int = 0  # A buffer's: the depth of the nearest module around it that is trained.
    known: Array | None = None  # The server's value, as last received.
    rounding: DType | None = None  # To which `known` was rounded.
    _rounded_version: int = 0  # The tensor's, once it had that rounded value.
    _own: torch.Tensor | None = None  # A buffer that is safe to write to.
    _own_address: int = 0
    _view: Array | None = None
    _viewed: object = None  # Where and how the tensor lay when `_view` was made.

    @property
    def tensor(self) -> torch.Tensor:
        """Of a sharded one, this rank's part."""
        return local(self.holder[self.key])

    def shared(self) -> torch.Tensor:
        """The tensor's memory, for NumPy, which would forbid a buffer's `resize_` for good."""
        tensor = self.tensor
        if self.role is Role.BUFFER and tensor.is_cpu and _forms.is_plain(tensor):
            return from_dlpack(tensor.detach())
        return tensor

    def fits(self) -> bool:
        """Whether the module still has a tensor of the variable's shape."""
        tensor = self.holder.get(self.key)
        return tensor is not None and local(tensor).shape == self.shape

    def is_off_cpu(self) -> bool:
        tensor = self.holder.get(self.key)
        return tensor is not None and not tensor.is_cpu and self.fits()

    def mask(self, array: Array) -> Array:
        """Where `array` is not what was last received."""
        if self.known is None or array.shape != self.known.shape:
            return np.ones(array.shape, bool)
        return differing(array, self.known)

    def moved(self, exact: Array) -> Array:
        """Where the server's value is not the one that was last received."""
        if self.rounding is None or self.known is None:
            return self.mask(exact)
        return unless_rounded(self.known, exact, self.rounding)

    def in_place(self) -> Array | None:
        """As view_of, which is too slow to repeat at every step."""
        tensor = self.tensor
        if tensor.layout is not torch.strided or not tensor.is_cpu:
            return None
        place = tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.is_contiguous()
        if place != self._viewed:
            self._view, self._viewed = view_of(self.shared()), place
        return self._view

    def forget_view(self) -> None:
        self._view = self._viewed = None

    def _read(self) -> Array:
        return to_arrays({self.key: self.shared()})[self.key]

    def _is_known(self, array: Array) -> bool:
        return self.known is array or (self.known is not None and same_bits(array, self.known))

    def holds(self, array: Array | None, current: Array | None = None) -> bool:
        """Whether the tensor has these bits. `current` are its own, if they have been read."""
        if array is None:
            return False
        if current is None and (current := self.in_place()) is None:
            current = self._read()
        return same_bits(current, array)

    def may_hold(self, array: Array) -> bool:
        """Whether it is worth looking before `array` is written."""
        return self.role is Role.BUFFER or self._is_known(array)

    def stands_for(self, exact: Array) -> bool:
        """Whether this is the value that was last received, but for any rounding."""
        if self.rounding is None or self.known is None:
            return self._is_known(exact)
        return not unless_rounded(self.known, exact, self.rounding).any()

    def _version(self) -> int:
        """A write through a sharded tensor leaves the version of its part as it was."""
        return int(self.holder[self.key]._version + self.tensor._version)

    def is_overwritten(self) -> bool:
        return self.rounding is not None and self._version() != self._rounded_version

    def unrounded(self, own: Array, exact: Array) -> Array:
        if self.rounding is None or self.known is None:
            return own
        return edits_over(own, self.known, exact)

    def refine(self, exact: Array) -> None:
        """Requires stands_for(exact)."""
        if self.rounding is None:
            return
        # These are the same step's weights, so a backward pass that is still to come may go on.
        write([(self.tensor, self.unrounded(self._read(), exact))])
        self.known, self.rounding = exact, None

    def receive(
        self,
        array: Array,
        rounding: DType | None,
        is_owned: bool,
        current: Array | None,
        writes: list[tuple[torch.Tensor, Array]],
    ) -> None:
        """`current` is as for `holds`. The caller must carry out what is added to `writes`."""
        if rounding is None and self.rounding is not None and is_owned and self.stands_for(array):
            self.refine(array)
            current = None
        # Even a write that changes no bits breaks a backward pass that is still to come.
        is_held = is_owned and self.may_hold(array) and self.holds(array, current)
        if self.role is Role.FROZEN:
            if is_held:
                return
            array = array.copy()  # It is kept for long, and would keep all that came with it.
        if is_owned and not is_held:
            self._write(array, writes)
        self.note_received(array, rounding if is_owned else None)

    def note_received(self, array: Array, rounding: DType | None) -> None:
        """For once the tensor has it."""
        self.known, self.rounding = array, None
        if rounding is not None and self.role is Role.TRAINED and array.dtype == np.float32:
            self.rounding, self._rounded_version = rounding, self._version()

    def _write(self, array: Array, writes: list[tuple[torch.Tensor, Array]]) -> None:
        tensor = self.tensor
        if tensor.layout is not torch.strided:
            dense = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
            write([(dense, array)])
            sparse = _forms.in_layout_of(dense, tensor)
            if self.role is Role.BUFFER:
                self.holder[self.key] = sparse
            else:
                tensor.data = sparse
            return
        # What a forward pass puts in a buffer's place may be a view of anything, such as its input.
        if self.role is Role.BUFFER and (tensor is not self._own or self._has_moved(tensor)):
            fresh = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
            self.holder[self.key] = tensor = fresh
            self.own()
        view = self.in_place()
        if view is None or (is_for_threads(view) and torch.get_num_threads() > 1):
            writes.append((tensor, array))
        else:
            view[...] = array
        increment_version(tensor)

    def own(self) -> None:
        """The tensor that the module has now may be written to."""
        self._own = self.holder.get(self.key)
        is_dense = self._own is not None and self._own.layout is torch.strided
        self._own_address = self._own.data_ptr() if self._own is not None and is_dense else 0

    def _has_moved(self, tensor: torch.Tensor) -> bool:
        return tensor.data_ptr() != self._own_address
