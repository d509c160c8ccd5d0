"""Repairs to Dynamo that last for one trace. Each closes a way to a wrong result, and can go when Dynamo has it."""

import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch._dynamo import source
from torch._dynamo.exc import ObservedAttributeError
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.symbolic_convert import (
    InliningInstructionTranslator,
    InstructionTranslator,
    InstructionTranslatorBase,
)
from torch._dynamo.variables import (
    ConstDictVariable,
    PythonModuleVariable,
    UserDefinedObjectVariable,
    UserFunctionVariable,
    dicts,
)
from torch._dynamo.variables.builder import VariableBuilder

from magi_compiler._torch import versions
from magi_compiler._torch.patches import replaced


@contextmanager
def repaired(make_scope: Callable[[dict[str, Any]], Any]) -> Iterator[None]:
    """Dynamo's lock must be held, so that no other trace runs meanwhile."""
    _forget_special_methods()
    repairs: list[tuple[type, str, Any]] = [
        (
            InliningInstructionTranslator,
            "get_globals_source_and_value",
            functools.partial(_own_globals, make_scope, {}),
        ),
        (InstructionTranslatorBase, "_load_attr", _guard_missing_attribute),
        *((owner, "call_obj_hasattr", _guard_hasattr) for owner in (PythonModuleVariable, UserFunctionVariable)),
        *((PythonModuleVariable, name, _guard_missing_member) for name in ("var_getattr", "tp_getattro_impl")),
        (UserFunctionVariable, "tp_getattro_impl", _guard_missing_member),
    ]
    if "key_present" not in inspect.signature(ConstDictVariable.install_dict_contains_guard).parameters:  # before 2.16
        repairs += [(ConstDictVariable, "getitem_const_raise_exception_if_absent", _guard_missing_key)]
    if (instance_dict := getattr(dicts, "DunderDictVariable", None)) is not None:
        names = ("install_dict_keys_match_guard", "install_dict_contains_guard")
        repairs += [(instance_dict, name, _guard_instance_dict) for name in names]
    else:  # before torch 2.13
        repairs += [(UserDefinedObjectVariable, "has_key_in_generic_dict", _guard_instance_key)]
    with ExitStack() as stack:
        for owner, name, repair in repairs:
            if hasattr(owner, name):  # some of these are one method's names in different versions
                stack.enter_context(replaced(owner, name, _around(getattr(owner, name), repair)))
        yield


def _forget_special_methods() -> None:
    """Dynamo remembers for good which special methods a class has, and would miss one that has been added since."""
    for module in ("object_protocol", "base"):
        for member in getattr(sys.modules.get(f"torch._dynamo.variables.{module}"), "__dict__", {}).values():
            if isinstance(member, functools._lru_cache_wrapper) and member.__module__.endswith(module):
                member.cache_clear()


def _around(original: Callable[..., Any], repair: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: repair(original, *args, **kwargs)


def _own_globals(make_scope: Any, scopes: dict[int, Any], original: Any, frame: Any, name: str) -> Any:
    """Make an inlined function read its own globals.

    Dynamo reads those of the module that `__name__` names. For code run by `exec`, `runpy` or an unregistered
    import, that is another module or none.
    """
    names = frame.f_globals
    module_name = names.get("__name__", "")
    if getattr(sys.modules.get(module_name), "__dict__", None) is names or module_name.startswith("namedtuple_"):
        value, variable, where = original(frame, name)
        # Dynamo guards nothing in the standard library, but `os.getenv` reads the environment through it.
        is_environment = names is vars(os) and name == "environ" and isinstance(where, source.SkipGuardSource)
        return value, variable, where.base if is_environment else where
    scope = scopes.setdefault(id(names), make_scope(names))
    where = source.GlobalSource(frame.output.install_global_by_id("___magi_scope", scope))
    return scope, VariableBuilder(frame, where)(scope), source.AttrSource(where, name)


def _guard_missing_key(original: Any, mapping: Any, frame: Any, key: Any) -> Any:
    """Code that catches the KeyError, as `os.environ.get` does, depends on the key staying absent."""
    if key not in mapping:
        mapping.install_dict_contains_guard(frame, [key])
    return original(mapping, frame, key)


def _guard_presence(owner: Any, name: str) -> None:
    if owner.source is not None and versions.release() < (2, 13):
        install_guard(source.AttrSource(owner.source, name).make_guard(GuardBuilder.HASATTR))
    elif owner.source is not None:
        install_guard(owner.source.make_guard(functools.partial(GuardBuilder.HASATTR, attr=name)))


def _guard_hasattr(original: Any, owner: Any, frame: Any, name: str) -> Any:
    _guard_presence(owner, name)
    return original(owner, frame, name)


def _guard_missing_member(original: Any, owner: Any, frame: Any, name: str) -> Any:
    try:
        return original(owner, frame, name)
    except ObservedAttributeError:
        _guard_presence(owner, name)
        raise


def _guard_missing_attribute(original: Any, frame: Any, name: str) -> Any:
    return _guard_missing_member(lambda *_: original(frame, name), frame.stack[-1], frame, name)


def _guard_instance_dict(original: Any, members: Any, *args: Any, **kwargs: Any) -> None:
    """Torch's own code reads a module's `__dict__` only on the way to an attribute, which is guarded."""
    reader = InstructionTranslator.current_tx().output.current_tx.f_globals.get("__name__", "")
    if members.source is not None and not reader.startswith("torch."):
        install_guard(members.source.make_guard(GuardBuilder.DICT_KEYS_MATCH))


def _guard_instance_key(original: Any, owner: Any, frame: Any, key: str) -> Any:
    if owner.source is not None and key not in vars(owner.value):
        install_guard(owner.source.make_guard(functools.partial(GuardBuilder.NOT_PRESENT_IN_GENERIC_DICT, attr=key)))
    else:
        _guard_presence(owner, key)
    return original(owner, frame, key)
