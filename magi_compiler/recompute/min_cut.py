"""Choosing which tensors one compiled subgraph (*piece*) saves for backward, and which ones backward recomputes.

Given a price for a kept byte, the option that minimises `price * bytes + work` is a minimum cut. Raising the price step
by step gives the options from the fastest to the smallest. Work is estimated in floating-point operations.

On a GPU, cheap ops are bound by memory. So work there also counts the traffic for a value that would otherwise have
stayed inside a fused kernel, and the default saves memory only where that moves no more bytes.
"""

import enum
import heapq
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import networkx
import torch
from torch.fx import Node

from magi_compiler._torch import library, shapes
from magi_compiler._torch.inductor import partition
from magi_compiler._torch.inductor.partition import Joint
from magi_compiler.graph import nodes
from magi_compiler.graph.nodes import value_of

_CHEAP_WORK = 8  # for each element that a cheap op touches
_OP_WORK = {"plain": _CHEAP_WORK, "boundary": 2**12, "sensitive": 2**30}  # per element, for opaque ops, by kind
# The work that one kept byte is worth: for speed alone (it is written and read back), by default, and for memory alone.
_FASTEST, _DEFAULT, _SMALLEST = Fraction(4), Fraction(64), Fraction(2**100)
_TRAFFIC_WORK = int(_DEFAULT)  # for each byte that a GPU writes or reads
_MAX_PLANS = 40
_PRODUCTS = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1}  # the position of the left factor


class Cost(enum.Enum):
    CHEAP = enum.auto()
    HEAVY = enum.auto()  # run again only to meet a budget
    ONCE = enum.auto()  # never run again


@dataclass(frozen=True)
class Kept:
    what: str
    size: Any  # in bytes, perhaps symbolic
    side: str  # "input", "output" or "inner"
    position: int


@dataclass(frozen=True)
class SaveOption:
    """One choice of the tensors that a subgraph saves for backward, with its cost in memory and in work."""

    names: tuple[str, ...]  # of the joint graph's nodes that are kept
    kept: tuple[Kept, ...]  # the tensors among them, but for weights
    bytes: int
    work: int
    repeated_ops: tuple[str, ...]  # the custom ops that backward runs again


@dataclass(frozen=True)
class Ends:
    """The positions of a subgraph's inputs and outputs that cannot be treated like any other saved tensor."""

    weights: frozenset[int]  # these are held anyway
    written: frozenset[int]  # these may have changed by the time backward runs
    # The caller may write to these, as eager does not save them. So only a copy of one may be kept.
    exposed_inputs: frozenset[int]
    exposed_outputs: frozenset[int]


@dataclass(frozen=True)
class PricedGraph:
    """A joint forward and backward graph, with the cost of saving each node and of recomputing it.

    `priced` makes one, and `default_option`, `all_options` and `named_option` find options in it.
    """

    joint: Joint
    nodes: list[Node]  # the nodes that do not depend on the incoming gradients, in order
    costs: dict[Node, tuple[Cost, int]]  # whether each may run again, and the work that it would take
    sizes: dict[Node, int]  # in bytes; a weight counts as 0
    writing: dict[Node, int]  # the work of keeping each, which is 0 if forward writes it to memory anyway
    written: set[Node]  # the inputs that may have changed by the time backward runs
    exposed: dict[Node, Node]  # the values that cannot be kept without a copy, each with its input or output


