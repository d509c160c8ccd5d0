"""Finding the nodes of which only some rows reach a result. `single_rows` and `padded_rows` both build on this.

A node is independent along a dim if each index of its result there is computed from the same index of some operands,
and from the whole of the others. What is asked of such a node's rows is passed on to those operands.
"""

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.nn import functional as F

from magi_compiler._torch import fx, shapes, state
from magi_compiler.graph import nodes
from magi_compiler.graph.contexts import find_contexts
from magi_compiler.graph.effects import effects_of, storages_of
from magi_compiler.graph.memory import Memory, find_memory
from magi_compiler.graph.nodes import value_of
from magi_compiler.graph.normalise import normalise
from magi_compiler.graph.roles import counts_from_the_storage
from magi_compiler.kernels.sites.attention import named

aten = torch.ops.aten
Demand = tuple[int, int]  # which rows are needed, in the terms of each pass
Demands = dict[Node, Demand]

# These keep the elements in their row-major order.
RESHAPES = {aten.view.default, fx.UNSAFE_VIEW, aten.clone.default, aten.unsqueeze.default, aten.squeeze.dim}
VIEWS = {
    *(aten.transpose.int, aten.permute.default, aten.slice.Tensor, aten.select.int, aten.unsqueeze.default),
    *(aten.split.Tensor, aten.split_with_sizes.default, aten.unbind.int),
}
NORMS = (F.layer_norm, F.rms_norm, torch.rms_norm)
_ALONG_OTHER_DIMS = (aten.cat.default, aten.mean.dim, aten.sum.dim_IntList)  # a dim that keeps its size is untouched
_EMPTY = [0]  # the sizes of a tensor that `cat` ignores, with which transformers starts a KV cache
_LEAST_WEIGHTS = 2**18  # skipping rows of smaller linear layers saves less than it costs


def prepare(graph: Graph) -> Memory | None:
    """Drop the graph's dead nodes and no-ops, and return its aliasing. None if no rows are to be skipped in it."""
    if not is_worthwhile(graph.nodes) or find_contexts(graph).zones:
        return None
    if any(effects_of(node).changes_metadata for node in graph.nodes):
        return None
    normalise(graph)
    return find_memory(graph)


def weights_in(calls: Iterable[Node]) -> int:
    """The number of weights in the linear layers among these nodes."""
    layers = (list[Any](node.args) for node in calls if node.target is F.linear)
    weights = (value_of(args[1]) for args in layers if len(args) > 1)
    return sum(shapes.guess(each.numel()) for each in weights if not shapes.depends_on_data(each.shape))


def is_worthwhile(calls: Iterable[Node]) -> bool:
    return weights_in(calls) >= _LEAST_WEIGHTS


def find_needed(
    graph: Graph, memory: Memory, roots: Mapping[Node, Demands], pass_on: Callable[[Node, Demand], Demands | None]
) -> Demands:
    """The nodes whose users all make the same demand, and which can pass it on to their operands.

    Each of the `roots` makes demands of its own. An operand that a user's demands leave out is needed whole.
    """
    asked: dict[Node, set[Demand | None]] = defaultdict(set)
    needed = {}
    for node in reversed(graph.nodes):
        demand, passed = asked[node].pop() if len(asked[node]) == 1 else None, None
        if demand is not None and is_plain(node, memory) and (passed := pass_on(node, demand)) is not None:
            needed[node] = demand
        for source in () if is_size_query(node) else node.all_input_nodes:
            asked[source].add((roots.get(node, {}) if passed is None else passed).get(source))
    return needed


def is_size_query(node: Node) -> bool:
    return nodes.name_of(node) == "size" and nodes.is_scalar(node)


def is_pointwise(op: Any) -> bool:
    return op is fx.CAST or torch.Tag.pointwise in getattr(op, "tags", ())


def is_plain(node: Node, memory: Memory) -> bool:
    """Whether the node is one of torch's pure ops on ordinary tensors, with no gradient and no write to its result."""
    results = nodes.tensors_in(value_of(node))
    tensors = nodes.tensors_in([results, *map(value_of, node.all_input_nodes)])
    return (
        bool(results and nodes.op_name(node))
        and effects_of(node).is_pure
        and not (memory.is_written(node) or nodes.needs_grad(node) or node.meta.get(fx.MUST_RUN))
        and all(shapes.is_plain_tensor(each) and not shapes.depends_on_data(each.shape) for each in tensors)
        and all(0 not in sizes or sizes == _EMPTY for sizes in map(shapes.sizes_of, tensors))
    )


def single_row(node: Node, memory: Memory) -> Demand | None:
    """The dim and the index, if the node is like `x[:, 0]` or `x[:, -1:]` and its users cannot see the rest of x."""
    if node.target is not operator.getitem or not is_plain(node, memory) or not nodes.is_tensor(node.args[0]):  # type: ignore[arg-type]
        return None
    source, key = list[Any](node.args)
    key = list(key) if isinstance(key, tuple) else [key]
    taken = [at for at, each in enumerate(key) if each not in (slice(None), ...)]
    if len(taken) != 1 or not all(_only_reads(user, node) for user in node.users):
        return None
    dim = taken[0] if ... not in key[: taken[0]] else value_of(source).dim() - len(key) + taken[0]
    index = key[taken[0]]
    index = -1 if index == slice(-1, None) else 0 if index in (slice(1), slice(0, 1)) else index
    return (dim, index) if type(index) is int and nodes.sizes_of(source)[dim] != 1 else None


