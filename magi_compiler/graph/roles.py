"""Deciding where each node runs: in one compiled subgraph (*piece*), in each that needs it, or between them.

The *glue* is the script that calls the pieces, and runs the remaining ops eagerly.
"""

import enum
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

import torch
from torch.fx import Node

from magi_compiler._torch import blocks, fx, library, shapes
from magi_compiler._torch.dynamo import int_arguments
from magi_compiler.graph import nodes
from magi_compiler.graph.analysis import Analysis
from magi_compiler.graph.contexts import is_autocast
from magi_compiler.graph.effects import effects_of
from magi_compiler.graph.layers import calls_named_for_their_layer
from magi_compiler.graph.nodes import value_of

# With a 0-d tensor in place of a Python float, these give the same values and the same dtype.
_TAKE_FLOAT_TENSORS = {
    *("add", "sub", "mul", "truediv", "div"),
    *("iadd", "isub", "imul", "itruediv", "add_", "sub_", "mul_", "div_"),
}
_MAX_DERIVATION = 64  # a longer chain of views is not made again from its start


class Role(enum.Enum):
    """Where a node of the graph runs.

    A view is usually DERIVED, so that a piece receives each storage once, and may write to it as eager would.
    """

    INPUT = enum.auto()
    COMPUTE = enum.auto()  # stays where it is, in a piece
    GLUE = enum.auto()  # stays where it is, and runs as in eager
    SIZE = enum.auto()  # an expression of the input sizes, which the glue evaluates
    HOST = enum.auto()  # computed by the glue where it is needed: a Python float, an inner tensor or an all-gather
    DERIVED = enum.auto()  # a view or a scalar with no effect, made again in each piece that uses it


@dataclass(frozen=True)
class CutRules:
    """Where the settings and the backend want cuts: at boundary ops, between layers, and around eager ops."""

    boundaries: Collection[str]  # the qualified names of the boundary ops
    between_layers: bool
    why_eager: Callable[[Node], str | None]  # for a node that is not to be compiled
    gathers: Collection[Node] = ()  # the nodes of the gathers that the glue is to start early


def assign_roles(
    graph: Analysis, rules: CutRules, aliased: Iterable[set[int]], differentiated: Collection[Node]
) -> tuple[dict[Node, Role], dict[Node, str]]:
    """Decide where each node runs. Also returns, for the report, why each eager node cannot be compiled.

    `aliased` lists the sets of input positions whose memory overlaps. `differentiated` holds the nodes through which
    gradients pass, and is empty unless the outputs have different backward paths.
    """
    assigner = _Assigner(graph, rules, aliased, differentiated)
    for node in graph.order:
        assigner.assign(node)
    return assigner.roles, assigner.why


