"""Fingerprints of code that tracing runs but Dynamo does not guard: an op's meta and backward functions, a pass.

A fingerprint follows all that the code can reach by name: globals, closures, defaults, imports, attributes, the
values of tensors and environment variables. The versions of Python, torch and this package stand for their own code.
A function of another installed library that the code calls is covered by that library's version and an `outline`.
"""

import argparse
import collections
import contextvars
import copyreg
import enum
import functools
import hashlib
import logging
import os
import re
import sys
import threading
import types
import uuid
import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import torch

from magi_compiler._torch import distributed, library, state, triton
from magi_compiler._torch.attributes import flatten_subclass, is_wrapper_subclass
from magi_compiler._torch.versions import is_installed_file, is_versioned_file
from magi_compiler.code_names import CodeNames, cell_values, names_in
from magi_compiler.fingerprint.digests import code_digest, digest, is_versioned_module
from magi_compiler.fingerprint.literals import try_source

PARTIAL = "?"  # how a fingerprint starts if it does not cover everything
MAX_OBJECTS = 100_000
MAX_TENSOR_BYTES = 64 * 2**20
_OUTLINE_DEPTH = 4

_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_CACHES = (dict, list, set, weakref.WeakKeyDictionary, weakref.WeakValueDictionary, weakref.WeakSet)
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace)
DESCRIPTORS = (
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
    types.ClassMethodDescriptorType,
)
_WRITING_MODES = {"w", "a", "wb", "ab"}
_READS_BY_NAME = {"vars", "__dict__", "getattr"}
_READS_EVERY_FIELD = {*_READS_BY_NAME, "str", "repr"}
_QUOTED_WORD, _VARIABLE_PREFIX = re.compile(r"'(\w+)'"), re.compile(r"[A-Z][A-Z0-9_]*_")
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8  # bits of `type.__flags__`

_digest_of = functools.lru_cache(maxsize=4096)(code_digest)


class Fingerprint(str):
    """A digest that is equal in two processes if the values behave alike in both.

    If `gap` is set, it names something that could not be described. The fingerprint then starts with `PARTIAL` and
    equals none of another process, and what depends on it must not be stored.
    """

    gap: str | None = None


def behaviour(*values: Any, with_tensors: bool = True) -> Fingerprint:
    """Fingerprint the values, and all the code and data that they can reach.

    Without `with_tensors`, reaching any tensor makes the fingerprint partial, so that it cannot be stored.
    """
    walk = _Walk(values, is_thorough=True, with_tensors=with_tensors)
    if not walk.gaps:
        return Fingerprint(digest(*walk.parts))
    found = Fingerprint(PARTIAL + digest(*walk.parts, *(_token(value) for value, _ in walk.gaps)))
    found.gap = walk.gaps[0][1]
    return found


def gaps(named: Iterable[tuple[str, str]]) -> list[str]:
    """Give a reason not to cache for each `(name, fingerprint)` pair whose fingerprint is incomplete."""
    return [
        f"{name} reads {found.gap}, which cannot be checked for changes"
        for name, found in named
        if isinstance(found, Fingerprint) and found.gap
    ]


def outline(*values: Any) -> str:
    """A quick and shallow fingerprint, to tell apart objects whose contents are checked elsewhere.

    It leaves out the values of tensors, deep data and whatever cannot be described, and it imports nothing.
    """
    return digest(*_Walk(values, is_thorough=False).parts)


_tokens: dict[int, tuple[Any, str]] = {}


def _token(value: Any) -> str:
    """A random id that is unique to this object, and is not reused by a later one at the same address."""
    key = id(value)
    if key not in _tokens:
        holder = weakref.ref(value, lambda _: _tokens.pop(key, None)) if type(value).__weakrefoffset__ else value
        _tokens[key] = (holder, uuid.uuid4().hex)
    return _tokens[key][1]


