"""Graph breaks at a few things that compiled code cannot do as eager does, each known from one call or value."""

from typing import Any

import numpy as np
import torch
from torch._dynamo import graph_bytecode_inputs, output_graph, source
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import TensorVariable, streams
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.misc import RandomVariable
from torch._dynamo.variables.tensor import NumpyNdarrayVariable, UntypedStorageVariable

from magi_compiler._torch.dynamo.breaks import break_graph
from magi_compiler._torch.patches import SPEED, WRONG_RESULT, Patches, Wrap, repair

_STREAM_VARIABLES = (streams.StreamContextVariable, streams.StreamVariable, streams.EventVariable)
_USES_A_STREAM = "It uses a stream or an event"


def _break_at_gradient_hook(original: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    """Break at a hook on a computed tensor. Traced into one piece, it would miss the gradients from other pieces."""
    if tensor.proxy.node.op != "placeholder" or tensor.source is None:
        break_graph(
            "A gradient hook on a tensor that the compiled code computes",
            "Python registers it, so that it sees the gradient from all later uses.",
        )
    return original(tensor, *args, **kwargs)


def _break_at_storage_resize(original: Any, storage: Any, frame: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    """Break at a storage's `resize_`. Writes move to the graph's end, so kernels would read it before it is filled."""
    if name == "resize_":
        break_graph("A tensor's storage is resized", "Python does that, as compiled code needs memory that stays put.")
    return original(storage, frame, name, *args, **kwargs)


def _break_at_own_generator(*args: Any, **kwargs: Any) -> None:
    """Break at a `random.Random` instance. Dynamo bakes in its state, so each call would get the same numbers."""
    break_graph("It uses a `random.Random` of its own", "Python draws from it, so that it advances.")


def _break_at_misread_argument(original: Any, frame: Any, function: Any, args: Any, kwargs: Any) -> Any:
    """Break where Dynamo would take a shape, an array or a tensor for another of these, or lose a tensor's dtype."""
    callee = vars(function.realize()).get("value")
    if args and (callee is torch.Tensor or type(callee) is type(torch.FloatTensor)):
        kind, given = args[0].python_type(), args[0]
        is_cast = kind is np.ndarray and callee is torch.Tensor and given.dtype != torch.get_default_dtype()
        is_stacked = kind is list and any(x.is_tensor() and (x.ndim or x.requires_grad) for x in given.items)
        is_misread = kind is torch.Size or (kind is np.ndarray and not given.ndim) or is_cast or is_stacked
    elif callee is torch.full and "dtype" not in kwargs:
        is_misread = any(each.is_tensor() and not each.dtype.is_floating_point for each in (*args, *kwargs.values()))
    elif type(callee) is np.ufunc:  # which returns a tensor for a tensor
        is_misread = any(type(each.realize()) is TensorVariable for each in args)
    else:
        is_misread = callee is torch.is_tensor and any(isinstance(each, NumpyNdarrayVariable) for each in args)
    if is_misread:
        break_graph(f"Dynamo would misread an argument of {callee.__name__}", "Python makes the call.")
    return original(frame, function, args, kwargs)


def _break_at_new_stream(original: Any, frame: Any, variable: Any) -> None:
    if issubclass(type(variable), _STREAM_VARIABLES):
        break_graph(_USES_A_STREAM)
    original(frame, variable)


def _break_at_given_stream(original: Any, builder: Any, value: Any) -> Any:
    """Break at a stream or an event that the code reads, but not where Dynamo reads the current stream for itself."""
    if issubclass(type(value), torch.Stream | torch.Event) and type(builder.source) is not source.CurrentStreamSource:
        break_graph(_USES_A_STREAM)
    return original(builder, value)


def _break_at_escaped_tensor(original: Any, builder: Any, value: Any) -> Any:
    if issubclass(type(value), torch.Tensor) and torch._C._functorch.is_functorch_wrapped_tensor(value):
        break_graph("It reads a tensor that was made inside a torch.func transform", "Python runs the ops on it.")
    return original(builder, value)


def _has_other_objects(original: Any) -> bool:
    """Ignore the current stream, which our graphs never use. From 2.13 the bytecode would import Dynamo for it."""
    has_stream = hasattr(graph_bytecode_inputs, "CURRENT_STREAM_INDEX")
    return original() and len(graph_bytecode_inputs.index_to_bytecode_constructor) > has_stream  # type: ignore[no-any-return]


@repair(WRONG_RESULT, "test_a_hook_on_a_computed_tensor_changes_its_gradient")
def gradient_hooks() -> Patches:
    yield Wrap(TensorVariable, "_method_register_hook", _break_at_gradient_hook)


@repair(WRONG_RESULT, "test_hooks_may_fill_a_weights_storage_and_free_it_again")
def resized_storages() -> Patches:
    yield Wrap(UntypedStorageVariable, "call_method", _break_at_storage_resize)


@repair(WRONG_RESULT, "test_a_case[a generator of Python's]")
def own_generators() -> Patches:
    yield Wrap(RandomVariable, "__init__", _break_at_own_generator)


@repair(WRONG_RESULT, "test_a_case[a shape for a legacy constructor]")
def misread_arguments() -> Patches:
    yield Wrap(InstructionTranslatorBase, "call_function", _break_at_misread_argument)


@repair(WRONG_RESULT, "test_a_tensor_that_has_escaped_from_a_transform")
def escaped_tensors() -> Patches:
    """Break at a tensor that has outlived its `grad` or `jvp`. It has no storage, and each op unwraps it."""
    yield Wrap(VariableBuilder, "_wrap", _break_at_escaped_tensor)


@repair(WRONG_RESULT, "test_code_runs_on_the_stream_that_it_asks_for")
def streams_and_events() -> Patches:
    """Break at a CUDA stream or event, since a piece would lose which stream its ops were to run on."""
    if not torch.accelerator.is_available():
        return
    yield Wrap(InstructionTranslatorBase, "push", _break_at_new_stream)
    yield Wrap(VariableBuilder, "_wrap", _break_at_given_stream)


@repair(SPEED, "test_inference_and_training_restart_with_no_compiler_and_no_tuning", until=(2, 15))
def current_stream_unused() -> Patches:
    if torch.accelerator.is_available():
        yield Wrap(output_graph, "has_user_objects", _has_other_objects)
