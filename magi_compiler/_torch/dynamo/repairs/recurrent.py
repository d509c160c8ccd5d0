"""Tracing `nn.LSTM`, `nn.GRU` and `nn.RNN` as one node, which runs between pieces as ATen's own op.

Dynamo refuses these modules, because on fake tensors their op unrolls its loop and fixes the sequence's length. Here
only the results' shapes are worked out.
"""

from typing import Any

import torch
from torch import nn
from torch._dynamo import config, utils
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import UserFunctionVariable
from torch.fx import Node

from magi_compiler._torch import fx, shapes
from magi_compiler._torch.dynamo import watch
from magi_compiler._torch.dynamo.breaks import break_graph
from magi_compiler._torch.patches import SPEED, Patches, Setting, Wrap, repair
from magi_compiler.containers import tensors_in

_HAVE_CHANGED, _FLATTEN = nn.RNNBase._weights_have_changed, nn.RNNBase.flatten_parameters


def _run_node(original: Any, tracer: Any, node: Node, args: Any, kwargs: Any, *rest: Any) -> Any:
    if node.op != "call_function" or (op := fx.RECURRENT_OPS.get(node.target)) is None:
        return original(tracer, node, args, kwargs, *rest)
    is_usual = not kwargs and isinstance(args[3], bool) and all(map(shapes.is_plain_tensor, tensors_in(args)))
    if not is_usual or torch.is_autocast_enabled(args[0].device.type):
        break_graph("A recurrent layer takes a packed sequence or a tensor subclass, or runs under autocast")
    x, states, weights, _, _, dropout, is_training, is_bidirectional, is_batch_first = args
    states = tensors_in(states)
    history = torch.stack([each.sum() for each in (x, *states, *weights)]).sum()  # links the results to every operand
    steps = x.transpose(0, 1) if is_batch_first else x
    output = history + x.new_empty(*steps.shape[:2], states[0].size(2) * (1 + is_bidirectional))
    node.meta[watch.OBSERVED] = watch.Observed([op], random_ops=[op] if is_training and dropout else [])
    return output.transpose(0, 1) if is_batch_first else output, *(history + x.new_empty(s.shape) for s in states)


def _have_changed(self: Any) -> bool:
    """`RNNBase._weights_have_changed`, without its weak references, whose guards cannot be stored."""
    for name, weight in zip(self._flat_weights_names, self._flat_weights, strict=True):
        if getattr(self, name, None) is not weight:
            return _HAVE_CHANGED(self)
    return False


def _flatten(self: Any) -> None:
    """`RNNBase.flatten_parameters`, which moves weights in memory, but only on a GPU."""
    if any(isinstance(weight, torch.Tensor) and weight.is_cuda for weight in self._flat_weights):
        _FLATTEN(self)


def _trace_ours(original: Any, frame: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
    """Trace our versions of those two methods, and break where they fall back on torch's."""
    traced: Any = getattr(function, "fn", None)
    if ours := _have_changed if traced is _HAVE_CHANGED else _flatten if traced is _FLATTEN else None:
        if frame.f_code is ours.__code__:
            break_graph("A recurrent layer gathers its weights again", "They are computed, replaced or flattened.")
        frame.output.tracing_context.traced_code.append(traced.__code__)  # so that a patch of it is noticed
        function = UserFunctionVariable(ours)  # type: ignore[arg-type]
    return original(frame, function, *args, **kwargs)


@repair(SPEED, "test_a_recurrent_layer_is_no_break")
def recurrent_layers() -> Patches:
    yield Setting(config, "allow_rnn", True)
    yield Wrap(utils, "run_node", _run_node)
    yield Wrap(InstructionTranslatorBase, "inline_user_function_return", _trace_ours)
