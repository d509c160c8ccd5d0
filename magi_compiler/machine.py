"""What this machine has of the things that a compile needs."""

import functools
import importlib.util
import os
import subprocess
import sys
import sysconfig

import torch

from magi_compiler._torch import attributes


def wanted_compiler() -> str:
    """As Inductor picks it, without importing Inductor."""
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
    """What is missing and how to get it, or None."""
    if compiler_version() is None:
        return f"There is no working C++ compiler ({wanted_compiler()} was tried). Install g++, or set CXX to one."
    if not os.path.exists(os.path.join(sysconfig.get_path("include"), "Python.h")):
        return "Python's headers are missing. Install them (Debian: python3-dev)."
    if torch.cuda.is_available() and importlib.util.find_spec("triton") is None:
        return "GPU kernels need Triton. Install it: pip install triton"
    return None
