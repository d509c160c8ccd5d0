"""The instruction set for checking guards on each call, and the checker in Python that runs it.

An instruction is (op, register, operand). The called function and its arguments (the *roots*) fill the first registers,
and each load fills the next one.
"""

import enum
import functools
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

from magi_compiler.fingerprint.literals import same_value

# What a load raises when the thing that it looks for has gone. ValueError is an empty closure cell.
ABSENCE = (AttributeError, LookupError, TypeError, ValueError)


class Op(str, enum.Enum):
    """What an instruction does. csrc/dispatcher.c implements each one too, and finds it by name."""

    CONST = "CONST"
    ATTR = "ATTR"
    ITEM = "ITEM"
    APPLY = "APPLY"
    IS = "IS"
    TYPE_IS = "TYPE_IS"
    SAME_VALUE = "SAME_VALUE"
    LENGTH = "LENGTH"
    CONTAINS = "CONTAINS"
    LACKS = "LACKS"
    HAS_ATTR = "HAS_ATTR"
    LACKS_ATTR = "LACKS_ATTR"
    SAME_AS = "SAME_AS"  # the operand is another register
    PROBE = "PROBE"  # the operand is (function, the value that it must return)
    CALL = "CALL"  # the operand is (predicate, the registers to pass it)
    ITEM_AT = "ITEM_AT"  # a load, whose operand is the register that holds the key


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
