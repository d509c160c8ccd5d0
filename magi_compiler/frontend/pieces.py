"""Finding or compiling an artifact for each piece of a trace."""

import json
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from magi_compiler._torch import library, shapes, state
from magi_compiler.backends.protocol import Backend, Pending
from magi_compiler.cache import layout
from magi_compiler.cache.keys import Ingredients
from magi_compiler.frontend.progress import Progress
from magi_compiler.frontend.record import Record
from magi_compiler.frontend.shelf import Shelf
from magi_compiler.graph.piece import Piece
from magi_compiler.naming.digests import digest
from magi_compiler.runtime.program import Artifact


@dataclass
class _Build:
    name: str
    pending: Pending
    is_storable: bool


class PieceSet:
    def __init__(
        self, pieces: Sequence[Piece], shelf: Shelf, ingredients: Ingredients, dependencies: Mapping[str, str]
    ) -> None:
        self._pieces, self._shelf, self._dependencies = pieces, shelf, dependencies
        self._builds: list[_Build] = []
        self._unstorable: set[str] = set()
        self._salt = uuid.uuid4().hex
        self.obstacles: list[str] = []  # why the program cannot be stored
        self.keys = [self._key(piece, json.dumps(ingredients, sort_keys=True)) for piece in pieces]
        self.calls: list[str] = []  # the entry name of each piece, in the order of the calls
        self.artifacts: dict[str, Artifact] = {}

    def _key(self, piece: Piece, ingredients: str) -> str:
        fingerprint = piece.fingerprint(self._dependencies)
        obstacles = [] if fingerprint is not None else ["a piece uses an object that has no name"]
        for name in piece.dependencies():
            if "::" in name and library.has_hidden_parts(name, piece.needs_grad):
                obstacles.append(f"the op {name} is traced through code that cannot be checked for changes")
        gpus = sorted({each.device.index for each in piece.examples if isinstance(each, torch.Tensor) and each.is_cuda})
        # A key of its own keeps such a piece from ever meeting one of an earlier trace.
        salt = self._salt if obstacles else ""
        key = digest(fingerprint or uuid.uuid4().hex, salt, ingredients, *map(state.describe_gpu, gpus))
        if obstacles:
            self.obstacles += obstacles
            self._unstorable.add(key)
        return key

    def start(self, backend: Backend, record: Record, progress: Progress) -> None:
        """Generate the code of what is new, and add every piece's assumptions to the trace's guards."""
        distinct = list(dict.fromkeys(self.keys))
        chosen: dict[tuple[str, str], str] = {}
        for piece, key in zip(self._pieces, self.keys, strict=True):
            use = (key, str(piece.symbols))
            if use not in chosen:
                progress.stage("compiling", f"piece {distinct.index(key) + 1} of {len(distinct)}")
                chosen[use] = self._find(piece, key, record) or self._compile(piece, key, backend, record)
                shapes.adopt_assumptions(self.artifacts[chosen[use]].assumptions, piece.symbols)
            self.calls.append(chosen[use])

    def _find(self, piece: Piece, key: str, record: Record) -> str | None:
        building = [
            (name, artifact) for name, artifact in self.artifacts.items() if name.startswith(layout.piece_folder(key))
        ]
        for name, artifact in [*building, *self._shelf.artifacts_for(key, record.notes)]:
            is_current = all(self._dependencies[op] == known for op, known in artifact.dependencies.items())
            if is_current and shapes.assumptions_hold(artifact.assumptions, piece.symbols):
                self.artifacts[name] = artifact
                return name
        return None

    def _compile(self, piece: Piece, key: str, backend: Backend, record: Record) -> str:
        pending = backend.compile(piece, self._dependencies)
        record.piece_compiles += 1
        artifact = pending.artifact
        name = layout.piece_name(key, digest(artifact.assumptions, json.dumps(artifact.dependencies)))
        self.artifacts[name] = artifact
        self._builds.append(_Build(name, pending, key not in self._unstorable and not artifact.live))
        return name

    def finish(self, progress: Progress) -> None:
        """Wait for the binaries, and store them."""
        for index, build in enumerate(self._builds):
            progress.stage("building kernels", f"of piece {index + 1} of {len(self._builds)}")
            build.pending.finish()
            self._shelf.add_piece(build.name, build.pending.artifact, build.is_storable)
        if any(artifact.live for artifact in self.artifacts.values()):
            self.obstacles.append("one of its pieces cannot be stored")

    def dependencies(self) -> set[str]:
        by_name = dict(zip(self.calls, self._pieces, strict=True))
        traced = {name for piece in by_name.values() for name in piece.dependencies()}
        return traced | {name for artifact in self.artifacts.values() for name in artifact.dependencies}
