"""With 16-bit compression a step returns rounded weights, which must not replace the exact ones."""

import numpy as np

from gradpool._arrays import Array, DType


def _bits(array: Array) -> Array:
    return array.view(np.uint32)


def unless_rounded(received: Array, exact: Array, dtype: DType) -> Array:
    """Where `received` does not stand for `exact`. Both are float32.

    A shard sends its part as it is if rounding would overflow.
    """
    with np.errstate(over="ignore"):
        rounded = exact.astype(dtype).astype(np.float32)
    return np.asarray((_bits(received) != _bits(rounded)) & (_bits(received) != _bits(exact)))


def edits_over(local: Array, received: Array, exact: Array) -> Array:
    """`local` where it has been changed since it was `received`, and elsewhere `exact`."""
    if (local.dtype, local.shape) != (received.dtype, received.shape):
        return local
    return np.where(_bits(local) == _bits(received), exact, local)
