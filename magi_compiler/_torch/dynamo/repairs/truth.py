"""Branching on an object whose `__len__` or `__bool__` is built in, such as an instance of a subclass of dict.

Torch 2.11 takes every such object for true, even an empty one.
"""

import types
from typing import Any

from torch._dynamo.variables import UserDefinedObjectVariable

from magi_compiler._torch.dynamo.breaks import break_graph
from magi_compiler._torch.dynamo.dispatchers import OnInstruction
from magi_compiler._torch.patches import WRONG_RESULT, Patches, repair


def _built_in_test(kind: type) -> str | None:
    """The name of the method that decides an instance's truth. None if there is none, or Dynamo can trace it."""
    for name in ("__bool__", "__len__"):
        if (method := next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)) is not None:
            return None if isinstance(method, types.FunctionType) else name
    return None


def _branch(frame: Any, instruction: Any) -> None:
    if isinstance(tested := frame.stack[-1], UserDefinedObjectVariable):
        method = _built_in_test(tested.python_type())
        if method == "__len__" and instruction.opname.startswith("POP_"):  # `and` and `or` need the object afterwards
            frame.stack[-1] = tested.call_method(frame, method, [], {})
        elif method is not None:
            break_graph(f"This torch cannot trace the truth of a {tested.python_type().__name__}")


@repair(WRONG_RESULT, "test_an_empty_instance_of_a_subclass_is_false", until=(2, 11))
def empty_subclasses() -> Patches:
    yield OnInstruction(["*IF_TRUE*", "*IF_FALSE*"], _branch)
