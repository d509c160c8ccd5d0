"""Pickling a call, so that a new interpreter can trace it.

The pickle has the sizes of the tensors and not their memory. What can be imported is named, and the rest travels by
value: closures, the classes and functions of `__main__`, custom ops. A socket or a generator becomes a `Missing`.
None of this can make a result wrong: the program's guards describe what the trace saw, and the caller checks them.
"""

import functools
import importlib
import marshal
import pickle
import sys
import threading
import types
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

import cloudpickle
import torch

from magi_compiler import backends
from magi_compiler._torch import carried, library
from magi_compiler._torch.versions import is_users_file
from magi_compiler.code_names import names_in
from magi_compiler.compiler.background.tensors import LARGE_BYTES
from magi_compiler.config import CompileConfig
from magi_compiler.fingerprint.behaviour import MAX_TENSOR_BYTES
from magi_compiler.fingerprint.identity import module_of_scope, own_bases
from magi_compiler.fingerprint.references import find_name, resolve_name
from magi_compiler.integrations.transformers import output_capturing
from magi_compiler.passes import manager
from magi_compiler.runtime.signature import Signature

_FRONT_END = "magi_compiler.frontend."
_FUNCTION_MEMBERS = ("__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__", "__dict__")
_PLAIN = (bool, int, float, str, type(None))
_LOCKS = {type(make()): make for make in (threading.Lock, threading.RLock)}


class Missing:
    """A placeholder for an object that cannot be pickled."""


def dump(value: Any, config: CompileConfig, keeps_values: bool, file: IO[bytes]) -> None:
    """Pickle `value` and the state that a trace needs. It alters cloudpickle's settings, so call it in a child.

    It reads nothing from a GPU.
    """
    main = sys.modules["__main__"]
    cloudpickle.register_pickle_by_value(main)
    pickler = _Pickler(file, MAX_TENSOR_BYTES if keeps_values else LARGE_BYTES - 1)
    ops = carried.users_ops()
    homes = {str(carried.home_of_op(op).__module__) for op in ops} & sys.modules.keys() - {main.__name__}
    pickler.dump((main.__name__, getattr(main, "__file__", None), sys.argv, sorted(homes)))
    pickler.dump(ops)
    pickler.left_out.clear()  # the ops' kernels may hold such objects, but a trace runs none
    passes = [each for each in manager.active(config) if each.function]
    backend = {} if backends.is_built_in(config.backend) else {config.backend: backends.find(config.backend)}
    pickler.dump((value, passes, backend, carried.current_state()))
    # A program names what it uses of `__main__`, so that must stand under the same names.
    pickler.dump(({name: each for name, each in vars(main).items() if id(each) in pickler.seen}, _plain_globals()))
    pickler.dump(_plain_class_members([each for each in pickler.seen.values() if issubclass(type(each), type)]))
    pickler.dump(output_capturing.registries())
    pickler.dump(sorted(pickler.left_out))


@contextmanager
def loaded(file: IO[bytes]) -> Iterator[tuple[Any, list[str]]]:
    """Load a snapshot and restore torch's state. Yields the value, and the class names of what was left out.

    It takes over `__main__`, which must be empty.
    """
    unpickler, main = pickle.Unpickler(file), sys.modules["__main__"]
    main.__name__, main.__file__, sys.argv, homes = unpickler.load()
    sys.modules[main.__name__] = main
    for name in homes:
        with suppress(ImportError):  # the call may not need this op
            importlib.import_module(name)
    unpickler.load()
    value, passes, backend, state = unpickler.load()
    members, plain = unpickler.load()
    vars(main).update(members)
    for name in plain.keys() & sys.modules.keys():
        vars(sys.modules[name]).update(plain[name])
    for kind, name, member in unpickler.load():
        if name not in vars(kind) or vars(kind)[name] != member:
            setattr(kind, name, member)
    for path, entries in unpickler.load().items():
        dict.update(resolve_name(path), entries)
    for each in passes:
        manager.register_pass(each.function, stage=each.stage, name=each.name)
    for name, kind in backend.items():
        backends.register_backend(name, kind)
    with carried.in_state(state):
        yield value, unpickler.load()


def _plain_globals() -> dict[str, dict[str, Any]]:
    """Collect the scalar and string globals of the user's own modules, which may have changed since import."""
    found = {}
    for name, module in list(sys.modules.items()):
        members = vars(module) if type(module) is types.ModuleType else {}
        if (file := members.get("__file__")) and is_users_file(file):
            found[name] = {key: each for key, each in members.items() if type(each) in _PLAIN and key[:2] != "__"}
    return found


