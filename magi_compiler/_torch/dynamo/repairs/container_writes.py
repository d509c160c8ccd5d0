"""Repairs for writes to a caller's container that Dynamo loses or gets wrong, and for copies of containers."""

import collections
import copyreg
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch._dynamo import source
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import ConstantVariable, ListVariable, UserFunctionVariable
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.lists import DequeVariable

from magi_compiler._torch.dynamo import opcodes
from magi_compiler._torch.dynamo.breaks import break_graph
from magi_compiler._torch.dynamo.dispatchers import OnInstruction
from magi_compiler._torch.dynamo.repairs.overridden import refuse_override
from magi_compiler._torch.names import name_in
from magi_compiler._torch.patches import WRONG_RESULT, Patches, Wrap, repair
from magi_compiler._torch.undo import assigned

# The attributes in which a container subclass's variable holds the plain container's, across releases of torch.
_INNER = ("_base_vt", "_dict_vt", "_set_vt", "_list_vt")
_REDUCE = name_in("torch._dynamo.polyfills.copy", "reduce_ex_user_defined_object", since=(2, 12))


def plain_container(variable: Any) -> Any:
    return next((vars(variable)[name] for name in _INNER if vars(variable).get(name) is not None), variable)


def _without_deque_subclasses(original: Any, builder: Any, value: Any) -> Any:
    if issubclass(type(value), collections.deque) and type(value) is not collections.deque:
        break_graph("It uses a subclass of deque")
    return original(builder, value)


def _is_its_own_dict(value: Any) -> bool:
    """Whether `self.__dict__ = self` has made a dict's items its attributes. Dynamo keeps the two apart."""
    return issubclass(type(value), dict) and type(value).__dictoffset__ != 0 and vars(value) is value


def _writes_refused(is_refused: Callable[[Any], bool], what: str) -> Patches:
    """Break at a write to the items or attributes of a caller's container of this kind."""
    refused: dict[int, Any] = {}  # the variables, by their id

    def built(original: Any, builder: Any, value: Any) -> Any:
        variable = original(builder, value)
        if is_refused(value):
            refused.update({id(each): each for each in (variable, plain_container(variable))})
        return variable

    def written(original: Any, effects: Any, variable: Any, *args: Any, **kwargs: Any) -> Any:
        if id(variable) in refused:
            break_graph(f"It writes to a {what}")
        return original(effects, variable, *args, **kwargs)

    yield Wrap(VariableBuilder, "_wrap", built)
    yield Wrap(SideEffects, "mutation", written)
    yield Wrap(SideEffects, "store_attr", written)


def _built_with_maxlen(original: Any, builder: Any, value: Any) -> Any:
    """Give an input deque its `maxlen`, which Dynamo ignores."""
    if isinstance(variable := original(builder, value), DequeVariable):
        install_guard(source.AttrSource(builder.source, "maxlen").make_guard(GuardBuilder.EQUALS_MATCH))
        variable.maxlen = ConstantVariable.create(value.maxlen)
    return variable


