"""A plan: Inductor's generated `call` as plain data, which the native runner in csrc/runner.cpp follows.

Every size, stride and offset is a register. All registers are computed from the piece's integer inputs before the first
step. A storage is a block of memory or some other Python object, and a value is what a step takes or gives.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

# csrc/runner.cpp has the same numbers.
CONSTANT, INPUT, ADD, MULTIPLY, FLOOR_DIVIDE, MODULO, MINIMUM, MAXIMUM = range(8)
NOTHING, INTEGER, WHOLE, VIEW = range(4)
KERNEL, SITE, PYTHON, RETURN = range(4)


class Unplannable(Exception):
    """The generated code does something that a plan cannot express, so it runs as Python."""


class Arithmetic(NamedTuple):
    """How one register is computed. `left` is the number of a CONSTANT or the position of an INPUT."""

    op: int
    left: int
    right: int = 0


class Storage(NamedTuple):
    """A block of memory or a Python object. A plan's first storages are the piece's inputs, then its constants."""

    dtype: str | None  # None if it is not known to be a tensor
    bytes: int  # a register
    place: int = -1  # the register of its offset in the arena, or -1 if it is an object
    is_addressed: bool = False  # whether native code needs its address


class Value(NamedTuple):
    """An operand or result of a step: None, an integer, a storage's own object, or a view of a storage."""

    kind: int
    storage: int
    number: int  # the register of an integer, or of a view's offset in elements
    sizes: Sequence[int] = ()
    strides: Sequence[int] = ()


class Step(NamedTuple):
    """A call of one of Inductor's kernels, of a call site or of Python. The last step returns its operands.

    `source` defines a function `run`, which takes the operands. For a site, it first takes the function to call.
    """

    kind: int
    operands: Sequence[int]  # values
    results: Sequence[int] = ()  # values
    allocates: Sequence[int] = ()  # the values that are made as tensors before it
    frees: Sequence[int] = ()  # the storages that no later step uses
    varying: Sequence[int] = ()  # the registers of those sizes of a site's operands that are not constant
    callee: str = ""  # the name of the kernel or the site
    source: str = ""


class Plan(NamedTuple):
    inputs: int
    constants: Sequence[str]
    integers: Sequence[Arithmetic]
    storages: Sequence[Storage]
    values: Sequence[Value]
    steps: Sequence[Step]
    arena_bytes: int  # a register, or -1 if no arena is needed
    work: int  # the register of how many bytes native code reads and writes, roughly

    @classmethod
    def from_json(cls, data: Sequence[Any]) -> "Plan":
        plan = cls(*data)
        return plan._replace(
            integers=[Arithmetic(*row) for row in plan.integers],
            storages=[Storage(*row) for row in plan.storages],
            values=[Value(*row) for row in plan.values],
            steps=[Step(*row) for row in plan.steps],
        )
