"""Cold start, warm start, steady call and peak memory of each workload, on this package and its peers.

Each start is a new process. Cold has every cache empty, TMPDIR included; warm is the next process. Steady calls of all
the systems take turns in one more process. Every output is checked against eager's. Run nothing beside it.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from common import cache_variables, table, write_json

WORKLOADS = ["dit", "smol", "minilm", "vit", "thin", "tiny"]
SYSTEMS = ["eager", "compile", "compile-blocks", "compile-frozen", "onnxruntime", "magi", "magi-frozen"]
GPU_SYSTEMS = ["compile-graphs", "magi-graphs"]


def measure(folder: Path, *arguments: str) -> dict[str, Any]:
    folder.mkdir(exist_ok=True)
    environment = {**os.environ, **cache_variables(folder), "TMPDIR": str(folder)}
    command = [sys.executable, str(Path(__file__).with_name("measure.py")), *arguments]
    child = subprocess.run(command, env=environment, capture_output=True, text=True)
    if child.returncode != 0:
        raise SystemExit(f"{' '.join(arguments)} failed:\n{child.stderr[-3000:]}")
    return json.loads(child.stdout.splitlines()[-1])


def benchmark(workload: str, systems: list[str], parts: list[str]) -> dict[str, dict[str, Any]]:
    rows: dict[str, dict[str, Any]] = {system: {} for system in systems}
    if ":" in workload:  # ONNX Runtime has no bfloat16 products on the CPU
        systems = [system for system in systems if system != "onnxruntime"]
    with tempfile.TemporaryDirectory() as scratch:
        shared = Path(scratch, "steady")
        for system in (each for each in systems if "start" in parts and each != "onnxruntime"):
            folder = Path(scratch, system)
            for state in ("cold", "warm"):
                print(f"{workload}: {system}, {state}", file=sys.stderr)
                if found := measure(folder, "start", workload, system):
                    rows[system].update(
                        {f"{state}_s": found.pop("seconds"), f"{state}_mb": found.pop("peak_mb"), state: found}
                    )
            shutil.copytree(folder, shared, dirs_exist_ok=True)
        if "steady" in parts:
            print(f"{workload}: steady", file=sys.stderr)
            for system, found in measure(shared, "steady", workload, *systems).items():
                rows.setdefault(system, {}).update(found)
    return {system: row for system, row in rows.items() if row}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    known = [name + suffix for suffix in ("", ":bfloat16") for name in (*WORKLOADS, "dit240")]
    parser.add_argument(
        "--workloads", nargs="+", default=WORKLOADS, choices=known, metavar="NAME", help=" ".join(known)
    )
    parser.add_argument("--systems", nargs="+", default=SYSTEMS, choices=[*SYSTEMS, *GPU_SYSTEMS])
    parser.add_argument("--parts", nargs="+", default=["start", "steady"], choices=["start", "steady"])
    parser.add_argument("--json", type=Path, default=Path("benchmark.json"), help="where to write the results")
    arguments = parser.parse_args()
    results = {}
    for workload in arguments.workloads:
        results[workload] = benchmark(workload, arguments.systems, arguments.parts)
        write_json(results, arguments.json)
    print(table(results))
    print(f"\nThe same as JSON: {arguments.json}")


if __name__ == "__main__":
    main()
