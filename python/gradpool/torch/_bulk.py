"""The usual step of a net on the CPU, for all its parameters at once.

With hundreds of small tensors, asking each slot takes longer than moving their bytes. So the loops
here run inside `map`, and whatever is unusual is left to the slots.
"""

from collections.abc import Mapping
from itertools import compress
from operator import attrgetter, not_

import torch
from torch.autograd.graph import increment_version

from gradpool._arrays import Array, DType
from gradpool._native import same_bits
from gradpool.torch._slot import Slot, is_for_threads

_FORM = attrgetter("dtype", "shape")


class Bulk:
    """Of the trained slots, whose tensors are never replaced."""

    def __init__(self, slots: Mapping[str, Slot]) -> None:
        self._names, self._slots = list(slots), list(slots.values())
        self._tensors = [slot.holder[slot.key] for slot in self._slots]
        self._are_plain = all(type(tensor) is torch.nn.Parameter for tensor in self._tensors)
        self._views: list[Array] | None = None
        self._viewed: object = None  # Where and how the tensors lay when `_views` were made.

    def _in_place(self) -> list[Array] | None:
        if not self._are_plain or set(map(attrgetter("layout"), self._tensors)) != {torch.strided}:
            return None
        looks = torch.Tensor.data_ptr, torch.Tensor.is_contiguous, _FORM
        places = [list(map(look, self._tensors)) for look in looks]
        if places != self._viewed:
            views = [view for slot in self._slots if (view := slot.in_place()) is not None]
            self._views, self._viewed = views if len(views) == len(self._slots) else None, places
        return self._views

    def _known(self) -> list[Array] | None:
        known = [slot.known for slot in self._slots if slot.known is not None]
        return known if len(known) == len(self._slots) else None

    def are_unchanged(self) -> bool:
        """Whether each has what the server last sent. False may also mean that it cannot tell."""
        views, known = self._in_place(), self._known()
        return views is not None and known is not None and all(map(same_bits, views, known))

    def receive(self, variables: Mapping[str, Array], rounding: DType | None) -> dict[str, Array]:
        """Writes the values that are new, as their slots would. Returns the other variables."""
        rest = dict(variables)
        views, known = self._in_place(), self._known()
        is_refined = rounding is None and any(s.rounding is not None for s in self._slots)
        if views is None or known is None or is_refined or not rest.keys() >= set(self._names):
            return rest
        arrays = list(map(variables.__getitem__, self._names))
        are_new = list(map(not_, map(same_bits, arrays, known)))
        if torch.get_num_threads() > 1:
            are_new = [new and not is_for_threads(v) for new, v in zip(are_new, views, strict=True)]
        for tensor in compress(self._tensors, are_new):
            increment_version(tensor)
        each = zip(self._names, self._slots, views, arrays, strict=True)
        for name, slot, view, array in compress(each, are_new):
            view[...] = array
            slot.note_received(array, rounding)
            del rest[name]
        return rest
