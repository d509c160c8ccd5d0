"""The pass that turns a KV cache's `cache = cat([cache, new])` into an append that does not copy the old part.

The `cat` becomes a further input of the graph, the buffer, which has the result's size and already holds the old part.
The graph copies only the new part into it. `runtime/appends.py` makes the buffer for each call, from the old tensor's
spare capacity if it can. The capacity is an input too, and nothing is assumed of it, so growth needs no new program.
"""

import functools
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate, map_arg

from magi_compiler._torch import fx, library, loose_symbols, memory, shapes
from magi_compiler._torch.dynamo.replaced_inputs import REPLACES
from magi_compiler.config import CompileConfig
from magi_compiler.graph import nodes
from magi_compiler.graph.contexts import find_contexts, is_inference_mode
from magi_compiler.graph.effects import EFFECTS, Effects, effects_of
from magi_compiler.graph.memory import find_memory
from magi_compiler.graph.nodes import value_of
from magi_compiler.graph.roles import counts_from_the_storage
from magi_compiler.runtime.appends import write_end
from magi_compiler.runtime.program import Append


class Cat(NamedTuple):
    """A call `cat([old, added], dim)`, whose result or a view of it replaces the input `old`."""

    node: Node
    old: Node
    dim: int
    views: list[Node]  # of the result, in the graph's order

    @property
    def added(self) -> Node:
        return self.node.args[0][1]  # type: ignore[index,return-value]

    @property
    def takes_any_capacity(self) -> bool:
        """Whether the guards let the old tensor have the strides that spare capacity gives it."""
        return all(map(loose_symbols.is_any_stride, value_of(self.old).stride()[: self.dim]))

    @property
    def grows(self) -> bool:
        return not isinstance(shapes.expression(value_of(self.old).size(self.dim)), int)


def rewrite(module: GraphModule, config: CompileConfig) -> None:
    graph = module.graph
    inputs = graph.find_nodes(op="placeholder")
    sizes = {shapes.as_symbol(value_of(node)): position for position, node in enumerate(inputs)}
    for cat in find_cats(graph):
        length = shapes.expression(value_of(cat.added).size(cat.dim))
        is_known = isinstance(length, int) or length in sizes
        if is_known and cat.takes_any_capacity and (cat.dim > 0 or cat.grows) and (buffer := _replace(cat)):
            added = (length, -1) if isinstance(length, int) else (0, sizes[length])
            buffer.meta[nodes.APPEND] = (cat.old, Append(cat.dim, *added))


def find_cats(graph: Graph) -> list[Cat]:
    """The calls of `cat` that may become appends, as far as the graph can tell."""
    stored = [node for node in graph.nodes if REPLACES in node.meta]
    if not stored or any(effects_of(node).changes_metadata for node in graph.nodes):
        return []
    contexts, found = find_contexts(graph), find_memory(graph)
    if contexts.zones or any(map(is_inference_mode, contexts.exits)):
        return []
    aliases: dict[int, list[Node]] = {}
    for node, storage in found.storage.items():
        aliases.setdefault(storage, []).append(node)
    writes_inputs = any(map(found.is_written, graph.find_nodes(op="placeholder")))
    cats = {}
    for node in stored:
        old, (first, *views) = node.meta[REPLACES], aliases.get(found.storage.get(node, 0), [node])
        may_change = found.is_written(old) or (writes_inputs and old.meta.get(nodes.IS_ALIASED))
        if not (may_change or found.is_written(first)) and (cat := _as_cat(first, old, views)):
            cats[first] = cat
    return list(cats.values())


