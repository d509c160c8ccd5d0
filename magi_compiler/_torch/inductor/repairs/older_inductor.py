"""Repairs to the Inductor of torch 2.11 and 2.12, which later releases have built in. They can go with 2.12."""

import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._inductor import lowering
from torch._inductor.fx_passes import joint_graph, post_grad
from torch._inductor.graph import GraphLowering
from torch._inductor.pattern_matcher import GraphPatternEntry

from magi_compiler._torch import versions
from magi_compiler._torch.patches import updated, wrapped

_CAST = torch.ops.prims.convert_element_type.default


def repairs(rounds: bool) -> list[AbstractContextManager[None]]:
    """The repairs that this release needs. `rounds` is whether the piece casts to a narrower type and back."""
    if versions.release() >= (2, 13):
        return []
    found = [wrapped(post_grad, "reorder_for_locality", _unless_it_has_random_ops)]
    found += [wrapped(GraphLowering, "_update_scheduler", _with_random_ops_in_order)]
    if rounds:
        found += [wrapped(GraphPatternEntry, "apply", _sparing_casts)]
        found += [updated(lowering.lowerings, {_CAST: _narrowing_in_aten(lowering.lowerings[_CAST])})]
    return found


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


def _sparing_casts(apply: Callable[..., None], entry: Any, *args: Any) -> None:
    """Skip the pattern `pointless_convert`, which merges two casts even if the first was meant to round."""
    if entry.handler is not joint_graph.pointless_convert:
        apply(entry, *args)


def _narrowing_in_aten(lower: Callable[..., Any]) -> Callable[..., Any]:
    """Narrow floats in ATen. In one kernel a cast and its inverse cancel, whatever `emulate_precision_casts` says."""

    def cast(x: Any, dtype: torch.dtype) -> Any:
        if dtype in (torch.bfloat16, torch.float16) and x.get_dtype() in (torch.float32, torch.float64):
            return lowering.fallback_handler(_CAST, add_to_fallback_set=False)(x, dtype)
        return lower(x, dtype)

    return cast
