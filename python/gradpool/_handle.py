"""What the classes that stand for something on a server have in common."""

from typing import Any, NoReturn

from gradpool._errors import WrongTypeError


class Native:
    """Wraps a C++ object, which is of use only in the process that made it."""

    def __init__(self, native: Any) -> None:
        self._native = native

    def __deepcopy__(self, memo: object) -> "Native":
        return self

    def __reduce__(self) -> NoReturn:
        raise WrongTypeError(
            f"a gradpool.{type(self).__name__} cannot be sent to another process; "
            "pass the server's address, and connect there"
        )


class Handle(Native):
    """A model or an accumulator. Thread-safe."""

    def __init__(self, native: Any, client: Native) -> None:
        super().__init__(native)
        self._client = client  # Stays open, and is closed at exit, for as long as this lives.

    @property
    def name(self) -> str:
        """Its name on the server."""
        return str(self._native.name)

    @property
    def created(self) -> bool:
        """Whether naming it created it, rather than joined it."""
        return bool(self._native.created)

    def __repr__(self) -> str:
        return f"<gradpool.{type(self).__name__} {self.name!r}>"
