"""The compile stage: finding or compiling the code for each subgraph (*piece*) of a traced graph.

A piece's compiled code, in the form that is stored, is called an *artifact*.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from magi_compiler import backends, cpu
from magi_compiler._torch import shapes
from magi_compiler._torch.dynamo import capturing
from magi_compiler.backends.eager import EagerBackend
from magi_compiler.backends.protocol import Backend, CompileRequest
from magi_compiler.cache import layout
from magi_compiler.cache.ingredients import piece_ingredients
from magi_compiler.compiler import baselines
from magi_compiler.compiler.miss import CompileContext
from magi_compiler.compiler.piece_keys import PieceKey, piece_keys
from magi_compiler.errors import BackendFault, CompileError, MagiError, Uncompilable
from magi_compiler.fingerprint.behaviour import gaps
from magi_compiler.fingerprint.digests import digest
from magi_compiler.graph.piece import Piece
from magi_compiler.runtime.program import Artifact


class CompiledPieces(NamedTuple):
    """The result of the compile stage: the compiled code of each subgraph, and whether it can be cached."""

    calls: list[str]  # the entry name of each piece, in the order of the calls
    artifacts: dict[str, Artifact]  # by name, in the order of their first calls
    obstacles: list[str]  # why a program that uses them cannot be stored, if so
    suit_any_cpu: bool

    @property
    def extensions(self) -> set[str]:
        """The instruction sets, beyond the x86-64 levels, that any of the artifacts needs."""
        return {name for artifact in self.artifacts.values() for name in artifact.extensions}


class _Unsaved(NamedTuple):
    """The result of a backend's `compile`, before it has been passed to the backend's `save`."""

    backend: Backend
    compiled: Any
    is_storable: bool
    piece: Piece


@dataclass(frozen=True)
class Building:
    """A compile in progress: the code is generated, and the C++ compiler may be busy until `finish` returns."""

    context: CompileContext
    keys: list[PieceKey]
    calls: list[str]
    artifacts: dict[str, Artifact]  # a new one lacks what `save` returns
    unsaved: dict[str, _Unsaved]

    @property
    def dependencies(self) -> set[str]:
        """The custom ops, backward functions and classes that the compiled code depends on."""
        return set().union(
            *(each.dependencies for each in self.keys), *(a.dependencies for a in self.artifacts.values())
        )

    def finish(self) -> CompiledPieces:
        """Wait for the binaries to be built, and store the new artifacts in the cache."""
        artifacts = dict(self.artifacts)
        for number, (name, (backend, compiled, is_storable, piece)) in enumerate(self.unsaved.items(), 1):
            self.context.progress.stage("building kernels", f"of piece {number} of {len(self.unsaved)}")
            ours = artifacts[name]
            try:
                with _explained(self.context):
                    saved = backends.save(backend, compiled)
            except Uncompilable as why:
                eager = EagerBackend(backend.config, backend.tuner)
                ours, saved = _op_by_op(ours, why), eager.save(eager.compile(CompileRequest(piece)))
            artifacts[name] = _merged(ours, saved)
            self.context.cache.add_piece(name, artifacts[name], is_storable and not artifacts[name].live)
        obstacles = [obstacle for key in self.keys for obstacle in key.obstacles]
        if any(each.live for each in artifacts.values()):
            obstacles.append("one of its pieces cannot be stored")
        uses = dict(zip(self.calls, self.keys, strict=True))
        suit_any_cpu = bool(uses) and all(_suits_any_cpu(name, key, artifacts[name]) for name, key in uses.items())
        return CompiledPieces(self.calls, artifacts, obstacles, suit_any_cpu)


@contextmanager
def compiling(pieces: Sequence[Piece], backend: Backend, context: CompileContext) -> Iterator[Building]:
    """Compile the pieces that are not cached, and add each artifact's size assumptions to the trace's guards.

    Inside the block the pieces are locked, so that another process waits for them rather than compile them too.
    """
    keys = capturing.preserving_state(piece_keys)(pieces, piece_ingredients(context.config), context.dependencies)
    context.progress.stage("taking the cache's locks")
    with context.cache.locked([key.digest for key in keys]):
        yield _start(pieces, keys, backend, context)


@capturing.preserving_state
def _start(pieces: Sequence[Piece], keys: list[PieceKey], backend: Backend, context: CompileContext) -> Building:
    distinct = list(dict.fromkeys(key.digest for key in keys))
    artifacts: dict[str, Artifact] = {}
    unsaved: dict[str, _Unsaved] = {}
    chosen: dict[tuple[str, ...], str] = {}  # an artifact serves equal pieces only at the sizes that it assumed
    calls, assumed = [], []
    for piece, key in zip(pieces, keys, strict=True):
        if (use := (key.digest, key.host, str(piece.symbols))) not in chosen:
            context.progress.stage("compiling", f"piece {distinct.index(key.digest) + 1} of {len(distinct)}")
            if (found := _find(piece, key, artifacts, context)) is not None:
                name, artifact = found
            else:
                name, artifact, unsaved[name] = _compile(piece, key, backend, context)
            chosen[use], artifacts[name] = name, artifact
            assumed.append((artifact.assumptions, piece.symbols))
        calls.append(chosen[use])
    # Only now, since an assumption can replace a symbol, and each piece must be compiled as its key describes it.
    for assumptions, symbols in assumed:
        shapes.adopt_assumptions(assumptions, symbols)
    return Building(context, keys, calls, artifacts, unsaved)


def _find(
    piece: Piece, key: PieceKey, new: Mapping[str, Artifact], context: CompileContext
) -> tuple[str, Artifact] | None:
    candidates = [item for item in new.items() if item[0].startswith(layout.piece_folder(key.digest))]
    for name, artifact in [*candidates, *context.cache.artifacts_for(key.digest, context.stats.notes)]:
        if key.host and name not in (_entry_name(key, artifact, True), _entry_name(key, artifact, False)):
            continue
        if not cpu.usable(context.config.cpu_target).issuperset(artifact.extensions):
            continue
        is_current = all(context.dependencies[op] == known for op, known in artifact.dependencies.items())
        if is_current and shapes.assumptions_hold(artifact.assumptions, piece.symbols):
            return name, artifact
    return None


def _compile(piece: Piece, key: PieceKey, backend: Backend, context: CompileContext) -> tuple[str, Artifact, _Unsaved]:
    eager, name, declined = EagerBackend(backend.config, backend.tuner), context.config.backend, None
    is_only_called = piece.size == 1 and not context.config.pass_config.singleton_fusion
    if is_only_called:
        backend, name = eager, "eager"
    try:
        if piece.obstacle is not None and name != "eager":
            raise Uncompilable(piece.obstacle)
        with _explained(context):
            compiled = backend.compile(request := CompileRequest(piece))
        assumptions = request.assumptions()
    except Uncompilable as why:
        declined = why.with_traceback(None)
        backend, name, compiled, assumptions = eager, "eager", eager.compile(CompileRequest(piece)), "True"
    context.stats.piece_compiles += not is_only_called
    artifact = Artifact(
        texts={"graph": piece.readable()},
        backend=name,
        baseline=None if name == "eager" else baselines.describe(piece),
        assumptions=assumptions,
        dependencies={op: context.dependencies[op] for op in sorted(backend.custom_ops_in(compiled))},
        extensions=sorted(backend.extensions_in(compiled)),
    )
    entry_name = _entry_name(key, artifact, backend.is_portable(compiled))
    unsaved = _Unsaved(backend, compiled, not (key.obstacles or gaps(artifact.dependencies.items())), piece)
    return entry_name, _op_by_op(artifact, declined) if declined else artifact, unsaved


def _op_by_op(artifact: Artifact, why: Uncompilable) -> Artifact:
    notes = [f"A piece runs op by op, because {why}."]
    return replace(artifact, backend="eager", baseline=None, notes=notes, is_fallback=isinstance(why, BackendFault))


def _entry_name(key: PieceKey, artifact: Artifact, is_portable: bool) -> str:
    needs = (artifact.assumptions, json.dumps(artifact.dependencies, sort_keys=True), "" if is_portable else key.host)
    return layout.piece_name(key.digest, digest(*needs, *artifact.extensions))


def _suits_any_cpu(name: str, key: PieceKey, artifact: Artifact) -> bool:
    return bool(key.host) and (artifact.backend == "eager" or name == _entry_name(key, artifact, True))


def _merged(ours: Artifact, saved: Artifact) -> Artifact:
    return replace(
        saved,
        texts={**ours.texts, **saved.texts},
        notes=[*ours.notes, *saved.notes],
        backend=ours.backend,
        baseline=ours.baseline and baselines.for_artifact(ours.baseline, saved),
        assumptions=ours.assumptions,
        dependencies=ours.dependencies,
        extensions=ours.extensions,
        is_fallback=ours.is_fallback,
    )


@contextmanager
def _explained(context: CompileContext) -> Iterator[None]:
    try:
        yield
    except MagiError:
        raise
    except Exception as error:  # a registered backend may raise anything
        raise CompileError(
            f"The backend {context.config.backend!r} could not compile a piece: {type(error).__name__}: {error}\n"
            "Set backend='eager' to run the same pieces uncompiled, or list the op at fault in skip_ops."
        ) from error
