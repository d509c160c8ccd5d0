"""Torch's private names in Dynamo's graphs: the keys of a node's meta, and callees that switch a mode or assert."""

from typing import Any

import torch

from magi_compiler._torch.names import name_in, names_in, word_in

EXAMPLE_VALUE = word_in("torch._dynamo.utils", "example_value")  # a node's fake value in Dynamo's graph
VALUE = word_in("torch.fx.experimental.proxy_tensor", "val")  # a node's fake value in AOTAutograd's graph
MODULE_STACK = word_in("torch._dynamo.output_graph", "nn_module_stack")  # the module calls that a node is inside
MUST_RUN = "magi_must_run"  # ours: whether the node checks its operands' values, and so must run even if unused

SET_GRAD_ENABLED = name_in("torch._C", "_set_grad_enabled")
ENTER_AUTOCAST = name_in("torch.amp.autocast_mode", "_enter_autocast")
ENTER_INFERENCE_MODE = name_in("torch.autograd.grad_mode", "_enter_inference_mode")
EXITS = (
    name_in("torch.amp.autocast_mode", "_exit_autocast"),
    name_in("torch.autograd.grad_mode", "_exit_inference_mode"),
)
EFFICIENT_ATTENTION = torch.ops.aten._scaled_dot_product_efficient_attention.default
ATTENTION_CHOICE = names_in("torch.nn.attention", "_sdpa_kernel", "_backend_from_string")
ENTER_TRANSFORM, EXIT_TRANSFORM = (
    names_in("torch._C._functorch", *(f"_{transform}_{way}_nesting" for transform in ("vmap", "grad", "jvp", "func")))
    for way in ("increment", "decrement")
)
DUAL_LEVEL = names_in("torch._C", "_enter_dual_level", "_exit_dual_level")
GET_DATA = name_in("torch._C._autograd", "_get_data_attr")  # `tensor.data`
ASSERT = name_in("torch", "_assert_async")  # what Dynamo makes of an `assert` on a tensor
LOG_API_USAGE = name_in("torch._C", "_log_api_usage_once")
# Name prefixes of the callees that return no tensor, and yet change no state.
STATELESS = (
    *names_in("torch", "_assert", "_check", "_constrain_as_size", "sym_constrain_range"),
    name_in("torch._functorch.predispatch", "lazy_load_decompositions"),
    LOG_API_USAGE,
)
SIZE_QUERIES = names_in("torch:ops.aten", "sym_size", "sym_stride", "sym_numel", "sym_storage_offset")
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
RECURRENT_OPS = {getattr(torch, name): getattr(torch.ops.aten, name).input for name in _RECURRENT}  # by function
GROUPED_MM, GROUPED_MM_OP = torch._grouped_mm, torch.ops.aten._grouped_mm.default  # what `F.grouped_mm` calls
CAST = torch.ops.aten._to_copy.default
UNSAFE_VIEW = torch.ops.aten._unsafe_view.default  # how `reshape` views its own copy

# The arguments of a Triton launch that index this process's table of kernels.
KERNEL_INDEX = word_in("torch._higher_order_ops.triton_kernel_wrap", "kernel_idx")
CONSTANTS_INDEX = word_in("torch._higher_order_ops.triton_kernel_wrap", "constant_args_idx")

_COLLECTIVES = name_in("torch:ops", "c10d")  # occurs in the name of each namespace of collective ops


def is_collective(op_name: str | None) -> bool:
    return _COLLECTIVES in (op_name or "").partition("::")[0]


def prints(op: Any) -> bool:
    return op is torch.ops.aten._print.default


def communicates(op: Any) -> bool:
    """Whether the op exchanges data with a group of ranks. Wrapping or waiting for a collective's result does not."""
    is_distributed = is_collective(op.name()) or op.namespace == "_dtensor"
    return is_distributed and any("group" in each.name for each in op._schema.arguments)


def reads_values(op: Any) -> bool:
    """Whether the op gives a Python number from a tensor's values, as `.item()` does."""
    return torch.Tag.data_dependent_output in getattr(op, "tags", ())
