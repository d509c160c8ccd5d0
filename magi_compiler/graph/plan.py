"""Deciding where each node runs: in a piece, in the glue between pieces, or again wherever it is needed."""

import enum
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

import torch
from torch.fx import Graph, Node

from magi_compiler._torch import library, shapes
from magi_compiler.graph import gradient_cuts, nodes
from magi_compiler.graph.contexts import find_contexts, is_autocast, is_inference_mode
from magi_compiler.graph.effects import effects_of
from magi_compiler.graph.layers import calls_named_for_their_layer, layer_cuts
from magi_compiler.graph.memory import Memory
from magi_compiler.graph.nodes import value_of
from magi_compiler.graph.normalise import define_symbols, normalise

# With a 0-d tensor in place of a Python float, these give the same values and the same dtype.
_TAKE_FLOAT_TENSORS = {
    "add",
    "sub",
    "mul",
    "truediv",
    "div",
    "iadd",
    "isub",
    "imul",
    "itruediv",
    "add_",
    "sub_",
    "mul_",
    "div_",
}


_MAX_DERIVATION = 64  # a longer chain of views is not made again from its start


class Role(enum.Enum):
    INPUT = enum.auto()
    COMPUTE = enum.auto()  # stays where it is, in a piece
    GLUE = enum.auto()  # stays where it is, and runs as in eager
    SIZE = enum.auto()  # an expression of the input sizes, which the glue evaluates
    HOST = enum.auto()  # arithmetic on a Python float that changes between calls, which the glue repeats exactly
    DERIVED = enum.auto()  # a view or a scalar with no effect, made again in each piece that uses it


@dataclass
class Segment:
    nodes: list[Node]
    is_piece: bool


@dataclass(frozen=True)
class Cutting:
    """Where the settings ask for cuts."""

    boundaries: Collection[str]
    between_layers: bool
    why_eager: Callable[[Node], str | None]  # for a node that is not to be compiled


