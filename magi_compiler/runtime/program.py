"""A program and its compiled pieces, as plain data."""

from dataclasses import dataclass, field, fields
from typing import Any

from magi_compiler.naming.references import Reference, Script

Step = list[Any]  # [kind, register, operand]; see `guards`


class Malformed(Exception):
    """Data that does not have the form of what it is read as."""


@dataclass(kw_only=True)
class Glue:
    """The function that stands for a whole graph. It calls the pieces and the ops between them, in order."""

    source: str = "run = None"  # where the call does no tensor work
    names: dict[str, Reference] = field(default_factory=dict)
    pieces: list[str] = field(default_factory=list)  # the entry names of the distinct pieces
    # For each call, which the source makes as piece0, piece1, ...: {"piece": its position in `pieces`, "where": the
    # module that it belongs to, "capture": what a CUDA graph must know of it}.
    calls: list[dict[str, Any]] = field(default_factory=list)
    capture: dict[str, Any] = field(default_factory=dict)  # likewise, for the whole function
    device: str = "cpu"
    turns: list[list[int]] = field(default_factory=list)  # under offload, the weights that each fetch brings
    outline: dict[str, Any] = field(default_factory=dict)  # for the report alone
    notes: list[str] = field(default_factory=list)
    live: list[Any] = field(default_factory=list)  # objects that tie it to this process

    @property
    def script(self) -> Script:
        return Script(self.source, self.names, self.live)


@dataclass(kw_only=True)
class Program(Glue):
    """One trace of a target. It holds no weights."""

    roots: list[str]  # the target's function, then its parameters: the first registers of the guards
    guards: list[Step]
    weights: list[int]  # the registers of the weights, which the checker hands to the entry
    entry_globals: dict[str, Reference]
    entry_constants: list[list[Any]]  # [index, reference] for the constants that marshal cannot hold
    entry: bytes  # Dynamo's bytecode, which gathers inputs, calls the glue, rebuilds outputs and replays side effects
    history: bytes  # the sizes and scalars seen so far, from which a later trace learns what varies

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

    code: dict[str, Any] = field(default_factory=dict)  # JSON: whatever the backend needs besides the blobs
    blobs: list[bytes] = field(default_factory=list)
    texts: dict[str, str] = field(default_factory=dict)  # for people to read in the report, by title
    notes: list[str] = field(default_factory=list)
    live: list[Any] = field(default_factory=list)
    kept: list[list[Any]] = field(default_factory=list)  # for backward: [what, bytes as a formula, side, position]
    # The pipeline fills in the rest.
    backend: str = ""
    assumptions: str = "True"  # about the piece's symbolic sizes t0, t1, ..., beyond what its key says
    dependencies: dict[str, str] = field(default_factory=dict)  # digests of the custom ops that it calls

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
