"""Keeping random ops in eager's order and layout, and each of them apart from the others."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch._functorch import compile_utils
from torch._inductor import lowering
from torch._inductor.fx_passes import post_grad
from torch._inductor.graph import GraphLowering

from magi_compiler._torch import library
from magi_compiler._torch.patches import WRONG_RESULT, Patches, Put, Wrap, repair

aten = torch.ops.aten

_RANDOM_LIKE_OPS = (aten.rand_like, aten.randn_like, aten.randint_like)
# The random ops for which compiled code is known to give eager's numbers. Others run between pieces: made functional or
# decomposed, they fill memory in another order or by another method.
COMPILED_RANDOM_OPS = {
    *(aten.native_dropout, aten.rand, aten.randn, aten.randint, *_RANDOM_LIKE_OPS),
    *(aten._scaled_dot_product_flash_attention, aten._scaled_dot_product_efficient_attention),
    aten._scaled_dot_product_cudnn_attention,
}


@repair(WRONG_RESULT, "test_random_numbers[keep_their_order]", until=(2, 12))
def order_of_random_ops() -> Patches:
    yield Wrap(post_grad, "reorder_for_locality", _unless_it_has_random_ops)
    yield Wrap(GraphLowering, "_update_scheduler", _with_random_ops_in_order)


def _is_random(op: Any) -> bool:
    """Whether the op is tagged as random, as a user's is while compiling. One that mutates is a wrapper's argument."""
    return torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())


def _unless_it_has_random_ops(reorder: Callable[..., None], graph: torch.fx.Graph) -> None:
    """Skip `reorder_for_locality` if there are several random ops. Two that swap places get each other's numbers."""
    if sum(any(map(_is_random, (node.target, *node.args[:1]))) for node in graph.nodes) < 2:
        reorder(graph)


def _with_random_ops_in_order(schedule: Callable[..., None], graph: Any) -> None:
    """Make each random op depend on the one before, since the scheduler keeps only the order of dependencies."""
    random_ops = [each for each in graph.operations if _is_random(getattr(each, "op_overload", None))]
    for earlier, later in itertools.pairwise(random_ops):
        graph.additional_buffer_deps[later.get_operation_name()].add(earlier.get_name())
    schedule(graph)


@repair(WRONG_RESULT, "test_random_numbers[equal_calls]")
def equal_calls_kept_apart() -> Patches:
    yield Put(compile_utils, "rand_ops", _NeverMerged(compile_utils.rand_ops))


class _NeverMerged(list[Any]):
    """The ops whose equal calls common-subexpression elimination leaves alone. Torch lists only some random ops."""

    def __contains__(self, op: object) -> bool:
        return super().__contains__(op) or (library.is_op(op) and _may_differ_between_calls(op))


@functools.cache
def _may_differ_between_calls(op: Any) -> bool:
    overloads = [getattr(op, name) for name in op.overloads()] if hasattr(op, "overloads") else [op]
    is_seeded = any(torch.Tag.nondeterministic_seeded in getattr(each, "tags", ()) for each in overloads)
    return is_seeded or not library.is_builtin_op(op) or op.__name__.startswith("auto_functionalized")


@repair(WRONG_RESULT, "test_random_numbers[between_convolutions]")
def layouts_of_random_ops() -> Patches:
    """Keep eager's strides for dropout and `*_like` random ops, which fill their result in the operand's memory order.

    Inductor may otherwise make the operand channels-last.
    """
    for packet in (aten.native_dropout, *_RANDOM_LIKE_OPS):
        for name in packet.overloads():
            yield Put(lowering._maybe_layout_constraints, getattr(packet, name), lowering.constrain_to_fx_strides)
