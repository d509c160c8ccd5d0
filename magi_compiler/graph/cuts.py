"""Choosing where to cut Dynamo's graph into separately compiled subgraphs (*pieces*).

It is cut between repeated layers, around ops that must run eagerly, and between the backward paths of different
outputs.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from torch.fx import Node

from magi_compiler._torch import shapes
from magi_compiler.graph import fusion_cuts, gradient_cuts, nodes
from magi_compiler.graph.analysis import Analysis
from magi_compiler.graph.contexts import is_inference_mode
from magi_compiler.graph.effects import effects_of
from magi_compiler.graph.layers import layer_cuts
from magi_compiler.graph.nodes import value_of
from magi_compiler.graph.roles import CutRules, Role, assign_roles

Roles = dict[Node, Role]
_EAGER_ZONE = (
    "Some code runs op by op, because it would have to be cut inside a context such as vmap, or in a graph that "
    "changes a shape in place."
)


@dataclass(frozen=True)
class Segment:
    """The nodes between two cuts. They become one compiled subgraph if `is_piece`, and otherwise run eagerly."""

    nodes: list[Node]
    is_piece: bool


@dataclass(frozen=True)
class Cuts:
    """The chosen cuts of one graph, and where each of its nodes runs. `split_graph` builds the subgraphs from this."""

    graph: Analysis
    segments: list[Segment]  # in the order in which they run
    segment_of: dict[Node, int]
    roles: Roles
    why: dict[Node, str]  # the reason, for each node that itself forces a run in the glue
    after_output_cuts: set[Node]  # the first node after each cut that only keeps outputs apart in backward
    differentiated: set[Node]  # the nodes through which a gradient may pass on its way back from an output
    notes: list[str]  # for the report


def choose_cuts(graph: Analysis, rules: CutRules, aliased: Iterable[set[int]]) -> Cuts:
    """Decide the cuts and each node's role. `aliased` lists the sets of input positions whose memory overlaps."""
    reach = gradient_cuts.find_reach(graph) if graph.is_training else {}
    has_several_outputs = gradient_cuts.separates_outputs(graph.order, reach)
    roles, why = assign_roles(graph, rules, aliased, reach if has_several_outputs else ())
    order, cuts = graph.order, layer_cuts(graph.order) if rules.between_layers else set()
    if any(each.is_cuda for each in nodes.tensors_in(list(map(value_of, graph.inputs)))):
        cuts = fusion_cuts.moved(order, cuts, roles)
    zones = _zones(graph, order)  # reordering moves nothing into or out of them
    cuts = cuts.difference(*(zone[1:] for zone in zones))
    output_cuts: set[int] = set()
    if graph.is_cuttable and has_several_outputs:
        order, output_cuts = _with_outputs_apart(order, cuts, roles, reach)
    for zone in sorted(zones, key=lambda zone: -zone.start):
        output_cuts = {zone.start if position in zone else position for position in output_cuts}
    cuts |= output_cuts
    roles = _with_whole_zones(graph, [order[zone.start : zone.stop] for zone in zones], roles, reach)
    is_zone_eager = any(roles[order[position]] is Role.GLUE for zone in zones for position in zone)
    notes = [_EAGER_ZONE] if is_zone_eager else []
    roles = _with_contexts_in_glue(graph, order, cuts, zones, roles)
    segments = _segments(order, cuts, roles)
    segment_of = {node: index for index, segment in enumerate(segments) for node in segment.nodes}
    return Cuts(
        graph,
        segments,
        segment_of,
        _with_returned_views(graph, segment_of, roles),
        why,
        {order[at] for at in output_cuts},
        set(reach),
        notes,
    )


def op_by_op(cuts: Cuts, note: str) -> Cuts:
    """Change the cuts so that there are no pieces, and each op runs eagerly. `note` tells the report why."""
    order = cuts.graph.order
    roles: Roles = {node: Role.GLUE if role is Role.COMPUTE else role for node, role in cuts.roles.items()}
    return replace(
        cuts,
        segments=[Segment(order, is_piece=False)],
        segment_of=dict.fromkeys(order, 0),
        roles=roles,
        after_output_cuts=set(),
        notes=[*cuts.notes, note],
    )


def _with_outputs_apart(
    order: Sequence[Node], cuts: set[int], roles: Roles, reach: gradient_cuts.Reach
) -> tuple[list[Node], set[int]]:
    """Reorder the nodes and add cuts, so that no piece holds the backward paths of two different outputs."""
    reach = {
        node: bits for node, bits in reach.items() if roles[node] is Role.COMPUTE and not nodes.is_item_access(node)
    }
    glue = {position for position, node in enumerate(order) if roles[node] is Role.GLUE}
    fixed = glue | {at for at, node in enumerate(order) if not (roles[node] is Role.SIZE or _can_move(node))}
    edges = sorted({0, len(order), *cuts, *fixed, *(position + 1 for position in fixed)})
    moved = [
        node for start, end in itertools.pairwise(edges) for node in gradient_cuts.grouped(order[start:end], reach)
    ]
    return moved, gradient_cuts.cuts_between_groups(moved, reach, cuts | glue)


