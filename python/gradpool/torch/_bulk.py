"""The usual step of a net on the CPU, for all its parameters at once.

With hundreds of small tensors, asking each slot takes longer than moving their bytes. So the loops
here run inside `map`, and whatever is unusual is left to the slots.
"""

from collections.abc import Mapping
from itertools import compress
from operator import attrgetter, is_, not_

import torch
from torch.autograd.graph import increment_version

from gradpool._arrays import Array, DType
from gradpool._native import Overlay, overlay_of, same_bits, trim_heap
from gradpool.torch._slot import Slot, is_for_threads
from gradpool.torch._tensors import has_own_memory, is_alone, to_tensor

_FORM = attrgetter("dtype", "shape")
# A write to a mapped page costs more than a copy of it, so a script that always writes, as one that
# clamps its weights does, is better off with copies.
_MUCH_WRITTEN, _MOST_REWRITES = 0.25, 3
_TAKES_LISTS = torch.__version__ >= "2.5"  # Of increment_version.


def _note_written(tensors: list[torch.Tensor]) -> None:
    for some in [tensors] if _TAKES_LISTS else tensors:
        increment_version(some)


class Bulk:
    """Of the trained slots, whose tensors are never replaced.

    Where it can, it moves their memory into an overlay (client/overlay.h). A step then neither
    copies the weights nor reads them to look for changes.
    """

    def __init__(self, slots: Mapping[str, Slot]) -> None:
        self._names, self._slots = list(slots), list(slots.values())
        self._name_set = set(slots)
        self._tensors = [slot.holder[slot.key] for slot in self._slots]
        self._are_plain = all(type(tensor) is torch.nn.Parameter for tensor in self._tensors)
        self._views: list[Array] | None = None
        self._viewed: object = None  # Where and how the tensors lay when `_views` were made.
        self.may_move = self._are_plain and all(map(has_own_memory, self._tensors))
        self._overlay: Overlay | None = None
        self._shown: list[Array] = []  # The result that the overlay has.
        self._written = 0.0  # The share of it that the script was last found to have written to.
        self._rewrites = 0  # The results in a row of which that was much.

    def _in_place(self) -> list[Array] | None:
        if not self._are_plain or set(map(attrgetter("layout"), self._tensors)) != {torch.strided}:
            return None
        looks = torch.Tensor.data_ptr, torch.Tensor.is_contiguous, _FORM
        places = [list(map(look, self._tensors)) for look in looks]
        if places != self._viewed:
            self.stop_mapping()
            views = [view for slot in self._slots if (view := slot.in_place()) is not None]
            self._views, self._viewed = views if len(views) == len(self._slots) else None, places
        return self._views

    def stop_mapping(self) -> None:
        """The tensors stay where they are."""
        self._overlay, self._shown = None, []

    def _known(self) -> list[Array] | None:
        known = [slot.known for slot in self._slots if slot.known is not None]
        return known if len(known) == len(self._slots) else None

    def are_unchanged(self) -> bool:
        """Whether each has what the server last sent. False may also mean that it cannot tell."""
        views, known = self._in_place(), self._known()
        if views is None or known is None:
            return False
        if self._overlay and all(map(is_, known, self._shown)):
            self._written = self._overlay.written_share()
            if self._written == 0:
                return True
        return all(map(same_bits, views, known))

    @torch.inference_mode(False)
    def _move_into_overlay(self, arrays: list[Array]) -> list[int] | None:
        """Returns which tensors that has changed, or None if it cannot be done."""
        self.may_move, self._views, self._viewed = False, None, None
        for slot in self._slots:
            slot.forget_view()
        are_free = all(t.is_cpu and not t.is_shared() and is_alone(t) for t in self._tensors)
        if not are_free or (made := overlay_of(arrays)) is None:
            return None
        overlay, views = made
        pairs = list(zip(self._tensors, map(to_tensor, views), strict=True))
        if any(_FORM(old) != _FORM(new) or not old.is_contiguous() for old, new in pairs):
            return None
        changed = [i for i, slot in enumerate(self._slots) if not slot.holds(views[i])]
        for slot, (old, new) in zip(self._slots, pairs, strict=True):
            slot.forget_view()
            old.data = new
        trim_heap()
        self._in_place()
        self._overlay = overlay
        return changed

    def _show(self, arrays: list[Array], rounding: DType | None, is_usual: bool) -> bool:
        self._rewrites = self._rewrites + 1 if self._written > _MUCH_WRITTEN else 0
        self._written = 0
        if self._rewrites > _MOST_REWRITES:
            self.stop_mapping()
        if self.may_move and is_usual:
            changed = self._move_into_overlay(arrays)
        else:
            changed = self._overlay.show(arrays) if self._overlay else None
        if changed is None:
            return False
        self._shown = arrays
        _note_written(list(map(self._tensors.__getitem__, changed)))
        for slot, array in zip(self._slots, arrays, strict=True):
            slot.note_received(array, rounding)
        return True

    def receive(
        self, variables: Mapping[str, Array], rounding: DType | None, is_usual: bool
    ) -> dict[str, Array]:
        """Writes the values that are new, as their slots would. Returns the other variables.

        is_usual: They lie in their result as a step's do, so that an overlay may be made for them.
        """
        rest = dict(variables)
        is_refined = rounding is None and any(s.rounding is not None for s in self._slots)
        if self._in_place() is None or is_refined or not rest.keys() >= self._name_set:
            return rest
        arrays = list(map(variables.__getitem__, self._names))
        if self._show(arrays, rounding, is_usual):
            return {name: rest[name] for name in rest.keys() - self._name_set}
        views, known = self._views, self._known()
        if views is None or known is None:
            return rest
        are_new = list(map(not_, map(same_bits, arrays, known)))
        if torch.get_num_threads() > 1:
            are_new = [new and not is_for_threads(v) for new, v in zip(are_new, views, strict=True)]
        _note_written(list(compress(self._tensors, are_new)))
        each = zip(self._names, self._slots, views, arrays, strict=True)
        for name, slot, view, array in compress(each, are_new):
            view[...] = array
            slot.note_received(array, rounding)
            del rest[name]
        return rest
