"""Rendering a report of `explain` as text."""

import collections
from collections.abc import Iterator

from magi_compiler.diagnostics.stats import Counts
from magi_compiler.report.data import PieceReport, ReportData, VariantReport
from magi_compiler.tables import byte_size

_MOST = 12  # lines of one kind; JSON and HTML have them all


def counters(report: ReportData | Counts) -> str:
    text = (
        f"traces {report.traces}, cache hits {report.cache_hits}, piece compiles {report.piece_compiles}, "
        f"eager calls {report.eager_calls}, compiled calls {report.compiled_calls}"
    )
    return f"{text}, background compiles {report.background_compiles}" if report.background_compiles else text


def render(report: ReportData) -> str:
    lines = [
        counters(report),
        f"pieces {report.pieces}, of which distinct {report.unique_pieces}",
        *(f"trace {number}: {reason}" for number, reason in enumerate(report.reasons, 1)),
        *_truncated([f"miss: {line}" for line in other_misses(report)]),
        *(f"note: {note}" for note in report.notes),
    ]
    for each in report.breaks:
        lines += [f"graph break at {each.file}:{each.line}: {each.cause}", f"  in Python: {'; '.join(each.in_python)}"]
        lines.append(f"  {each.remedy}")
    for number, variant in list(enumerate(report.variants, 1))[-_MOST:]:
        inputs = "; ".join(f"{name} {shape}" for name, shape in list(variant.inputs.items())[:4])
        if len(variant.inputs) > 4:
            inputs += "; ..."
        lines += [f"variant {number} ({variant.mode}): {inputs}", *(f"  {line}" for line in _variant(variant))]
    if kernels := collections.Counter(report.kernels.values()):
        lines.append(f"kernels: {', '.join(f'{name} for {count}' for name, count in kernels.most_common())}")
    if stages := [f"{stage} {seconds:.2f} s" for stage, seconds in report.seconds.items() if seconds >= 0.005]:
        lines.append(f"time: {', '.join(stages)}")
    return "\n  ".join([report.tag, *lines])


def other_misses(report: ReportData) -> list[str]:
    """List the reasons for cache misses that led to no trace, with their counts, commonest first."""
    counts = collections.Counter(report.miss_counts) - collections.Counter(report.reasons)
    return [reason if count == 1 else f"{reason} ({count} calls)" for reason, count in counts.most_common()]


def _variant(variant: VariantReport) -> Iterator[str]:
    places = collections.defaultdict(list)
    for step in variant.steps:
        places[step.op or f"piece {step.piece}, {step.size} op{'' if step.size == 1 else 's'}"].append(step)
    lines = []
    for name, (first, *others) in places.items():
        shared = f" and {len(others)} more" if others else ""
        lines.append(f"{name}, in {first.where or 'the target'}{shared}: {first.why}")
    yield from _truncated(lines)
    forms = collections.defaultdict(list)
    for piece in variant.pieces:
        forms[form_of(piece)].append(f"piece {piece.number}")
    yield from _truncated([f"form of {', '.join(names)}: {form}" for form, names in forms.items()])
    if variant.kept:
        parts = ", ".join(f"{what} {byte_size(size)}" for what, size in kept_by_kind(variant)[:6])
        yield f"kept for backward: {variant.kept_bytes:,} bytes ({parts})"
    if variant.captures:
        yield f"CUDA graphs: {variant.captures} captures, {variant.replays} replays"


def form_of(piece: PieceReport) -> str:
    """Describe how a piece runs, why it has no faster form, and which of its steps are in Python."""
    line = f"{piece.form}, because {piece.why}" if piece.why else piece.form
    counts = collections.Counter(piece.python_steps)
    steps = [callee if count == 1 else f"{callee} ({count} times)" for callee, count in counts.items()]
    return f"{line}; steps in Python: {', '.join(_truncated(steps))}" if steps else line


def kept_by_kind(variant: VariantReport) -> list[tuple[str, int]]:
    sizes: collections.Counter[str] = collections.Counter()
    for each in variant.kept:
        sizes[each.what] += each.bytes
    return sizes.most_common()


def _truncated(lines: list[str]) -> list[str]:
    return [*lines[:_MOST], f"and {len(lines) - _MOST} more"] if len(lines) > _MOST else lines
