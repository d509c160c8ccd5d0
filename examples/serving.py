"""Serve one warmed model from several threads. A call that was not foreseen runs eagerly while a worker compiles it.

With `--plot FILE`, it also serves with the default setting, and draws the latencies of both. That needs matplotlib.
"""

import argparse
import gc
import itertools
import resource
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn

from magi_compiler import explain, magi_compile, wait_for_compiles

THREADS, ROUNDS, CALLS = 4, 5, 100_000

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--plot", metavar="FILE", help="where to save the chart")
if chart := parser.parse_args().plot:
    from matplotlib import pyplot

torch.manual_seed(0)
torch.set_num_threads(1)  # each request gets one core
layers = [nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32), nn.LayerNorm(32)) for _ in range(6)]
model = nn.Sequential(*layers).eval()
requests = {rows: torch.randn(rows, 32) for rows in (1, 2, 3, 7, 16)}
foreseen = list(requests)[1:]  # a single row needs a program of its own
with torch.no_grad():
    answers = {rows: model(x) for rows, x in requests.items()}


@torch.inference_mode()
def request(rows: int) -> tuple[float, float, int]:
    """Returns when it started, its seconds and its size."""
    started = time.perf_counter()
    output = model(requests[rows])
    seconds = time.perf_counter() - started
    assert (output - answers[rows]).abs().max() < 1e-4
    return started, seconds, rows


def start_server(cache: str, on_miss: bool | str) -> None:
    """Warm the cache, as an image's build would. The server then loads from it."""
    for compile_on_miss in (True, on_miss):

        def patch(config, compile_on_miss=compile_on_miss):
            config.cache_root_dir, config.compile_on_miss = cache, compile_on_miss
            return config

        magi_compile(model, dynamic_arg_dims={"input": 0}, config_patch=patch)
        for rows in foreseen:
            request(rows)


def serve_through_a_miss() -> list[tuple[float, float, int]]:
    """Single rows begin to arrive after two seconds. The times that it returns count from then."""
    sizes, log, done = list(foreseen), [], threading.Event()

    def client(first: int) -> None:
        for number in itertools.count(first):
            if done.wait(0.02):
                return
            log.append(request(sizes[number % len(sizes)]))

    with ThreadPoolExecutor(THREADS) as pool:
        clients = pool.map(client, range(THREADS))
        try:
            time.sleep(2)
            sizes.append(1)
            log.append(first := request(1))
            wait_for_compiles()  # a real server need not: it is only so that we know when to stop
            time.sleep(2)
        finally:
            done.set()
        list(clients)
    print(f"{len(log):,} requests through a miss, all right. The slowest took {max(each[1] for each in log):.3f} s.")
    return [(started - first[0], seconds, rows) for started, seconds, rows in log]


def serve_for_long() -> None:
    def client(first: int) -> None:
        for number in range(first, first + CALLS // ROUNDS // THREADS):
            request(list(requests)[number % len(requests)])

    memory = []
    with ThreadPoolExecutor(THREADS) as pool:
        for _ in range(ROUNDS):
            list(pool.map(client, range(THREADS)))
            gc.collect()
            with open("/proc/self/statm") as status:
                memory.append((int(status.read().split()[1]) * resource.getpagesize(), sys.getallocatedblocks()))
    resident, objects = (last - first for first, last in zip(memory[0], memory[-1], strict=True))
    print(f"{CALLS:,} calls. After the first round, memory grew by {resident // 1024} KiB and {objects} objects.")


def plot(logs: dict[str, list[tuple[float, float, int]]]) -> None:
    figure, panels = pyplot.subplots(1, 2, figsize=(9, 3), sharex=True, sharey=True, layout="constrained")
    for panel, (setting, log) in zip(panels, logs.items(), strict=True):
        for label, colour, is_new in (("foreseen sizes", "#999999", False), ("a new size", "#1f6fc5", True)):
            times, latencies = zip(*[(at, 1e3 * s) for at, s, rows in log if (rows == 1) == is_new], strict=True)
            panel.scatter(times, latencies, [25 if each > 20 else 3 for each in latencies], colour, label=label)
        panel.set(title=f"compile_on_miss={setting}", xlabel="seconds since the miss", yscale="log")
    panels[0].set_ylabel("latency, ms")
    panels[1].legend(loc="upper right")
    figure.savefig(chart, dpi=100)


with tempfile.TemporaryDirectory() as cache:
    start_server(cache, "background")
    in_background = serve_through_a_miss()
    serve_for_long()
    print(explain(model))
if chart:
    with tempfile.TemporaryDirectory() as cache:
        start_server(cache, True)
        plot({"True": serve_through_a_miss(), '"background"': in_background})
