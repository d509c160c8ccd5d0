"""Finding repeated layers from the module calls that Dynamo recorded, so that the graph can be cut between them."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.fx import Node
from torch.fx.node import map_aggregate

from magi_compiler._torch import library
from magi_compiler.graph import nodes
from magi_compiler.graph.convolutions import is_convolution

# Inside a repeated layer, its own repeats are cut only if they are most of it: blocks in a stage, not norms in a block.
_INNER_SHARE = 0.7
_CONVOLUTION_OPS = 4  # in a module that only wraps a convolution: with its padding, norm and activation
_IN_CONTAINER = re.compile(r"(\]|\.\d+|'\d+'\))$")


@dataclass
class _ModuleCall:
    path: str
    kind: Any
    start: int
    end: int
    convolutions: int = 0
    children: dict[str, "_ModuleCall"] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return self.end - self.start


def layer_cuts(order: Sequence[Node]) -> set[int]:
    """The positions in `order` at which a repeated layer begins, or at which the last of the repeats ends."""
    root = _ModuleCall("", None, 0, len(order))
    for position, node in enumerate(order):
        call = root
        for key, (path, kind) in nodes.module_calls(node).items():
            if key not in call.children:
                call.children[key] = _ModuleCall(path, kind, position, position)
            call = call.children[key]
            call.end = position + 1
            call.convolutions += is_convolution(node)
    return _cuts(root, inside_layer=False)


def calls_named_for_their_layer(order: Sequence[Node]) -> set[Node]:
    """Find the calls of custom ops that take a string, such as the layer's name, that differs from layer to layer."""
    calls: dict[Any, list[Node]] = defaultdict(list)
    for node in order:
        if library.is_users_op(node.target) and nodes.module_calls(node):
            calls[node.target].append(node)

    return {node for group in calls.values() if _are_named(group) for node in group}


def _are_named(calls: list[Node]) -> bool:
    """Whether the calls of one custom op each pass a string that names their layer, and not just a kind of layer."""
    by_class: dict[Any, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for node in calls:
        path, kind = list(nodes.module_calls(node).values())[-1]
        by_class[kind][path].append(_strings(node))
    counts = [(len(set(map(tuple, modules.values()))), len(modules)) for modules in by_class.values()]
    if any(distinct == total > 1 or distinct > max(2, total // 2) for distinct, total in counts):
        return True
    return len(set(map(_strings, calls))) > max(2, len(calls) // 2)  # as when the layers share one module


def _strings(node: Node) -> tuple[str, ...]:
    leaves: list[Any] = []
    map_aggregate((node.args, node.kwargs), leaves.append)
    return tuple(each for each in leaves if isinstance(each, str))


def _cuts(parent: _ModuleCall, inside_layer: bool) -> set[int]:
    by_kind = defaultdict(list)
    for call in parent.children.values():
        by_kind[_class_of(call, inside_layer)].append(call)
    cuts: set[int] = set()
    for calls in by_kind.values():
        is_layer = _are_layers(calls) and (not inside_layer or _are_inner_layers(calls, parent))
        if is_layer:  # what runs between two repeats goes with the earlier one
            cuts |= {call.start for call in calls} | {calls[-1].end}
        for call in calls:
            cuts |= _cuts(call, inside_layer or is_layer)
    return cuts


def _class_of(call: _ModuleCall, inside_layer: bool) -> Any:
    """The class by which module calls are grouped as repeats of one layer.

    Parametrizations and SimpleFSDP give each module its own subclass, so the base class is used. A linear layer or
    convolution keeps its subclass, unless the model is a list of them, since it is too small to cut at.
    """
    bases = getattr(call.kind, "__mro__", ())
    base = next((each for each in bases if "forward" in vars(each) or "__init__" in vars(each)), call.kind)
    is_one_op = getattr(base, "__module__", None) in (nn.Linear.__module__, nn.Conv1d.__module__)
    return call.kind if is_one_op and (inside_layer or not _IN_CONTAINER.search(call.path)) else base


def _are_inner_layers(calls: list[_ModuleCall], parent: _ModuleCall) -> bool:
    """Whether repeated modules inside a layer are large enough to cut at. Single convolutions never are."""
    are_single_convolutions = all(call.convolutions == 1 and call.size <= _CONVOLUTION_OPS for call in calls)
    return sum(call.size for call in calls) >= _INNER_SHARE * parent.size and not are_single_convolutions


def _are_layers(calls: list[_ModuleCall]) -> bool:
    """Whether the module calls are repeated layers worth cutting at, unlike two norms or the q, k and v projections."""
    if len(calls) < 2 or any(call.size < 2 for call in calls):
        return False
    return all(call.children or _IN_CONTAINER.search(call.path) for call in calls) or len({c.path for c in calls}) == 1
