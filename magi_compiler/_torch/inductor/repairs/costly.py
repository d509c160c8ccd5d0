"""Patches of Inductor that fix wrong results but cost speed, and so apply only to a subgraph that needs them."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch._inductor import config
from torch._inductor.fx_passes import joint_graph, post_grad
from torch._inductor.pattern_matcher import GraphPatternEntry

from magi_compiler._torch.inductor.repairs.overrides import in_aten_if
from magi_compiler._torch.patches import WRONG_RESULT, Patches, Put, Setting, Wrap, repair
from magi_compiler._torch.undo import ABSENT


@repair(WRONG_RESULT, "test_random_numbers[unused_draws]")
def ops_treated_as_random(ops: Collection[Any]) -> Patches:
    """Tag a user's ops as random, since their kernels may be, so that calls keep their order and none is dropped."""
    for op in ops:
        yield Put(op, "_tags", [*op.tags, torch.Tag.nondeterministic_seeded])
        yield Put(op, "_nondeterministic_seeded", True)


@repair(WRONG_RESULT, "test_a_copy_of_a_buffer_is_what_backward_uses")
def copies_kept(writes: bool) -> Patches:
    """Stop Inductor from dropping copies such as `clone`. It would read the original, which may have changed since."""
    for op in [op for op in post_grad.noop_registry if writes and not op.is_view]:
        yield Put(post_grad.noop_registry, op, ABSENT)


@repair(WRONG_RESULT, "test_a_cast_and_its_inverse_still_round")
def casts_kept(rounds: bool) -> Patches:
    """Stop a cast to a narrower type and the cast back from cancelling."""
    if rounds:
        yield Setting(config, "emulate_precision_casts", True)


@repair(WRONG_RESULT, "test_a_cast_and_its_inverse_still_round", until=(2, 12))
def casts_kept_in_aten(rounds: bool) -> Patches:
    """Narrow floats in ATen. In one kernel a cast and its inverse cancel, whatever `emulate_precision_casts` says."""
    if rounds:
        yield Wrap(GraphPatternEntry, "apply", _sparing_casts)
        yield in_aten_if(torch.ops.prims.convert_element_type.default, _narrows)


def _sparing_casts(apply: Callable[..., None], entry: Any, *args: Any) -> None:
    """Skip the pattern `pointless_convert`, which merges two casts even if the first was meant to round."""
    if entry.handler is not joint_graph.pointless_convert:
        apply(entry, *args)


def _narrows(values: Any, dtype: torch.dtype) -> bool:
    return dtype in (torch.bfloat16, torch.float16) and values.get_dtype() in (torch.float32, torch.float64)
