"""The operations, such as calls, that are traced again for each layer on an object like a KV cache (`stand_ins.py`).

Each takes any frame, args and kwargs.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch._dynamo.variables import ConstantVariable, UserFunctionVariable

from magi_compiler._torch.dynamo import opcodes

Operation = Callable[[Any, list[Any], dict[str, Any]], Any]
# The instructions among which `for_instruction` chooses.
INSTRUCTIONS = ("IS_OP", "CONTAINS_OP", "*_SUBSCR", "BINARY_OP", "STORE_ATTR", "POP_JUMP*", "TO_BOOL", "UNARY_NOT")


class Instruction(NamedTuple):
    operation: Operation
    operands: int  # on the stack
    has_result: bool = True
    goes_on: bool = False  # whether the instruction still runs, on the result


def load_attribute(name: str, frame: Any, args: Any, kwargs: Any) -> Any:
    frame.push(*args)
    frame._load_attr(name)
    return frame.pop()


def call(function: Any, frame: Any, args: Any, kwargs: Any) -> Any:
    frame.call_function(function, args, kwargs)
    return frame.pop()


def call_first(frame: Any, args: Any, kwargs: Any) -> Any:
    return call(args[0], frame, args[1:], kwargs)


def for_instruction(instruction: Any) -> Instruction | None:
    name = opcodes.name_of(instruction)
    if name == "IS_OP":
        return Instruction(_traced(_is, instruction.arg), 2)
    if name == "CONTAINS_OP":
        return Instruction(_traced(_contains, instruction.arg), 2)
    if name == "BINARY_SUBSCR":
        return Instruction(_traced(_get_item), 2)
    if name == "STORE_SUBSCR":
        return Instruction(_traced(_set_item), 3, has_result=False)
    if name == "STORE_ATTR":
        return Instruction(_traced(_set_attribute, instruction.argval), 2, has_result=False)
    if name.startswith("POP_JUMP") and name.endswith("NONE"):
        return Instruction(_traced(_none_or_true), 1, goes_on=True)
    if name.startswith("POP_JUMP") or name in ("TO_BOOL", "UNARY_NOT"):
        return Instruction(_traced(_truth), 1, goes_on=True)
    return None


def _traced(function: Any, *constants: Any) -> Operation:
    """An operation that has Dynamo inline the function, so that each of our repairs sees the instruction in it."""
    return functools.partial(_trace, function, constants)


def _trace(function: Any, constants: Any, frame: Any, args: Any, kwargs: Any) -> Any:
    operands = [*args, *map(ConstantVariable.create, constants)]
    return frame.inline_user_function_return(UserFunctionVariable(function), operands, {})


def _is(one: Any, other: Any, is_negated: int) -> bool:
    return one is not other if is_negated else one is other


def _contains(item: Any, container: Any, is_negated: int) -> bool:
    return item not in container if is_negated else item in container


def _get_item(container: Any, key: Any) -> Any:
    return container[key]


def _set_item(value: Any, container: Any, key: Any) -> None:
    container[key] = value


def _set_attribute(value: Any, owner: Any, name: str) -> None:
    setattr(owner, name, value)


def _none_or_true(value: Any) -> bool | None:
    return None if value is None else True


def _truth(value: Any) -> bool:
    return True if value else False  # Dynamo can branch on more than it can pass to `bool`
