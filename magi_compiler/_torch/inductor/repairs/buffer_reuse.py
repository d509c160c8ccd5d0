"""Keeping Inductor from writing over memory that is still needed.

It overlooks an operand that overlaps a scatter's result, and a result that outlives the input that it is put in. Nor
does it know that a user's op may hold on to what it was given or returned, as one does that records activations or
returns a cached table.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.codegen.wrapper import MemoryPlanningState, PythonWrapperCodegen
from torch._inductor.fx_passes import post_grad, reinplace
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves

from magi_compiler._torch import shapes
from magi_compiler._torch.library import is_users_op, schema_of
from magi_compiler._torch.patches import WRONG_RESULT, Patches, Wrap, repair


@repair(WRONG_RESULT, "test_what_an_op_holds_on_to_is_not_overwritten")
def buffers_that_ops_hold() -> Patches:
    """Stop unsafe buffer reuse. Inductor's `never_reuse_buffers` would also keep buffers alive until the piece ends."""
    held_in = functools.cache(_held_buffers)

    def can_reuse(original: Callable[..., bool], wrapper: Any, buffer: Any, in_place_by: Any = None) -> bool:
        is_overwritten = in_place_by is not None and buffer.get_name() in held_in(V.graph)
        return not is_overwritten and original(wrapper, buffer, in_place_by)

    def offer(original: Callable[..., None], state: Any, key: Any, freed: Any) -> None:
        if freed.node.get_name() not in held_in(V.graph):
            original(state, key, freed)

    yield Wrap(PythonWrapperCodegen, "can_reuse", can_reuse)
    yield Wrap(MemoryPlanningState, "push", offer)


@repair(WRONG_RESULT, "test_writes")
def operands_of_writes() -> Patches:
    yield Wrap(GraphLowering, "call_function", _computing_operands_first)


def _computing_operands_first(lower: Callable[..., Any], graph: Any, op: Any, args: Any, kwargs: Any) -> Any:
    """Realise each operand that is computed from the buffer that a mutating op writes to, before the op starts.

    Inductor does that too late if the operand is a view, and then computes it in the loop that writes.
    """
    schema = schema_of(op)
    if schema is not None and schema.is_mutable and args and isinstance(args[0], ir.TensorBox):
        written = args[0].maybe_get_name()
        for operand in tree_leaves((args[1:], kwargs)):
            if isinstance(operand, ir.TensorBox) and written in operand.get_read_names():
                operand.realize()
    return lower(graph, op, args, kwargs)


def _held_buffers(graph: Any) -> set[str]:
    calls = [each for each in graph.operations if isinstance(each, ir.FallbackKernel) and is_users_op(each.op_overload)]
    results = tree_leaves([(call, call.outputs) for call in calls])
    names = [read.name for call in calls for read in call.get_reads()]
    names += [each.get_name() for each in results if isinstance(each, ir.Buffer)]
    held: set[str] = set()
    for name in names:
        if name not in held and (buffer := graph.name_to_buffer.get(name)) is not None:
            held.add(name)
            names += [*buffer.get_inputs_that_alias_output(), *buffer.get_mutation_names()]
    return held


@repair(WRONG_RESULT, "test_writes", issue=198094)
def scatters_in_place() -> Patches:
    yield Wrap(post_grad, "reinplace_inplaceable_ops", _copying)


def _copying(reinplace_ops: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Clone the operands that are unsafe to overwrite, before `reinplace_ops` makes scatters work in place."""
    graph: Graph = args[-1]
    held = _storages(each for node in graph.nodes if is_users_op(node.target) for each in (node, *node.all_input_nodes))
    held -= _storages(graph.find_nodes(op="placeholder"))  # an input is written to only where eager does so
    for node in list(filter(_may_work_in_place, graph.nodes)):
        _copy_endangered_operands(node, held | _inputs_that_outlive(node))
    return reinplace_ops(*args, **options)


def _may_work_in_place(node: Node) -> bool:
    return node.target in reinplace.inplaceable_ops or node.target in reinplace._SCATTER_OP_TO_VIEW


def _inputs_that_outlive(node: Node) -> set[int | None]:
    """The memory of the input that the node's result must not live in, as a set of at most one.

    The graph ends by copying its final value into each input that is written to. Inductor takes that as permission to
    use the input for any result, even one that is still needed after that copy.
    """
    graph, written = node.graph, _storages(node.args[:1])
    copies = graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    if not (own := [each for each in copies if _storages(each.args[:1]) == written]):
        return set()
    results, pending = set(), [node]  # all that may come to lie in the same memory
    while pending:
        results.add(each := pending.pop())
        for user in each.users:
            if user.args[:1] == (each,) and (_may_work_in_place(user) or _storages([user]) == _storages([each])):
                pending.append(user)
    final = {each.args[1] for each in own if _layout(each.args[0]) == _layout(each.args[1])}
    needed_last = {*graph.output_node().all_input_nodes, *(each.args[1] for each in copies)}
    return written if results & (needed_last - final) else set()


def _layout(node: Any) -> list[Any]:
    value = node.meta["val"]
    strides = [stride for size, stride in zip(value.shape, value.stride(), strict=True) if shapes.expression(size) != 1]
    return list(map(shapes.expression, (*value.shape, *strides)))


def _copy_endangered_operands(node: Node, held: set[int | None]) -> None:
    def copied(operand: Any) -> Any:
        if _storages([operand]) != written:
            return operand
        value = operand.meta["val"]
        with node.graph.inserting_before(node), value.fake_mode:
            copy = node.graph.call_function(torch.ops.aten.clone.default, (operand,))
            copy.meta["val"] = value.clone()
        return copy

    first, *rest = node.args
    if written := _storages([first]):
        node.args = (copied(first) if written & held else first, *torch.fx.map_arg(rest, copied))


def _storages(nodes: Iterable[Any]) -> set[int | None]:
    values = tree_leaves([each.meta.get("val") for each in nodes if isinstance(each, Node)])
    return {shapes.storage_id(each) for each in values if isinstance(each, torch.Tensor)} - {None}