def _can_move(node: Node) -> bool:
    producer = nodes.producer_of(node)
    sizes = [tensor.shape for tensor in nodes.tensors_in(value_of(producer))]
    return bool(sizes) and effects_of(producer).is_pure and not shapes.depends_on_data(sizes)


def _zones(graph: Analysis, order: list[Node]) -> list[range]:
    """The ranges of positions ("zones") that must not be cut, such as the body of a vmap."""
    if not graph.is_cuttable:
        return [range(len(order))]
    return [range(order.index(first), order.index(last) + 1) for first, last in graph.contexts.zones]


def _with_whole_zones(graph: Analysis, zones: list[list[Node]], roles: Roles, reach: gradient_cuts.Reach) -> Roles:
    """Update the roles so that each uncuttable range is compiled whole or not at all. Ranges may overlap."""
    roles, changed = dict(roles), True
    while changed:
        changed = False
        for members in zones:
            needs_a_cut = any(roles[node] is Role.GLUE for node in members) or gradient_cuts.separates_outputs(
                members, reach
            )
            role = Role.GLUE if needs_a_cut else Role.COMPUTE
            for node in members:
                is_movable = node in graph.memory.views and roles[node] is Role.DERIVED
                if (is_movable or roles[node] is Role.COMPUTE) and roles[node] is not role:
                    roles[node], changed = role, True
    return roles


def _with_contexts_in_glue(
    graph: Analysis, order: list[Node], cuts: set[int], zones: list[range], roles: Roles
) -> Roles:
    """Update the roles so that three kinds of `with` block are entered and left outside compiled code.

    - One that has a cut inside it.
    - Inference mode, which only a `with` statement can leave after an exception.
    - A switch of grad mode that may stand inside inference mode, where a compiler would record gradients.
    """
    roles, position, spans = dict(roles), {node: at for at, node in enumerate(order)}, []
    for enter, leave in graph.contexts.exits.items():
        if leave is None:
            roles[enter] = Role.GLUE
        else:
            spans.append(range(position[enter], position[leave] + 1))
    infers = graph.infers or any(map(is_inference_mode, graph.contexts.exits))
    for span in sorted(spans, key=len):
        is_cut = not cuts.isdisjoint(span[1:]) or any(roles[order[at]] is Role.GLUE for at in span)
        enter = order[span[0]]
        is_wanted = is_inference_mode(enter) or (infers and nodes.switches_grad_mode(enter))
        if is_cut or (is_wanted and not any(span[0] in zone for zone in zones)):
            roles[order[span[0]]] = roles[order[span[-1]]] = Role.GLUE
    return roles


def _segments(order: list[Node], cuts: set[int], roles: Roles) -> list[Segment]:
    segments = [Segment([], is_piece=True)]
    for position, node in enumerate(order):
        role, is_piece = roles[node], roles[node] is not Role.GLUE
        changes_kind = role in (Role.GLUE, Role.COMPUTE, Role.DERIVED) and is_piece != segments[-1].is_piece
        if changes_kind or position in cuts:
            segments.append(Segment([], is_piece))
        segments[-1].nodes.append(node)
    return segments


def _with_returned_views(graph: Analysis, segment_of: dict[Node, int], roles: Roles) -> Roles:
    """Update the roles so that a subgraph returns a view, not its base, if no other alias of it is used outside."""
    memory, leaving = graph.memory, defaultdict(set)
    for user in (*graph.order, graph.output):
        for node in user.all_input_nodes:
            storage = memory.storage.get(node)
            if storage is None or storage in memory.written:
                continue
            owner = memory.owner[storage]
            if roles[owner] is Role.COMPUTE and segment_of.get(node) == segment_of.get(owner) != segment_of.get(user):
                leaving[storage].add(node)
    sole = [node for node, *others in leaving.values() if not others and nodes.is_tensor(node)]
    movable = [node for node in sole if roles[node] is Role.DERIVED and not shapes.is_broadcast(value_of(node))]
    # A compiler closes the gaps of a slice that it returns, and the caller would see other strides.
    movable = [node for node in movable if not (graph.output in node.users and shapes.has_gaps(value_of(node)))]
    return {**roles, **dict.fromkeys(movable, Role.COMPUTE)}
