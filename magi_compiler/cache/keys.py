"""A key is a set of named ingredients, so that a miss can be explained against the nearest key."""

import functools
import hashlib
import os
import platform
import subprocess
import sys
import sysconfig
from collections.abc import Mapping
from pathlib import Path

from magi_compiler._version import __version__
from magi_compiler.contrast import contrast

Ingredients = dict[str, str]

_CPU, _ANY = "CPU features", "any"

# The CPU flags that a compiler may use. The rest, such as mitigations, differ between hosts of one kind.
_INSTRUCTION_FLAGS = (
    *("sse", "ssse", "avx", "amx", "fma", "f16c", "bmi", "abm", "adx", "popcnt", "movbe", "gfni", "aes", "vaes"),
    *("pclmul", "vpclmul", "sha", "xop", "apx", "asimd", "sve", "sme", "bf16", "i8mm", "fp", "atomics", "lrcpc", "vx"),
)


def differences(stored: Mapping[str, str], current: Mapping[str, str]) -> list[str]:
    return [
        _difference(name, stored.get(name, "unset"), current.get(name, "unset"))
        for name in sorted({*stored, *current})
        if stored.get(name) != current.get(name) and (name, stored.get(name)) != (_CPU, _ANY)
    ]


def for_any_cpu(ingredients: Ingredients) -> Ingredients:
    """For what has no code that was built for the host's CPU."""
    return {**ingredients, _CPU: _ANY}


def _difference(name: str, old: str, new: str) -> str:
    if name == _CPU:
        had, has = set(old.split()), set(new.split())
        old, new = " ".join(sorted(had - has)) or "fewer", " ".join(sorted(has - had)) or "fewer"
    return f"{name}: {contrast(old, new)}"


@functools.cache
def machine_ingredients() -> Ingredients:
    return {
        "magi_compiler": f"{__version__} #{_package_digest()}",
        "Python": f"{sys.implementation.name} {platform.python_version()}{getattr(sys, 'abiflags', '')}",
        "platform": sysconfig.get_platform(),
        _CPU: _cpu_features(),
    }


def _package_digest() -> str:
    """An install from a git URL changes the code without changing the version."""
    found = hashlib.sha256()
    for folder, inner, names in os.walk(Path(__file__).parent.parent):
        inner[:] = sorted(name for name in inner if name != "__pycache__")
        for name in sorted(name for name in names if name.endswith((".py", ".cpp", ".h"))):
            with open(os.path.join(folder, name), "rb", buffering=0) as source:
                found.update(source.readall())
    return found.hexdigest()[:12]


def _cpu_features() -> str:
    try:
        with open("/proc/cpuinfo") as lines:
            listed = next(line for line in lines if line.lower().startswith(("flags", "features")))
    except (OSError, StopIteration):
        return _mac_chip() or f"{platform.machine()} on {platform.node()}"  # or only this host is known to fit
    return " ".join(sorted(flag for flag in listed.split() if flag.startswith(_INSTRUCTION_FLAGS)))


def _mac_chip() -> str:
    """The processor's model, such as "Apple M2 Pro", which decides its instructions. Empty on another system."""
    if sys.platform != "darwin":
        return ""
    command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
    try:
        return subprocess.check_output(command, stdin=subprocess.DEVNULL, text=True, timeout=10).strip()
    except (OSError, subprocess.SubprocessError):
        return ""
