"""Probing the machine for what compiling needs: cores, a C++ compiler, Python's headers and Triton."""

import functools
import importlib.util
import math
import os
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch

from magi_compiler._torch import attributes

_PROCESS = Path("/proc/self")


def cores() -> int:
    """How many processes can run at once: the cores that we may use, or fewer under a container's quota."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([allowed, *_quotas(_PROCESS)])


@functools.cache
def _quotas(process: Path) -> list[int]:
    """The CPU quota of each cgroup that this process is in, in cores and rounded up."""
    found = []
    with suppress(OSError, ValueError):
        for group in _control_groups(process):
            for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # versions 2 and 1
                with suppress(OSError, ValueError):  # no limit is "max" in the one, and -1 in the other
                    quota, period = map(int, " ".join((group / name).read_text() for name in names).split())
                    if quota > 0:
                        found.append(math.ceil(quota / period))
    return found


def _control_groups(process: Path) -> Iterator[Path]:
    """The directories of this process's CPU cgroups, and of all their visible ancestors."""
    memberships = [line.split(":", 2) for line in (process / "cgroup").read_text().splitlines()]
    for line in (process / "mountinfo").read_text(errors="replace").splitlines():
        (root, mount), kind = line.split()[3:5], line.partition(" - ")[2].partition(" ")[0]
        controller = {"cgroup2": "", "cgroup": "cpu"}.get(kind)
        for path in (Path(path) for _, controllers, path in memberships if controller in controllers.split(",")):
            inner = path.relative_to(root) if path.is_relative_to(root) else Path()
            yield from (mount / each for each in (inner, *inner.parents))


def wanted_compiler() -> str:
    """The C++ compiler that Inductor would choose, found without importing Inductor."""
    names = attributes.chosen_compilers() or os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")
    return str(names[-1] if isinstance(names, tuple | list) else names)


def compiler_version() -> str | None:
    return _version_of(wanted_compiler(), os.environ.get("PATH"))


@functools.cache
def _version_of(compiler: str, search_path: str | None) -> str | None:
    try:
        done = subprocess.run(
            [compiler, "--version"], stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=30
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    return done.stdout.splitlines()[0] if done.returncode == 0 and done.stdout.strip() else None


def missing_for_compile() -> str | None:
    """A message that names the first missing build requirement and how to install it, or None."""
    if compiler_version() is None:
        return f"There is no working C++ compiler ({wanted_compiler()} was tried). Install g++, or set CXX to one."
    if not os.path.exists(os.path.join(sysconfig.get_path("include"), "Python.h")):
        return "Python's headers are missing. Install them (Debian: python3-dev)."
    if torch.cuda.is_available() and importlib.util.find_spec("triton") is None:
        return "GPU kernels need Triton. Install it: pip install triton"
    return None
