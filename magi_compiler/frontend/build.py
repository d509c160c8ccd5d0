"""From Dynamo's graph to stored pieces and the glue between them."""

import dataclasses
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx import GraphModule, Node

from magi_compiler._torch import shapes
from magi_compiler.backends.protocol import Backend
from magi_compiler.errors import BudgetError, CompileError, warn
from magi_compiler.frontend import budgets, user_passes
from magi_compiler.frontend.job import Job
from magi_compiler.frontend.pieces import PieceSet, hidden_ops
from magi_compiler.graph import nodes, outline
from magi_compiler.graph.glue import print_glue
from magi_compiler.graph.plan import Cutting, Plan
from magi_compiler.graph.split import Split
from magi_compiler.naming.references import Script, dependency_of
from magi_compiler.ops import registry
from magi_compiler.runtime import tensors
from magi_compiler.runtime.program import Glue


class Build:
    def __init__(self, module: GraphModule, inputs: Sequence[Any], backend: Backend, job: Job) -> None:
        self.module, self.inputs, self.backend, self.job = module, inputs, backend, job
        self.notes: list[str] = []
        self._skipped = registry.op_names("skip_ops", job.config.pass_config.skip_ops)
        job.progress.stage("splitting")
        user_passes.run(job.config, "graph", module)
        self.split = self._split_within_budget(registry.boundary_names(job.config.splitting_ops))
        self.pieces = PieceSet(self.split.pieces, job)

    def _split_within_budget(self, boundaries: set[str]) -> Split:
        split, config = self._split(boundaries), self.job.config
        if not (split.plan.is_training and budgets.has_budget(config.recompute_config)):
            return split
        if type(self.backend).recomputations is Backend.recomputations:
            warn(f"recompute_config has no effect with the backend {config.backend!r}, which recomputes nothing.")
            return split
        if any(nodes.op_name(node) in boundaries for node in split.plan.order):
            try:  # nothing is recomputed across a cut, so what a boundary op keeps would be beyond the budget's reach
                budgets.meet_budget(joined := self._split(()), self.backend, self.job, is_strict=True)
                return joined
            except BudgetError:
                raise
            except CompileError as error:
                cause = str(error).splitlines()[0]
                self.notes.append(f"Boundary ops keep what they save, because they cannot be traced through: {cause}")
        budgets.meet_budget(split, self.backend, self.job, is_strict=False)
        return split

    def _split(self, boundaries: Collection[str]) -> Split:
        config = self.job.config
        cutting = Cutting(boundaries, config.split_repeated_layers, self._why_eager)
        plan = Plan(self.module.graph, cutting, tensors.overlapping_groups(self.inputs))
        weights = [position for position, each in enumerate(self.inputs) if isinstance(each, torch.nn.Parameter)]
        split = Split(self.module, plan, weights)
        for step in split.steps if user_passes.active(config, "piece") else ():
            if step.piece is not None:
                with step.piece.in_modes():
                    user_passes.run(config, "piece", module := step.piece.module())
                step.piece = step.piece.with_graph_of(module)
        return split

    def _why_eager(self, node: Node) -> str | None:
        if nodes.op_name(node) in self._skipped:
            return "it is in skip_ops"
        return None if self.backend.supports(node) else f"the backend {self.job.config.backend!r} does not take it"

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """Inside, every piece's assumptions are among the trace's guards, and the kernels are building."""
        self.job.progress.stage("taking the cache's locks")
        with self.job.shelf.locked(self.pieces.keys):
            self.pieces.start(self.backend)
            yield
            self.pieces.finish()

    def print_glue(self, streamed: Collection[int], live: list[Any]) -> tuple[Glue, set[str], list[str]]:
        """The glue, the ops and functions that it and its pieces depend on, and why it cannot be stored, if so."""
        split, names = self.split, self.pieces.calls
        source, objects, turns = print_glue(split, streamed)
        script, device = Script.of(source, objects, live), outline.device_of(split)
        distinct = list(dict.fromkeys(names))
        calls = [
            {
                "piece": distinct.index(name),
                "where": outline.where(step),
                "owners": None if self.pieces.artifacts[name].backend == "eager" else step.owners,
                "capture": outline.capture_facts(split, step.members, step.inputs, device),
            }
            for name, step in zip(names, (step for step in split.steps if step.piece is not None), strict=True)
        ]
        whole = outline.capture_facts(split, split.plan.order, split.plan.inputs, device)
        glue = Glue(
            source=source,
            names=script.names,
            pieces=distinct,
            calls=calls,
            capture=whole,
            device=device,
            turns=turns,
            live=live,
        )
        used = {name for name in map(dependency_of, objects.values()) if name is not None}
        unnamed = ["its glue uses an object that has no name" for kind, _ in script.names.values() if kind == "live"]
        return glue, used | self.pieces.dependencies(), unnamed + hidden_ops(used, with_backward=False)

    def annotate(self, glue: Glue) -> None:
        """Add what the report shows. The pieces must be finished."""
        glue.notes += [*self.notes, *self.split.plan.notes]
        glue.notes += [note for artifact in self.pieces.artifacts.values() for note in artifact.notes]
        held = outline.distinct(self._held()) if self.split.plan.is_training else []
        glue.outline.update(
            reason=self.job.reason,
            steps=outline.describe(self.split),
            kept=[dataclasses.astuple(each)[1:] for each in held],
        )

    def _held(self) -> Iterator[outline.Held]:
        names = iter(self.pieces.calls)
        for step in self.split.steps:
            artifact = None if step.piece is None else self.pieces.artifacts[next(names)]
            if step.piece is None or artifact is None or artifact.backend == "eager":
                yield from outline.held_eagerly(self.split, step)
            else:
                symbols = step.piece.symbols
                kept = [
                    (what, shapes.evaluate_formula(size, symbols), side, at) for what, size, side, at in artifact.kept
                ]
                yield from outline.held_by_piece(self.split, step, kept)
