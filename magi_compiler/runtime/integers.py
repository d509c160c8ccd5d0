"""The integer registers in which a plan (`plan.py`) computes its sizes, with constant folding and deduplication."""

import ast
import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from magi_compiler.runtime import plan
from magi_compiler.runtime.plan import ADD, CONSTANT, INPUT, MAXIMUM, MULTIPLY, Arithmetic

_MEANINGS: dict[int, Callable[[int, int], int]] = {
    ADD: operator.add,
    MULTIPLY: operator.mul,
    plan.FLOOR_DIVIDE: lambda a, b: a // b if b else 0,
    plan.MODULO: lambda a, b: a % b if b else 0,
    plan.MINIMUM: min,
    MAXIMUM: max,
}
_SOURCES = {  # each operator in Python
    ADD: "{} + {}",
    MULTIPLY: "{} * {}",
    plan.FLOOR_DIVIDE: "{} // {}",
    plan.MODULO: "{} % {}",
    plan.MINIMUM: "min({}, {})",
    MAXIMUM: "max({}, {})",
}
_OPERATORS = {ast.Add: ADD, ast.Mult: MULTIPLY, ast.FloorDiv: plan.FLOOR_DIVIDE, ast.Mod: plan.MODULO}
_EXTREMES = {"min": plan.MINIMUM, "max": MAXIMUM}
_NEUTRAL = {ADD: 0, MULTIPLY: 1}
_TYPICAL_SIZE = 64


class NotARegister(Exception):
    """Raised for a number that is not 64-bit integer arithmetic on the piece's inputs."""


def evaluate(arithmetic: Sequence[Arithmetic], inputs: Sequence[Any]) -> list[int]:
    """Compute the value of every register for a call with these inputs."""
    found: list[int] = []
    for op, left, right in arithmetic:
        if op in (CONSTANT, INPUT):
            found.append(left if op == CONSTANT else inputs[left])
        else:
            found.append(_MEANINGS[op](found[left], found[right]))
    return found


class Expressions:
    """Prints registers as Python. Input 3 is `v3`, and register 7 is `n7`, assigned at its first use."""

    def __init__(self, arithmetic: Sequence[Arithmetic], assignments: list[str]) -> None:
        self._arithmetic, self._assignments, self._assigned = arithmetic, assignments, set[int]()

    def of(self, register: int) -> str:
        op, left, right = self._arithmetic[register]
        if op == CONSTANT:
            return str(left) if left >= 0 else f"({left})"
        if register not in self._assigned:
            self._assigned.add(register)
            source = f"v{left}" if op == INPUT else _SOURCES[op].format(self.of(left), self.of(right))
            self._assignments.append(f"n{register} = {source}")
        return f"n{register}"

    def layout(self, value: plan.Value) -> str:
        """Print a tensor's sizes and strides as two tuples, separated by a comma."""
        return ", ".join(tuple_of(list(map(self.of, each))) for each in (value.sizes, value.strides))


def tuple_of(items: Sequence[str]) -> str:
    return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"


class Integers:
    """Builds a plan's integer arithmetic. Most methods take and return register numbers, not values.

    `typical` has each register's value for a made-up input size, and so the exact value of a constant.
    """

    def __init__(self) -> None:
        self.arithmetic: list[Arithmetic] = []
        self.typical: list[int] = []
        self._numbers: dict[Arithmetic, int] = {}

    def is_constant(self, register: int) -> bool:
        return self.arithmetic[register].op == CONSTANT

    def constant(self, number: int) -> int:
        if not -(2**63) <= number < 2**63:
            raise NotARegister
        return self._register(Arithmetic(CONSTANT, number), number)

    def input(self, position: int) -> int:
        return self._register(Arithmetic(INPUT, position), _TYPICAL_SIZE)

    def apply(self, op: int, left: int, right: int) -> int:
        typical = _MEANINGS[op](self.typical[left], self.typical[right])
        if self.is_constant(left) and self.is_constant(right):
            return self.constant(typical)
        for one, other in ((left, right), (right, left)):
            if self.is_constant(one) and self.typical[one] == _NEUTRAL.get(op):
                return other
            if self.is_constant(one) and (op, self.typical[one]) == (MULTIPLY, 0):
                return one
        if op == MAXIMUM and left == right:
            return left
        return self._register(Arithmetic(op, left, right), typical)

    def difference(self, left: int, right: int) -> int:
        if left == right:
            return self.constant(0)
        return self.apply(ADD, left, self.apply(MULTIPLY, self.constant(-1), right))

    def larger(self, size: int, other: int) -> int:
        """The maximum of two registers that are never negative."""
        return other if self.is_constant(size) and self.typical[size] == 0 else self.apply(MAXIMUM, size, other)

    def fold(self, op: int, registers: Iterable[int]) -> int:
        return functools.reduce(functools.partial(self.apply, op), registers)

    def total(self, registers: Iterable[int]) -> int:
        """The sum of the registers, with the constants added first so that they fold."""
        return self.fold(ADD, [self.constant(0), *sorted(registers, key=self.is_constant, reverse=True)])

    def span(self, sizes: Sequence[int], strides: Sequence[int], item_size: int) -> int:
        """An upper bound on the bytes from a tensor's first element to the end of its last."""
        lasts = [self.apply(ADD, size, self.constant(-1)) for size in sizes]
        reaches = [self.apply(MULTIPLY, last, stride) for last, stride in zip(lasts, strides, strict=True)]
        elements = self.apply(MAXIMUM, self.total([self.constant(1), *reaches]), self.constant(0))
        return self.apply(MULTIPLY, elements, self.constant(item_size))

    def of_expression(self, node: ast.expr, register_of: Callable[[str], int | None]) -> int:
        """Translate a Python expression into registers. `register_of` gives a variable's register, or None."""
        inner = functools.partial(self.of_expression, register_of=register_of)
        match node:
            case ast.Constant(number) if type(number) is int:
                return self.constant(number)
            case ast.Name(name) if (register := register_of(name)) is not None:
                return register
            case ast.UnaryOp(ast.USub(), operand):
                return self.difference(self.constant(0), inner(operand))
            case ast.BinOp(left, ast.Sub(), right):
                return self.difference(inner(left), inner(right))
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return self.apply(_OPERATORS[type(op)], inner(left), inner(right))
            case ast.Call(ast.Name(function), [_, _, *_] as args, []) if function in _EXTREMES:
                return self.fold(_EXTREMES[function], map(inner, args))
        raise NotARegister

    def copy_of(self, arithmetic: Sequence[Arithmetic], register_of_input: Callable[[int], int]) -> list[int]:
        """Copy another plan's arithmetic into this one, and return the new number of each of its registers."""
        copies: list[int] = []
        for op, left, right in arithmetic:
            if op in (CONSTANT, INPUT):
                copies.append(self.constant(left) if op == CONSTANT else register_of_input(left))
            else:
                copies.append(self.apply(op, copies[left], copies[right]))
        return copies

    def _register(self, arithmetic: Arithmetic, typical: int) -> int:
        if arithmetic not in self._numbers:
            self._numbers[arithmetic] = len(self.typical)
            self.arithmetic.append(arithmetic)
            self.typical.append(typical)
        return self._numbers[arithmetic]
