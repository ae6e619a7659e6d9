"""Frozen parameters that every worker has for itself, as under LoRA."""

import hashlib

import torch

from gradpool._errors import error_for
from gradpool._model import Model
from gradpool.torch import _forms, _sharded
from gradpool.torch._memos import Memos

_CHUNK_BYTES = 1 << 24  # The most that is on the host at once, of a tensor on another device.


def _checksum(tensor: torch.Tensor) -> str:
    digest = hashlib.sha256(f"{tensor.dtype} {list(tensor.shape)}".encode())
    if not tensor.is_meta:  # An offloaded layer has its values only while it runs.
        for chunk in torch.split(_forms.bytes_of(_sharded.whole(tensor.detach())), _CHUNK_BYTES):
            digest.update(chunk.cpu().numpy().data)
    return digest.hexdigest()[:16]


class Base:
    """It is neither sent nor copied, so only checksums can tell that the workers have the same."""

    def __init__(self) -> None:
        self.parameters: dict[str, torch.Tensor] = {}  # By each key that a state_dict has for them.
        self._checksums: dict[str, str] = {}

    def has_key(self, key: str) -> bool:
        """A quantized parameter saves its scales under keys that go on from its own."""
        while key and key not in self.parameters:
            key = key.rpartition(".")[0]
        return bool(key)

    def check_frozen(self) -> None:
        for key, parameter in self.parameters.items():
            if parameter.requires_grad:
                raise error_for(
                    "FAILED_PRECONDITION",
                    f"{key!r} was frozen when this worker joined, and so is not part of the job. "
                    "To train it later, pass share_frozen=True",
                )

    def take_checksums(self) -> None:
        by_identity = {id(parameter): parameter for parameter in self.parameters.values()}
        sums = {identity: _checksum(parameter) for identity, parameter in by_identity.items()}
        self._checksums = {key: sums[id(parameter)] for key, parameter in self.parameters.items()}

    def compare(self, model: Model) -> None:
        """With the base of the job's first worker."""
        if not (own := self._checksums):
            return
        jobs = Memos(model).first("base", own)
        if differing := [key for key in own | jobs if own.get(key) != jobs.get(key)]:
            raise error_for(
                "FAILED_PRECONDITION",
                f"this worker's frozen base is not that of model {model.name!r}: the checksums of "
                f"{len(differing)} of its tensors differ, first of {differing[0]!r}. Load the same "
                "weights in the same dtype on every worker, and seed whatever is drawn at random",
            )
