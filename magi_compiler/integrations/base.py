"""What the modules for each library share: the record of a hint, and telling which library an object is from."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from magi_compiler import containers


class Hint(NamedTuple):
    """A dim that is expected to vary."""

    tensor: torch.Tensor
    dim: int
    may_be_one: bool = False  # size 1 is usual, and should share the program of the larger sizes
    any_layout: bool = False
    is_static: bool = False  # it takes few sizes, each of which is better served by a program of its own


def dims_of_media(arguments: Mapping[str, Any], names: Iterable[str]) -> Iterator[Hint]:
    """The varying dims of the named audio, image and video arguments. Channels count, but the weights fix them."""
    for name in names:
        for tensor in containers.tensors_in(arguments.get(name)):
            if not (tensor.is_nested or isinstance(tensor, torch.nn.Parameter)):
                has_width = tensor.dim() in (2, 3) and name not in ("sample", "input_values") and "mask" not in name
                yield from (Hint(tensor, dim) for dim in range(tensor.dim() - has_width))


def hooked_module(function: Any) -> torch.nn.Module | None:
    """The module whose `forward` this is, if a hook of diffusers or Accelerate has bound one in its place."""
    bound = function.args if isinstance(function, functools.partial) else ()
    return bound[0] if bound and isinstance(bound[0], torch.nn.Module) else None


def is_from(value: Any, module: str) -> bool:
    """Whether the value's class, or one of its bases, is defined in the module of this name."""
    return any(base.__module__ == module for base in type(value).__mro__)


def library_of(function: Any) -> str:
    """The name of the top-level package that defines a function."""
    return str(getattr(function, "__module__", "")).partition(".")[0]
