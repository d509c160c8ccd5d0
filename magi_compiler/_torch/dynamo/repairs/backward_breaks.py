"""Graph breaks at code whose backward Dynamo would trace inexactly. Python then runs it, and autograd its backward."""

import enum
import functools
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._dynamo.variables import (
    PythonModuleVariable,
    TensorVariable,
    TupleVariable,
    UserFunctionVariable,
    higher_order_ops,
)
from torch._dynamo.variables.base import VariableTracker
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch._dynamo.variables.misc import AutogradFunctionContextVariable

from magi_compiler._torch import blocks, versions
from magi_compiler._torch.dynamo import watch
from magi_compiler._torch.dynamo.breaks import break_graph
from magi_compiler._torch.dynamo.dispatchers import OnInstruction
from magi_compiler._torch.dynamo.repairs.memoised import writes_to_inputs
from magi_compiler._torch.names import name_in, word_in
from magi_compiler._torch.patches import WRONG_RESULT, Patches, Wrap, repair

_MATERIALIZE = word_in("torch.autograd.function", "materialize_grads")  # an attribute of a function's context
_DISABLE_HOOKS = name_in("torch._C._autograd", "_saved_tensors_hooks_disable")
_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD")
_NEVER_REBOUND = (Callable, types.ModuleType, enum.Enum)  # code, and names for constants


def _trace_backward(reads: list[list[str]], original: Any, function: Any, frame: Any, context: Any, *args: Any) -> Any:
    """Break at an `autograd.Function` whose backward reads changeable state, or expects None for unused gradients.

    Dynamo traces the backward right after the forward, and with every gradient.
    """
    effects = frame.output.side_effects
    if effects.has_pending_mutation_of_attr(context, _MATERIALIZE):
        if not effects.load_attr(context, _MATERIALIZE).as_python_constant():
            break_graph(
                "An autograd.Function calls set_materialize_grads(False).",
                "Python runs it, so that its backward gets None for an unused output.",
            )
    read: list[str] = []
    reads.append(read)
    try:
        traced = original(function, frame, context, *args)
    finally:
        reads.pop()
    if read:
        break_graph(
            f"The backward of an autograd.Function reads `{read[0]}`, which may have changed since forward.",
            "Python runs it. To compile it, have forward put that value on `ctx`.",
        )
    return traced


@contextmanager
def _noting_state(read: list[str], frame: Any, instruction: Any) -> Iterator[None]:
    """Add the instruction's name to `read` if it loads a value that other code could change before backward."""
    owner = frame.stack[-1].realize() if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD") else None
    depth = len(frame.stack) - (owner is not None)
    yield
    if versions.is_versioned_file(frame.f_code.co_filename):
        return
    loaded = [each.realize() for each in frame.stack[depth:] if type(each).__name__ != "NullVariable"]
    if isinstance(owner, AutogradFunctionContextVariable):  # forward fixed the attribute, but not what it refers to
        is_state = any(each.source is not None and issubclass(_type_of(each), dict | list | set) for each in loaded)
    else:
        is_state = _is_outside(frame, instruction, owner) and any(map(_may_change, loaded))
    if is_state or instruction.argval == "is_autocast_enabled":
        read.append(instruction.argval)


def _is_outside(frame: Any, instruction: Any, owner: Any) -> bool:
    """Whether the instruction loads from something that lives on outside the call of the function."""
    if instruction.opname == "LOAD_DEREF":
        return instruction.argval in frame.f_code.co_freevars and isinstance(frame.funcvar, UserFunctionVariable)
    if isinstance(owner, PythonModuleVariable):
        return owner.value.__name__.partition(".")[0] not in ("torch", "numpy", *sys.stdlib_module_names)
    return owner is None or (owner.source is not None and not isinstance(owner, TensorVariable) and _has_state(owner))


def _has_state(owner: Any) -> bool:
    return not issubclass(_type_of(owner), (tuple, enum.Enum, torch.device, torch.dtype, torch.finfo))


