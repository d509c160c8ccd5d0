"""Run the witness of each repair with that repair left out, and list what can be deleted and what broke.

Torch, Dynamo and Inductor are imported and warmed up once. Each run of a witness is a fork of that process. CUDA does
not survive a fork, so where there is a device each run is a new process, which is much slower.
"""

import argparse
import collections
import functools
import gc
import inspect
import multiprocessing
import os
import re
import sys
import warnings
from pathlib import Path
from typing import NamedTuple
from unittest import mock

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import pytest
import torch
from _pytest.runner import runtestprotocol

from magi_compiler._torch import patches

TESTS = Path(__file__).parent
WARM_UP = "test_a_compile_leaves_no_patch_behind"
PYTEST_OPTIONS = ["-m", "", "-qq", "-pno:cacheprovider", "-pno:faulthandler"]
LIMIT_SECONDS = 300  # without its repair, a witness may never end
NEEDED, CAN_GO, BROKE, SKIPPED = "needed", "can be deleted", "broke", "not run here"


def patches_of(row):
    """The patches of a row of this release. One that takes arguments is given a mock for each."""
    return list(row.patches(*(mock.MagicMock() for _ in inspect.signature(row.patches).parameters)))


def name_and_case(witness):
    name, _, case = witness.partition("[")
    return name, case.removesuffix("]")


@functools.cache
def files_by_test():
    found = collections.defaultdict(list)
    for file in sorted(TESTS.rglob("test_*.py")):
        for name in re.findall(r"^def (test_\w+)", file.read_text(), re.MULTILINE):
            found[name].append(file)
    return dict(found)


class Outcome(NamedTuple):
    failed: int | None  # the position of the first test that failed
    reason: str  # for the failure, or for skipping all the tests


class Unlogged:
    """A plugin for pytest that keeps a test's reports on the test, and the session's fixtures for the next one."""

    def pytest_runtest_protocol(self, item):
        item.reports = runtestprotocol(item, log=False, nextitem=item.session)
        return True


def reports_of(item):
    item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
    return item.reports


def run_tests(items, left_out, results):
    """Run the tests until one fails. Each is reported as failed before it starts, since it may crash or hang."""
    patches._left_out = left_out
    leave_out = f"import magi_compiler._torch.patches; magi_compiler._torch.patches._left_out = {left_out!r}"
    sys.modules["support"].Project.PRELUDE += f"    {leave_out}\n"
    skips = []
    for position, item in enumerate(items):
        results.send(Outcome(position, "it crashed or did not end"))
        for report in reports_of(item):
            if report.failed:
                message = getattr(getattr(report.longrepr, "reprcrash", None), "message", str(report.longrepr))
                return results.send(Outcome(position, " ".join(message.split())[:100]))
            if report.skipped:
                skips.append(getattr(report, "wasxfail", None) or report.longrepr[-1])
    results.send(Outcome(None, skips[0] if len(skips) == len(items) else ""))


def run_tests_in_a_new_process(names, left_out, results):
    class Loop:
        def pytest_runtestloop(self, session):
            run_tests(session.items, left_out, results)
            return True

    pytest.main([*names, *PYTEST_OPTIONS, "--no-summary"], plugins=[Loop(), Unlogged()])


def in_a_child(items, left_out=""):
    reader, writer = multiprocessing.Pipe(duplex=False)
    writer.send(Outcome(0, "it did not start"))
    if torch.cuda.is_available():
        method, run, tests = "spawn", run_tests_in_a_new_process, [f"{item.path}::{item.name}" for item in items]
    else:
        method, run, tests = "fork", run_tests, items
    child = multiprocessing.get_context(method).Process(target=run, args=(tests, left_out, writer))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*is multi-threaded")  # the threads that built the first kernel are idle
        child.start()
    child.join(LIMIT_SECONDS)
    child.kill(), child.join()
    outcome = reader.recv()
    while reader.poll():
        outcome = reader.recv()
    return outcome


class Runner:
    """A plugin for pytest that runs the witnesses in place of the tests that were collected."""

    def __init__(self, rows):
        self.rows, self.verdicts = rows, collections.defaultdict(list)
        self.with_all_repairs = functools.cache(lambda item: in_a_child([item]))

    def pytest_runtestloop(self, session):
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # a fork would hang in OpenMP once its threads have started
        for item in () if torch.cuda.is_available() else self.cases(session, WARM_UP):
            reports_of(item)
        torch.set_num_threads(threads)
        gc.freeze()  # or each fork would copy the whole heap as it collects garbage
        for row in self.rows:
            verdict, reason = self.judge(row, self.cases(session, row.witness))
            self.verdicts[verdict].append(row)
            print(f"{verdict:15}{row.name:52}{reason}", flush=True)
        gc.unfreeze()
        return True

    def cases(self, session, witness):
        name, case = name_and_case(witness)
        return [item for item in session.items if item.originalname == name and case in item.name[len(name) :]]

    def judge(self, row, items):
        if not items:
            return SKIPPED, "no such test was collected"
        without = in_a_child(items, row.name)
        if without.failed is None:
            return SKIPPED if without.reason else CAN_GO, without.reason
        usual = self.with_all_repairs(items[without.failed])
        return (NEEDED, without.reason) if usual.failed is None else (BROKE, usual.reason)


def describe(row):
    since = "{}.{}".format(*row.since) if row.since > (2, 0) else ""
    until = "{}.{}".format(*row.until) if row.until < (99, 0) else ""
    issue = f", pytorch#{row.issue}" if row.issue else ""
    targets = ", ".join(each.target for each in patches_of(row)) if row.is_needed else "none on this torch"
    releases = f"torch {since}..{until}" if since or until else "every torch"
    return f"{row.name}: {row.kind}, {releases}{issue}\n    witness: {row.witness}\n    targets: {targets}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="?", default="", help="a regular expression: only the rows whose names match")
    parser.add_argument("--list", action="store_true", help="print the table, and run nothing")
    options = parser.parse_args()
    rows = [row for row in patches.table() if re.search(options.names, row.name)]
    if options.list:
        return print(*map(describe, rows), sep="\n")
    runner = Runner([row for row in rows if row.is_needed])
    names = {WARM_UP, *(name_and_case(row.witness)[0] for row in runner.rows)}
    files = sorted({str(file) for name in names for file in files_by_test().get(name, ())})
    status = pytest.main([*files, *PYTEST_OPTIONS], plugins=[runner, Unlogged()])
    print(f"torch {torch.__version__}: {len(rows)} rows, {len(rows) - len(runner.rows)} of them for other releases")
    print(f"{NEEDED}: {len(runner.verdicts[NEEDED])}")
    for verdict in (SKIPPED, CAN_GO, BROKE):
        print(f"{verdict}: {', '.join(row.name for row in runner.verdicts[verdict]) or 'none'}")
    return status or bool(runner.verdicts[CAN_GO] or runner.verdicts[BROKE])


if __name__ == "__main__":
    sys.exit(main())
