"""The pass that appends to a KV cache where it lies, when a `cat` of an input is stored in that input's place.

The `cat` becomes a further input of the graph, the buffer, which has the result's size and already holds the old part.
The graph copies only the new part into it. `runtime/appends.py` makes the buffer for each call, from the old tensor's
spare capacity if it can. The capacity is an input too, and nothing is assumed of it, so growth needs no new program.
"""

from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node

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
        return self.node.args[0][1]  # type: ignore[index,no-any-return]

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
    cats = {}
    for node in stored:
        old, (first, *views) = node.meta[REPLACES], aliases.get(found.storage.get(node, 0), [node])
        if (cat := _as_cat(first, old, views)) and not (found.is_written(old) or found.is_written(first)):
            cats[first] = cat
    return list(cats.values())


def _as_cat(node: Node, old: Node, views: list[Node]) -> Cat | None:
    parts: Any = node.args[0] if node.args and node.target in (torch.cat, torch.concat, torch.concatenate) else ()
    if not isinstance(parts, tuple | list) or len(parts) != 2 or parts[0] is not old or parts[1] is old:
        return None
    result, *operands = values = [value_of(each) for each in (node, *parts)]
    if not all(shapes.is_plain_tensor(x) and not (x.requires_grad or x.is_conj() or x.is_neg()) for x in values):
        return None
    if len({(x.dtype, x.device, x.dim()) for x in values}) > 1 or shapes.depends_on_data(result.shape):
        return None
    is_only_copied = all(user is node or _asks_for_sizes(user) for user in old.users)
    readers = (user for each in (node, *views) for user in each.users)
    if not (is_only_copied and shapes.is_plainly_contiguous(result) and all(map(_takes_any_strides, readers))):
        return None
    dim = [*node.args[1:], *node.kwargs.values(), 0][0]
    return Cat(node, old, dim % result.dim(), views) if isinstance(dim, int) else None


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
    if (values := _with_capacity(cat, capacity)) is None:
        return None
    with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
        buffer = graph.placeholder("buffer")
    with graph.inserting_before(buffer):
        graph.placeholder("capacity").meta[fx.EXAMPLE_VALUE] = capacity
    for node, value in values.items():
        (buffer if node is cat.node else node).meta[fx.EXAMPLE_VALUE] = value
    with graph.inserting_before(cat.node):
        write = graph.call_function(write_end, (buffer, cat.added, cat.dim))
    effects = Effects(written=frozenset([memory.storage_id(value_of(buffer))]))
    write.meta.update({EFFECTS: effects, fx.MODULE_STACK: nodes.module_calls(cat.node)})
    cat.node.replace_all_uses_with(buffer)
    graph.erase_node(cat.node)
    return buffer


def _with_capacity(cat: Cat, capacity: torch.SymInt) -> dict[Node, Any] | None:
    """New fake values for the result and its views, in memory with this capacity."""
    result = value_of(cat.node)
    strides: list[Any] = [1]
    for dim in range(result.dim() - 1, 0, -1):
        strides.insert(0, strides[0] * (capacity if dim == cat.dim else result.size(dim)))
    with result.fake_mode, result.fake_mode.shape_env.suppress_guards():
        values = {cat.node: torch.empty_strided(result.shape, strides, dtype=result.dtype, device=result.device)}
        for node in cat.views:
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda x: values.get(x, value_of(x)))
            try:
                function: Any = getattr(torch.Tensor, node.target) if isinstance(node.target, str) else node.target
                values[node] = function(*args, **kwargs)
            except (RuntimeError, ValueError):
                return None
    new, traced = (nodes.tensors_in(list(each)) for each in (values.values(), map(value_of, values)))
    has_same_sizes = [str(each.shape) for each in new] == [str(each.shape) for each in traced]
    return values if has_same_sizes and len(set(map(memory.storage_id, new))) == 1 else None
