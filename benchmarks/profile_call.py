"""Where a steady call's time goes, by library and by function: python benchmarks/profile_call.py WORKLOAD...

It needs Linux's `perf`, since native code is hidden from Python's profilers. Only the calling thread is sampled, so the
shares are of the call's duration. The operating system's share is missing unless `perf` may sample its kernel.
"""

import collections
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from common import private_caches
from systems import load

SECONDS, FUNCTIONS_SHOWN = 3, 12
KINDS = {  # by how the name of a library starts
    "magi-fused-": "fused kernels",
    ("libtorch_cpu", "libmkl", "libopenblas"): "torch's kernels and dispatcher",
    ("libgomp", "libomp", "libiomp"): "waiting for other threads",
    ("python", "libpython", "libtorch_python"): "Python",
    ("_native", "_runner"): "native guards and glue",
    ("libc.", "libc-", "libc10", "libstdc++", "ld-"): "allocating and copying",
    "[kernel": "the operating system, such as page faults",
}


def record(call: Callable[[], Any], file: Path) -> float:
    """Samples calls into `file`, and returns the seconds that one took."""
    options = ["-q", "-N", "-e", "cpu-clock", "-F", "4000", "-t", str(threading.get_native_id()), "-o", file]
    with subprocess.Popen(["perf", "record", *options]) as perf:
        time.sleep(0.5)  # perf attaches meanwhile, and a sleeping thread gives no samples
        count, started = 0, time.perf_counter()
        while (seconds := time.perf_counter() - started) < SECONDS:
            call()
            count += 1
        if perf.poll() is not None:
            sys.exit("perf could not sample this process. Check the setting kernel.perf_event_paranoid.")
        perf.send_signal(signal.SIGINT)
    return seconds / count


def shares(file: Path) -> collections.Counter[tuple[str, str]]:
    """By kind of work and function. The kind of one of our own kernels is the name of its source."""
    command = ["perf", "report", "-q", "-i", file, "--stdio", "--fields", "sample,dso,sym", "-t", "\t"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    samples: collections.Counter[tuple[str, str]] = collections.Counter()
    for count, library, function in (map(str.strip, line.split("\t")) for line in lines if line):
        source = library.removeprefix("magi-").rpartition("-")[0] if library.startswith("magi-") else library
        kind = next((kind for start, kind in KINDS.items() if library.startswith(start)), source)
        samples[kind, function.partition("] ")[2].replace("(anonymous namespace)::", "")] += int(count)
    total = samples.total()
    return collections.Counter({key: count / total for key, count in samples.items()})


def profile(name: str, folder: Path) -> None:
    workload = load(name)
    model = workload.magi_compile()
    for _ in range(2):
        workload.run(model)
    seconds = record(lambda: workload.run(model), folder / "perf.data")
    functions, kinds = shares(folder / "perf.data"), collections.Counter()
    for (kind, _), share in functions.items():
        kinds[kind] += share
    print(f"\n{name}: {seconds * 1e3:.2f} ms")
    print("\n".join(f"{share:7.1%}  {kind}" for kind, share in kinds.most_common() if share >= 0.001))
    print("  by function:")
    for (kind, function), share in functions.most_common(FUNCTIONS_SHOWN):
        print(f"{share:7.1%}  {function[:70]} ({kind})", flush=True)


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1].startswith("-") or shutil.which("perf") is None:
        sys.exit(__doc__)
    with torch.no_grad(), private_caches(), tempfile.TemporaryDirectory() as scratch:
        os.environ["PYTHONPERFSUPPORT"], tempfile.tempdir = "1", scratch  # our binaries then stay there, for `perf`
        for workload_name in sys.argv[1:]:
            profile(workload_name, Path(scratch))
