"""Summing in one launch the gradients of sibling layers' parameters, such as the biases of q, k and v, on a GPU.

Inductor fuses two reductions only if they read the same memory. Each of these sums has too few results to fill a GPU.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from torch._inductor.scheduler import FusedSchedulerNode, Scheduler, SchedulerNode
from torch._inductor.virtualized import V

from magi_compiler._torch.patches import SPEED, Patches, Wrap, repair
from magi_compiler._torch.undo import assigned

_MOST_SIBLINGS = 4  # in one kernel, since each takes registers for its running sums
_SHARED_BYTES = 2**40  # what siblings are said to share, which outweighs every estimate that speaks against a fusion


@repair(SPEED, "test_backward_sums_sibling_biases_in_one_launch")
def sums_fused() -> Patches:
    def around(fuse_nodes: Callable[..., list[Any]], scheduler: Any, nodes: list[Any]) -> list[Any]:
        """Add a last round of fusion that is offered only siblings. Inductor still checks that each is legal."""
        nodes = fuse_nodes(scheduler, nodes)
        if not (V.graph.is_backward and (pairs := _siblings(scheduler, nodes))):
            return nodes
        with (
            assigned(scheduler, "get_possible_fusions", lambda *_: pairs),
            assigned(scheduler, "score_fusion_memory", lambda *_, **__: _SHARED_BYTES),
        ):
            return scheduler.fuse_nodes_once(nodes, is_reorder_round=False)  # type: ignore[no-any-return]

    yield Wrap(Scheduler, "fuse_nodes", around)


def _siblings(scheduler: Any, nodes: list[Any]) -> list[tuple[Any, Any]]:
    """Pairs of like sums that wait for the same library calls, so that no operand is held for longer."""
    calls, alike = {node.get_name() for node in scheduler.nodes if node.is_extern()}, defaultdict(list)
    for node in filter(_only_reduces, nodes):
        hints = frozenset(each.node.data.reduction_hint for each in node.get_nodes() if each.is_reduction())
        alike[node.group, hints, frozenset(calls.intersection(node.ancestors))].append(node)
    return [
        (group[at - at % _MOST_SIBLINGS], node)
        for group in alike.values()
        for at, node in enumerate(group)
        if at % _MOST_SIBLINGS
    ]


def _only_reduces(node: Any) -> bool:
    """Whether the node is a kernel for a GPU that writes nothing larger than its sums."""
    if not (type(node) in (SchedulerNode, FusedSchedulerNode) and node.is_gpu() and node.is_reduction()):
        return False
    count = node.group[1][0]
    return not (node.is_template() or node.is_split_scan()) and all(
        each.group[1][0] == count and (not each.is_reduction() or each.node.get_reduction_type() == "sum")
        for each in node.get_nodes()
    )
