"""Finding the side effects of a graph's node: what it writes to, and whether it may be dropped or moved.

It is all learned from the ops that the node dispatched during the trace. A node about which nothing is known is taken
to write to every tensor that it is given.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node

from magi_compiler._torch import history, library, shapes
from magi_compiler._torch.dynamo import watch
from magi_compiler._torch.dynamo.watch import Observed
from magi_compiler.graph import nodes
from magi_compiler.graph.nodes import value_of

EFFECTS = "magi_effects"  # the key in a node's meta


@dataclass(frozen=True)
class Effects:
    """The side effects of one node. `effects_of` finds them once, and keeps them in the node's meta."""

    ops: tuple[Any, ...] = ()  # the ops that it dispatches, in its subgraphs too
    written: frozenset[int | None] = frozenset()  # storage ids
    random_ops: tuple[Any, ...] = ()  # its random ops, which advance one of torch's generators
    changes_metadata: bool = False  # of an argument, as `x.t_()` and `x.requires_grad_()` do
    is_opaque: bool = False  # it runs a kernel of the user's or another library's, which may do anything
    overlaps: bool = False  # it writes to memory that overlaps itself or another operand
    sees_autocast: bool = False  # it is a custom op that is called under autocast, which applies inside its kernel

    @property
    def is_pure(self) -> bool:
        """Whether the node may be dropped when its result is unused, and moved past other pure nodes."""
        return not (self.written or self.random_ops or self.changes_metadata or self.is_opaque)


def effects_of(node: Node) -> Effects:
    if EFFECTS not in node.meta:
        node.meta[EFFECTS] = _find(node) if node.op in ("call_function", "call_method") else Effects()
    return node.meta[EFFECTS]  # type: ignore[no-any-return]


def written_by(node: Node) -> list[Node]:
    """List the arguments of the node that it mutates."""
    written = effects_of(node).written
    return [each for each in node.all_input_nodes if written & storages_of(each)] if written else []


def storages_of(node: Node) -> set[int | None]:
    """The ids of the storages of the node's value, even under a `torch.func` transform."""
    return {shapes.storage_id(history.unwrapped(tensor)) for tensor in nodes.tensors_in(value_of(node))}


def ends_reached(order: Sequence[Node], ends: Sequence[Node], carries: Callable[[Node], bool]) -> dict[Node, int]:
    """Map each node to a bit mask of the `ends` that depend on it, through its result or through a write.

    Only the values for which `carries` is true are followed.
    """
    reach: dict[Node, int] = defaultdict(int)
    read_later: dict[int | None, int] = defaultdict(int)  # by storage: what a write to it would lead to

    def leads_to(node: Node, bits: int) -> None:
        reach[node] |= bits
        for storage in storages_of(node):
            read_later[storage] |= bits

    for number, node in enumerate(ends):
        leads_to(node, 1 << number)
    found = {}
    for node in reversed(order):
        written = list(filter(carries, written_by(node)))
        for storage in (storage for each in written for storage in storages_of(each)):
            reach[node] |= read_later[storage]
        if reach[node] and (written or carries(node)):
            found[node] = reach[node]
            for source in node.all_input_nodes:
                leads_to(source, reach[node])
    return found


def _find(node: Node) -> Effects:
    given = frozenset(storage for source in node.all_input_nodes for storage in storages_of(source))
    inner = [effects_of(each) for subgraph in subgraphs_of(node) for each in subgraph.graph.nodes]
    seen = node.meta.get(watch.OBSERVED) or _declared(node)
    is_higher_order = library.is_op(node.target) and library.schema_of(node.target) is None
    if not inner and (is_higher_order or (seen is None and given and not nodes.is_item_access(node))):
        return Effects(written=given, is_opaque=True)  # such as a Triton launch
    seen = seen or Observed()
    return Effects(
        ops=(*seen.ops, *(op for each in inner for op in each.ops)),
        written=given & seen.written.union(*(each.written for each in inner)),
        random_ops=(*seen.random_ops, *(op for each in inner for op in each.random_ops)),
        changes_metadata=seen.changes_metadata,
        overlaps=seen.overlaps or any(each.overlaps for each in inner),
        is_opaque=any(map(_is_opaque, seen.ops)) or any(each.is_opaque for each in inner),
        sees_autocast=seen.is_under_autocast and not inner and any(map(library.is_users_op, seen.ops)),
    )


def _is_opaque(op: Any) -> bool:
    """Whether the op may do more than its schema says, as any outside ATen may. Higher-order ops do not count."""
    return library.schema_of(op) is not None and op.namespace not in ("aten", "prim", "prims")


def _declared(node: Node) -> Observed | None:
    """Read an op's effects from its schema and tags. This serves a node that Dynamo added without running it."""
    if library.schema_of(node.target) is None or not hasattr(node.target, "tags"):
        return None
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), value_of)
    seen = Observed(changes_metadata=torch.Tag.inplace_view in node.target.tags)
    watch.note_op(seen, node.target, args, dict(kwargs))
    return seen


def subgraphs_of(node: Node) -> list[GraphModule]:
    owner = node.graph.owning_module
    found = [getattr(owner, str(each.target), None) for each in node.all_input_nodes if each.op == "get_attr"]
    return [each for each in found if isinstance(each, GraphModule)]
