"""Taking turns on a GPU, so that several processes can compile at once and still be timed undisturbed.

The processes share the folder that the variable `GPU_TURNS` names. It has a file for each one's process group, to which
the seconds are added for which that group was stopped. Without the variable, a process has the GPU to itself.
"""

import fcntl
import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

VARIABLE = "GPU_TURNS"
_DRAIN_SECONDS = 0.2  # for the GPU to finish what the stopped processes have queued


def join(group: int) -> None:
    """Let the others stop a process group while they are timed."""
    if VARIABLE in os.environ:
        _file_of(group).touch()


def seconds_stopped() -> float:
    """How long this process has stood still so far, for the timings of the others."""
    return sum(map(float, _file_of(os.getpgrp()).read_text().split())) if VARIABLE in os.environ else 0.0


@contextmanager
def alone() -> Iterator[None]:
    """Have the GPU and the host to oneself: the other processes are stopped meanwhile."""
    if VARIABLE not in os.environ:
        yield
        return
    with _lock():
        groups = [int(each.stem) for each in Path(os.environ[VARIABLE]).glob("*.group")]
        others, started = [each for each in groups if each != os.getpgrp()], time.perf_counter()
        _send(others, signal.SIGSTOP)
        try:
            time.sleep(_DRAIN_SECONDS)
            yield
            torch.cuda.empty_cache()
        finally:
            for group in others:
                _add_seconds(group, time.perf_counter() - started)
            _send(others, signal.SIGCONT)


def _send(groups: list[int], number: int) -> None:
    for group in groups:
        with suppress(ProcessLookupError):
            os.killpg(group, number)


@contextmanager
def _lock() -> Iterator[None]:
    with Path(os.environ[VARIABLE], "lock").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _file_of(group: int) -> Path:
    return Path(os.environ[VARIABLE], f"{group}.group")


def _add_seconds(group: int, seconds: float) -> None:
    with _file_of(group).open("a") as file:
        print(seconds, file=file)
