"""One measurement, in a process of its own. `run.py` starts it and reads the last line, which is JSON."""

import contextlib
import ctypes
import functools
import gc
import json
import resource
import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import limits
import torch
from ahead_of_time import RIVALS
from common import describe
from decoding import Decoding
from reference import reference_for
from runtimes import RUNTIMES, converted
from systems import DEVICE, SYSTEMS, load, with_size_one
from turns import take_turns

from magi_compiler.demo.run import timed
from magi_compiler.demo.workloads import Workload

Row = dict[str, Any]


def start(workload_name: str, system: str, saved: str, *also: str) -> Row:
    """The time to the first result: importing the compiler, registering ops, decorating and calling.

    A system that compiles ahead of time keeps its files in `saved`. With "variant" in `also`, a second case follows.
    """
    workload = load(workload_name)

    def first() -> Any:
        model = RIVALS[system].start(workload, Path(saved)) if system in RIVALS else SYSTEMS[system](workload)
        return None if model is None else (model, workload.run(model))

    made, seconds = timed(first)
    if made is None:
        return {}
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    found = {"seconds": seconds, "peak_mb": peak, "error": reference_for(load(workload_name)).check(made[1])}
    if system.startswith("magi"):
        report = _report(made[0])
        found.update(traces=report.traces, piece_compiles=report.piece_compiles, stages=dict(report.seconds))
    if "variant" in also and system not in RIVALS and (other := with_size_one(workload)) is not None:
        output, found["variant_s"] = timed(lambda: other.run(made[0]))
        reference_for(with_size_one(load(workload_name))).check(output)
        if system.startswith("magi"):
            _report(made[0])
    return found


def _report(model: Any) -> Any:
    from magi_compiler import explain

    report = explain(model)
    if report.eager_calls:
        raise RuntimeError(f"{report.eager_calls} calls ran eagerly.")
    return report


def prepare(workload_name: str, system: str, exports: str) -> Row:
    """Exports or compiles, and times nothing."""
    workload = load(workload_name)
    if system not in RUNTIMES:
        if (model := SYSTEMS[system](workload)) is not None:
            workload.run(model)
    elif RUNTIMES[system].applies_to(workload):
        for route in RUNTIMES[system].routes:
            with contextlib.suppress(Exception):  # another route may work, and the steady part records each failure
                converted(workload, Path(exports), route)
    return {}


def memory(workload_name: str, system: str) -> Row:
    """How far three calls raise the process's resident memory, on Linux. That includes loading the compiled code."""

    def megabytes(field: str) -> float:
        return int(Path("/proc/self/status").read_text().split(field)[1].split()[0]) / 2**10

    workload = load(workload_name)
    for weight in workload.model.parameters():
        weight.sum()  # which pages in a checkpoint that is mapped
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, model = megabytes("VmRSS:"), SYSTEMS[system](workload)
    for _ in range(3):
        workload.run(model)
    return {"call_mb": megabytes("VmHWM:") - before}


@dataclass
class Entrant:
    """A system that is ready to be timed, on its own copy of the workload."""

    workload: Workload
    model: Any
    details: Row

    def call(self) -> Callable[[], Any]:
        if isinstance(self.workload, Decoding):
            return functools.partial(self.workload.run, self.model)
        return functools.partial(self.model, **self.workload.inputs)


def _entrant(workload: Workload, system: str, exports: Path, check: Callable[[torch.Tensor], float]) -> Entrant | None:
    model, details = None, {}
    if system not in RUNTIMES:
        model = SYSTEMS[system](workload)
    elif RUNTIMES[system].applies_to(workload):
        model, details["routes"] = RUNTIMES[system].fastest(workload, exports, check)
    if model is None:
        return None
    details["error"] = check(workload.run(model))
    if system.startswith("magi"):
        _report(model)
    return Entrant(workload, model, details)


def _median_ms(seconds: list[float]) -> float:
    return statistics.median(seconds) * 1e3


def _time_calls(entrants: dict[str, Entrant], turns: int, flops: int) -> dict[str, Row]:
    """The limit is the time that the workload's FLOPs would take at the measured rate of multiply-adds."""
    calls = {system: entrant.call() for system, entrant in entrants.items()}
    if flops:
        calls["limit"], limit_flops = limits.multiply_adds()
    samples = take_turns(calls, turns)
    if flops:
        samples["limit"] = [seconds * flops / limit_flops for seconds in samples["limit"]]
    rows = {system: {"steady_ms": _median_ms(times), "turns_s": times} for system, times in samples.items()}
    for row in rows.values() if flops else ():
        row["share_of_limit"] = rows["limit"]["steady_ms"] / row["steady_ms"]
        row["GFLOP/s"] = flops / row["steady_ms"] / 1e6
    return rows


def _time_decoding(entrants: dict[str, Entrant], turns: int, model: torch.nn.Module) -> dict[str, Row]:
    """The limit is one read of the weights for each token."""
    calls = {system: entrant.call() for system, entrant in entrants.items()}
    if DEVICE == "cpu":
        read, size = limits.one_read(model.parameters())
        calls["limit"] = lambda: [read() for _ in range(8)]
    samples, rows = take_turns(calls, turns), {}
    for system, entrant in entrants.items():
        clocks = entrant.workload.clocks[-len(samples[system]) :]
        rows[system] = {
            "steady_ms": _median_ms(samples[system]),
            "first_token_ms": _median_ms([clock[1] - clock[0] for clock in clocks]),
            "tokens_per_s": 1 / statistics.median(clock.seconds_per_token() for clock in clocks),
            "turns_s": samples[system],
        }
    if "limit" in samples:
        reads_per_second = 8 / statistics.median(samples["limit"])
        rows["limit"] = {"tokens_per_s": reads_per_second, "GB/s": size * reads_per_second / 1e9}
        for row in rows.values():
            row["share_of_limit"] = row["tokens_per_s"] / reads_per_second
    return rows


def steady(workload_name: str, exports: str, turns: str, *systems: str) -> dict[str, Row]:
    """Every system's calls, in turns. A system that fails or gives a wrong answer is recorded and left out."""
    workload = load(workload_name)
    reference, entrants, failures = reference_for(workload), {}, {}
    for system in systems:
        try:
            if entrant := _entrant(load(workload_name), system, Path(exports), reference.check):
                entrants[system] = entrant
        except Exception as error:
            failures[system] = {"failure": describe(error)}
    if isinstance(workload, Decoding):
        rows = _time_decoding(entrants, int(turns), workload.model)
    else:
        has_limit = DEVICE == "cpu" and ":" not in workload_name  # the measured rate is that of float32
        rows = _time_calls(entrants, int(turns), reference.flops if has_limit else 0)
    for system, entrant in entrants.items():
        rows[system]["steady"] = entrant.details
    return rows | failures


if __name__ == "__main__":
    with torch.no_grad():
        part = {"start": start, "prepare": prepare, "memory": memory, "steady": steady}[sys.argv[1]]
        print(json.dumps(part(*sys.argv[2:])))