def _plain_class_members(kinds: list[type]) -> list[tuple[type, str, Any]]:
    """Collect the scalar and string attributes of these classes, which a library may set in a constructor."""
    bases = dict.fromkeys(base for kind in kinds for base in own_bases(kind))
    members = ((base, name, each) for base in bases for name, each in vars(base).items())
    return [(base, name, each) for base, name, each in members if type(each) in _PLAIN and name[:2] != "__"]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: IO[bytes], most_bytes: int) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._most_bytes = most_bytes  # of a tensor on the CPU that keeps its values
        self.seen: dict[int, Any] = {}
        self.left_out: set[str] = set()  # the classes of what has become a `Missing`

    def reducer_override(self, value: Any) -> Any:
        self.seen[id(value)], kind = value, type(value)
        if kind is types.FunctionType:
            return _reduced_function(value) or super().reducer_override(value)
        if kind is types.CodeType:  # cloudpickle would drop the file's name, which says whose code it is
            return marshal.loads, (marshal.dumps(value),)
        if kind is types.CellType:
            return _reduced_cell(value)
        if issubclass(kind, type):
            return super().reducer_override(value)
        if issubclass(kind, types.ModuleType):
            return _reduced_module(value)
        if issubclass(kind, torch.TypedStorage):
            return carried.typed, (carried.untyped(value), value.dtype)
        if issubclass(kind, torch.UntypedStorage):
            return self._reduced_storage(value)
        if library.is_op_definition(value):
            return carried.reduced_op(value)
        if library.is_op(value):
            return resolve_name, (f"torch:ops.{library.op_path(value)}",)
        if kind is Signature:
            return Signature, (value.function,)
        if str(kind.__module__).startswith(_FRONT_END):
            return _reduced_wrapper(value) if callable(value) else (Missing, ())
        if kind in _LOCKS:
            return _LOCKS[kind], ()
        if kind in self.dispatch_table:
            return NotImplemented
        is_on_gpu = kind is torch.Generator and value.device.type != "cpu"
        if is_on_gpu or (reduced := _reduced_object(value)) is None:
            self.left_out.add(f"{kind.__module__}.{kind.__qualname__}")
            return Missing, ()
        return reduced

    def _reduced_storage(self, storage: torch.UntypedStorage) -> tuple[Any, ...]:
        if storage.device.type == "cpu" and 0 < storage.nbytes() <= self._most_bytes:
            return _filled_storage, (carried.bytes_in(storage),)
        return carried.hollow_storage, (storage.data_ptr(), storage.nbytes(), storage.device)


def _filled_storage(data: bytes) -> torch.UntypedStorage:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8).clone().untyped_storage()


def _reduced_object(value: Any) -> Any:
    """The object's `__reduce_ex__` value, or None if it cannot be pickled."""
    try:
        reduced = value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    except Exception:  # an object's own method may raise anything, as that of a module with parametrizations does
        return _reduced_plainly(value) if isinstance(value, torch.nn.Module) else None
    if isinstance(reduced, str) and getattr(value, "__module__", None) == sys.modules["__main__"].__name__:
        return (functools.cache, (value.__wrapped__,)) if hasattr(value, "cache_info") else None
    return reduced


def _reduced_module(module: types.ModuleType) -> Any:
    """Pickle a module by name. `torch.ops` and its namespaces are modules too, but cannot be imported."""
    if sys.modules.get(module.__name__) is module:
        return importlib.import_module, (module.__name__,)
    if module is torch.ops or module.__name__.startswith("torch.ops."):
        return resolve_name, (module.__name__.replace(".", ":", 1),)
    return NotImplemented


def _reduced_wrapper(wrapper: Any) -> tuple[Any, ...]:
    """Pickle a `magi_compile` wrapper without its compiled state, since a trace only calls the original function."""
    path = _path_of(wrapper)
    if path and find_name(path) is wrapper:
        return resolve_name, (path,)
    return _reduced_plainly(wrapper, **{name: getattr(wrapper, name) for name in getattr(wrapper, "__slots__", ())})


def _reduced_plainly(value: Any, /, **slots: Any) -> tuple[Any, ...]:
    return object.__new__, (type(value),), (dict(vars(value).items(), **slots),), None, None, _fill_object


def _fill_object(value: Any, contents: tuple[dict[str, Any]]) -> None:
    for name, member in contents[0].items():
        object.__setattr__(value, name, member)


def _path_of(function: Any) -> str | None:
    """The function's "module:qualname", or None if its module is `__main__` or is not imported."""
    module, name = vars(function).get("__module__") or function.__module__, getattr(function, "__qualname__", None)
    is_importable = module in sys.modules and sys.modules[module] is not sys.modules["__main__"]
    return f"{module}:{name}" if is_importable and name else None


def _reduced_function(function: types.FunctionType) -> Any:
    """Pickle a function so that it keeps its module's real globals, which guards need and cloudpickle would copy."""
    if (path := _path_of(function)) and (found := find_name(path)) is not None:
        if found is function:
            return function.__qualname__
        if getattr(found, "__wrapped__", None) is function:
            return resolve_name, (f"{path}.__wrapped__",)
    scope = function.__globals__
    if (module := module_of_scope(scope)) is None:
        return None
    names = names_in(function.__code__).names
    used = {name: scope[name] for name in names if name in scope} if module is sys.modules["__main__"] else {}
    members = {name: getattr(function, name) for name in _FUNCTION_MEMBERS}
    with suppress(NameError):  # from Python 3.14 they are evaluated here, and may name what only type checkers import
        members["__annotations__"] = function.__annotations__
    return _function, (function.__code__, module, function.__closure__), (members, used), None, None, _fill_function


def _function(code: types.CodeType, module: types.ModuleType, closure: Any) -> types.FunctionType:
    return types.FunctionType(code, vars(module), None, None, closure)


def _fill_function(function: types.FunctionType, contents: tuple[dict[str, Any], dict[str, Any]]) -> None:
    members, used = contents
    function.__globals__.update(used)
    for name, member in members.items():
        setattr(function, name, member)


def _reduced_cell(cell: types.CellType) -> tuple[Any, ...]:
    """Pickle a cell, which is filled after it is made since it may hold the function that it belongs to."""
    try:
        return types.CellType, (), (cell.cell_contents,), None, None, _fill_cell
    except ValueError:
        return types.CellType, ()


def _fill_cell(cell: types.CellType, contents: tuple[Any]) -> None:
    cell.cell_contents = contents[0]