class _Walk:
    """A breadth-first walk that serialises each object once. An object met again is written as its number."""

    def __init__(self, values: Iterable[Any], is_thorough: bool, with_tensors: bool = True) -> None:
        self.parts: list[str] = []
        self.gaps: list[tuple[Any, str]] = []
        self._is_thorough, self._with_tensors = is_thorough, with_tensors
        self._seen: dict[int, tuple[int, Any]] = {}
        self._words: set[str] = set()
        self._namespaces: list[tuple[dict[str, Any], set[str], bool]] = []  # each with the names already taken
        self._pending = collections.deque[tuple[Any, int, str | None]]((value, 0, None) for value in values)
        while self._pending:
            while self._pending:
                self._visit(*self._pending.popleft())
            self._pending += ((value, 0, "") for value in self._newly_named())
        if self._words & {"environ", "getenv"}:
            self.parts += [f"{name}={os.environ[name]}" for name in sorted(self._environment_variables())]

    def _environment_variables(self) -> list[str]:
        """The variables that the code names, in full or by a prefix such as that of `f"MYLIB_{option}"`."""
        prefixes = tuple(filter(_VARIABLE_PREFIX.fullmatch, self._words)) if self._is_thorough else ()
        return [name for name in os.environ if name in self._words or name.startswith(prefixes)]

    def _visit(self, value: Any, depth: int, package: str | None) -> None:
        """Serialise one value and queue its contents.

        `package` is the top-level package of the last function outside torch on the path to the value.
        """
        if (source := try_source(value)) is not None:
            self.parts.append(source)
            if type(value) is str:
                self._words.add(value)
            elif self._is_thorough:  # a string in a tuple or a dict may name a variable or an attribute too
                self._words.update(_QUOTED_WORD.findall(source))
        elif id(value) in self._seen:
            self.parts.append(f"object {self._seen[id(value)][0]}")
        elif len(self._seen) >= MAX_OBJECTS:
            self._pending.clear()
            self._give_up(value, f"more than {MAX_OBJECTS} objects")
        elif self._is_thorough or depth <= _OUTLINE_DEPTH:
            self._seen[id(value)] = (len(self._seen), value)
            if type(value) is not types.FunctionType:
                inner, depth = self._contents(value), depth + 1
            elif is_versioned_file(value.__code__.co_filename):
                inner, depth = _versioned_function(value), 0
                if self._is_thorough and isinstance(registry := vars(value).get("registry"), types.MappingProxyType):
                    inner.append(registry)  # the overloads of a `functools.singledispatch` function
            else:
                home = str(value.__globals__.get("__name__")).partition(".")[0]
                is_library = is_installed_file(value.__code__.co_filename) and package not in (None, home)
                inner = (
                    [_version_of(home), outline(value)] if is_library and self._is_thorough else self._function(value)
                )
                depth, package = 0, home
            self.parts.append(f"{type(value).__qualname__} of {len(inner)}")
            self._pending += ((each, depth, package) for each in inner)

    def _give_up(self, value: Any, what: str) -> list[Any]:
        self.gaps.append((value, what))
        return []

    def _newly_named(self) -> Iterator[Any]:
        """Yield the members of modules and namespace objects that the code seen so far mentions, each only once."""
        for members, taken, is_module in self._namespaces:
            is_whole = not is_module and self._words & _READS_EVERY_FIELD
            for name in sorted((members.keys() if is_whole else self._words.intersection(members)) - taken):
                taken.add(name)
                if not name.startswith("__"):
                    yield from (name, members[name])

    def _function(self, fn: types.FunctionType) -> list[Any]:
        code = fn.__code__
        reads, used = names_in(code), dict(zip(code.co_freevars, cell_values(fn), strict=True))
        names = reads.globals if self._is_thorough else reads.names
        used.update({name: fn.__globals__[name] for name in names if name in fn.__globals__})
        imported = self._imported(fn, reads)
        self._words |= reads.words
        if is_installed_file(code.co_filename):
            values = _without_caches(used, reads)
        else:
            values = list(used.values())
            for name in _unfollowable(reads) if self._is_thorough else ():
                self._give_up(fn, f"whatever {fn.__qualname__} gets from {name}")
            if self._is_thorough and reads.words & _READS_BY_NAME:  # as in `getattr(kernels, f"{name}_backward")`
                self._words.update(name for each in (*values, *imported) for name in _users_members(each))
        members = [each for module in (*values, *imported) for each in _library_members(module, reads, set())]
        if not self._is_thorough:  # a library's other objects are mostly the state of the process
            members = list(filter(_is_code_or_constant, members))
            values = list(filter(_is_code_or_constant, values)) if is_installed_file(code.co_filename) else values
        attributes = {name: value for name, value in vars(fn).items() if not name.startswith(("__", "_magi_"))}
        return [_digest_of(code), fn.__defaults__, fn.__kwdefaults__, attributes, *values, *imported, *members]

    def _imported(self, fn: types.FunctionType, reads: CodeNames) -> list[Any]:
        """Import the modules that the function's `import` statements name. Skipped for an installed library's code."""
        if not self._is_thorough or is_installed_file(fn.__code__.co_filename):
            return []
        found: list[Any] = []
        for name, level, taken in reads.imports:
            if level or not _is_opaque_module(name):
                try:
                    found.append(__import__(name, fn.__globals__, None, taken, level))
                except Exception as error:  # the module's own code may raise anything, as it would for the function
                    found.append(type(error).__name__)
        return found

    def _contents(self, value: Any) -> list[Any]:
        kind = type(value)
        if library.is_op_definition(value):
            return library.traced_parts(library.qualified_name(value))
        if library.is_op(value):
            return [str(value)]
        if triton.is_kernel(value):
            return triton.parts_of(value)
        if isinstance(value, types.ModuleType):
            return self._module(value)
        if isinstance(value, type):
            return _class(value)
        if isinstance(value, torch.Tensor):
            return self._tensor(value) if self._with_tensors else self._give_up(value, "a tensor")
        if kind in _NAMESPACES:
            self._namespaces.append((vars(value), set(), False))
            return []
        if (parts := _callable(value)) is not None or (parts := _runtime_object(value)) is not None:
            return parts
        if str(kind.__module__).startswith("magi_compiler."):
            return [getattr(value, "__wrapped__", None)]
        if isinstance(value, enum.Enum):
            return [value.name, value.value, kind]
        return [kind, *self._native_state(value), *_attributes(value)]

    def _module(self, module: types.ModuleType) -> list[Any]:
        if _is_opaque_module(module.__name__):
            return [module.__name__]
        if _is_library(module):
            return [module.__name__, _version_of(module.__name__)]
        self._namespaces.append((vars(module), set(), True))
        return [module.__name__, vars(module).get("__getattr__")]

    def _tensor(self, tensor: torch.Tensor) -> list[Any]:
        if is_wrapper_subclass(tensor):
            names, context = flatten_subclass(tensor)
            return [type(tensor), tuple(tensor.shape), context, *(getattr(tensor, name) for name in names)]
        if not state.is_dense(tensor):
            return self._give_up(tensor, "a tensor that is not dense")
        parts = [type(tensor), tensor.dtype, tensor.device, tensor.shape, tensor.stride(), tensor.requires_grad]
        if not self._is_thorough or tensor.is_meta:
            return parts
        if tensor.nbytes > MAX_TENSOR_BYTES:
            return self._give_up(tensor, f"a tensor of more than {MAX_TENSOR_BYTES >> 20} MiB")
        return [*parts, hashlib.sha256(state.bytes_of(tensor)).hexdigest(), *_attributes(tensor)]

    def _native_state(self, value: Any) -> list[Any]:
        """List the state that an object holds outside its attributes, such as a container's items."""
        if isinstance(value, dict | types.MappingProxyType):
            base: Any = collections.OrderedDict if isinstance(value, collections.OrderedDict) else dict
            items = base.items(value) if isinstance(value, dict) else value.items()
            factory = value.default_factory if isinstance(value, collections.defaultdict) else None
            return [factory, *(each for item in items for each in item)]
        if isinstance(value, collections.deque):
            return [value.maxlen, *value]
        if isinstance(value, list | tuple):
            return list(value)
        if isinstance(value, set | frozenset):  # their own order depends on addresses and on the hash seed
            return sorted(value, key=_sort_key)
        if isinstance(value, threading.local) or all(map(_is_written_in_python, type(value).__mro__[:-1])):
            return []
        if not self._is_thorough and not isinstance(value, int | float | str | bytes):
            return []
        try:
            reducer = copyreg.dispatch_table.get(type(value))
            reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception:  # any class may refuse in its own way
            return self._give_up(value, f"the state of a {type(value).__qualname__}")
        if isinstance(reduced, str):
            return [reduced]
        return [list(each) if isinstance(each, Iterator) else each for each in reduced]


