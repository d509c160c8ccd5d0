"""A program, which is all that one trace of a decorated function or module produced, as plain data.

Its graph is cut into *pieces*, which a backend compiles. The *glue* calls them, and the ops between them, in order.

Each record is stored as JSON beside a few blobs. `from_parts` raises `Malformed` for data of any other form.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from magi_compiler.errors import Malformed
from magi_compiler.fingerprint.references import Reference, references_from_json
from magi_compiler.guards.steps import Guards
from magi_compiler.runtime.script import Script


class CaptureFacts(NamedTuple):
    """The facts needed to capture a subgraph, or a whole graph, as a CUDA graph. Inputs are given by position."""

    lasting: list[int]  # the inputs that outlive the call, such as weights
    written: list[int]
    obstacle: str  # why it cannot be captured, or empty


class PieceCall(NamedTuple):
    """One call of a compiled subgraph (*piece*) in a graph. Repeated layers give several calls of one piece."""

    piece: int  # its position in `Glue.pieces`
    where: str  # the module that it belongs to
    capture: CaptureFacts
    owners: list[int] | None  # which outputs share memory, for `aliasing`. None if the piece runs op by op
    visible: list[int]  # the outputs whose strides the caller, or an op between pieces, can see


class OutlineRow(NamedTuple):
    """One row of the report's outline: a call of a compiled subgraph, or an op that runs between them."""

    op: str | None  # None for a piece
    where: str
    why: str  # why the graph is cut here
    size: int  # in ops


class KeptRow(NamedTuple):
    """A tensor that is kept for backward."""

    where: str
    what: str
    bytes: int


class Outline(NamedTuple):
    """A program's structure, for the report only. It is no part of the program's identity."""

    reason: str  # why it was traced
    rows: list[OutlineRow]
    kept: list[KeptRow]


class ServedOps(NamedTuple):
    """The custom ops between compiled subgraphs whose own calls of attention may use our attention kernel."""

    ops: list[str]
    entry: str  # a cache entry. Once loaded, it takes an op's function and returns the one to call in its place


class Glue(NamedTuple):
    """The replacement for a whole graph: a script that calls the pieces and the ops between them, in order."""

    script: Script
    pieces: list[str]  # the entry names of the distinct pieces
    calls: list[PieceCall]  # by the number in each `CallPiece` instruction
    capture: CaptureFacts
    device: str
    fetches: list[list[int]]  # under offload, the weights to prefetch for each piece or op
    notes: list[str]
    outline: Outline
    served: ServedOps | None = None
    obstacle: str = ""  # why its program cannot be stored, if so
    is_repeatable: bool = False  # whether a call that fails in it has had no effect

    @property
    def entries(self) -> list[str]:
        """The names of all the cache entries that the glue needs."""
        return self.pieces if self.served is None else [*self.pieces, self.served.entry]

    def to_json(self) -> dict[str, Any]:
        return {**self._asdict(), "script": self.script.to_json()}

    @classmethod
    def from_json(cls, data: Any) -> "Glue":
        glue = cls(**data)
        reason, rows, kept = glue.outline
        return glue._replace(
            script=Script.from_json(glue.script),
            pieces=list(map(str, glue.pieces)),
            calls=[
                PieceCall(piece, where, CaptureFacts(*facts), owners, visible)
                for piece, where, facts, owners, visible in glue.calls
            ],
            capture=CaptureFacts(*glue.capture),
            outline=Outline(reason, [OutlineRow(*row) for row in rows], [KeptRow(*row) for row in kept]),
            served=None if glue.served is None else ServedOps(*glue.served),
        )


class Append(NamedTuple):
    """A graph input that grows in place. For each, the glue takes a capacity and a buffer as its last arguments."""

    dim: int
    rows: int  # how many are added,
    rows_input: int  # or else the position of the glue's input that says so, which is -1 if there is none


class Bytecode(NamedTuple):
    """Dynamo's rewritten Python code: it gathers inputs, calls the glue, rebuilds outputs and applies side effects."""

    code: bytes  # marshalled
    globals: dict[str, Reference]
    constants: list[tuple[int, Reference]]  # by index, the constants that marshal cannot hold