def priced(joint: Joint, ends: Ends, op_kinds: Mapping[str, str]) -> PricedGraph:
    """Work out each node's size and cost. `op_kinds` marks declared ops as "plain", "boundary" or "sensitive"."""
    members = [node for node in joint.graph.nodes if node not in joint.backward and node.op != "output"]
    weights = {node for node, position in joint.inputs.items() if position in ends.weights - ends.exposed_inputs}
    bases = {output: _base_of(output) for output in joint.outputs}
    returned = Counter(bases.values())  # a copy would part two outputs that share memory
    exposed = {node: node for node, position in joint.inputs.items() if position in ends.exposed_inputs - ends.written}
    for output, position in joint.outputs.items():
        if position in ends.exposed_outputs and returned[bases[output]] == 1 and bases[output].op != "placeholder":
            exposed[bases[output]] = output
    return PricedGraph(
        joint,
        members,
        costs={node: _cost(node, order, joint, op_kinds) for order, node in enumerate(members)},
        sizes={node: 0 if node in weights else shapes.guess(_size(node)) for node in members},
        writing={node: 0 if _is_written_by_forward(node, joint) else _traffic(node) for node in members},
        written={node for node, position in joint.inputs.items() if position in ends.written},
        exposed={node: end for node, end in exposed.items() if nodes.is_tensor(node)},
    )


def default_option(graph: PricedGraph) -> SaveOption | None:
    """Choose the saved tensors so that only cheap ops are recomputed.

    Returns None if no choice is possible, as when a checkpointed region has an op that must be saved.
    """
    return _solve(graph, _DEFAULT, lambda node: graph.costs[node][0] is Cost.CHEAP)


def all_options(graph: PricedGraph) -> list[SaveOption]:
    """List the default choice of saved tensors, then choices on the Pareto frontier of bytes and work."""
    default, fastest, smallest = default_option(graph), _option_at(graph, _FASTEST), _option_at(graph, _SMALLEST)
    if default is None or fastest is None or smallest is None:
        return []
    found = [default, fastest, smallest]
    gaps = [(0, 0, fastest, smallest)]
    while gaps and len(found) < _MAX_PLANS:
        _, _, large, small = heapq.heappop(gaps)
        if 100 * (large.bytes - small.bytes) > default.bytes:
            middle = _option_at(graph, Fraction(max(small.work - large.work, 1), large.bytes - small.bytes))
            if middle is not None and small.bytes < middle.bytes < large.bytes:
                found.append(middle)
                heapq.heappush(gaps, (middle.bytes - large.bytes, len(found), large, middle))
                heapq.heappush(gaps, (small.bytes - middle.bytes, -len(found), middle, small))
    return found


def named_option(graph: PricedGraph, names: Iterable[str]) -> SaveOption:
    wanted = set(names)
    return _option_keeping(graph, [node for node in graph.nodes if node.name in wanted])


def apply(graph: PricedGraph, option: SaveOption) -> list[Node]:
    """Add the copies that the option needs to the joint graph, and return the nodes to keep."""
    kept = [node for node in graph.nodes if node.name in option.names]
    for index, node in enumerate(kept):
        if node in graph.exposed and node in graph.joint.inputs:
            kept[index] = partition.read_from_a_copy(node)
        elif node in graph.exposed:
            partition.return_a_copy(graph.exposed[node])
    return kept


def _option_at(graph: PricedGraph, price: Fraction) -> SaveOption | None:
    return _solve(graph, price, lambda node: graph.costs[node][0] is not Cost.ONCE)


def _solve(graph: PricedGraph, price: Fraction, may_repeat: Callable[[Node], bool]) -> SaveOption | None:
    for avoided in (graph.written, set()):  # if backward itself needs a written input, eager's would too
        try:
            _, (before, _) = networkx.minimum_cut(_network(graph, price, may_repeat, avoided), -1, -2)
        except networkx.NetworkXUnbounded:
            continue
        cut = [node for order, node in enumerate(graph.nodes) if 2 * order in before and 2 * order + 1 not in before]
        return _option_keeping(graph, cut)
    return None


