"""Repairs for string formatting in traced code, where Dynamo's text is not Python's.

The text of plain constants is computed during the trace. That of anything else is deferred until after the graph has
run, so a message that is never shown costs nothing. If such a text is used, or its values could have changed by then,
the line that formats it is a graph break.
"""

import enum
import operator
import types
import weakref
from collections import deque
from contextlib import suppress
from typing import Any

import torch
from torch._dynamo.codegen import PyCodegen
from torch._dynamo.exc import ObservedException
from torch._dynamo.symbolic_convert import InstructionTranslator, InstructionTranslatorBase
from torch._dynamo.variables import (
    BuiltinVariable,
    ConstantVariable,
    ConstDictVariable,
    SymNodeVariable,
    TensorVariable,
    UserDefinedObjectVariable,
)
from torch._dynamo.variables.lazy import LazySymNodeFormatString
from torch._dynamo.variables.lists import BaseListVariable
from torch._dynamo.variables.misc import StringFormatVariable

from magi_compiler._torch import fx
from magi_compiler._torch.dynamo import watch
from magi_compiler._torch.dynamo.breaks import Stack, break_graph, current_stack
from magi_compiler._torch.dynamo.constants import is_literal
from magi_compiler._torch.dynamo.dispatchers import OnBuiltin
from magi_compiler._torch.dynamo.method_names import HASHING
from magi_compiler._torch.patches import WRONG_RESULT, Patches, Wrap, repair

_CONVERSIONS = {str: "!s", repr: "!r", ascii: "!a"}
_CONTAINERS = (dict, list, set, frozenset, deque, BaseException)  # Dynamo's constants for these can print otherwise
# For each value whose formatting is deferred: where it was first formatted, and `_state_of` it then.
_put_off: weakref.WeakKeyDictionary[Any, tuple[Stack, Any]] = weakref.WeakKeyDictionary()


def _items(variable: Any) -> list[Any] | None:
    """The variables inside a list, a tuple or a dict, but not inside a subclass that has a text of its own."""
    if not issubclass(type(variable), BaseListVariable | ConstDictVariable | UserDefinedObjectVariable):
        return None
    kind = variable.python_type()
    if kind is dict and isinstance(items := vars(variable).get("items"), dict):
        variable.install_dict_keys_match_guard()
        return [each.realize() for key, value in items.items() for each in (key.vt, value)]
    is_named = issubclass(kind, tuple) and kind.__base__ is tuple and hasattr(kind, "_fields")
    return [each.realize() for each in variable.items] if is_named or kind in (list, tuple, torch.Size) else None


def _is_plain(variable: Any) -> bool:
    variable = variable.realize()
    if is_literal(variable):
        return True
    if not variable.is_python_constant():
        return False
    if (items := _items(variable)) is not None:
        return all(map(_is_plain, items))
    kind = type(variable.as_python_constant())
    is_value = issubclass(kind, enum.Enum | int | float | str) or not isinstance(variable, UserDefinedObjectVariable)
    return is_value and not issubclass(kind, _CONTAINERS)


def _state_of(variable: Any, output: Any, shows_history: bool = True) -> Any:
    """The state that a value's text depends on, to compare later. None if formatting after the graph would be wrong."""
    if isinstance(variable, SymNodeVariable | StringFormatVariable):
        return id(variable)
    if type(variable) is TensorVariable:
        fake = variable.proxy.node.meta[fx.EXAMPLE_VALUE]
        if fake.grad_fn is not None and (shows_history or fake.dim()):  # compiled code has a `grad_fn` of its own
            return None
        return id(variable), watch.count_writes(output.graph, fake)
    if variable.source is not None and variable.mutation_type and output.side_effects.is_modified(variable):
        return None  # the bytecode formats before it replays the side effects
    if (items := _items(variable)) is not None:
        states = [_state_of(each, output) for each in items]
        return None if None in states else states
    return id(variable) if _is_plain(variable) else None


def _state_in_text(text: Any, value: Any, output: Any) -> Any:
    return _state_of(value, output, shows_history="!" in text.format_string)


def _create(original: Any, *given: Any) -> Any:
    template, args, kwargs = given[-3:]  # torch 2.16 passes the frame before them
    if all(map(_is_plain, (*args, *kwargs.values()))):
        return original(*given)
    text = StringFormatVariable(template, list(args), dict(kwargs))
    for value in (each.realize() for each in (*args, *kwargs.values())):
        if value not in _put_off:
            _put_off[value] = current_stack(), _state_in_text(text, value, InstructionTranslator.current_tx().output)
    return text


def _handed_on(original: Any, codegen: Any, text: Any, *args: Any, **kwargs: Any) -> Any:
    if type(text) is StringFormatVariable:
        for value in (each.realize() for each in (*text.sym_args, *text.sym_kwargs.values())):
            site, before = _put_off[value]
            if before is None or before != _state_in_text(text, value, codegen.tx.output):
                break_graph(
                    "It formats an object, or a value that changes afterwards", "Python formats it in time.", at=site
                )
    return original(codegen, text, *args, **kwargs)