class Plan:
    """Views are DERIVED so that a piece receives each storage once, and may write to it as eager would."""

    def __init__(self, graph: Graph, cutting: Cutting, aliased: Iterable[set[int]]) -> None:
        """`aliased` lists the sets of input positions whose memory overlaps."""
        # After `x.t_()` or `x.requires_grad_()`, a node's example no longer shows what it was when it was made.
        self.is_cuttable = is_cuttable = not any(effects_of(node).changes_metadata for node in graph.nodes)
        self.contexts = find_contexts(graph)
        if is_cuttable:
            normalise(graph)
        self.definitions = define_symbols(graph)
        self.memory = Memory(graph)
        self.inputs: list[Node] = graph.find_nodes(op="placeholder")
        self.output: Node = graph.find_nodes(op="output")[0]
        self.order = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
        self.needs_grad = any(t.requires_grad for node in self.order for t in nodes.tensors_in(value_of(node)))
        self.toggles_grad = any(nodes.name_of(node) == "_set_grad_enabled" for node in self.contexts.exits)
        self._position = {node: position for position, node in enumerate(self.order)}
        self._boundaries, self._why_eager = cutting.boundaries if is_cuttable else (), cutting.why_eager
        self.why: dict[Node, str] = {}  # for the nodes that are the cause of their being in the glue
        self._named = calls_named_for_their_layer(self.order) if is_cuttable and cutting.between_layers else set()
        self._contested = self._contested_storages(aliased)
        self.notes: list[str] = []
        self._from_data: set[Node] = set()
        self._host_floats: set[Node] = set()
        self._reach = gradient_cuts.find_reach(self.order, self.output, self.memory) if self.is_training else {}
        self._mode_bound = self._views_bound_to_their_mode()
        self._depth: dict[Node, int] = {}
        self.roles = dict.fromkeys(self.inputs, Role.INPUT)
        for node in self.order:
            self.roles[node] = self._shallow(node, self._role(node))
        cuts = layer_cuts(self.order) if cutting.between_layers else set()
        if is_cuttable and self._reach:
            cuts |= self._separate_outputs(cuts)
        zones = [range(self._position[first], self._position[last] + 1) for first, last in self.contexts.zones]
        zones = zones if is_cuttable else [range(len(self.order))]
        self._settle_zones(zones, cuts)
        self._lift_contexts(cuts, zones)
        self.segments = self._segments(cuts)
        self.segment_of = {node: index for index, segment in enumerate(self.segments) for node in segment.nodes}
        self._keep_sole_views()

    @property
    def is_training(self) -> bool:
        return self.needs_grad and (torch.is_grad_enabled() or self.toggles_grad)

    def written_inputs(self) -> list[int]:
        return [position for position, node in enumerate(self.inputs) if self.memory.is_written(node)]

    def _contested_storages(self, aliased: Iterable[set[int]]) -> set[int]:
        """Memory that is written and arrives through several inputs. Compiled code would take them for separate."""
        groups = [[self.inputs[position] for position in group] for group in aliased]
        by_storage = defaultdict(list)  # empty views of one tensor overlap nowhere, yet share a storage
        for node in filter(self.memory.storage.__contains__, self.inputs):
            by_storage[self.memory.storage[node]].append(node)
        groups += [group for group in by_storage.values() if len(group) > 1]
        written = (group for group in groups if any(map(self.memory.is_written, group)))
        return {self.memory.storage[node] for group in written for node in group if node in self.memory.storage}

    def _role(self, node: Node) -> Role:
        if node.op == "get_attr":
            return Role.DERIVED
        if nodes.is_item_access(node) and not nodes.is_scalar(node.all_input_nodes[0]):
            self._note_scalar(node)
            return self.roles[node.all_input_nodes[0]]
        if nodes.op_name(node) in self._boundaries:
            self.why[node] = "a boundary op"
        elif node in self._named:
            self.why[node] = "its string argument would make each layer a piece of its own"
        elif (not nodes.is_scalar(node) or nodes.reads_data(node)) and (why := self._why_eager(node)):
            self.why[node] = why
        is_boundary = node in self.why
        if nodes.is_scalar(node) and not is_boundary:
            return self._scalar_role(node)
        if node in self.memory.views and not is_boundary and nodes.name_of(node) != "as_strided":
            if self.output in node.users and any(user in self._reach for user in node.users):
                self.why[node] = "it is returned, and the gradient of another output passes through it"
            elif node not in self._mode_bound:
                return Role.DERIVED
        self._note_scalar(node)
        if _is_only_an_effect(node):
            self.why.setdefault(node, "its result is unused, so a compiler would drop what else it does")
        elif nodes.name_of(node) == "as_strided":
            self.why.setdefault(node, "its offset counts from the start of the real storage")
        elif self.memory.touches(node, self._contested):
            self.why.setdefault(node, "it uses memory that is written to and that several inputs share")
        elif not self._host_floats.isdisjoint(node.all_input_nodes) and not self._takes_float_tensor(node):
            self.why.setdefault(node, "it takes a Python float that changes between calls")
        return Role.GLUE if node in self.why else Role.COMPUTE

    def _shallow(self, node: Node, role: Role) -> Role:
        if role is Role.DERIVED:
            depth = 1 + max((self._depth.get(source, 0) for source in node.all_input_nodes), default=0)
            if (
                depth > _MAX_DERIVATION
                and not isinstance(value_of(node), tuple | list)
                and not nodes.is_item_access(node)
            ):
                return Role.COMPUTE
            self._depth[node] = depth
        return role

    def _views_bound_to_their_mode(self) -> set[Node]:
        """The views that cannot be made again where they are used, because gradients are on in only one place."""
        switches = {enter: leave for enter, leave in self.contexts.exits.items() if not is_autocast(enter)}
        if not switches:
            return set()
        mode: dict[Node, frozenset[Node]] = {}
        held: frozenset[Node] = frozenset()
        for node in (*self.order, self.output):
            held = frozenset(enter for enter in (*held, node) if enter in switches and switches[enter] is not node)
            mode[node] = held
        bound = set()
        for node in self.memory.views:
            if node in self.memory.storage and value_of(self.memory.owner[self.memory.storage[node]]).requires_grad:
                if any(mode[user] != mode[node] for user in node.users if not nodes.is_scalar(user)):
                    # An item is made with the rest of its tuple.
                    bound.add(node.all_input_nodes[0] if nodes.is_item_access(node) else node)
        return bound

    def _separate_outputs(self, cuts: set[int]) -> set[int]:
        """Reorders the nodes, and returns the cuts that `gradient_cuts` calls for."""
        reach = {
            node: bits
            for node, bits in self._reach.items()
            if self.roles[node] is Role.COMPUTE and not nodes.is_item_access(node)
        }
        glue = {position for position, node in enumerate(self.order) if self.roles[node] is Role.GLUE}
        fixed = glue | {position for position, node in enumerate(self.order) if not self._can_move(node)}
        edges = sorted({0, len(self.order), *cuts, *fixed, *(position + 1 for position in fixed)})
        for start, end in itertools.pairwise(edges):
            self.order[start:end] = gradient_cuts.grouped(self.order[start:end], reach)
        self._position = {node: position for position, node in enumerate(self.order)}
        return gradient_cuts.cuts_between_groups(self.order, reach, cuts | glue)

    def _can_move(self, node: Node) -> bool:
        producer = node.all_input_nodes[0] if nodes.is_item_access(node) else node
        sizes = [tensor.shape for tensor in nodes.tensors_in(value_of(producer))]
        is_tensor_work = bool(sizes) and effects_of(producer).is_pure and not shapes.depends_on_data(sizes)
        return is_tensor_work or self.roles[node] is Role.SIZE

    def _note_scalar(self, node: Node) -> None:
        if nodes.is_scalar(node):
            self._from_data.add(node)
            if isinstance(value_of(node), torch.SymFloat):
                self._host_floats.add(node)

    def _scalar_role(self, node: Node) -> Role:
        value, sources = value_of(node), node.all_input_nodes
        if nodes.reads_data(node):
            self._note_scalar(node)
            if not isinstance(value, torch.SymFloat):
                return Role.GLUE if self.memory.touches(node, self._contested) else Role.COMPUTE
            is_argument = all(source.op == "placeholder" and not self.memory.is_written(source) for source in sources)
            return Role.HOST if is_argument else Role.GLUE
        if not self._host_floats.isdisjoint(sources):
            self._host_floats.add(node)
            return Role.HOST
        if (symbol := shapes.as_symbol(value)) is not None and self.definitions.get(symbol) is node:
            self._from_data.add(node)
            source_role = self.roles[sources[0]]
            return {Role.INPUT: Role.HOST, Role.DERIVED: Role.COMPUTE}.get(source_role, source_role)
        if not self._from_data.isdisjoint(sources) or shapes.depends_on_data(value):
            self._from_data.add(node)
            return Role.DERIVED
        sizes = value if isinstance(value, tuple | list) else [value]
        return Role.SIZE if all(type(size) in (int, torch.SymInt) for size in sizes) else Role.DERIVED

    def _takes_float_tensor(self, node: Node) -> bool:
        if nodes.name_of(node) not in _TAKE_FLOAT_TENSORS or len(node.all_input_nodes) != 2 or node.kwargs:
            return False
        values = [value_of(source) for source in node.all_input_nodes]
        tensors = nodes.tensors_in(values)
        has_float = any(isinstance(value, torch.SymFloat) for value in values)
        return has_float and len(tensors) == 1 and tensors[0].is_floating_point() and tensors[0].dim() > 0

    def _settle_zones(self, zones: list[range], cuts: set[int]) -> None:
        """A zone is compiled whole or not at all."""
        changed = True
        while changed:
            changed = False
            for zone in zones:
                cuts -= set(zone[1:])
                members = [self.order[position] for position in zone]
                role = Role.GLUE if any(self.roles[node] is Role.GLUE for node in members) else Role.COMPUTE
                if role is Role.GLUE:
                    self.notes = [
                        "Some code runs op by op, because it would have to be cut inside a context such as vmap."
                    ]
                for node in members:
                    is_movable = node in self.memory.views and self.roles[node] is Role.DERIVED
                    if (is_movable or self.roles[node] is Role.COMPUTE) and self.roles[node] is not role:
                        self.roles[node], changed = role, True

    def _lift_contexts(self, cuts: set[int], zones: list[range]) -> None:
        """A context with a cut inside it is entered and left by the glue. Inner ones are settled first.

        So is inference mode, which only a `with` statement can leave after an exception.
        """
        spans = []
        for enter, leave in self.contexts.exits.items():
            if leave is None:
                self.roles[enter] = Role.GLUE
            else:
                spans.append(range(self._position[enter], self._position[leave] + 1))
        for span in sorted(spans, key=len):
            is_cut = not cuts.isdisjoint(span[1:]) or any(self.roles[self.order[at]] is Role.GLUE for at in span)
            if is_cut or (is_inference_mode(self.order[span[0]]) and not any(span[0] in zone for zone in zones)):
                self.roles[self.order[span[0]]] = self.roles[self.order[span[-1]]] = Role.GLUE

    def _segments(self, cuts: set[int]) -> list[Segment]:
        segments = [Segment([], is_piece=True)]
        for position, node in enumerate(self.order):
            role = self.roles[node]
            if role in (Role.GLUE, Role.COMPUTE) and segments[-1].is_piece != (role is Role.COMPUTE):
                segments.append(Segment([], is_piece=role is Role.COMPUTE))
            elif position in cuts or (role is Role.DERIVED and not segments[-1].is_piece):
                segments.append(Segment([], is_piece=True))
            segments[-1].nodes.append(node)
        return segments

    def _keep_sole_views(self) -> None:
        """A piece returns a view itself, not its base, when nothing else of that storage leaves the piece."""
        leaving = defaultdict(set)
        for user in (*self.order, self.output):
            for node in user.all_input_nodes:
                storage = self.memory.storage.get(node)
                if storage is None or storage in self.memory.written:
                    continue
                owner = self.memory.owner[storage]
                home = self.segment_of.get(owner)
                if self.roles[owner] is Role.COMPUTE and self.segment_of.get(node) == home != self.segment_of.get(user):
                    leaving[storage].add(node)
        for node, *others in leaving.values():
            if not others and nodes.is_tensor(node) and not shapes.is_broadcast(value_of(node)):
                self.roles[node] = Role.COMPUTE


def _is_only_an_effect(node: Node) -> bool:
    """A draw still advances the generator when nothing reads its values, and a user's op may do anything."""
    effects = effects_of(node)
    is_foreign = any(library.is_op(op) and not library.is_builtin_op(op) for op in effects.ops)
    is_read = any(not nodes.is_scalar(user) or nodes.reads_data(user) for user in node.users)
    return (bool(effects.draws) or is_foreign) and not effects.written and not is_read
