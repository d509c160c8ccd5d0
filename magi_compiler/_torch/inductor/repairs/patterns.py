"""Keeping Inductor's rewrite patterns from matches in which they would change the result."""

import math
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch._inductor import config, pattern_matcher
from torch._inductor.fx_passes import joint_graph, post_grad
from torch.fx import Node
from torch.fx.operator_schemas import normalize_function

from magi_compiler._torch.inductor import partition
from magi_compiler._torch.inductor.repairs import rounding
from magi_compiler._torch.patches import WRONG_RESULT, Patches, Setting, Wrap, repair

aten = torch.ops.aten

_HEADS_FIRST = [0, 2, 1, 3]


@repair(WRONG_RESULT, "test_special_values")
def no_constant_folding() -> Patches:
    """Turn off constant folding, which makes 0 of `x * 0` even for NaN, and `x` itself of `x + 0`."""
    yield Setting(config, "joint_graph_constant_folding", False)


@repair(WRONG_RESULT, "test_only_true_attention_is_fused[False]", issue=196468)
def unsound_matches() -> Patches:
    yield Wrap(pattern_matcher.GraphPatternEntry, "apply", _if_sound)
    yield Wrap(pattern_matcher.LoweringPatternEntry, "apply", _if_sound)
    yield Wrap(pattern_matcher.ReplacementPatternEntry, "apply", _if_sound)


def _if_sound(apply: Callable[..., None], entry: Any, match: Any, *args: Any) -> None:
    handler = getattr(entry, "handler", None)
    if any(map(rounding.must_match_eager, match.nodes)):
        is_sound = False
    elif "query" in match.kwargs or "q" in match.kwargs:
        is_sound = _is_plain_attention(match)
    elif handler in (joint_graph.mul_softmax_pattern, joint_graph.div_softmax_pattern):
        is_sound = _subtracts_each_rows_maximum(match)
    elif handler is post_grad.pointless_cumsum_replacement:  # it uses the fill as written, and not as it is stored
        is_sound = match.kwargs["fill_value"] in (0, 1)
    else:
        is_sound = not _is_the_programs_scatter(match.output_node())
    if is_sound:
        apply(entry, match, *args)


def _is_the_programs_scatter(node: Node) -> bool:
    """Whether the node is a scatter of a scalar that the model itself calls, and not part of a decomposition.

    Inductor turns a scatter into a constant tensor into a comparison, which ignores an index that is out of range. That
    is safe in the backward of a loss, whose forward has checked the indices.
    """
    return node.target is aten.scatter.value and partition.original_op(node).overloadpacket in (
        aten.scatter,
        aten.scatter_,
    )


def _subtracts_each_rows_maximum(match: Any) -> bool:
    """Whether the match is a softmax's `x * factor - amax(x * factor)`. The pattern accepts any kind of `amax`."""
    given = match.kwargs
    return bool(given["keepdim"] and given["dim"]) and match.output_node().meta["val"].is_floating_point()


def _is_plain_attention(match: Any) -> bool:
    """Whether the fused op computes what this written-out attention does.

    The patterns match any dims and any constants (pytorch#196468, pytorch#195320), so those are checked here. With a
    mask, the fused op gives 0 for a row that is wholly masked, where softmax gives NaN. With dropout, it drops other
    weights on a GPU.
    """
    given = match.kwargs
    if "query" not in given or given.get("dropout_p") or any(name.endswith("mask") for name in given):
        return False
    forward = _leading_to(match.output_node(), match.nodes)
    scores, result = (node for node in forward if node.target is aten.bmm.default)
    query, key, value = (_permutation(each, forward) for each in (*scores.args, result.args[1]))
    reductions = [node for node in forward if node.target in (aten.amax.default, aten.sum.dim_IntList, aten.any.dim)]
    return (
        query == value
        and query in (sorted(query), _HEADS_FIRST)
        and key == [*query[:-2], query[-1], query[-2]]
        and sum(node.target is aten.permute.default for node in forward) == _expected_permutes(query)
        and all(map(_is_over_the_last_dim, reductions))
        and _has_the_same_scale(forward, match.replacement_graph.graph, given["query"].meta["val"].shape[-1])
    )


def _leading_to(last: Node, members: Collection[Node]) -> list[Node]:
    """The members that `last` is computed from, in order. In training, a match also holds the backward."""
    found = {last}
    for node in sorted(members, reverse=True):
        if node in found:
            found.update(each for each in node.all_input_nodes if each in members)
    return sorted(found)


def _permutation(operand: Any, members: Collection[Node]) -> list[int]:
    """The order in which the matched nodes have put the dims of the argument behind an operand of a product."""
    orders = []
    while operand in members:
        if operand.target is aten.permute.default:
            orders.append(operand.args[1])
        operand = operand.args[0]
    dims = list(range(operand.meta["val"].dim()))
    for order in reversed(orders):
        dims = [dims[each] for each in order]
    return dims


def _expected_permutes(query_order: list[int]) -> int:
    """The number of permutes in a sound match: one for the keys, and one for each of q, k and v if heads move."""
    return 4 if query_order == _HEADS_FIRST else 1


def _is_over_the_last_dim(reduction: Any) -> bool:
    scores, dims, *keeps_dim = reduction.args
    dims = list(dims) if isinstance(dims, list | tuple) else [dims]
    return keeps_dim == [True] and dims in ([-1], [scores.meta["val"].dim() - 1])


def _has_the_same_scale(forward: list[Node], replacement: torch.fx.Graph, width: Any) -> bool:
    """Whether the replacement's fused attention has the matched scale. False if it has no fused op, and so no gain."""
    scale = 1.0
    for node in forward:
        if getattr(node.target, "overloadpacket", None) in (aten.mul, aten.div):
            if isinstance(factor := node.args[1], int | float):
                scale *= factor if node.target.overloadpacket is aten.mul else 1 / (factor or math.nan)  # type: ignore[union-attr]
    for node in replacement.nodes:
        if any(each.name == "is_causal" for each in getattr(getattr(node.target, "_schema", None), "arguments", ())):
            fused = normalize_function(node.target, node.args, node.kwargs, normalize_to_only_use_kwargs=True)
            used = fused.kwargs["scale"]  # type: ignore[union-attr]
            if used is None and isinstance(width, int):
                used = 1 / math.sqrt(width)
            return isinstance(used, int | float) and math.isclose(used, scale)
    return False
