"""Guards that Dynamo leaves out: on what was absent, and on the closures and defaults of functions."""

import functools
import importlib
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from torch._dynamo import exc, source
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.symbolic_convert import InstructionTranslator, InstructionTranslatorBase, _import_module
from torch._dynamo.variables import (
    ConstantVariable,
    ConstDictVariable,
    FunctoolsPartialVariable,
    PythonModuleVariable,
    UserDefinedObjectVariable,
    UserFunctionVariable,
    VariableTracker,
    dicts,
)
from torch._dynamo.variables.functions import WrapperUserFunctionVariable

from magi_compiler._torch import versions
from magi_compiler._torch.dynamo.breaks import break_graph
from magi_compiler._torch.dynamo.dispatchers import OnBuiltin
from magi_compiler._torch.dynamo.method_names import GET_ATTRIBUTE
from magi_compiler._torch.dynamo.repairs import containers, notes
from magi_compiler._torch.patches import MISSING_GUARD, WRONG_RESULT, Patches, Repair, Wrap, repair


def _guard_missing_key(original: Any, mapping: Any, frame: Any, key: Any) -> Any:
    """Guard that a missing key stays absent, for code that catches the KeyError as `os.environ.get` does."""
    if key not in mapping:
        mapping.install_dict_contains_guard(frame, containers.as_tested(key))
    return original(mapping, frame, key)


def _guard_presence(owner: Any, name: str) -> None:
    """Guard whether the attribute exists. `HASATTR` takes its name in another way from torch 2.13 on."""
    if owner.source is not None and versions.release() < (2, 13):
        install_guard(source.AttrSource(owner.source, name).make_guard(GuardBuilder.HASATTR))
    elif owner.source is not None:
        install_guard(owner.source.make_guard(functools.partial(GuardBuilder.HASATTR, attr=name)))


def _guard_hasattr(original: Any, owner: Any, frame: Any, name: str) -> Any:
    """Guard the result of `hasattr` on a Python module or a function, which Dynamo bakes in with no guard."""
    _guard_presence(owner, name)
    return original(owner, frame, name)


def _refuse_wrappers_attribute(original: Any, builtin: Any, frame: Any, args: Any, kwargs: Any) -> Any:
    """Break at an attribute of a compiled or cached function. Dynamo reads the wrapped one's, and drops a write."""
    if args and isinstance(args[0], WrapperUserFunctionVariable) and not args[1].as_python_constant().startswith("_"):
        break_graph("It uses an attribute of a function's wrapper", "Python reads or sets it.")
    return original(builtin, frame, args, kwargs)


def _guard_missing_member(original: Any, owner: Any, frame: Any, name: str) -> Any:
    """Guard that a missing attribute stays absent, for code that catches the AttributeError."""
    try:
        return original(owner, frame, name)
    except exc.ObservedAttributeError:
        _guard_presence(owner, name)
        raise


def _guard_missing_attribute(original: Any, frame: Any, name: str) -> Any:
    return _guard_missing_member(lambda *_: original(frame, name), frame.stack[-1], frame, name)


def _guard_failed_getattr(original: Any, builtin: Any, frame: Any, args: Any, kwargs: Any) -> Any:
    if len(args) != 2 or not args[1].is_python_constant():
        return original(builtin, frame, args, kwargs)
    name = args[1].as_python_constant()
    return _guard_missing_member(lambda *_: original(builtin, frame, args, kwargs), args[0], frame, name)


def _own_attribute(partial: Any, frame: Any, name: str) -> Any:
    """The variable for an attribute that was set on a `functools.partial`, or None. Dynamo takes it to have none."""
    if partial.source is None or hasattr(functools.partial, name):
        return None
    _guard_presence(partial, name)
    members = vars(partial.source.get_value({"L": frame.output.local_scope, "G": frame.output.global_scope}, {}, {}))
    where = source.AttrSource(partial.source, name)
    return VariableTracker.build(frame, members[name], where) if name in members else None


def _read_from_partial(original: Any, partial: Any, frame: Any, name: str) -> Any:
    found = _own_attribute(partial, frame, name)
    return original(partial, frame, name) if found is None else found


def _test_on_partial(original: Any, partial: Any, frame: Any, name: str) -> Any:
    found = _own_attribute(partial, frame, name)
    return original(partial, frame, name) if found is None else ConstantVariable.create(True)


def _guard_instance_dict(original: Any, members: Any, *args: Any, **kwargs: Any) -> None:
    """Guard the keys of an instance's `__dict__`, unless torch's own code reads it on the way to a guarded attribute.

    A test for one name guards that name alone. diffusers' models make such tests, and gain attributes as they run.
    """
    output = InstructionTranslator.current_tx().output
    if members.source is None or output.current_tx.f_globals.get("__name__", "").startswith("torch."):
        return
    given = args[1] if len(args) > 1 else None  # the method's arguments, or from torch 2.16 a wrapper of the key
    key = given[0] if type(given) in (list, tuple) else getattr(given, "vt", None)  # type: ignore[index]
    guard: Any = GuardBuilder.DICT_KEYS_MATCH
    if key is not None and key.source is None and key.is_python_constant():
        is_present = (name := key.as_python_constant()) in output.resolve_source_value(members.source)
        kind = GuardBuilder.DICT_CONTAINS if is_present else GuardBuilder.DICT_NOT_CONTAINS
        guard = functools.partial(kind, key=name)
    install_guard(members.source.make_guard(guard))