class _Assigner:
    """Assigns roles to nodes in graph order, since a node's role depends on the roles of its operands."""

    def __init__(
        self, graph: Analysis, rules: CutRules, aliased: Iterable[set[int]], differentiated: Collection[Node]
    ) -> None:
        self.graph, self.rules, self.differentiated = graph, rules, differentiated
        self.named = calls_named_for_their_layer(graph.order) if graph.is_cuttable and rules.between_layers else set()
        self.written_shared = _written_shared_storages(graph, aliased)
        self.mode_bound = _views_bound_to_their_mode(graph)
        self.roles = dict.fromkeys(graph.inputs, Role.INPUT)
        self.why: dict[Node, str] = {}
        self.from_data: set[Node] = set()  # the scalars that depend on the values of a tensor
        self.host_floats: set[Node] = set()
        self.depths: dict[Node, int] = {}  # of the chain of DERIVED nodes that ends at each

    def assign(self, node: Node) -> None:
        role = self._role(node)
        if role is Role.DERIVED:
            depth = 1 + max((self.depths.get(source, 0) for source in node.all_input_nodes), default=0)
            is_whole = not (isinstance(value_of(node), tuple | list) or nodes.is_item_access(node))
            if depth > _MAX_DERIVATION and is_whole:
                role = Role.COMPUTE
            else:
                self.depths[node] = depth
        self.roles[node] = role

    def _role(self, node: Node) -> Role:
        if node.op == "get_attr":
            return Role.DERIVED
        if node.meta.get(nodes.IS_INNER_TENSOR) or node in self.rules.gathers:
            return Role.HOST
        if nodes.is_item_access(node) and not nodes.is_scalar(node.all_input_nodes[0]):
            self._note_scalar(node)
            return self.roles[node.all_input_nodes[0]]
        why = self._why_asked_for(node)
        if why is None and nodes.is_scalar(node):
            return self._scalar_role(node)
        if why is None and node in self.graph.memory.views and not counts_from_the_storage(node):
            if (why := self._why_made_once(node)) is None and node not in self.mode_bound:
                return Role.DERIVED
        self._note_scalar(node)
        if (why := why or self._why_unsafe(node)) is None:
            return Role.COMPUTE
        self.why[node] = why
        return Role.GLUE

    def _why_asked_for(self, node: Node) -> str | None:
        if self.graph.is_cuttable and nodes.op_name(node) in self.rules.boundaries:
            return "a boundary op"
        if node in self.named:
            return "its string argument would make each layer a piece of its own"
        return self.rules.why_eager(node) if not nodes.is_scalar(node) or nodes.reads_data(node) else None

    def _why_made_once(self, view: Node) -> str | None:
        """The reason why a view cannot be recreated from its base in each piece that uses it, or None if it can."""
        memory, sources = self.graph.memory, view.all_input_nodes
        if self.graph.output in view.users and any(user in self.differentiated for user in view.users):
            return "it is returned, and the gradient of another output passes through it"
        if memory.is_written(view) and any(map(shapes.has_own_history, nodes.tensors_in(value_of(view)))):
            return "it is detached from its base, and a write gives it a gradient of its own"
        if nodes.name_of(view) == fx.GET_DATA and memory.is_written(view) and len(sources[0].users) == 1:
            if value_of(sources[0]).requires_grad:  # with other users, two inputs of a piece would share the memory
                return "it is the `.data` of a tensor that needs gradients, and autograd must not count a write to it"
        if any(map(memory.is_written, sources)) and any(map(fx.reads_values, effects_of(view).ops)):
            return "where it starts is read from memory that is written to"
        return None

    def _why_unsafe(self, node: Node) -> str | None:
        if _is_only_an_effect(node):
            return "its result is unused, so a compiler would drop what else it does"
        if self.graph.is_training and blocks.is_checkpoint(node.target) and effects_of(node).written:
            return "it is a checkpoint that writes, which backward must do again"
        if node in self.differentiated and _has_own_backward_of_several_results(node):
            return "its backward must be able to tell which of its results have no gradient"
        if any(op in fx.RECURRENT_OPS.values() for op in effects_of(node).ops):
            return "a compiler would unroll its loop over the sequence"
        if counts_from_the_storage(node):
            return "its offset counts from the start of the real storage"
        if self.graph.memory.touches(node, self.written_shared):
            return "it uses memory that is written to and that several inputs share"
        if effects_of(node).overlaps:
            return "it writes to memory that its operands overlap in, so only eager's own kernel gives eager's answer"
        if effects_of(node).sees_autocast:
            return "it is a custom op under autocast, which is off inside a piece"
        if not self.host_floats.isdisjoint(node.all_input_nodes) and not _takes_float_tensor(node):
            return "it takes a Python float that changes between calls"
        if int_arguments.was_left_dynamic(node):
            return "it takes an int that changes between calls, and its schema has no SymInt for it"
        return None

    def _note_scalar(self, node: Node) -> None:
        if nodes.is_scalar(node):
            self.from_data.add(node)
            if isinstance(value_of(node), torch.SymFloat):
                self.host_floats.add(node)

    def _scalar_role(self, node: Node) -> Role:
        value, sources, memory = value_of(node), node.all_input_nodes, self.graph.memory
        if nodes.reads_data(node):
            self._note_scalar(node)
            if not isinstance(value, torch.SymFloat):
                return Role.GLUE if memory.touches(node, self.written_shared) else Role.COMPUTE
            is_argument = all(source.op == "placeholder" and not memory.is_written(source) for source in sources)
            return Role.HOST if is_argument else Role.GLUE
        if not self.host_floats.isdisjoint(sources):
            self.host_floats.add(node)
            return Role.HOST
        if (symbol := shapes.as_symbol(value)) is not None and self.graph.definitions.get(symbol) is node:
            self.from_data.add(node)
            source_role = self.roles[sources[0]]
            return {Role.INPUT: Role.HOST, Role.DERIVED: Role.COMPUTE}.get(source_role, source_role)
        if not self.from_data.isdisjoint(sources) or shapes.depends_on_data(value):
            self.from_data.add(node)
            return Role.DERIVED
        sizes = value if isinstance(value, tuple | list) else [value]
        return Role.SIZE if all(type(size) in (int, torch.SymInt) for size in sizes) else Role.DERIVED


