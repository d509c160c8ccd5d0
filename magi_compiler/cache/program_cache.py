"""The traces (programs) and compiled subgraphs (pieces) of one `model_tag`, in memory and on disk."""

import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import torch

from magi_compiler import backends
from magi_compiler.cache import eviction, keys, layout, manifest
from magi_compiler.cache.entries import BadEntry, Entry
from magi_compiler.cache.keys import Ingredients
from magi_compiler.cache.manifest import Listing
from magi_compiler.cache.store import Store
from magi_compiler.config import CompileConfig
from magi_compiler.errors import CompileError, MagiError, Malformed, first_line, warn, warn_of_fault
from magi_compiler.fingerprint.digests import digest
from magi_compiler.kernels.autotune import ON_GPU, Tuner
from magi_compiler.runtime.check.records import Compile
from magi_compiler.runtime.check.verdicts import Checks, Verdicts
from magi_compiler.runtime.functions import PieceFunction
from magi_compiler.runtime.link import Linker
from magi_compiler.runtime.program import Artifact, Program

IN_MEMORY_ONLY = "is kept in memory only, so each process traces it again"
_REMEDY = "Results are right. To have it stored, do that outside the compiled code and pass in the outcome."


class UnloadablePiece(CompileError):
    """Raised when a backend cannot load an intact piece from an earlier compile. The cache then stops offering it."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"A stored piece is not loadable ({cause}). The next call compiles it again.")
        self.cause = cause


def _tuning_name(question: str) -> str:
    machine = keys.machine_ingredients()
    machine = keys.for_any_cpu(machine) if question.startswith(ON_GPU) else machine
    return layout.tuning_name(digest(question, torch.__version__, *machine.values()))


class ProgramCache:
    """The programs and compiled pieces of one tag: those in memory, in front of those on disk.

    `look_up` reads it and the driver adds to it. The instances of a class share one, so a program that one of them
    traced or read serves the others.
    """

    def __init__(self, tag: str, config: CompileConfig) -> None:
        self.tag = tag
        self.store = None if config.disable_cache else Store(config.cache_root_dir, config.trust_shared_cache)
        self._programs: dict[str, tuple[Ingredients, Program]] = {}
        self._artifacts: dict[str, Artifact] = {}
        self._functions: dict[str, PieceFunction] = {}
        self._untried: set[str] = set()  # the pieces that were just compiled, and have not been loaded yet
        self._unloadable: dict[str, str] = {}  # with the cause
        self._has_warned = False  # of a program that cannot be stored
        self.verdicts: dict[str, Verdicts] = {}  # by the name and the digest of each compiled piece
        self.tuner = Tuner(self._read_choice, self._write_choice)

    def _read_choice(self, question: str) -> Any:
        with suppress(BadEntry):
            if self.store is not None:
                choice = self.store.read(_tuning_name(question)).data
                self.store.touch([_tuning_name(question)])
                return choice
        return None

    def _write_choice(self, question: str, choice: Any) -> None:
        if self.store is not None:  # a read-only cache costs a few milliseconds here, which is not worth a warning
            self.store.write(_tuning_name(question), Entry(choice), quietly=True)

    def known_programs(self, ingredients: Ingredients) -> list[Program]:
        """The programs with this key that have been linked in this process, newest first."""
        return [
            program
            for made_of, program in reversed(self._programs.values())
            if not keys.differences(made_of, ingredients)
        ]

    def known_keys(self) -> list[Ingredients]:
        return [made_of for made_of, _ in self._programs.values()]

    def listings(self) -> list[Listing]:
        """The stored programs that are not yet in memory. Raises BadEntry if the manifest cannot be read.

        They come newest first, except that those which use more instruction sets, and so are faster, come before.
        """
        stored = [] if self.store is None else manifest.read(self.store, self.tag).listings
        unread = (listing for listing in stored if listing.id not in self._programs)
        return sorted(unread, key=lambda listing: -len(keys.instruction_sets(listing.ingredients)))

    def has_programs(self, ingredients: Ingredients) -> bool:
        """Whether any program has this key, in memory or on disk."""
        known = self.known_keys()
        with suppress(BadEntry):
            known += [listing.ingredients for listing in self.listings()]
        return any(not keys.differences(each, ingredients) for each in known)

    def read_program(self, listing: Listing) -> Program:
        assert self.store is not None
        entry = self.store.read(layout.program_name(self.tag, listing.id))
        return Program.from_parts(entry.data, entry.blobs)

    def note_hit(self, listing: Listing, program: Program) -> None:
        assert self.store is not None
        self._programs[listing.id] = (listing.ingredients, program)
        self.store.touch([*listing.entries(self.tag), layout.manifest_name(self.tag)])

    def add_program(self, program: Program, ingredients: Ingredients, call: dict[str, Any], max_bytes: int) -> None:
        """Add a new program to the cache, on disk if possible. `call` describes its calls for `cache show`."""
        (data, blobs), obstacle = program.to_parts(), program.glue.obstacle
        identity = [
            json.dumps([{**data, "glue": {**data["glue"], "outline": None}}, ingredients]),
            program.bytecode.code.hex(),
            str(id(program)) if obstacle else "",
        ]
        program_id = digest(*identity)
        self._programs[program_id] = (ingredients, program)
        if self.store is None:
            return
        if not obstacle and self._store_missing(program.glue.entries):
            if self.store.write(layout.program_name(self.tag, program_id), Entry({**data, "call": call}, blobs)):
                manifest.add(self.store, self.tag, Listing(program_id, ingredients, program.glue.entries))
        eviction.evict(self.store, max_bytes)
        if obstacle and not self._has_warned:
            self._has_warned = True
            warn(f"A program of {self.tag} {IN_MEMORY_ONLY}: {obstacle}. {_REMEDY}")

    def is_stored(self, program: Program) -> bool:
        """Whether this in-memory program is also listed on disk, so that another process would find it."""
        with suppress(BadEntry):
            listed = [] if self.store is None else manifest.read(self.store, self.tag).listings
            return any(self._programs.get(each.id, (None, None))[1] is program for each in listed)
        return False

    def _store_missing(self, names: Sequence[str]) -> bool:
        """Store again any of these pieces that were evicted or damaged on disk. Returns whether all are there."""
        assert self.store is not None
        for name in names:
            try:
                self.store.read(name)
            except BadEntry:
                if not self._store_piece(name):
                    return False
        self.store.touch(names)
        return True

    def locked(self, piece_keys: Sequence[str]) -> AbstractContextManager[None]:
        return nullcontext() if self.store is None else self.store.locked("piece", piece_keys)

    def artifacts_for(self, key: str, notes: list[str]) -> Iterator[tuple[str, Artifact]]:
        folder = layout.piece_folder(key)
        names = [name for name in self._artifacts if name.startswith(folder)]
        for name in dict.fromkeys(names + ([] if self.store is None else self.store.names_in(folder))):
            try:
                yield name, self.artifact(name)
            except BadEntry as problem:
                notes.append(f"A stored piece is {problem}, so it is compiled again.")

    def forget_failures(self) -> None:
        """Allow pieces that failed to load to be tried again, as the cause (such as low memory) may have passed."""
        self._unloadable.clear()

    def artifact(self, name: str) -> Artifact:
        if name in self._unloadable:
            raise BadEntry(f"not loadable ({self._unloadable[name]})")
        if name not in self._artifacts:
            if self.store is None or not layout.is_entry_name(name):
                raise BadEntry("missing")
            entry = self.store.read(name)
            try:
                self._artifacts[name] = Artifact.from_parts(entry.data, entry.blobs)
            except Malformed:
                raise BadEntry("malformed") from None
        return self._artifacts[name]

    def add_piece(self, name: str, artifact: Artifact, is_storable: bool) -> None:
        self._artifacts[name] = artifact
        self._untried.add(name)
        self._unloadable.pop(name, None)
        if is_storable:
            self._store_piece(name)

    def _store_piece(self, name: str) -> bool:
        """Write a compiled piece to disk, and return whether that worked.

        A piece whose build was partly interrupted is not written, so that a later process builds it again.
        """
        artifact = self._artifacts[name]
        if self.store is None or artifact.is_provisional:
            return False
        return self.store.write(name, Entry(*artifact.to_parts()))

    def load_piece(self, config: CompileConfig, name: str) -> PieceFunction:
        artifact, is_new = self.artifact(name), name in self._untried
        self._untried.discard(name)
        if artifact.is_fallback and name not in self._functions:
            warn_of_fault(artifact.notes[0])
        if name not in self._functions or artifact.backend == "eager":  # a script holds its ops, which may be new
            try:
                self._functions[name] = backends.load(artifact, config, self.tuner)
            except MagiError as error:
                del self._artifacts[name]
                self._unloadable[name] = first_line(error.__cause__ or error)
                if is_new:  # compiling it once more would not help
                    raise
                raise UnloadablePiece(self._unloadable[name]) from error
        return self._functions[name]

    def verdicts_on(self, name: str) -> Verdicts | None:
        """The results so far of comparing a compiled piece with eager. None for a piece that runs op by op."""
        if (baseline := self.artifact(name).baseline) is None:
            return None
        return self.verdicts.setdefault(name + baseline.subject, Verdicts(name, baseline, self.tuner))

    def linker(self, config: CompileConfig, dependencies: Mapping[str, str], compile: Compile | None) -> Linker:
        """A linker that loads pieces from this cache. `check_pieces` uses `compile` to find the op at fault."""
        checks = Checks(self.verdicts_on, compile) if config.check_pieces else None
        return Linker(config, dependencies, functools.partial(self.load_piece, config), checks)
