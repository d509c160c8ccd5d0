"""Repairs to AOTAutograd and Inductor that last for the compile of one piece.

Each prevents a result that differs from eager's. tests/backends/test_miscompiles.py or
tests/graph/test_eager_semantics.py has an input for each, and a repair can go when they pass without it on the oldest
torch that is supported.
"""

import functools
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch._functorch import compile_utils
from torch._functorch import config as autograd_config
from torch._inductor import config, lowering
from torch._inductor.fx_passes import post_grad

from magi_compiler._torch import library
from magi_compiler._torch.fake_repairs import fakes_repaired
from magi_compiler._torch.inductor.repairs import (
    arithmetic,
    buffer_reuse,
    long_sums,
    loops,
    older_inductor,
    patterns,
    pooling,
    resizing,
    rounding,
    special_values,
    value_checks,
)
from magi_compiler._torch.patches import replaced, updated

aten = torch.ops.aten

_RANDOM_LIKE_OPS = (aten.rand_like, aten.randn_like, aten.randint_like)
# The random ops for which compiled code is known to give eager's numbers. Others run between pieces: made functional or
# decomposed, they fill memory in another order or by another method.
COMPILED_RANDOM_OPS = {
    *(aten.native_dropout, aten.rand, aten.randn, aten.randint, *_RANDOM_LIKE_OPS),
    *(aten._scaled_dot_product_flash_attention, aten._scaled_dot_product_efficient_attention),
    aten._scaled_dot_product_cudnn_attention,
}
# Ops whose kernels return contiguous results, while their meta functions promise the input's layout. Where the two
# differ, generated code would fail its check of the result, so the op runs between pieces.
ALWAYS_CONTIGUOUS = (aten._transformer_encoder_layer_fwd.default,)


@contextmanager
def repaired(opaque_ops: Collection[Any], writes: bool, rounds: bool) -> Iterator[None]:
    """Apply the repairs during the block. Those that cost speed are applied only for a piece that needs them.

    `opaque_ops` are its ops that may have hidden effects. `writes` is whether any memory that it reads changes, and
    `rounds` whether it casts to a narrower type and straight back.
    """
    with ExitStack() as stack:
        for repair in _repairs(opaque_ops, writes, rounds):
            stack.enter_context(repair)
        yield


def _repairs(opaque_ops: Collection[Any], writes: bool, rounds: bool) -> Iterator[AbstractContextManager[Any]]:
    """Yield the repairs lazily, each after those before it are in force, so that two can wrap one function."""
    yield fakes_repaired()
    # Constant folding replaces `x + 0` with `x` itself, which a later write then changes.
    yield config.patch(joint_graph_constant_folding=False)
    # Eager's backward runs outside autocast, so a float32 island stays float32.
    yield autograd_config.patch(backward_pass_autocast="off")
    yield replaced(compile_utils, "rand_ops", _NeverMerged(compile_utils.rand_ops))
    yield buffer_reuse.restrained()
    yield _random_ops_in_eagers_layout()
    yield long_sums.at_any_length()
    yield _convolution_backward_at_any_size()
    for kind in (arithmetic, loops, patterns, pooling, resizing, rounding, special_values, value_checks):
        yield from kind.repairs()
    yield from map(_treated_as_random, opaque_ops)
    if writes:
        yield _copies_kept()
    if rounds:
        yield config.patch(emulate_precision_casts=True)  # or the two casts cancel
    yield from older_inductor.repairs(rounds)


class _NeverMerged(list[Any]):
    """The ops whose equal calls common-subexpression elimination leaves alone. Torch lists only some random ops."""

    def __contains__(self, op: object) -> bool:
        return super().__contains__(op) or (library.is_op(op) and _may_differ_between_calls(op))


@functools.cache
def _may_differ_between_calls(op: Any) -> bool:
    overloads = [getattr(op, name) for name in op.overloads()] if hasattr(op, "overloads") else [op]
    is_seeded = any(torch.Tag.nondeterministic_seeded in getattr(each, "tags", ()) for each in overloads)
    return is_seeded or not library.is_builtin_op(op) or op.__name__.startswith("auto_functionalized")


@contextmanager
def _treated_as_random(op: Any) -> Iterator[None]:
    """Tag a user's op as random, since its kernel may be, so that its calls keep their order and none is dropped."""
    vars(op).setdefault("_nondeterministic_seeded", False)  # an op with no tags at all lacks it
    with (
        replaced(op, "_tags", [*op.tags, torch.Tag.nondeterministic_seeded]),
        replaced(op, "_nondeterministic_seeded", True),
    ):
        yield


def _random_ops_in_eagers_layout() -> Any:
    """Keep eager's strides for dropout and `*_like` random ops, which fill their result in the operand's memory order.

    Inductor may otherwise make the operand channels-last.
    """
    ops = [getattr(packet, name) for packet in (aten.native_dropout, *_RANDOM_LIKE_OPS) for name in packet.overloads()]
    return updated(lowering._maybe_layout_constraints, dict.fromkeys(ops, lowering.constrain_to_fx_strides))


def _convolution_backward_at_any_size() -> Any:
    """Call ATen at once for dynamic sizes. Since torch 2.13, Inductor fixes an image's size on its way to that call."""
    op = aten.convolution_backward.default
    lower, in_aten = lowering.lowerings[op], lowering.fallback_handler(op, add_to_fallback_set=False)

    def lowered(gradient: Any, image: Any, *rest: Any) -> Any:
        is_dynamic = any(getattr(size, "free_symbols", None) for size in image.get_size()[2:])
        return (in_aten if is_dynamic else lower)(gradient, image, *rest)

    return updated(lowering.lowerings, {op: lowered})


def _copies_kept() -> Any:
    """Stop Inductor from dropping copies such as `clone`. It would read the original, which may have changed since."""
    return updated(post_grad.noop_registry, {op: None for op in post_grad.noop_registry if not op.is_view})
