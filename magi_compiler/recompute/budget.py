"""Choosing each subgraph's saved tensors so that the whole model meets the memory budget in `recompute_config`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from magi_compiler._torch import shapes
from magi_compiler.config import RecomputeConfig, RecomputePolicy
from magi_compiler.errors import BudgetError
from magi_compiler.graph.piece import Piece
from magi_compiler.graph.split import Split
from magi_compiler.recompute import knapsack, saved
from magi_compiler.recompute.min_cut import SaveOption


def has_budget(config: RecomputeConfig) -> bool:
    policy = config.recompute_policy
    return policy is RecomputePolicy.AUTOSEARCH or (policy is RecomputePolicy.HANDCRAFT and config.memory_budget < 1)


def meet_budget(
    split: Split, options_for: Callable[[Piece], list[SaveOption]], config: RecomputeConfig, tag: str
) -> Split:
    """Return the split graph with each subgraph's `keep` set to the tensors that it may save within the budget.

    `options_for` lists a subgraph's possible sets of saved tensors, the default first. The list may be empty.
    """
    offers = [(unit, options_for(unit.piece) if unit.piece and unit.piece.needs_grad else []) for unit in split.units]
    fixed = [held for unit, offered in offers if not offered for held in saved.held_eagerly(split, unit)]
    units, choices = [unit for unit, offered in offers if offered], [offered for _, offered in offers if offered]
    held: dict[tuple[int, int], dict[Any, int]] = {}

    def total(options: Sequence[SaveOption]) -> int:
        sizes = {each.identity: each.bytes for each in fixed}
        for unit, option in zip(units, options, strict=True):
            if (key := (id(unit), id(option))) not in held:
                kept = [(each.what, shapes.guess(each.size), each.side, each.position) for each in option.kept]
                held[key] = {each.identity: each.bytes for each in saved.held_by_piece(split, unit, kept)}
            sizes.update(held[key])
        return sum(sizes.values())

    is_search = config.recompute_policy is RecomputePolicy.AUTOSEARCH
    defaults = [offered[0] for offered in choices]
    limit = int((config.memory_budget_bytes or 0) if is_search else config.memory_budget * total(defaults))
    chosen = knapsack.fit(choices, total, limit)
    if is_search and (smallest := total(chosen)) > limit:
        raise BudgetError(
            f"{tag} cannot keep as little as memory_budget_bytes={limit} for backward at these sizes. "
            f"The smallest budget that fits is {smallest} bytes. Raise it to that, or use a smaller batch. "
            "Your ops' outputs are always kept, unless they are declared with is_repeatable=True.",
            smallest,
        )
    keep = {id(unit.piece): option.names for unit, option in zip(units, chosen, strict=True)}
    return split.with_pieces(replace(piece, keep=keep.get(id(piece))) for piece in split.pieces)
