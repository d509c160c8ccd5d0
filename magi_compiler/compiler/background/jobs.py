"""The calling process's side of background compiles: starting worker processes, and handling their results.

No thread waits for the workers. Each miss looks whether any has ended, and so does `wait_for_compiles`.
"""

import functools
import numbers
import os
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from magi_compiler.backends.inductor import scratch
from magi_compiler.cache import break_cache
from magi_compiler.cache.entries import BadEntry
from magi_compiler.cache.program_cache import ProgramCache
from magi_compiler.compiler.background import process, task
from magi_compiler.compiler.background.task import JobResult, Task
from magi_compiler.compiler.driver import Deferral
from magi_compiler.compiler.miss import Miss
from magi_compiler.config import CompileConfig
from magi_compiler.errors import CompileError, ConfigError

MOST_WORKERS = 8  # one compiles at a time, and the others wait with their calls
_TRIES = 3  # workers in a row that may end with nothing to show for one kind of call
_PAUSE_SECONDS = 10  # between tries to fork, once that many have failed in a row
_POLL_SECONDS = 0.02
_BAD_READS = (-signal.SIGSEGV, -signal.SIGBUS)


class _ForkFailed(Exception):
    """A fork failed, perhaps only for now: the system is short of memory or processes, or another thread is forking.

    In that last case filelock, from 4.7 and on Python 3.12 or later, makes `os.fork` raise RuntimeError.
    """


class Backlog:
    """Tracks the running and failed background compiles of one `magi_compile` decoration.

    Each is keyed by a coarse call signature, its `kind`.
    """

    def __init__(self) -> None:
        self._tries: Counter[Hashable] = Counter()
        self._given_up: set[Hashable] = set()
        self._needing_values: set[Hashable] = set()
        self._failed_forks, self._next_fork = 0, 0.0  # how many in a row, and the time before which none is tried
        self._stored_before: dict[ProgramCache, frozenset[str]] = {}

    def is_eager(self, kind: Hashable) -> bool:
        """Whether calls of this kind skip the cache and run eagerly, as their compile is pending or has failed."""
        _collect()
        return kind in self._given_up or (self, kind) in _State.jobs or (self, kind) in _State.postponed

    def note_served(self, kind: Hashable) -> None:
        self._tries.pop(kind, None)

    def start(
        self,
        kind: Hashable,
        miss: Miss,
        deferral: Deferral,
        config: CompileConfig,
        cache: ProgramCache,
        report: Callable[[JobResult], None],
    ) -> "Job | None":
        """Fork a worker to compile a call that has not run yet. `report` gets the outcome, now or later."""
        if time.monotonic() < self._next_fork:
            return None
        with _State.lock:
            if len(_State.jobs) >= MOST_WORKERS:
                _State.postponed.add((self, kind))
                return None
        try:
            if cache.store is None:
                raise CompileError("A worker hands its program over through the cache, and disable_cache is set.")
            if self._tries[kind] >= _TRIES:
                raise CompileError(f"What the workers compile does not fit this process: {deferral.reason}.")
            stored = _stored(cache)
            unrelated = self._stored_before.setdefault(cache, stored) & stored
            work = Task(miss, config, deferral.key, unrelated, kind in self._needing_values, task.current_gpu())
            child = _fork(work, cache)
        except _ForkFailed as error:
            self._failed_forks += 1
            if self._failed_forks >= _TRIES:
                self._next_fork = time.monotonic() + _PAUSE_SECONDS
                report(JobResult(f"No worker can be started: {error}. That is tried again every {_PAUSE_SECONDS} s."))
            return None
        except CompileError as error:
            self._given_up.add(kind)
            report(JobResult(str(error)))
            return None
        with _State.lock:
            self._failed_forks = 0
            self._tries[kind] += 1
            job = _State.jobs[self, kind] = Job(self, kind, child, cache, report)
        return job

    def settle(self, job: "Job") -> JobResult:
        """Read and record the outcome of a worker that has ended, and return it for reporting."""
        outcome = task.outcome_in(job.child.folder) or self._without_outcome(job)
        if outcome.failure:
            self._given_up.add(job.kind)
        elif outcome.is_traced:
            self.note_served(job.kind)
        elif outcome.graph_break is not None:  # the worker has stored it, if it is to last
            key, found = outcome.graph_break
            break_cache.remember(job.cache, key, found)
        return outcome

    def _without_outcome(self, job: "Job") -> JobResult:
        """Work out from its exit code what became of a worker that wrote no outcome.

        A stall or a first SIGSEGV may be caused by the fork itself, so the compile is then tried again.
        """
        code = job.child.exit_code
        is_first_bad_read = code in _BAD_READS and job.kind not in self._needing_values
        if is_first_bad_read:
            self._needing_values.add(job.kind)
        if (is_first_bad_read or code == process.STALLED) and self._tries[job.kind] < _TRIES:
            return JobResult()
        if code == process.STALLED:
            return JobResult(f"The worker made no progress for {process.STALL_SECONDS} s, as if it waited for a lock.")
        if code is not None and code < 0:
            guess = ", perhaps for lack of memory" if code == -signal.SIGKILL else ""
            return JobResult(f"The worker was killed by {_signal_name(-code)}{guess}.")
        how = "ended" if code is None else f"ended with the code {code}"
        return JobResult(f"The worker {how} and left no result. {job.child.last_error_line()}".strip())

    def cancel(self, job: "Job") -> None:
        with _State.lock:
            if _State.jobs.get((self, job.kind)) is job:
                self.note_served(job.kind)
                _remove(job)


