"""The state that the steps share while a program's guards are bound to one call."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from magi_compiler.contrast import contrast
from magi_compiler.fingerprint import literals
from magi_compiler.fingerprint.identity import describe
from magi_compiler.guards.checker import Instruction, Op

NOT_IMPORTED = object()  # what a register holds if it is reached through a module that is not imported yet


class Mismatch(Exception):
    """Raised when a guard fails. `progress` counts the steps that passed, so the nearest miss can be reported."""

    def __init__(self, progress: int, reason: str) -> None:
        super().__init__(reason)
        self.progress = progress
        self.reason = reason


def show(value: Any) -> str:
    return literals.try_source(value) or describe(value) or f"a {type(value).__name__}"


class BindContext:
    """The registers of one call while its guards are bound, and the instructions that have been emitted so far.

    `bind` makes one, passes it to the `check` of each step, and returns it for the linker to make a checker from.
    """

    def __init__(
        self, roots: Sequence[Any], name: Callable[[int], str], live: Sequence[Any], dependencies: Mapping[str, str]
    ) -> None:
        """Start with the roots. `name` spells a register for messages; `live` has objects that cannot be stored."""
        self.roots, self.name, self.live, self.dependencies = roots, name, live, dependencies
        self.position = 0  # of the step that is being checked
        self.values = list(roots)
        self.instructions: list[Instruction] = []
        self.objects: dict[int, Any] = {}  # what each identity slot of the program stands for here
        self.referents: list[weakref.ref[Any]] = []  # the objects that are required, but not kept alive
        self.slots: dict[int, int] = {}  # by the id of the object
        self.counted: set[type] = set()  # the classes whose number of members is checked
        self.tensors: dict[int, Any] = {}  # the `TensorMatch` steps so far, by register
        self.not_imported: list[str] = []
        self.resized: Mismatch | None = None  # the first tensor that differs only in its sizes

    def mismatch(self, reason: str) -> Mismatch:
        return Mismatch(self.position, reason)

    def emit(self, op: Op, register: int, operand: Any) -> None:
        self.instructions.append((op, register, operand))

    def emit_call(self, predicate: Callable[..., Any], *registers: int) -> None:
        self.emit(Op.CALL, 0, (predicate, registers))

    def changed(self, register: int, old: Any, new: Any, pattern: str = "{}") -> Mismatch:
        return Mismatch(self.position, f"{pattern.format(self.name(register))}: {contrast(old, new)}")

    def available(self, registers: Sequence[int]) -> bool:
        return all(self.values[register] is not NOT_IMPORTED for register in registers)
