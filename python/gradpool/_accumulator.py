"""Conditional accumulators: named sums of gradients that drop the stale ones."""

from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from gradpool import _check
from gradpool._arrays import Array, DType, IndexedSlices, as_array, as_slices, to_slices
from gradpool._future import Future
from gradpool._handle import Handle, Native
from gradpool._results import AccumulatorInfo

G = TypeVar("G")


class _Accumulator(Handle, Generic[G]):
    def __init__(self, native: Any, client: Native, dtype: DType, shape: Sequence[int]) -> None:
        super().__init__(native, client)
        self._dtype = dtype
        self._row = shape[1:] if min(shape[1:], default=0) >= 0 else ()

    def _encode(self, gradient: Any) -> object:
        raise NotImplementedError

    def _decode(self, gradient: Any) -> G:
        raise NotImplementedError

    def apply(self, gradient: Any, local_step: int = 0, *, timeout: float | None = None) -> bool:
        """Adds `gradient` and returns True, or returns False if `local_step` is behind."""
        step = _check.integer("local_step", local_step)
        return bool(self._native.apply(self._encode(gradient), step, _check.timeout(timeout)))

    def take(self, num_required: int, timeout: float | None = None) -> G:
        """Waits, behind earlier takes, until `num_required` gradients are in.

        Returns the mean or sum of all that are in, empties the accumulator and advances the step.
        A take that times out consumes nothing.
        """
        count = _check.integer("num_required", num_required)
        return self._decode(self._native.take(count, _check.timeout(timeout)))

    def take_async(self, num_required: int, timeout: float | None = None) -> Future[G]:
        """`take` in the background. It has joined the queue once `num_waiting` counts it."""
        return Future(lambda: self.take(num_required, timeout))

    def set_global_step(self, step: int, *, timeout: float | None = None) -> None:
        """Sets the step, lower or higher. Keeps the sum and the waiting takes."""
        self._native.set_global_step(_check.integer("step", step), _check.timeout(timeout))

    def info(self, *, timeout: float | None = None) -> AccumulatorInfo:
        """Its counters, all from one moment."""
        return AccumulatorInfo(**self._native.info(_check.timeout(timeout)))

    @property
    def global_step(self) -> int:
        """The lowest `local_step` that is not stale."""
        return self.info().global_step

    @property
    def num_accumulated(self) -> int:
        """The gradients added since the last take."""
        return self.info().num_accumulated

    @property
    def num_waiting(self) -> int:
        """The takes in the queue."""
        return self.info().num_waiting


class Accumulator(_Accumulator[Array]):
    """A sum of dense gradients. See Client.accumulator."""

    def _encode(self, gradient: Any) -> object:
        return as_array(f"the gradient for {self.name!r}", gradient, self._dtype)

    def _decode(self, gradient: Array) -> Array:
        return gradient


class SparseAccumulator(_Accumulator[IndexedSlices]):
    """A sum of IndexedSlices. Its mean divides each row by the gradients that named that row."""

    def _encode(self, gradient: Any) -> object:
        return as_slices(f"the gradient for {self.name!r}", gradient, self._dtype, self._row)

    def _decode(self, gradient: Any) -> IndexedSlices:
        return to_slices(gradient)