@dataclass(frozen=True, eq=False)
class Program:
    """One trace, with its guards. It holds no weights and no paths, and `Linker.link` makes it callable."""

    guards: Guards
    bytecode: Bytecode
    glue: Glue
    history: bytes  # the sizes and scalars seen so far, from which a later trace learns what varies
    appends: Sequence[Append] = ()

    def to_parts(self) -> tuple[dict[str, Any], list[bytes]]:
        data = {
            "guards": self.guards.to_json(),
            "bytecode": {"globals": self.bytecode.globals, "constants": self.bytecode.constants},
            "glue": self.glue.to_json(),
            "appends": self.appends,
        }
        return _packed(data, {"bytecode": self.bytecode.code, "history": self.history})

    @classmethod
    def from_parts(cls, data: Any, blobs: Sequence[bytes]) -> "Program":
        with _well_formed():
            files = _unpacked(data, blobs)
            constants = [(index, Reference(*each)) for index, each in data["bytecode"]["constants"]]
            bytecode = Bytecode(files["bytecode"], references_from_json(data["bytecode"]["globals"]), constants)
            guards, appends = Guards.from_json(data["guards"]), [Append(*row) for row in data.get("appends", ())]
            return cls(guards, bytecode, Glue.from_json(data["glue"]), files["history"], appends)


class Saved(NamedTuple):
    """A tensor that a compiled piece keeps for backward."""

    what: str
    size: str  # its bytes, as a formula in the piece's symbolic sizes t0, t1, ...
    side: str  # "input", "output" or "inner"
    position: int


class Baseline(NamedTuple):
    """A subgraph as it was before the backend compiled it. `check_pieces` runs it op by op as the reference."""

    script: Script
    symbols: int  # how many of the first inputs are dynamic sizes
    written: list[int]  # the inputs that it writes to
    needs_grad: bool
    is_on_gpu: bool
    working_bytes: str  # the memory that a check takes, as a formula in the piece's symbolic sizes t0, t1, ...
    subject: str = ""  # a digest of the compiled code, under which its verdicts are stored

    def to_json(self) -> list[Any]:
        return [self.script.to_json(), *self[1:]]

    @classmethod
    def from_json(cls, data: Any) -> "Baseline":
        return cls(Script.from_json(data[0]), *data[1:])


@dataclass
class Artifact:
    """A compiled piece, as a backend's `save` returns it and its `load` gets it back."""

    code: dict[str, Any] = field(default_factory=dict)  # JSON: whatever the backend needs besides its binary data
    blobs: list[bytes] = field(default_factory=list)  # binary data, by position
    texts: dict[str, str] = field(default_factory=dict)  # for people to read in the report, by title
    notes: list[str] = field(default_factory=list)
    live: list[Any] = field(default_factory=list)  # objects that tie it to this process, so that it is not stored
    kept: list[Saved] = field(default_factory=list)
    # The compiler fills in these three, and `baseline`, `extensions` and `is_fallback`.
    backend: str = ""
    assumptions: str = "True"  # about the piece's symbolic sizes t0, t1, ..., beyond what its key says
    dependencies: dict[str, str] = field(default_factory=dict)  # fingerprints of the custom ops that it calls
    files: dict[str, bytes] = field(default_factory=dict)  # binary data, by name
    is_provisional: bool = False  # it lacks a part whose build was interrupted, so it is used but not stored
    baseline: Baseline | None = None  # None if the piece itself runs op by op
    extensions: list[str] = field(default_factory=list)  # the instruction sets that it needs beyond a standard level
    is_fallback: bool = False  # it runs op by op through a fault of its backend, which its first note names

    def to_parts(self) -> tuple[dict[str, Any], list[bytes]]:
        data = {name: value for name, value in vars(self).items() if name not in ("blobs", "files", "live")}
        data, files = _packed({**data, "baseline": self.baseline and self.baseline.to_json()}, self.files)
        return data, [*files, *self.blobs]

    @classmethod
    def from_parts(cls, data: Any, blobs: Sequence[bytes]) -> "Artifact":
        with _well_formed():
            count = len(data["files"])
            parts = {"files": _unpacked(data, blobs[:count]), "blobs": list(blobs[count:])}
            artifact = cls(**{**data, **parts, "kept": [Saved(*row) for row in data["kept"]]})
            artifact.baseline = Baseline.from_json(artifact.baseline) if artifact.baseline else None
        plain = [each for each in fields(cls) if each.name != "baseline"]
        if any(type(getattr(artifact, f.name)) is not getattr(f.type, "__origin__", f.type) for f in plain):
            raise Malformed
        return artifact


def _packed(data: dict[str, Any], files: dict[str, bytes]) -> tuple[dict[str, Any], list[bytes]]:
    return {**data, "files": list(files)}, list(files.values())


def _unpacked(data: Any, blobs: Sequence[bytes]) -> dict[str, bytes]:
    return dict(zip(data["files"], blobs, strict=True))


@contextmanager
def _well_formed() -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, LookupError, AttributeError, OverflowError):
        raise Malformed from None
