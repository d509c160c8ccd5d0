"""Giving a traced result the layout that eager's kernel gives it.

Tracing takes strides from Python versions of the ops, which for an operand that is not contiguous often differ from the
kernels: `logsigmoid` keeps a transposed layout there, and is contiguous in eager. The caller, and `view` in the traced
code, would see that. So such an op is run once on zeros, to see what it really does.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._C import _DisablePythonDispatcher  # type: ignore[attr-defined]
from torch._functorch._aot_autograd.functional_utils import from_fun
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Node
from torch.utils._pytree import tree_leaves, tree_map

from magi_compiler._torch import shapes

aten = torch.ops.aten

MISPREDICTED = "magi_layout_mispredicted"  # a key in the meta of a node whose result had to be laid out anew
# The ops that models often give strided operands, and whose traced layouts are known to be eager's.
_PREDICTED = {
    aten.add,
    aten.sub,
    aten.mul,
    aten.neg,
    aten.relu,
    aten.gelu,
    aten.silu,
    aten.cat,
    aten.clone,
    aten._to_copy,
    aten._unsafe_view,
}
# Matrix products and convolutions. Layouts are right for them and for ops built on them, and they are slow to run.
_PRODUCTS = {
    aten.mm,
    aten.bmm,
    aten.addmm,
    aten.baddbmm,
    aten.convolution,
    aten._scaled_dot_product_flash_attention_for_cpu,
}
# The random ops whose result is contiguous on every device, and is traced in an operand's layout.
_CONTIGUOUS_WHEN_RANDOM = {
    aten.normal.Tensor_Tensor,
    aten.normal.float_Tensor,
    aten.poisson.default,
    aten.rrelu_with_noise.default,
    aten._standard_gamma.default,
}
_PLAIN_VALUES = (int, float, str, slice, type(None), type(...), torch.dtype, torch.device, torch.memory_format)


def order_of(tensor: torch.Tensor) -> list[int]:
    """The dims from the outermost in memory to the innermost, without those of size 1, whose strides say nothing."""
    return [dim for dim in shapes.dim_order(tensor) if shapes.guess(tensor.shape[dim]) > 1]


def laid_out(tensor: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    """The tensor if its dims are in this order in memory, or else a copy in which they are."""
    latest: Any = from_fun(tensor)  # a write that is made functional gives a new tensor, in any layout
    found = order_of(latest)
    if found == list(order) or sorted(found) != sorted(order):
        return tensor
    moved = iter(order)
    whole = [next(moved) if dim in order else dim for dim in range(tensor.dim())]
    return torch.empty_permuted(tensor.shape, whole, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def has_row_major_strides(tensor: torch.Tensor) -> bool:
    """Whether the tensor is contiguous, and its dims of size 1 have the strides that `torch.empty` would give them."""
    sizes, strides = shapes.traced_layout(tensor)
    return strides == [math.prod(sizes[dim + 1 :]) for dim in range(len(sizes))]


def in_row_major_order(tensor: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    """Return the tensor, or a copy, with exactly the strides of `torch.empty`, even in dims of size 1.

    Guards compare those strides too, if the result is passed back in.
    """
    tensor = laid_out(tensor, order)
    latest: Any = from_fun(tensor)
    if has_row_major_strides(latest):
        return tensor
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def corrected(node: Node, ops: Sequence[Any], result: Any, operands: Any, run: Callable[..., Any]) -> Any:
    """The node's fake result in eager's layout. `ops` are what the node dispatched; `run(*operands)` reruns it."""
    results = _listed(result)
    if not (_is_in_doubt(node, ops) and _can_be_tried(tree_leaves(operands), results)):
        return result
    try:
        with unset_fake_temporarily(), _DisablePythonDispatcher(), torch.no_grad():
            real = run(*tree_map(_real, operands))
    except Exception:  # zeros are not valid operands of every op
        return result
    fitted = [laid_out(fake, order_of(each)) for fake, each in zip(results, _listed(real), strict=True)]
    if all(new is old for new, old in zip(fitted, results, strict=True)):
        return result
    node.meta[MISPREDICTED] = True
    return type(result)(fitted) if isinstance(result, tuple | list) else fitted[0]


def of_random_op(op: Any, result: Any) -> Any:
    """A random op's fake result in eager's layout. A trial run would advance the generator."""
    return result.contiguous() if op in _CONTIGUOUS_WHEN_RANDOM else result


def _listed(result: Any) -> list[Any]:
    return list(result) if isinstance(result, tuple | list) else [result]


def _is_in_doubt(node: Node, ops: Sequence[Any]) -> bool:
    """Whether the traced layout needs checking. Only torch's own functions, made of ATen's ops, are safe to run."""
    module = getattr(node.target, "__module__", None) or ""
    is_torchs = node.op == "call_method" or module.partition(".")[0] in ("torch", "_operator")
    are_atens = all(getattr(op, "namespace", None) in ("aten", "prims") for op in ops)
    if not (is_torchs and are_atens):
        return False
    computing = {op.overloadpacket for op in ops if not op.is_view}
    return computing.isdisjoint(_PRODUCTS) and not computing <= _PREDICTED


def _can_be_tried(operands: list[Any], results: list[Any]) -> bool:
    tensors = [each for each in operands if isinstance(each, torch.Tensor)]
    if not all(shapes.is_plain_tensor(each) and each.device.type == "cpu" for each in (*tensors, *results)):
        return False
    numbers = [each for each in operands if isinstance(each, torch.SymInt)]
    return (
        not all(map(shapes.is_plainly_contiguous, tensors))
        and all(isinstance(each, (torch.Tensor, torch.SymInt, *_PLAIN_VALUES)) for each in operands)
        and not shapes.depends_on_data([numbers, *(each.shape for each in (*tensors, *results))])
        and set(map(shapes.storage_id, tensors)).isdisjoint(map(shapes.storage_id, results))
    )


def _real(operand: Any) -> Any:
    if not isinstance(operand, torch.Tensor):
        return shapes.guess(operand) if isinstance(operand, torch.SymInt) else operand
    return torch.empty_strided(*shapes.traced_layout(operand), dtype=operand.dtype, device="cpu").zero_()