def _copied_with_maxlen(original: Any, variable: Any, frame: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    result = original(variable, frame, name, *args, **kwargs)
    if name == "copy":
        result.maxlen = variable.maxlen
    return result


def _replayed(original: Any, effects: Any, *args: Any, **kwargs: Any) -> Any:
    """Make Dynamo write back a bounded deque, and the whole of a dict or set that was reordered or lost items.

    It refuses to refill a deque that has a `maxlen`, though the items fit. Of a dict or a set it replays only the new
    values unless told otherwise, and so misses `move_to_end` and `-=`.
    """
    with ExitStack() as stack:
        for variable in (plain_container(each) for each in effects._get_modified_vars() if each.source is not None):
            if isinstance(variable, DequeVariable):
                stack.enter_context(assigned(variable, "maxlen", ConstantVariable.create(None)))
            elif "original_items" in vars(variable) and not _has_only_grown(variable):
                variable.should_reconstruct_all = True
        return original(effects, *args, **kwargs)


def _has_only_grown(variable: Any) -> bool:
    before, now = (list(map(_key, keys)) for keys in (variable.original_items, variable.items))
    return len(before) <= len(now) and all(old is new for old, new in zip(before, now, strict=False))


def _key(key: Any) -> Any:
    return vars(key).get("vt", key).realize()


def _in_place_operator(frame: Any, step: Any) -> None:
    """Break at an in-place operator on a subclass of list or set, for which Dynamo makes a new object."""
    if opcodes.name_of(step).startswith("INPLACE_"):
        _refuse_subclass(frame.stack[-2].realize())


def _other_operator(frame: Any, step: Any) -> None:
    """Break at `+` and comparisons of such a subclass, and at `*=` on any list, which older releases get wrong too."""
    name = opcodes.name_of(step)
    if name in ("BINARY_ADD", "COMPARE_OP"):
        _refuse_subclass(frame.stack[-2].realize())
    elif name == "INPLACE_MULTIPLY" and isinstance(owner := frame.stack[-2].realize(), ListVariable):
        if owner.source is not None:
            break_graph("It repeats a list in place")


def _refuse_subclass(owner: Any) -> None:
    if plain_container(owner) is not owner and issubclass(owner.python_type(), list | set):
        break_graph("It uses an operator on a subclass of list or set")


def _copy_items_too(original: Any, frame: Any, function: Any, args: Any, *rest: Any, **options: Any) -> Any:
    """Add the items to Dynamo's `__reduce_ex__`, without which a copy of a dict or list subclass would be empty."""
    if getattr(getattr(function, "fn", None), "__name__", None) == _REDUCE:
        refuse_override(kind := args[0].python_type(), object, "__getstate__")
        if issubclass(kind, dict | list):
            function = UserFunctionVariable(_reduce_with_items)  # type: ignore[arg-type]
    return original(frame, function, args, *rest, **options)


def _reduce_with_items(instance: Any, protocol: int) -> tuple[Any, ...]:
    items = (None, iter(instance.items())) if isinstance(instance, dict) else (iter(instance), None)
    return (copyreg.__newobj__, (type(instance),), instance.__dict__ or None, *items)  # type: ignore[attr-defined]


@repair(WRONG_RESULT, "test_a_statement[c.rotate(1)]", since=(2, 14))
def subclasses_of_deque() -> Patches:
    yield Wrap(VariableBuilder, "_wrap", _without_deque_subclasses)


@repair(WRONG_RESULT, "test_a_statement[c.add(4)]", until=(2, 15))
def subclasses_of_set() -> Patches:
    yield from _writes_refused(lambda value: issubclass(type(value), set) and type(value) is not set, "subclass of set")


@repair(WRONG_RESULT, "test_a_case[an attribute that is an item]")
def items_as_attributes() -> Patches:
    yield from _writes_refused(_is_its_own_dict, "dict that is its own `__dict__`")


@repair(WRONG_RESULT, "test_a_statement[r = c.copy()]", until=(2, 15))
def bounded_deques() -> Patches:
    yield Wrap(VariableBuilder, "_wrap", _built_with_maxlen)
    yield Wrap(DequeVariable, "call_method", _copied_with_maxlen)


@repair(WRONG_RESULT, "test_a_statement[c -= {1}]", until=(2, 15))
def replayed_writes() -> Patches:
    yield Wrap(SideEffects, "codegen_update_mutated", _replayed)


@repair(WRONG_RESULT, "test_a_statement", until=(2, 15))
def in_place_operators() -> Patches:
    yield OnInstruction(["BINARY_OP", "INPLACE_*"], _in_place_operator)


@repair(WRONG_RESULT, "test_a_statement[c *= 2]", until=(2, 12))
def other_operators() -> Patches:
    yield OnInstruction(["BINARY_OP", "BINARY_ADD", "INPLACE_MULTIPLY", "COMPARE_OP"], _other_operator)


@repair(WRONG_RESULT, "test_a_dict_that_is_seen_whole_is_guarded_whole[Registry-<lambda>7]", since=(2, 12))
def copies_of_subclasses() -> Patches:
    yield Wrap(InstructionTranslatorBase, "inline_user_function_return", _copy_items_too)
