"""Coarse signatures ("kinds") of calls. Calls of one kind are assumed to break or fail alike, which saves traces."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from magi_compiler._torch import frames
from magi_compiler.fingerprint.digests import digest


def kind_of_call(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
    """A hashable summary of a call: grad mode, keywords, types, dtypes, devices, ranks and flags. Cheap per call."""
    return torch.is_grad_enabled(), *kwargs, *map(_kind, args), *map(_kind, kwargs.values())


def _kind(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.dtype, value.device, value.dim()
    if type(value) is dict:
        return tuple(key for key, item in value.items() if item is True and type(key) is str)
    if isinstance(value, nn.Module):
        return type(value), vars(value).get("training")
    return value if type(value) is bool else type(value)


def single_dims(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
    """Flag the dims of size 1 in each tensor argument. Calls that differ in these seldom share compiled code."""
    return tuple(tuple(size == 1 for size in shape) for shape in shapes(args, kwargs))


def shapes(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[torch.Size, ...]:
    values = (*args, *kwargs.values())
    return tuple(each.shape for each in values if isinstance(each, torch.Tensor) and not each.is_nested)


def particulars(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
    """A call's shapes, numbers and strings, to tell apart calls of one kind that may take different branches."""
    return *shapes(args, kwargs), *(each for each in (*args, *kwargs.values()) if type(each) in (int, float, str))


def describe_call(args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
    """A digest of the call's kind that is stable across processes. It also covers each module's hooks and flags."""
    modules = [each for value in (*args, *kwargs.values()) if isinstance(value, nn.Module) for each in value.modules()]
    kind = repr(kind_of_call(args, kwargs)).replace("__mp_main__", "__main__")
    return digest(kind, *sorted(set(map(_hooks_and_flags, modules))))


def _hooks_and_flags(module: nn.Module) -> str:
    flags = [name for name, value in vars(module).items() if value is True and not name.startswith("_")]
    return repr((type(module).__qualname__, frames.has_hooks(module), "forward" in vars(module), sorted(flags)))
