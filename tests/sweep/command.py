"""Compare compiled code with eager on torch's op_db and module_db (`ops`), on random models (`models`), or on random
chains of ops (`chains`).

A worker process checks one entry at a time, and is replaced if it crashes or hangs. Each result is appended to a file
of JSON lines, and a later run with the same file goes on where this one stopped. The exit status is 1 if any failed.
"""

import argparse
import json
import multiprocessing
import random
import re
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

from sweep import worker

FAILURES = ("wrong", "error", "crashed")
DECIDING_OPTIONS = ("suite", "backend", "seed", "dtype", "samples", "alone")  # a result holds for these alone


def parse(arguments):
    parser = argparse.ArgumentParser("python tests/sweep", description=__doc__)
    parser.add_argument("suite", choices=["ops", "models", "chains"])
    parser.add_argument("--backend", choices=["eager", "inductor"], default="eager")
    parser.add_argument("--seed", type=int, default=0, help="chooses the share, the samples and the models")
    parser.add_argument("--share", type=float, default=1.0, help="the share of the entries to check, such as 0.1")
    parser.add_argument("--name", default="", help="a regular expression that an entry's name must contain")
    parser.add_argument("--shard", type=shard, default=(1, 1), help="which part to check, such as 1/2")
    parser.add_argument("--results", type=Path, help="the file of JSON lines to write, and to resume from")
    parser.add_argument("--retry", action="store_true", help="when resuming, check the failed entries again")
    parser.add_argument("--timeout", type=float, default=600, help="the seconds after which an entry has hung")
    parser.add_argument("--count", type=int, default=500, help="models and chains: how many")
    parser.add_argument("--dtype", default="float32", help="ops: the dtype, for the ops that take it")
    parser.add_argument("--samples", type=int, default=1, help="ops: samples for each placement and layout")
    parser.add_argument("--alone", action="store_true", help="ops: trace each case by itself, to isolate a fault")
    return parser.parse_args(arguments)


def shard(text):
    number, count = map(int, text.split("/"))
    if not 1 <= number <= count:
        raise argparse.ArgumentTypeError("give a number from 1 to the count of shards, as in 1/2")
    return number, count


def select(names, options):
    """Each name draws its own lot, so a share stays much the same when torch adds an op."""
    drawn = sorted(names, key=lambda name: random.Random(f"{options.seed} {name}").random())
    chosen = set(drawn[: round(len(names) * options.share)])
    number, count = options.shard
    return [name for name in names if name in chosen and re.search(options.name, name)][number - 1 :: count]


class Worker:
    """A child process, which is started again after it has died."""

    def __init__(self, options, folder):
        self.arguments, self.pool = (options, folder), None

    def call(self, function, *args):
        if self.pool is None:
            self.pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), worker.start, self.arguments)
        try:
            return self.pool.submit(function, *args).result()
        except BrokenProcessPool:
            self.stop()
            raise

    def stop(self):
        if self.pool is not None:
            self.pool.shutdown()
            self.pool = None


def check(child, name):
    started = time.monotonic()
    try:
        found = child.call(worker.check, name)
    except BrokenProcessPool:
        detail = "The worker died or hung. Its stack is in the output above."
        found = {"cases": [{"case": "", "status": "crashed", "detail": detail}], "cpu_seconds": 0}
    return {"name": name, **found, "seconds": round(time.monotonic() - started, 2)}


def failures(result):
    return [case for case in result["cases"] if case["status"] in FAILURES]


def read(path, settings):
    """The results that hold for these settings. A last line that a kill tore is cut off the file."""
    data = path.read_bytes() if path.exists() else b""
    whole = data[: data.rfind(b"\n") + 1]
    if whole != data:
        path.write_bytes(whole)
    results = map(json.loads, whole.splitlines())
    return {result["name"]: result for result in results if result["settings"] == settings}


def tally(cases):
    return ", ".join(f"{count} {status}" for status, count in Counter(case["status"] for case in cases).most_common())


def summarise(results):
    failed = [result for result in results if failures(result)]
    for result in failed:
        print(f"\nFAILED {result['name']}")
        for case in failures(result):
            print(f"  {case['status']}: {case['case']}\n    {case['detail']}")
    seconds = sum(result["cpu_seconds"] for result in results)
    print(f"\n{len(results)} entries, of which {len(failed)} failed, in {seconds:.0f} s of CPU.")
    print(f"Cases: {tally(case for result in results for case in result['cases'])}.")
    return 1 if failed else 0


def main(arguments=None):
    options = parse(arguments)
    settings = {name: getattr(options, name) for name in DECIDING_OPTIONS}
    with tempfile.TemporaryDirectory(prefix="sweep-") as folder:
        path, child = options.results or Path(folder, "results.jsonl"), Worker(options, folder)
        results = read(path, settings)
        try:
            if not (names := select(child.call(worker.names), options)):
                raise SystemExit("No entry is selected. Widen --name, --share or --shard.")
            for number, name in enumerate(names, 1):
                if name not in results or (options.retry and failures(results[name])):
                    result = results[name] = {**check(child, name), "settings": settings}
                    with path.open("a") as file:
                        file.write(json.dumps(result) + "\n")
                    print(f"[{number}/{len(names)}] {name}: {tally(result['cases'])} ({result['cpu_seconds']} s)")
                    for case in failures(result)[:1]:
                        print(f"    {case['case']}\n    {case['detail']}")
                    print(end="", flush=True)
        finally:
            child.stop()
    return summarise([results[name] for name in names])
