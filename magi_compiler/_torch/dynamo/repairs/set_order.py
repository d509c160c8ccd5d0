"""The order of a set that the traced code builds or changes. Dynamo keeps its members in the order of insertion.

Python's order follows from the hashes, the size of the table and all that the set has held. It is certain only for
small ints, which are sorted. Code that sees any other order is a graph break, unless it is an installed library's and
the members are strings. Python itself orders those anew in each process, and many models loop over a set of names.
"""

import inspect
import operator
import os
import types
import weakref
from typing import Any

from torch._dynamo import polyfills
from torch._dynamo.codegen import PyCodegen
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.symbolic_convert import InstructionTranslator, InstructionTranslatorBase
from torch._dynamo.variables import NestedUserFunctionVariable, SetVariable

from magi_compiler._torch import versions
from magi_compiler._torch.break_sites import is_users, prefers_break
from magi_compiler._torch.dynamo.breaks import Stack, break_graph, current_stack
from magi_compiler._torch.dynamo.dispatchers import OnBuiltin, OnInstruction
from magi_compiler._torch.dynamo.repairs import notes
from magi_compiler._torch.dynamo.repairs.container_writes import plain_container
from magi_compiler._torch.patches import WRONG_RESULT, Patches, Wrap, repair

_BLIND_TO_ORDER = (sorted, set, frozenset, min, max, any, all, len, bool, isinstance, type, id, hash)
_TAKING_ANY_OBJECT = (getattr, setattr, hasattr, super)
_ITERATING_METHODS = ("extend", "join", "fromkeys", "from_iterable", "pop", "__iter__")
_POLYFILLS = os.path.dirname(polyfills.__file__)
_SMALLEST_TABLE = 8
# From torch 2.16 a frozenset's variable is no `SetVariable`, but they share a base.
_AnySetVariable = next((each for each in SetVariable.__mro__ if each.__name__ == "BaseSetVariable"), SetVariable)
_CAUSE = "It depends on the order of a set that it builds or changes", "Python runs it. `sorted` needs no break."

# Where each set was made, or else where a caller's set was first changed.
_sites: weakref.WeakKeyDictionary[Any, tuple[types.CodeType, Stack]] = weakref.WeakKeyDictionary()
_displaced: weakref.WeakSet[Any] = weakref.WeakSet()  # sets in which a member may have taken another's slot


def _is_set(variable: Any) -> bool:
    return issubclass(type(variable), _AnySetVariable) and variable.python_type() in (set, frozenset)


def _is_polyfill(frame: Any) -> bool:
    return frame.f_code.co_filename.startswith(_POLYFILLS)  # type: ignore[no-any-return]


def _has_small_ints(variable: Any) -> bool:
    """Whether a set holds only ints so small that they never collide in its hash table, and so iterate in order."""
    slots = range(max(_SMALLEST_TABLE, 1 << len(variable.items).bit_length()))
    return all(key.vt.is_python_constant() and key.vt.as_python_constant() in slots for key in variable.items)


def _needs_python(variable: Any, code: types.CodeType) -> bool:
    """Whether this code could see another order in the trace than it would in Python."""
    if len(variable.items) < 2 or (variable not in _displaced and _has_small_ints(variable)):
        return False
    if all(key.vt.is_python_constant() and type(key.vt.as_python_constant()) is str for key in variable.items):
        return is_users(code)
    return not versions.is_versioned_file(code.co_filename)


def _iterated(frame: Any, variable: Any) -> None:
    """Put a set's members in Python's order, or break the graph. In a polyfill, that was done at its call."""
    variable = plain_container(variable.unwrap())
    if not _is_set(variable) or _is_polyfill(frame):
        return
    if variable.source is not None and not frame.output.side_effects.is_modified(variable):
        return
    if _needs_python(variable, frame.f_code):
        break_graph(*_CAUSE)
    if all(key.vt.is_python_constant() for key in variable.items):
        keys = {key.vt.as_python_constant(): key for key in variable.items}
        variable.items = {keys[member]: variable.items[keys[member]] for member in set(iter(keys))}


