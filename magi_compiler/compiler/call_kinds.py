"""Kinds of call. Calls of one kind are taken to break or fail alike, which saves a trace on each."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from magi_compiler._torch import frames
from magi_compiler.fingerprint.digests import digest


def kind_of_call(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
    """Quick enough to ask on every call."""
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
    """Which dims of the tensor arguments have size 1. Calls that differ in that seldom share a program."""
    return tuple(tuple(size == 1 for size in shape) for shape in shapes(args, kwargs))


def shapes(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[torch.Size, ...]:
    values = (*args, *kwargs.values())
    return tuple(each.shape for each in values if isinstance(each, torch.Tensor) and not each.is_nested)


def particulars(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
    """What most often sends calls of one kind down different branches: their shapes, numbers and strings."""
    return *shapes(args, kwargs), *(each for each in (*args, *kwargs.values()) if type(each) in (int, float, str))


def describe_call(args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
    """The kind in another process's terms. It also covers what most often switches a break on or off in a module."""
    modules = [each for value in (*args, *kwargs.values()) if isinstance(value, nn.Module) for each in value.modules()]
    kind = repr(kind_of_call(args, kwargs)).replace("__mp_main__", "__main__")
    return digest(kind, *sorted(set(map(_switches, modules))))


def _switches(module: nn.Module) -> str:
    flags = [name for name, value in vars(module).items() if value is True and not name.startswith("_")]
    return repr((type(module).__qualname__, frames.has_hooks(module), "forward" in vars(module), sorted(flags)))