def _written_shared_storages(graph: Analysis, aliased: Iterable[set[int]]) -> set[int]:
    """Find the mutated storages that several inputs share. Compiled code assumes that its inputs do not alias."""
    memory = graph.memory
    groups = [[graph.inputs[position] for position in group] for group in aliased]
    by_storage = defaultdict(list)  # empty views of one tensor overlap nowhere, yet share a storage
    for node in filter(memory.storage.__contains__, graph.inputs):
        by_storage[memory.storage[node]].append(node)
    groups += [group for group in by_storage.values() if len(group) > 1]
    written = (group for group in groups if any(map(memory.is_written, group)))
    return {memory.storage[node] for group in written for node in group if node in memory.storage}


def _views_bound_to_their_mode(graph: Analysis) -> set[Node]:
    """Find the views that cannot be recreated at their uses, since grad mode or inference mode differs there."""
    switches = {enter: leave for enter, leave in graph.contexts.exits.items() if not is_autocast(enter)}
    if not switches:
        return set()
    mode: dict[Node, frozenset[Node]] = {}
    held: frozenset[Node] = frozenset()
    for node in (*graph.order, graph.output):
        held = frozenset(enter for enter in (*held, node) if enter in switches and switches[enter] is not node)
        mode[node] = held
    memory, bound = graph.memory, set()
    for node in memory.views:
        if node in memory.storage and value_of(memory.owner[memory.storage[node]]).requires_grad:
            if any(mode[user] != mode[node] for user in node.users if not nodes.is_scalar(user)):
                bound.add(nodes.producer_of(node))  # an item is made with the rest of its tuple
    return bound


def counts_from_the_storage(node: Node) -> bool:
    """Whether the node is an `as_strided` op, whose offset is relative to the storage and not to its operand."""
    return nodes.name_of(node) in ("as_strided", "as_strided_copy", "as_strided_scatter")


def _has_own_backward_of_several_results(node: Node) -> bool:
    """Whether a custom op has several differentiable results. Compiled, its backward would get zeros for None."""
    return effects_of(node).is_opaque and sum(each.requires_grad for each in nodes.tensors_in(value_of(node))) > 1


def _is_only_an_effect(node: Node) -> bool:
    """Whether a node's result is unused but it must still run, as a random op, an assertion or a custom op must."""
    effects = effects_of(node)
    is_foreign = any(map(library.is_users_op, effects.ops))
    is_read = any(not nodes.is_scalar(user) or nodes.reads_data(user) for user in node.users)
    has_effect = bool(effects.random_ops) or is_foreign or node.meta.get(fx.MUST_RUN, False)
    return has_effect and not effects.written and not is_read


def _takes_float_tensor(node: Node) -> bool:
    if nodes.name_of(node) not in _TAKE_FLOAT_TENSORS or len(node.all_input_nodes) != 2 or node.kwargs:
        return False
    values = [value_of(source) for source in node.all_input_nodes]
    tensors = nodes.tensors_in(values)
    if tensors and tensors[0].is_cpu and tensors[0].dtype is torch.float16 and values[0] is not tensors[0]:
        return False  # the kernel would round its first operand to float16, in which a loss scale overflows
    has_float = any(isinstance(value, torch.SymFloat) for value in values)
    return has_float and len(tensors) == 1 and tensors[0].is_floating_point() and tensors[0].dim() > 0
