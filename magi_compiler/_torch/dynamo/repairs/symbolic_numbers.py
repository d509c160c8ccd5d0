"""Python's own operations on numbers that change between calls, where Dynamo's answer is not Python's.

Dynamo takes `(size > 1) is True` and `(size > 1) == 1` for false, ignores the digits in `round(size, -1)`, makes a
float of `min(size, 9.0)`, and joins the divisors of `size // 2 // -3`, which is right only for a positive second one.
"""

import operator
from collections.abc import Sequence
from typing import Any

import sympy
from torch._dynamo.variables import BuiltinVariable, ConstantVariable, SymNodeVariable, TensorVariable, VariableTracker
from torch.fx.experimental.symbolic_shapes import guard_or_false
from torch.utils._sympy.functions import FloorDiv, TruncToInt

from magi_compiler._torch import shapes
from magi_compiler._torch.break_sites import prefers_break
from magi_compiler._torch.dynamo.dispatchers import COMPARISONS, IDENTITY_TESTS, OnBuiltin, on_comparisons
from magi_compiler._torch.dynamo.repairs import inexact_numbers
from magi_compiler._torch.dynamo.repairs.equality import has_own_equality
from magi_compiler._torch.patches import SPEED, WRONG_RESULT, Patches, Wrap, repair


def _is_symbolic(variable: Any, *kinds: type) -> bool:
    """Whether the variable is a symbolic number of one of these types. A lazy one is left unread, and unguarded."""
    return type(variable.unwrap()) is SymNodeVariable and variable.python_type() in kinds


def _pinned(frame: Any, variable: Any) -> Any:
    return ConstantVariable.create(variable.evaluate_expr(frame.output))


def _is_number(variable: Any) -> bool:
    return isinstance(variable, SymNodeVariable | ConstantVariable) and variable.python_type() in (bool, int, float)


def _comparable(frame: Any, pair: Sequence[Any]) -> list[Any]:
    """Pin a symbolic bool that is compared with a number, or a symbol compared with an object that has `__eq__`.

    Dynamo would not call that `__eq__`. `(size > 1) is None` needs no guard, and gets none.
    """
    if any(_is_symbolic(each, bool) for each in pair) and all(map(_is_number, pair)):
        return [_pinned(frame, each) if _is_symbolic(each, bool) else each for each in pair]
    if any(_is_symbolic(each, int, float) for each in pair) and any(map(has_own_equality, pair)):
        return [_pinned(frame, each) if _is_symbolic(each, int, float) else each for each in pair]
    return list(pair)


def _floor_divide(original: Any, builtin: Any, frame: Any, args: Any, kwargs: Any) -> Any:
    if len(args) == 2 and _is_symbolic(args[0], int) and isinstance(args[0].sym_num.node.expr, FloorDiv):
        if _is_number(divisor := args[1]):
            if guard_or_false((divisor.sym_num if isinstance(divisor, SymNodeVariable) else divisor.value) < 0):
                args = [BuiltinVariable(operator.neg).call_function(frame, [each], {}) for each in args]
    return original(builtin, frame, args, kwargs)


def _round(original: Any, builtin: Any, frame: Any, args: Any, kwargs: Any) -> Any:
    if len(args) + len(kwargs) == 2 and args and _is_symbolic(args[0].realize(), int):
        args = [_pinned(frame, args[0]), *args[1:]]
    return original(builtin, frame, args, kwargs)


def _choose(original: Any, builtin: Any, frame: Any, args: Any, kwargs: Any) -> Any:
    """Trace `min` or `max` of mixed number types by guarded comparisons, so that the result has the winner's type."""
    if kwargs or not args or (len(args) == 1 and isinstance(args[0], TensorVariable)):
        return original(builtin, frame, args, kwargs)
    if len(args) == 1:
        args = [VariableTracker.build(frame, list).call_function(frame, [args[0]], {})]
    candidates = [each.realize() for each in (args[0].items if len(args) == 1 else args)]
    symbols = [each.sym_num for each in candidates if isinstance(each, SymNodeVariable)]
    if symbols and all(map(_is_number, candidates)) and len({each.python_type() for each in candidates}) > 1:
        if prefers_break(frame.f_code) or not shapes.depends_on_data(symbols):
            best, beats = candidates[0], BuiltinVariable(operator.lt if builtin.fn is min else operator.gt)
            for each in candidates[1:]:
                wins = beats.call_function(frame, [each, best], {})
                if (_pinned(frame, wins) if isinstance(wins, SymNodeVariable) else wins).as_python_constant():
                    best = each
            return best
    result = original(builtin, frame, args, kwargs)
    inexact_numbers.note_choice(frame, candidates, result)
    return result


def _class_of(original: Any, number: Any, frame: Any, name: str) -> Any:
    is_class = name == "__class__" and _is_number(number)
    return BuiltinVariable(number.python_type()) if is_class else original(number, frame, name)


@repair(WRONG_RESULT, "test_an_expression[(len(x) > 3) is True]")
def comparisons() -> Patches:
    yield from on_comparisons((*COMPARISONS, *IDENTITY_TESTS), _comparable)


@repair(WRONG_RESULT, "test_a_case[the least of two types]")
def min_and_max() -> Patches:
    yield OnBuiltin([min, max], _choose)


@repair(WRONG_RESULT, "test_an_expression[// -2]")
def negative_divisors() -> Patches:
    yield OnBuiltin([operator.floordiv, operator.ifloordiv], _floor_divide)


@repair(WRONG_RESULT, "test_an_expression[round(]")
def rounded_ints() -> Patches:
    yield OnBuiltin([round], _round)


@repair(WRONG_RESULT, "test_an_expression[__class__]", until=(2, 13))
def classes_of_numbers() -> Patches:
    yield Wrap(SymNodeVariable, "var_getattr", _class_of)
    yield Wrap(ConstantVariable, "var_getattr", _class_of)


@repair(SPEED, "test_pieces_take_a_size_from_long_float_arithmetic_as_a_plain_symbol", since=(2, 15), until=(2, 15))
def truncated_zero() -> Patches:
    """Make `int(0.0)` an integer. Torch leaves it a float, and then fails to bound `int(size * scale) / 16`."""
    yield Wrap(TruncToInt, "eval", lambda original, number: sympy.Integer(0) if number.is_zero else original(number))
