"""Choosing what each piece keeps for backward, so that the whole model meets `recompute_config`'s budget."""

from collections.abc import Sequence
from typing import Any

from magi_compiler._torch import shapes
from magi_compiler.backends.protocol import Backend
from magi_compiler.config import RecomputeConfig, RecomputePolicy
from magi_compiler.errors import BudgetError, Uncompilable
from magi_compiler.frontend.job import Job
from magi_compiler.graph import budget, outline
from magi_compiler.graph.recompute import Choice
from magi_compiler.graph.split import Split, Step


def has_budget(config: RecomputeConfig) -> bool:
    policy = config.recompute_policy
    return policy is RecomputePolicy.AUTOSEARCH or (policy is RecomputePolicy.HANDCRAFT and config.memory_budget < 1)


def meet_budget(split: Split, backend: Backend, job: Job, is_strict: bool) -> None:
    """Sets each piece's `keep`. With `is_strict`, a piece that the backend declines is an error."""
    known: dict[Any, list[Choice]] = {}
    menus = [_menu(step, backend, job, known, is_strict) for step in split.steps]
    fixed = [
        held
        for step, menu in zip(split.steps, menus, strict=True)
        if not menu
        for held in outline.held_eagerly(split, step)
    ]
    steps, menus = [step for step, menu in zip(split.steps, menus, strict=True) if menu], list(filter(None, menus))
    held: dict[tuple[int, int], dict[Any, int]] = {}

    def total(choices: Sequence[Choice]) -> int:
        sizes = {each.identity: each.bytes for each in fixed}
        for step, choice in zip(steps, choices, strict=True):
            if (key := (id(step), id(choice))) not in held:
                kept = [(each.what, shapes.guess(each.size), each.side, each.position) for each in choice.kept]
                held[key] = {each.identity: each.bytes for each in outline.held_by_piece(split, step, kept)}
            sizes.update(held[key])
        return sum(sizes.values())

    config = job.config.recompute_config
    is_search = config.recompute_policy is RecomputePolicy.AUTOSEARCH
    limit = int((config.memory_budget_bytes or 0) if is_search else config.memory_budget * total([m[0] for m in menus]))
    chosen = budget.fit(menus, total, limit)
    if is_search and (smallest := total(chosen)) > limit:
        raise BudgetError(
            f"{job.shelf.tag} cannot keep as little as memory_budget_bytes={limit} for backward at these sizes. "
            f"The smallest budget that fits is {smallest} bytes. Raise it to that, or use a smaller batch.",
            smallest,
        )
    for step, choice in zip(steps, chosen, strict=True):
        assert step.piece is not None
        step.piece.keep = choice.names


def _menu(step: Step, backend: Backend, job: Job, known: dict[Any, list[Choice]], is_strict: bool) -> list[Choice]:
    piece = step.piece
    if piece is None or not piece.needs_grad:
        return []
    key = (piece.fingerprint(job.dependencies) or id(piece), shapes.hints(piece.symbols))
    try:
        if piece.obstacle is not None:
            raise Uncompilable(piece.obstacle)
        if key not in known:
            job.progress.stage("planning memory", f"for piece {len(known) + 1}")
            known[key] = backend.recomputations(piece)
    except Uncompilable:
        if is_strict:
            raise
    return known.setdefault(key, [])
