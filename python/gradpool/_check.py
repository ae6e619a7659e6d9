"""Checks on the types of arguments. The C++ client and the server check their ranges.

Each function takes the argument's name, for the message, and returns the value as a plain type.
"""

import math
import operator
import os
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np

from gradpool._errors import InvalidArgumentError, WrongTypeError

T = TypeVar("T")
_PYTHONS_NUMBERS = (float, int, bool)


def wrong_type(name: str, value: object, expected: str) -> WrongTypeError:
    return WrongTypeError(f"{name} is {reprlib.repr(value)}; it must be {expected}")


def integer(name: str, value: Any) -> int:
    try:
        result = operator.index(value)
    except TypeError:
        raise wrong_type(name, value, "an integer") from None
    if not -(2**63) <= result < 2**63:
        raise InvalidArgumentError(f"{name} is {result}; it must fit in 64 bits")
    return result


def quorum(name: str, value: Any) -> int | None:
    if isinstance(value, str) and value == "live":
        return None
    if not hasattr(value, "__index__"):
        raise wrong_type(name, value, '"live" or an integer from 1 up')
    return integer(name, value)


def number(name: str, value: Any) -> float:
    """Also takes an array or a tensor of one element, such as a loss."""
    try:
        if type(value) in _PYTHONS_NUMBERS:
            return float(value)
        if not isinstance(value, str | bytes):
            return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        pass
    raise wrong_type(name, value, "a number")


def flag(name: str, value: Any) -> bool:
    if type(value) is bool or (isinstance(value, int | np.bool_) and value in (0, 1)):
        return bool(value)
    raise wrong_type(name, value, "True or False")


def text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise wrong_type(name, value, "a string")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise wrong_type(name, value, "valid Unicode") from None
    return value


def seconds(name: str, value: Any) -> float:
    result = value.total_seconds() if isinstance(value, timedelta) else number(name, value)
    if result < 0 or math.isnan(result):
        raise InvalidArgumentError(f"{name} is {result:g}; it must be 0 or more seconds")
    return result


def timeout(value: Any) -> float | None:
    return None if value is None else seconds("timeout", value)


def tag(value: Any) -> str:
    if value == "":
        raise InvalidArgumentError("tag is empty; give a name, or None for no tag")
    return "" if value is None else text("tag", value)


def path(name: str, value: Any) -> bytes:
    try:
        encoded = os.fsencode(value)
    except (TypeError, UnicodeEncodeError):
        raise wrong_type(name, value, "a path") from None
    if not encoded:
        raise InvalidArgumentError(f"{name} is empty; give a path, or None")
    return encoded


def paths(**values: Any) -> dict[str, bytes]:
    """Those that are not None."""
    return {name: path(name, value) for name, value in values.items() if value is not None}


def token(value: Any) -> str:
    """Unlike the other checks, it never shows the value."""
    if value is None:
        return ""
    if not isinstance(value, str):
        raise WrongTypeError(f"token is of type {type(value).__name__}; it must be a string")
    if not value or not value.isascii():
        raise InvalidArgumentError("token must be one word of ASCII characters, or None")
    return value


def optional(check: Callable[[str, Any], T]) -> Callable[[str, Any], T | None]:
    return lambda name, value: None if value is None else check(name, value)


def choice(name: str, value: Any, allowed: Sequence[str]) -> int:
    """The position of `value` in `allowed`, which lists a C++ enum in its order."""
    if isinstance(value, str) and value.lower() in allowed:
        return allowed.index(value.lower())
    listed = ", ".join(f'"{option}"' for option in allowed)
    raise InvalidArgumentError(f"{name} is {reprlib.repr(value)}; it must be one of {listed}")


def instance(name: str, value: Any, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise wrong_type(name, value, f"a gradpool.{kind.__name__}")
    return value


def each(name: str, values: Any, check: Callable[[str, Any], T]) -> list[T]:
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise wrong_type(name, values, "a list")
    return [check(f"{name}[{i}]", value) for i, value in enumerate(values)]


def by_name(name: str, values: Any, check: Callable[[str, Any], T]) -> dict[str, T]:
    if not isinstance(values, Mapping):
        raise wrong_type(name, values, "a dict by name")
    return {
        text(f"a key of {name}", key): check(f"{name}[{key!r}]", value)
        for key, value in values.items()
    }


def numbers(name: str, values: Any) -> dict[str, float]:
    """By name. Every step checks these, so plain floats are spared the making of messages."""
    if type(values) is not dict or not all(type(key) is str and key.isascii() for key in values):
        return by_name(name, values, number)
    return {
        key: value if type(value) is float else number(f"{name}[{key!r}]", value)
        for key, value in values.items()
    }


def keywords(what: str, given: Iterable[object], allowed: Iterable[str]) -> None:
    allowed = list(allowed)
    for key in given:
        if key not in allowed:
            raise WrongTypeError(f"{key!r} is not {what}; those are {', '.join(allowed)}")
