"""Building the pieces and the glue that a plan calls for."""

import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from magi_compiler._torch import library, shapes
from magi_compiler._torch.kernels import float_as_tensor
from magi_compiler.graph import nodes
from magi_compiler.graph.contexts import MANAGERS
from magi_compiler.graph.nodes import value_of
from magi_compiler.graph.piece import IS_WEIGHT, TRACED, Mode, Piece, copy_node
from magi_compiler.graph.plan import Plan, Role
from magi_compiler.graph.printer import Boxed, Constant, Inline, print_graph
from magi_compiler.naming.references import Made
from magi_compiler.ops import direct
from magi_compiler.ops.outputs import conform


@dataclass(frozen=True)
class _Size:
    expression: Any


@dataclass(frozen=True)
class _FloatTensor:
    node: Node


_Input = Node | _Size | _FloatTensor


class Split:
    """`pieces` has one item for each call that the glue makes."""

    def __init__(self, module: GraphModule, plan: Plan, weights: Iterable[int]) -> None:
        """`weights` lists the positions of the inputs that are frozen parameters."""
        self.module, self.plan = module, plan
        self.weights = {plan.inputs[position] for position in weights}
        self.exported: set[Node] = set()  # values that are used outside their segment
        self.feeds_a_piece: set[Node] = set()
        self._builders: dict[int, _PieceBuilder] = {}
        modes: dict[Node, Mode] = {}
        entered_by = {leave: enter for enter, leave in plan.contexts.exits.items()}
        for index, segment in enumerate(plan.segments):
            if any(plan.roles[node] is Role.COMPUTE for node in segment.nodes):
                self._builders[index] = _PieceBuilder(self, index, tuple(modes.values()))
            for node in (node for node in segment.nodes if plan.roles[node] is Role.GLUE):
                self.export_sources(node)
                if node in plan.contexts.exits:
                    modes[node] = (MANAGERS[nodes.name_of(node)], node.args)
                modes.pop(entered_by.get(node, plan.output), None)
        self.export_sources(plan.output)
        self.pieces = [builder.finish() for builder in self._builders.values()]

    def export_sources(self, user: Node) -> None:
        """Note what the glue needs in order to evaluate `user`."""
        for node in user.all_input_nodes:
            self.export(node)

    def export(self, node: Node) -> None:
        if node not in self.exported:
            self.exported.add(node)
            if self.plan.roles[node] in (Role.DERIVED, Role.HOST):
                self.export_sources(node)

    def glue(self, piece_names: list[str]) -> tuple[str, dict[str, Any]]:
        """The source of the function that stands for the whole graph, given the name to call each piece by."""
        glue = _GlueBuilder(self)
        names = iter(piece_names)
        for index, segment in enumerate(self.plan.segments):
            if index in self._builders:
                glue.call_piece(next(names), self._builders[index])
            for node in segment.nodes:
                if self.plan.roles[node] is Role.GLUE:
                    glue.run(node)
        glue.graph.output(torch.fx.map_arg(self.plan.output.args[0], glue.value))
        return print_graph(glue.graph, boxed=False)


class _PieceBuilder:
    def __init__(self, split: Split, index: int, modes: tuple[Mode, ...]) -> None:
        self.split, self.plan, self.index, self.modes = split, split.plan, index, modes
        self.graph = Graph()
        self.placeholders: dict[_Input, Node] = {}
        self.examples: dict[_Input, Any] = {}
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
        written = dict.fromkeys(memory.storage.get(each) for node in self.members for each in nodes.written_by(node))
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
                self.local[node] = self._input(_FloatTensor(node), shapes.FLOAT_TENSOR)
            else:
                self.split.export(node)
                self.split.feeds_a_piece.add(node)
                self.local[node] = self._input(node, example)
        return self.local[node]

    def _size(self, size: Any) -> Any:
        expression = shapes.expression(size)
        return expression if isinstance(expression, int) else self._input(_Size(expression), size)

    def _input(self, key: _Input, example: Any) -> Node:
        if key not in self.placeholders:
            self.placeholders[key], self.examples[key] = self.graph.placeholder("v"), example
            is_weight = isinstance(key, Node) and key in self.split.weights and not self.plan.memory.is_written(key)
            self.placeholders[key].meta.update({TRACED: example, IS_WEIGHT: is_weight})
        return self.placeholders[key]

    def _ordered_inputs(self) -> list[_Input]:
        """Every symbol in an input's shape is an input too. Symbols come first, in the order in which they appear."""
        symbols: dict[_Input, None] = {}
        for example in list(self.examples.values()):
            if not shapes.can_be_input(example):
                self.obstacle = f"it takes a {type(example).__name__}"
                continue
            for symbol in shapes.symbols_in(example):
                if (definition := self.plan.definitions.get(symbol)) is None:
                    self.obstacle = "one of its sizes depends on a value that it is not given"
                elif _Size(symbol) not in symbols:
                    self.split.export(definition)
                    self._input(_Size(symbol), value_of(definition))
                    self.symbols.append(value_of(definition))
                    symbols[_Size(symbol)] = None
        storages = [self.plan.memory.storage.get(key) for key in self.examples if isinstance(key, Node)]
        if any(storages.count(storage) > 1 for storage in self.plan.memory.written.intersection(storages)):
            self.obstacle = "memory that is written to reaches it through two inputs"
        return list({**symbols, **self.placeholders})

    def finish(self) -> Piece:
        # An unused random draw still advances the generator, so it is returned to keep the compiler from dropping it.
        draws = [n for n in self.members if nodes.is_tensor(n) and nodes.may_draw_random(n) and not self._is_used(n)]
        self.outputs = [*self.cloned, *(n for n in self.members if n in self.split.exported or n in draws)]
        self.graph.output(tuple(self.local[node] for node in self.outputs))
        for key in reversed(self.inputs):
            if (first := next(iter(self.graph.nodes))) is not self.placeholders[key]:
                first.prepend(self.placeholders[key])
        changed = [*self.outputs, *(each for node in self.members for each in nodes.written_by(node))]
        needs_grad = any(tensor.requires_grad for node in changed for tensor in nodes.tensors_in(value_of(node)))
        examples = [self.examples[key] for key in self.inputs]
        return Piece(self.graph, examples, self.symbols, self.modes, needs_grad, self.obstacle)

    def _is_used(self, node: Node) -> bool:
        pending, seen = [node], {node}
        while pending:
            node = pending.pop()
            if node in self.split.exported or nodes.written_by(node):
                return True
            pending += [user for user in node.users if user not in seen]
            seen.update(node.users)
        return False


