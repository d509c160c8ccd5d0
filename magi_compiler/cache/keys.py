"""Cache keys. Each is a dict of named ingredients, so that a miss can be explained against the nearest key."""

import functools
import hashlib
import os
import platform
import sys
import sysconfig
from collections.abc import Iterable, Mapping
from pathlib import Path

from magi_compiler import cpu
from magi_compiler._version import __version__
from magi_compiler.contrast import contrast, shortened

Ingredients = dict[str, str]

# In the key of a call, the instruction sets that code may use here. In that of an entry, those that its code needs.
_CPU = "CPU features"
_PACKAGE = "magi_compiler"


def differences(stored: Mapping[str, str], current: Mapping[str, str]) -> list[str]:
    """List the reasons why code cached under the key `stored` cannot serve a call with the key `current`."""
    found = []
    is_same_release = stored.get(_PACKAGE) == current.get(_PACKAGE)  # another may have other names for the sets
    for name in sorted({*stored, *current}):
        if name != _CPU and stored.get(name) != current.get(name):
            found.append(f"{name}: {contrast(stored.get(name, 'unset'), current.get(name, 'unset'))}")
        elif name == _CPU and is_same_release and (lacking := instruction_sets(stored) - instruction_sets(current)):
            found.append(f"{name}: it needs {shortened(' '.join(sorted(lacking)))}, which this CPU or cpu_target lacks")
    return found


def instruction_sets(ingredients: Mapping[str, str]) -> frozenset[str]:
    return frozenset(ingredients.get(_CPU, "").split())


def with_instruction_sets(ingredients: Ingredients, names: Iterable[str]) -> Ingredients:
    return {**ingredients, _CPU: " ".join(sorted(names))}


def with_extensions(ingredients: Ingredients, extensions: Iterable[str]) -> Ingredients:
    """A copy of the key that requires the same x86-64 level, and only these instruction sets beyond it."""
    return with_instruction_sets(ingredients, (instruction_sets(ingredients) - cpu.EXTENSIONS).union(extensions))


def for_any_cpu(ingredients: Ingredients) -> Ingredients:
    """The key without its CPU features, for an entry that has no code built for the host's CPU."""
    return with_instruction_sets(ingredients, ())


@functools.cache
def machine_ingredients() -> Ingredients:
    return {
        _PACKAGE: f"{__version__} #{_package_digest()}",
        "Python": f"{sys.implementation.name} {platform.python_version()}{getattr(sys, 'abiflags', '')}",
        "platform": sysconfig.get_platform(),
        _CPU: " ".join(sorted(cpu.features())),
    }


def _package_digest() -> str:
    """A digest of this package's source, since an install from git changes the code but not the version."""
    found = hashlib.sha256()
    for folder, inner, names in os.walk(Path(__file__).parent.parent):
        inner[:] = sorted(name for name in inner if name != "__pycache__")
        for name in sorted(name for name in names if name.endswith((".py", ".cpp", ".h"))):
            with open(os.path.join(folder, name), "rb", buffering=0) as source:
                found.update(source.readall())
    return found.hexdigest()[:12]
