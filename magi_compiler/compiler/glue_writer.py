"""Writing the script (the *glue*) that replaces a graph. It calls the compiled subgraphs and the ops between them."""

import math
import operator
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx import Node

from magi_compiler._torch import distributed, library, shapes
from magi_compiler._torch.blocks import ModesRestoredOnError
from magi_compiler._torch.generated import float_as_tensor
from magi_compiler.fingerprint.references import Made
from magi_compiler.graph import gathers, nodes
from magi_compiler.graph.contexts import manager_of
from magi_compiler.graph.nodes import value_of
from magi_compiler.graph.roles import Role
from magi_compiler.graph.split import FloatTensor, Input, Size, Split, Unit
from magi_compiler.graph.writer import Draft, ScriptValue, Writer
from magi_compiler.ops import direct
from magi_compiler.ops.outputs import conform
from magi_compiler.runtime.cuda import schedule
from magi_compiler.runtime.script import STREAM, CallFunction, CallPiece, Enter, Evaluate, Leave


def write_glue(split: Split, streamed: Collection[int]) -> tuple[Draft, list[list[int]]]:
    """Write the script that calls the pieces, and list the offloaded weights that each fetch copies to the GPU.

    `streamed` has the positions of the offloaded inputs. A `unit` is one piece or op, with the fetch before it.
    """
    glue = _GlueWriter(split, streamed)
    glue.begin()
    calls = 0
    for number, unit in enumerate(split.units):
        glue.gather(number)
        with glue.unit(unit.inputs, unit.outputs):
            if unit.piece is None:
                glue.run(unit.members[0])
            else:
                glue.call_piece(calls, unit)
        calls += unit.piece is not None
    glue.gather(len(split.units))
    results = split.graph.output.all_input_nodes
    with glue.unit(results, results):
        return glue.writer.finish(torch.fx.map_arg(split.graph.output.args[0], glue.value)), glue.fetches


def _gathers_by_unit(split: Split) -> list[list[Node]]:
    """List the hoisted all-gathers of sharded weights for each piece or op, and last those after the final one."""
    ends = {unit.members[-1] for unit in split.units}
    found: list[list[Node]] = [[]]
    for node in (node for segment in split.cuts.segments for node in segment.nodes):
        if node in ends:
            found.append([])
        elif split.cuts.roles[node] is Role.HOST and gathers.is_gather(node):
            found[-1].append(node)
    return found


