"""Moving and watching many tensors on a GPU, with few copies and one wait.

Nothing here is particular to CUDA but the pinning, so that tests can run it on a stand-in device.
"""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch

# Tensors are joined into flat buckets, which bounds the extra memory on the device.
_BUCKET_BYTES = 32 << 20
_WORDS_IN_ROW = 4096


def buckets(tensors: Sequence[torch.Tensor]) -> Iterator[list[int]]:
    """The places of tensors that have one device and dtype. A large tensor is alone."""
    filling: dict[object, tuple[list[int], int]] = {}
    for place, tensor in enumerate(tensors):
        kind, size = (tensor.device, tensor.dtype), tensor.numel() * tensor.element_size()
        places, filled = filling.get(kind, ([], 0))
        if places and filled + size > _BUCKET_BYTES:
            yield places
            places, filled = [], 0
        places.append(place)
        filling[kind] = places, filled + size
    yield from (places for places, _ in filling.values())


def join(tensors: Iterable[torch.Tensor]) -> torch.Tensor:
    parts = [tensor.detach().reshape(-1) for tensor in tensors]
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def split(flat: torch.Tensor, like: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    parts = torch.split(flat, [tensor.numel() for tensor in like])
    return [part.view(tensor.shape) for part, tensor in zip(parts, like, strict=True)]


def host_buffer(like: Sequence[torch.Tensor], narrows: bool = False) -> torch.Tensor:
    """PyTorch pools pinned buffers, and reuses one only after the copy from it has ended."""
    size = sum(tensor.numel() for tensor in like)
    dtype = torch.bfloat16 if narrows and like[0].dtype is torch.float32 else like[0].dtype
    return torch.empty(size, dtype=dtype, device="cpu", pin_memory=like[0].is_cuda)


def download(tensors: Mapping[str, torch.Tensor], narrows: bool = False) -> dict[str, torch.Tensor]:
    """Copies on the host, of dense tensors. With `narrows`, the device makes float32 bfloat16."""
    names, values = list(tensors), list(tensors.values())
    copies: dict[str, torch.Tensor] = {}
    for places in buckets(values):
        bucket = [values[place] for place in places]
        host = host_buffer(bucket, narrows)
        host.copy_(join(bucket).to(host.dtype), non_blocking=True)
        copies |= dict(zip((names[place] for place in places), split(host, bucket), strict=True))
    for device in {tensor.device for tensor in values}:
        # A device works in order, so this waits for the copies.
        torch.zeros((), device=device).item()
    return copies


def upload(
    targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor], narrows: bool = False
) -> None:
    """From the host into dense tensors, whose versions stay. It waits for nothing.

    With `narrows`, the float32 values fit in bfloat16, and the device widens them again.
    """
    for places in buckets(targets):
        bucket = [targets[place].data for place in places]
        host = host_buffer(bucket, narrows)
        for part, place in zip(split(host, bucket), places, strict=True):
            part.copy_(sources[place])
        arrived = host.to(bucket[0].device, non_blocking=True).to(bucket[0].dtype)
        torch._foreach_copy_(bucket, split(arrived, bucket))


@functools.cache
def _multipliers(device: torch.device) -> torch.Tensor:
    """For the words of a row, and for the rows of a bucket, which are fewer."""
    generator = torch.Generator().manual_seed(0)
    shape = [2, _WORDS_IN_ROW]
    random = torch.randint(-(2**63), 2**63 - 1, shape, generator=generator, device="cpu")
    return (random | 1).to(device)


def _hash(flat: torch.Tensor) -> torch.Tensor:
    """Of the bits, modulo 2**64. The multipliers are odd, so a change to one word always shows."""
    raw = flat.view(torch.uint8)
    padding = raw.new_zeros(-len(raw) % (4 * _WORDS_IN_ROW))
    words = torch.cat([raw, padding]).view(torch.int32).view(-1, _WORDS_IN_ROW)
    by_word, by_row = _multipliers(flat.device).unbind()
    return ((words * by_word).sum(1) * by_row[: len(words)]).sum()


class Fingerprint:
    """Of the bits of dense tensors. It stays on their devices, so only a comparison waits.

    Their versions would not do, since a write through `.data` leaves those alone.
    """

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        values = [tensor for tensor in tensors.values() if tensor.numel()]
        hashes: dict[torch.device, list[torch.Tensor]] = {}
        for places in buckets(values):
            flat = join(values[place] for place in places).contiguous()
            for chunk in torch.split(flat, _BUCKET_BYTES // flat.element_size()):
                hashes.setdefault(flat.device, []).append(_hash(chunk))
        self._forms = [(name, t.device, t.dtype, t.shape) for name, t in tensors.items()]
        self._hashes = [torch.stack(some) for some in hashes.values()]

    def matches(self, other: "Fingerprint") -> bool:
        return self._forms == other._forms and all(map(torch.equal, self._hashes, other._hashes))
