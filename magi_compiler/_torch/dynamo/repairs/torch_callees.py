"""What a node of the graph looks up by name inside torch, where a monkey-patch can replace it.

Dynamo does not trace `F.multi_head_attention_forward`, and so never sees it call `F.scaled_dot_product_attention`.
Nor does it look up a method of a tensor. Each such name is guarded, and a call that reaches a patch is a graph break.
"""

import functools
import operator
import re
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch._dynamo import utils
from torch.fx import GraphModule, Node

from magi_compiler._torch import fx, versions
from magi_compiler._torch.dynamo.breaks import break_graph
from magi_compiler._torch.patches import WRONG_RESULT, Patches, Wrap, repair
from magi_compiler.code_names import dotted_names

_HOMES = ("torch.nn.functional", "torch.functional", "torch._tensor")  # of the Python functions that become nodes
_NAMESPACES = re.compile(r"torch(\.(_C|nn|linalg|fft|special)(\..*)?)?")  # the modules from which they take their ops


class Callee(NamedTuple):
    module: str
    path: str  # the attributes that lead to it from the module, with dots between
    value: Any  # None for a method that `Tensor` inherits from its native base


def callees_in(module: GraphModule | None) -> list[Callee]:
    """The functions that the nodes of a graph and of its subgraphs look up by name inside torch."""
    graphs = [each.graph for each in module.modules() if isinstance(each, GraphModule)] if module else []
    distinct = {_kind_of(node): node for graph in graphs for node in graph.nodes}
    return [callee for node in distinct.values() for callee in _callees_of(node)]


def _kind_of(node: Node) -> tuple[Any, ...]:
    return node.op == "call_function" and id(node.target), *_methods(node)


def _callees_of(node: Node) -> list[Callee]:
    found: dict[tuple[str, str], Callee] = {}
    pending = list(map(_method, _methods(node)))
    pending += _called_by(node.target)
    while pending:
        if (callee := pending.pop())[:2] not in found:
            found[callee[:2]] = callee
            pending += _called_by(callee.value)
    return list(found.values())


def _methods(node: Node) -> list[str]:
    """The methods of `Tensor` that the node may call."""
    values = (each.meta.get(fx.EXAMPLE_VALUE) for each in node.all_input_nodes)
    if node.op == "call_method":
        return [str(node.target)] if isinstance(next(values, None), torch.Tensor) else []
    name = getattr(node.target, "__name__", "")
    if getattr(operator, name, None) is not node.target or not any(isinstance(each, torch.Tensor) for each in values):
        return []
    is_left = isinstance(node.args[0], Node) and isinstance(node.args[0].meta.get(fx.EXAMPLE_VALUE), torch.Tensor)
    return [f"__{'' if is_left else 'r'}{name.rstrip('_')}__"]


def _method(name: str) -> Callee:
    return Callee("torch", f"Tensor.{name}", vars(torch.Tensor).get(name))


def _is_followed(function: Any) -> bool:
    return type(function) is types.FunctionType and versions.is_versioned_file(function.__code__.co_filename)


def _called_by(function: Any) -> Iterator[Callee]:
    """The functions and the methods of tensors that one of torch's Python functions names."""
    if not _is_followed(function):
        return
    for cell in function.__closure__ or ():  # as `F.max_pool2d` chooses between two functions
        if _is_followed(inner := cell.cell_contents) and inner is not function:
            yield from _called_by(inner)
    if (module := function.__globals__.get("__name__")) not in _HOMES:
        return
    for first, *rest in dotted_names(function.__code__):
        value, path = function.__globals__.get(first), [first]
        while rest and isinstance(value, types.ModuleType) and _NAMESPACES.fullmatch(value.__name__):
            value = vars(value).get(rest[0])
            path.append(rest.pop(0))
        is_function = callable(value) and not isinstance(value, type | types.ModuleType)
        if is_function and value is not function and "torch_function" not in path[-1]:
            yield Callee(module, ".".join(path), value)
    for name in function.__code__.co_names:
        if callable(getattr(torch.Tensor, name, None)) and not name.startswith("_"):
            yield _method(name)


def _is_patch(callee: Callee) -> bool:
    """Whether the callee is monkey-patched: it is foreign code, or another of torch's functions under this name."""
    value, (*owners, name) = callee.value, callee.path.split(".")
    if isinstance(value, types.FunctionType) and not versions.is_versioned_file(value.__code__.co_filename):
        return True
    if isinstance(value, functools.partial | functools.partialmethod | types.MethodType):
        return True
    own_name = getattr(value, "__name__", None)
    if value is None or own_name is None:  # an object of torch's, such as an op, has a name
        return value is not None
    owner = functools.reduce(getattr, owners, sys.modules[callee.module])
    return own_name != name and not name.startswith("__") and getattr(owner, own_name, None) is value


@repair(WRONG_RESULT, "test_a_patch_after_the_first_call_is_used_for_as_long_as_it_lasts")
def monkey_patches() -> Patches:
    checked: set[Any] = set()

    def run_node(original: Any, output: Any, node: Node, *args: Any) -> Any:
        if (key := _kind_of(node)) not in checked:
            for callee in filter(_is_patch, _callees_of(node)):
                name = callee.path if callee.path.startswith("torch.") else f"{callee.module}.{callee.path}"
                break_graph(f"It calls {name} from inside torch, and that has been replaced", "Python makes the call.")
            checked.add(key)
        return original(output, node, *args)

    yield Wrap(utils, "run_node", run_node)
