"""Cutting a graph so that no compiled subgraph (*piece*) holds the backward paths of two different outputs.

Autograd sees a compiled piece as one step, and runs all of it as soon as any of its outputs has a gradient. Weights
that only an unused output depends on would then get zeros or NaN where eager leaves `None`. And an output that another
is computed from would get no gradient by that way. Neither can happen in a piece whose nodes all lead to the same
outputs.
"""

from collections.abc import Collection, Iterable, Sequence

from torch.fx import Node

from magi_compiler.containers import reachable
from magi_compiler.graph import nodes
from magi_compiler.graph.analysis import Analysis
from magi_compiler.graph.effects import ends_reached

Reach = dict[Node, int]  # for each node on the way to a differentiable output, one bit for each such output


def differentiable_ends(graph: Analysis) -> list[Node]:
    """List the values from which a backward can start: the outputs and mutated inputs that require gradients."""
    return list(
        filter(nodes.needs_grad, [*graph.output.all_input_nodes, *filter(graph.memory.is_written, graph.inputs)])
    )


def find_reach(graph: Analysis) -> Reach:
    """Map each node to a bit mask of the outputs whose gradients reach it."""
    return ends_reached(graph.order, differentiable_ends(graph), graph.contexts.passes_gradients)


def separates_outputs(members: Iterable[Node], reach: Reach) -> bool:
    """Whether these nodes get gradients from different sets of outputs, and so must not be compiled together."""
    return len({reach[node] for node in members if node in reach}) > 1


def grouped(window: Sequence[Node], reach: Reach) -> list[Node]:
    """Reorder pure nodes so that nodes which lead to the same outputs are adjacent, and need few cuts."""
    groups = sorted(dict.fromkeys(reach[node] for node in window if node in reach), key=lambda bits: -bits.bit_count())
    if len(groups) < 2:
        return list(window)
    waiting, placed = set(window), []
    for bits in groups:
        needed = _with_sources([node for node in waiting if reach.get(node) == bits], waiting)
        placed += [node for node in window if node in needed]
        waiting -= needed
    return placed + [node for node in window if node in waiting]


def _with_sources(roots: list[Node], among: set[Node]) -> set[Node]:
    """Collect the roots and their ancestors within `among`, with each tuple's `getitem`s, as no tuple may be cut."""

    def sources(node: Node) -> set[Node]:
        return among & {*node.all_input_nodes, *filter(nodes.is_item_access, node.users)}

    return set(reachable(roots, sources))


def cuts_between_groups(order: Sequence[Node], reach: Reach, starts: Collection[int]) -> set[int]:
    """Find where to cut `order` so that each subgraph's nodes lead to the same outputs. `starts` are existing cuts."""
    found, current = set(), 0
    for position, node in enumerate(order):
        current = 0 if position in starts else current
        if node in reach:
            if current not in (0, reach[node]):
                found.add(position)
            current = reach[node]
    return found
