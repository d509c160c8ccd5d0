"""Rendering a report of `explain` as one HTML page, with no script and nothing to fetch."""

import collections
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path

from magi_compiler.report.data import ReportData, StepReport, VariantReport
from magi_compiler.report.text import form_of, kept_by_kind, other_misses
from magi_compiler.tables import byte_size


class _Markup(str):
    """A string that is HTML already, and so is not escaped."""


def _tag(name: str, *content: object, **attributes: str) -> _Markup:
    given = "".join(f' {key.rstrip("_")}="{escape(value)}"' for key, value in attributes.items())
    return _Markup(f"<{name}{given}>{_join(content)}</{name}>")


def _join(parts: Iterable[object]) -> _Markup:
    return _Markup("".join(part if isinstance(part, _Markup) else escape(str(part)) for part in parts))


def _table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> _Markup:
    body = [_tag("tr", *(_tag("td", cell) for cell in row)) for row in rows]
    return _tag("table", _tag("tr", *(_tag("th", cell) for cell in head)), *body)


def page(reports: Sequence[ReportData], path: str | Path | None) -> str:
    style = _Markup(Path(__file__).with_name("page.css").read_text())
    title = reports[0].tag if len(reports) == 1 else "all targets"
    meta = _Markup('<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">')
    head = _tag("head", meta, _tag("title", f"magi_compiler: {title}"), _tag("style", style))
    body = _tag("body", *(_report(report, f"r{index}") for index, report in enumerate(reports)))
    text = f"<!doctype html>\n{_tag('html', head, body, lang='en')}\n"
    if path is not None:
        Path(path).write_text(text, encoding="utf-8", errors="backslashreplace")
    return text


def _report(report: ReportData, anchor: str) -> _Markup:
    names = ("traces", "reused_layers", "cache_hits", "piece_compiles", "compiled_calls", "eager_calls")
    shown = [*names, "pieces", "unique_pieces"]
    if report.background_compiles:
        shown.append("background_compiles")
    counters = (_tag("div", _tag("b", getattr(report, name)), name.replace("_", " ")) for name in shown)
    parts = [_tag("h1", report.tag), _tag("p", report.name, class_="muted"), _tag("div", *counters, class_="counters")]
    misses = other_misses(report)
    for title, lines in (("Why it was traced", report.reasons), ("Other misses", misses), ("Notes", report.notes)):
        if lines:
            parts += [_tag("h2", title), _tag("ol", *(_tag("li", line) for line in lines))]
    if report.breaks:
        rows = ((f"{b.file}:{b.line}", b.cause, "; ".join(b.in_python), b.remedy) for b in report.breaks)
        parts += [_tag("h2", "Graph breaks"), _table(("where", "cause", "in Python", "remedy"), rows)]
    if report.timeline:
        parts += [_tag("h2", "Timeline"), _timeline(report)]
    for number, variant in enumerate(report.variants, 1):
        parts += [_tag("h2", f"Variant {number}: {variant.mode}"), _variant(variant, f"{anchor}v{number}")]
    if report.kernels:
        parts += [_tag("h2", "Matrix kernels"), _table(("product", "chosen"), report.kernels.items())]
    return _join(parts)


def _timeline(report: ReportData) -> _Markup:
    """Draw the compile stages as bars, end to end, leaving out the time between compiles."""
    total, elapsed, cells = sum(stage.seconds for stage in report.timeline) or 1, 0.0, []
    for stage in report.timeline:
        if stage.seconds >= total / 500:
            place = f"margin-left:{elapsed / total:.2%};width:{stage.seconds / total:.2%}"
            bar = _tag("div", _tag("div", class_="bar", style=place))
            cells += [_tag("div", stage.detail), bar, _tag("div", f"{stage.seconds:.2f} s")]
        elapsed += stage.seconds
    return _tag("div", *cells, class_="timeline")


def _box(step: StepReport, anchor: str) -> _Markup:
    title = f"{step.op or f'piece {step.piece}'} in {step.where or 'the target'}: {step.why}"
    if step.piece is None:
        return _tag("span", "◆", class_="step op", title=title)
    colour = f"background:hsl({step.piece * 137 % 360} 65% 78%)"
    return _tag("a", step.piece, class_="step", style=colour, title=title, href=f"#{anchor}p{step.piece}")


def _variant(variant: VariantReport, anchor: str) -> _Markup:
    groups = collections.defaultdict(list)
    for step in variant.steps:
        groups[step.piece, step.op, step.why].append(step)
    rows = [
        (_box(first, anchor), first.op or f"{first.size} ops", 1 + len(others), first.where or "the target", first.why)
        for first, *others in groups.values()
    ]
    parts = [
        _tag("p", f"Traced because: {variant.reason}", class_="muted"),
        _tag("p", "; ".join(f"{name}: {shape}" for name, shape in variant.inputs.items())),
        _tag("div", *(_box(step, anchor) for step in variant.steps), class_="diagram"),
        _table(("step", "holds", "calls", "first in", "why it is cut there"), rows),
    ]
    if variant.kept:
        sizes = [(what, byte_size(size)) for what, size in kept_by_kind(variant)]
        parts += [_tag("h3", f"Kept for backward: {byte_size(variant.kept_bytes)}"), _table(("what", "size"), sizes)]
    if variant.captures:
        parts.append(_tag("p", f"CUDA graphs: {variant.captures} captures, {variant.replays} replays"))
    for piece in variant.pieces:
        parts.append(_tag("h3", f"Piece {piece.number} ({piece.backend})", id=f"{anchor}p{piece.number}"))
        parts.append(_tag("p", f"Form: {form_of(piece)}"))
        parts += [_tag("details", _tag("summary", title), _tag("pre", text)) for title, text in piece.texts.items()]
    return _join([*parts, _tag("h3", "Glue"), _tag("details", _tag("summary", "source"), _tag("pre", variant.glue))])
