"""The pass that makes an RMS norm the prologue of the GEMMs that read it, which saves a launch on few rows."""

import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node
from torch.nn import functional as F

from magi_compiler._torch import shapes
from magi_compiler.config import CompileConfig
from magi_compiler.graph import nodes
from magi_compiler.graph.gpu_linears import has_few_rows
from magi_compiler.graph.nodes import value_of
from magi_compiler.passes import fusion
from magi_compiler.passes.gemm_nodes import EPSILON, SIBLINGS, gemms_in

_PRODUCTS = (operator.mul, torch.mul, "mul")
_SUMS = (operator.add, torch.add, "add")
_CASTS = ("to", "float", "type_as", "bfloat16", "half")
_RMS_NORM = {"input": None, "normalized_shape": None, "weight": None, "eps": None}


class _Norm(NamedTuple):
    x: Node
    weight: Node
    epsilon: Any


def rewrite(graph: Graph, config: CompileConfig) -> None:
    for node in filter(has_few_rows, gemms_in(graph)):
        result: Any = node.args[0]
        group = node.meta.get(SIBLINGS, [node])
        if EPSILON in node.meta or set(result.users) != set(group) or any(result in x.kwargs.values() for x in group):
            continue
        if (norm := _called_norm(result) or _written_out_norm(result)) is None or not _is_plain(norm, result):
            continue
        first_step = min([*norm.x.users, *norm.weight.users])
        if not fusion.written_between(first_step.prev, max(group)):
            for each in group:
                each.update_arg(0, norm.x)
                each.update_kwarg("norm", norm.weight)
                each.meta[EPSILON] = norm.epsilon


def _called_norm(node: Node) -> _Norm | None:
    if node.target not in (F.rms_norm, torch.rms_norm):
        return None
    given = nodes.arguments_of(node, _RMS_NORM)
    return _Norm(given["input"], given["weight"], given["eps"])


def _written_out_norm(node: Node) -> _Norm | None:
    """Match `weight * (x * rsqrt(x.pow(2).mean(-1, keepdim=True) + epsilon))`, with x in float32 for the brackets."""
    for weight, normed in _operands(node, _PRODUCTS):
        for wide, factor in _operands(normed, _PRODUCTS):
            if isinstance(factor, Node) and factor.target in (torch.rsqrt, "rsqrt") and not factor.kwargs:
                for mean, epsilon in _operands(factor.args[0], _SUMS):
                    if _is_mean_square(mean, wide) and _dtype_of(wide) is torch.float32:
                        return _Norm(_before_cast(wide), _before_cast(weight), epsilon)
    return None


def _operands(node: Any, targets: tuple[Any, ...]) -> list[tuple[Any, Any]]:
    """The operands of a commutative op, in both orders, if the node is one of these or a cast of one."""
    node = _before_cast(node)
    if not (isinstance(node, Node) and node.target in targets and len(node.args) == 2 and not node.kwargs):
        return []
    return [(node.args[0], node.args[1]), (node.args[1], node.args[0])]


def _before_cast(node: Any) -> Any:
    """The value that this one is a cast of, if one of the two is float32 and the other has 16 bits. Else itself."""
    if not (isinstance(node, Node) and node.op == "call_method" and node.target in _CASTS):
        return node
    dtypes = {_dtype_of(node), _dtype_of(node.all_input_nodes[0])}
    is_plain = dtypes in ({torch.float32, torch.bfloat16}, {torch.float32, torch.float16})
    return node.args[0] if is_plain else node


def _dtype_of(node: Node) -> torch.dtype | None:
    return getattr(value_of(node), "dtype", None)  # a node that another pass has added may have no value


def _is_mean_square(mean: Any, x: Any) -> bool:
    if not (isinstance(mean, Node) and isinstance(x, Node) and mean.target in (torch.mean, "mean")):
        return False
    given = nodes.arguments_of(mean, {"input": None, "dim": None, "keepdim": False})
    square, last = given.pop("input"), (-1, value_of(mean).dim() - 1)
    is_square = not square.kwargs and (
        (square.target in (torch.pow, "pow", operator.pow) and square.args == (x, 2))
        or (square.target in (torch.square, "square") and square.args == (x,))
        or (square.target in _PRODUCTS and square.args == (x, x))
    )
    return is_square and given in [{"dim": dim, "keepdim": True} for dim in last]


def _is_plain(norm: _Norm, result: Node) -> bool:
    """Whether the norm is over the last dim alone, with a constant epsilon, and takes the dtype that it gives."""
    if not (isinstance(norm.x, Node) and isinstance(norm.weight, Node) and isinstance(norm.epsilon, float)):
        return False
    x, weight, like = map(value_of, (norm.x, norm.weight, result))
    sizes = shapes.sizes_of(like)
    return (
        all(shapes.is_plain_tensor(each) and not each.is_neg() for each in (x, weight))
        and all((each.dtype, each.device) == (like.dtype, like.device) for each in (x, weight))
        and (shapes.sizes_of(x), shapes.sizes_of(weight)) == (sizes, sizes[-1:])
    )
