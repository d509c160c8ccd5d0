"""Repairs for writes to a caller's container that Dynamo loses or gets wrong.

Each can go when tests/_torch/test_container_writes.py passes without it on the oldest torch that is supported.
"""

import collections
import functools
from contextlib import ExitStack
from typing import Any

from torch._dynamo import source
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.variables import ConstantVariable, ListVariable
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.lists import DequeVariable

from magi_compiler._torch import versions
from magi_compiler._torch.dynamo.breaks import break_graph
from magi_compiler._torch.dynamo.dispatchers import OnInstruction
from magi_compiler._torch.patches import replaced

# The attributes in which a container subclass's variable holds the plain container's, across releases of torch.
_INNER = ("_base_vt", "_dict_vt", "_set_vt", "_list_vt")
_FIRST_IN_PLACE, _IN_PLACE_MULTIPLY, _SUBSCRIPT = 13, 18, 26  # arguments of BINARY_OP
_OPERATORS = ("BINARY_OP", "BINARY_ADD", "INPLACE_*", "COMPARE_OP")


def plain_container(variable: Any) -> Any:
    return next((vars(variable)[name] for name in _INNER if vars(variable).get(name) is not None), variable)


def _without_deque_subclasses(original: Any, builder: Any, value: Any) -> Any:
    if issubclass(type(value), collections.deque) and type(value) is not collections.deque:
        break_graph("It uses a subclass of deque")
    return original(builder, value)


class _Writes:
    def __init__(self) -> None:
        self._set_subclasses: dict[int, Any] = {}  # by the id of the plain variable

    def built(self, original: Any, builder: Any, value: Any) -> Any:
        """Give an input deque its `maxlen`, which Dynamo ignores, and note subclasses of set."""
        variable = original(builder, value)
        if isinstance(variable, DequeVariable):
            install_guard(source.AttrSource(builder.source, "maxlen").make_guard(GuardBuilder.EQUALS_MATCH))
            variable.maxlen = ConstantVariable.create(value.maxlen)
        elif issubclass(type(value), set) and type(value) is not set:
            self._set_subclasses[id(plain_container(variable))] = variable
        return variable

    def written(self, original: Any, effects: Any, variable: Any) -> Any:
        if id(variable) in self._set_subclasses:
            break_graph("It writes to a subclass of set")
        return original(effects, variable)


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
                stack.enter_context(replaced(variable, "maxlen", ConstantVariable.create(None)))
            elif "original_items" in vars(variable) and not _has_only_grown(variable):
                variable.should_reconstruct_all = True
        return original(effects, *args, **kwargs)


def _has_only_grown(variable: Any) -> bool:
    before, now = (list(map(_key, keys)) for keys in (variable.original_items, variable.items))
    return len(before) <= len(now) and all(old is new for old, new in zip(before, now, strict=False))


def _key(key: Any) -> Any:
    return vars(key).get("vt", key).realize()


def _operator(is_old: bool, frame: Any, step: Any) -> None:
    """Break at an in-place operator on a subclass of list or set, for which Dynamo makes a new object.

    Before torch 2.13 it also does so for `*=` on any list, and gets a subclass's other operators wrong.
    """
    number = step.arg if step.opname == "BINARY_OP" else -1
    is_in_place = step.opname.startswith("INPLACE_") or _FIRST_IN_PLACE <= number < _SUBSCRIPT
    if is_in_place or (is_old and (step.opname in ("BINARY_ADD", "COMPARE_OP") or number == 0)):
        owner = frame.stack[-2].realize()
        is_repeated = step.opname == "INPLACE_MULTIPLY" or number == _IN_PLACE_MULTIPLY
        if plain_container(owner) is not owner and issubclass(owner.python_type(), list | set):
            break_graph("It uses an operator on a subclass of list or set")
        if is_old and is_repeated and isinstance(owner, ListVariable) and owner.source is not None:
            break_graph("It repeats a list in place")


def repairs() -> list[Any]:
    writes = _Writes()
    until_2_14: list[Any] = [
        (VariableBuilder, "_wrap", writes.built),
        (SideEffects, "mutation", writes.written),
        (SideEffects, "codegen_update_mutated", _replayed),
        (DequeVariable, "call_method", _copied_with_maxlen),
        OnInstruction(_OPERATORS, functools.partial(_operator, versions.release() < (2, 13))),
    ]
    return [(VariableBuilder, "_wrap", _without_deque_subclasses), *until_2_14 * (versions.release() <= (2, 14))]
