"""A program's guards, as data."""

from collections.abc import Sequence
from typing import Any, NamedTuple

GuardStep = list[Any]  # [kind, register, operand]


class Guards(NamedTuple):
    roots: list[str]  # the target's function, then its parameters: the first registers
    steps: list[GuardStep]
    weights: list[int]  # the registers of the weights, which the checker hands to the bytecode
    live: Sequence[Any] = ()  # objects that tie the guards and the bytecode to this process

    def to_json(self) -> list[Any]:
        return [self.roots, self.steps, self.weights]

    @classmethod
    def from_json(cls, data: Any) -> "Guards":
        """Raises TypeError, ValueError or KeyError for data of another form."""
        roots, steps, weights = data
        return cls(
            list(map(str, roots)), [[kind, register, operand] for kind, register, operand in steps], list(weights)
        )
