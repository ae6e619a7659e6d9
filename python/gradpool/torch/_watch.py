"""Noticing changes to tensors on a GPU without fetching them at every step."""

from collections.abc import Mapping

from gradpool._arrays import Array
from gradpool.torch._devices import Fingerprint
from gradpool.torch._forms import to_stored
from gradpool.torch._slot import Slot
from gradpool.torch._tensors import to_arrays


def _fingerprint(slots: Mapping[str, Slot]) -> Fingerprint:
    return Fingerprint({name: to_stored(slot.tensor) for name, slot in slots.items()})


class Watch:
    """Of the slots of one role that are off the CPU."""

    def __init__(self) -> None:
        self._settled: Fingerprint | None = None  # From when each held what the server last sent.

    def changed(self, slots: Mapping[str, Slot]) -> dict[str, Array]:
        """The values that are no longer what the server last sent."""
        now = _fingerprint(slots)
        if self._settled is not None and self._settled.matches(now):
            return {}
        values = to_arrays({name: slot.tensor for name, slot in slots.items()})
        changed = {n: v for n, v in values.items() if not slots[n].holds(slots[n].known, v)}
        self._settled = None if changed else now
        return changed

    def note_received(self, slots: Mapping[str, Slot], received: Mapping[str, object]) -> None:
        self._settled = _fingerprint(slots) if slots.keys() <= received.keys() else None
