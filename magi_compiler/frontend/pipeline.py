"""From a call that no program fits to a new program: capture, split, compile, guard, store."""

from collections.abc import Sequence
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

from magi_compiler import backends
from magi_compiler._torch import dynamo, guards, state, watch
from magi_compiler._torch.dynamo import Capture
from magi_compiler.cache.keys import Ingredients
from magi_compiler.dims import Mark
from magi_compiler.errors import CaptureError, CompileError, MagiError, warn
from magi_compiler.frontend import companions, offloading
from magi_compiler.frontend.build import Build
from magi_compiler.frontend.entry import store_entry
from magi_compiler.frontend.job import Job
from magi_compiler.frontend.shelf import UnloadablePiece
from magi_compiler.frontend.translate import Translation
from magi_compiler.ops import registry
from magi_compiler.runtime.devices import Device
from magi_compiler.runtime.guards import Mismatch
from magi_compiler.runtime.link import Scope, Variant
from magi_compiler.runtime.program import Glue, Program
from magi_compiler.runtime.signature import Signature

_REMEDY = (
    "Rewrite that code with tensor ops, move it out of the decorated function, wrap it with magi_register_custom_op "
    "so that it is called rather than traced, or set fullgraph=False."
)
_ABOVE_SHARDS = (
    "It calls modules that fully_shard has wrapped, whose collectives must stay outside compiled code. Decorate the "
    "blocks that are sharded, and not the module above them."
)


@dataclass
class Call:
    signature: Signature
    roots: Sequence[Any]
    marks: list[Mark]
    ingredients: Ingredients
    offload_to: Device | None
    ambient: dict[str, Any] = field(default_factory=state.describe_state)  # Dynamo leaves inference mode to trace


def compile_variant(call: Call, job: Job) -> Variant:
    while True:
        # The new program may have taken up a stored piece that does not load. Each such piece is offered only once.
        with suppress(UnloadablePiece):
            return _compile_and_link(call, job)


def _compile_and_link(call: Call, job: Job) -> Variant:
    for name in registry.declared_ops():
        job.dependencies[name]  # taken before tracing runs fake functions, which may change what they refer to
    try:
        program, obstacles = dynamo.run_compile(lambda: _make_program(call, job))
    except (MagiError, Warning):
        raise
    except Exception as error:  # so that on_error covers it
        raise CompileError(
            f"magi_compiler failed while compiling {job.shelf.tag}: {type(error).__name__}: {error}\n"
            "Please report this. Meanwhile, on_error='eager' runs the target uncompiled."
        ) from error
    job.progress.stage("storing")
    if obstacles:
        program.notes.append(f"This program is kept in memory only, so each process traces it again: {obstacles[0]}.")
    try:
        variant = job.shelf.linker(job.config, job.dependencies).link(program, call.roots)
    except Mismatch as mismatch:
        raise CaptureError(
            f"{job.shelf.tag} changed while it was being traced ({mismatch.reason}). Call it again; if another "
            "thread changes it, finish that first."
        ) from None
    job.shelf.add_program(program, call.ingredients, not obstacles, job.config.cache_max_bytes)
    return variant


def _make_program(call: Call, job: Job) -> tuple[Program, list[str]]:
    """The program, and the reasons why it cannot be stored, if any."""
    registry.check_names(job.config)
    backend = backends.find(job.config.backend)(job.config, job.shelf.tuner)
    with backend.session(), ExitStack() as cleanup:
        job.progress.stage("tracing")
        with dynamo.weights_seen_on(call.offload_to.where if call.offload_to else None) as weights:
            capture = _capture(call, job)
        cleanup.callback(capture.release)
        job.record.traces += 1
        job.record.reasons.append(job.reason)

        inputs = [value for _, value in capture.inputs()]
        build = None if capture.module is None else Build(capture.module, inputs, backend, job)
        plan = None if build is None else build.split.plan
        streamed = offloading.streamed(job.shelf.tag, weights, inputs, plan, call.offload_to)
        with nullcontext() if build is None else build.compiling():
            job.progress.stage("guarding")
            program, obstacles = _assemble(call, job, capture, build, streamed)
        if build is not None:
            build.annotate(program)
            obstacles += build.pieces.obstacles
        _warn_of_pinned_dims(call, job, capture)
    return program, obstacles


def _capture(call: Call, job: Job) -> Capture:
    sizes = job.config.compile_sizes
    guessed = companions.guess(call.marks, call.roots[1:])
    varying = [*((mark.tensor, mark.dim) for mark in call.marks), *guessed.dims]
    dims = [(tensor, dim, tensor.shape[dim] not in sizes) for tensor, dim in varying]
    histories = [program.history for program in job.shelf.known_programs(call.ingredients)]
    try:
        with dynamo.dynamic_attributes(guessed.lengths), watch.watching():
            capture = dynamo.capture(call.signature.entry, call.roots, dims, histories, Scope, guards.is_plain_path)
    except MagiError:
        raise
    except Exception as error:
        cause, line = dynamo.failure(error)
        where, remedy = f", at {line}" if line else "", _ABOVE_SHARDS if dynamo.met_fsdp(error) else _REMEDY
        failure = CaptureError(f"{job.shelf.tag} cannot be captured as one graph{where}: {cause}\n{remedy}")
        failure.eager_may_fail_too = dynamo.may_be_users_error(error)
        raise failure from error
    for mark in call.marks:
        capture.exclude_sizes(mark.tensor, mark.dim, sizes)  # so that they reach their static versions
    return capture


def _assemble(
    call: Call, job: Job, capture: Capture, build: Build | None, streamed: dict[int, str]
) -> tuple[Program, list[str]]:
    translation = Translation(capture, call.signature.names, call.roots, streamed)
    places = translation.places
    if build is None:
        glue, used, obstacles, written = Glue(live=places.live), set[str](), list[str](), []
    else:
        positions = [position for position, value in enumerate(build.inputs) if id(value) in streamed]
        glue, used, obstacles = build.print_glue(positions, places.live)
        written = build.split.plan.written_inputs()
    entry = store_entry(capture, places)
    program = Program(
        **vars(glue),
        roots=call.signature.names,
        guards=translation.steps(call.ambient, written, {name: job.dependencies[name] for name in sorted(used)}),
        weights=translation.weight_registers(),
        entry=entry.code,
        entry_globals=entry.globals,
        entry_constants=entry.constants,
        history=capture.history,
    )
    return program, obstacles + places.obstacles


def _warn_of_pinned_dims(call: Call, job: Job, capture: Capture) -> None:
    for mark in call.marks:
        size = mark.tensor.shape[mark.dim]
        if mark.spec.named and size > 1 and (line := capture.pinned_at(mark.tensor, mark.dim)):
            warn(
                f"{job.shelf.tag}: dim {mark.dim} of {mark.spec.path!r} was asked to be dynamic, but is fixed to "
                f"{size} by {line}. Each other size will compile again."
            )