def _format(original: Any, builtin: Any, frame: Any, args: Any, kwargs: Any) -> Any:
    """Trace `format(value, spec)` as `str.format`. Dynamo mistakes the value for the template."""
    if len(args) in (1, 2):
        template = ConstantVariable.create("{:" + "".join(each.as_python_constant() for each in args[1:]) + "}")
        builtin, args = BuiltinVariable(str.format), [template, args[0]]
    return original(builtin, frame, args, kwargs)


def _convert(original: Any, builtin: Any, frame: Any, args: Any, kwargs: Any) -> Any:
    """Defer `str`, `repr` and `ascii` where Dynamo has no Python method to trace. It would bake the text in."""
    if len(args) != 1 or kwargs or _is_plain(value := args[0].realize()) or isinstance(value, SymNodeVariable):
        return original(builtin, frame, args, kwargs)
    if isinstance(value, UserDefinedObjectVariable):
        method = getattr(value.python_type(), f"__{builtin.fn.__name__}__", None)
        if isinstance(method, types.FunctionType) and not hasattr(method, "__wrapped__"):  # as a dataclass's has
            return original(builtin, frame, args, kwargs)
    return StringFormatVariable.create("{" + _CONVERSIONS[builtin.fn] + "}", [value], {})


def _interpolate(original: Any, builtin: Any, frame: Any, args: Any, kwargs: Any) -> Any:
    """Break at `%` on an object, unless Dynamo defers it. It would bake in a wrong text, or raise a TypeError."""
    template = args[0].realize()
    if not (is_literal(template) and isinstance(template.value, str | bytes)) or _is_plain(args[-1]):
        return original(builtin, frame, args, kwargs)
    if not args[-1].is_python_constant():
        with suppress(ObservedException):
            return original(builtin, frame, args, kwargs)
    break_graph("It formats an object with `%`")


def _format_field(original: Any, frame: Any, spec: Any, flags: int) -> None:
    value = frame.stack[-1]
    if isinstance(value, SymNodeVariable):  # up to torch 2.13 the field keeps its source, and the number is returned
        frame.stack[-1] = SymNodeVariable(value.proxy, value.sym_num)
    elif not _is_plain(value):  # torch 2.14 would format it now
        converted = frame._convert_value(frame.pop(), flags & 0b11)
        return frame.push(StringFormatVariable.create("{:" + spec.as_python_constant() + "}", [converted], {}))  # type: ignore[no-any-return]
    return original(frame, spec, flags)  # type: ignore[no-any-return]


def _field(original: Any, field: Any) -> Any:
    """Format the dynamic number itself. Dynamo formats its text, so `f"{3:04}"` would be 3000."""
    return field.fmt_var.as_python_constant().format(field.sym_node_var.evaluate_expr())


def _needed_now(*args: Any) -> None:
    """Break where a deferred string is compared or hashed. Dynamo takes it to differ from every other string."""
    break_graph("A text that is formatted from a tensor, an object or a dynamic size is compared, or used as a key")


def _method(original: Any, text: Any, frame: Any, name: str, *args: Any) -> Any:
    """Break at `==` and `!=` on a deferred string, which before torch 2.13 arrive as method calls."""
    return _needed_now() if name in ("__eq__", "__ne__") else original(text, frame, name, *args)


@repair(WRONG_RESULT, "test_an_expression[format(q]")
def format_builtin() -> Patches:
    yield OnBuiltin([format], _format)


@repair(WRONG_RESULT, "test_an_expression[f'{len(x):04}']")
def dynamic_numbers_in_fields() -> Patches:
    yield Wrap(LazySymNodeFormatString, "__repr__", _field)


@repair(WRONG_RESULT, "test_a_case[a copy under %]")
def percent_operator() -> Patches:
    yield OnBuiltin([operator.mod, operator.imod], _interpolate)


@repair(WRONG_RESULT, "test_a_case[the text of]")
def deferred_texts() -> Patches:
    yield OnBuiltin(_CONVERSIONS, _convert)
    yield Wrap(InstructionTranslatorBase, "_format_value", _format_field)
    yield Wrap(StringFormatVariable, "create", _create)
    yield Wrap(PyCodegen, "__call__", _handed_on)


@repair(WRONG_RESULT, "test_an_expression[len({f']")
def hashes_of_texts() -> Patches:
    for name in HASHING:
        yield Wrap(StringFormatVariable, name, _needed_now)


@repair(WRONG_RESULT, "test_an_expression[== '(3, 2)']", until=(2, 12))
def comparisons_of_texts() -> Patches:
    yield Wrap(StringFormatVariable, "call_method", _method)
