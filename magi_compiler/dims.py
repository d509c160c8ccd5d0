"""Finding a call's dynamic dims, from `dynamic_arg_dims`, from type annotations and from libraries' conventions."""

import builtins
import inspect
import types
import typing
from collections import abc
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from magi_compiler.errors import DimsError, suggest, warn
from magi_compiler.integrations import conventions
from magi_compiler.integrations.base import Hint
from magi_compiler.signatures import signature_of

DimsArgument = Mapping[str, int | Sequence[int]]


class Dynamic:
    """Marks the dims whose size varies, as in `Annotated[Tensor, Dynamic(0, 1)]`. `Dynamic()` marks none."""

    def __init__(self, *dims: int) -> None:
        self.dims = _parse_dims("Dynamic", dims)

    def __repr__(self) -> str:
        return f"Dynamic({', '.join(map(str, self.dims))})"


@dataclass(frozen=True)
class DimSpec:
    """The dynamic dims of one argument, or of a tensor inside it. Pickles hold its fields in this order."""

    path: str
    dims: tuple[int, ...]
    named: bool  # given by the user, so a mismatch is an error and specialising the dim gives a warning
    span: tuple[int, int] | None = None  # also every dim but the first span[0] and the last span[1]


@dataclass(frozen=True)
class Mark:
    """One dim of one tensor in a call that is to be traced with a symbolic size, and the spec that asked for it."""

    spec: DimSpec
    tensor: torch.Tensor
    dim: int
    hint: Hint | None = None  # where a convention, and no spec, makes it dynamic


class Inferred(tuple[DimSpec, ...]):
    """The `DimSpec`s read from a function's annotations, when it was decorated without `dynamic_arg_dims`."""


def parse(dynamic_arg_dims: DimsArgument | None) -> tuple[DimSpec, ...] | None:
    if dynamic_arg_dims is None:
        return None
    if not isinstance(dynamic_arg_dims, Mapping) or not all(isinstance(path, str) for path in dynamic_arg_dims):
        raise DimsError(f"dynamic_arg_dims is {dynamic_arg_dims!r}. Give a dict such as {{'x': 0, 'mask': [0, 1]}}.")
    return tuple(
        DimSpec(path, _parse_dims(f"dynamic_arg_dims[{path!r}]", dims), named=True)
        for path, dims in sorted(dynamic_arg_dims.items())
    )


def _parse_dims(where: str, dims: Any) -> tuple[int, ...]:
    listed = tuple(dims) if isinstance(dims, list | tuple | set | range) else (dims,)
    if not all(type(dim) is int for dim in listed):
        raise DimsError(f"{where} is {dims!r}. Give a dim as an int, or a list of ints.")
    return listed


def accepts(fn: Callable[..., Any], spec: DimSpec) -> bool:
    parameters = signature_of(fn).parameters
    return spec.path.split(".")[0] in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def check_names(fn: Callable[..., Any], specs: Sequence[DimSpec]) -> None:
    for spec in specs:
        if not accepts(fn, spec):
            known = [name for name in signature_of(fn).parameters if name != "self"]
            raise DimsError(
                f"dynamic_arg_dims names {spec.path!r}, which is not an argument of {_name(fn)}."
                f"{suggest(spec.path, known)} Its arguments are: {', '.join(known) or 'none'}."
            )


def _name(fn: Callable[..., Any]) -> str:
    return getattr(fn, "__qualname__", type(fn).__name__)


def infer(fn: Callable[..., Any]) -> tuple[DimSpec, ...]:
    scope = _Scope(inspect.unwrap(fn))
    found = (_from_annotation(name, p.annotation, scope) for name, p in signature_of(fn).parameters.items())
    return Inferred(spec for spec in found if spec is not None)