def _network(graph: PricedGraph, price: Fraction, may_repeat: Callable[[Node], bool], avoided: set[Node]) -> Any:
    """Build the flow network for the min cut.

    Each node has an entry and an exit vertex. Cutting the edge between them saves the node. Cutting the edge from the
    source to its entry recomputes it.
    """
    source, sink = -1, -2
    entry = {node: 2 * order for order, node in enumerate(graph.nodes)}
    network = networkx.DiGraph()
    network.add_nodes_from([source, sink])
    for node, start in entry.items():  # an edge with no capacity cannot be cut
        if partition.must_recompute(node):
            network.add_edge(start, sink)
            continue
        if not may_repeat(node):
            network.add_edge(source, start)
        elif work := graph.costs[node][1]:
            network.add_edge(source, start, capacity=work * price.denominator)
        if _can_be_kept(node) and node not in avoided:
            charge = _bytes_charged(graph, node) * price.numerator + graph.writing[node] * price.denominator
            network.add_edge(start, start + 1, capacity=charge + 1)
        else:
            network.add_edge(start, start + 1)
        users = [entry.get(user, sink) for user in node.users if user.op != "output"]
        if node in graph.joint.gradients:
            users.append(sink)
        network.add_edges_from((start + 1, user) for user in users)
    return network


def _bytes_charged(graph: PricedGraph, node: Node) -> int:
    """The bytes charged for saving a node: fewer for an input, which others may hold too, and more for a copy."""
    if node in graph.exposed:
        return graph.sizes[node] * 9 // 8
    return graph.sizes[node] * 3 // 4 if node.op == "placeholder" else graph.sizes[node]


def _option_keeping(graph: PricedGraph, saved: list[Node]) -> SaveOption:
    needed = [node for user in graph.joint.backward if user.op != "output" for node in user.all_input_nodes]
    pending, seen, repeated = [*needed, *graph.joint.gradients], {*saved, *graph.joint.backward}, []
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += node.all_input_nodes
            repeated += [node] if node in graph.joint.forward else []
    ops = {node.target for node in repeated if library.is_op(node.target) and not partition.must_recompute(node)}
    return SaveOption(
        names=tuple(node.name for node in saved),
        kept=tuple(_kept(graph, node) for node in saved if graph.sizes[node]),
        bytes=sum(graph.sizes[node] for node in saved),
        work=sum(graph.costs[node][1] for node in repeated) + sum(graph.writing[node] for node in saved),
        repeated_ops=tuple(sorted(library.qualified_name(op) for op in ops if not library.is_builtin_op(op))),
    )


def _kept(graph: PricedGraph, node: Node) -> Kept:
    if node in graph.joint.inputs and node in graph.exposed:
        return Kept("a copy of an input", _size(node), "inner", graph.nodes.index(node))
    if node in graph.joint.inputs:
        return Kept("an input", _size(node), "input", graph.joint.inputs[node])
    producer = nodes.producer_of(node)
    what = nodes.op_name(producer) or nodes.name_of(producer)
    for output, position in graph.joint.outputs.items():
        if _base_of(output) is node and node not in graph.exposed:
            return Kept(what, _size(node), "output", position)
    return Kept(what, _size(node), "inner", graph.nodes.index(node))


def _base_of(node: Node) -> Node:
    while partition.is_view(node):
        node = node.all_input_nodes[0]
    return node


def _cost(node: Node, order: int, joint: Joint, op_kinds: Mapping[str, str]) -> tuple[Cost, int]:
    if node.op == "placeholder":
        return Cost.ONCE, 0
    if node not in joint.forward or node.op == "get_attr" or partition.is_view(node):
        return Cost.CHEAP, 0
    if partition.must_save(node):
        return Cost.ONCE, 0
    if not library.is_op(node.target):  # an item of a tuple, or arithmetic on sizes
        return Cost.CHEAP, 0
    cost, work = _cost_of_op(node, op_kinds)
    work += _traffic_to_recompute(node, joint) if _fuses(node) else 0
    return cost, work + work * order // 10_000  # a tie-break, so that equal products are dropped one at a time


def _fuses(node: Node) -> bool:
    """Whether Inductor generates the node's code, and so can pass its operands and its result in registers."""
    return library.schema_of(node.target) is not None and partition.is_cheap(node.target)


def _readers(node: Node) -> Iterator[Node]:
    """Yield the nodes that use this node's value, directly or through views."""
    for user in node.users:
        yield from _readers(user) if partition.is_view(user) else [user]


