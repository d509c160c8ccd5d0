"""Graph breaks where a class changes something that Dynamo imitates, such as how instances are made or called."""

import collections
import functools
import types
from typing import Any

import torch
from torch._dynamo.variables import UserDefinedClassVariable, UserDefinedObjectVariable
from torch._dynamo.variables.builder import VariableBuilder

from magi_compiler._torch import versions
from magi_compiler._torch.dynamo.breaks import break_graph
from magi_compiler._torch.dynamo.dispatchers import on_attribute_reads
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
