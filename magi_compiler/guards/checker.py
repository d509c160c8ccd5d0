"""The instructions that guards are bound to, and the Python checker that runs them.

An instruction is (op, register, operand). The roots fill the first registers, and each load fills the next one.
"""

import enum
import functools
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

from magi_compiler.fingerprint.literals import same_value

# What a load raises when the thing that it looks for has gone. ValueError is an empty closure cell.
ABSENCE = (AttributeError, LookupError, TypeError, ValueError)


class Op(enum.IntEnum):
    """What an instruction does. csrc/dispatcher.c has the same numbers, so a new one goes in both."""

    CONST = 0
    ATTR = 1
    ITEM = 2
    APPLY = 3
    IS = 4
    TYPE_IS = 5
    SAME_VALUE = 6
    LENGTH = 7
    CONTAINS = 8
    LACKS = 9
    HAS_ATTR = 10
    LACKS_ATTR = 11
    SAME_AS = 12  # the operand is another register
    PROBE = 13  # the operand is (function, the value that it must return)
    CALL = 14  # the operand is (predicate, the registers to pass it)
    ITEM_AT = 15  # a load, whose operand is the register that holds the key


Instruction = tuple[Op, int, Any]
Checker = Callable[..., tuple[Any, ...] | None]  # takes the roots; gives the weights if every check holds, else None

LOADS = {
    Op.CONST: "{c}",
    Op.ATTR: "getattr({v}, {c})",
    Op.ITEM: "{v}[{c}]",
    Op.APPLY: "{c}({v})",
    Op.ITEM_AT: "{v}[{c}]",
}
_FAILURES = {
    Op.IS: "{v} is not {c}",
    Op.TYPE_IS: "type({v}) is not {c}",
    Op.SAME_VALUE: "{v} is not {c} and not same_value({v}, {c})",
    Op.LENGTH: "len({v}) != {c}",
    Op.CONTAINS: "{c} not in {v}",
    Op.LACKS: "{c} in {v}",
    Op.HAS_ATTR: "not hasattr({v}, {c})",
    Op.LACKS_ATTR: "hasattr({v}, {c})",
    Op.PROBE: "{c}[0]() != {c}[1]",
}


def python_checker(instructions: Sequence[Instruction], roots: int, weights: Sequence[int]) -> Checker:
    scope: dict[str, Any] = {"ABSENCE": ABSENCE, "same_value": same_value}
    lines = []
    registers = roots
    for index, (op, register, operand) in enumerate(instructions):
        value, constant = f"r{register}", f"r{operand}" if op is Op.ITEM_AT else f"c{index}"
        scope[f"c{index}"] = operand[0] if op is Op.CALL else operand
        if op in LOADS:
            lines.append(f"r{registers} = {LOADS[op].format(v=value, c=constant)}")
            registers += 1
        elif op is Op.SAME_AS:
            lines.append(f"if {value} is not r{operand}: return None")
        elif op is Op.CALL:
            lines.append(f"if not {constant}({', '.join(f'r{each}' for each in operand[1])}): return None")
        else:
            lines.append(f"if {_FAILURES[op].format(v=value, c=constant)}: return None")
    parameters = ", ".join(f"r{each}" for each in range(roots))
    body = "\n  ".join([*lines, f"return ({''.join(f'r{each}, ' for each in weights)})"])
    exec(compiled(f"def check({parameters}):\n try:\n  {body}\n except ABSENCE:\n  return None", "guards"), scope)
    return scope.pop("check")  # type: ignore[no-any-return]


@functools.lru_cache(maxsize=64)
def compiled(source: str, what: str) -> CodeType:
    return compile(source, f"<magi_compiler {what}>", "exec")