def _only_reads(user: Node, view: Node) -> bool:
    """Whether the user computes new tensors from the view's elements, so that the view's memory goes no further."""
    is_op = bool(effects_of(user).ops) and effects_of(user).is_pure and nodes.op_name(user) is not None
    sizes = [each.shape for each in nodes.tensors_in(value_of(user))]
    is_op = is_op and bool(sizes) and not shapes.depends_on_data(sizes)
    return is_op and not counts_from_the_storage(user) and storages_of(user).isdisjoint(storages_of(view))


def operand_dims(node: Node, dim: int) -> dict[Node, int] | None:
    """The dim of each operand that goes index by index with this dim of the result. The other operands are used whole.

    Returns None unless the node is known to be independent along the dim.
    """
    operands = [each for each in node.all_input_nodes if nodes.tensors_in(value_of(each))]
    ops, result = effects_of(node).ops, nodes.tensors_in(value_of(node))[0]
    if nodes.is_item_access(node):
        return {operands[0]: dim} if VIEWS.issuperset(effects_of(operands[0]).ops or [None]) else None
    if not (ops and operands):
        return None
    if node.target is F.linear or node.target in NORMS:
        return _leading_dim(node, dim)
    if node.target is state.ATTENTION:
        return _query_dim(node, dim)
    if len(operands) == 1 and (RESHAPES.issuperset(ops) or VIEWS.issuperset(ops)):
        find = _reshaped_dim if RESHAPES.issuperset(ops) else _viewed_dim
        found, *others = {find(value_of(operands[0]), each, dim) for each in nodes.tensors_in(value_of(node))}
        return None if found is None or others else {operands[0]: found}
    if len(ops) == 1 and (is_pointwise(ops[0]) or ops[0] is aten.expand.default):
        return _broadcast_dims(operands, result, dim)
    if len(ops) == 1 and ops[0] in _ALONG_OTHER_DIMS:
        operands = [each for each in operands if nodes.sizes_of(each) != _EMPTY]
        size, given = shapes.sizes_of(result)[dim], list(map(nodes.sizes_of, operands))
        if all(len(sizes) == result.dim() and sizes[dim] == size for sizes in given):
            return dict.fromkeys(operands, dim)
    return None


def _leading_dim(node: Node, dim: int) -> dict[Node, int] | None:
    """For a linear layer or a norm, which mix only the last dims of their first argument."""
    if len(node.args) < 2 or isinstance(node.args[1], Node) != (node.target is F.linear):
        return None
    x, second = list[Any](node.args[:2])
    others = [each for each in (*node.args[1:], *node.kwargs.values()) if isinstance(each, Node)]
    if node.target is F.linear:
        mixed, is_usual = 1, [value_of(each).dim() for each in others] in ([2], [2, 1])
    else:
        mixed, is_usual = len(second), True
    return {x: dim} if is_usual and x not in others and dim < value_of(node).dim() - mixed else None


def _query_dim(node: Node, dim: int) -> dict[Node, int] | None:
    """For attention, along the queries. The caller must see to `is_causal`, under which a query's index matters."""
    given, result = named(node.args, node.kwargs), value_of(node)
    by_query = [each for each in (given["query"], given.get("attn_mask")) if each is not None]
    if dim != result.dim() - 2 or given["key"] in by_query or given["value"] in by_query:
        return None
    return _broadcast_dims(by_query, result, dim)


def _broadcast_dims(operands: list[Node], result: torch.Tensor, dim: int) -> dict[Node, int] | None:
    found = {}
    for operand in operands:
        sizes = nodes.sizes_of(operand)
        if (own := dim - result.dim() + len(sizes)) >= 0 and sizes[own] != 1:
            if sizes[own] != shapes.sizes_of(result)[dim]:
                return None
            found[operand] = own
    return found


def _reshaped_dim(source: torch.Tensor, result: torch.Tensor, dim: int) -> int | None:
    """The source's dim with the same size, and as many elements before it."""
    before, after = shapes.sizes_of(source), shapes.sizes_of(result)
    places = [(math.prod(before[:own]), size) for own, size in enumerate(before)]
    place = math.prod(after[:dim]), after[dim]
    return places.index(place) if place in places else None


def _viewed_dim(source: torch.Tensor, view: torch.Tensor, dim: int) -> int | None:
    """The source's dim with the same size and stride, which is unique unless the source's elements overlap."""
    dims = sorted(
        (shapes.guess(stride), shapes.guess(size)) for size, stride in zip(source.shape, source.stride(), strict=True)
    )
    reach = 0
    for stride, size in dims:
        if size > 1 and stride <= reach:
            return None
        reach += stride * (size - 1)
    places = list(zip(shapes.sizes_of(source), map(shapes.expression, source.stride()), strict=True))
    place = shapes.sizes_of(view)[dim], shapes.expression(view.stride(dim))
    return places.index(place) if place in places else None
