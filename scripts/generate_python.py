"""Prints python/gradpool/_described.py, from the descriptions of optimizers and settings in spec/.

The result is source, so that editors and type checkers see every argument.
"""

import json
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from gradpool import _native

Description: TypeAlias = Mapping[str, Any]

HEAD = '''\
"""The optimizers and settings. `./run generate` writes this file from spec/, so do not edit it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypedDict

from gradpool import _check
from gradpool._optimizers import Optimizer
'''
TYPES = {"integer": "int", "number": "float", "seconds": "float", "flag": "bool"}


def literal(value: object) -> str:
    return json.dumps(value) if isinstance(value, str) else repr(value).replace("e-0", "e-")


def optimizer_class(optimizer: Description) -> Iterator[str]:
    yield from ("", "", "@dataclass(frozen=True)", f"class {optimizer['name']}(Optimizer):")
    yield from (f'    """{optimizer["help"]}"""', "", f"    _kind = {optimizer['kind']}")
    yield "    _slots: ClassVar[dict[str, str]] = {"
    yield from (f'        "{name}": "{needs}",' for name, needs in optimizer["slots"].items())
    yield "    }"
    defaults = optimizer["defaults"]
    for name, default in defaults.items():
        if name == "beta1":
            yield f"    betas: tuple[float, float] = ({default}, {defaults['beta2']})"
        elif name != "beta2":
            yield f"    {name}: {type(default).__name__} = {literal(default)}"


def settings_class(settings: Sequence[Description]) -> Iterator[str]:
    yield from ("", "", "class Settings(TypedDict, total=False):")
    yield from ('    """The keywords that say when a model takes a step. Times are in seconds.', "")
    for setting in settings:
        default = "live" if setting["none"] == "live" else setting["default"]
        text = f"{setting['name']} ({literal(default)}): {setting['help']}."
        yield from textwrap.wrap(text, 100, initial_indent=" " * 4, subsequent_indent=" " * 8)
    yield from ('    """', "")
    for setting in settings:
        other = {"": "", "none": " | None", "live": ' | Literal["live"]'}[setting["none"]]
        yield f"    {setting['name']}: {TYPES[setting['check']]}{other}"


def setting_checks(settings: Sequence[Description]) -> Iterator[str]:
    yield from ("", "", "SETTING_CHECKS: dict[str, Callable[[str, Any], object]] = {")
    for setting in settings:
        plain = f"_check.{setting['check']}"
        checks = {"": plain, "none": f"_check.optional({plain})", "live": "_check.quorum"}
        yield f'    "{setting["name"]}": {checks[setting["none"]]},'
    yield "}"


def render(optimizers: Sequence[Description], settings: Sequence[Description]) -> str:
    public = [*(optimizer["name"] for optimizer in optimizers), "Settings"]
    lines = ["", "__all__ = [  # noqa: RUF022", *(f'    "{name}",' for name in public), "]"]
    lines += [line for optimizer in optimizers for line in optimizer_class(optimizer)]
    return HEAD + "\n".join([*lines, *settings_class(settings), *setting_checks(settings)]) + "\n"


if __name__ == "__main__":
    print(render(_native.optimizers(), _native.settings()), end="")
