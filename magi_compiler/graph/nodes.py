"""Queries about one node of Dynamo's graph: its fake value, its op and the module that it ran in."""

import operator
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from magi_compiler._torch import attributes, fx, library, memory, shapes
from magi_compiler.containers import tensors_in as tensors_in

TRACED = "magi_traced"  # in the meta of a piece's node: its fake value in the trace
HAS_NO_MEMORY = "magi_has_no_memory"  # in a placeholder's meta: it is one of autograd's zero tensors
IS_INNER_TENSOR = "magi_is_inner_tensor"  # in a node's meta: it reads an inner tensor of an input of the graph
IS_ALIASED = "magi_is_aliased"  # in a placeholder's meta: its memory overlaps that of another input
APPEND = "magi_append"  # in the meta of a placeholder that is a buffer: the input that it extends, and an `Append`
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
SCALARS = (*SYMBOLIC, int, float)

_SHAPE_QUERIES = {
    *("size", "stride", "numel", "nelement", "storage_offset", "dim", "len", "getattr"),
    *fx.SIZE_QUERIES,
}
_PATH_PART = re.compile(r"\['([^']+)'\]|\[(\d+)\]|\.(\w+)")
_PLUMBING = (attributes.SUBMODULES, "__dict__", "self")
_OPERATORS = {
    **{"truediv": "div", "floordiv": "floor_divide", "mod": "remainder", "invert": "bitwise_not"},
    **{"and_": "bitwise_and", "or_": "bitwise_or", "iadd": "add_", "isub": "sub_", "imul": "mul_", "itruediv": "div_"},
}


def value_of(node: Node) -> Any:
    return node.meta.get(fx.EXAMPLE_VALUE, node.meta.get(fx.VALUE, node.meta.get(TRACED)))


def sizes_of(node: Node) -> list[Any]:
    return shapes.sizes_of(value_of(node))


def arguments_of(node: Node, defaults: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments by parameter name. `defaults` has every parameter of the node's function, in order."""
    return {**defaults, **dict(zip(defaults, node.args, strict=False)), **node.kwargs}


def as_traced(node: Node) -> memory.Original:
    """Return the fake tensors on which Dynamo ran the node. A node copied by layer reuse gives its original's."""
    return node.meta.get(memory.ORIGINAL) or memory.Original(
        value_of(node), list(map(value_of, node.all_input_nodes)), {}
    )


def name_of(node: Node) -> str:
    if library.is_op(node.target):
        return library.qualified_name(node.target).partition("::")[2]
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")


def op_name(node: Node) -> str | None:
    """The qualified name of the op that the node calls. `F.gelu` and `x.softmax()` count as ATen's ops."""
    if library.is_op(node.target):
        return library.qualified_name(node.target)
    module = getattr(node.target, "__module__", None) or ""
    is_torchs = node.op == "call_function" and module.startswith(("torch", "_operator"))
    return f"aten::{_OPERATORS.get(name_of(node), name_of(node))}" if is_torchs or node.op == "call_method" else None


def is_tensor(node: Node) -> bool:
    return isinstance(value_of(node), torch.Tensor)


def needs_grad(node: Node) -> bool:
    return any(tensor.requires_grad for tensor in tensors_in(value_of(node)))


def is_item_access(node: Node) -> bool:
    """Whether the node is a `getitem`, like `results[0]`, on the tuple or list that another node returned."""
    if node.target is not operator.getitem or not isinstance(node.args[0], Node):
        return False
    return isinstance(value_of(node.args[0]), tuple | list) and isinstance(node.args[1], int)


def producer_of(node: Node) -> Node:
    """For a `getitem` on a tuple of results, return the node that made the tuple. Otherwise return the node."""
    return node.all_input_nodes[0] if is_item_access(node) else node


def switches_grad_mode(node: Node) -> bool:
    return name_of(node) == fx.SET_GRAD_ENABLED


def is_scalar(node: Node) -> bool:
    """Whether the node's value is a number, or a tuple of numbers such as a shape."""
    value = value_of(node)
    if isinstance(value, tuple | list):
        return all(isinstance(item, SCALARS) for item in value) and (bool(value) or isinstance(value, torch.Size))
    return isinstance(value, SCALARS)


def reads_data(node: Node) -> bool:
    """Whether a scalar comes from a tensor's values, as with `.item()`, or from a custom op."""
    if name_of(node) in _SHAPE_QUERIES:
        return False
    return library.is_users_op(node.target) or any(tensors_in(value_of(source)) for source in node.all_input_nodes)


def where(members: Sequence[Node]) -> str:
    """The path, such as `layers.3`, of the innermost module that holds most of these nodes."""
    stacks = [[path for path, _ in module_calls(node).values()] for node in members]
    paths = [path for path in stacks[len(stacks) // 2] if 3 * sum(path in each for each in stacks) > 2 * len(stacks)]
    parts = ["".join(part) for part in _PATH_PART.findall(paths[-1] if paths else "")]
    return ".".join(part for part in parts if part not in _PLUMBING)


def module_calls(node: Node) -> dict[str, tuple[str, Any]]:
    """The module calls that the node is inside, outermost first: call id to (path, class)."""
    return node.meta.get(fx.MODULE_STACK) or {}
