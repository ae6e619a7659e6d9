"""Optimizer state between the server's format and PyTorch's, and loading it into a running job."""

import contextlib
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from gradpool import _check, _native, _optimizers
from gradpool._arrays import Array, as_array
from gradpool._described import SGD, SparseAdam
from gradpool._errors import InvalidArgumentError
from gradpool._model import Model
from gradpool._results import EpochCount
from gradpool.torch._forms import from_stored, to_stored
from gradpool.torch._keys import stored_name
from gradpool.torch._sharded import placed_like
from gradpool.torch._tensors import to_tensor

_POLL_SECONDS = 0.01
# The key of a state_dict under which goes what PyTorch's format has no place for.
EXTRAS = "gradpool"


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, Mapping):
        return {key: map_leaves(function, value) for key, value in tree.items()}
    return function(tree)


def to_arrays(tree: Any) -> Any:
    return map_leaves(
        lambda leaf: as_array("a state", leaf) if torch.is_tensor(leaf) else leaf, tree
    )


def load_in_place(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> None:
    """PyTorch gives it new groups, which its wrappers and schedulers would not know."""
    groups = optimizer.param_groups
    optimizer.load_state_dict(state)
    for group, loaded in zip(groups, optimizer.param_groups, strict=True):
        group.update(loaded)
    optimizer.param_groups = groups


def to_pytorch(
    kind: type[_optimizers.Optimizer], slots: Mapping[str, Array], parameter: torch.Tensor
) -> dict[str, Any]:
    """One parameter's entry in `Optimizer.state`."""
    state: dict[str, Any] = {
        name: placed_like(from_stored(to_tensor(array), parameter), parameter)
        for name, array in slots.items()
        if name not in ("step", "mu_product", "master")
    }
    if "mu_product" in slots:
        state["mu_product"] = torch.tensor(float(slots["mu_product"]))
    updates = int(slots.get("step", 0))
    if kind is SparseAdam:
        return {"step": updates, **state}
    if kind is SGD:
        return state
    return {"step": torch.tensor(float(updates)), **state}


def _to_slots(state: Mapping[str, Any], parameter: torch.Tensor, step: int) -> dict[str, Array]:
    """The inverse. PyTorch's SGD counts no updates, but to have momentum it has made some."""
    dtype = np.dtype(np.float64 if parameter.dtype.to_real() == torch.float64 else np.float32)
    slots = {
        name: as_array(name, to_stored(value.to_dense()), dtype)
        for name, value in state.items()
        if name != "step" and isinstance(value, torch.Tensor)
    }
    updates = int(state.get("step", max(step, 1)))
    return {**slots, "step": np.array(updates, np.int64)} if slots and updates else {}


def count_updates(states: Mapping[Any, Mapping[str, Any]]) -> int | None:
    """The global step that PyTorch's states imply, if any."""
    return max((int(state["step"]) for state in states.values() if "step" in state), default=None)


def extras_of(server: Mapping[str, Any]) -> dict[str, Any]:
    """What PyTorch's format has no place for."""
    slots = server["optimizer_state"]
    tensors = {
        "tables": server["tables"],
        "masters": {name: slots[name]["master"] for name in slots if "master" in slots[name]},
    }
    records = {key: server.get(key, {}) for key in ("data", "claims")}
    return {"step": server["step"], **map_leaves(to_tensor, tensors), **records}


def with_extras(saved: dict[str, Any], extras: Mapping[str, Any]) -> dict[str, Any]:
    """Completes PyTorch's state_dict, if the server's state has more than that can tell."""
    has_more = any(value for key, value in extras.items() if key != "step")
    if has_more or extras["step"] != count_updates(saved["state"]):
        saved[EXTRAS] = dict(extras)
    return saved


def counts_in(data: Mapping[str, Any]) -> dict[str, EpochCount]:
    """How far a saved ledger has got, by dataset."""
    counts = {}
    for name, one in data.items():
        unfinished = len({epoch for epoch, _, _ in one["lacking"]})
        finished = sum(end - begin for begin, end in one["epochs"]) - unfinished
        spans = () if one["dataset"].get("is_stream") else one["lacking"]
        lacking = sum(end - begin for _, begin, end in spans)
        counts[name] = EpochCount(finished, one["finished_at"], unfinished, lacking)
    return counts


def step_of(saved: Mapping[str, Any], default: int) -> int:
    step = saved.get(EXTRAS, {}).get("step", count_updates(saved["state"]))
    return default if step is None else _check.integer("the saved step", step)


def to_server(
    saved: Mapping[str, Any],
    step: int,
    names: Sequence[str],
    parameters: Mapping[str, torch.Tensor],
    tables: Collection[str],
) -> dict[str, Any]:
    """The parts of a model's state that a state_dict has. `names` are those of its parameters."""
    extras = saved.get(EXTRAS, {})
    indices = [index for group in saved["param_groups"] for index in group["params"]]
    slots = {
        name: _to_slots(saved["state"].get(index, {}), parameters[name], step)
        for name, index in zip(names, indices, strict=True)
        if name in parameters
    }
    for name, master in _renamed(extras.get("masters", {}), parameters).items():
        slots.setdefault(name, {})["master"] = as_array("master", master)
    rows = _renamed(extras.get("tables", {}), tables)
    return {
        "step": step,
        "optimizer_state": {name: state for name, state in slots.items() if state},
        "tables": map_leaves(lambda array: as_array("tables", array), rows),
        "data": extras.get("data", {}),
        "claims": extras.get("claims", {}),
    }


def _renamed(saved: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    """Either the file or the job may be from a release that kept wrappers in its names."""
    ours = {stored_name(name, saved.keys()): name for name in names}
    return {ours.get(name) or stored_name(name, names): value for name, value in saved.items()}


def merge(
    current: Mapping[str, Any], parts: Mapping[str, Any], weights: Mapping[str, Array]
) -> dict[str, Any]:
    """A model's state with these parts and weights in place of its own."""
    merged = {**current, **parts}
    merged["variables"] = {**current["variables"], **weights}
    merged["tables"] = {**current["tables"], **parts.get("tables", {})}
    merged["hyperparameters"] = {
        group: {**values, **parts.get("hyperparameters", {}).get(group, {})}
        for group, values in current["hyperparameters"].items()
    }
    if merged["step"] >= current["step"]:
        merged["claims"] = {**parts.get("claims", {}), **current.get("claims", {})}
    else:
        merged |= {"claims": parts.get("claims", {}), "data": parts.get("data", {})}
    merged["optimizer_state"] = {
        name: _without_old_master(slots, merged["variables"][name])
        for name, slots in merged["optimizer_state"].items()
    }
    return merged


def _without_old_master(slots: Mapping[str, Array], value: Array) -> dict[str, Array]:
    """A 16-bit variable's float32 copy would undo a change to that variable at the next step."""
    keep = "master" not in slots or same(value, slots["master"].astype(value.dtype))
    return {name: array for name, array in slots.items() if keep or name != "master"}


def same(left: Any, right: Any) -> bool:
    if isinstance(left, Mapping):
        return left.keys() == right.keys() and all(same(left[key], right[key]) for key in left)
    if isinstance(left, np.ndarray):
        return _native.same_bits(left, as_array("state", right))
    return bool(left == right)


@contextlib.contextmanager
def _turn(model: Model, key: str) -> Iterator[None]:
    """Holds back all but the first to come with `key`, until that one is through or dead."""
    while (claim := model.claim_part(key, 1)).part is None and claim.unfinished:
        time.sleep(_POLL_SECONDS)
    try:
        yield
    finally:
        if claim.part is not None:
            # A load that goes back in time has made the server forget the claim.
            with contextlib.suppress(InvalidArgumentError):
                model.finish_parts(key, 1, [claim.part])


def edit_state(model: Model, key: str, edit: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    """Replaces the model's state with `edit(state)`, unless that changes nothing.

    Every worker runs the same script, and so makes the same edit. Only the first one loads, for a
    later load would undo the pushes of those that were quicker.
    """
    with _turn(model, f"gradpool.torch {key}"):
        current = model.state_dict()
        wanted = edit(current)
        # The same weights have been trained on the same batches, whichever are in hand.
        defaults: dict[str, Any] = {"data": {}, "claims": {}, "extras": {}}
        ledger = {"data": current.get("data") or wanted.get("data", {})}
        if not same(defaults | current, defaults | wanted | ledger):
            model.load_state_dict(wanted)