def _versioned_function(fn: types.FunctionType) -> list[Any]:
    """List the parts to fingerprint of a function of torch, Python or ours: its name, code and closure."""
    reads, used = names_in(fn.__code__), dict(zip(fn.__code__.co_freevars, cell_values(fn), strict=True))
    return [f"{fn.__module__}.{fn.__qualname__}", _digest_of(fn.__code__), *_without_caches(used, reads)]


def _is_code_or_constant(value: Any) -> bool:
    return callable(value) or isinstance(value, int | float | str | tuple | enum.Enum | torch.dtype | torch.Tensor)


def _unfollowable(reads: CodeNames) -> list[str]:
    """List the calls, such as `globals()` or `open()`, through which the code reads data that we cannot follow."""
    found = {"globals", "__import__", "open"}.intersection(reads.globals)
    found |= {"import_module", "read_text", "read_bytes"} & reads.words
    calls = [f"{name}()" for name in sorted(found - {"open"} if reads.words & _WRITING_MODES else found)]
    return [*calls, "sys.modules"] if reads.words >= {"sys", "modules", "__name__", "getattr"} else calls


def _users_members(value: Any) -> list[str]:
    """The names in one of the user's own modules. Any other value has none."""
    is_users = isinstance(value, types.ModuleType) and not (_is_opaque_module(value.__name__) or _is_library(value))
    return list(vars(value)) if is_users else []


