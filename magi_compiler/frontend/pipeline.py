"""From a call that no program fits to a new program: capture, split, compile, guard, store."""

import itertools
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch

from magi_compiler import backends
from magi_compiler._torch import dynamo, guards, library, state
from magi_compiler._torch.dynamo import Capture
from magi_compiler.cache.keys import Ingredients
from magi_compiler.config import CompileConfig
from magi_compiler.dims import Mark
from magi_compiler.errors import CaptureError, MagiError, warn
from magi_compiler.frontend.entry import store_entry
from magi_compiler.frontend.pieces import PieceSet
from magi_compiler.frontend.progress import Progress
from magi_compiler.frontend.record import Record
from magi_compiler.frontend.shelf import Shelf, piece_ingredients
from magi_compiler.frontend.translate import Translation
from magi_compiler.graph.plan import Plan
from magi_compiler.graph.split import Split
from magi_compiler.naming.references import Dependencies, Script, dependency_of
from magi_compiler.ops import registry
from magi_compiler.runtime import tensors
from magi_compiler.runtime.guards import Mismatch
from magi_compiler.runtime.link import Scope, Variant, link
from magi_compiler.runtime.program import Program
from magi_compiler.runtime.signature import Signature


@dataclass
class Request:
    signature: Signature
    roots: Sequence[Any]
    marks: list[Mark]
    config: CompileConfig
    shelf: Shelf
    ingredients: Ingredients
    dependencies: Dependencies
    reason: str
    record: Record
    ambient: dict[str, Any] = field(default_factory=state.describe_state)  # Dynamo leaves inference mode to trace


def compile_variant(request: Request, progress: Progress) -> Variant:
    for name in registry.declared_ops():
        request.dependencies[name]  # taken before tracing runs fake functions, which may change what they refer to
    program, obstacles = dynamo.run_compile(lambda: _make_program(request, progress))
    progress.stage("storing")
    if obstacles:
        program.notes.append(f"This program is kept in memory only, so each process traces it again: {obstacles[0]}.")
    try:
        variant = link(program, request.roots, request.dependencies, request.shelf.load_piece)
    except Mismatch as mismatch:
        raise CaptureError(
            f"{request.shelf.tag} changed while it was being traced ({mismatch.reason}). Call it again; if another "
            "thread changes it, finish that first."
        ) from None
    request.shelf.add_program(program, request.ingredients, not obstacles, request.config.cache_max_bytes)
    return variant


def _make_program(request: Request, progress: Progress) -> tuple[Program, list[str]]:
    """The program, and the reasons why it cannot be stored, if any."""
    config, shelf, record = request.config, request.shelf, request.record
    boundaries = registry.boundary_names(config.splitting_ops)
    ingredients = piece_ingredients(config)
    backend = backends.backend_for(config)
    with backend.session(), ExitStack() as cleanup:
        progress.stage("tracing")
        capture = _capture(request)
        cleanup.callback(capture.release)
        record.traces += 1
        record.reasons.append(request.reason)

        progress.stage("splitting")
        split = _split(capture, config, boundaries | registry.boundary_names(()))  # tracing may have imported more ops
        pieces = PieceSet(split.pieces if split else [], shelf, ingredients, request.dependencies)

        progress.stage("taking the cache's locks")
        with shelf.locked(pieces.keys):
            pieces.start(backend, record, progress)
            progress.stage("guarding")  # while the kernels build
            program, obstacles = _assemble(request, capture, split, pieces)
            pieces.finish(progress)
        _warn_of_pinned_dims(request, capture)
    return program, obstacles + pieces.obstacles


def _capture(request: Request) -> Capture:
    sizes = request.config.compile_sizes
    dims = [(mark.tensor, mark.dim, mark.tensor.shape[mark.dim] not in sizes) for mark in request.marks]
    histories = [program.history for program in request.shelf.known_programs(request.ingredients)]
    try:
        capture = dynamo.capture(request.signature.entry, request.roots, dims, histories, Scope, guards.is_plain_path)
    except MagiError:
        raise
    except Exception as error:
        cause, line = dynamo.failure(error)
        failure = CaptureError(
            f"{request.shelf.tag} cannot be captured as one graph{f', at {line}' if line else ''}: {cause}\n"
            "Rewrite that code with tensor ops, move it out of the decorated function, or wrap it with "
            "magi_register_custom_op so that it is called rather than traced."
        )
        failure.eager_may_fail_too = dynamo.may_be_users_error(error)
        raise failure from error
    for mark in request.marks:
        capture.exclude_sizes(mark.tensor, mark.dim, sizes)  # so that they reach their static versions
    return capture


def _split(capture: Capture, config: CompileConfig, boundaries: set[str]) -> Split | None:
    if capture.module is None:
        return None
    inputs = [value for _, value in capture.inputs()]
    plan = Plan(capture.module.graph, boundaries, config.split_repeated_layers, tensors.overlapping_groups(inputs))
    is_frozen = [config.frozen_weights and type(value) is torch.nn.Parameter for value in inputs]
    return Split(capture.module, plan, itertools.compress(itertools.count(), is_frozen))


def _assemble(request: Request, capture: Capture, split: Split | None, pieces: PieceSet) -> tuple[Program, list[str]]:
    distinct = list(dict.fromkeys(pieces.calls))
    source, objects = (
        split.glue([f"piece{distinct.index(name)}" for name in pieces.calls]) if split else ("run = None", {})
    )
    translation = Translation(capture, request.signature.names, request.roots)
    places = translation.places
    glue = Script.of(source, objects, places.live)
    in_glue = {name for name in map(dependency_of, objects.values()) if name is not None}
    obstacles = (
        ["its glue uses an object that has no name"] if any(kind == "live" for kind, _ in glue.names.values()) else []
    )
    obstacles += [
        f"the op {name} is traced through code that cannot be checked for changes"
        for name in in_glue
        if "::" in name and library.has_hidden_parts(name, with_backward=False)
    ]
    dependencies = {name: request.dependencies[name] for name in sorted(in_glue | pieces.dependencies())}
    entry = store_entry(capture, places)
    program = Program(
        roots=request.signature.names,
        guards=translation.steps(request.ambient, split.plan.written_inputs() if split else [], dependencies),
        weights=translation.weight_registers(),
        entry=entry.code,
        entry_globals=entry.globals,
        entry_constants=entry.constants,
        glue_source=glue.source,
        glue_names=glue.names,
        pieces=distinct,
        piece_calls=len(pieces.calls),
        notes=[
            *(split.plan.notes if split else ()),
            *(note for each in pieces.artifacts.values() for note in each.notes),
        ],
        history=capture.history,
        live=places.live,
    )
    return program, obstacles + places.obstacles


def _warn_of_pinned_dims(request: Request, capture: Capture) -> None:
    for mark in request.marks:
        size = mark.tensor.shape[mark.dim]
        if mark.spec.named and size > 1 and (line := capture.pinned_at(mark.tensor, mark.dim)):
            warn(
                f"{request.shelf.tag}: dim {mark.dim} of {mark.spec.path!r} was asked to be dynamic, but is fixed to "
                f"{size} by {line}. Each other size will compile again."
            )