class _GlueBuilder:
    def __init__(self, split: Split) -> None:
        self.split, self.plan = split, split.plan
        self.graph = Graph()
        self.values: dict[Node, Any] = {node: self.graph.placeholder("v") for node in self.plan.inputs}
        self.sizes: dict[Any, Any] = {}
        self.leaving = {leave for leave in self.plan.contexts.exits.values() if leave is not None}

    def value(self, node: Node) -> Any:
        if node in self.values:
            return self.values[node]
        example = value_of(node)
        if self.plan.roles[node] is Role.SIZE:
            return tuple(map(self._size, example)) if isinstance(example, tuple | list) else self._size(example)
        made = copy_node(self.graph, node, self.value, self.split.module)
        if not self.plan.memory.is_written(node):  # the base of a written view may be replaced by its clone
            self.values[node] = made
        return made

    def _size(self, size: Any) -> Any:
        return self._expression(shapes.expression(size))

    def _expression(self, expression: Any) -> Any:
        if isinstance(expression, int):
            return expression
        if expression in self.plan.definitions:
            return self.value(self.plan.definitions[expression])
        if expression not in self.sizes:
            template, symbols = shapes.python_template(expression)
            operands = (self.graph.call_function(Constant(math)), *map(self._expression, symbols))
            self.sizes[expression] = self.graph.call_function(Inline(template), operands)
        return self.sizes[expression]

    def _input(self, key: _Input) -> Any:
        if isinstance(key, _FloatTensor):
            return self.graph.call_function(float_as_tensor, (self.value(key.node),))
        return self._expression(key.expression) if isinstance(key, _Size) else self.value(key)

    def call_piece(self, name: str, builder: _PieceBuilder) -> None:
        results = self.graph.call_function(Boxed(name), tuple(map(self._input, builder.inputs)))
        for index, node in enumerate(builder.outputs):
            self.values[node] = self.graph.call_function(operator.getitem, (results, index))
        for node in builder.outputs:
            if node in self.split.feeds_a_piece:
                self._conform(node, "A value between two pieces")

    def run(self, node: Node) -> None:
        if self.plan.contexts.exits.get(node) is not None:
            manager = self.graph.call_function(MANAGERS[nodes.name_of(node)], node.args)
            self.graph.call_function(Inline("with {0}:", indent=1), (manager,))
        elif node in self.leaving:
            self.graph.call_function(Inline("pass", indent=-1))
        else:
            self.values[node] = self._direct_call(node) or copy_node(self.graph, node, self.value, self.split.module)
            producer = node.all_input_nodes[0] if nodes.is_item_access(node) else node
            if node.users:
                self._conform(node, f"An output of {nodes.op_name(producer) or nodes.name_of(producer)}")

    def _direct_call(self, node: Node) -> Node | None:
        tensors = nodes.tensors_in([value_of(each) for each in node.all_input_nodes])
        devices = {tensor.device.type for tensor in tensors}
        # With autograd on, a kernel that used a weight of its own would start a graph that the dispatcher cuts off.
        is_inference = not torch.is_grad_enabled() and not self.plan.toggles_grad
        if not (is_inference and library.is_op(node.target) and len(devices) == 1 and devices != {"meta"}):
            return None
        if not all(shapes.is_plain_tensor(each) and not (each.is_conj() or each.is_neg()) for each in tensors):
            return None
        name = library.qualified_name(node.target)
        found = direct.direct_arguments(
            name, node.args, dict(node.kwargs), lambda x: value_of(x) if isinstance(x, Node) else x
        )
        if found is None or shapes.depends_on_data([each.shape for each in nodes.tensors_in(value_of(node))]):
            return None
        args, kwargs = torch.fx.map_arg(found, self.value)
        return self.graph.call_function(
            Constant(Made(direct.kernel_caller, (name, devices.pop()))), tuple(args), kwargs
        )

    def _conform(self, node: Node, origin: str) -> None:
        """Pieces are compiled for the layouts that tracing predicted, which a kernel need not have returned."""
        example, memory = value_of(node), self.plan.memory
        is_own_storage = memory.owner.get(memory.storage.get(node, 0)) is node
        if not (shapes.is_plain_tensor(example) and (is_own_storage or not memory.is_written(node))):
            return
        if node not in memory.storage or (node in memory.views and self.plan.roles[node] is Role.GLUE):
            return
        for symbol in shapes.symbols_in(example):
            definition = self.plan.definitions.get(symbol)
            if definition is None or not self._can_evaluate(definition, node):
                return
        layout = (tuple(map(self._size, example.shape)), tuple(map(self._size, example.stride())))
        self.values[node] = self.graph.call_function(conform, (self.values[node], *layout, example.dtype, origin))

    def _can_evaluate(self, definition: Node, after: Node) -> bool:
        return definition in self.values or all(n is after or n.op == "placeholder" for n in definition.all_input_nodes)