def _called(original: Any, frame: Any, function: Any, args: Any, kwargs: Any) -> Any:
    if notes.is_builtin(callee := function.realize()):
        _builtin_called(frame, callee, notes.method_name(callee), args, kwargs)
    return original(frame, function, args, kwargs)


def _builtin_called(frame: Any, function: Any, method: str | None, args: Any, kwargs: Any) -> None:
    """Handle the sets that a call of a builtin, or of a builtin's `method`, may iterate."""
    if frame.current_instruction.opname == "GET_ITER":  # which has a rule of its own
        return
    if method in _ITERATING_METHODS:
        args = args or [vars(function).get("obj", function)]
    elif method is not None or _is_traced(function) or (_is_blind(function) and "key" not in kwargs):
        return
    for each in args:
        _iterated(frame, each)


def _is_traced(function: Any) -> bool:
    """Whether the callee is a class or an object written in Python, in whose code any use of a set is then seen."""
    value = vars(function).get("value")
    method = value.__init__ if isinstance(value, type) else type(value).__call__  # type: ignore[misc]
    return isinstance(method, types.FunctionType)


def _is_blind(function: Any) -> bool:
    callee = function.as_python_constant() if function.is_python_constant() else None
    return any(callee is each for each in (*_BLIND_TO_ORDER, *_TAKING_ANY_OBJECT))


def _feeds_blind_generator(stack: list[Any]) -> bool:
    """Whether an iterator feeds a generator expression whose order cannot matter, as in `any(... for x in names)`."""
    is_nested = bool(stack) and type(stack[-1]) is NestedUserFunctionVariable
    return (
        is_nested and bool(stack[-1].get_code().co_flags & inspect.CO_GENERATOR) and any(map(_is_blind, stack[-3:-1]))
    )


def _unpacked(frame: Any, instruction: Any) -> None:
    if instruction.opname == "GET_ITER" and _feeds_blind_generator(frame.stack[:-1]):
        return
    for each in frame.stack[-2:] if instruction.opname == "CALL_FUNCTION_EX" else frame.stack[-1:]:
        _iterated(frame, each)


def _extended(original: Any, builtin: Any, frame: Any, args: Any, kwargs: Any) -> Any:
    _iterated(frame, args[-1])
    return original(builtin, frame, args, kwargs)


def _made(original: Any, variable: Any, *args: Any, **kwargs: Any) -> None:
    original(variable, *args, **kwargs)
    if variable.source is None:
        _note_site(variable)


def _note_site(variable: Any) -> None:
    codes = [each.f_code for each in InstructionTranslator.current_tx().output._current_tx if not _is_polyfill(each)]
    if codes and prefers_break(codes[-1]):
        _sites.setdefault(variable, (codes[-1], current_stack()))


def _changed(original: Any, effects: Any, variable: Any) -> Any:
    if _is_set(variable) and (variable.source is not None or not _has_small_ints(variable)):
        _displaced.add(variable)
        if variable.source is not None:
            _note_site(variable)
    return original(effects, variable)


def _handed_on(original: Any, codegen: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
    """Break where a set of uncertain order leaves the graph. Rebuilt by other steps, it could iterate differently."""
    if _is_set(value) and value in _sites and _needs_python(value, _sites[value][0]):
        if value.source is None or not _has_small_ints(value):
            break_graph(*_CAUSE, at=_sites[value][1])
    return original(codegen, value, *args, **kwargs)


@repair(WRONG_RESULT, "test_a_case[a set of large ints]")
def iterated_sets() -> Patches:
    yield OnInstruction(["GET_*ITER", "LIST_EXTEND", "UNPACK_*", "CALL_FUNCTION_EX"], _unpacked)
    yield OnBuiltin([operator.iadd], _extended)
    yield Wrap(InstructionTranslatorBase, "call_function", _called)
    yield Wrap(SideEffects, "mutation", _changed)


@repair(WRONG_RESULT, "test_a_case[a set as the result]")
def returned_sets() -> Patches:
    yield Wrap(_AnySetVariable, "__init__", _made)
    yield Wrap(PyCodegen, "__call__", _handed_on)
