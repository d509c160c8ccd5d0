"""Start-up, each call, device memory and a profile on a CUDA device, beside eager and torch.compile.

Each start is a process of its own. A cold one has empty caches, and goes on to time and profile the steady calls. A
warm one goes on to the first call of a new shape. Every result is compared with eager's. The most valuable starts come
first, and each figure is written as it comes.

With `--together`, several starts compile at once, and all others are stopped while one times its steady calls. That
fits into a short lease, but the starts share the host's cores, and autotune beside each other's first calls.

| Figure | Meaning |
|---|---|
| cold_s, warm_s | From handing the model to the compiler to its first result, with empty and with full caches |
| call_ms, peak_mb | The median of the steady calls, and the most memory that torch reserved during them |
| idle_percent | The share of a call in which the GPU runs nothing |
| kernels, attention | The ten costliest kernels with their milliseconds and launches, and those for attention |
| new_shape_s, new_shape_call_ms | The first call with other sizes, and the steady ones |
| error | The norm of the difference from eager's result, over the norm of that result. Above 0.1 it is a failure |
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
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import Any

import gpu_profile
import gpu_turns
import torch
from common import Results, cache_variables, table
from gpu_workloads import GIGABYTES, OUR_SETTINGS, TORCH_MODES, WORKLOADS, Case, Inputs, applies

from magi_compiler.demo.run import timed

Row = dict[str, Any]

SYSTEMS = ["eager", *OUR_SETTINGS, *TORCH_MODES]
STARTS = [  # "only" does the work of both the others, for a system that is not restarted
    ("eager", "only"),
    *(("magi", "cold"), ("magi", "warm"), ("compile", "cold"), ("magi-graphs", "cold"), ("compile-graphs", "cold")),
    *(("magi-offload", "cold"), ("magi-graphs", "warm"), ("compile", "warm"), ("compile-graphs", "warm")),
    *(("compile-autotune", "cold"), ("compile-autotune", "warm")),
]
_LEAST_SECONDS = 15  # with less time left, a start is skipped
_TIMING_SECONDS, _LEAST_CALLS = 1.0, 3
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
        torch.cuda.empty_cache()

    def rows(self, state: str) -> Iterator[Row]:
        case, (usual, other) = self._case, self._case.shapes
        results, seconds = _timed_while_running(lambda: (case.use(self._system), case.results(usual))[1])
        yield {"warm_s" if state == "warm" else "cold_s": seconds, **self._judged(results, 0)}
        del results
        yield self._report("warm_traces" if state == "warm" else "traces")
        if state != "warm":
            times = self._steady_ms(usual)
            call_ms, peak = statistics.median(times), torch.cuda.max_memory_reserved()  # with the graphs' pools
            yield {"call_ms": call_ms, "spread_ms": max(times) - min(times), "peak_mb": peak / 2**20}
            yield self._judged(case.results(usual), 0)  # this call is a replay, where there are graphs
            yield self._report("traces")
            yield gpu_profile.summary(gpu_profile.events_of(lambda: case.run(usual)), call_ms)
        if state != "cold":
            torch.cuda.empty_cache()
            results, seconds = _timed_while_running(lambda: case.results(other))
            yield {"new_shape_s": seconds, **self._judged(results, 1)}
            if self._system != "eager":
                call_ms = statistics.median(self._steady_ms(other))
                yield {"new_shape_call_ms": call_ms, **self._report("new_shape_traces")}

    def _steady_ms(self, inputs: Inputs) -> list[float]:
        """The times of the steady calls. The peak of memory is reset before them."""
        for _ in range(3):  # these capture graphs, and move offloaded weights
            self._case.run(inputs)
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        self._case.run(inputs)  # this one asks the driver for the memory
        torch.cuda.synchronize()
        with gpu_turns.alone():
            times = [timed(lambda: self._case.run(inputs))[1]]
            while not self._is_tiny and (len(times) < _LEAST_CALLS or sum(times) < _TIMING_SECONDS):
                times.append(timed(lambda: self._case.run(inputs))[1])
        return [each * 1e3 for each in times]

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


def _timed_while_running(call: Callable[[], Any]) -> tuple[Any, float]:
    stopped = gpu_turns.seconds_stopped()
    results, seconds = timed(call)
    seconds -= gpu_turns.seconds_stopped() - stopped
    torch.cuda.empty_cache()
    return results, seconds


def measure_here(name: str, system: str, state: str, folder: Path, given: argparse.Namespace) -> None:
    faulthandler.enable()
    if math.isfinite(given.seconds):
        faulthandler.dump_traceback_later(given.seconds, exit=True)  # which shows where it was
    if given.tiny and system == "compile-autotune":
        from torch._inductor import config

        config.test_configs.max_mm_configs = 1  # the stand-in interprets each candidate
    for row in filter(None, Measurement(name, system, folder, given.tiny).rows(state)):
        for path in filter(None, (folder / f"{system}.rows", given.results)):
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
    (rows := folder / f"{system}.rows").write_text("")
    environment = {**os.environ, **cache_variables(caches), "TMPDIR": str(temporary)}
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        child = subprocess.Popen(command, env=environment, stdout=output, stderr=output, start_new_session=True)
        gpu_turns.join(child.pid)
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


def measure_all(given: argparse.Namespace, root: Path) -> Results:
    """Make the starts in order. One waits for the start that it needs, for its turn and for the GPU's memory."""
    results: Results = {name: {} for name in given.workloads}
    deadline = time.monotonic() + given.seconds
    waiting = [(name, *start) for name in given.workloads for start in starts_for(name, given)]
    if given.together > 1:
        waiting.sort(key=lambda start: [system for system, _ in STARTS].index(start[1]) + 1.5 * (start[2] == "warm"))
    running: dict[Future[None], tuple[str, str]] = {}

    def measure(name: str, system: str, state: str) -> None:
        left, row = deadline - time.monotonic(), results[name].setdefault(system, {})
        needed = row if state == "warm" else results[name]["eager"]  # its caches, or eager's results
        if left < _LEAST_SECONDS or (system != "eager" and "cold_s" not in needed):
            print(f"{name}, {system}, {state}: skipped, for lack of time or because an earlier start failed")
        else:
            row.update(found := measure_in_child(name, system, state, root / name, given, left - 5))
            show(f"{name}, {system}, {state}", found)

    def may_start(name: str, system: str, state: str) -> bool:
        unfinished = [*running.values(), *(each[:2] for each in waiting[: waiting.index((name, system, state))])]
        needed = GIGABYTES[name] + sum(GIGABYTES[each] for each, _ in running.values())
        has_room = not running or (len(running) < given.together and needed <= given.gigabytes)
        return has_room and (name, "eager") not in unfinished and (name, system) not in unfinished

    with ThreadPoolExecutor(given.together) as pool:
        while waiting or running:
            if start := next((each for each in waiting if may_start(*each)), None):
                running[pool.submit(measure, *start)] = start[:2]
                waiting.remove(start)
                continue
            for done in wait(running, return_when=FIRST_COMPLETED).done:
                del running[done]
                done.result()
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
    parser.add_argument("--together", type=int, default=1, help="the most starts that run at once")
    parser.add_argument("--gigabytes", type=float, default=76, help="of the GPU's memory that they may take")
    parser.add_argument("--tiny", action="store_true", help="a rehearsal, in which only magi is restarted")
    parser.add_argument("--results", type=Path, help="a file to which each result is added, as a line of JSON")
    parser.add_argument("--child", nargs=4, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.child:
        measure_here(*given.child[:3], Path(given.child[3]), given)
        return 0
    with tempfile.TemporaryDirectory() as root:
        if given.together > 1:
            os.environ.setdefault(gpu_turns.VARIABLE, root)
        print(table(results := measure_all(given, Path(root))))
    rows = (row for systems in results.values() for system, row in systems.items() if system not in TORCH_MODES)
    return int(any("failure" in row for row in rows))


if __name__ == "__main__":
    sys.exit(main())
