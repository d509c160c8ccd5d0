"""Rounding as eager does wherever a last bit decides the result.

Inductor keeps bfloat16 and float16 values in float32 inside a kernel, and computes a cheap value again in each kernel
that needs it. So `y == y.amax()` compares a rounded number with an unrounded one, or the results of two routines for
one function, and finds no maximum at all (pytorch#195214, pytorch#186799). Its own remedy, `emulate_precision_casts`,
slows every kernel of a piece. Here only values that lead to a comparison, an integer or a step function are rounded,
and the sums that lead to a softmax.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._functorch import config as autograd_config
from torch._inductor import compile_fx, ir, lowering
from torch._inductor.codegen.cpp import CppKernel
from torch._inductor.graph import GraphLowering
from torch._inductor.index_propagation import SymPyOps
from torch._inductor.virtualized import V, ops
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from magi_compiler._torch.inductor import partition
from magi_compiler._torch.names import word_in
from magi_compiler._torch.patches import WRONG_RESULT, Patches, Setting, Switch, Wrap, repair

aten = torch.ops.aten

_ROUNDED, _STORED = "magi_rounded", "magi_stored"  # keys in a node's meta
_FALLS_BACK = word_in("torch._inductor.lowering", "_is_fallback_handler")  # marks a lowering that calls ATen
_POLICY = word_in("torch._functorch.partitioners", "recompute")
_NARROW = (torch.bfloat16, torch.float16)
_STEPS = (aten.floor, aten.ceil, aten.round, aten.trunc, aten.sign, aten.fmod, aten.remainder)
_SUMS = (aten.add, aten.add_, aten.sub, aten.sub_)
_EXTREMES = (aten.amax, aten.amin, aten.max, aten.min)
_PRODUCTS = (aten.mm, aten.bmm, aten.addmm, aten.baddbmm, aten.convolution)


@repair(WRONG_RESULT, "test_backward_of_a_float32_island_under_autocast")
def backward_outside_autocast() -> Patches:
    """Trace backward outside autocast, where eager runs it, so that a float32 island stays float32."""
    yield Setting(autograd_config, "backward_pass_autocast", "off")


@repair(WRONG_RESULT, "test_decisions_see_eagers_rounding[dtype0]", issue=195214)
def rounded_decisions() -> Patches:
    has_rounding = functools.cache(lambda graph: any(_ROUNDED in node.meta for node in graph.graph.nodes))

    def unless_rounding(remember: Callable[..., None], *args: Any) -> None:
        """Do not cache casts in a graph that must round, or narrowing and widening again would give the original."""
        if not has_rounding(V.graph):
            remember(*args)

    yield Wrap(compile_fx, "joint_graph_passes", _after_marking)
    yield Wrap(SymPyOps, "to_dtype", folding := Switch())
    yield Wrap(GraphLowering, "call_function", functools.partial(_lowered_as_marked, folding))
    yield Wrap(CppKernel, "cache_dtype_convert", unless_rounding)


def must_match_eager(node: Node) -> bool:
    """Whether the node is marked to round as in eager, so that a rewrite which rounds differently would show."""
    return _ROUNDED in node.meta or _STORED in node.meta


def _after_marking(passes: Callable[..., Any], module: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
    """Mark the nodes to round or store before the joint graph's passes, so that recomputed values are marked too."""
    for node in _masked_scores(module.graph):
        node.meta[_ROUNDED] = True
    deciding = _deciding_values(module.graph)
    for node in deciding:
        if _dtype(node) in _NARROW and not partition.is_view(node):
            node.meta[_ROUNDED] = True
        if _op(node) in _EXTREMES:
            chain = _views_down_to_the_base(node.all_input_nodes[0])
            if chain[-1] in deciding and any(len(deciding.intersection(each.users)) > 1 for each in chain):
                chain[-1].meta[_STORED] = True
                chain[-1].meta.setdefault(_POLICY, CheckpointPolicy.MUST_SAVE)
    return passes(module, *args, **kwargs)


