"""Keeping the fake tensors in a graph's `meta` up to date while a pass changes it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node

from magi_compiler._torch import fx, memory, shapes
from magi_compiler._torch.dynamo import watch
from magi_compiler._torch.dynamo.layer_reuse import fake_copies
from magi_compiler.graph import nodes
from magi_compiler.graph.effects import EFFECTS
from magi_compiler.graph.nodes import value_of


class RefusedCall(Exception):
    """A call that a pass wanted to insert cannot run on its operands."""


@contextmanager
def rewritten(module: GraphModule) -> Iterator[None]:
    """After a user's pass, update the changed nodes' fake values. Raises if the graph's signature has changed."""
    graph = module.graph
    inputs, results = graph.find_nodes(op="placeholder"), _results(module)
    before = {node: _call_of(node) for node in graph.nodes}
    mode = shapes.fake_mode_of(nodes.tensors_in([value_of(node) for node in graph.nodes]))
    yield
    graph.lint()
    if module.graph is not graph or graph.find_nodes(op="placeholder") != inputs:
        raise ValueError("it changed the graph's inputs")
    for node in graph.nodes:
        if node.op not in ("placeholder", "output") and before.get(node) != _call_of(node):
            node.meta.setdefault(fx.MODULE_STACK, nodes.module_calls(next(iter(node.users), node.prev)))
            evaluate(node, mode)
    if _results(module) != results:
        raise ValueError("it changed the number, shapes or dtypes of the graph's outputs")
    module.recompile()


def insert_call(place: Node, target: Any, /, *args: Any, **kwargs: Any) -> Node:
    """Insert a call without gradients before `place`, in the same module. `target` is a function or a method's name.

    If the call raises on the operands' fake values, nothing is inserted and `RefusedCall` is raised.
    """
    with place.graph.inserting_before(place):
        node = place.graph.create_node(
            "call_method" if isinstance(target, str) else "call_function", target, args, kwargs
        )
    node.meta[fx.MODULE_STACK] = nodes.module_calls(place)
    try:
        with torch.no_grad():
            evaluate(node, shapes.fake_mode_of(nodes.tensors_in(list(map(value_of, node.all_input_nodes)))))
    except Exception as error:  # torch's ops refuse their operands with many classes of error
        place.graph.erase_node(node)
        raise RefusedCall(f"{target}: {error}") from error
    return node


def dispatched_by(node: Node) -> tuple[Any, list[Any]]:
    """Run a copy of a pure node. Returns its fake value, and (op, args, kwargs, result) for each op that it ran."""
    calls: list[Any] = []
    with node.graph.inserting_before(node):
        copy = node.graph.node_copy(node)
    try:
        evaluate(copy, value_of(node).fake_mode, calls)
        return value_of(copy), calls
    except Exception as error:  # it may need a context of the trace, such as autocast
        raise RefusedCall(f"{node.target}: {error}") from error
    finally:
        node.graph.erase_node(copy)


def evaluate(node: Node, mode: Any, calls: list[Any] | None = None) -> None:
    """Run a new or changed node on its operands' fake values, and record its own value and its effects."""
    assert node.graph.owning_module is not None
    interpreter = Interpreter(node.graph.owning_module, garbage_collect_values=False)
    interpreter.env = {source: value_of(source) for source in node.all_input_nodes}
    for operand in nodes.tensors_in(list(interpreter.env.values())):
        fake_copies.take_storage(operand)
    node.meta.pop(EFFECTS, None)
    node.meta.pop(memory.ORIGINAL, None)
    with mode, watch.observing(node, mode, list(interpreter.env.values()), calls):
        node.meta[fx.EXAMPLE_VALUE] = interpreter.run_node(node)


def strides_of(node: Node) -> list[Any]:
    """The strides of the node's tensors, except in dims of size 1."""
    tensors = nodes.tensors_in(value_of(node))
    return [
        shapes.expression(x.stride(dim)) for x in tensors for dim, size in enumerate(shapes.sizes_of(x)) if size != 1
    ]


def _call_of(node: Node) -> tuple[Any, ...]:
    return node.op, node.target, repr(node.args), repr(node.kwargs)


def _results(module: GraphModule) -> list[Any]:
    found: list[Node] = []
    torch.fx.map_arg(module.graph.find_nodes(op="output")[0].args, found.append)
    return [(each.dtype, str(each.shape)) for each in nodes.tensors_in(list(map(value_of, found)))]
