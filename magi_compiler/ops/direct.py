"""Calling a custom op's Python kernel directly in inference, which saves the cost of torch's dispatcher."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from magi_compiler._torch import library

_CONVERSIONS: dict[str, Callable[[Any], Any]] = {"float": float, "bool": bool, "Device": torch.device}
_UNCHANGED: dict[str, Any] = {
    "Tensor": torch.Tensor,
    "int": (int, torch.SymInt),
    "SymInt": (int, torch.SymInt),
    "str": str,
    "ScalarType": torch.dtype,
}


def kernel_caller(name: str, device_type: str) -> Callable[..., Any]:
    """A function that calls the op's kernel directly, for inference. The caller checks the result's layout.

    A kernel that was registered with the dispatcher directly, as by `Library.impl`, can be reached only through it.
    """
    op = library.definition_of(name)
    kernels, check_aliasing = op.kernels, library.aliasing_check(op)
    registered, disabled = library.PYTHON_KERNELS, library.disabled_kernels(op)
    counted, is_overridden = -1, False

    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal counted, is_overridden
        if counted != (count := len(registered)):
            is_overridden, counted = bool(library.foreign_keys(op)), count
        if is_overridden or disabled:
            return library.overload_of(op)(*args, **kwargs)
        result = (kernels.get(device_type) or kernels[None])(*args, **kwargs)
        check_aliasing(args, kwargs, result)
        return result

    return call


def direct_arguments(
    name: str, args: Sequence[Any], kwargs: dict[str, Any], example_of: Callable[[Any], Any]
) -> tuple[list[Any], dict[str, Any]] | None:
    """Convert an op's arguments as the dispatcher would for its kernel. None if only the dispatcher can call it."""
    op = library.definition_of(name)
    if not hasattr(op, "kernels") or not library.is_plain_function(op):
        return None
    parameters = library.schema_of(library.overload_of(op)).arguments
    given = {**dict(zip((each.name for each in parameters), args, strict=False)), **kwargs}
    try:
        values = {p.name: _converted(given.get(p.name, p.default_value), p.real_type, example_of) for p in parameters}
    except TypeError:
        return None
    keywords = {p.name: values.pop(p.name) for p in parameters if p.kwarg_only}
    return list(values.values()), keywords


def _converted(value: Any, kind: Any, example_of: Callable[[Any], Any]) -> Any:
    """Convert an argument to its schema type, or raise TypeError if only the dispatcher can."""
    if value is None:
        return None
    if isinstance(kind, torch.OptionalType):
        return _converted(value, kind.getElementType(), example_of)
    if isinstance(kind, torch.ListType) and isinstance(value, list | tuple):
        return [_converted(item, kind.getElementType(), example_of) for item in value]
    example = example_of(value)
    if example is value and str(kind) in _CONVERSIONS:
        return _CONVERSIONS[str(kind)](value)
    if isinstance(example, _UNCHANGED.get(str(kind), ())) and not isinstance(example, bool):
        return value
    raise TypeError(kind)
