"""Finding or compiling an artifact for each piece of a trace."""

import json
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from magi_compiler import backends
from magi_compiler._torch import library, shapes, state
from magi_compiler.backends.eager import EagerBackend
from magi_compiler.backends.protocol import Backend
from magi_compiler.cache import layout
from magi_compiler.errors import CompileError, MagiError, Uncompilable
from magi_compiler.frontend.job import Job
from magi_compiler.frontend.shelf import piece_ingredients
from magi_compiler.graph.piece import TRACED, Piece
from magi_compiler.naming.behaviour import PARTIAL, behaviour, gaps
from magi_compiler.naming.digests import digest, is_versioned_module
from magi_compiler.naming.references import BACKWARD, dependency_of
from magi_compiler.runtime.program import Artifact


@dataclass
class _Build:
    backend: Backend
    compiled: Any
    is_storable: bool


def hidden_ops(names: Iterable[str], with_backward: bool) -> list[str]:
    """One reason against storing for each such op."""
    hidden = (name for name in names if "::" in name and library.has_hidden_parts(name, with_backward))
    return [f"the op {name} is traced through code that cannot be checked for changes" for name in hidden]


def _subclass_tensors(piece: Piece) -> list[Any]:
    """Its tensors whose classes come from outside torch and handle each op themselves, with code that is traced."""
    found, pending = [], [*piece.examples, *(node.meta.get(TRACED) for node in piece.graph.nodes)]
    for value in pending:
        if isinstance(value, torch.Tensor) and hasattr(value, "__tensor_flatten__"):
            pending += [getattr(value, name) for name in value.__tensor_flatten__()[0]]
            found += [] if is_versioned_module(type(value).__module__) else [value]
    return found


