"""Cold start, warm start, steady call and peak memory of each workload, on this package and its peers.

Each start is a new process. Cold has every cache empty, TMPDIR included; warm is the next process. A second variant is
the first call at size 1, made in the cold process. Steady calls of all the systems take turns in one more process.
Every output is checked against eager's. Run nothing beside it.

The systems that compile ahead of time (aoti, aot-compile and, from torch 2.15, precompile) run only if they are named,
and have only starts: cold compiles and saves, and warm loads.

A system that fails is recorded, and the run goes on. The exit status is 1 if this package failed.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from common import cache_variables, cpu_name, table, write_json
from summary import RUNTIMES, failures, summary

SMALL = ["dit", "smol", "minilm", "vit", "thin", "tiny"]
SERVING = ["dit-1k", "smol-512", "minilm-batch", "vit-batch", "resnet", "vae", "decode"]
SERVING += ["rerank", "depthwise", "windows", "speech", "experts", "unet"]
UNTUNED = ["convnext", "efficientnet", "regnet", "mobilevit", "segformer", "dinov2", "deberta", "modernbert"]
UNTUNED += ["t5-encoder", "wav2vec2"]
COMPILE_MODES = ["compile", "compile-autotune", "compile-blocks", "compile-frozen"]
SYSTEMS = ["eager", *COMPILE_MODES, *RUNTIMES, "magi", "magi-frozen", "zentorch"]
GPU_SYSTEMS = ["compile-graphs", "magi-graphs"]
AHEAD_OF_TIME = ["aoti", "aot-compile", "precompile"]
Rows = dict[str, dict[str, Any]]


def measure(caches: Path, our_cache: Path, part: str, workload: str, *arguments: str) -> dict[str, Any]:
    """What `measure.py` prints, or else a failure."""
    caches.mkdir(parents=True, exist_ok=True)
    environment = {
        **os.environ,
        **cache_variables(caches),
        "MAGI_COMPILE_CACHE_ROOT_DIR": str(our_cache),
        "TMPDIR": str(caches),
        "TORCH_COMPILE_CACHE_KEY_TAG": workload,  # or dit-1k would be given the code that was planned for dit's sizes
    }
    command = [sys.executable, str(Path(__file__).with_name("measure.py")), part, workload, *arguments]
    child = subprocess.run(command, env=environment, capture_output=True, text=True)
    if child.returncode == 0:
        return json.loads(child.stdout.splitlines()[-1])
    print(child.stderr[-3000:], file=sys.stderr)
    last_line = child.stderr.strip().rpartition("\n")[2]
    return {"failure": f"The part {part} ended with status {child.returncode}. {last_line[:300]}"}


def progress(text: str) -> None:
    print(time.strftime("%H:%M:%S"), text, file=sys.stderr)


def starts(workload: str, system: str, folder: Path, with_variant: bool) -> dict[str, Any]:
    row: dict[str, Any] = {}
    for state in ("cold", "warm"):
        progress(f"{workload}: {system}, {state}")
        also = ["variant"] if with_variant and state == "cold" else []
        found = measure(folder, folder / "magi", "start", workload, system, str(folder / "saved"), *also)
        if "seconds" not in found:
            return row | found
        row |= {f"{state}_s": found.pop("seconds"), f"{state}_mb": found.pop("peak_mb"), state: found}
        if "variant_s" in found:
            row["variant_s"] = found.pop("variant_s")
    return row


def benchmark(workload: str, options: argparse.Namespace, scratch: Path) -> Rows:
    rows: Rows = {system: {} for system in options.systems}
    kept = options.keep or scratch / "kept"
    our_cache = kept / "magi"
    exports = str(kept / "exports" / workload)
    for system in (each for each in options.systems if "start" in options.parts and each not in RUNTIMES):
        rows[system] |= starts(workload, system, scratch / system, "variant" in options.parts)
        for name, target in (("inductor", kept / "inductor"), ("triton", kept / "triton"), ("magi", our_cache)):
            if (scratch / system / name).exists():
                shutil.copytree(scratch / system / name, target, dirs_exist_ok=True)
    systems = [each for each in options.systems if each not in AHEAD_OF_TIME]
    for system in (each for each in systems if "prepare" in options.parts):
        progress(f"{workload}: {system}, prepare")
        rows[system] |= measure(kept, our_cache, "prepare", workload, system, exports)
        shutil.rmtree(our_cache / "tuning", ignore_errors=True)  # a busy machine may have chosen the wrong kernels
    for system in (each for each in systems if "memory" in options.parts and each not in RUNTIMES):
        progress(f"{workload}: {system}, memory")
        rows[system] |= measure(kept, our_cache, "memory", workload, system)
    if "steady" in options.parts and systems:
        progress(f"{workload}: steady")
        found = measure(kept, our_cache, "steady", workload, exports, str(options.turns), *systems)
        for system, row in (dict.fromkeys(systems, found) if "failure" in found else found).items():
            rows.setdefault(system, {}).update(row)
    return {system: row for system, row in rows.items() if row}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    names = [*SMALL, *SERVING, *UNTUNED, "dit1", "dit240"]
    parser.add_argument(
        "--workloads",
        nargs="+",
        default=[*SMALL, *SERVING],
        choices=[name + suffix for suffix in ("", ":bfloat16") for name in names],
        metavar="NAME",
        help=f"any of {', '.join(names)}, each also as NAME:bfloat16 (default: those up to unet, in float32)",
    )
    parser.add_argument("--systems", nargs="+", default=SYSTEMS, choices=[*SYSTEMS, *AHEAD_OF_TIME, *GPU_SYSTEMS])
    parser.add_argument(
        "--parts",
        nargs="+",
        default=["start", "steady"],
        choices=["start", "variant", "prepare", "memory", "steady"],
        help="variant adds a second variant to each cold start; prepare only fills the folder of --keep, so it may run "
        "on a busy machine; memory is the peak of a call, after a start or prepare (default: start steady)",
    )
    parser.add_argument(
        "--keep",
        type=lambda text: Path(text).resolve(),
        metavar="FOLDER",
        help="keep the peers' exports and all compile caches here for the steady calls of later runs; "
        "empty it when a workload or a peer's version changes",
    )
    parser.add_argument("--turns", type=int, default=5, help="the least number of steady calls of each system")
    parser.add_argument("--json", type=Path, default=Path("benchmark.json"), help="where to write the results")
    options = parser.parse_args()
    if "prepare" in options.parts and options.keep is None:
        parser.error("--parts prepare needs a folder to fill: add --keep FOLDER")
    if "variant" in options.parts and "start" not in options.parts:
        parser.error("a second variant follows a cold start: give --parts start variant")
    if options.turns < 1:
        parser.error("--turns must be at least 1")
    return options


def main() -> None:
    options, results = parse_options(), {}
    for workload in options.workloads:
        with tempfile.TemporaryDirectory() as scratch:
            rows = benchmark(workload, options, Path(scratch))
        if rows:
            results[workload] = rows
            write_json(results, options.json)
            print(table({workload: rows}), end="\n\n", flush=True)
    if results:
        print(f"The same as JSON: {options.json}\n\n{summary([results], cpu_name())}")
    if any(system.startswith("magi") for _, system, _ in failures(results)):
        sys.exit(1)


if __name__ == "__main__":
    main()
