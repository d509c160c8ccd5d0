"""References: names, as plain data, by which cached code finds the objects that it uses in another process."""

import importlib
import re
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch

from magi_compiler._torch import library, library_kernels, python_random, triton
from magi_compiler.fingerprint import literals
from magi_compiler.fingerprint.behaviour import Fingerprint, behaviour, outline
from magi_compiler.fingerprint.digests import is_versioned_module


class Reference(NamedTuple):
    """A storable name for an object. `reference_to` makes one, and `resolve` finds the object again.

    The payload of each kind is:

    - "literal": the value's Python source.
    - "name": "module:attribute.attribute".
    - "made": the reference of a factory, and the Python source of its arguments.
    - "live": a position in a list of objects that only this process has.

    Only a program's bytecode uses the other kinds, and the linker resolves them:

    - "slot": the slot of an object that the guards have pinned. "scope" is the same for a dict of globals.
    - "method": the reference of a class, and the name of its class method.
    - "glue": whether `__torch_function__` is to be off while the glue (the script that calls the pieces) runs.
    - "builtins": None.
    """

    kind: Literal["literal", "name", "made", "live", "slot", "scope", "method", "glue", "builtins"]
    payload: Any


def references_from_json(data: Any) -> dict[str, Reference]:
    return {name: Reference(*each) for name, each in dict(data).items()}


@dataclass(frozen=True)
class Made:
    """A deferred call of `factory(*arguments)`, stored in place of its result and run when cached code is loaded."""

    factory: Callable[..., Any]
    arguments: tuple[Any, ...]


def reference_to(value: Any) -> Reference | None:
    """Make a storable reference to `value`, such as its import path, or return None if it has none."""
    if isinstance(value, Made):
        return Reference("made", [list(reference_to(value.factory) or ()), literals.to_source(value.arguments)])
    if (source := literals.try_source(value)) is not None:
        return Reference("literal", source)
    if (recipe := python_random.recipe_of(value)) is not None and literals.try_source(recipe) is not None:
        return reference_to(Made(python_random.from_recipe, (recipe,)))
    if library.is_op(value):
        # A higher-order op stands under torch.ops only once its module has been imported.
        at_home = f"{type(value).__module__}:{library.op_path(value).rpartition('.')[2]}"
        return Reference("name", at_home if find_name(at_home) is value else f"torch:ops.{library.op_path(value)}")
    if isinstance(value, types.ModuleType):
        candidates = [f"{value.__name__}:"]
    else:
        module = getattr(value, "__module__", None) or getattr(type(value), "__module__", None)
        name, qualname = getattr(value, "__name__", None), getattr(value, "__qualname__", None)
        candidates = [
            f"{module}:{name}",
            f"{module}:{qualname}",
            f"{module}:{type(value).__qualname__}.{getattr(value, 'name', None)}",
            f"builtins:{qualname}",
            *library.places_of_builtin(name),
        ]
    return next((Reference("name", path) for path in candidates if find_name(path) is value), None)


def find_name(path: str) -> Any:
    try:
        return resolve_name(path)
    except (ImportError, AttributeError):
        return None


def resolve_name(path: str) -> Any:
    module, _, attributes = path.partition(":")
    value = importlib.import_module(module)
    for name in filter(None, attributes.split(".")):
        value = getattr(value, name)
    return value


def triton_kernel_index(path: str) -> int:
    return triton.index_of_kernel(resolve_name(path))


def resolve(reference: Reference, live: Sequence[Any]) -> Any:
    kind, payload = reference
    if kind == "live":
        return live[payload]
    if kind == "made":
        return resolve(Reference(*payload[0]), live)(*literals.from_source(payload[1]))
    return literals.from_source(payload) if kind == "literal" else resolve_name(payload)


def op_called_by(reference: Reference) -> str | None:
    """The name of the custom op whose kernel a reference of the kind "made" calls. None for any other reference."""
    subject = literals.from_source(reference.payload[1])[0] if reference.kind == "made" else None
    return subject if isinstance(subject, str) and re.fullmatch(r"[\w.]+::[\w.]+", subject) else None


def dependency_of(value: Any) -> str | None:
    """The name under which to fingerprint a graph's callee, such as a custom op. None for one of torch's own."""
    if isinstance(value, Made):
        return value.arguments[0] if isinstance(value.arguments[0], str) else None  # an op, or a Triton kernel
    if library.is_op(value):
        return None if library.is_builtin_op(value) else library.qualified_name(value)
    reference = reference_to(value) if callable(value) else None
    if reference is None or is_versioned_module(reference.payload.partition(":")[0]):
        return None
    return str(reference.payload)


BACKWARD = "the backward of "  # before an op's name, it makes the name of another dependency


class Dependencies(dict[str, Fingerprint]):
    """Maps the name of a custom op, its backward, a function or a class to its fingerprint, taken on first use."""

    def __missing__(self, name: str) -> Fingerprint:
        if name.startswith(BACKWARD) or "::" not in name:
            self[name] = behaviour(*code_behind(name))
        elif library.op_exists(name):
            # A backward that is only called, or never runs, is not compiled in, so it need not be described in full.
            outlined = outline(*_backward_parts(name), *library_kernels.package_parts(name))
            self[name] = behaviour(*code_behind(name), outlined)
            if torch.is_grad_enabled():
                self[BACKWARD + name]  # now, before a trace runs it and so changes what it refers to
        else:
            self[name] = Fingerprint("not registered")
        return self[name]


def code_behind(name: str) -> list[Any]:
    """List the functions and classes that tracing runs for the named custom op, backward, function or class."""
    if name.startswith(BACKWARD):
        return _backward_parts(name.removeprefix(BACKWARD))
    return library.traced_parts(name) if "::" in name else [find_name(name)]


def _backward_parts(op: str) -> list[Any]:
    return [*library.backward_parts(op), *library_kernels.backward_parts(op)]


def keep_live(value: Any, live: list[Any]) -> Reference:
    live.append(value)
    return Reference("live", len(live) - 1)