class _GlueWriter:
    """Emits the glue script step by step, and tracks the script's value for each node of the graph."""

    def __init__(self, split: Split, streamed: Collection[int]) -> None:
        self.split, self.graph, self.roles, self.memory = split, split.graph, split.cuts.roles, split.graph.memory
        self.writer = Writer(len(self.graph.inputs))
        self.values: dict[Node, Any] = dict(zip(self.graph.inputs, self.writer.inputs, strict=True))
        self.sizes: dict[Any, ScriptValue] = {}
        self.leaving = set(self.graph.contexts.exits.values())
        self.streamed = {self.graph.inputs[position]: number for number, position in enumerate(streamed)}
        self.streamed_storages = {self.memory.storage[node] for node in self.streamed}
        self.stream = self.writer.new_value() if streamed else None
        self.fetches: list[list[int]] = []
        self.gathers = _gathers_by_unit(split)
        # Every rank must issue its collectives in one order, so this depends on no timing and no shard's size.
        self.starting: list[list[Node]] = [[] for _ in self.gathers]
        for start, own in zip(schedule.fixed_starts(list(map(len, self.gathers))), self.gathers, strict=True):
            self.starting[start] += own

    def begin(self) -> None:
        """Emit the prologue: enter whole-call contexts, materialise zero tensors, and unwrap tensor subclasses."""
        contexts = self.graph.contexts
        if contexts.zones or any(self.roles[node] is Role.COMPUTE for node in contexts.exits):
            self._enter(self.writer.call(ModesRestoredOnError))
        if self.stream is not None:
            weights = self.writer.operand([self.values[node] for node in self.streamed])
            self.writer.add(CallFunction(self.stream.number, STREAM, [weights], {}))
            self._enter(self.stream)
        for node in self.graph.inputs:
            if node.meta.get(nodes.HAS_NO_MEMORY):  # a kernel would read from address 0
                self.values[node] = self.writer.call("clone", self.values[node])
                self._conform(node, "An argument of zeros")
        for node in self.graph.order:
            if node.meta.get(nodes.IS_INNER_TENSOR):  # all at once, so that no Python runs between the layers
                self.value(node)

    def _enter(self, manager: ScriptValue) -> None:
        self.writer.add(Enter([manager.number]))

    @contextmanager
    def unit(self, inputs: Iterable[Input], outputs: list[Node]) -> Iterator[None]:
        """Emit the copy to the GPU of one piece's or op's offloaded weights. Code in the block uses the copies."""
        weights = list(dict.fromkeys(self._weights_behind(inputs))) if self.streamed else []
        on_host = {node: self.values[node] for node in weights}
        if weights or (self.streamed and outputs and not nodes.is_item_access(outputs[0])):
            fetched = self.writer.call("fetch", self.stream)
            self.fetches.append([self.streamed[node] for node in weights])
            outliving = {self.memory.storage.get(node) for node in outputs}
            for index, node in enumerate(weights):
                self.values[node] = self.writer.call(operator.getitem, fetched, index)
                if self.memory.storage[node] in outliving:  # the copy is freed at the next fetch
                    self.values[node] = self.writer.call("clone", self.values[node])
        yield
        self.values.update(on_host)

    def gather(self, unit: int) -> None:
        """Before step number `unit`, emit the all-gathers that are due to start, and wait for those that it needs."""
        for node in self.starting[unit]:
            with self._grad_mode_of(node):
                args, kwargs = self._arguments(node) if gathers.method_of(node) == "redistribute" else ((), {})
                source = self.value(node.all_input_nodes[0])
                self.values[node] = self.writer.call(distributed.start_gather, source, *args, **kwargs)
        for node in self.gathers[unit]:
            with self._grad_mode_of(node):
                self.values[node] = gathered = self.writer.call(distributed.finish_gather, self.values[node])
                if (local := gathers.local_result(node)) is not None:
                    args, kwargs = self._arguments(local)
                    self.values[local] = self.writer.call("to_local", gathered, *args, **kwargs)
                    self._conform(local, "A gathered weight")

    def _arguments(self, method: Node) -> Any:
        _, args, kwargs = distributed.method_call(method)
        return torch.fx.map_arg((tuple(args), dict(kwargs)), self.value)

    @contextmanager
    def _grad_mode_of(self, gather: Node) -> Iterator[None]:
        if self.graph.toggles_grad:
            self._enter(self.writer.call(torch.set_grad_enabled, nodes.needs_grad(gather)))
        yield
        if self.graph.toggles_grad:
            self.writer.add(Leave())

    def _weights_behind(self, inputs: Iterable[Input]) -> Iterator[Node]:
        for node in (each for each in inputs if isinstance(each, Node)):
            if node in self.streamed:
                yield node
            elif self.roles[node] is Role.DERIVED:
                yield from self._weights_behind(node.all_input_nodes)

    def value(self, node: Node) -> Any:
        if node in self.values:
            return self.values[node]
        example = value_of(node)
        if self.roles[node] is Role.SIZE:
            return tuple(map(self._size, example)) if isinstance(example, tuple | list) else self._size(example)
        if node.op == "get_attr":
            return operator.attrgetter(str(node.target))(self.split.module)
        made = self.writer.copy(node, self.value)
        # The base of a written view may be replaced by its clone, and that of a streamed weight's by a new copy.
        if not self.memory.is_written(node) and self.memory.storage.get(node) not in self.streamed_storages:
            self.values[node] = made
        return made

    def _size(self, size: Any) -> Any:
        return self._expression(shapes.expression(size))

    def _expression(self, expression: Any) -> Any:
        if isinstance(expression, int):
            return expression
        if expression in self.graph.definitions:
            return self.value(self.graph.definitions[expression])
        if expression.is_Symbol:  # a changing float, from which `arange` has taken its length
            floats = (each for each in self.graph.order if isinstance(value_of(each), torch.SymFloat))
            return self.value(next(each for each in floats if shapes.expression(value_of(each)) == expression))
        if expression not in self.sizes:
            template, symbols = shapes.python_template(expression)
            operands = self.writer.operands([math, *map(self._expression, symbols)])
            self.sizes[expression] = self.writer.new_value()
            self.writer.add(Evaluate(self.sizes[expression].number, template, operands))
        return self.sizes[expression]

    def _input(self, key: Input) -> Any:
        if isinstance(key, FloatTensor):
            return self.writer.call(float_as_tensor, self.value(key.node))
        return self._expression(key.expression) if isinstance(key, Size) else self.value(key)

    def call_piece(self, call: int, unit: Unit) -> None:
        operands = self.writer.operands(list(map(self._input, unit.inputs)))
        self.values.update({node: self.writer.new_value() for node in unit.outputs})
        self.writer.add(CallPiece([self.values[node].number for node in unit.outputs], call, operands))
        for node in unit.outputs:
            if node in self.split.feeds_a_piece:
                self._conform(node, "A value between two pieces")

    def run(self, node: Node) -> None:
        if self.graph.contexts.exits.get(node) is not None:
            self._enter(self.writer.call(manager_of(node), *node.args))
        elif node in self.leaving:
            self.writer.add(Leave())
        else:
            self.values[node] = self._direct_call(node) or self.writer.copy(node, self.value)
            if node.users:
                producer = nodes.producer_of(node)
                self._conform(node, f"An output of {nodes.op_name(producer) or nodes.name_of(producer)}")

    def _direct_call(self, node: Node) -> ScriptValue | None:
        tensors = nodes.tensors_in([value_of(each) for each in node.all_input_nodes])
        devices = {tensor.device.type for tensor in tensors}
        # With autograd on, a kernel that used a weight of its own would start a graph that the dispatcher cuts off.
        is_inference = not torch.is_grad_enabled() and not self.graph.toggles_grad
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
        return self.writer.call_with(Made(direct.kernel_caller, (name, devices.pop())), args, kwargs)

    def _conform(self, node: Node, origin: str) -> None:
        """Emit a call that puts the node's value in the traced layout, which compiled code expects."""
        example, memory = self.split.moved.get(node, value_of(node)), self.memory
        # In a graph that is not cut, an example may show a later shape, and no piece follows.
        if not (self.graph.is_cuttable and shapes.is_plain_tensor(example) and node in memory.storage):
            return
        is_alias = memory.owner[memory.storage[node]] is not node
        if is_alias and (memory.is_written(node) or self.roles[node] is Role.GLUE):  # a copy would not alias
            return
        for symbol in shapes.symbols_in(example):
            definition = self.graph.definitions.get(symbol)
            if definition is None or not self._can_evaluate(definition, node):
                return
        layout = (tuple(map(self._size, example.shape)), tuple(map(self._size, example.stride())))
        self.values[node] = self.writer.call(conform, self.values[node], *layout, example.dtype, origin)

    def _can_evaluate(self, definition: Node, after: Node) -> bool:
        return definition in self.values or all(n is after or n.op == "placeholder" for n in definition.all_input_nodes)
