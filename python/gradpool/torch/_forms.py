"""Tensors of any type, as the few types that the server has and as safetensors describes them."""

from typing import Any, TypeAlias

import torch

from gradpool._errors import InvalidArgumentError

Form: TypeAlias = tuple[str, list[int]]

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_NATIVE = (*_FLOATS, torch.int32, torch.int64, torch.bool)
_WIDENED = (torch.uint8, torch.int8, torch.int16)
_SAFETENSORS = {
    **{"bool": "BOOL", "uint8": "U8", "uint16": "U16", "uint32": "U32", "uint64": "U64"},
    **{"int8": "I8", "int16": "I16", "int32": "I32", "int64": "I64", "complex64": "C64"},
    **{"float16": "F16", "bfloat16": "BF16", "float32": "F32", "float64": "F64"},
    **{"float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2", "float8_e8m0fnu": "F8_E8M0"},
    **{"float8_e4m3fnuz": "F8_E4M3FNUZ", "float8_e5m2fnuz": "F8_E5M2FNUZ"},
}
# A sparse tensor travels dense, which is out of the question for a large one.
_MOST_SPARSE_ELEMENTS = 1 << 26


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether the server keeps it as it is."""
    return tensor.dtype in _NATIVE and tensor.layout is torch.strided


def has_arithmetic(tensor: torch.Tensor) -> bool:
    """Whether the server can train or average it."""
    return tensor.dtype in _FLOATS or tensor.is_complex()


def check_can_travel(key: str, tensor: torch.Tensor) -> None:
    if torch.nn.parameter.is_lazy(tensor):
        cause = "has no shape yet; run the module once before wrapping its optimizer"
    elif tensor.is_meta:
        cause = "is on the meta device, and so has no values"
    elif tensor.is_nested:
        cause = "is a nested tensor, which cannot travel"
    elif tensor.layout is not torch.strided and tensor.numel() > _MOST_SPARSE_ELEMENTS:
        cause = (
            "is sparse, and too large to travel as a dense tensor; if every worker makes the same "
            "one, register it with persistent=False"
        )
    else:
        return
    raise InvalidArgumentError(f"{key!r} {cause}")


def form_of(tensor: torch.Tensor) -> Form:
    """What safetensors lacks is described by its parts: as pairs of reals, or as bytes."""
    if (name := _SAFETENSORS.get(dtype_name(tensor.dtype))) is not None:
        return name, list(tensor.shape)
    if tensor.is_complex():
        return _SAFETENSORS[dtype_name(tensor.dtype.to_real())], [*tensor.shape, 2]
    return f"U{8 * tensor.element_size()}", list(tensor.shape)


def zeros(form: Form, device: torch.device) -> torch.Tensor:
    name = next(name for name, spelled in _SAFETENSORS.items() if spelled == form[0])
    return torch.zeros(form[1], dtype=getattr(torch, name), device=device)


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    dense = tensor.detach().to_dense().resolve_conj().resolve_neg()
    # Flattening may leave a stride that is not 1 to a tensor of one element, or none.
    return dense.contiguous().as_strided([dense.numel()], [1]).view(torch.uint8)


def to_stored(tensor: torch.Tensor) -> torch.Tensor:
    """Complex numbers become pairs of reals, and what has no arithmetic there becomes int32."""
    if is_plain(tensor):
        return tensor
    dense = tensor.detach().to_dense()
    if dense.is_complex():
        return torch.view_as_real(dense.resolve_conj())
    if dense.dtype in (*_NATIVE, *_WIDENED):
        return dense.int() if dense.dtype in _WIDENED else dense
    raw = bytes_of(dense)
    return torch.cat([raw, raw.new_zeros(-len(raw) % 4)]).view(torch.int32)


def from_stored(stored: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """The inverse, but dense, and with a dtype that may still have to be cast."""
    if like.is_complex():
        return torch.view_as_complex(stored)
    if like.dtype in (*_NATIVE, *_WIDENED):
        return stored
    raw = stored.view(torch.uint8)[: like.numel() * like.element_size()]
    return raw.view(like.dtype).view(like.shape)


def in_layout_of(dense: torch.Tensor, like: Any) -> torch.Tensor:
    if like.layout is torch.strided:
        return dense
    if like.is_sparse:
        return dense.to_sparse(like.sparse_dim())
    is_blocked = like.layout in (torch.sparse_bsr, torch.sparse_bsc)
    blocks = like.values().shape[1:3] if is_blocked else None
    return dense.to_sparse(layout=like.layout, blocksize=blocks)