def _is_opaque_module(name: str) -> bool:
    """Whether a version number in the cache key covers the module. Triton's is part of a GPU's description."""
    return is_versioned_module(name) or name.partition(".")[0] == "triton"


def _is_library(module: types.ModuleType) -> bool:
    return is_installed_file(str(vars(module).get("__file__")))


def _version_of(module_name: str | None) -> str:
    package = sys.modules.get((module_name or "").partition(".")[0])
    return str(getattr(package, "__dict__", {}).get("__version__"))


def _library_members(value: Any, reads: CodeNames, entered: set[int]) -> Iterator[Any]:
    """The members of an installed module, and of its submodules, that one function's code names."""
    if isinstance(value, types.ModuleType) and id(value) not in entered:
        entered.add(id(value))
        if _is_library(value) and not _is_opaque_module(value.__name__):
            for name in sorted(reads.words.intersection(vars(value))):
                if isinstance(member := vars(value)[name], types.ModuleType):
                    yield from _library_members(member, reads, entered)
                elif not name.startswith("__"):
                    yield member


def _without_caches(used: dict[str, Any], reads: CodeNames) -> list[Any]:
    """List the globals and closure values that a library function uses, except those that look like its caches."""
    return [
        value
        for name, value in used.items()
        if name not in reads.rebound and not (reads.may_fill_a_cache and isinstance(value, _CACHES))
    ]


