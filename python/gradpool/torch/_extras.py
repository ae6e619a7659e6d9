"""The entries of a net's state_dict() that are not tensors of a fixed shape.

They are extra state, buffers that appear or change their shape, and whatever a module makes up when
it is saved. The server keeps their bytes, and a step takes those of the first push that has any.
"""

import io
import pickle
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch

from gradpool._errors import InvalidArgumentError
from gradpool.torch import _forms
from gradpool.torch._keys import owner_of, plain_key

# As a model's state has one: its "form", "kind" and "data".
Extra: TypeAlias = dict[str, Any]

_REMOVED: Extra = {"form": None, "kind": "", "data": b""}
_SAVED = "torch.save"  # The kind of any value but a dense tensor, whose kind is its dtype.
_EXTRA_STATE = "_extra_state"


def _encode(key: str, value: Any) -> Extra:
    if isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_quantized:
        _forms.check_can_travel(key, value)
        data = _forms.bytes_of(value).cpu().numpy().tobytes()
        return {"form": _forms.form_of(value), "kind": _forms.dtype_name(value.dtype), "data": data}
    file = io.BytesIO()
    try:
        torch.save(value, file)
    except (pickle.PickleError, TypeError, AttributeError, RuntimeError) as error:
        raise InvalidArgumentError(
            f"{key!r} cannot travel, for it cannot be saved: {error}"
        ) from error
    return {"form": ("U8", [file.tell()]), "kind": _SAVED, "data": file.getvalue()}


def _decode(key: str, extra: Extra) -> Any:
    if extra["form"] is None:
        return None
    if extra["kind"] == _SAVED:
        try:
            # Unpickling anything else would let whoever can push run code on every worker.
            return torch.load(io.BytesIO(extra["data"]), map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            raise InvalidArgumentError(
                f"{key!r} cannot travel, for torch.load(weights_only=True) refuses it. Make it of "
                "tensors and Python's own types, or allow its class on every worker with "
                "torch.serialization.add_safe_globals"
            ) from error
    dtype = getattr(torch, extra["kind"])
    name, shape = extra["form"]
    value = torch.empty(shape[:-1] if dtype.is_complex and name != "C64" else shape, dtype=dtype)
    if value.numel():
        _forms.bytes_of(value).copy_(torch.frombuffer(bytearray(extra["data"]), dtype=torch.uint8))
    return value


def _device_of(module: torch.nn.Module, old: torch.Tensor | None) -> torch.device | None:
    like = old if old is not None else next(iter([*module.parameters(), *module.buffers()]), None)
    return None if like is None else like.device


class Extras:
    """One net's. `is_variable(key, value)` tells which entries are no extras."""

    def __init__(self, net: torch.nn.Module, is_variable: Callable[[str, Any], bool]) -> None:
        self._net = net
        self._is_variable = is_variable
        self.known: dict[str, Extra] = {}  # The job's, as last received.
        self._settled: dict[str, Extra] = {}  # The net's own, when it was last given those.
        self._size: int | None = None
        self._holders: list[dict[str, Any]] = []
        self._empty: list[tuple[dict[str, Any], str]] = []
        self._has_any = False
        self.changed()

    def look_again(self) -> None:
        """For when a variable has ceased to be one."""
        self._size = None

    def _may_have_any(self) -> bool:
        """Spares most nets the cost of a state_dict() at each step."""
        return (
            self._has_any
            or self._size != sum(map(len, self._holders))
            or any(holder.get(name) is not None for holder, name in self._empty)
        )

    def _read(self) -> dict[str, Extra]:
        modules = list(self._net.modules())
        self._holders = [h for m in modules for h in (m._buffers, m._parameters, m._modules)]
        self._empty = [(h, name) for h in self._holders for name in h if h[name] is None]
        self._size = sum(map(len, self._holders))
        state = self._net.state_dict(keep_vars=True)
        values = {plain_key(self._net, path): value for path, value in state.items()}
        own = {k: _encode(k, v) for k, v in values.items() if not self._is_variable(k, v)}
        self._has_any = bool(own or self.known)
        return own

    def changed(self, removed: tuple[str, ...] = ()) -> dict[str, Extra]:
        """Those that the job lacks, or that have changed here. `removed` were variables."""
        if not self._may_have_any():
            return {}
        own = dict.fromkeys([*self.known, *removed], _REMOVED) | self._read()
        self._has_any = bool(own)
        changed = {
            key: extra
            for key, extra in own.items()
            if key not in self.known or extra != self._settled.get(key, _REMOVED)
        }
        for key, extra in changed.items():
            if extra["kind"] == _SAVED:
                _decode(key, extra)
        return changed

    def receive(
        self, news: Mapping[str, Extra], is_all: bool, offered: Mapping[str, Extra]
    ) -> None:
        """The net gets the job's value of each that is in the news or was `offered`."""
        self.known = dict(news) if is_all else self.known | dict(news)
        due = {key: self.known[key] for key in [*news, *offered] if key in self.known}
        self._settled |= due
        self._has_any |= bool(due)
        if differing := {key: extra for key, extra in due.items() if extra != offered.get(key)}:
            self._write(differing)
            # Saving what was loaded need not give the same bytes.
            own = self._read()
            self._settled |= {key: own.get(key, _REMOVED) for key in differing}

    def has_place_for(self, key: str) -> bool:
        """False for the extras of a part that this net lacks."""
        module, name = owner_of(self._net, key)
        if module is not None and name != _EXTRA_STATE:
            return True
        return any(plain_key(self._net, path) == key for path in self._net.state_dict())

    def _write(self, extras: Mapping[str, Extra]) -> None:
        state = self._net.state_dict()
        paths = {plain_key(self._net, path): path for path in state}
        made_up = {}
        for key, extra in extras.items():
            value = _decode(key, extra)
            module, name = owner_of(self._net, key)
            is_held = module is not None and (name in module._buffers or name in module._parameters)
            if module is not None and name == _EXTRA_STATE:
                module.set_extra_state(value)
            elif key in paths and not is_held:
                made_up[paths[key]] = value
            elif module is not None:
                _put(module, name, value)
            elif value is not None:
                raise InvalidArgumentError(
                    f"the job has {key!r}, and this net has no module for it"
                )
        if made_up:
            state.update(made_up)
            self._net.load_state_dict(state, strict=False)


def _put(module: torch.nn.Module, name: str, value: torch.Tensor | None) -> None:
    old = module._parameters.get(name, module._buffers.get(name))
    if value is not None:
        value = value.to(_device_of(module, old))
    if name not in module._parameters:
        vars(module).pop(name, None)
        module._buffers[name] = value
    elif old is None or value is None:
        module._parameters[name] = None if value is None else torch.nn.Parameter(value, False)
    else:
        old.data = value
