"""The records that make up a report of `explain`. A *piece* is a compiled subgraph, and a *variant* one trace."""

from dataclasses import dataclass, field

from magi_compiler.diagnostics.stats import Stage


@dataclass(frozen=True)
class StepReport:
    """A call of a piece, or an op that runs between pieces."""

    piece: int | None  # the number of the distinct piece, from 1
    op: str | None
    where: str  # the module that it belongs to
    why: str  # why the graph is cut here
    size: int  # in ops


@dataclass(frozen=True)
class PieceReport:
    number: int
    calls: int  # more than one if it is shared
    backend: str
    form: str  # "native runner", "Python", "torch's loader", "op by op", or the name of a registered backend
    why: str  # why it does not have a better form. Empty for the first and the last of those
    python_steps: list[str]  # what each step of its plans calls that is neither a kernel nor a native call site
    texts: dict[str, str]  # its graph and generated code, by title


@dataclass(frozen=True)
class KeptReport:
    where: str
    what: str
    bytes: int  # at the sizes of the call that was traced


@dataclass(frozen=True)
class VariantReport:
    reason: str  # why it was traced, here or in the process that stored it
    mode: str  # such as "cpu, no_grad"
    inputs: dict[str, str]  # the shape and dtype of each tensor argument, with * for a dynamic dim
    dynamic_dims: dict[str, list[int]]
    steps: list[StepReport]
    pieces: list[PieceReport]
    kept: list[KeptReport]  # for backward, apart from weights
    kept_bytes: int
    captures: int  # CUDA graphs
    replays: int
    glue: str


@dataclass(frozen=True)
class BreakReport:
    file: str
    line: int
    cause: str
    remedy: str
    in_python: list[str]  # what runs in Python because of it, from the outermost function inwards


@dataclass(frozen=True)
class ReportData:
    """The fields of a `Report`, which the text and HTML views read. Counts are for this process."""

    name: str
    tag: str
    traces: int
    cache_hits: int  # programs read from disk
    piece_compiles: int
    eager_calls: int
    pieces: int  # calls of compiled pieces in the latest program
    unique_pieces: int
    kept_bytes: int  # for backward, by the latest program that keeps anything
    reasons: list[str]  # why each trace happened, in order
    misses: list[str]  # why no program fitted, whether or not a trace followed
    notes: list[str]  # what could not be compiled, captured or stored, and damage found in the cache
    seconds: dict[str, float]  # by stage
    timeline: list[Stage]
    kernels: dict[str, str]  # the matrix kernel chosen for each class of product
    variants: list[VariantReport]  # the oldest first; with graph breaks, those of each part
    breaks: list[BreakReport] = field(default_factory=list)
    reused_layers: int = 0  # calls of modules that were not traced, because an earlier one was just like them
    background_compiles: int = 0  # the workers that were started, whose traces and compiles are not counted above
    piece_checks: int = 0  # comparisons of a compiled piece with eager
    compiled_calls: int = 0  # with graph breaks, those in which no part ran eagerly
    miss_counts: dict[str, int] = field(default_factory=dict)  # the calls that no program fitted, by reason
