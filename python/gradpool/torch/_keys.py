"""The keys that a net's state_dict() would have if nothing wrapped it or its parts."""

from collections.abc import Collection

import torch

# Where torch.compile, activation checkpointing and FSDP keep the module that they wrap.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_PARALLEL = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)


def join_key(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def plain_key(net: torch.nn.Module, path: str) -> str:
    """For the path of a module or a tensor in `net`."""
    module: torch.nn.Module | None = net
    kept = []
    for part in path.split("."):
        if part not in _WRAPPED and not (part == "module" and isinstance(module, _PARALLEL)):
            kept.append(part)
        module = None if module is None else module._modules.get(part)
    return ".".join(kept)


def owner_of(net: torch.nn.Module, key: str) -> tuple[torch.nn.Module | None, str]:
    """The innermost module that a plain key belongs to, if any, and the key within it."""
    prefix, _, name = key.rpartition(".")
    modules = net.named_modules(remove_duplicate=False)
    found = [module for path, module in modules if plain_key(net, path) == prefix]
    return found[-1] if found else None, name


def stored_name(key: str, stored: Collection[str]) -> str:
    """What a job or a saved state calls `key`. Stored names may have the wrappers in them."""
    if key in stored:
        return key

    def unwrapped(name: str) -> list[str]:
        return [part for part in name.split(".") if part not in (*_WRAPPED, "module", "table")]

    wanted = unwrapped(key)
    matches = [name for name in stored if len(name) > len(key) and unwrapped(name) == wanted]
    return matches[0] if len(matches) == 1 else key
