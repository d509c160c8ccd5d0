"""The integer registers of a plan, with constants folded and equal expressions shared."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import sympy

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
_NEUTRAL = {ADD: 0, MULTIPLY: 1}
_TYPICAL_SIZE = 64


class NotARegister(Exception):
    """Raised for a number that is not 64-bit integer arithmetic on the piece's inputs."""


class Integers:
    """Builds a plan's integer registers, returning their numbers. `typical` has each one's value at middling sizes."""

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

    def polynomial(self, register: int) -> Any:
        """The register as a sympy polynomial, in which inputs and the results of other operators are symbols."""
        op, left, right = self.arithmetic[register]
        if op in (ADD, MULTIPLY):
            return _MEANINGS[op](self.polynomial(left), self.polynomial(right))
        return left if op == CONSTANT else sympy.Symbol(f"n{register}")

    def _register(self, arithmetic: Arithmetic, typical: int) -> int:
        if arithmetic not in self._numbers:
            self._numbers[arithmetic] = len(self.typical)
            self.arithmetic.append(arithmetic)
            self.typical.append(typical)
        return self._numbers[arithmetic]
