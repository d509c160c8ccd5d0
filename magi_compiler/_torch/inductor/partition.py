"""A hook into AOTAutograd's partitioner, which decides what forward saves for backward."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._functorch import partitioners
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from magi_compiler._torch import fx
from magi_compiler._torch.names import name_in, names_in, word_in
from magi_compiler._torch.patches import HOOK, Patches, Wrap, repair

_ATEN = "torch:ops.aten"
# Torch lists these as recomputable, but with repeated indices their result depends on timing.
_RACY = names_in(_ATEN, "scatter", "scatter_add", "index_put", "index_add")
_ATTENTION = name_in(_ATEN, "_scaled_dot_product_flash_attention").removesuffix("_flash_attention")  # common prefix

_DESCRIPTORS = "torch._functorch._aot_autograd.descriptors"
_INPUT, _OUTPUT = names_in(_DESCRIPTORS, "PlainAOTInput", "PlainAOTOutput")
_PART_OF_SUBCLASS = names_in(_DESCRIPTORS, "SubclassGetAttrAOTInput", "SubclassGetAttrAOTOutput")
_OPAQUE = (
    name_in("torch.fx.experimental._backward_state", "BackwardState"),
    name_in("torch._library.fake_class_registry", "FakeScriptObject"),
)
_GRADIENTS = word_in("torch._functorch._aot_autograd.graph_capture_wrappers", "tangents")  # in their inputs' names

# Keys of a node's meta.
_DESCRIPTOR = word_in("torch._functorch._aot_autograd.graph_capture", "desc")
_POLICY = word_in("torch._functorch.partitioners", "recompute")
_ORIGINAL_OP = word_in("torch.fx.experimental.proxy_tensor", "original_aten")


@dataclass
class Joint:
    """AOTAutograd's joint graph of forward and backward, with its nodes sorted by their part in it."""

    graph: Graph
    forward: set[Node]  # what the outputs need
    backward: set[Node]  # what depends on the incoming gradients
    gradients: set[Node]  # what backward returns
    inputs: dict[Node, int]  # positions among the piece's inputs; a tensor subclass gives several nodes one position
    outputs: dict[Node, int]

    def inputs_read(self) -> set[int]:
        """The positions of the inputs on which an output or a gradient depends. A running statistic is not one."""
        needed = {*self.outputs, *self.backward, *self.gradients}
        for node in reversed(self.graph.nodes):
            if node in needed and node.op != "output":
                needed.update(node.all_input_nodes)
        return {position for node, position in self.inputs.items() if node in needed}


@repair(HOOK, "test_the_default_keeps_products_and_recomputes_the_rest")
def choosing(choose: Callable[[Joint], list[Node] | None]) -> Patches:
    """Have `choose` name the nodes to keep. None leaves it to torch, which also decides for the bodies of branches.

    This is a patch, because Inductor's hook, `custom_partitioner_fn`, cannot be told what to keep. It replaces the
    whole partitioner, and from there the only way to steer torch's own is to tag nodes for recomputation. Torch
    wraps a tagged op that may draw random numbers so that it replays the generator's state, and keeps that state too.
    Every user's op counts as such an op here, as does attention up to torch 2.13, so a budget would not keep the bytes
    that it planned. The patch can go when torch has a hook for the saved values themselves.
    """

    def saved_values(original: Any, graph: Graph, info: Any, *args: Any, **kwargs: Any) -> Any:
        output = graph.output_node()
        inputs = _positions(info.inputs, [node.meta.get(_DESCRIPTOR) for node in info.inputs], _INPUT)
        if not inputs:
            return original(graph, info, *args, **kwargs)
        outputs = _positions(output.args[0], output.meta.get(_DESCRIPTOR, ()), _OUTPUT)  # type: ignore[arg-type]
        backward = _depending_on_gradients(graph)
        gradients = set(info.required_bw_nodes) - backward
        chosen = choose(Joint(graph, set(info.required_fw_nodes), backward, gradients, inputs, outputs))
        return original(graph, info, *args, **kwargs) if chosen is None else chosen

    yield Wrap(partitioners, "choose_saved_values_set", saved_values)


def _positions(values: Sequence[Any], descriptors: Sequence[Any], kind: str) -> dict[Node, int]:
    found = {}
    for value, descriptor in zip(values, descriptors, strict=False):
        while type(descriptor).__name__ in _PART_OF_SUBCLASS:
            descriptor = descriptor.base
        if isinstance(value, Node) and type(descriptor).__name__ == kind:
            found[value] = descriptor.idx
    return found


def _depending_on_gradients(graph: Graph) -> set[Node]:
    found: set[Node] = set()
    for node in graph.nodes:
        is_gradient = node.op == "placeholder" and _GRADIENTS in str(node.target)
        if is_gradient or partitioners._must_be_in_backward(node) or not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def must_recompute(node: Node) -> bool:
    """Whether the node is tagged for recomputation by the user's own `checkpoint`."""
    return bool(partitioners.must_recompute(node))


def must_save(node: Node) -> bool:
    return node.meta.get(_POLICY) == CheckpointPolicy.MUST_SAVE


def original_op(node: Node) -> Any:
    """The op that was decomposed into this node and others, or else the node's own target."""
    return node.meta.get(_ORIGINAL_OP, node.target)


def is_attention(name: str) -> bool:
    """Whether an op's name is that of one of ATen's fused attention kernels."""
    return name.startswith(_ATTENTION)


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    return getattr(node.target, "is_view", False) or node.target is torch.ops.aten._unsafe_view.default


def is_cheap(op: Any) -> bool:
    """Whether one of torch's ops is deterministic and costs about a pass over its operands."""
    if torch.Tag.nondeterministic_seeded in op.tags or torch.Tag.nondeterministic_bitwise in op.tags:
        return False
    return not op._schema.is_mutable and (torch.Tag.pointwise in op.tags or op.overloadpacket in _cheap_ops())


@functools.cache
def _cheap_ops() -> set[Any]:
    aten = torch.ops.aten
    listed = {op for op in partitioners.get_default_op_list().recomputable_ops if op.__name__ not in _RACY}
    return listed | {
        aten.cat,
        aten.embedding,
        aten.lift_fresh_copy,
        aten.sym_stride,
        aten.sym_numel,
        aten.constant_pad_nd,
    }


def is_opaque(value: Any) -> bool:
    """Whether the value is a non-tensor object, such as a process group, which backward may hold at no cost."""
    return type(value).__name__ in _OPAQUE


def read_from_a_copy(given: Node) -> Node:
    """Have every op of the joint graph read a copy of this input. Returns the copy's node."""
    copy = _copy_of(given, after=given.graph.find_nodes(op="placeholder")[-1])
    given.replace_all_uses_with(copy, lambda user: user is not copy and user.op != "output")
    return copy


def return_a_copy(result: Node) -> None:
    """Have the joint graph return a copy of this value."""
    result.graph.output_node().replace_input_with(result, _copy_of(result, after=result))


def _copy_of(node: Node, after: Node) -> Node:
    """Insert a `clone` of the node. Inductor keeps it if it stops an output from aliasing an input or an output."""
    value = node.meta[fx.VALUE]
    with node.graph.inserting_after(after), value.fake_mode:
        copy = node.graph.call_function(torch.ops.aten.clone.default, (node,))
        copy.meta[fx.VALUE] = value.clone()
    return copy
