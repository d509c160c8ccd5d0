"""Our speed over the peers', from the results of one or more runs: python benchmarks/summary.py JSON...

Each ratio is taken within one run. Of several runs, it is the median, with the least and the most.
"""

import json
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from common import Results, markdown, table

RUNTIMES = ["onnxruntime", "openvino"]
_PEERS = [*RUNTIMES, "zentorch", "compile-frozen"]  # each keeps a packed copy of the weights
_OVER_PEER = "over the fastest peer"
Rows = dict[str, dict[str, Any]]
Ratio = tuple[float, str]  # with the peer's name, if there was a choice


def _speed_over(rows: Rows, peers: Iterable[str], column: str = "steady_ms") -> Ratio | None:
    """How many times as fast as the fastest of `peers` we are, and which that is."""
    times = {system: row[column] for system, row in rows.items() if column in row}
    fastest = min((peer for peer in peers if peer in times), key=times.get, default=None)
    return (times[fastest] / times["magi"], fastest) if fastest and "magi" in times else None


def _ratios(rows: Rows) -> dict[str, Ratio]:
    share = rows.get("magi", {}).get("share_of_limit")
    torchs = [system for system in rows if system.startswith(("eager", "compile"))]
    found = {
        _OVER_PEER: _speed_over(rows, _PEERS),
        "over the best of eager and torch.compile": _speed_over(rows, torchs),
        "share of the limit": share and (share, ""),
        "cold start": _speed_over(rows, ["compile"], "cold_s"),
        "warm start": _speed_over(rows, ["compile"], "warm_s"),
    }
    return {name: ratio for name, ratio in found.items() if ratio}


def _cell(ratios: Sequence[Ratio]) -> str:
    values, peers = [value for value, _ in ratios], sorted({peer for _, peer in ratios if peer})
    details = [f"{min(values):.2f} to {max(values):.2f}"] if len(values) > 1 else []
    text = ", ".join([*details, *peers])
    return f"{statistics.median(values):.2f}" + (f" ({text})" if text else "") if values else ""


def failures(results: Results) -> list[tuple[str, str, str]]:
    rows = [(workload, system, row) for workload, systems in results.items() for system, row in systems.items()]
    return [(workload, system, row["failure"]) for workload, system, row in rows if "failure" in row]


def summary(runs: Sequence[Results], cpu: str) -> str:
    found: dict[str, dict[str, list[Ratio]]] = defaultdict(lambda: defaultdict(list))  # by workload and column
    for workload, rows in (item for results in runs for item in results.items()):
        for column, ratio in _ratios(rows).items():
            found[workload][column].append(ratio)
    columns = list(dict.fromkeys(column for each in found.values() for column in each))
    if series := [each[_OVER_PEER] for each in found.values() if _OVER_PEER in each]:
        means = [statistics.geometric_mean(value for value, _ in run) for run in zip(*series, strict=False)]
        found[f"geometric mean of {len(series)}"][_OVER_PEER] = [(mean, "") for mean in means]
    lines = [[workload, *(_cell(each[column]) for column in columns)] for workload, each in found.items()]
    parts = [f"The speed of magi_compile on {cpu}:", markdown([["workload", *columns], *lines])] if lines else []
    failed = (each for results in runs for each in failures(results))
    return "\n\n".join([*parts, *(f"{system} failed on {workload}: {cause}" for workload, system, cause in failed)])


def medians(runs: Sequence[Results]) -> Results:
    values: Any = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for workload, rows in (item for results in runs for item in results.items()):
        for system, row in rows.items():
            for column in (name for name, value in row.items() if isinstance(value, float)):
                values[workload][system][column].append(row[column])
    return {
        workload: {
            system: {name: statistics.median(each) for name, each in row.items()} for system, row in rows.items()
        }
        for workload, rows in values.items()
    }


if __name__ == "__main__":
    files = [json.loads(Path(name).read_text()) for name in sys.argv[1:]]
    if len({each["cpu"] for each in files}) != 1:
        sys.exit(f"{__doc__}\nGive at least one file, and only files from the same kind of CPU.")
    runs = [each["results"] for each in files]
    print(table(medians(runs)), summary(runs, files[0]["cpu"]), sep="\n\n")
