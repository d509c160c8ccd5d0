"""Start-up, each call, device memory and a profile on a CUDA device, beside eager and torch.compile.

Each start is a process of its own, and has the GPU to itself, so that its kernels are tuned undisturbed. A cold one has
empty caches, and goes on to time and profile the steady calls. A warm one goes on to the first call of a new shape.
Every result is compared with eager's. The most valuable starts come first, and each figure is written as it comes.
"""

import argparse
import faulthandler
import json
import math
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import gpu_profile
import torch
from common import Results, cache_variables, table
from gpu_workloads import OUR_SETTINGS, TORCH_MODES, WORKLOADS, Case, Inputs, applies

from magi_compiler.demo.run import timed

Row = dict[str, Any]

SYSTEMS = ["eager", *OUR_SETTINGS, *TORCH_MODES]
STARTS = [  # "only" does the work of both the others, for a system that is not restarted
    ("eager", "only"),
    *(("magi", "cold"), ("magi", "warm"), ("compile", "cold"), ("magi-graphs", "cold"), ("compile-graphs", "cold")),
    *(("magi-offload", "cold"), ("magi-graphs", "warm"), ("compile", "warm"), ("compile-graphs", "warm")),
    *(("compile-autotune", "cold"), ("compile-autotune", "warm")),
]
_LEAST_SECONDS, _MOST_SECONDS = 15, 240  # for one start: with less it is skipped, and one must not use up all the time
_TIMING_SECONDS, _LEAST_CALLS = 1.5, 3
_MOST_ERROR = 0.1  # against eager in bfloat16, as a share of its norm


class Measurement:
    """One process's work on one workload. Eager's results are kept in `folder`, for the processes that follow."""

    def __init__(self, name: str, system: str, folder: Path, is_tiny: bool) -> None:
        self._system, self._folder, self._is_tiny = system, folder, is_tiny
        torch.manual_seed(0)
        with torch.device("cuda"):
            self._case: Case = WORKLOADS[name](is_tiny)
        if system == "magi-offload":
            self._case.model.cpu()
        torch.cuda.synchronize()

    def rows(self, state: str) -> Iterator[Row]:
        case, (usual, other) = self._case, self._case.shapes
        results, seconds = timed(lambda: (case.use(self._system), case.results(usual))[1])
        yield {"warm_s" if state == "warm" else "cold_s": seconds, **self._judged(results, 0)}
        del results
        yield self._report("warm_traces" if state == "warm" else "traces")
        if state != "warm":
            call_ms = self._steady_ms(usual)
            yield {"call_ms": call_ms, "peak_mb": torch.cuda.max_memory_reserved() / 2**20}  # with the graphs' pools
            yield self._judged(case.results(usual), 0)  # this call is a replay, where there are graphs
            yield self._report("traces")
            yield gpu_profile.summary(gpu_profile.events_of(lambda: case.run(usual)), call_ms)
        if state != "cold":
            results, seconds = timed(lambda: case.results(other))
            yield {"new_shape_s": seconds, **self._judged(results, 1)}
            yield {"new_shape_call_ms": self._steady_ms(other), **self._report("new_shape_traces")}

    def _steady_ms(self, inputs: Inputs) -> float:
        """It resets the peak of memory too."""
        for _ in range(2):  # these capture graphs, and move offloaded weights
            self._case.run(inputs)
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        times = [timed(lambda: self._case.run(inputs))[1]]
        while not self._is_tiny and (len(times) < _LEAST_CALLS or sum(times) < _TIMING_SECONDS):
            times.append(timed(lambda: self._case.run(inputs))[1])
        return statistics.median(times) * 1e3

    def _judged(self, results: list[torch.Tensor], shape: int) -> Row:
        """A wrong result is recorded, and its system is still timed."""
        found, file = [each.cpu().float() for each in results], self._folder / f"eager-{shape}.pt"
        if self._system == "eager":
            torch.save(found, file)
            return {}
        errors = [(each - wanted).norm() / wanted.norm() for each, wanted in zip(found, torch.load(file), strict=True)]
        error = float(torch.stack(errors).max())
        return {"error": error} if error <= _MOST_ERROR else {"failure": f"A result is off by {error:.2g} of its norm."}

    def _report(self, column: str) -> Row:
        if self._system not in OUR_SETTINGS:
            return {}
        from magi_compiler import explain

        report = explain(self._case.compiled_part())
        row = {column: float(report.traces), "breaks": float(len(report.breaks)), "notes": report.notes}
        if column == "traces" and self._system == "magi-graphs":
            row["replays"] = float(sum(each.replays for each in report.variants))
        if report.eager_calls or (column == "warm_traces" and report.traces):
            row["failure"] = (
                f"{report.eager_calls} calls ran eagerly, and {report.traces} were traced: {report.reasons}"
            )
        return row