class PieceSet:
    def __init__(self, pieces: Sequence[Piece], job: Job) -> None:
        self._pieces, self._job = pieces, job
        self._builds: dict[str, _Build] = {}
        self._unstorable: set[str] = set()
        self._salt = uuid.uuid4().hex
        self.obstacles: list[str] = []  # why the program cannot be stored
        ingredients = piece_ingredients(job.config)
        self._partial = [
            f"the {name} reads something that cannot be checked for changes"
            for name, text in ingredients.items()
            if f"#{PARTIAL}" in text
        ]
        self._traced: set[str] = set()  # the dependencies of all the pieces
        self.keys = [self._key(piece, json.dumps(ingredients, sort_keys=True)) for piece in pieces]
        self.calls: list[str] = []  # the entry name of each piece, in the order of the calls
        self.artifacts: dict[str, Artifact] = {}  # a new one gets its code in `finish`

    def _key(self, piece: Piece, ingredients: str) -> str:
        fingerprint = piece.fingerprint(self._job.dependencies)
        obstacles = [] if fingerprint is not None else ["a piece uses an object that has no name"]
        called, subclasses = piece.dependencies(), _subclass_tensors(piece)
        classes = {dependency_of(type(each)) for each in subclasses}
        obstacles += ["a piece uses a tensor subclass that has no name"] * (None in classes)
        backwards = {BACKWARD + name for name in called if "::" in name and piece.needs_grad}
        self._traced |= (traced := called | backwards | set(filter(None, classes)))
        covered = [(name, self._job.dependencies[name]) for name in sorted(traced)]
        covered += [("a tensor subclass", behaviour(each.__tensor_flatten__()[1])) for each in subclasses]
        obstacles += [*self._partial, *hidden_ops(called, piece.needs_grad), *gaps(covered)]
        gpus = sorted({each.device.index for each in piece.examples if isinstance(each, torch.Tensor) and each.is_cuda})
        # A key of its own keeps such a piece from ever meeting one of an earlier trace.
        salt = self._salt if obstacles else ""
        kept = "" if piece.keep is None else repr((piece.keep, shapes.hints(piece.symbols)))
        more = [*(found for _, found in covered), *map(state.describe_gpu, gpus)]
        key = digest(fingerprint or uuid.uuid4().hex, salt, kept, ingredients, *more)
        if obstacles:
            self.obstacles += obstacles
            self._unstorable.add(key)
        return key

    def start(self, backend: Backend) -> None:
        """Generate the code of what is new, and add every piece's assumptions to the trace's guards."""
        distinct = list(dict.fromkeys(self.keys))
        chosen: dict[tuple[str, str], str] = {}
        for piece, key in zip(self._pieces, self.keys, strict=True):
            use = (key, str(piece.symbols))
            if use not in chosen:
                self._job.progress.stage("compiling", f"piece {distinct.index(key) + 1} of {len(distinct)}")
                chosen[use] = self._find(piece, key) or self._compile(piece, key, backend)
                shapes.adopt_assumptions(self.artifacts[chosen[use]].assumptions, piece.symbols)
            self.calls.append(chosen[use])

    def _find(self, piece: Piece, key: str) -> str | None:
        building = [item for item in self.artifacts.items() if item[0].startswith(layout.piece_folder(key))]
        for name, artifact in [*building, *self._job.shelf.artifacts_for(key, self._job.record.notes)]:
            is_current = all(self._job.dependencies[op] == known for op, known in artifact.dependencies.items())
            if is_current and shapes.assumptions_hold(artifact.assumptions, piece.symbols):
                self.artifacts[name] = artifact
                return name
        return None

    def _compile(self, piece: Piece, key: str, backend: Backend) -> str:
        artifact = Artifact(backend=self._job.config.backend, texts={"graph": piece.readable()})
        eager = EagerBackend(backend.config, backend.tuner)
        is_only_called = piece.size == 1 and not self._job.config.pass_config.singleton_fusion
        if is_only_called:
            backend, artifact.backend = eager, "eager"
        try:
            if piece.obstacle is not None and artifact.backend != "eager":
                raise Uncompilable(piece.obstacle)
            with self._explained():
                compiled = backend.compile(piece)
            artifact.assumptions = piece.assumptions()
        except Uncompilable as why:
            artifact.notes.append(f"A piece runs op by op, because {why}.")
            backend, artifact.backend, compiled = eager, "eager", eager.compile(piece)
        self._job.record.piece_compiles += not is_only_called
        artifact.dependencies = {op: self._job.dependencies[op] for op in sorted(piece.lowered_ops)}
        name = layout.piece_name(key, digest(artifact.assumptions, json.dumps(artifact.dependencies)))
        self.artifacts[name] = artifact
        is_storable = key not in self._unstorable and not gaps(artifact.dependencies.items())
        self._builds[name] = _Build(backend, compiled, is_storable)
        return name

    def finish(self) -> None:
        """Wait for the binaries, and store them."""
        for index, (name, build) in enumerate(self._builds.items()):
            self._job.progress.stage("building kernels", f"of piece {index + 1} of {len(self._builds)}")
            with self._explained():
                saved, artifact = backends.save(build.backend, build.compiled), self.artifacts[name]
            artifact.code, artifact.blobs, artifact.live, artifact.kept = (
                saved.code,
                saved.blobs,
                saved.live,
                saved.kept,
            )
            artifact.texts.update(saved.texts)
            artifact.notes += saved.notes
            self._job.shelf.add_piece(name, artifact, build.is_storable and not artifact.live)
        if any(artifact.live for artifact in self.artifacts.values()):
            self.obstacles.append("one of its pieces cannot be stored")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except MagiError:
            raise
        except Exception as error:  # a registered backend may raise anything
            raise CompileError(
                f"The backend {self._job.config.backend!r} could not compile a piece: {type(error).__name__}: {error}\n"
                "Set backend='eager' to run the same pieces uncompiled, or list the op at fault in skip_ops."
            ) from error

    def dependencies(self) -> set[str]:
        return self._traced | {name for artifact in self.artifacts.values() for name in artifact.dependencies}
