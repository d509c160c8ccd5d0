"""Describing classes, functions and other objects as text, so that an identity guard can hold across processes."""

import contextvars
import enum
import functools
import inspect
import logging
import random
import re
import sys
import types
from typing import Any

import torch

from magi_compiler._torch import distributed, library, triton
from magi_compiler.fingerprint.behaviour import DESCRIPTORS, behaviour, is_annotation, is_behaviour, outline
from magi_compiler.fingerprint.digests import code_digest, digest, is_versioned_module
from magi_compiler.fingerprint.literals import try_source

_SHARED_GENERATOR = getattr(random.random, "__self__", None)
_BINDINGS: dict[type, str] = {staticmethod: " static", classmethod: " of the class", property: " property"}
WHOLE = "an object of "  # how a description from `describe_whole` starts


def describe(value: Any) -> str | None:
    """Describe an object by a text that is equal, in any process, for objects that traced code cannot tell apart.

    Returns None if the object may hold state that no guard checks.
    """
    if isinstance(value, type):
        return _describe_class(value)
    if isinstance(value, types.CodeType):
        return f"code of {value.co_name} #{code_digest(value)[:16]}"
    if isinstance(value, types.ModuleType):
        return f"module {value.__name__}"
    if isinstance(value, types.FunctionType):
        return f"function {value.__module__}.{value.__qualname__} #{outline(value)[:16]}"
    if isinstance(value, (types.BuiltinFunctionType, *DESCRIPTORS)):
        return _describe_native(value)
    if isinstance(value, enum.Enum):
        held = behaviour(value.value)
        return None if held.gap else f"{_class_name(type(value))}.{value.name} #{digest(held, outline(value))[:16]}"
    if library.is_op(value) or library.is_op_definition(value):
        return f"op {value}"
    if triton.is_kernel(value):
        return f"Triton kernel {triton.function_of(value).__name__} #{outline(value)[:16]}"
    return try_source(value) or distributed.describe(value) or _describe_instance(value)


def describe_whole(value: Any) -> str | None:
    """Describe an object by its class and a fingerprint of all its data and code, for when `describe` gives None."""
    found = behaviour(value, with_tensors=False)
    return None if found.gap else f"{WHOLE}{_class_name(type(value))} #{found[:16]}"


def _class_name(kind: type) -> str:
    # A spawned process runs the main script under another name.
    return f"{kind.__module__}.{kind.__qualname__}".replace("__mp_main__.", "__main__.")


def own_bases(kind: type) -> list[type]:
    """The class, its metaclass and their bases, except those that belong to Python, torch or this package."""
    return [base for base in (*kind.__mro__, *inspect.getmro(type(kind))) if not is_versioned_module(base.__module__)]


def _is_declared(name: str, member: Any) -> bool:
    """Whether a member comes from the class's definition, unlike `__slotnames__`, which a first copy adds."""
    is_annotator = name == "__annotate_func__"  # from Python 3.14; a pickled class has only its results
    return is_behaviour(name, member) and not is_annotator


def _describe_class(kind: type) -> str:
    """Describe a class by its bases and its members' names, as traced code may depend on one being absent.

    The members that it used have guards of their own.
    """
    parts = [_class_name(base) for base in kind.__mro__]
    own = own_bases(kind)
    if not own:
        return f"class {parts[0]}"
    for base in own:
        members = vars(base)
        declared = ((name, each) for name, each in members.items() if _is_declared(name, each))
        parts += sorted(name + _BINDINGS.get(type(each), "") for name, each in declared)
        parts += [*members.get("__dataclass_fields__", ()), str(try_source(members.get("_fields")))]
    if issubclass(kind, enum.Enum):
        parts += [outline(*kind)]
    return f"class {parts[0]} #{digest(*parts)[:16]}"


def _describe_native(value: Any) -> str | None:
    owner = getattr(value, "__self__", None)
    if owner is None or isinstance(owner, types.ModuleType | type) or "pybind" in type(owner).__module__:
        return f"builtin {getattr(value, '__module__', None)}.{value.__qualname__}"
    if owner is _SHARED_GENERATOR:
        return f"builtin random.{value.__name__}"
    if type(owner) in (frozenset, str, bytes) and (source := try_source(owner)) is not None:  # as `keyword.iskeyword`
        return f"builtin {value.__qualname__} #{digest(source)[:16]}"
    return f"builtin {value.__module__}.{value.__name__}" if type(owner).__name__ == "PyCapsule" else None


def _describe_instance(value: Any) -> str | None:
    kind = type(value)
    if isinstance(value, logging.Logger):
        return f"logger {value.name}"
    if isinstance(value, contextvars.ContextVar):  # what it holds is guarded where it is read
        return f"context variable {value.name}"
    if value is _SHARED_GENERATOR:  # a program takes new random numbers from it on each call
        return "the generator of random"
    if isinstance(value, re.Pattern):
        return f"pattern {value.pattern!r} {value.flags}"
    if is_annotation(value):
        return f"annotation {value}"
    if isinstance(value, functools._lru_cache_wrapper):
        return f"cached {describe(value.__wrapped__)}"
    if is_versioned_module(kind.__module__) and hasattr(kind, "__members__"):  # an enum of torch's C++ side
        return f"{_class_name(kind)}.{value.name}"
    if kind.__name__ == "ufunc":
        return f"ufunc {value.__name__}"
    if kind.__module__ == "numpy" and callable(value) and hasattr(value, "__name__"):  # one that arrays may override
        return f"function {value.__module__}.{value.__name__}"
    is_sentinel = kind is object or (kind.__base__ is object and getattr(value, "__dict__", None) == {})
    # Dynamo guards each attribute that it reads from a module, or from one of our wrappers.
    if is_sentinel or isinstance(value, torch.nn.Module) or str(kind.__module__).startswith("magi_compiler."):
        return f"instance of {_describe_class(kind)}"
    return None


def module_of_scope(scope: dict[str, Any]) -> types.ModuleType | None:
    """The imported module whose `__dict__` is `scope`, or None."""
    module = sys.modules.get(scope.get("__name__", ""))
    return module if getattr(module, "__dict__", None) is scope else None


def describe_scope(scope: dict[str, Any]) -> str:
    module = module_of_scope(scope)
    return "globals outside any module" if module is None else f"globals of {module.__name__}"
