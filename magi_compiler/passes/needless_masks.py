"""The pass that runs a GPU's attention without a mask that hides nothing, or just what `is_causal` hides.

The CPU keeps its masks. ATen's kernel there spreads NaN differently without one, and ours skips what a mask hides.
"""

import functools
from contextlib import suppress
from typing import Any

import sympy
import torch
from torch.fx import GraphModule, Node

from magi_compiler._torch import memory, shapes, state
from magi_compiler._torch.dynamo import watch
from magi_compiler.config import CompileConfig
from magi_compiler.graph import nodes
from magi_compiler.graph.contexts import find_contexts
from magi_compiler.graph.effects import EFFECTS, effects_of
from magi_compiler.graph.nodes import value_of
from magi_compiler.kernels.sites.attention import OPERANDS, has_plain_options, named
from magi_compiler.passes import fake_values
from magi_compiler.passes.known_elements import Elements, Unknown, broadcast, new_index


def rewrite(module: GraphModule, config: CompileConfig) -> None:
    graph = module.graph
    calls = list(filter(_may_lose_mask, graph.find_nodes(op="call_function", target=state.ATTENTION)))
    if not calls or any(effects_of(node).changes_metadata for node in graph.nodes):
        return
    if not torch.backends.cuda.math_sdp_enabled():  # the kernels that the user has left may not take the new call
        return
    zones, is_causal = find_contexts(graph).zones, functools.cache(functools.partial(_is_causal, Elements(graph)))
    for call in (call for call in calls if not any(first < call < last for first, last in zones)):
        given = named(call.args, call.kwargs)
        scores = (*nodes.sizes_of(call)[:-1], nodes.sizes_of(given["key"])[-2])
        if (answer := is_causal(given["attn_mask"], scores)) is not None:
            _drop_mask(call, answer)


def _may_lose_mask(call: Node) -> bool:
    """Whether this is a masked call on a GPU that gives the same result with whichever kernel ATen then picks.

    It must have no dropout, for which each kernel draws its own pattern. Its scale must be positive, since some kernels
    multiply the -inf of `is_causal` by it.
    """
    given = named(call.args, call.kwargs)
    if given.get("attn_mask") is None or not has_plain_options(given):
        return False
    values = [value_of(each) for each in (call, *(given[name] for name in OPERANDS))]
    if not all(shapes.is_plain_tensor(each) and each.is_cuda and each.dim() >= 2 for each in values):
        return False
    is_positive = given.get("scale") is None or given["scale"] > 0
    return is_positive and not values[-1].requires_grad and not shapes.depends_on_data([each.shape for each in values])


def _is_causal(elements: Elements, mask: Node, scores: tuple[Any, ...]) -> bool | None:
    """The value of `is_causal` that does the mask's work for scores of these sizes, or None if neither does."""
    value, index = value_of(mask), [new_index() for _ in scores]
    (query, key), (queries, keys) = index[-2:], scores[-2:]
    shown, hidden = (1, 0) if value.dtype is torch.bool else (0, -sympy.oo)

    def holds(expected: Any, *region: tuple[sympy.Symbol, Any]) -> bool:
        with suppress(Unknown):
            return bool(elements.within(region, value, broadcast(index, scores, value)) == expected)
        return False

    if holds(shown, (query, queries - 1), (key, keys - 1)):
        return False
    # `is_causal` starts at the top left corner, however many queries and keys there are.
    if holds(shown, (query, queries - 1), (key, query)) and holds(hidden, (key, keys - 1), (query, key - 1)):
        return True
    return None


def _drop_mask(call: Node, is_causal: bool) -> None:
    """Change the call, unless the kernel that ATen then chooses would lay its result out differently."""
    given, old = named(call.args, call.kwargs), value_of(call)
    *operands, _ = map(given.pop, OPERANDS)
    given["is_causal"] = is_causal
    is_cast = any(value_of(each).dtype != old.dtype for each in operands)
    with call.graph.inserting_before(call):
        trial = call.graph.call_function(state.ATTENTION, tuple(operands), given)
    with torch.set_grad_enabled(old.requires_grad), torch.autocast("cuda", old.dtype if is_cast else None, is_cast):
        fake_values.evaluate(trial, old.fake_mode)
    if fake_values.strides_of(trial) == fake_values.strides_of(call):
        call.args, call.kwargs, call.meta[watch.OBSERVED] = trial.args, trial.kwargs, trial.meta[watch.OBSERVED]
        call.meta.pop(EFFECTS, None)
        call.meta.pop(memory.ORIGINAL, None)
    call.graph.erase_node(trial)
