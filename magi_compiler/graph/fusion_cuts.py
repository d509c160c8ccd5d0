"""Moving the cuts between a graph's layers to where they break no fusion. On a GPU, each extra kernel costs a launch.

A layer ends with a residual sum, and the next begins with a norm of it. The two fuse, while nothing fuses with a matmul
or convolution. So a cut moves forward to the next layer's first such op, or is dropped if that layer is cut anyway.

A cut stays where it is in two cases. One is before a linear layer on few rows, since our kernels for those fuse the sum
and the norm. The other is before a convolution in inference, which needs its padding in the same subgraph.
"""

import itertools
from collections.abc import Mapping, Sequence

from torch.fx import Node

from magi_compiler._torch import library
from magi_compiler.graph import convolutions, nodes
from magi_compiler.graph.effects import effects_of
from magi_compiler.graph.gpu_linears import is_linear_on_few_rows
from magi_compiler.graph.roles import Role

_LIBRARY_CALLS = {f"aten::{name}" for name in ("mm", "addmm", "bmm", "baddbmm", "matmul", "linear", "convolution")}


def moved(order: Sequence[Node], cuts: set[int], roles: Mapping[Node, Role]) -> set[int]:
    """Move or drop each cut that would break a fusion. A cut is the position in `order` of the node after it."""
    position, edges, found = {node: at for at, node in enumerate(order)}, [0, *sorted(cuts), len(order)], set()
    for start, cut, end in zip(edges, edges[1:], edges[2:], strict=False):
        if any(roles[node] is Role.GLUE and _is_on_gpu(node) for node in order[cut:end]):
            continue
        # What the earlier layer hands to this one alone, unlike a mask or an embedding of time that all of them read.
        handed = (node for node in order[start:cut] if all(position.get(user, 0) < end for user in node.users))
        if not any(map(_is_on_gpu, order[cut:end])):
            found.add(cut)
        elif (call := _first_call_on(set(handed), order[cut:end])) is not None:
            has_site = convolutions.supported_convolution(call) and not nodes.needs_grad(call)
            found.add(cut if has_site or is_linear_on_few_rows(call) else position[call])
        elif end in cuts:  # what follows the last layer can join it
            found.add(cut)
    return found


def _first_call_on(reached: set[Node], layer: Sequence[Node]) -> Node | None:
    for node in itertools.filterfalse(nodes.is_scalar, layer):
        if not reached.isdisjoint(node.all_input_nodes):
            if any(library.is_op(op) and library.qualified_name(op) in _LIBRARY_CALLS for op in effects_of(node).ops):
                return node
            reached.add(node)
    return None


def _is_on_gpu(node: Node) -> bool:
    return any(each.is_cuda for each in nodes.tensors_in(nodes.value_of(node)))