def _as_cat(node: Node, old: Node, views: list[Node]) -> Cat | None:
    parts: Any = node.args[0] if node.args and node.target in (torch.cat, torch.concat, torch.concatenate) else ()
    if not isinstance(parts, tuple | list) or len(parts) != 2 or parts[0] is not old or parts[1] is old:
        return None
    result, values = value_of(node), [value_of(each) for each in (node, *parts)]
    if not all(shapes.is_plain_tensor(x) and not (x.requires_grad or x.is_conj() or x.is_neg()) for x in values):
        return None
    if len({(x.dtype, x.device, x.dim()) for x in values}) > 1 or shapes.depends_on_data(result.shape):
        return None
    is_only_copied = all(user is node or _asks_for_sizes(user) for user in old.users)
    readers = (user for each in (node, *views) for user in each.users)
    if not (is_only_copied and shapes.is_plainly_contiguous(result) and all(map(_takes_any_strides, readers))):
        return None
    dim = [*node.args[1:], *node.kwargs.values(), 0][0]
    is_long = isinstance(dim, int) and shapes.guess(result.size(dim)) > 1
    return Cat(node, old, dim % result.dim(), views) if is_long else None


def _asks_for_sizes(node: Node) -> bool:
    return nodes.is_scalar(node) and not nodes.reads_data(node)


def _takes_any_strides(node: Node) -> bool:
    """Whether the node works on a tensor with gaps. A user's kernel may count on the dense one that eager gives it."""
    effects = effects_of(node)
    is_plain = all(library.schema_of(op) is not None for op in effects.ops)  # and not of a higher order
    return is_plain and not (effects.is_opaque or counts_from_the_storage(node))


def _replace(cat: Cat) -> Node | None:
    """Put the buffer in place of the `cat`, and return it. Does nothing if one of its views would no longer be one."""
    graph, result = cat.node.graph, value_of(cat.node)
    capacity = loose_symbols.new_capacity(result.fake_mode.shape_env, shapes.guess(result.size(cat.dim)))
    widen = functools.partial(loose_symbols.with_capacity, whole=result, dim=cat.dim, capacity=capacity)
    values = {node: map_aggregate(value_of(node), widen) for node in (cat.node, *cat.views)}
    if _layouts(values) != _layouts(_on_meta_tensors(cat, shapes.guess(capacity))):
        return None
    with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
        buffer = graph.placeholder("buffer")
    with graph.inserting_before(buffer):
        graph.placeholder("capacity").meta[fx.EXAMPLE_VALUE] = capacity
    for node, value in values.items():
        (buffer if node is cat.node else node).meta[fx.EXAMPLE_VALUE] = value
    with graph.inserting_before(cat.node):
        write = graph.call_function(write_end, (buffer, cat.added, cat.dim))
    effects = Effects(written=frozenset([memory.storage_id(result)]))
    write.meta.update({EFFECTS: effects, fx.MODULE_STACK: nodes.module_calls(cat.node)})
    cat.node.replace_all_uses_with(buffer)
    graph.erase_node(cat.node)
    return buffer


def _on_meta_tensors(cat: Cat, capacity: int) -> dict[Node, Any]:
    """Meta tensors for the `cat`'s result and its views, at this call's sizes, in a buffer with this capacity.

    If a view fails on those strides, it and the later ones are left out.
    """

    def operand(node: Node) -> Any:
        return values[node] if node in values else map_aggregate(value_of(node), _guessed)

    sizes = list(map(shapes.guess, value_of(cat.node).shape))
    whole = torch.empty([*sizes[: cat.dim], capacity, *sizes[cat.dim + 1 :]], device="meta")
    values = {cat.node: whole.narrow(cat.dim, 0, sizes[cat.dim])}
    with suppress(RuntimeError, TypeError):
        for node in cat.views:
            function: Any = getattr(torch.Tensor, node.target) if isinstance(node.target, str) else node.target
            values[node] = function(*map_arg(node.args, operand), **map_arg(node.kwargs, operand))
    return values


def _guessed(value: Any) -> Any:
    return shapes.guess(value) if isinstance(value, torch.SymInt) else value


def _layouts(values: dict[Node, Any]) -> list[Any]:
    """For each tensor, whether it has the memory of the first, and the size and stride of each dim longer than 1."""
    found = nodes.tensors_in(list(values.values()))
    return [
        (
            memory.storage_id(each) == memory.storage_id(found[0]),
            [dim for dim in zip(map(_guessed, each.shape), map(_guessed, each.stride()), strict=True) if dim[0] > 1],
        )
        for each in found
    ]
