"""Building the pieces that a plan calls for."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from magi_compiler._torch import shapes
from magi_compiler.graph import nodes
from magi_compiler.graph.contexts import MANAGERS
from magi_compiler.graph.effects import written_by
from magi_compiler.graph.nodes import TRACED, value_of
from magi_compiler.graph.piece import IS_WEIGHT, IS_WRITTEN, Mode, Piece, copy_node
from magi_compiler.graph.plan import Plan, Role


@dataclass(frozen=True)
class Size:
    expression: Any


@dataclass(frozen=True)
class FloatTensor:
    node: Node


Input = Node | Size | FloatTensor


@dataclass
class Step:
    """One thing that the glue does: it calls a piece, or runs one node."""

    members: list[Node]
    inputs: list[Input]
    outputs: list[Node] = field(default_factory=list)
    piece: Piece | None = None
    # Count the inputs and then the outputs. For each output of a piece, the first value that has its memory.
    owners: list[int] = field(default_factory=list)


class Split:
    def __init__(self, module: GraphModule, plan: Plan, weights: Iterable[int]) -> None:
        """`weights` lists the positions of the inputs that are parameters."""
        self.module, self.plan = module, plan
        self.weights = {plan.inputs[position] for position in weights}
        self.exported: set[Node] = set()  # values that are used outside their segment
        self.feeds_a_piece: set[Node] = set()
        found: list[_PieceBuilder | Step] = []
        modes: dict[Node, Mode] = {}
        entered_by = {leave: enter for enter, leave in plan.contexts.exits.items()}
        for index, segment in enumerate(plan.segments):
            members = (node for node in segment.nodes if plan.roles[node] is Role.COMPUTE)
            if any(node not in plan.contexts.exits and node not in entered_by for node in members):
                found.append(_PieceBuilder(self, index, tuple(modes.values())))
            for node in (node for node in segment.nodes if plan.roles[node] is Role.GLUE):
                self.export_sources(node)
                found.append(Step([node], list(node.all_input_nodes), [node]))
                if node in plan.contexts.exits:
                    modes[node] = (MANAGERS[nodes.name_of(node)], node.args)
                modes.pop(entered_by.get(node, plan.output), None)
        self.export_sources(plan.output)
        self.steps = [each if isinstance(each, Step) else each.finish() for each in found]

    @property
    def pieces(self) -> list[Piece]:
        """One for each call."""
        return [step.piece for step in self.steps if step.piece is not None]

    def export_sources(self, user: Node) -> None:
        """Note what the glue needs in order to evaluate `user`."""
        for node in user.all_input_nodes:
            self.export(node)

    def export(self, node: Node) -> None:
        if node not in self.exported:
            self.exported.add(node)
            if self.plan.roles[node] in (Role.DERIVED, Role.HOST):
                self.export_sources(node)


class _PieceBuilder:
    def __init__(self, split: Split, index: int, modes: tuple[Mode, ...]) -> None:
        self.split, self.plan, self.index, self.modes = split, split.plan, index, modes
        self.graph = Graph()
        self.placeholders: dict[Input, Node] = {}
        self.examples: dict[Input, Any] = {}
        self.local: dict[Node, Any] = {}
        self.symbols: list[torch.SymInt] = []
        self.obstacle: str | None = None
        self.members = [node for node in self.plan.segments[index].nodes if self.plan.roles[node] is Role.COMPUTE]
        self.cloned = self._values_to_clone()
        for node in self.cloned:
            self.local[node] = self.graph.call_method("clone", (self.value(node),))
        for node in self.members:
            self.local[node] = copy_node(self.graph, node, self.value, split.module)
        self.inputs = self._ordered_inputs()
        self.outputs: list[Node] = []

    def _values_to_clone(self) -> list[Node]:
        """An earlier piece may have saved a value for backward that eager did not, so this one writes to a copy."""
        memory, plan = self.plan.memory, self.plan
        if not plan.needs_grad or any(manager is not torch.autocast for manager, _ in self.modes):
            return []
        written = dict.fromkeys(memory.storage.get(each) for node in self.members for each in written_by(node))
        owners = [memory.owner[storage] for storage in written if storage is not None]
        fixed = (
            {memory.storage[view] for view in memory.views if plan.roles[view] is not Role.DERIVED} if owners else ()
        )
        return [n for n in owners if plan.segment_of.get(n, self.index) < self.index and memory.storage[n] not in fixed]

    def value(self, node: Node) -> Any:
        if node not in self.local:
            role, example = self.plan.roles[node], value_of(node)
            if role is Role.SIZE or (role is Role.INPUT and isinstance(example, torch.SymInt)):
                self.local[node] = (
                    tuple(map(self._size, example)) if isinstance(example, tuple | list) else self._size(example)
                )
            elif role is Role.DERIVED:
                self.local[node] = copy_node(self.graph, node, self.value, self.split.module)
            elif isinstance(example, torch.SymFloat):
                self.split.export(node)
                self.local[node] = self._input(FloatTensor(node), shapes.FLOAT_TENSOR)
            else:
                self.split.export(node)
                self.split.feeds_a_piece.add(node)
                self.local[node] = self._input(node, example)
        return self.local[node]

    def _size(self, size: Any) -> Any:
        expression = shapes.expression(size)
        return expression if isinstance(expression, int) else self._input(Size(expression), size)

    def _input(self, key: Input, example: Any) -> Node:
        if key not in self.placeholders:
            self.placeholders[key], self.examples[key] = self.graph.placeholder("v"), example
            is_written = isinstance(key, Node) and self.plan.memory.is_written(key)
            flags = {IS_WEIGHT: key in self.split.weights and not is_written, IS_WRITTEN: is_written}
            self.placeholders[key].meta.update({TRACED: example, **flags})
        return self.placeholders[key]

    def _ordered_inputs(self) -> list[Input]:
        """Every symbol in an input's shape is an input too. Symbols come first, in the order in which they appear."""
        symbols: dict[Input, None] = {}
        for example in list(self.examples.values()):
            if not shapes.can_be_input(example):
                self.obstacle = f"it takes a {type(example).__name__}"
                continue
            for symbol in shapes.symbols_in(example):
                if (definition := self.plan.definitions.get(symbol)) is None:
                    self.obstacle = "one of its sizes depends on a value that it is not given"
                elif Size(symbol) not in symbols:
                    self.split.export(definition)
                    self._input(Size(symbol), value_of(definition))
                    self.symbols.append(value_of(definition))
                    symbols[Size(symbol)] = None
        storages = [self.plan.memory.storage.get(key) for key in self.examples if isinstance(key, Node)]
        if any(storages.count(storage) > 1 for storage in self.plan.memory.written.intersection(storages)):
            self.obstacle = "memory that is written to reaches it through two inputs"
        return list({**symbols, **self.placeholders})

    def finish(self) -> Step:
        self.outputs = [*self.cloned, *(node for node in self.members if node in self.split.exported)]
        self.graph.output(tuple(self.local[node] for node in self.outputs))
        for key in reversed(self.inputs):
            if (first := next(iter(self.graph.nodes))) is not self.placeholders[key]:
                first.prepend(self.placeholders[key])
        changed = [*self.outputs, *(each for node in self.members for each in written_by(node))]
        needs_grad = any(tensor.requires_grad for node in changed for tensor in nodes.tensors_in(value_of(node)))
        examples = [self.examples[key] for key in self.inputs]
        size = sum(not nodes.is_item_access(node) and node not in self.plan.memory.views for node in self.members)
        piece = Piece(self.graph, examples, self.symbols, self.modes, needs_grad, size, self.obstacle)
        return Step(self.members, self.inputs, self.outputs, piece, self._owners())

    def _owners(self) -> list[int]:
        inputs = [None if key in self.cloned else key for key in self.inputs]
        storages = [self.plan.memory.storage.get(each) for each in (*inputs, *self.outputs)]  # type: ignore[arg-type]
        return [
            position if storage is None else storages.index(storage)
            for position, storage in enumerate(storages[len(inputs) :], len(inputs))
        ]
