"""Looking inside containers, modules and other objects, and naming what is there."""

import enum
import functools
import logging
import types
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from magi_compiler._torch import attributes

PLAIN = (type(None), bool, int, float, complex, str, bytes, enum.Enum, torch.dtype, torch.device, np.generic)
_CLOSED = (*PLAIN, type, types.ModuleType, types.FunctionType, torch.Tensor, logging.Logger)
_MODULE_TABLES = attributes.MEMBER_DICTS
_MODULE_BOOKKEEPING = frozenset(vars(torch.nn.Module())) - {"training"}


def is_ours(value: Any) -> bool:
    return str(type(value).__module__).startswith("magi_compiler.")


def children(value: Any) -> Iterator[tuple[str, Any]]:
    """Yield each item or attribute of the value as (path suffix, child). A suffix is like `[0]` or `.weight`."""
    if is_ours(value) or isinstance(value, _CLOSED):
        return
    if isinstance(value, Mapping):
        for position, (key, item) in enumerate(value.items()):
            yield f"[{key!r}]" if isinstance(key, PLAIN) else f"[key {position}]", item
    elif isinstance(value, list | tuple | deque):
        yield from ((f"[{position}]", item) for position, item in enumerate(value))
    elif isinstance(value, functools.partial):
        yield from ((f".{name}", getattr(value, name)) for name in ("func", "args", "keywords"))
    elif isinstance(value, types.MethodType):
        yield from ((f".{name}", getattr(value, name)) for name in ("__self__", "__func__"))
        return
    keys = value if isinstance(value, Mapping) else ()  # a transformers output has each field as a key too
    yield from ((f".{name}", item) for name, item in _attributes(value).items() if name not in keys)


def _attributes(value: Any) -> dict[str, Any]:
    found = dict(getattr(value, "__dict__", {}))
    for kind in type(value).__mro__:
        for name, member in vars(kind).items() if "__slots__" in vars(kind) else ():
            if isinstance(member, types.MemberDescriptorType) and hasattr(value, name):
                found[name] = getattr(value, name)
    if isinstance(value, torch.nn.Module):
        members = {name: item for table in _MODULE_TABLES for name, item in found[table].items()}
        return {**members, **{name: item for name, item in found.items() if name not in _MODULE_BOOKKEEPING}}
    return found


def flatten(roots: Mapping[str, Any]) -> dict[str, Any]:
    """Collect every tensor and plain value under the roots, by path. A container is recorded as its type's name."""
    found: dict[str, Any] = {}
    seen: dict[int, Any] = {}  # it holds the values, so that no id is used again
    pending = list(reversed(list(roots.items())))
    while pending:
        path, value = pending.pop()
        if isinstance(value, (torch.Tensor, *PLAIN)):
            found[path] = value
        elif isinstance(value, torch.Generator):
            found[path] = value.get_state()
        elif isinstance(value, np.ndarray):
            found[path] = torch.from_numpy(value.copy()) if value.dtype.kind in "biufc" else repr(value)
        elif isinstance(value, set | frozenset):
            found[path] = f"a set of {len(value)}: {sorted(repr(item) for item in value if isinstance(item, PLAIN))}"
        elif not is_ours(value) and (id(value) not in seen or isinstance(value, tuple)):
            seen[id(value)] = value
            if not callable(value):
                found[path] = f"a {type(value).__name__}"
            pending += reversed([(path + step, item) for step, item in children(value)])
    return found
