"""The split stage: cutting Dynamo's graph into the subgraphs (*pieces*) that a backend compiles one by one.

Under a memory budget, this stage also chooses what each piece saves for backward.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from magi_compiler import tensors
from magi_compiler._torch import memory, shapes
from magi_compiler._torch.dynamo import capturing
from magi_compiler.backends.protocol import Backend, CompileRequest
from magi_compiler.compiler.miss import CompileContext
from magi_compiler.config import CompileConfig
from magi_compiler.errors import BudgetError, CompileError, Uncompilable, warn
from magi_compiler.graph import gathers, nodes
from magi_compiler.graph.analysis import analyse
from magi_compiler.graph.channels_last import with_channels_last
from magi_compiler.graph.cuts import choose_cuts
from magi_compiler.graph.piece import Piece
from magi_compiler.graph.roles import CutRules
from magi_compiler.graph.split import Split, split_graph
from magi_compiler.ops import registry
from magi_compiler.passes import manager
from magi_compiler.recompute import budget
from magi_compiler.recompute.min_cut import SaveOption


def split(module: GraphModule, inputs: Sequence[Any], backend: Backend, context: CompileContext) -> Split:
    """Cut the graph into pieces, changing `module` in place. `inputs` has the real value of each placeholder."""
    aliased = set[int]().union(*tensors.overlapping_groups(inputs))
    for at, (node, value) in enumerate(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True)):
        node.meta[nodes.IS_ALIASED] = at in aliased
        node.meta[nodes.HAS_NO_MEMORY] = memory.is_zero_tensor(value)
    cut = functools.partial(_cut, module, inputs, backend, torch.is_inference_mode_enabled())
    return _split(module, cut, backend, context)


@capturing.preserving_state  # which also leaves inference mode
def _split(
    module: GraphModule, cut: Callable[[Collection[str]], Split], backend: Backend, context: CompileContext
) -> Split:
    config = context.config
    context.progress.stage("splitting")
    manager.run(config, "graph", module)
    boundaries = registry.boundary_names(config.splitting_ops)
    found = cut(boundaries)
    if not (found.graph.is_training and budget.has_budget(config.recompute_config)):
        return found
    if type(backend).recomputations is Backend.recomputations:
        warn(f"recompute_config has no effect with the backend {config.backend!r}, which recomputes nothing.")
        return found
    if any(nodes.op_name(node) in boundaries for node in found.graph.order):
        try:  # nothing is recomputed across a cut, so what a boundary op keeps would be beyond the budget's reach
            return _within_budget(cut(()), backend, context, is_strict=True)
        except BudgetError:
            raise
        except CompileError as error:
            note = f"Boundary ops keep what they save, because they cannot be traced through: {error}".splitlines()[0]
            found = dataclasses.replace(found, cuts=dataclasses.replace(found.cuts, notes=[note, *found.cuts.notes]))
    return _within_budget(found, backend, context, is_strict=False)


def _cut(
    module: GraphModule, inputs: Sequence[Any], backend: Backend, infers: bool, boundaries: Collection[str]
) -> Split:
    config = backend.config
    skipped = registry.op_names("skip_ops", config.pass_config.skip_ops)
    weights = [position for position, each in enumerate(inputs) if isinstance(each, torch.nn.Parameter)]
    graph = analyse(module.graph, infers)
    early = gathers.find_movable(graph, weights) if config.fsdp_config.enable_fsdp else ()
    rules = CutRules(boundaries, config.split_repeated_layers, functools.partial(_why_eager, skipped, backend), early)
    cuts = choose_cuts(graph, rules, tensors.overlapping_groups(inputs))
    found = split_graph(module, cuts, weights)
    if manager.active(config, "piece"):
        found = found.with_pieces([_after_passes(piece, config) for piece in found.pieces])
    return with_channels_last(found) if manager.keeps_channels_last(config) else found


def _why_eager(skipped: Collection[str], backend: Backend, node: Node) -> str | None:
    if nodes.op_name(node) in skipped:
        return "it is in skip_ops"
    return None if backend.supports(node) else f"the backend {backend.config.backend!r} does not take it"


def _after_passes(piece: Piece, config: CompileConfig) -> Piece:
    with piece.in_modes():
        manager.run(config, "piece", module := piece.module())
    return piece.with_graph_of(module)


def _within_budget(found: Split, backend: Backend, context: CompileContext, is_strict: bool) -> Split:
    """Choose what each piece saves for backward, so that the total fits the memory budget.

    A piece that the backend declines is an error if `is_strict`, and otherwise saves what eager does.
    """
    known: dict[Any, list[SaveOption]] = {}

    def options_for(piece: Piece) -> list[SaveOption]:
        key = (piece.fingerprint(context.dependencies) or id(piece), shapes.hints(piece.symbols))
        try:
            if piece.obstacle is not None:
                raise Uncompilable(piece.obstacle)
            if key not in known:
                context.progress.stage("planning memory", f"for piece {len(known) + 1}")
                known[key] = backend.recomputations(CompileRequest(piece))
        except Uncompilable:
            if is_strict:
                raise
        return known.setdefault(key, [])

    return budget.meet_budget(found, options_for, context.config.recompute_config, context.cache.tag)
