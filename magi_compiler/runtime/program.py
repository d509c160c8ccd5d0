"""A program and its compiled pieces, as plain data."""

from dataclasses import dataclass, field, fields
from typing import Any

from magi_compiler.naming.references import Reference, Script

Step = list[Any]  # [kind, register, operand]; see `guards`


class Malformed(Exception):
    """Data that does not have the form of what it is read as."""


@dataclass
class Program:
    """One trace of a target. It holds no weights."""

    roots: list[str]  # the target's function, then its parameters: the first registers of the guards
    guards: list[Step]
    weights: list[int]  # the registers of the weights, which the checker hands to the entry
    entry_globals: dict[str, Reference]
    entry_constants: list[list[Any]]  # [index, reference] for the constants that marshal cannot hold
    glue_source: str  # calls the pieces and boundary ops in order
    glue_names: dict[str, Reference]
    pieces: list[str]  # entry names of the distinct pieces, which the glue calls as piece0, piece1, ...
    piece_calls: int
    notes: list[str]
    entry: bytes  # Dynamo's bytecode, which gathers inputs, calls the glue, rebuilds outputs and replays side effects
    history: bytes  # the sizes and scalars seen so far, from which a later trace learns what varies
    live: list[Any] = field(default_factory=list)  # objects that tie the program to this process

    @property
    def glue(self) -> Script:
        return Script(self.glue_source, self.glue_names, self.live)

    def to_parts(self) -> tuple[dict[str, Any], list[bytes]]:
        data = {name: value for name, value in vars(self).items() if name not in ("entry", "history", "live")}
        return data, [self.entry, self.history]

    @classmethod
    def from_parts(cls, data: Any, blobs: list[bytes]) -> "Program":
        try:
            entry, history = blobs
            program = cls(**data, entry=entry, history=history, live=[])
        except (TypeError, ValueError):
            raise Malformed from None
        _check_types(program)
        steps_are_whole = all(type(step) is list and len(step) == 3 for step in program.guards)
        if not (steps_are_whole and all(type(text) is str for text in (*program.roots, *program.pieces))):
            raise Malformed
        return program


@dataclass
class Artifact:
    """A compiled piece."""

    loader: str
    code: dict[str, Any]  # whatever the loader needs besides the blobs
    blobs: list[bytes] = field(default_factory=list)
    assumptions: str = "True"  # about the piece's symbolic sizes t0, t1, ..., beyond what its key says
    dependencies: dict[str, str] = field(default_factory=dict)  # digests of the custom ops that it calls
    notes: list[str] = field(default_factory=list)
    live: list[Any] = field(default_factory=list)

    def to_parts(self) -> tuple[dict[str, Any], list[bytes]]:
        return {name: value for name, value in vars(self).items() if name not in ("blobs", "live")}, self.blobs

    @classmethod
    def from_parts(cls, data: Any, blobs: list[bytes]) -> "Artifact":
        try:
            artifact = cls(**data, blobs=blobs, live=[])
        except TypeError:
            raise Malformed from None
        _check_types(artifact)
        return artifact


def _check_types(record: Program | Artifact) -> None:
    for each in fields(record):
        if type(getattr(record, each.name)) is not getattr(each.type, "__origin__", each.type):
            raise Malformed
