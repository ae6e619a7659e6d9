"""What gradpool raises and warns."""

import contextlib
import logging
import sys
import warnings
from collections.abc import Iterator
from types import FrameType


class Error(Exception):
    """A failure or a refusal. `code` is the name of its gRPC code, such as "INVALID_ARGUMENT"."""

    __module__ = "gradpool"
    code = "UNKNOWN"


class InvalidArgumentError(Error, ValueError):
    """The call was refused for what it was given, and changed nothing."""

    __module__ = "gradpool"
    code = "INVALID_ARGUMENT"


class WrongTypeError(InvalidArgumentError, TypeError):
    """An argument of the wrong type, or a keyword that does not exist."""


class NotFoundError(Error, LookupError):
    """The server has no model or accumulator of that name."""

    __module__ = "gradpool"
    code = "NOT_FOUND"


class DeadlineExceededError(Error, TimeoutError):
    """A wait expired. The message says what it was waiting for."""

    __module__ = "gradpool"
    code = "DEADLINE_EXCEEDED"


class UnavailableError(Error, ConnectionError):
    """The server is out of reach, or is shutting down."""

    __module__ = "gradpool"
    code = "UNAVAILABLE"


class GradpoolWarning(UserWarning):
    """A long wait, a run of stale pushes, or a setting that differs from the server's."""

    __module__ = "gradpool"


_KINDS = {
    kind.code: kind
    for kind in (InvalidArgumentError, NotFoundError, DeadlineExceededError, UnavailableError)
}


_NOT_THE_USERS = ("gradpool", "torch", "contextlib")


def error_for(code: str, message: str) -> Error:
    error = _KINDS.get(code, Error)(message)
    error.code = code
    return error


@contextlib.contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    """For around the imports of an optional part."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"gradpool.{extra} needs {error.name}: pip install 'gradpool[{extra}]'", name=error.name
        ) from error


def warn(message: str) -> None:
    """Warns in the name of the user's line, however deep in gradpool or PyTorch the cause is."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _NOT_THE_USERS:
        frame = frame.f_back
        level += 1
    warnings.warn(message, GradpoolWarning, stacklevel=level)


def notify(message: str) -> None:
    """Says what is no fault. It has the lowest level that logging shows by default."""
    logging.getLogger("gradpool").warning("gradpool: %s", message)
