"""Finding the nodes on which Inductor would differ from eager. The graph is cut around them, and they run eagerly."""

import math
from typing import Any

import torch
from torch.fx import Node

from magi_compiler._torch import library, shapes
from magi_compiler._torch.dynamo import eager_layouts
from magi_compiler._torch.inductor import repairs, wide_ints
from magi_compiler.graph import nodes
from magi_compiler.graph.effects import effects_of, storages_of, subgraphs_of, written_by
from magi_compiler.graph.nodes import value_of


def is_supported(node: Node) -> bool:
    effects = effects_of(node)
    if eager_layouts.MISPREDICTED in node.meta or _is_computed_differently(node):
        return False
    if any(op in repairs.ALWAYS_CONTIGUOUS for op in effects.ops):
        return all(shapes.is_plainly_contiguous(each) for each in nodes.tensors_in(value_of(node)))
    return all(op.overloadpacket in repairs.COMPILED_RANDOM_OPS for op in effects.random_ops)


def _is_computed_differently(node: Node) -> bool:
    operands = list(map(value_of, node.all_input_nodes))
    numbers = [each for each in operands if isinstance(each, torch.SymInt | torch.SymFloat | torch.SymBool)]
    return (
        any(each.is_neg() for each in nodes.tensors_in(operands))  # a kernel would read the memory without the sign
        or not all(map(wide_ints.fits_in_64_bits, numbers))
        or _has_a_scalar_out_of_range(node)
        or _keeps_gaps(node)
        or any(map(_is_a_view_of_windows, written_by(node)))
        or any(_is_computed_differently(each) for inner in subgraphs_of(node) for each in inner.graph.nodes)
    )


def _is_a_view_of_windows(node: Node) -> bool:
    """Whether the node is a view from `unfold`. A write to one is traced as a sum that clears what no window covers."""
    bases = (each for each in node.all_input_nodes if storages_of(each) & storages_of(node))
    return torch.ops.aten.unfold.default in effects_of(node).ops or any(map(_is_a_view_of_windows, bases))


def _keeps_gaps(node: Node) -> bool:
    """Whether the node is a scatter op whose result keeps its operand's gaps in memory. Inductor's would be dense."""
    aten = torch.ops.aten
    scatters = (aten.slice_scatter.default, aten.select_scatter.default, aten.diagonal_scatter.default)
    is_scatter = any(op in scatters for op in effects_of(node).ops)
    return is_scatter and any(map(shapes.has_gaps, nodes.tensors_in(value_of(node))))


def _has_a_scalar_out_of_range(node: Node) -> bool:
    """Whether ATen would refuse a scalar that Inductor converts, such as -1e9 for float16 or a negative int power."""
    given: list[Any] = [*node.args, *node.kwargs.values()]
    scalars = [each for each in given if type(each) is int or (type(each) is float and math.isfinite(each))]
    ops = effects_of(node).ops
    if not scalars or not any(map(_takes_a_scalar, ops)):
        return False
    tensors = nodes.tensors_in([value_of(node), *map(value_of, node.all_input_nodes)])
    dtype = next(
        (each.dtype for each in tensors if each.dtype is not torch.bool), None
    )  # an operand's, for a comparison
    if dtype is None or dtype.is_complex:
        return False
    largest = (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype).max
    is_integer_power = not dtype.is_floating_point and torch.ops.aten.pow.Tensor_Scalar in ops
    least = 0 if is_integer_power else -largest - 1
    return not all(least <= each <= largest for each in scalars)


def _takes_a_scalar(op: Any) -> bool:
    schema = library.schema_of(op)
    return schema is not None and any("number" in str(each.type) for each in schema.arguments)
