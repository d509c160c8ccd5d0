"""Building the subgraphs (*pieces*) between the chosen cuts of a graph, with their inputs and outputs."""

import functools
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from magi_compiler._torch import shapes
from magi_compiler.graph import gradient_check, nodes, saved_in_eager
from magi_compiler.graph.analysis import Analysis
from magi_compiler.graph.contexts import manager_of
from magi_compiler.graph.cuts import Cuts, op_by_op
from magi_compiler.graph.effects import written_by
from magi_compiler.graph.nodes import TRACED, value_of
from magi_compiler.graph.piece import IS_EXPOSED, IS_WEIGHT, IS_WRITTEN, Mode, Piece, copy_node
from magi_compiler.graph.roles import Role

_LOSES_GRADIENTS = (
    "The call runs op by op, because some of its inputs would not get their gradients if it were cut into pieces. "
    "This is a fault of magi_compiler's, so please report it."
)


@dataclass(frozen=True)
class Size:
    """An int input of a piece, which is computed before its call from the sizes of the graph's inputs."""

    expression: Any


@dataclass(frozen=True)
class FloatTensor:
    """A Python float that changes between calls. A piece takes it as a 0-d tensor."""

    node: Node


Input = Node | Size | FloatTensor


@dataclass(frozen=True)
class Unit:
    """One step of a split graph: a call of a compiled subgraph (*piece*), or one node that runs eagerly."""

    members: list[Node]
    inputs: list[Input]
    outputs: list[Node]
    piece: Piece | None = None
    # For each output of a piece, the position in `[*inputs, *outputs]` of the first value that has the same memory.
    owners: list[int] = field(default_factory=list)
    detached: Collection[Node] = ()  # the outputs that a piece returns without their history

    @functools.cached_property
    def where(self) -> str:
        return nodes.where(self.members)


@dataclass(frozen=True)
class Split:
    """A cut graph, as a list of compiled subgraphs and eager ops. Equal subgraphs are merged later, by fingerprint."""

    module: GraphModule
    cuts: Cuts
    units: list[Unit]  # in the order in which they run
    weights: set[Node]  # the inputs that are parameters
    feeds_a_piece: set[Node]  # the values that some piece takes, and so needs in the layout that was traced
    # The images that cross their cuts with the channels moved to the last dim, and a fake value for each in that form.
    moved: dict[Node, torch.Tensor] = field(default_factory=dict)

    @property
    def graph(self) -> Analysis:
        return self.cuts.graph

    @functools.cached_property
    def weight_storages(self) -> set[int | None]:
        return {self.graph.memory.storage.get(node) for node in self.weights}

    @property
    def piece_calls(self) -> list[Unit]:
        return [unit for unit in self.units if unit.piece is not None]

    @property
    def pieces(self) -> list[Piece]:
        """The pieces in the order of their calls, with one entry for each call."""
        return [unit.piece for unit in self.units if unit.piece is not None]

    def with_pieces(self, pieces: Iterable[Piece]) -> "Split":
        """Return a copy of the split in which these pieces replace `self.pieces`, in order."""
        new = iter(pieces)
        return replace(
            self, units=[unit if unit.piece is None else replace(unit, piece=next(new)) for unit in self.units]
        )


def split_graph(module: GraphModule, cuts: Cuts, weights: Collection[int]) -> Split:
    """Build the pieces, and check that they pass on every gradient. `weights` has the positions of the parameters."""
    found = _split(module, cuts, weights)
    if gradient_check.loses_gradients(cuts.graph, [node for unit in found.units for node in unit.detached]):
        return _split(module, op_by_op(cuts, _LOSES_GRADIENTS), weights)
    return found


def _split(module: GraphModule, cuts: Cuts, weights: Collection[int]) -> Split:
    exits = cuts.graph.contexts.exits
    entered_by = {leave: enter for enter, leave in exits.items()}
    crossings = _Crossings(cuts, {cuts.graph.inputs[position] for position in weights})
    found: list[_PieceBuilder | Unit] = []
    modes: dict[Node | None, Mode] = {}
    if cuts.graph.infers and cuts.graph.is_training:
        modes[None] = (torch.inference_mode, ())
    for index, segment in enumerate(cuts.segments):
        members = [node for node in segment.nodes if cuts.roles[node] is Role.COMPUTE]
        if any(node not in exits and node not in entered_by for node in members):
            builder = _PieceBuilder(module, crossings, members, tuple(modes.values()))
            builder.copy_members(index)
            found.append(builder)
        for node in (node for node in segment.nodes if cuts.roles[node] is Role.GLUE):
            crossings.export_sources(node)
            found.append(Unit([node], list(node.all_input_nodes), [node]))
            if node in exits:
                modes[node] = (manager_of(node), node.args)
            elif node in entered_by:
                del modes[entered_by[node]]
    crossings.export_sources(cuts.graph.output)
    # Only now is it known which of a piece's values are used after it.
    units = [each if isinstance(each, Unit) else each.finish() for each in found]
    return Split(module, cuts, units, crossings.weights, crossings.feeds_a_piece)