def measure_here(name: str, system: str, state: str, folder: Path, given: argparse.Namespace) -> None:
    faulthandler.enable()
    if math.isfinite(given.seconds):
        faulthandler.dump_traceback_later(given.seconds, exit=True)  # which shows where it was
    if given.tiny and system == "compile-autotune":
        from torch._inductor import config

        config.test_configs.max_mm_configs = 1  # the stand-in interprets each candidate
    for row in filter(None, Measurement(name, system, folder, given.tiny).rows(state)):
        for path in filter(None, (folder / "rows", given.results)):
            append(path, {"workload": name, "system": system, "state": state, **row})


def append(path: Path, row: Row) -> None:
    with path.open("a") as file:
        print(json.dumps(row), file=file)


def measure_in_child(
    name: str, system: str, state: str, folder: Path, given: argparse.Namespace, seconds: float
) -> Row:
    """All that the child found, even if it did not get to its end."""
    command = [sys.executable, __file__, "--child", name, system, state, str(folder), "--seconds", str(seconds)]
    command += [*(["--tiny"] if given.tiny else []), *(["--results", str(given.results)] if given.results else [])]
    caches = folder / (system.partition("-")[0] if given.tiny else system)  # a rehearsal saves compiles by sharing them
    (temporary := caches / "tmp").mkdir(parents=True, exist_ok=True)
    (rows := folder / "rows").write_text("")
    environment = {**os.environ, **cache_variables(caches), "TMPDIR": str(temporary)}
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        child = subprocess.Popen(command, env=environment, stdout=output, stderr=output, start_new_session=True)
        try:
            with suppress(subprocess.TimeoutExpired):  # the child's own limit does not cover its imports
                child.wait(seconds + 5 if math.isfinite(seconds) else None)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)  # its compile workers would slow the next start
        found = {key: value for line in rows.read_text().splitlines() for key, value in json.loads(line).items()}
        if child.wait():
            output.seek(0)
            found["failure"] = f"The {state} start ended with the code {child.returncode}.\n{_ends(output.read())}"
            if given.results:
                append(given.results, {"workload": name, "system": system, "failure": found["failure"]})
    return {key: value for key, value in found.items() if key not in ("workload", "system", "state")}


def _ends(output: str) -> str:
    """An exception's cause comes last. In the dump at a time limit, the innermost frames come first."""
    _, marker, dump = output.rpartition("Timeout (")
    return "\n".join((marker + dump).splitlines()[:80]) if marker else output[-4000:]


def starts_for(name: str, given: argparse.Namespace) -> list[tuple[str, str]]:
    found = [(system, state) for system, state in STARTS if applies(system, name)]
    found = [(system, state) for system, state in found if system == "eager" or system in given.systems]
    if given.once:
        return [(system, "only") for system, state in found if state != "warm"]
    return [(system, state) for system, state in found if not (given.tiny and state == "warm" and system != "magi")]


def measure_all(given: argparse.Namespace) -> Results:
    results: Results = {name: {} for name in given.workloads}
    deadline = time.monotonic() + given.seconds
    for name in given.workloads:
        with tempfile.TemporaryDirectory() as folder:
            for system, state in starts_for(name, given):
                left, row = deadline - time.monotonic(), results[name].setdefault(system, {})
                needed = row if state == "warm" else results[name]["eager"]  # its caches, or eager's results
                if left < _LEAST_SECONDS or (system != "eager" and "cold_s" not in needed):
                    print(f"{name}, {system}, {state}: skipped, for lack of time or because an earlier start failed")
                    continue
                seconds = min(left - 5, _MOST_SECONDS) if math.isfinite(left) else left
                row.update(found := measure_in_child(name, system, state, Path(folder), given, seconds))
                show(f"{name}, {system}, {state}", found)
    return results


def show(title: str, row: Row) -> None:
    print(f"{title}: {', '.join(f'{key} {value:.4g}' for key, value in row.items() if isinstance(value, float))}")
    profile = gpu_profile.text(row) if "kernels" in row else row.get("profile")
    for line in filter(None, (profile, *row.get("notes", ()), row.get("failure"))):
        print(line)
    sys.stdout.flush()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=SYSTEMS, help="eager always runs")
    parser.add_argument("--once", action="store_true", help="one start for each system, which gives all but warm_s")
    parser.add_argument("--seconds", type=float, default=math.inf, help="what does not fit into these is skipped")
    parser.add_argument("--tiny", action="store_true", help="a rehearsal, in which only magi is restarted")
    parser.add_argument("--results", type=Path, help="a file to which each result is added, as a line of JSON")
    parser.add_argument("--child", nargs=4, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.child:
        measure_here(*given.child[:3], Path(given.child[3]), given)
        return 0
    print(table(results := measure_all(given)))
    rows = (row for systems in results.values() for system, row in systems.items() if system not in TORCH_MODES)
    return int(any("failure" in row for row in rows))


if __name__ == "__main__":
    sys.exit(main())