def _class(kind: type) -> list[Any]:
    parts: list[Any] = [kind.__qualname__]
    for base in kind.__mro__:
        if is_versioned_module(base.__module__):
            parts.append(f"{base.__module__}.{base.__qualname__}")
        elif not _is_written_in_python(base):
            parts += [base.__qualname__, _version_of(str(base.__module__))]
        else:
            parts += [each for item in vars(base).items() if is_behaviour(*item) for each in item]
    return [*parts, type(kind)] if _is_users_class(type(kind)) else parts


def _is_users_class(kind: type) -> bool:
    if is_versioned_module(kind.__module__) or not _is_written_in_python(kind):
        return False
    return (module := sys.modules.get(kind.__module__)) is None or not _is_library(module)


def is_behaviour(name: str, member: Any) -> bool:
    """Whether a class member belongs in a fingerprint. Dunder data does not: Python adds some as the class is used."""
    is_method = isinstance(member, types.FunctionType | staticmethod | classmethod | property)
    return is_method or not name.startswith(("__", "_abc_", "_magi_"))


def _is_written_in_python(kind: type) -> bool:
    is_native = isinstance(vars(kind).get("__new__"), types.BuiltinFunctionType)
    return kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE and not is_native


def _callable(value: Any) -> list[Any] | None:
    """List the parts to fingerprint of a partial, method, property or builtin. None for any other value."""
    if isinstance(value, functools.partial):
        return [type(value), value.func, value.args, value.keywords]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, staticmethod | classmethod | functools._lru_cache_wrapper):
        return [value.__wrapped__]
    if isinstance(value, property):
        return [type(value), value.fget, value.fset]
    if isinstance(value, DESCRIPTORS):
        return [value.__qualname__]
    if isinstance(value, types.BuiltinFunctionType | types.MethodWrapperType):
        owner, module = value.__self__, getattr(value, "__module__", None)
        is_free = isinstance(owner, types.ModuleType) or "pybind" in type(owner).__module__
        is_free |= type(owner).__name__ == "PyCapsule"
        return [module, value.__name__, _version_of(module) if is_free else owner]
    return [_digest_of(value)] if isinstance(value, types.CodeType) else None


def _runtime_object(value: Any) -> list[Any] | None:
    """List the parts to fingerprint of a lock, logger, context variable or the like. None for any other value."""
    if isinstance(value, _LOCKS) or value is os.environ or value is sys.stdout or value is sys.stderr:
        return []
    if type(value).__name__ == "PyCapsule":  # a named pointer into an extension module
        return [repr(value).rpartition(" at ")[0]]
    if isinstance(value, logging.Logger):
        return [value.name]
    if isinstance(value, contextvars.ContextVar):
        with suppress(LookupError):
            return [value.name, value.get()]
        return [value.name]
    if isinstance(value, weakref.ref):
        return [value()]
    if is_annotation(value):
        return [str(value)]
    return None if (text := distributed.describe(value)) is None else [text]


def is_annotation(value: Any) -> bool:
    kind = type(value)
    return kind.__module__ in ("typing", "typing_extensions") or kind in (types.UnionType, types.GenericAlias)


def _attributes(value: Any) -> list[Any]:
    found: dict[str, Any] = {}
    with suppress(AttributeError):
        found.update(vars(value) if isinstance(value, threading.local) else object.__getattribute__(value, "__dict__"))
    for base in filter(_is_written_in_python, type(value).__mro__):
        for name, slot in vars(base).items():
            if isinstance(slot, types.MemberDescriptorType):
                with suppress(AttributeError):  # not assigned yet
                    found[name] = slot.__get__(value)
    return [each for item in found.items() if not state.is_bookkeeping(value, item[0]) for each in item]


def _sort_key(member: Any) -> str:
    """A key that sorts a set's members alike in any process. Ties may differ, which only costs a cache miss."""
    named = member if isinstance(member, type | types.FunctionType | types.BuiltinFunctionType) else type(member)
    label = str(member) if library.is_op(member) or isinstance(member, enum.Enum) else ""
    return try_source(member) or f"{named.__module__}.{named.__qualname__} {label}"