@dataclass
class _Crossings:
    """Collects the values that are made on one side of a cut and used on the other."""

    cuts: Cuts
    weights: set[Node]
    exported: set[Node] = field(default_factory=set)  # the nodes that are used outside their segment
    feeds_a_piece: set[Node] = field(default_factory=set)

    @functools.cached_property
    def exposed(self) -> set[int]:
        """The storages that the caller can reach, and so write to between forward and backward."""
        graph = self.cuts.graph
        storage = graph.memory.storage
        return {storage[node] for node in (*graph.inputs, *graph.output.all_input_nodes) if node in storage}

    def export_sources(self, user: Node) -> None:
        """Mark the operands of `user`, a node that runs between pieces, as values that must leave their pieces."""
        for node in user.all_input_nodes:
            self.export(node)

    def export(self, node: Node) -> None:
        if node not in self.exported:
            self.exported.add(node)
            if self.cuts.roles[node] in (Role.DERIVED, Role.HOST):
                self.export_sources(node)


class _PieceBuilder:
    """Copies the nodes of one segment into a graph of their own, and makes an input of each value from outside."""

    def __init__(
        self, module: GraphModule, crossings: _Crossings, members: list[Node], modes: tuple[Mode, ...]
    ) -> None:
        self.module, self.crossings, self.members, self.modes = module, crossings, members, modes
        self.cuts, self.memory = crossings.cuts, crossings.cuts.graph.memory
        self.graph = Graph()
        self.placeholders: dict[Input, Node] = {}
        self.local: dict[Node, Any] = {}
        self.cloned: list[Node] = []
        self.symbols: dict[Input, torch.SymInt] = {}
        self.obstacle: str | None = None

    def copy_members(self, segment: int) -> None:
        self.cloned = self._values_to_clone(segment)
        for node in self.cloned:
            self.local[node] = self.graph.call_method("clone", (self._value(node),))
            self.local[node].meta[TRACED] = value_of(node)
        for node in self.members:
            self.local[node] = copy_node(self.graph, node, self._value, self.module)
        self._take_symbols()
        storages = [self.memory.storage.get(key) for key in self.placeholders if isinstance(key, Node)]
        if any(storages.count(storage) > 1 for storage in self.memory.written.intersection(storages)):
            self.obstacle = "memory that is written to reaches it through two inputs"

    def _values_to_clone(self, segment: int) -> list[Node]:
        """List the outputs of earlier subgraphs that this one mutates in training, and so must clone first.

        The earlier subgraph may have saved such a value for backward where eager saves something else. Writing to a
        clone leaves the saved one intact.
        """
        memory, cuts = self.memory, self.cuts
        if not cuts.graph.needs_grad or any(manager is not torch.autocast for manager, _ in self.modes):
            return []
        written = dict.fromkeys(memory.storage.get(each) for node in self.members for each in written_by(node))
        if not (owners := [memory.owner[storage] for storage in written if storage is not None]):
            return []
        fixed = {memory.storage.get(view) for view in memory.views if cuts.roles[view] is not Role.DERIVED}
        return [n for n in owners if cuts.segment_of.get(n, segment) < segment and memory.storage[n] not in fixed]

    def _value(self, node: Node) -> Any:
        if node not in self.local:
            role, example = self.cuts.roles[node], value_of(node)
            if role is Role.SIZE or (role is Role.INPUT and isinstance(example, torch.SymInt)):
                is_shape = isinstance(example, tuple | list)
                self.local[node] = tuple(map(self._size, example)) if is_shape else self._size(example)
            elif role is Role.DERIVED:
                self.local[node] = copy_node(self.graph, node, self._value, self.module)
            elif isinstance(example, torch.SymFloat):
                self.crossings.export(node)
                self.local[node] = self._input(FloatTensor(node), shapes.FLOAT_TENSOR)
            else:
                self.crossings.export(node)
                self.crossings.feeds_a_piece.add(node)
                if node in self.memory.storage:  # an alias that the glue makes has its layout from the owner
                    self.crossings.feeds_a_piece.add(self.memory.owner[self.memory.storage[node]])
                self.local[node] = self._input(node, example)
        return self.local[node]

    def _size(self, size: Any) -> Any:
        expression = shapes.expression(size)
        return expression if isinstance(expression, int) else self._input(Size(expression), size)

    def _input(self, key: Input, example: Any) -> Node:
        if key not in self.placeholders:
            self.placeholders[key] = self.graph.placeholder("v")
            is_written = isinstance(key, Node) and self.memory.is_written(key)
            flags = {IS_WEIGHT: key in self.crossings.weights and not is_written, IS_WRITTEN: is_written}
            self.placeholders[key].meta.update({TRACED: example, **flags})
        return self.placeholders[key]

    def _take_symbols(self) -> None:
        """Make an input of each size symbol that appears in an input's shape."""
        for example in [node.meta[TRACED] for node in self.placeholders.values()]:
            if not shapes.can_be_input(example):
                self.obstacle = f"it takes a {type(example).__name__}"
                continue
            for symbol in shapes.symbols_in(example):
                if (definition := self.cuts.graph.definitions.get(symbol)) is None:
                    self.obstacle = "one of its sizes depends on a value that it is not given"
                else:
                    self.crossings.export(definition)
            for term in shapes.terms_in(example):
                self._take_term(term)

    def _take_term(self, term: torch.SymInt) -> None:
        definitions, key = self.cuts.graph.definitions, Size(shapes.expression(term))
        if key not in self.symbols and definitions.keys() >= set(shapes.symbols_in(term)):
            self.symbols[key] = value_of(definitions[key.expression]) if key.expression in definitions else term
            self._input(key, self.symbols[key])

    def finish(self) -> Unit:
        inputs = list({**self.symbols, **self.placeholders})  # symbols first, in the order in which they appear
        outputs = [*self.cloned, *(node for node in self.members if node in self.crossings.exported)]
        detached = {node for node in outputs if self._gets_no_gradient(node, [*inputs, *outputs])}
        results = [self.local[node] for node in outputs]
        self.graph.output(
            tuple(
                self.graph.call_method("detach", (each,)) if node in detached else each
                for node, each in zip(outputs, results, strict=True)
            )
        )
        for key in reversed(inputs):
            if (first := next(iter(self.graph.nodes))) is not self.placeholders[key]:
                first.prepend(self.placeholders[key])
        changed = [*(set(outputs) - detached), *(each for node in self.members for each in written_by(node))]
        needs_grad = any(map(nodes.needs_grad, changed))
        piece = Piece(
            graph=self.graph,
            examples=[self.placeholders[key].meta[TRACED] for key in inputs],
            symbols=list(self.symbols.values()),
            modes=self.modes,
            needs_grad=needs_grad,
            size=sum(not nodes.is_item_access(node) and node not in self.memory.views for node in self.members),
            obstacle=self.obstacle,
            unsaved_outputs=self._note_unsaved(outputs) if needs_grad and self.cuts.graph.is_training else frozenset(),
        )
        return Unit(self.members, inputs, outputs, piece, self._owners(inputs, outputs), detached)

    def _note_unsaved(self, outputs: list[Node]) -> frozenset[int]:
        """Find the inputs and outputs that the caller may overwrite before backward, because eager does not save them.

        Such inputs get the flag `IS_EXPOSED`, and the outputs' positions are returned. Every output is taken to reach
        the caller, or the last of several equal layers would compile differently from the others.
        """
        storage, exposed = self.memory.storage, self.crossings.exposed
        inputs = [key for key in self.placeholders if isinstance(key, Node) and storage.get(key) in exposed]
        differentiated = [node for node in self.members if node in self.cuts.differentiated]
        unsaved = saved_in_eager.unsaved({storage.get(node) for node in (*inputs, *outputs)}, differentiated)
        for node in inputs:
            self.placeholders[node].meta[IS_EXPOSED] = storage[node] in unsaved
        return frozenset(position for position, node in enumerate(outputs) if storage.get(node) in unsaved)

    def _gets_no_gradient(self, node: Node, crossing: list[Any]) -> bool:
        """Whether no gradient reaches this output, such as a logged statistic. A gradient of zeros could give NaN."""
        example = value_of(node)
        if not (self.cuts.graph.is_training and shapes.is_plain_tensor(example) and example.requires_grad):
            return False
        sharing = [each for each in crossing if self.memory.storage.get(each) == self.memory.storage.get(node)]
        return node not in self.cuts.differentiated and sharing == [node]

    def _owners(self, inputs: list[Input], outputs: list[Node]) -> list[int]:
        given = [self.memory.storage.get(k) if isinstance(k, Node) and k not in self.cloned else None for k in inputs]
        storages = [*given, *map(self.memory.storage.get, outputs)]
        return [
            position if storage is None else storages.index(storage)
            for position, storage in enumerate(storages[len(inputs) :], len(inputs))
        ]
