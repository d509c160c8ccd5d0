"""One name for each operator's bytecode instruction, on every release of Python."""

from typing import Any

# From Python 3.11, all binary operators are the instruction BINARY_OP, and its argument says which. `[]` joins in 3.14.
_OPERATORS = {
    0: "BINARY_ADD",
    7: "BINARY_OR",
    13: "INPLACE_ADD",
    18: "INPLACE_MULTIPLY",
    20: "INPLACE_OR",
    26: "BINARY_SUBSCR",
}
_IN_PLACE = range(13, 26)


def name_of(instruction: Any) -> str:
    """The instruction's name in Python 3.10. An operator that is not listed here gives BINARY_OP or INPLACE_OP."""
    if instruction.opname != "BINARY_OP":
        return str(instruction.opname)
    return _OPERATORS.get(instruction.arg, "INPLACE_OP" if instruction.arg in _IN_PLACE else "BINARY_OP")