def _guard_instance_key(original: Any, owner: Any, frame: Any, key: str) -> Any:
    """Guard the result of `key in vars(instance)`, which Dynamo does not."""
    if owner.source is not None and key not in vars(owner.value):
        install_guard(owner.source.make_guard(functools.partial(GuardBuilder.NOT_PRESENT_IN_GENERIC_DICT, attr=key)))
    else:
        _guard_presence(owner, key)
    return original(owner, frame, key)


def _guard_closure_and_defaults(original: Any, function: Any, frame: Any, args: Any, kwargs: Any) -> Any:
    """Give a source to a function that has none, such as a constructor, so its closure and defaults are guarded."""
    fn = function.fn
    is_fixed = versions.is_versioned_file(fn.__code__.co_filename)
    is_fixed |= fn.__globals__.get("__name__", "").startswith("namedtuple_")
    has_values = fn.__defaults__ or fn.__kwdefaults__ or set(fn.__code__.co_freevars) - {"__class__"}
    if function.get_source() is None and has_values and not is_fixed:
        where = source.GlobalSource(frame.output.install_global_by_id("___magi_function", fn))
        function = UserFunctionVariable(fn, source=where)
    notes.shared_cells(function, frame.output.side_effects)
    return original(function, frame, args, kwargs)


class _ClearedCache(NamedTuple):
    """A patch that only empties the cache of a function."""

    function: Any

    @property
    def target(self) -> str:
        return f"the cache of {self.function.__name__}"

    def applied(self, row: Repair) -> AbstractContextManager[None]:
        return nullcontext(self.function.cache_clear())


@repair(MISSING_GUARD, "test_something_that_was_absent_appears[__bool__]", since=(2, 12))
def new_special_methods() -> Patches:
    """Clear Dynamo's permanent cache of each class's special methods, which would miss one added since."""
    for name in ("object_protocol", "base"):
        for member in vars(module := importlib.import_module(f"torch._dynamo.variables.{name}")).values():
            if isinstance(member, functools._lru_cache_wrapper) and member.__module__ == module.__name__:
                yield _ClearedCache(member)


@repair(MISSING_GUARD, "test_a_module_that_is_imported_anew_has_its_own_globals_guarded")
def modules_imported_anew() -> Patches:
    """Clear Dynamo's permanent cache of modules by name, which after a hot reload would guard the old one's globals."""
    yield _ClearedCache(_import_module)


@repair(MISSING_GUARD, "test_something_that_was_absent_appears[caught AttributeError]")
def absent_attributes() -> Patches:
    yield Wrap(InstructionTranslatorBase, "_load_attr", _guard_missing_attribute)
    yield OnBuiltin([getattr], _guard_failed_getattr)


@repair(MISSING_GUARD, "test_something_that_was_absent_appears[module's]")
def absent_members_of_modules() -> Patches:
    yield Wrap(PythonModuleVariable, "call_obj_hasattr", _guard_hasattr)
    yield Wrap(PythonModuleVariable, GET_ATTRIBUTE, _guard_missing_member)


@repair(MISSING_GUARD, "test_something_that_was_absent_appears[function's]")
def absent_members_of_functions() -> Patches:
    yield Wrap(UserFunctionVariable, "call_obj_hasattr", _guard_hasattr)
    yield Wrap(UserFunctionVariable, GET_ATTRIBUTE, _guard_missing_member)
    yield OnBuiltin([getattr, hasattr, setattr, delattr], _refuse_wrappers_attribute)


@repair(WRONG_RESULT, "test_something_that_was_absent_appears[partial]")
def attributes_of_partials() -> Patches:
    yield Wrap(FunctoolsPartialVariable, GET_ATTRIBUTE, _read_from_partial)
    yield Wrap(FunctoolsPartialVariable, "call_obj_hasattr", _test_on_partial)


@repair(MISSING_GUARD, "test_something_that_was_absent_appears[caught KeyError]", until=(2, 15))
def absent_keys() -> Patches:
    yield Wrap(ConstDictVariable, "getitem_const_raise_exception_if_absent", _guard_missing_key)


@repair(MISSING_GUARD, "test_something_that_was_absent_appears[__dict__]", since=(2, 12))
def keys_of_instance_dicts() -> Patches:
    yield Wrap(dicts.DunderDictVariable, "install_dict_keys_match_guard", _guard_instance_dict)
    yield Wrap(dicts.DunderDictVariable, "install_dict_contains_guard", _guard_instance_dict)


@repair(MISSING_GUARD, "test_something_that_was_absent_appears[__dict__]", until=(2, 11))
def keys_tested_in_instance_dicts() -> Patches:
    yield Wrap(UserDefinedObjectVariable, "has_key_in_generic_dict", _guard_instance_key)


@repair(MISSING_GUARD, "test_two_calls_that_look_alike[closure of a constructor]")
def closures_and_defaults() -> Patches:
    yield Wrap(UserFunctionVariable, "bind_args", _guard_closure_and_defaults)
