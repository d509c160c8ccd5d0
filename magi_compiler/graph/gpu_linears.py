"""Recognising the linear layers on a GPU that our own kernels can run, and those with few enough rows to gain."""

import math

import torch
from torch.fx import Node
from torch.nn import functional as F

from magi_compiler._torch import shapes
from magi_compiler.graph import nodes

_MOST_ROWS = 64
_FEWEST_WEIGHTS = 2**16  # a smaller layer is not worth building kernels for


def is_plain_linear(node: Node) -> bool:
    """Whether the node is a linear layer on a GPU, in inference, with a large and dense weight of 16 bits."""
    if node.target is not F.linear:
        return False
    given = nodes.arguments_of(node, {"input": None, "weight": None})
    values = result, x, weight = [nodes.value_of(each) for each in (node, given["input"], given["weight"])]
    if not all(shapes.is_plain_tensor(each) and each.dtype == result.dtype and not each.is_neg() for each in values):
        return False
    return bool(
        result.is_cuda
        and result.dtype in (torch.bfloat16, torch.float16)
        and not result.requires_grad
        and weight.dim() == 2
        and not shapes.symbols_in(weight)
        and weight.numel() >= _FEWEST_WEIGHTS
        and weight.size(1) % 8 == 0
        and shapes.is_plainly_contiguous(weight)
        and not shapes.depends_on_data(tuple(x.shape))
    )


def is_linear_on_few_rows(node: Node) -> bool:
    return is_plain_linear(node) and has_few_rows(node)


def has_few_rows(linear: Node) -> bool:
    """Whether a linear layer's input has few rows now, and its shape is static or is (batch, 1, features)."""
    sizes = nodes.sizes_of(linear)[:-1]
    stay_few = all(type(size) is int for size in sizes) or sizes[1:] == [1]
    return stay_few and 0 < math.prod(map(shapes.guess, nodes.value_of(linear).shape[:-1])) <= _MOST_ROWS
