"""Which nodes share a storage, and which storages the graph writes to."""

from collections.abc import Iterable

from torch.fx import Graph, Node

from magi_compiler._torch import shapes
from magi_compiler.graph import nodes
from magi_compiler.graph.effects import written_by
from magi_compiler.graph.nodes import value_of


class Memory:
    def __init__(self, graph: Graph) -> None:
        self.storage: dict[Node, int] = {}
        self.owner: dict[int, Node] = {}  # the first node that has the storage
        self.written: set[int] = set()
        self.views: set[Node] = set()  # including a node such as `split`, whose result is a tuple of views
        for node in graph.nodes:
            self._add(node)
            self.written.update(self.storage[each] for each in written_by(node) if each in self.storage)

    def _add(self, node: Node) -> None:
        value = value_of(node)
        tensors = nodes.tensors_in(value)
        storages = {shapes.storage_id(tensor) for tensor in tensors}
        sources = node.all_input_nodes
        if nodes.is_item_access(node):
            is_view = node.args[0] in self.views
        else:
            returns_argument = any(value_of(source) is tensor for source in sources for tensor in tensors)
            shared = {self.storage[source] for source in sources if source in self.storage}
            is_view = bool(storages) and storages <= shared and not returns_argument and not written_by(node)
        if is_view:
            self.views.add(node)
        if (nodes.is_tensor(node) or is_view) and (storage := storages.pop() if storages else None) is not None:
            self.storage[node] = storage
            self.owner.setdefault(storage, node)
            if any(map(shapes.was_written, tensors)):
                self.written.add(storage)

    def is_written(self, node: Node) -> bool:
        return self.storage.get(node) in self.written

    def touches(self, node: Node, storages: Iterable[int]) -> bool:
        return not {self.storage.get(source) for source in node.all_input_nodes}.isdisjoint(storages)
