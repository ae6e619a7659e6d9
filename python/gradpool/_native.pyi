# The extension module built from python/binding. Only the package's own classes use its handles.
from typing import Any

from numpy.typing import NDArray

version: str
default_every: int

class Interrupter:
    def govern_this_thread(self) -> None: ...
    def fire(self) -> None: ...

class Nesting:
    def __init__(self, paths: dict[str, list[str]], /) -> None: ...
    def nest(self, values: dict[str, Any], /) -> dict[str, Any]: ...

def connect(
    address: str,
    options: dict[str, Any],
    transport: str | None,
    compression: str | None,
    default_timeout: float | None,
    timeout: float | None,
    /,
) -> Any: ...
def start_server(
    options: dict[str, Any], max_memory: str | None, max_disk: str | None, /
) -> Any: ...
def local_steps(
    model: Any,
    every: int,
    fragments: int,
    overlap: int,
    wait: bool,
    names: list[str] | None,
    keeper: object,
    timeout: float | None,
    /,
) -> Any: ...
def rounding_of(compression: str, /) -> str | None: ...
def are_ready(values: object, dtypes: dict[str, Any], /) -> bool: ...
def flatten_like(names: dict[str, Any], tree: object, flat: dict[str, Any], /) -> bool: ...
def same_bits(left: NDArray[Any], right: NDArray[Any], /) -> bool: ...
def optimizers() -> list[dict[str, Any]]: ...
def settings() -> list[dict[str, Any]]: ...