@dataclass(frozen=True)
class Job:
    """One background compile, from the fork of its worker until its outcome has been read."""

    backlog: Backlog
    kind: Hashable
    child: process.Child
    cache: ProgramCache
    report: Callable[[JobResult], None]


class _State:
    lock = threading.RLock()
    jobs: dict[tuple[Backlog, Hashable], Job] = {}
    postponed: set[tuple[Backlog, Hashable]] = set()  # these missed while there was no room for a worker


def _forget_the_parents_jobs() -> None:
    _State.lock, _State.jobs, _State.postponed = threading.RLock(), {}, set()


os.register_at_fork(after_in_child=_forget_the_parents_jobs)


def _stored(cache: ProgramCache) -> frozenset[str]:
    """The ids of the compiled programs in the disk cache that this process has not loaded."""
    with suppress(BadEntry):
        return frozenset(listing.id for listing in cache.listings())
    return frozenset()


def _fork(work: Task, cache: ProgramCache) -> process.Child:
    folder = Path(scratch.new_folder())
    try:
        return process.Child(folder, functools.partial(task.run, work, cache, folder, task.needs_new_interpreter()))
    except (OSError, RuntimeError) as error:
        scratch.remove(str(folder))
        raise _ForkFailed(error) from None


def _signal_name(number: int) -> str:
    return next((each.name for each in signal.Signals if each == number), f"signal {number}")


def _remove(job: Job) -> None:
    del _State.jobs[job.backlog, job.kind]
    _State.postponed.clear()
    job.child.close()


def _collect() -> None:
    while _State.jobs:
        with _State.lock:
            if (job := next((each for each in _State.jobs.values() if each.child.has_ended()), None)) is None:
                return
            outcome = job.backlog.settle(job)
            _remove(job)
        job.report(outcome)  # outside the lock, as a warning may run any code


def wait_for_compiles(timeout: float | None = None) -> bool:
    """Wait until this process has no background compile under way, and warn of any that failed.

    Args:
        timeout: the most seconds to wait. With None there is no limit, and 0 only asks.

    Returns:
        Whether they have all ended. The next call then picks up what was compiled for it.
    """
    if not (timeout is None or (isinstance(timeout, numbers.Real) and timeout >= 0)):
        raise ConfigError(f"timeout cannot be {timeout!r}. Give a number of seconds from 0 up, or None for no limit.")
    deadline = float("inf") if timeout is None else time.monotonic() + timeout
    _collect()
    while _State.jobs and (left := deadline - time.monotonic()) > 0:
        time.sleep(min(_POLL_SECONDS, left))
        _collect()
    return not _State.jobs
