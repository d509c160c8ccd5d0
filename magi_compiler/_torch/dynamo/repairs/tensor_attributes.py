"""A repair for the attributes and the `id` of a tensor that an op hands back, as `p -= step` and `x.contiguous()` do.

Dynamo takes the result for a new tensor, so it loses the `p.grad = None` that follows, or a tag that was set before.
"""

from typing import Any

import torch
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.variables import TensorVariable

from magi_compiler._torch import fx
from magi_compiler._torch.dynamo.breaks import Stack, break_graph, current_stack
from magi_compiler._torch.dynamo.dispatchers import OnBuiltin, OnInstruction
from magi_compiler._torch.patches import WRONG_RESULT, Patches, Wrap, repair


class _Owners:
    """Chooses, among the variables for one tensor, the one that has its attributes: the input's, or the first used."""

    def __init__(self) -> None:
        self._first: dict[tuple[int, Any], Any] = {}
        self._stores: list[tuple[Any, Stack]] = []  # each tensor made by the call that got an attribute, and where

    def instruction(self, frame: Any, instruction: Any) -> None:
        name, is_read = instruction.argval, instruction.opname == "LOAD_ATTR"
        if not is_read or _is_stored_on_tensor(name):
            owner = frame.stack[-1] = self._owner(frame.stack[-1], frame)
            if is_read and _is_computed(owner) and not hasattr(_fake(owner), name):
                if not frame.output.side_effects.has_pending_mutation_of_attr(owner, name):
                    break_graph("It reads an attribute that the tensor lacks", "Python raises the error.")

    def builtin(self, original: Any, builtin: Any, frame: Any, args: Any, kwargs: Any) -> Any:
        is_read = builtin.as_python_constant() is getattr and len(args) > 1 and args[1].is_python_constant()
        if args and (not is_read or _is_stored_on_tensor(args[1].as_python_constant())):
            args = [self._owner(args[0], frame), *args[1:]]
        return original(builtin, frame, args, kwargs)

    def stored(self, original: Any, effects: Any, variable: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_computed(variable):
            self._stores.append((variable, current_stack()))
        return original(effects, variable, *args, **kwargs)

    def ended(self, original: Any, output: Any, *args: Any, **kwargs: Any) -> Any:
        """Break where a tensor got an attribute if it may leave the call as another variable, which would lose it."""
        for variable, stack in self._stores:
            if sum(node.meta.get(fx.EXAMPLE_VALUE) is _fake(variable) for node in output.graph.nodes) > 1:
                break_graph("It sets an attribute of a tensor that an op hands back", "Python sets it.", stack)
        return original(output, *args, **kwargs)

    def _owner(self, variable: Any, frame: Any) -> Any:
        if not _is_computed(variable):
            return variable
        inputs = (each for each in frame.output.input_source_to_var.values() if type(each) is TensorVariable)
        given = next((each for each in inputs if _fake(each) is _fake(variable)), None)
        return given or self._first.setdefault((id(_fake(variable)), variable.proxy.tracer), variable)


def _is_computed(variable: Any) -> bool:
    return type(variable) is TensorVariable and variable.source is None


def _is_stored_on_tensor(name: Any) -> bool:
    return name == "grad" or not hasattr(torch.Tensor, str(name))


def _fake(variable: Any) -> Any:
    return variable.as_proxy().node.meta.get(fx.EXAMPLE_VALUE, variable)


@repair(WRONG_RESULT, "test_a_training_loop_that_updates_the_weights_itself")
def attributes_of_returned_tensors() -> Patches:
    owners = _Owners()
    yield OnInstruction(["LOAD_ATTR", "STORE_ATTR", "DELETE_ATTR"], owners.instruction)
    yield OnBuiltin([getattr, setattr, delattr, hasattr, id], owners.builtin)
    yield Wrap(SideEffects, "store_attr", owners.stored)
    yield Wrap(OutputGraph, "compile_subgraph", owners.ended)
