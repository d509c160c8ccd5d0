"""Our speed over the peers', from the results of one or more runs: python benchmarks/summary.py JSON..."""

import json
import statistics
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from common import Results, markdown

RUNTIMES = ["onnxruntime", "openvino"]


def _speed_over(rows: dict[str, dict[str, Any]], peers: Iterable[str]) -> tuple[float, str] | None:
    """How many times as fast as the fastest of `peers` we are, and which that is."""
    times = {system: row["steady_ms"] for system, row in rows.items() if "steady_ms" in row}
    fastest = min((peer for peer in peers if peer in times), key=times.get, default=None)
    return (times[fastest] / times["magi"], fastest) if fastest and "magi" in times else None


def failures(results: Results) -> list[tuple[str, str, str]]:
    rows = [(workload, system, row) for workload, systems in results.items() for system, row in systems.items()]
    return [(workload, system, row["failure"]) for workload, system, row in rows if "failure" in row]


def summary(results: Results, cpu: str) -> str:
    lines, ratios = [], []
    for workload, rows in results.items():
        runtime = _speed_over(rows, RUNTIMES)
        torch = _speed_over(rows, [system for system in rows if system.startswith(("eager", "compile"))])
        share = rows.get("magi", {}).get("share_of_limit")
        if runtime or torch:
            cells = [f"{each[0]:.2f} ({each[1]})" if each else "" for each in (runtime, torch)]
            lines.append([workload, *cells, f"{share:.2f}" if share else ""])
        ratios += [runtime[0]] if runtime else []
    if ratios:
        lines.append([f"geometric mean of {len(ratios)}", f"{statistics.geometric_mean(ratios):.2f}", "", ""])
    head = ["workload", "over the faster runtime", "over the best of eager and torch.compile", "share of the limit"]
    parts = [f"The speed of magi_compile on {cpu}:", markdown([head, *lines])] if lines else []
    parts += [f"{system} failed on {workload}: {cause}" for workload, system, cause in failures(results)]
    return "\n\n".join(parts)


if __name__ == "__main__":
    runs = [json.loads(Path(name).read_text()) for name in sys.argv[1:]]
    if len({run["cpu"] for run in runs}) != 1:
        sys.exit(f"{__doc__}\nGive at least one file, and only files from the same kind of CPU.")
    print(summary({name: rows for run in runs for name, rows in run["results"].items()}, runs[0]["cpu"]))
