"""Serialising FX nodes as a *script*: a list of instructions that can be stored, fingerprinted, and run op by op."""

import json
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from magi_compiler._torch import arrays, blocks, shapes, triton
from magi_compiler.fingerprint.literals import try_source
from magi_compiler.fingerprint.references import Made, Reference, keep_live, reference_to
from magi_compiler.graph import launches, nodes
from magi_compiler.runtime.script import (
    CallFunction,
    CallMethod,
    CallPiece,
    Enter,
    Free,
    GetItem,
    Group,
    Instruction,
    Leave,
    Operand,
    Return,
    Script,
    last_uses,
)
from magi_compiler.runtime.subgraphs import load_subgraph


@dataclass(frozen=True, eq=False)
class Constant:
    """The `target` of a node that returns a fixed object, such as a subgraph. It replaces a `get_attr` node."""

    value: Any
    __name__ = "constant"

    def __call__(self) -> Any:
        return self.value


@dataclass(frozen=True)
class ScriptValue:
    """A variable of the script being written. The wrapper tells its number from an int constant."""

    number: int


@dataclass(frozen=True)
class Draft:
    """A serialised graph (a *script*), with the live object behind each of its global names."""

    script: Script
    objects: dict[str, Any]


class Writer:
    """Builds a script, one instruction at a time. An argument is a `ScriptValue` or any constant object."""

    def __init__(self, inputs: int) -> None:
        self.inputs = [ScriptValue(number) for number in range(inputs)]
        self._count = inputs
        self._instructions: list[Instruction] = []
        self._objects: dict[int, tuple[str, Any]] = {}

    def add(self, instruction: Instruction) -> None:
        self._instructions.append(instruction)

    def new_value(self) -> ScriptValue:
        self._count += 1
        return ScriptValue(self._count - 1)

    def call(self, function: Any, *args: Any, **kwargs: Any) -> ScriptValue:
        return self.call_with(function, args, kwargs)

    def call_with(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> ScriptValue:
        """Emit a call of `function`, which is any callable or the name of a method of the first argument."""
        result, operands = self.new_value(), self.operands(args)
        keywords = {name: self.operand(each) for name, each in kwargs.items()}
        if function is operator.getitem:
            self.add(GetItem(result.number, operands))
        elif isinstance(function, str):
            self.add(CallMethod(result.number, function, operands, keywords))
        else:
            self.add(CallFunction(result.number, self._global(_portable(function)), operands, keywords))
        return result

    def copy(self, node: Node, substitute: Callable[[Node], Any]) -> Any:
        """Emit the call that an FX node makes. `substitute` maps each of its input nodes to a script operand."""
        if isinstance(node.target, Constant):
            return node.target.value
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), substitute)
        keywords = launches.portable(dict(kwargs)) if nodes.name_of(node) == triton.LAUNCH else kwargs
        return self.call_with(node.target, args, keywords)

    def operands(self, values: Sequence[Any]) -> list[Operand]:
        return list(map(self.operand, values))

    def operand(self, value: Any) -> Operand:
        if isinstance(value, ScriptValue):
            return value.number
        if (source := try_source(value)) is not None:
            return source
        if isinstance(value, slice):
            return Group("slice", self.operands((value.start, value.stop, value.step)))
        if isinstance(value, dict):
            return Group("dict", self.operands([each for item in value.items() for each in item]))
        if isinstance(value, list):
            return Group("list", self.operands(value))
        if isinstance(value, tuple):
            return Group(self._global(type(value)) if hasattr(value, "_fields") else "tuple", self.operands(value))
        return self._global(value)

    def _global(self, value: Any) -> str:
        """The script's global name for an object. Names go by order of use, so equal graphs give equal scripts."""
        return self._objects.setdefault(id(value), (f"g{len(self._objects)}", value))[0]

    def finish(self, result: Any) -> Draft:
        self.add(Return([self.operand(result)]))
        objects, live = dict(self._objects.values()), list[Any]()
        names = {name: _reference(value) or keep_live(value, live) for name, value in objects.items()}
        return Draft(Script(len(self.inputs), _with_frees(self._instructions), names, live), objects)


def _portable(function: Any) -> Any:
    """Replace Dynamo's NumPy wrapper or checkpoint op by a callee that works without Dynamo. Others are unchanged."""
    recipe = arrays.recipe_of(function)
    return blocks.for_eager(function) if recipe is None else Made(arrays.numpy_call, (recipe,))


def _reference(value: Any) -> Reference | None:
    """A storable reference to an object, or None. A subgraph becomes a script, unless its op attaches options."""
    if not isinstance(value, GraphModule):
        return reference_to(value)
    script = write_graph(value.graph, value).script
    if script.live or shapes.subgraph_options(value):
        return None
    return reference_to(Made(load_subgraph, (json.dumps(script.to_json()),)))


def callees_in(objects: dict[str, Any]) -> Iterator[Any]:
    """Yield the functions and other objects that a script names, looking inside any subgraphs among them."""
    for value in objects.values():
        yield from callees_in(write_graph(value.graph, value).objects) if isinstance(value, GraphModule) else [value]


def _with_frees(instructions: Sequence[Instruction]) -> list[Instruction]:
    """Add the instructions that free each value after its last use. A result that has no use is not kept at all."""
    last_use = last_uses(instructions)
    dying = defaultdict(list)
    for value, position in last_use.items():
        dying[position].append(value)
    found: list[Instruction] = []
    for position, each in enumerate(instructions):
        dead = dying[position]
        if isinstance(each, CallPiece):
            each, dead = each._replace(frees=dead), [value for value in each.results if value not in last_use]
        elif isinstance(each, Enter | Leave | Free | Return):
            dead = []
        elif each.result not in last_use:
            each = each._replace(result=None)
        found += [each, Free(dead)] if dead else [each]
    return found


def write_graph(graph: Graph, owner: GraphModule | None = None) -> Draft:
    """Serialise a whole graph as a script. Without an `owner`, its `get_attr` nodes must have become `Constant`s."""
    inputs = graph.find_nodes(op="placeholder")
    writer = Writer(len(inputs))
    values: dict[Node, Any] = dict(zip(inputs, writer.inputs, strict=True))
    for node in graph.nodes:
        if node.op == "get_attr":
            values[node] = operator.attrgetter(node.target)(owner)
        elif node.op not in ("placeholder", "output"):
            values[node] = writer.copy(node, values.__getitem__)
    return writer.finish(torch.fx.map_arg(graph.output_node().args[0], values.__getitem__))
