# The extension module built from python/binding. Only the package's own classes use its handles.
from typing import Any

from numpy.typing import NDArray

version: str

class Interrupter:
    def govern_this_thread(self) -> None: ...
    def fire(self) -> None: ...

def connect(
    address: str,
    worker: str,
    token: str,
    paths: dict[str, bytes],
    default_timeout: float | None,
    timeout: float | None,
    /,
) -> Any: ...
def start_server(
    listen: str,
    insecure: bool,
    max_memory: str | None,
    paths: dict[str, bytes],
    checkpoint_every: float,
    keep_checkpoints: int,
    shard: int,
    shards: list[str],
    /,
) -> Any: ...
def same_bits(left: NDArray[Any], right: NDArray[Any], /) -> bool: ...
