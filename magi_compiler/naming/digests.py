"""Digests of the code that is loaded, which may differ from the code in its file."""

import enum
import functools
import hashlib
import os
import sys
import sysconfig
import types
from collections.abc import Iterator
from typing import Any

import torch

from magi_compiler._torch import library, triton
from magi_compiler.naming.literals import try_source

_STDLIB = sysconfig.get_path("stdlib") + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_MAX_DATA_DEPTH = 4


def digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode(errors="backslashreplace")).hexdigest()[:32]


def code_digest(code: types.CodeType) -> str:
    """Covers what the code does; not its file or line, so a moved checkout still matches."""
    constants = (
        code_digest(item) if isinstance(item, types.CodeType) else try_source(item) or repr(item)
        for item in code.co_consts
    )
    shape = (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags)
    names = (code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars)
    return digest(code.co_code.hex(), getattr(code, "co_exceptiontable", b"").hex(), repr((shape, names)), *constants)


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for item in code.co_consts:
        if isinstance(item, types.CodeType):
            yield from nested_code(item)


def _is_installed(filename: str) -> bool:
    return "site-packages" in filename or "dist-packages" in filename


def is_versioned_file(filename: str) -> bool:
    """Whether the file belongs to Python, torch or this package, whose versions are in every key."""
    if filename.startswith((_TORCH, _OURS, "<frozen ")):
        return True
    return filename.startswith(_STDLIB) and not _is_installed(filename)


def is_versioned_module(name: str | None) -> bool:
    top = (name or "").partition(".")[0]
    if top in ("torch", "magi_compiler", "builtins"):
        return True
    return top in sys.stdlib_module_names and is_versioned_file(getattr(sys.modules.get(top), "__file__", _STDLIB))


def behaviour(*values: Any) -> str:
    """A digest of values that Dynamo does not trace, and so does not guard: an op's fake function, a custom pass.

    It follows the globals, closures and defaults that their code names.
    """
    walk = _Walk()
    for value in values:
        walk.visit(value, 0)
    return digest(*walk.parts)


class _Walk:
    def __init__(self) -> None:
        self.parts: list[str] = []
        self.seen: dict[int, Any] = {}

    def visit(self, value: Any, depth: int) -> None:
        if (source := try_source(value)) is not None:
            self.parts.append(source)
            return
        self.parts.append(type(value).__qualname__)
        if id(value) not in self.seen and depth <= _MAX_DATA_DEPTH:
            self.seen[id(value)] = value
            if isinstance(value, types.FunctionType):
                self._function(value)
            else:
                for inner in self._contents(value):
                    self.visit(inner, depth + 1)

    def _function(self, fn: types.FunctionType) -> None:
        code = fn.__code__
        if is_versioned_file(code.co_filename):
            # A library decorator still has the user's function in its closure.
            self.parts.append(f"{fn.__module__}.{fn.__qualname__}")
            for inner in cell_values(fn):
                if isinstance(inner, types.FunctionType):
                    self.visit(inner, 0)
            return
        self.parts.append(code_digest(code))
        names = sorted({name for inner in nested_code(code) for name in inner.co_names})
        used = [*cell_values(fn), *self._named(fn.__globals__, names, set())]
        if _is_installed(code.co_filename):  # a library's containers are mostly caches, which fill as it runs
            used = [value for value in used if not isinstance(value, dict | list | set)]
        for value in (fn.__defaults__, fn.__kwdefaults__, *used):
            self.visit(value, 0)

    def _named(self, scope: dict[str, Any], names: list[str], entered: set[int]) -> Iterator[Any]:
        entered.add(id(scope))
        for name in names:
            if name in scope:
                value = scope[name]
                yield value
                # Triton's version is part of a GPU's description.
                is_module = isinstance(value, types.ModuleType) and value.__name__.partition(".")[0] != "triton"
                if is_module and not is_versioned_module(value.__name__) and id(vars(value)) not in entered:
                    yield from self._named(vars(value), names, entered)

    def _contents(self, value: Any) -> list[Any]:
        if library.is_op_definition(value):
            return library.traced_parts(library.qualified_name(value))
        if triton.is_kernel(value):
            return triton.parts_of(value)
        if isinstance(value, types.ModuleType):
            return [value.__name__]
        if isinstance(value, enum.Enum):
            return [value.name, value.value]
        for plain in (int, float, str, bytes):  # a subclass, such as a NumPy float
            if isinstance(value, plain):
                return [plain.__repr__(value), type(value)]  # type: ignore[arg-type]
        if isinstance(value, type):
            owners = [owner for owner in value.__mro__ if not is_versioned_module(owner.__module__)]
            members = [item for owner in owners for item in vars(owner).items() if _is_behaviour(*item)]
            return [value.__qualname__, *members]
        if isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, types.MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, property):
            return [value.fget]
        if isinstance(value, dict):
            return list(value.items())
        if isinstance(value, list | tuple):
            return list(value)
        if isinstance(value, types.BuiltinFunctionType):
            return [value.__qualname__]
        if hasattr(type(value), "__get__") and hasattr(value, "__wrapped__"):
            return [value.__wrapped__]
        if is_versioned_module(type(value).__module__) and not isinstance(value, types.SimpleNamespace):
            return [str(value)] if library.is_op(value) else []
        return [type(value), *getattr(value, "__dict__", {}).items()]


def _is_behaviour(name: str, member: Any) -> bool:
    return isinstance(member, types.FunctionType) or not (name.startswith("__") or name == "_abc_impl")


def cell_values(fn: types.FunctionType) -> Iterator[Any]:
    for cell in fn.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # not assigned yet
            yield None
