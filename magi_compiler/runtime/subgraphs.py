"""Rebuilding a stored FX graph, for an op that takes one, such as a checkpoint or `torch.cond`."""

import json
import operator
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from magi_compiler.fingerprint import references
from magi_compiler.fingerprint.literals import from_source
from magi_compiler.runtime.script import CallFunction, CallMethod, GetItem, Group, Operand, Return, Script


def load_subgraph(stored: str) -> GraphModule:
    """Rebuild a GraphModule from a script's JSON. A function would not do, as some of these ops walk the nodes."""
    script = Script.from_json(json.loads(stored))
    names = {name: references.resolve(each, ()) for name, each in script.names.items()}
    root, graph = torch.nn.Module(), Graph()
    values: dict[int | None, Any] = {number: graph.placeholder(f"v{number}") for number in range(script.inputs)}

    def value_of(operand: Operand) -> Any:
        if isinstance(operand, int):
            return values[operand]
        if isinstance(operand, Group):
            items = list(map(value_of, operand.items))
            if operand.kind == "dict":
                return dict(zip(items[::2], items[1::2], strict=True))
            if operand.kind in ("tuple", "list"):
                return tuple(items) if operand.kind == "tuple" else items
            return slice(*items) if operand.kind == "slice" else names[operand.kind](*items)
        if isinstance(names.get(operand), GraphModule):
            setattr(root, operand, names[operand])
            return graph.get_attr(operand)
        return names[operand] if operand in names else from_source(operand)

    for each in script.instructions:
        args = tuple(map(value_of, each.args))
        kwargs = {name: value_of(operand) for name, operand in getattr(each, "kwargs", {}).items()}
        if isinstance(each, CallFunction):
            values[each.result] = graph.call_function(names[each.function], args, kwargs)
        elif isinstance(each, CallMethod):
            values[each.result] = graph.call_method(each.method, args, kwargs)
        elif isinstance(each, GetItem):
            values[each.result] = graph.call_function(operator.getitem, args)
        elif isinstance(each, Return):
            graph.output(args[0])
    return GraphModule(root, graph)