def _is_written_by_forward(node: Node, joint: Joint) -> bool:
    readers = (user for user in _readers(node) if user in joint.forward or user.op == "output")
    return not (_fuses(node) and all(map(_fuses, readers)))


def _traffic_to_recompute(node: Node, joint: Joint) -> int:
    """The work of the extra GPU memory traffic in backward, if backward recomputes this fusible op."""
    # Of operands that are in memory, all but one are extra. More than one kernel tends to read them.
    in_memory = sorted(_traffic(base) for base in set(map(_base_of, node.all_input_nodes)) if not _fuses(base))
    is_written = any(user in joint.backward and not _fuses(user) for user in _readers(node))  # as for a matmul
    return sum(in_memory[:-1]) * 3 // 2 + (2 * _traffic(node) if is_written else 0)


def _traffic(node: Node) -> int:
    """The work of writing the node's value to a GPU's memory, or of reading it. On other devices it is not counted."""
    return shapes.guess(_size(node)) * _TRAFFIC_WORK if nodes.is_tensor(node) and value_of(node).is_cuda else 0


def _cost_of_op(node: Node, op_kinds: Mapping[str, str]) -> tuple[Cost, int]:
    elements = max(_elements(each) for each in (node, *node.all_input_nodes)) if _elements(node) else 0
    kind = None if library.is_builtin_op(node.target) else op_kinds.get(library.qualified_name(node.target))
    if library.is_builtin_op(node.target) and library.schema_of(node.target) is not None:
        if (work := _product_work(node)) is not None:
            return Cost.HEAVY, work if _origin(node, op_kinds) != "sensitive" else elements * _OP_WORK["sensitive"]
        if partition.is_cheap(node.target):
            kind = _origin(node, op_kinds) or "cheap"
    if kind == "cheap":
        is_lookup = nodes.name_of(node) in ("embedding", "index", "gather")
        return Cost.CHEAP, _CHEAP_WORK * (_elements(node) if is_lookup else elements)
    return (Cost.ONCE, 0) if kind is None else (Cost.HEAVY, elements * _OP_WORK[kind])


def _origin(node: Node, op_kinds: Mapping[str, str]) -> str | None:
    """The kind ("plain", "boundary" or "sensitive") of the custom op that the node was decomposed from, if any."""
    origin = partition.original_op(node)
    return op_kinds.get(library.qualified_name(origin)) if library.is_op(origin) else None


def _elements(node: Node) -> int:
    return sum(shapes.guess(tensor.numel()) for tensor in nodes.tensors_in(value_of(node)))


def _size(node: Node) -> Any:
    value = value_of(node)
    return value.numel() * value.element_size() if isinstance(value, torch.Tensor) else 0


def _can_be_kept(node: Node) -> bool:
    """Whether the node's value can be saved for backward. A view cannot, since it would keep all of its base."""
    value = value_of(node)
    if isinstance(value, torch.Tensor):
        return not partition.is_view(node)
    return (
        isinstance(value, torch.SymInt) or partition.is_opaque(value) or node.op == "placeholder" or _reads_data(node)
    )


def _reads_data(node: Node) -> bool:
    return isinstance(value_of(node), nodes.SYMBOLIC) and nodes.reads_data(node)


def _product_work(node: Node) -> int | None:
    """The FLOPs of a matrix product, a convolution or attention without dropout. None for any other op."""
    name, sizes = nodes.name_of(node), []
    for operand in node.args[:2]:
        if isinstance(operand, Node) and nodes.is_tensor(operand):
            sizes.append([shapes.guess(size) for size in value_of(operand).shape])
    if name in _PRODUCTS:
        return 2 * _elements(node) * sizes[_PRODUCTS[name]][-1]
    if name == "convolution":
        return 2 * _elements(node) * math.prod(sizes[1][1:])
    if partition.is_attention(name):
        names = [argument.name for argument in library.schema_of(node.target).arguments]
        has_dropout = {**dict(zip(names, node.args, strict=False)), **node.kwargs}.get("dropout_p")
        return None if has_dropout else 4 * math.prod(sizes[0]) * sizes[1][-2]
    return None
