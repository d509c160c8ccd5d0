"""Undoing the repetition of key and value heads in grouped-query attention, so that the kernel reads the originals."""

import operator
from typing import Any, NamedTuple

from torch.fx import Node

from magi_compiler._torch import shapes
from magi_compiler.graph import nodes
from magi_compiler.graph.convolutions import add_pure
from magi_compiler.graph.effects import storages_of
from magi_compiler.graph.nodes import value_of
from magi_compiler.passes import fusion


class _Repeat(NamedTuple):
    """The chain of nodes that repeated the heads of a key or value tensor."""

    times: Any
    path: list[Node]  # the nodes that it came from, starting with one in which no head has been copied yet
    steps: list[tuple[Any, ...]]  # the methods, with their arguments, that give its distinct heads from that first node


def without_repeats(keys: Node, values: Node, reader: Node) -> list[Node]:
    """Return the keys and values from before their heads were repeated, or unchanged if that is not possible."""
    return list(map(_distinct_heads, repeats_in(keys, values, reader))) or [keys, values]


def repeats_in(keys: Node, values: Node, reader: Node) -> list[_Repeat]:
    """How the heads of the keys and of the values were repeated. Empty unless both can be undone."""
    rank = value_of(keys).dim()
    repeats = [_repeat_in(each, rank - 3) for each in (keys, values) if rank > 2]
    found = [each for each in repeats if each is not None and not _changes_before(reader, each.path)]
    return found if len(found) == 2 and found[0].times == found[1].times else []


def _repeat_in(node: Node, dim: int) -> _Repeat | None:
    """Trace the heads' dim back through the graph to the op that repeated each head, if there is one."""
    source = node.args[0] if node.args else None
    if not isinstance(source, Node) or not shapes.is_plain_tensor(value_of(source)):
        return None
    name, rank = nodes.op_name(node), value_of(source).dim()
    if name in ("aten::reshape", "aten::view", "aten::flatten") and _merges_a_broadcast(source, node, dim):
        times, before = shapes.expression(value_of(source).size(dim + 1)), source.all_input_nodes[:1]
        if nodes.op_name(source) == "aten::expand" and _differs_only_at(before[0], source, dim + 1):
            return _Repeat(times, [*before, source, node], [("squeeze", dim + 1)])  # its backward has nothing to sum
        # The backward of `select` would give the first copy the gradients of all, and the source may be a leaf.
        return None if value_of(node).requires_grad else _Repeat(times, [source, node], [("select", dim + 1, 0)])
    if name == "aten::repeat_interleave":
        given = nodes.arguments_of(node, dict.fromkeys(("input", "repeats", "dim")))
        is_repeat = isinstance(given["repeats"], int) and given["dim"] in (dim, dim - rank)
        return _Repeat(given["repeats"], [source, node], []) if is_repeat else None
    if name == "aten::transpose" and len(node.args) == 3 and all(isinstance(each, int) for each in node.args[1:]):
        first, second = (each % rank for each in node.args[1:])  # type: ignore[operator]
        earlier, steps = {first: second, second: first}.get(dim, dim), [("transpose", first, second)]
    elif name == "aten::contiguous":
        earlier, steps = dim, []
    else:
        return None
    found = _repeat_in(source, earlier)
    return found and _Repeat(found.times, [*found.path, node], found.steps + steps)


def _merges_a_broadcast(source: Node, result: Node, dim: int) -> bool:
    """Whether the result joins `dim` with the next one, along which the source has one value, as after `expand`."""
    before, after = nodes.sizes_of(source), nodes.sizes_of(result)
    return bool(
        len(before) == len(after) + 1
        and after == [*before[:dim], before[dim] * before[dim + 1], *before[dim + 2 :]]
        and shapes.expression(value_of(source).stride(dim + 1)) == 0
    )


def _differs_only_at(source: Node, expanded: Node, dim: int) -> bool:
    sizes = nodes.sizes_of(expanded)
    return bool(nodes.sizes_of(source) == [*sizes[:dim], 1, *sizes[dim + 1 :]])


def _only_inserts(node: Node, dim: int) -> bool:
    """Whether the node is an index such as `x[:, :, None, :]`, with its None at this dim."""
    if node.target is not operator.getitem or not isinstance(index := node.args[1], tuple):
        return False
    others = [each for at, each in enumerate(index) if at != dim]
    return index[dim : dim + 1] == (None,) and all(each == slice(None) for each in others)


def _changes_before(reader: Node, path: list[Node]) -> bool:
    """Whether any node before `reader` writes to a tensor on the path from the distinct heads to the repeated ones."""
    return not fusion.written_between(path[0], reader).isdisjoint(set().union(*map(storages_of, path)))


def _distinct_heads(repeat: _Repeat) -> Node:
    node = repeat.path[0]
    for method, *arguments in repeat.steps:
        if method == "squeeze" and _only_inserts(node, *arguments):  # the index's backward would be a copy
            node = node.all_input_nodes[0]
        else:
            node = add_pure(node.graph, method, node, *arguments)
    return node
