"""Building the glue: the function that stands for the whole graph, and calls the pieces and the ops between them."""

import math
import operator
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx import Graph, Node

from magi_compiler._torch import library, shapes
from magi_compiler._torch.kernels import float_as_tensor
from magi_compiler._torch.regions import ModesRestoredOnError
from magi_compiler.graph import nodes
from magi_compiler.graph.contexts import MANAGERS
from magi_compiler.graph.nodes import value_of
from magi_compiler.graph.piece import copy_node
from magi_compiler.graph.plan import Role
from magi_compiler.graph.printer import Boxed, Constant, Inline, print_graph
from magi_compiler.graph.split import FloatTensor, Input, Size, Split, Step
from magi_compiler.naming.references import Made
from magi_compiler.ops import direct
from magi_compiler.ops.outputs import conform


def print_glue(split: Split, streamed: Collection[int]) -> tuple[str, dict[str, Any], list[list[int]]]:
    """The source, the objects behind its names, and the weights that each of its turns fetches.

    It calls `piece0`, `piece1` and so on, once each. `streamed` lists the inputs that it is to get from `stream`.
    """
    builder = _GlueBuilder(split, streamed)
    calls = 0
    for step in split.steps:
        with builder.turn(step.inputs, step.outputs):
            if step.piece is None:
                builder.run(step.members[0])
            else:
                builder.call_piece(f"piece{calls}", step)
        calls += step.piece is not None
    results = split.plan.output.all_input_nodes
    with builder.turn(results, results):
        builder.graph.output(torch.fx.map_arg(split.plan.output.args[0], builder.value))
    return *print_graph(builder.graph, boxed=False), builder.turns


class _GlueBuilder:
    def __init__(self, split: Split, streamed: Collection[int]) -> None:
        self.split, self.plan = split, split.plan
        self.graph = Graph()
        self.values: dict[Node, Any] = {node: self.graph.placeholder("v") for node in self.plan.inputs}
        self.sizes: dict[Any, Any] = {}
        self.leaving = {leave for leave in self.plan.contexts.exits.values() if leave is not None}
        self.streamed = {self.plan.inputs[position]: number for number, position in enumerate(streamed)}
        self.streamed_storages = {self.plan.memory.storage[node] for node in self.streamed}
        self.turns: list[list[int]] = []
        compiled_in = (node for node in self.plan.contexts.exits if self.plan.roles[node] is Role.COMPUTE)
        if self.plan.contexts.zones or any(compiled_in):
            restoring = self.graph.call_function(ModesRestoredOnError)
            self.graph.call_function(Inline("with {0}:", indent=1), (restoring,))
        if streamed:
            self.stream = self.graph.call_function(Boxed("stream"), tuple(self.values[node] for node in self.streamed))
            self.graph.call_function(Inline("with {0}:", indent=1), (self.stream,))

    @contextmanager
    def turn(self, inputs: Iterable[Input], outputs: list[Node]) -> Iterator[None]:
        """Inside, the streamed weights behind the inputs stand for their copies on the device."""
        weights = list(dict.fromkeys(self._weights_behind(inputs))) if self.streamed else []
        on_host = {node: self.values[node] for node in weights}
        if weights or (self.streamed and outputs and not nodes.is_item_access(outputs[0])):
            fetched = self.graph.call_method("fetch", (self.stream,))
            self.turns.append([self.streamed[node] for node in weights])
            outliving = {self.plan.memory.storage.get(node) for node in outputs}
            for index, node in enumerate(weights):
                self.values[node] = self.graph.call_function(operator.getitem, (fetched, index))
                if self.plan.memory.storage[node] in outliving:  # the copy is freed at the next turn
                    self.values[node] = self.graph.call_method("clone", (self.values[node],))
        yield
        self.values.update(on_host)

    def _weights_behind(self, inputs: Iterable[Input]) -> Iterator[Node]:
        for node in (each for each in inputs if isinstance(each, Node)):
            if node in self.streamed:
                yield node
            elif self.plan.roles[node] is Role.DERIVED:
                yield from self._weights_behind(node.all_input_nodes)

    def value(self, node: Node) -> Any:
        if node in self.values:
            return self.values[node]
        example = value_of(node)
        if self.plan.roles[node] is Role.SIZE:
            return tuple(map(self._size, example)) if isinstance(example, tuple | list) else self._size(example)
        made = copy_node(self.graph, node, self.value, self.split.module)
        # The base of a written view may be replaced by its clone, and that of a streamed weight's by a new copy.
        if not self.plan.memory.is_written(node) and self.plan.memory.storage.get(node) not in self.streamed_storages:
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

    def _input(self, key: Input) -> Any:
        if isinstance(key, FloatTensor):
            return self.graph.call_function(float_as_tensor, (self.value(key.node),))
        return self._expression(key.expression) if isinstance(key, Size) else self.value(key)

    def call_piece(self, name: str, step: Step) -> None:
        results = self.graph.call_function(Boxed(name), tuple(map(self._input, step.inputs)))
        for index, node in enumerate(step.outputs):
            self.values[node] = self.graph.call_function(operator.getitem, (results, index))
        for node in step.outputs:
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
        if node not in memory.storage or (self.plan.roles[node] is Role.GLUE and not is_own_storage):
            return
        if not self.plan.is_cuttable:  # its example may show a later shape, and no piece follows
            return
        for symbol in shapes.symbols_in(example):
            definition = self.plan.definitions.get(symbol)
            if definition is None or not self._can_evaluate(definition, node):
                return
        layout = (tuple(map(self._size, example.shape)), tuple(map(self._size, example.stride())))
        self.values[node] = self.graph.call_function(conform, (self.values[node], *layout, example.dtype, origin))

    def _can_evaluate(self, definition: Node, after: Node) -> bool:
        return definition in self.values or all(n is after or n.op == "placeholder" for n in definition.all_input_nodes)