def _may_change(variable: Any) -> bool:
    """Whether other code could change the value. Functions, enums and unknown types (bound methods) are fixed."""
    kind = _type_of(variable)
    return issubclass(kind, torch.nn.Module) or not issubclass(kind, _NEVER_REBOUND)  # type: ignore[arg-type]


def _type_of(variable: Any) -> type:
    try:
        return variable.python_type()  # type: ignore[no-any-return]
    except NotImplementedError:
        return types.MethodType


def _trace_checkpoint(original: Any, checkpoint: Any, frame: Any, args: Any, kwargs: Any) -> Any:
    """Give a reentrant checkpoint its own gradients, or break at it, since Dynamo traces every one as non-reentrant.

    A reentrant one is a single autograd node, which sees only the tensors that it is directly given and returns.
    """
    option = kwargs.get("use_reentrant")
    result = original(checkpoint, frame, args, kwargs)
    if option is not None and option.as_python_constant() is False:
        return result
    call = next(node for node in reversed(frame.output.graph.nodes) if blocks.is_checkpoint(node.target))
    body = frame.output.nn_modules[call.args[0].target].graph.nodes
    if any(getattr(node.target, "__name__", None) == _DISABLE_HOOKS for node in body):
        break_graph("A checkpoint holds torch.func.grad or its kin, which only use_reentrant=True allows.")
    names = {name for code in frame.output.tracing_context.traced_code for name in code.co_names}
    seen = [node.meta[watch.OBSERVED] for node in body if watch.OBSERVED in node.meta]
    if names & {"is_grad_enabled", "requires_grad"} and writes_to_inputs(seen, frame.output):  # perhaps in one run only
        break_graph("A checkpoint with use_reentrant=True writes to a tensor, and first runs with gradients off.")
    differentiable: list[Any] = []
    VariableTracker.visit(lambda each: differentiable.append(each) if _needs_grad(each) else None, result)
    is_flat = issubclass(_type_of(result), tuple)
    items = [each.realize() for each in (result.unpack_var_sequence(frame) if is_flat else [result])]
    inputs = list(filter(_needs_grad, args[1:]))
    if torch.is_grad_enabled() and differentiable:
        if not inputs or not set(map(id, differentiable)) <= set(map(id, items)):
            break_graph(
                "A checkpoint with use_reentrant=True gives no gradient to some of what it computes from.",
                "Python runs it. With use_reentrant=False it is compiled, and its weights get their gradients.",
            )
    outputs = [each for each in items if isinstance(each, TensorVariable)]
    if not (torch.is_grad_enabled() and inputs and outputs):
        return result
    operands = len(outputs), *(each.as_proxy() for each in (*outputs, *inputs))
    call = frame.output.create_proxy("call_function", blocks.as_if_reentrant, operands, {})
    joined = iter(wrap_fx_proxy(frame, call).unpack_var_sequence(frame))
    items = [next(joined) if isinstance(each, TensorVariable) else each for each in items]
    return TupleVariable(items) if is_flat else items[0]


def _needs_grad(variable: Any) -> bool:
    return isinstance(variable, TensorVariable) and bool(variable.requires_grad)


@repair(WRONG_RESULT, "test_a_backward_reads_python_values_as_they_are_then")
def state_read_in_backward() -> Patches:
    reads: list[list[str]] = []  # the names that each backward has read, of those that are being traced
    yield Wrap(
        higher_order_ops.AutogradFunctionApplyVariable,
        "trace_backward_graph",
        functools.partial(_trace_backward, reads),
    )
    yield OnInstruction(_LOADS, lambda frame, step: _noting_state(reads[-1], frame, step) if reads else None)


@repair(WRONG_RESULT, "test_a_reentrant_checkpoint_gives_the_gradients_that_eager_gives")
def reentrant_checkpoints() -> Patches:
    yield Wrap(higher_order_ops.CheckpointHigherOrderVariable, "_call_function", _trace_checkpoint)
