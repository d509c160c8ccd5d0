"""The file of results, which has one line of JSON for each run of an architecture, and its totals."""

import json
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Row = dict[str, Any]
_MOSTLY = 0.9  # an architecture that runs less than this share of its FLOPs compiled is named
_REFUSED, _UNCHECKED = "its compiled code differs from eager", "is unchecked"


def read(path: Path) -> dict[str, Row]:
    """The latest row of each architecture."""
    rows = map(json.loads, path.read_text().splitlines()) if path.exists() else ()
    return {row["name"]: row for row in rows}


def append(path: Path, row: Row) -> None:
    with path.open("a") as file:
        print(json.dumps(row), file=file)


def exception(row: Row) -> str | None:
    """How an architecture that builds falls short, if it does."""
    if not row["builds"]:
        return None
    if not row.get("matches"):
        peer = "runs it" if row.get("torch_compile_matches") else "fails too"
        return f"does not match eager (torch.compile {peer}): {row['reason']}"
    if refused := _notes(row, _REFUSED):
        return f"has a piece that the check refused: {refused[0]}"
    if failed := _notes(row, "Inductor failed on it"):
        return f"has a piece that did not compile: {failed[0]}"
    if not row.get("restarts"):
        return f"does not restart from the cache: {row['reason']}"
    if row["compiled_share"] is not None and row["compiled_share"] < _MOSTLY:
        return f"runs only {row['compiled_share']:.0%} of its FLOPs compiled"
    return None


def _notes(row: Row, words: str) -> list[str]:
    return [note for note in row.get("notes", ()) if words in note]


def summary(rows: list[Row]) -> Iterator[str]:
    ran = [row for row in rows if "matches" in row]
    groups = {
        "all": ran,
        **{name: [row for row in ran if row["name"].startswith(f"{name}/")] for name in _libraries(ran)},
        "on Inductor": [row for row in ran if row["backend"] == "inductor"],
        "with gradients": [row for row in ran if row["gradients"]],
        "with graph breaks": [row for row in ran if row.get("breaks")],
    }
    yield f"{len(rows)} tried, {sum(row['builds'] for row in rows)} build, {len(ran)} run.\n"
    yield "| | Run | Match eager | Restart with no trace | Traces, median / most | FLOPs compiled, mean / least |"
    yield "|---|---|---|---|---|---|"
    yield from (f"| {name} | {' | '.join(map(str, _totals(group)))} |" for name, group in groups.items() if group)
    checks = sum(row.get("piece_checks", 0) for row in ran)
    refused, unchecked = (sum(len(_notes(row, words)) for row in ran) for words in (_REFUSED, _UNCHECKED))
    yield f"\n{checks} checks of pieces: {refused} refused, {unchecked} left unchecked.\n"
    for row in sorted(ran, key=lambda row: row["name"]):
        if problem := exception(row):
            yield f"- {label(row)} {problem[:400]}"
        elif "within_noise" in row:
            yield f"- {label(row)} matches only within eager's own noise: {row['within_noise'][:200]}"


def label(row: Row) -> str:
    return f"{row['name']} ({row['backend']}{', gradients' * row['gradients']})"


def _libraries(rows: list[Row]) -> list[str]:
    return sorted({row["name"].partition("/")[0] for row in rows})


def _totals(rows: list[Row]) -> list[Any]:
    matching = [row for row in rows if row["matches"]]
    traces = [row["traces"] for row in matching]
    shares = [row["compiled_share"] for row in matching if row["compiled_share"] is not None]
    return [
        len(rows),
        len(matching),
        sum(bool(row.get("restarts")) for row in rows),
        f"{statistics.median(traces):g} / {max(traces)}" if traces else "",
        f"{statistics.mean(shares):.1%} / {min(shares):.1%}" if shares else "",
    ]
