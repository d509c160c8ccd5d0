"""A repair for the attributes of a tensor that an op has handed back, as `p -= step` and `x.contiguous()` do.

Dynamo takes the result for a new tensor, so it loses the `p.grad = None` that follows.
"""

from typing import Any

import torch
from torch._dynamo.variables import TensorVariable

from magi_compiler._torch.dynamo.dispatchers import OnInstruction
from magi_compiler._torch.patches import WRONG_RESULT, Patches, repair


def _attribute_used(frame: Any, instruction: Any) -> None:
    name = instruction.argval
    if instruction.opname != "LOAD_ATTR" or name == "grad" or not hasattr(torch.Tensor, name):
        frame.stack[-1] = _as_input(frame.stack[-1], frame)


def _as_input(variable: Any, frame: Any) -> Any:
    """The variable of the graph's input that is this very tensor, if there is one."""
    if type(variable) is not TensorVariable or variable.source is not None:
        return variable
    inputs = (each for each in frame.output.input_source_to_var.values() if type(each) is TensorVariable)
    return next((each for each in inputs if _fake(each) is _fake(variable)), variable)


def _fake(variable: Any) -> Any:
    return variable.as_proxy().node.meta.get("example_value", variable)


@repair(WRONG_RESULT, "test_a_training_loop_that_updates_the_weights_itself")
def attributes_of_returned_inputs() -> Patches:
    yield OnInstruction(["LOAD_ATTR", "STORE_ATTR", "DELETE_ATTR"], _attribute_used)
