"""Alias analysis of a graph: which nodes share a storage, and which storages are written to."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from torch.fx import Graph, Node

from magi_compiler._torch import shapes
from magi_compiler.graph import nodes
from magi_compiler.graph.effects import written_by
from magi_compiler.graph.nodes import value_of


@dataclass(frozen=True)
class Memory:
    """The aliasing of one graph, as its fake tensors show it. A storage is known by its id."""

    storage: dict[Node, int] = field(default_factory=dict)
    owner: dict[int, Node] = field(default_factory=dict)  # the first node that has the storage
    written: set[int] = field(default_factory=set)
    views: set[Node] = field(default_factory=set)  # including a node such as `split`, whose result is a tuple of views

    def is_written(self, node: Node) -> bool:
        return self.storage.get(node) in self.written

    def touches(self, node: Node, storages: Iterable[int]) -> bool:
        return not {self.storage.get(source) for source in node.all_input_nodes}.isdisjoint(storages)


def find_memory(graph: Graph) -> Memory:
    memory = Memory()
    for node in graph.nodes:
        tensors = nodes.tensors_in(value_of(node))
        if is_view := _is_view(node, memory):
            memory.views.add(node)
        if tensors and (nodes.is_tensor(node) or is_view) and (storage := shapes.storage_id(tensors[0])) is not None:
            memory.storage[node] = storage
            memory.owner.setdefault(storage, node)
            if any(map(shapes.was_written, tensors)):
                memory.written.add(storage)
        memory.written.update(memory.storage[each] for each in written_by(node) if each in memory.storage)
    return memory


def _is_view(node: Node, so_far: Memory) -> bool:
    if nodes.is_item_access(node):
        return node.args[0] in so_far.views
    tensors, sources = nodes.tensors_in(value_of(node)), node.all_input_nodes
    storages = set(map(shapes.storage_id, tensors))
    returns_argument = any(value_of(source) is tensor for source in sources for tensor in tensors)
    shared = {so_far.storage[source] for source in sources if source in so_far.storage}
    return bool(storages) and storages <= shared and not returns_argument and not written_by(node)
