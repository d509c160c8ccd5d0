"""What the benchmarks share: their arguments, empty caches, and the table and JSON of their results."""

import argparse
import json
import os
import platform
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

Results = dict[str, dict[str, dict[str, Any]]]  # by workload, system and column


def arguments(summary: str, names: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=summary, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(names)} (default: all)")
    parser.add_argument("--json", type=Path, help="where to write the results")
    given = parser.parse_args()
    if unknown := set(given.names) - set(names):
        parser.error(f"there is no workload {min(unknown)}")
    given.names = given.names or names
    return given


def cache_variables(folder: Path) -> dict[str, str]:
    places = {
        "TORCHINDUCTOR_CACHE_DIR": "inductor",
        "TRITON_CACHE_DIR": "triton",
        "MAGI_COMPILE_CACHE_ROOT_DIR": "magi",
    }
    return {name: str(folder / place) for name, place in places.items()}


@contextmanager
def private_caches() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(cache_variables(Path(folder)))
        yield


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def cpu_name() -> str:
    """The processor's model, and its widest vector instructions. A virtual machine may give only a family's name."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    fields = {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
    flags = fields.get("flags", "").split()
    widest = [name for flag, name in (("avx512f", "AVX-512"), ("avx2", "AVX2")) if flag in flags][:1]
    family = [f"family {fields['cpu family']}, model {fields['model']}"] if "cpu family" in fields else []
    return ", ".join([fields.get("model name") or platform.machine(), *family, *widest])


def write_json(results: Results, path: Path | None) -> None:
    if path is not None:
        setting = {"torch": version("torch"), "python": platform.python_version(), "cores": os.cpu_count()}
        path.write_text(json.dumps({"cpu": cpu_name(), **setting, "results": results}, indent=1))


def table(results: Results) -> str:
    def cell(value: float | None) -> str:
        return "" if value is None else f"{value:.0f}" if value >= 100 else f"{value:.3g}"

    rows = [(workload, system, row) for workload, systems in results.items() for system, row in systems.items()]
    columns = list(dict.fromkeys(name for *_, row in rows for name, value in row.items() if isinstance(value, float)))
    lines = [["workload", "system", *(name.replace("_", " ") for name in columns)]]
    lines += [[workload, system, *(cell(row.get(column)) for column in columns)] for workload, system, row in rows]
    return markdown(lines)


def markdown(lines: list[list[str]]) -> str:
    """A table whose first line is its head."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines = [lines[0], ["-" * width for width in widths], *lines[1:]]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def finish(results: Results, path: Path | None) -> None:
    write_json(results, path)
    print(table(results))
