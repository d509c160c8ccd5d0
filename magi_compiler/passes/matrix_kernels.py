"""The pass that turns linear layers into GEMM nodes, whose kernels are autotuned.

On a GPU, Inductor fuses what follows a layer with the ops after that, and a call site could part them. So a layer gets
one only if it has few rows, or if cuBLASLt can apply its bias and GELU and the result is stored anyway.
"""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.nn import functional as F

from magi_compiler._torch import shapes
from magi_compiler.config import CompileConfig
from magi_compiler.graph.effects import storages_of
from magi_compiler.graph.gpu_linears import has_few_rows, is_plain_linear
from magi_compiler.graph.nodes import TRACED, arguments_of
from magi_compiler.graph.piece import IS_WEIGHT
from magi_compiler.passes import fusion
from magi_compiler.passes.gemm_nodes import IS_TRANSPOSED, fusible_user, gemm

_PRODUCTS = (operator.matmul, torch.matmul, torch.mm, "matmul", "mm")


def rewrite(graph: Graph, config: CompileConfig) -> None:
    for node in list(graph.nodes):
        if node.target is F.linear and "out" not in node.kwargs:
            given = arguments_of(node, {"input": None, "weight": None, "bias": None})
            x, weight, bias = given["input"], given["weight"], given["bias"]
        elif node.target is torch.addmm and len(node.args) == 3 and not node.kwargs:
            bias, x, weight = node.args
        elif node.target in _PRODUCTS and len(node.args) == 2 and not node.kwargs and _is_by_a_weight(node):
            (x, weight), bias = node.args, None
        else:
            continue
        if _is_supported(node, x, weight, bias):  # type: ignore[arg-type]
            node.meta[IS_TRANSPOSED] = node.target is not F.linear
            node.target, node.args, node.kwargs = gemm, (x, [weight], [] if bias is None else [bias], "none"), {}


def _is_by_a_weight(product: Node) -> bool:
    """Whether the product is `x @ weight` or `x @ weight.T`, with the dense result that a linear layer has."""
    right = product.all_input_nodes[-1]
    result: Any = product.meta.get(TRACED)
    source = right if right.op == "placeholder" else next(iter(right.all_input_nodes), right)
    is_weight = source.meta.get(IS_WEIGHT) and storages_of(source) == storages_of(right)
    return bool(is_weight and shapes.is_plain_tensor(result) and result.dim() and shapes.is_plainly_contiguous(result))


def _pays_on_gpu(node: Node, bias: Node | None) -> bool:
    if not is_plain_linear(node):
        return False
    if has_few_rows(node):
        return True
    user = fusible_user(node)
    if user is None or bias is None or fusion.activation_name(user) != "gelu_tanh":
        return False
    return all(each.target is F.linear for each in user.users)


def _is_supported(node: Node, x: Node, weight: Node, bias: Node | None) -> bool:
    values: list[Any] = [each.meta.get(TRACED) for each in (node, x, weight, bias) if each is not None]
    if not all(shapes.is_plain_tensor(value) and value.dtype == values[0].dtype for value in values):
        return False  # autocast, for one, changes the dtype on the way
    result, rows, matrix, *vector = values
    return bool(
        (result.dtype in (torch.float32, torch.bfloat16) if result.is_cpu else _pays_on_gpu(node, bias))
        and matrix.dim() == 2
        and not shapes.symbols_in(matrix)
        and matrix.numel() > 0
        and (rows.dim() == 2 or not shapes.depends_on_data(tuple(rows.shape)))
        and all(shapes.sizes_of(each) == shapes.sizes_of(result)[-1:] for each in vector)
    )
