"""Graph breaks where a class changes something that Dynamo imitates, such as how instances are made or called."""

import collections
import functools
import itertools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import SuperVariable, TensorVariable, UserDefinedClassVariable, UserDefinedObjectVariable
from torch._dynamo.variables.builder import VariableBuilder

from magi_compiler._torch import versions
from magi_compiler._torch.dynamo import opcodes
from magi_compiler._torch.dynamo.breaks import break_graph
from magi_compiler._torch.dynamo.dispatchers import OnInstruction, on_attribute_reads
from magi_compiler._torch.dynamo.repairs.notes import method_name
from magi_compiler._torch.patches import WRONG_RESULT, Patches, Wrap, renamed, repair

# The methods of an OrderedDict that store each item through `__setitem__`.
_STORING = ("__init__", "update", "setdefault", "copy", "fromkeys", "__or__", "__ror__", "__ior__")
_DESCRIPTORS = (property, staticmethod, classmethod)
_SET_ATTRIBUTE = renamed(UserDefinedObjectVariable, "method_setattr_standard", "tp_setattro_impl")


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
    return original(kind, frame, args, kwargs)


def _class_behind(variable: Any) -> type:
    """The class whose members a variable has, be it an instance, a class or a `super()`. Otherwise `object`."""
    if hasattr(type(variable), "behind"):  # a `StandIn` of layer reuse, which counts any other look as a use
        return _class_behind(variable.behind())
    if isinstance(variable, SuperVariable):
        return _class_behind(variable.objvar)
    if isinstance(variable, UserDefinedClassVariable):
        return variable.value
    return variable.python_type() if isinstance(variable, UserDefinedObjectVariable | TensorVariable) else object


def _items_stored(original: Any, frame: Any, function: Any, args: Any, kwargs: Any) -> Any:
    if (name := method_name(function.realize())) in _STORING:
        owner = vars(function.realize()).get("obj")
        is_bound = _class_behind(owner) not in (object, collections.OrderedDict)
        operands = [owner, *args] if is_bound else args
        is_traced = isinstance(owner, SuperVariable) and _is_in_python(owner, frame, name)
        if operands and not is_traced and (name != "__init__" or operands[1:] or kwargs):
            refuse_override(_class_behind(operands[0]), collections.OrderedDict, "__setitem__")
    return original(frame, function, args, kwargs)


def _is_in_python(parent: Any, frame: Any, name: str | None) -> bool:
    return type(parent._resolved_getattr_and_source(frame, name)[0]) is types.FunctionType


def _merged(frame: Any, step: Any) -> None:
    if opcodes.name_of(step) in ("BINARY_OR", "INPLACE_OR"):
        for operand in frame.stack[-2:]:
            if isinstance(operand, UserDefinedObjectVariable):
                refuse_override(operand.python_type(), collections.OrderedDict, "__setitem__")


class _Descriptors:
    """Breaks at a member whose class overrides how a `property`, `staticmethod` or `classmethod` is got or set."""

    def __init__(self) -> None:
        self._members: dict[int, tuple[type, list[tuple[str, type]]]] = {}  # by the id of the class, which is kept

    def _refuse(self, kind: type, is_used: Callable[[str], bool], *methods: str) -> None:
        if id(kind) not in self._members:
            members = ((name, type(each)) for base in kind.__mro__ for name, each in vars(base).items())
            self._members[id(kind)] = kind, [each for each in members if _is_derived_descriptor(each[1])]
        for (name, descriptor), method in itertools.product(self._members[id(kind)][1], methods):
            if is_used(name):
                refuse_override(descriptor, object, method)

    def made(self, original: Any, variable: Any, value: Any, *args: Any, **kwargs: Any) -> None:
        """Check the methods that are called with no instruction to read them."""
        self._refuse(type(value), lambda name: name == "forward" or name.startswith("__"), "__get__")
        original(variable, value, *args, **kwargs)

    def read(self, frame: Any, owner: Any, name: str, is_test: bool) -> None:
        self._refuse(_class_behind(owner), lambda each: each == name, "__get__")

    def written(self, original: Any, owner: Any, frame: Any, name: Any, *args: Any, **kwargs: Any) -> Any:
        if name.is_python_constant():
            self._refuse(owner.python_type(), lambda each: each == name.as_python_constant(), "__set__", "__delete__")
        return original(owner, frame, name, *args, **kwargs)


def _is_derived_descriptor(kind: type) -> bool:
    return kind not in _DESCRIPTORS and issubclass(kind, _DESCRIPTORS)


@repair(WRONG_RESULT, "test_a_case[a singleton]")
def overridden_methods() -> Patches:
    yield Wrap(VariableBuilder, "_wrap", _built)
    yield Wrap(UserDefinedClassVariable, "call_function", _constructed)


@repair(WRONG_RESULT, "test_a_case[items given to an OrderedDict]")
def subclasses_of_ordered_dict() -> Patches:
    yield Wrap(InstructionTranslatorBase, "call_function", _items_stored)
    yield OnInstruction(["BINARY_OP", "BINARY_OR", "INPLACE_OR"], _merged)


@repair(WRONG_RESULT, "test_a_case[a subclass of property]")
def subclasses_of_descriptors() -> Patches:
    descriptors = _Descriptors()
    yield Wrap(UserDefinedObjectVariable, "__init__", descriptors.made)
    yield Wrap(UserDefinedObjectVariable, _SET_ATTRIBUTE, descriptors.written)
    yield from on_attribute_reads(descriptors.read)
