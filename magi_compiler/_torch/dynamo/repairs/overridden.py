"""Graph breaks where a class changes something that Dynamo imitates, such as how instances are made or called."""

import collections
import functools
import types
from typing import Any

import torch
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.variables import UserDefinedClassVariable, UserDefinedObjectVariable
from torch._dynamo.variables.builder import VariableBuilder

from magi_compiler._torch import versions
from magi_compiler._torch.dynamo.breaks import break_graph
from magi_compiler._torch.dynamo.dispatchers import on_attribute_reads
from magi_compiler._torch.dynamo.repairs.container_writes import plain_container
from magi_compiler._torch.patches import WRONG_RESULT, Patches, Wrap, repair


def refuse_override(kind: type, base: type, name: str) -> None:
    """Break if the class derives from `base`, and has this method from neither Python nor torch."""
    code = getattr(getattr(kind, name, None), "__code__", None) if issubclass(kind, base) else None
    if code is not None and not versions.is_versioned_file(code.co_filename):
        break_graph(f"{kind.__name__} has a `{name}` of its own", "Dynamo would not call it, so Python does.")


def _built(original: Any, builder: Any, value: Any) -> Any:
    owner = value.__self__ if type(value) is types.MethodType else value
    kind: Any = owner if issubclass(type(owner), type) else type(owner)
    refuse_override(kind, functools.partial, "__call__")
    refuse_override(kind, torch.autograd.Function, "apply")
    return original(builder, value)


def _constructed(original: Any, kind: Any, frame: Any, args: Any, kwargs: Any) -> Any:
    refuse_override(type(kind.value), type, "__call__")  # as for a singleton
    if (args or kwargs) and kind.value.__init__ is collections.OrderedDict.__init__:
        refuse_override(kind.value, collections.OrderedDict, "__setitem__")
    return original(kind, frame, args, kwargs)


def _read(frame: Any, owner: Any, name: str, is_test: bool) -> None:
    if name in ("update", "setdefault") and isinstance(owner, UserDefinedObjectVariable):
        refuse_override(owner.python_type(), collections.OrderedDict, "__setitem__")


@repair(WRONG_RESULT, "test_a_case[a singleton]")
def overridden_methods() -> Patches:
    yield Wrap(VariableBuilder, "_wrap", _built)
    yield Wrap(UserDefinedClassVariable, "call_function", _constructed)
    yield from on_attribute_reads(_read)


@repair(WRONG_RESULT, "test_a_case[an attribute that is an item]")
def shared_dicts() -> Patches:
    """Break at a write that `self.__dict__ = self` shows as both an item and an attribute. Dynamo keeps them apart."""
    aliased: dict[int, Any] = {}  # the variables of such dicts and of their items, by id

    def built(original: Any, builder: Any, value: Any) -> Any:
        variable = original(builder, value)
        if issubclass(type(value), dict) and type(value).__dictoffset__ and vars(value) is value:
            aliased.update({id(each): each for each in (variable, plain_container(variable))})
        return variable

    def written(original: Any, effects: Any, variable: Any, *args: Any, **kwargs: Any) -> Any:
        if id(variable) in aliased or args[:1] == ("__dict__",):
            break_graph("It writes to an object whose `__dict__` is another dict")
        return original(effects, variable, *args, **kwargs)

    yield Wrap(VariableBuilder, "_wrap", built)
    yield Wrap(SideEffects, "mutation", written)
    yield Wrap(SideEffects, "store_attr", written)
