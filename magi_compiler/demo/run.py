"""`magi-compiler demo`, which times a cold start, a warm start in a child process, and steady calls against eager."""

import copy
import json
import logging
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from magi_compiler.demo import workloads
from magi_compiler.demo.workloads import Workload
from magi_compiler.errors import MagiError

_TOLERANCE = 1e-3  # of the largest value in eager's output


def run_demo(name: str | None) -> None:
    if not sys.stderr.isatty():
        logging.basicConfig(format="  %(message)s")
        logging.getLogger("magi_compiler").setLevel(logging.INFO)
    workload = _load(name)
    eager = copy.deepcopy(workload.model)
    device = next(iter(workload.inputs.values())).device
    print(
        f"Compiling {name or 'a diffusion transformer of 24 blocks'} on {device}, with an empty cache ...", flush=True
    )
    with tempfile.TemporaryDirectory(prefix="magi-demo-") as cache, torch.no_grad():
        cold = _first_result(workload, cache)
        print(
            f"Its {cold['pieces']} pieces took {cold['piece_compiles']} compiles. Restarting in a new process ...",
            flush=True,
        )
        warm = _restart(name, cache)
        steady = interleaved_medians({"eager": lambda: workload.run(eager), "magi": workload.run}, seconds=4)
    print(f"\n  cold start   {cold['first']:8.2f} s")
    print(f"  warm start   {warm['first']:8.2f} s    ({warm['traces']} traces, {warm['piece_compiles']} compiles)")
    speed = f"eager {steady['eager'] * 1e3:.2f} ms, {steady['eager'] / steady['magi']:.2f}x"
    print(f"  steady call  {steady['magi'] * 1e3:8.2f} ms   ({speed})")
    print(f"\nBoth processes match eager: the largest relative difference is {max(cold['error'], warm['error']):.1e}.")


def _load(name: str | None) -> Workload:
    workload = workloads.diffusion_transformer() if name is None else workloads.pretrained(name)
    return workload.to("cuda" if torch.cuda.is_available() else "cpu")


def timed(call: Callable[[], Any]) -> tuple[Any, float]:
    started = time.perf_counter()
    result = call()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return result, time.perf_counter() - started


def interleaved_medians(calls: Mapping[str, Callable[[], Any]], seconds: float) -> dict[str, float]:
    """The median time of each call. Calls are interleaved to share the noise, and quick ones are timed in batches."""
    batch = max(1, int(0.002 / min(min(timed(call)[1] for _ in range(3)) for call in calls.values())))
    samples: dict[str, list[float]] = {name: [] for name in calls}
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline or min(map(len, samples.values())) < 7:
        for name, call in calls.items():
            samples[name].append(timed(lambda: [call() is None for _ in range(batch)])[1] / batch)  # noqa: B023
    return {name: statistics.median(times) for name, times in samples.items()}


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float((actual.double() - expected.double()).abs().max() / expected.double().abs().max())


def _first_result(workload: Workload, cache: str) -> dict[str, Any]:
    def start() -> torch.Tensor:
        return workload.run(workload.magi_compile(config_patch=lambda config: setattr(config, "cache_root_dir", cache)))

    output, seconds = timed(start)
    from magi_compiler.report import explain

    error = relative_error(output, workload.run(workload.model.forward.original))
    if not error <= _TOLERANCE:
        raise MagiError(f"The compiled model differs from eager by {error:.1e}. Please report this.")
    return {**explain(workload.model).to_dict(), "first": seconds, "error": error}


def _restart(name: str | None, cache: str) -> dict[str, Any]:
    child = subprocess.run(
        [sys.executable, "-m", __name__, cache, *([name] if name else [])], stdout=subprocess.PIPE, text=True
    )
    if child.returncode != 0:
        raise MagiError("The restart failed, with the error shown above.")
    return json.loads(child.stdout.splitlines()[-1])  # type: ignore[no-any-return]


if __name__ == "__main__":
    with torch.no_grad():
        print(json.dumps(_first_result(_load(sys.argv[2] if len(sys.argv) > 2 else None), sys.argv[1])))
