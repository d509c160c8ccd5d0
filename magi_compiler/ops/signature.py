"""Flattening a custom op's Python signature, which may have dataclasses and enums, into one that a schema can hold."""

import dataclasses
import enum
import inspect
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from magi_compiler.errors import OpError, suggest
from magi_compiler.signatures import signature_of

_Parameter = inspect.Parameter


@dataclass(frozen=True)
class Argument:
    """A parameter of a custom op's Python function, or a field of a dataclass parameter."""

    path: str
    annotation: Any
    fields: tuple["Argument", ...] | None  # of a dataclass

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]

    @property
    def flat_name(self) -> str:
        return self.path.replace(".", "__")

    @property
    def holds_tensors(self) -> bool:
        return _mentions_tensor(_schema_annotation(self.annotation))

    @property
    def is_enum(self) -> bool:
        """Whether the annotation is an enum, whose members torch sees as their names."""
        return _is_enum(self.annotation)

    def leaves(self) -> Iterator["Argument"]:
        if self.fields is None:
            yield self
        for field in self.fields or ():
            yield from field.leaves()

    def rebuild(self, leaves: Iterator[Any]) -> Any:
        if self.fields is None:
            value = next(leaves)
            if self.is_enum:
                return self.annotation[value]
            return tuple(value) if typing.get_origin(self.annotation) is tuple else value
        # Not through __init__: a __post_init__ has already run once, on the caller's instance.
        instance = object.__new__(self.annotation)
        for field in self.fields:
            object.__setattr__(instance, field.name, field.rebuild(leaves))
        return instance

    def flatten_gradient(self, gradient: Any) -> Iterator[Any]:
        if self.fields is None:
            yield gradient
        for field in self.fields or ():
            inner = gradient.get(field.name) if isinstance(gradient, Mapping) else getattr(gradient, field.name, None)
            yield from field.flatten_gradient(inner if field.fields or isinstance(inner, torch.Tensor | list) else None)


def _is_enum(annotation: Any) -> bool:
    return isinstance(annotation, enum.EnumMeta) and not issubclass(annotation, enum.Flag)


def _member_name(kind: type[enum.Enum], given: Any) -> str:
    return given.name if isinstance(given, kind) else kind(given).name


def _mentions_tensor(annotation: Any) -> bool:
    return annotation is torch.Tensor or any(map(_mentions_tensor, typing.get_args(annotation)))


def _argument(path: str, annotation: Any) -> Argument:
    if not (isinstance(annotation, type) and dataclasses.is_dataclass(annotation)):
        return Argument(path, annotation, None)
    hints = typing.get_type_hints(annotation, localns={"torch": torch, "Tensor": torch.Tensor})
    fields = tuple(_argument(f"{path}.{field.name}", hints[field.name]) for field in dataclasses.fields(annotation))
    return Argument(path, annotation, fields)


def _schema_annotation(annotation: Any) -> Any:
    """The annotation for the schema: a tuple as a list, a typed tensor as Tensor, an enum or Literal as a scalar."""
    if _is_enum(annotation):
        return str
    kinds = set(map(type, typing.get_args(annotation)))
    if typing.get_origin(annotation) is typing.Literal and len(kinds) == 1:
        return kinds.pop()
    if getattr(annotation, "array_type", None) is torch.Tensor or type(annotation) is type(torch.LongTensor):
        return torch.Tensor
    items = set(typing.get_args(annotation)) - {...}
    if typing.get_origin(annotation) is tuple and len(items) == 1:
        return list[items.pop()]  # type: ignore[misc]
    return annotation