class _Scope(dict[str, Any]):
    """The namespace for evaluating string annotations. It tolerates names imported only under `TYPE_CHECKING`."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        super().__init__(getattr(fn, "__globals__", {}))

    def __missing__(self, name: str) -> Any:
        known = {"torch": torch, "nn": torch.nn, "typing": typing, "Dynamic": Dynamic}
        if name.endswith("Tensor"):
            return torch.Tensor
        return known.get(name) or getattr(builtins, name, None) or getattr(typing, name, object)


def _from_annotation(name: str, annotation: Any, scope: _Scope) -> DimSpec | None:
    if isinstance(annotation, typing.ForwardRef):
        annotation = annotation.__forward_arg__
    if isinstance(annotation, str):
        try:
            return _from_annotation(name, eval(annotation, {}, scope), scope)
        except (AttributeError, TypeError, SyntaxError, RecursionError):
            return None
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Annotated:
        for note in arguments[1:]:
            if isinstance(note, Dynamic):
                return DimSpec(name, note.dims, named=True)
        return _from_annotation(name, arguments[0], scope)
    if origin in (typing.Union, types.UnionType, list, tuple, abc.Sequence, abc.Iterable):
        return next(filter(None, (_from_annotation(name, inner, scope) for inner in arguments)), None)
    if type(annotation).__name__ == "TypeAliasType":
        return _from_annotation(name, annotation.__value__, scope)
    if isinstance(getattr(annotation, "dim_str", None), str):
        return _from_jaxtyping(name, annotation.dim_str.split())
    return DimSpec(name, (0,), named=False) if _is_tensor_type(annotation) else None


def _is_tensor_type(annotation: Any) -> bool:
    legacy_alias = type(annotation) is type(torch.LongTensor)
    return legacy_alias or (isinstance(annotation, type) and torch.Tensor in getattr(annotation, "__mro__", ()))


def _from_jaxtyping(name: str, axes: list[str]) -> DimSpec:
    variadic = next((i for i, axis in enumerate(axes) if axis == "..." or axis.lstrip("#?_").startswith("*")), None)
    dims = tuple(
        i if variadic is None or i < variadic else i - len(axes)
        for i, axis in enumerate(axes)
        if i != variadic and not axis.rpartition("=")[2].lstrip("#").isdigit()
    )
    return DimSpec(name, dims, named=False, span=None if variadic is None else (variadic, len(axes) - variadic - 1))


def marks_for_call(
    fn: Callable[..., Any], specs: Sequence[DimSpec], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[Mark]:
    """The dynamic dims of this call's tensors: from the specs and, if the user named none, from libraries' hints."""
    arguments = _arguments_by_name(fn, args, kwargs)
    marks = []
    for spec in specs:
        head, *steps = spec.path.split(".")
        if head not in arguments:
            if advice := suggest(head, arguments, cutoff=0.85):
                warn(f"dynamic_arg_dims names {head!r}, which this call of {_name(fn)} does not pass.{advice}")
            continue
        for tensor in _tensors(spec, _follow(spec, arguments[head], steps)):
            marks += [Mark(spec, tensor, dim) for dim in _dims_of(spec, tensor)]
    if isinstance(specs, Inferred) and not any(spec.named for spec in specs):
        for hint in conventions.varying_dims(fn, arguments):
            marks.append(Mark(DimSpec("", (hint.dim,), named=False), hint.tensor, hint.dim, hint))
    return marks


def _arguments_by_name(fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    signature = signature_of(fn)
    try:
        bound = signature.bind_partial(*args, **kwargs).arguments
    except TypeError:  # a wrapper may take more than the signature that it shows
        bound = dict(zip(signature.parameters, args, strict=False))
    return {**dict.fromkeys(signature.parameters), **kwargs, **bound}


def _follow(spec: DimSpec, value: Any, steps: list[str]) -> Any:
    for step in steps:
        if value is None:
            return None
        if isinstance(value, Mapping) and step in value:
            value = value[step]
        elif isinstance(value, list | tuple) and step.isdigit() and int(step) < len(value):
            value = value[int(step)]
        elif hasattr(value, step):
            value = getattr(value, step)
        else:
            known = value if isinstance(value, Mapping) else getattr(value, "_fields", getattr(value, "__dict__", ()))
            raise DimsError(
                f"dynamic_arg_dims names {spec.path!r}, but the {type(value).__name__} there has no {step!r}. "
                f"It has: {', '.join(map(str, known)) or 'no fields'}."
            )
    return value


def _tensors(spec: DimSpec, value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(spec, item)
    elif value is not None and spec.named:
        raise DimsError(
            f"A dim of {spec.path!r} is named as dynamic, but its value is of type {type(value).__name__}, not a "
            f"tensor. Pass a tensor, name a tensor inside it ('{spec.path}.field'), or take it out of dynamic_arg_dims."
        )


def _dims_of(spec: DimSpec, tensor: torch.Tensor) -> list[int]:
    rank = tensor.dim()
    dims = set(range(spec.span[0], rank - spec.span[1])) if spec.span else set()
    for dim in spec.dims:
        if -rank <= dim < rank:
            dims.add(dim % rank)
        elif spec.named:
            remedy = f"Name a dim from {-rank} to {rank - 1}." if rank else "Take it out of dynamic_arg_dims."
            raise DimsError(
                f"Dynamic dim {dim} is out of range for {spec.path!r}, which has shape {tuple(tensor.shape)}. {remedy}"
            )
    return sorted(dims)
