"""From whatever a user has, to the contiguous NumPy arrays that the C++ client reads in place."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gradpool import _check
from gradpool._errors import InvalidArgumentError

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
# How slices cross to and from C++: indices, values and the dense shape.
Slices: TypeAlias = tuple[Array, Array, list[int] | None]

# In the order of gradpool::DType, whose numbers start at 1.
_DTYPES = ("float16", "bfloat16", "float32", "float64", "int32", "int64", "bool")
_NUMPYS_OWN = {np.dtype(name): np.dtype(name) for name in _DTYPES if name != "bfloat16"}
INT64 = np.dtype(np.int64)


@dataclass(eq=False)
class IndexedSlices:
    """Some rows of a larger tensor: `values[i]` belongs to row `indices[i]`.

    Indices may come in any order, and the rows of a repeated index add up. In a result they are
    sorted and unique, and a dimension of `dense_shape` that is not known is -1.
    """

    indices: Any
    values: Any
    dense_shape: Sequence[int] | None = None


def dtype_named(name: str) -> DType:
    if name != "bfloat16":
        return np.dtype(name)
    import ml_dtypes

    dtype: DType = np.dtype(ml_dtypes.bfloat16)
    return dtype


def dtype_name(name: str, dtype: Any) -> str:
    """Reads "float32", np.float32, torch.float32 and the like."""
    spelled = str(dtype).removeprefix("torch.")
    if spelled not in _DTYPES and dtype is not None:
        try:
            spelled = np.dtype(dtype).name
        except (TypeError, ValueError):
            spelled = str(dtype)
    return _DTYPES[_check.choice(name, spelled, _DTYPES)]


def dtype_number(name: str, dtype: Any) -> int:
    return _DTYPES.index(dtype_name(name, dtype)) + 1


def _is_torch_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _to_numpy(value: Any) -> Array:
    if type(value) is np.ndarray:
        return value
    if _is_torch_tensor(value):
        torch = sys.modules["torch"]
        if value.dtype != torch.bfloat16:
            return np.asarray(value.numpy(force=True))
        return _to_numpy(value.detach().view(torch.int16)).view(dtype_named("bfloat16"))
    if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
        return np.from_dlpack(value)
    return np.asarray(value)


def _holds_floats(dtype: DType) -> bool:
    return dtype.kind == "f" or dtype.name == "bfloat16"


def _read(name: str, value: Any, expected: str = "an array of real numbers") -> Array:
    try:
        array = _to_numpy(value)
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        raise _check.wrong_type(name, value, f"{expected} ({error})") from error
    if array.dtype.kind not in "biu" and not _holds_floats(array.dtype):
        raise _check.wrong_type(name, value, expected)
    return array


def _check_fits(name: str, array: Array, dtype: DType) -> None:
    """Floats may round, but no conversion may turn an integer into another."""
    if _holds_floats(dtype) or array.size == 0 or np.can_cast(array.dtype, dtype):
        return
    if _holds_floats(array.dtype):
        raise InvalidArgumentError(f"{name} has dtype {array.dtype}; it must be {dtype}")
    limits = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    for extreme in (int(array.min()), int(array.max())):
        if not limits[0] <= extreme <= limits[1]:
            raise InvalidArgumentError(f"{name} holds {extreme}, which does not fit in {dtype}")


def is_ready(value: Any, dtype: DType | None) -> bool:
    """Whether C++ can read it as it is."""
    if type(value) is not np.ndarray or value.dtype is not dtype:
        return False
    flags = value.flags
    return flags.c_contiguous and flags.aligned


def as_array(name: str, value: Any, dtype: DType | None = None, copy: bool = False) -> Array:
    """`value` as a contiguous, aligned array of `dtype`, or of its own. Copies only if need be."""
    if not copy and is_ready(value, dtype):
        return value  # type: ignore[no-any-return]
    array = _read(name, value)
    if dtype is None:
        dtype = _NUMPYS_OWN.get(array.dtype)
    if dtype is None:
        dtype = dtype_named(dtype_name(f"the dtype of {name}", array.dtype))
    if array.dtype is not dtype:
        _check_fits(name, array, dtype)
    array = array.astype(dtype, order="C", copy=copy or not array.flags.aligned)
    return array if array.dtype is dtype else array.view(dtype)


def as_ids(name: str, value: Any, copy: bool = False) -> Array:
    """As int64. An id is its 64 bits, so an unsigned hash names one row however it is typed."""
    if isinstance(value, list | tuple | int):
        # NumPy would make floats of a list that has such hashes beside other numbers.
        value = _signed_ids(value)
    array = _read(name, value, "an array of 64-bit integers")
    if array.dtype.kind == "u" and array.itemsize == INT64.itemsize:
        array = array.astype(np.uint64, copy=False).view(INT64)
    return as_array(name, array, INT64, copy)


def _signed_ids(value: Any) -> Any:
    return [*map(_signed_ids, value)] if isinstance(value, list | tuple) else signed_id(value)


def signed_id(number: Any) -> Any:
    if isinstance(number, np.uint64):
        number = int(number)
    return number - 2**64 if type(number) is int and 2**63 <= number < 2**64 else number


def is_slices(value: object) -> bool:
    """Whether it is ours, TensorFlow's IndexedSlices or a sparse PyTorch tensor."""
    return hasattr(value, "dense_shape") or (_is_torch_tensor(value) and value.is_sparse)  # type: ignore[attr-defined]


def as_slices(
    name: str, value: Any, dtype: DType | None, row: Sequence[int] = (), copy: bool = False
) -> Slices:
    """`row` is the shape of a row, if known, which an empty list of values cannot tell."""
    if not is_slices(value):
        raise _check.wrong_type(name, value, "a gradpool.IndexedSlices")
    if type(value) is not IndexedSlices and _is_torch_tensor(value):
        if value.sparse_dim() != 1:
            value = value.to_dense().to_sparse(1)
        value = IndexedSlices(value._indices()[0], value._values(), value.shape)
    indices = as_ids(f"the indices of {name}", value.indices, copy)
    values = as_array(f"the values of {name}", value.values, dtype, copy)
    if values.shape == (0,):
        values = values.reshape(0, *row)
    if value.dense_shape is None:
        return indices, values, None
    return indices, values, _check.each("dense_shape", value.dense_shape, _check.integer)


def to_slices(slices: Slices) -> IndexedSlices:
    indices, values, dense_shape = slices
    return IndexedSlices(indices, values, None if dense_shape is None else tuple(dense_shape))