def _masked_scores(graph: Graph) -> list[Node]:
    """The 16-bit sums from which only pointwise ops and views lead to a maximum, which is how a softmax begins.

    A mask such as `finfo.min` or -10000 rounds the scores away in eager, so that a wholly masked row is uniform.
    """
    found = set(graph.find_nodes(op="call_function", target=aten.amax.default))
    for node in reversed(graph.nodes):
        is_passing = partition.is_view(node) or torch.Tag.pointwise in getattr(node.target, "tags", ())
        if is_passing and not found.isdisjoint(node.users):
            found.add(node)
    return [node for node in found if _dtype(node) in _NARROW and not partition.is_view(node) and _is_a_sum(node)]


def _is_a_sum(node: Node) -> bool:
    """Whether the model itself adds or subtracts here. In place, a wider operand makes that end in a cast."""
    total = node.all_input_nodes[0] if _op(node) is torch.ops.prims.convert_element_type else node
    return getattr(partition.original_op(total), "overloadpacket", None) in _SUMS


def _deciding_values(graph: Graph) -> set[Node]:
    """The comparisons, integer results and step functions, and their ancestors back to an external kernel."""
    found: set[Node] = set()
    for node in reversed(graph.nodes):
        if node.op == "call_function" and not _is_external(node):
            if _decides(node) or not found.isdisjoint(node.users):
                found.add(node)
    return found


def _decides(node: Node) -> bool:
    dtype, op = _dtype(node), _op(node)
    if dtype is None or not node.users:
        return False
    if not (dtype.is_floating_point or dtype.is_complex):
        return not _is_the_mask_of_a_relu(node)
    return op in _STEPS or node.kwargs.get("rounding_mode") is not None or (op in _EXTREMES and dtype in _NARROW)


def _is_the_mask_of_a_relu(node: Node) -> bool:
    """Whether the node is the mask in a ReLU's backward. That tests forward's own result, whose sign rounding keeps."""
    return node.target is aten.le.Scalar and _op(_views_down_to_the_base(node.all_input_nodes[0])[-1]) is aten.relu


def _is_external(node: Node) -> bool:
    if _op(node) is None or partition.is_view(node):
        return False
    lower = lowering.lowerings.get(node.target)
    return lower is None or hasattr(lower, _FALLS_BACK) or _op(node) in _PRODUCTS


def _views_down_to_the_base(node: Node) -> list[Node]:
    chain = [node]
    while getattr(chain[-1].target, "is_view", False):
        chain.append(chain[-1].all_input_nodes[0])
    return chain


def _op(node: Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def _dtype(node: Node) -> torch.dtype | None:
    return value.dtype if isinstance(value := node.meta.get("val"), torch.Tensor) else None


def _lowered_as_marked(folding: Switch, lower: Callable[..., Any], graph: Any, *args: Any) -> Any:
    result, marks = lower(graph, *args), graph.current_node.meta
    if _ROUNDED in marks and _is_computed_here(result):
        dtype = result.get_dtype()

        def rounded(value: Any) -> Any:
            # Inductor would fold the casts of a constant or an index away.
            with folding.set_to(lambda *args, **kwargs: NotImplemented):
                return ops.to_dtype(ops.to_dtype(value, dtype, use_compute_types=False), torch.float32)

        result = lowering.make_pointwise(rounded)(result)
    if _STORED in marks and isinstance(result, ir.TensorBox):
        result.realize()
    return result


def _is_computed_here(result: Any) -> bool:
    """Whether the kernel computes the value. One that is read from memory is already rounded, and may be mutated."""
    data = result.data.data if isinstance(result, ir.TensorBox) and isinstance(result.data, ir.StorageBox) else None
    return isinstance(data, ir.Pointwise) or (isinstance(data, ir.ComputedBuffer) and bool(data.get_reduction_type()))