class OpSignature:
    """Maps between a kernel's Python parameters, which may be dataclasses, and the flat arguments of its schema."""

    def __init__(self, name: str, fn: Callable[..., Any], scope: Mapping[str, Any]) -> None:
        self.op_name = name
        self.signature = signature_of(fn)
        try:
            hints = typing.get_type_hints(fn, localns={"torch": torch, "Tensor": torch.Tensor, **scope})
            self.arguments = [_argument(p, hints.get(p, _Parameter.empty)) for p in self.signature.parameters]
        except (NameError, AttributeError, TypeError) as error:
            raise OpError(f"An annotation of {name} cannot be resolved ({error}). Import it at run time.") from None
        returns = hints.get("return", _Parameter.empty)
        self.returns = None if returns is type(None) else returns
        self.leaves = [leaf for argument in self.arguments for leaf in argument.leaves()]
        self.is_flat = all(argument.fields is None and not argument.is_enum for argument in self.arguments)
        self.positional = sum(p.kind is not p.KEYWORD_ONLY for p in self.signature.parameters.values())

    def schema(self, mutated: Sequence[str]) -> str:
        def prototype() -> None: ...

        parameters = [
            _Parameter(leaf.flat_name, _Parameter.POSITIONAL_OR_KEYWORD, annotation=_schema_annotation(leaf.annotation))
            for leaf in self.leaves
        ]
        if self.is_flat:
            originals = self.signature.parameters.values()
            parameters = [p.replace(annotation=flat.annotation) for p, flat in zip(originals, parameters, strict=True)]
        returns = torch.Tensor if _schema_annotation(self.returns) is torch.Tensor else self.returns
        prototype.__signature__ = inspect.Signature(parameters, return_annotation=returns)  # type: ignore[attr-defined]
        try:
            return torch.library.infer_schema(prototype, mutates_args=mutated)
        except (ValueError, TypeError, AssertionError) as error:
            cause = str(error).removeprefix("infer_schema(func): ").split(" The valid types")[0].split(" Got func")[0]
            raise OpError(
                f"The signature of {self.op_name} cannot be an op's: {cause} Annotate every parameter and the return "
                "type with Tensor, int, float, bool, str, dtype, device, lists or Optionals of these, a Literal, "
                "an enum or a dataclass."
            ) from None

    def tensor_leaves(self, option: str, path: str) -> list[Argument]:
        """List the tensor arguments at or under the dotted `path`. `option` names the setting, for the error."""
        tensors = [leaf for leaf in self.leaves if leaf.holds_tensors]
        found = [leaf for leaf in tensors if leaf.path == path or leaf.path.startswith(f"{path}.")]
        if not found:
            known = [leaf.path for leaf in tensors]
            raise OpError(
                f"{option} of {self.op_name} names {path!r}, which is not a tensor parameter."
                f"{suggest(str(path), known)} Its tensor parameters are: {', '.join(known) or 'none'}."
            )
        return found

    def flattener(self) -> Callable[..., tuple[Any, ...]]:
        """Generate a function that turns the op's Python arguments into the schema's flat ones. Dynamo can trace it."""
        bare = [p.replace(annotation=p.empty, default=p.empty) for p in self.signature.parameters.values()]
        scope: dict[str, Any] = {"_member_name": _member_name}
        scope |= {f"enum__{leaf.flat_name}": leaf.annotation for leaf in self.leaves if leaf.is_enum}
        values = (f"_member_name(enum__{x.flat_name}, {x.path}), " if x.is_enum else f"{x.path}, " for x in self.leaves)
        exec(f"def flatten{inspect.Signature(bare)}: return ({''.join(values)})", scope)
        defaults = [p for p in self.signature.parameters.values() if p.default is not p.empty]
        flatten = scope["flatten"]
        flatten.__defaults__ = tuple(p.default for p in defaults if p.kind is not p.KEYWORD_ONLY)
        flatten.__kwdefaults__ = {p.name: p.default for p in defaults if p.kind is p.KEYWORD_ONLY}
        return flatten  # type: ignore[no-any-return]

    def rebuild(self, leaves: Sequence[Any]) -> tuple[Any, ...]:
        stream = iter(leaves)
        return tuple(argument.rebuild(stream) for argument in self.arguments)

    def grouped(self, flags: Sequence[Any]) -> tuple[Any, ...]:
        """Turn a flag for each flat argument into one for each parameter. A dataclass has it if any field does."""
        of_leaf = dict(zip(self.leaves, flags, strict=False))
        return tuple(of_leaf.get(each) or any(map(of_leaf.get, each.leaves())) for each in self.arguments)

    def on_leaves(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """Adapt a function with the op's Python signature to the flat one."""
        if self.is_flat and not any(typing.get_origin(each.annotation) is tuple for each in self.arguments):
            return fn
        keywords = [argument.name for argument in self.arguments[self.positional :]]
        defaults = [each.default for each in self.signature.parameters.values()]  # torch leaves out what equals these

        def adapted(*leaves: Any, **named: Any) -> Any:
            rest = [named.get(each.name, defaults[i]) for i, each in enumerate(self.arguments) if i >= len(leaves)]
            values = self.rebuild([*leaves, *rest])
            return fn(*values[: self.positional], **dict(zip(keywords, values[self.positional :], strict=True)))

        return adapted
