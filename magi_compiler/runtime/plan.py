"""A *plan*: the buffers and kernel calls of the Python wrapper that Inductor generated for one graph, as plain data.

The native runner in csrc/runner.cpp follows a plan, and `backends/inductor/printer.py` prints one as Python.

Every size, stride and offset is a register. All registers are computed from the piece's integer inputs before the first
step. A storage is a block of memory or some other Python object, and a value is what a step takes or gives.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

# These are stored, so they cannot come from the runner. It exports its own, and is refused if they differ.
CONSTANT, INPUT, ADD, MULTIPLY, FLOOR_DIVIDE, MODULO, MINIMUM, MAXIMUM = range(8)
NOTHING, INTEGER, WHOLE, VIEW = range(4)
KERNEL, SITE, PYTHON, RETURN, GLUE = range(5)  # the last is a Python step that takes its operands as a piece does


class Arithmetic(NamedTuple):
    """How one register is computed: `op` on the registers `left` and `right`.

    For CONSTANT, `left` is the value itself. For INPUT, it is the input's position.
    """

    op: int
    left: int
    right: int = 0


class Storage(NamedTuple):
    """A block of memory or a Python object. A plan's first storages are the piece's inputs, then its constants."""

    dtype: str | None  # None if it is not known to be a tensor
    bytes: int  # a register
    place: int = -1  # the register of its offset in the arena. It is an object if this, or that offset, is -1
    layout: int = -1  # for a buffer, which the piece must provide: the value that has its sizes and strides
    device: str = "cpu"  # on which a buffer is allocated


class Value(NamedTuple):
    """An operand or result of a step: None, an integer, a storage's own object, or a view of a storage."""

    kind: int
    storage: int
    number: int  # the register of an integer, or of a view's offset in elements
    sizes: Sequence[int] = ()
    strides: Sequence[int] = ()


class Step(NamedTuple):
    """A call of one of Inductor's kernels, of a call site (`kernels/sites/`) or of Python.

    The last step returns its operands. `code` is a format string, in which `{0[2]}` stands for operand 2 and `{1[0]}`
    for result 0. It has the statements of a Python step, or the arguments of a site.
    """

    kind: int
    operands: Sequence[int]  # values
    results: Sequence[int] = ()  # values
    varying: Sequence[int] = ()  # the registers of those sizes of a site's operands that are not constant
    callee: str = ""  # the name of the kernel or the site, or what a Python step calls
    code: str = ""
    keeps: bool = False  # whether an operand may be kept, by the caller or by an op

    @property
    def source(self) -> str:
        """The step as the source of a function `run(*operands)`. A call site's also takes its kernel, as `function`."""
        operands = [f"operand{number}" for number in range(len(self.operands))]
        results = [f"result{number}" for number in range(len(self.results))]
        code = self.code.format(operands, results)
        if self.kind == SITE:
            return f"def run(function, {', '.join(operands)}):\n    return function({code})\n"
        lines = [*code.split("\n"), f"return ({''.join(f'{name}, ' for name in results)})"]
        return f"def run({', '.join(operands)}):\n" + "".join(f"    {line}\n" for line in lines)


class Plan(NamedTuple):
    inputs: int
    constants: Sequence[str]
    integers: Sequence[Arithmetic]
    storages: Sequence[Storage]
    values: Sequence[Value]
    steps: Sequence[Step]
    arena_bytes: int  # a register, or -1 if no arena is needed

    @classmethod
    def from_json(cls, data: Sequence[Any]) -> "Plan":
        plan = cls(*data)
        return plan._replace(
            integers=[Arithmetic(*row) for row in plan.integers],
            storages=[Storage(*row) for row in plan.storages],
            values=[Value(*row) for row in plan.values],
            steps=[Step(*row) for row in plan.steps],
        )
