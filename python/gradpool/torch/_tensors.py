"""Between tensors on any device and arrays on the host."""

from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any

import torch

from gradpool._arrays import Array, IndexedSlices, as_array, dtype_named
from gradpool._layout import Rounded
from gradpool.torch._devices import download, upload
from gradpool.torch._forms import from_stored, is_plain, to_stored

_SHARED = (torch.float32, torch.float64, torch.float16, torch.int64)
_KIND = attrgetter("dtype", "layout", "is_cpu", "requires_grad")
_USUAL_KINDS = {(dtype, torch.strided, True, False) for dtype in _SHARED}
_FLOATS_ON_A_GPU = torch.float32, torch.strided, False


def to_tensor(array: Array) -> torch.Tensor:
    """Shares the array's memory."""
    is_bfloat16 = array.dtype.kind not in "fib"
    tensor = (
        torch.from_numpy(array.view("int16")).view(torch.bfloat16)
        if is_bfloat16
        else torch.from_numpy(array)
    )
    # Empty arrays may have one address, which torch.save refuses for tensors of different types.
    return tensor if array.size else tensor.clone()


def to_device(array: Array, device: torch.device) -> torch.Tensor:
    tensor = to_tensor(array)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def write(pairs: Sequence[tuple[torch.Tensor, Array]], narrows: bool = False) -> None:
    """Each array into its tensor, which is dense and keeps its version. `narrows` is upload's."""
    targets, sources = [], []
    for target, array in pairs:
        source = from_stored(to_tensor(array), target)
        if target.is_cpu:
            target.data.copy_(source)
        else:
            targets.append(target)
            sources.append(source)
    upload(targets, sources, narrows)


# PyTorch 2.3 for the CPU alone does not.
_COUNTS_USERS = hasattr(torch._C, "_storage_Use_Count")


def _count_users(tensor: torch.Tensor) -> int:
    return int(torch._C._storage_Use_Count(tensor.untyped_storage()._cdata))


def has_own_memory(tensor: torch.Tensor) -> bool:
    """Whether it is dense, in memory that PyTorch made for this process and NumPy has not seen."""
    if not (tensor.is_cpu and is_plain(tensor) and tensor.is_contiguous()):
        return False
    storage = tensor.untyped_storage()
    return storage.resizable() and not storage.is_shared()


def is_alone(tensor: torch.Tensor) -> bool:
    """Whether it is known that no view or array shares its memory, which may therefore move."""
    return _COUNTS_USERS and _count_users(tensor) == _count_users(torch.empty(1, device="cpu"))


def view_of(tensor: torch.Tensor) -> Array | None:
    """An array that shares the tensor's memory, and that the client can read in place."""
    if tensor.is_cpu and tensor.layout is torch.strided and tensor.is_contiguous():
        if tensor.dtype in _SHARED and not tensor.is_neg():
            return (tensor.detach() if tensor.requires_grad else tensor).numpy()
        if tensor.dtype is torch.bfloat16:
            return tensor.detach().view(torch.int16).numpy().view(dtype_named("bfloat16"))
        if tensor.is_complex() and not tensor.is_conj():
            return view_of(to_stored(tensor))
    return None


def to_arrays(tensors: Mapping[str, torch.Tensor]) -> dict[str, Array]:
    """Shares the memory of those on the CPU. Those on a GPU are all copied before one wait."""
    stored = {name: to_stored(tensor) for name, tensor in tensors.items()}
    stored |= download({name: tensor for name, tensor in stored.items() if not tensor.is_cpu})
    return {name: as_array(repr(name), tensor) for name, tensor in stored.items()}


def to_gradients(gradients: Mapping[str, torch.Tensor], narrows: bool = False) -> dict[str, Any]:
    """As to_arrays, with IndexedSlices for those that are sparse by rows.

    With `narrows`, dense float32 ones on a GPU are rounded to bfloat16 there.
    """
    tensors = gradients.values()
    # With hundreds of small tensors, view_of would take longer than moving their bytes.
    if set(map(_KIND, tensors)) <= _USUAL_KINDS and not any(map(torch.Tensor.is_neg, tensors)):
        return dict(zip(gradients, map(torch.Tensor.numpy, tensors), strict=True))
    views: dict[str, Any] = {name: view_of(gradient) for name, gradient in gradients.items()}
    others = {name: gradients[name] for name, view in views.items() if view is None}
    if narrows:
        away = {name: g for name, g in others.items() if _KIND(g)[:3] == _FLOATS_ON_A_GPU}
        for name, host in download(away, narrows).items():
            views[name] = Rounded(as_array(repr(name), host))
            del others[name]
    return views | _copy_gradients(others) if others else views


def _copy_gradients(gradients: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    rows = {name: g for name, g in gradients.items() if g.is_sparse and g.sparse_dim() == 1}
    values = {
        name: g._values() if name in rows else g.to_dense()
        for name, g in gradients.items()
        if g.layout is not torch.strided
    }
    arrays: dict[str, Any] = to_arrays({**gradients, **values})
    for name, indices in to_arrays({name: g._indices()[0] for name, g in rows.items()}).items():
        arrays[name] = IndexedSlices(indices, arrays[name])
    return arrays
