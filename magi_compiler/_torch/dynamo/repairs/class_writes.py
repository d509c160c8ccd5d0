"""Writes to a class's attributes. Dynamo keeps one pending, and shows it only to code that reads from that very class.

Any other way to the attribute, such as through an instance or a subclass, is a graph break.
"""

from typing import Any

from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.source import AttrSource, GetItemSource, TypeMROSource
from torch._dynamo.variables import ConstantVariable, SuperVariable, UserDefinedClassVariable

from magi_compiler._torch.dynamo.breaks import Stack, break_graph, current_stack
from magi_compiler._torch.dynamo.constants import is_literal
from magi_compiler._torch.dynamo.dispatchers import OnBuiltin, on_attribute_reads
from magi_compiler._torch.dynamo.repairs.overridden import refuse_override
from magi_compiler._torch.patches import MISSING_GUARD, WRONG_RESULT, Patches, Wrap, repair

_CAUSE = "It sets an attribute of a class, and may then read it in another way", "Python sets it first."


class _ClassWrites:
    def __init__(self) -> None:
        self._written: dict[str, tuple[Any, Stack]] = {}  # the class's variable and the line, by the attribute's name

    def stored(self, original: Any, effects: Any, owner: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        if name == "__dict__":
            break_graph("It replaces an object's `__dict__`")
        if issubclass(type(owner), UserDefinedClassVariable):
            refuse_override(type(owner.value), type, "__setattr__")
            if name.startswith("__") and name.endswith("__"):  # operators read these with no instruction to show it
                break_graph(*_CAUSE, at=current_stack())
            if self._written.setdefault(name, (owner, current_stack()))[0].value is not owner.value:
                break_graph(*_CAUSE, at=current_stack())
        return original(effects, owner, name, *args, **kwargs)

    def read(self, frame: Any, owner: Any, name: str, is_test: bool) -> None:
        if name == "__dict__":
            self._read_whole(owner)
        elif name in self._written and (is_test or owner.realize() is not self._written[name][0]):
            break_graph(*_CAUSE, at=self._written[name][1])

    def listed(self, original: Any, builtin: Any, frame: Any, args: Any, kwargs: Any) -> Any:
        for owner in args:
            self._read_whole(owner)
        return original(builtin, frame, args, kwargs)

    def _read_whole(self, owner: Any) -> None:
        for _, site in self._written.values():
            if isinstance(owner, UserDefinedClassVariable):
                break_graph(*_CAUSE, at=site)


def _guard_literal(original: Any, kind: Any, frame: Any, name: str) -> Any:
    """Guard a number or a string that is read from a class. Before torch 2.13, Dynamo bakes it in with no guard."""
    value = original(kind, frame, name)
    if is_literal(value) and value.source is None and kind.source and not name.startswith("__"):
        install_guard(AttrSource(kind.source, name).make_guard(GuardBuilder.CONSTANT_MATCH))
    return value


def _source_through_super(original: Any, proxy: Any, frame: Any, name: str) -> Any:
    """Give a literal that `super()` finds a source, so that it is guarded. It has none if the call made the object."""
    value, source = original(proxy, frame, name)
    if source is None and ConstantVariable.is_literal(value):
        kind: Any = getattr(proxy.objvar, "cls_source", None)
        if kind is None:
            break_graph("It reads a class's attribute through `super()`", "Python reads it.", at=current_stack())
        classes = proxy.objvar.python_type().__mro__
        after = range(classes.index(proxy.typevar.as_python_constant()) + 1, len(classes))
        owner = next(index for index in after if name in vars(classes[index]))
        source = AttrSource(GetItemSource(TypeMROSource(kind), owner), name)
    return value, source


@repair(WRONG_RESULT, "test_a_case[a class's attribute through an instance]")
def writes_to_classes() -> Patches:
    writes = _ClassWrites()
    yield Wrap(SideEffects, "store_attr", writes.stored)
    yield from on_attribute_reads(writes.read)
    yield OnBuiltin([vars, dir], writes.listed)


@repair(MISSING_GUARD, "test_a_class_attribute_that_a_new_object_reads_through_super")
def literals_through_super() -> Patches:
    yield Wrap(SuperVariable, "_resolved_getattr_and_source", _source_through_super)


@repair(MISSING_GUARD, "test_a_case[a class's own attribute]", until=(2, 12))
def literals_of_classes() -> Patches:
    yield Wrap(UserDefinedClassVariable, "var_getattr", _guard_literal)
