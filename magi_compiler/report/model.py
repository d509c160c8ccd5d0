"""`Report` and `Reports`, which `explain` returns, with their conversions to text, JSON and HTML."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from magi_compiler.diagnostics import totals
from magi_compiler.report import html, text
from magi_compiler.report.data import ReportData


class Report(ReportData):
    """A record of what the compiler did for one model or function. Print it, read its fields, or write JSON or HTML."""

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2)

    def to_html(self, path: str | Path | None = None) -> str:
        """Return the report as one self-contained HTML page, and write it to `path` if that is given."""
        return html.page([self], path)

    def __str__(self) -> str:
        return text.render(self)

    __repr__ = __str__


class Reports(dict[str, Report]):
    """The reports of all live decorated objects, by qualified name. They are plain data, and keep no model alive."""

    def __init__(self) -> None:
        super().__init__()
        self.totals = totals.totals()  # also of the targets that have been collected

    def to_dict(self) -> dict[str, Any]:
        return {name: report.to_dict() for name, report in self.items()}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2)

    def to_html(self, path: str | Path | None = None) -> str:
        return html.page(list(self.values()), path)

    def __str__(self) -> str:
        lines = [f"{name}: {text.counters(report)}" for name, report in self.items()] or ["No targets."]
        return "\n".join([*lines, f"In all: {text.counters(self.totals)}"])

    __repr__ = __str__
