"""`magi-compiler doctor`, which checks the versions, compiler, devices, native extensions and cache."""

import argparse
import os
import platform
import warnings
from collections.abc import Callable
from typing import Any

import torch

from magi_compiler import cpu, machine, switches
from magi_compiler._torch import state, versions
from magi_compiler._version import __version__
from magi_compiler.cache.inventory import Inventory
from magi_compiler.cli import cache
from magi_compiler.cli.outcome import CommandResult
from magi_compiler.errors import MagiError
from magi_compiler.runtime import dispatch, plan_runner
from magi_compiler.tables import byte_size, table

_Finding = tuple[str, str]  # "ok", "warning" or "problem", and what was found


def doctor(arguments: argparse.Namespace) -> CommandResult:
    """Run every check. It fails only for what would stop a compile or a setting from working."""
    checks: dict[str, Callable[[], _Finding]] = {
        "magi_compiler": lambda: ("ok", __version__),
        "python": lambda: ("ok", f"{platform.python_version()} on {platform.system()} {platform.machine()}"),
        "torch": _torch,
        "compiler": _compiler,
        "devices": _devices,
        "native extension": _native,
        "switches": lambda: ("ok", "on") if switches.is_enabled() else ("warning", "off: targets run eagerly"),
        "cache": lambda: _cache(arguments),
    }
    found: dict[str, Any] = {}
    for name, check in checks.items():
        try:
            status, detail = check()
        except MagiError as error:
            status, detail = "problem", str(error)
        found[name] = {"status": status, "detail": detail}
    text = table([name, each["status"], each["detail"]] for name, each in found.items())
    return CommandResult(found, text, is_success=all(each["status"] != "problem" for each in found.values()))


def _torch() -> _Finding:
    if versions.is_tested():
        return "ok", str(torch.__version__)
    return "warning", f"{torch.__version__} is not tested; prefer {versions.tested_releases()}"


def _compiler() -> _Finding:
    missing = machine.missing_for_compile()
    return ("ok", str(machine.compiler_version())) if missing is None else ("problem", missing)


def _devices() -> _Finding:
    level = cpu.highest_level(cpu.features()) or torch.backends.cpu.get_cpu_capability()
    host = f"CPU ({level}, {torch.get_num_threads()} threads)"
    return "ok", "; ".join([host, *map(state.describe_gpu, range(torch.cuda.device_count()))])


def _native() -> _Finding:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if dispatch.native() is not None and plan_runner.native_runner() is not None:
            return "ok", "loaded"
    if caught:
        return "warning", str(caught[0].message)
    return "warning", "not built, so calls are slower. Reinstall with a C and a C++ compiler."


def _cache(arguments: argparse.Namespace) -> _Finding:
    config = cache.config_of(arguments)
    if config.disable_cache:
        return "warning", "disable_cache is set, so every start compiles"
    found, root = Inventory(cache.store_of(arguments)), config.cache_root_dir
    detail = (
        f"{root}: {len(found.tags)} tags, {byte_size(found.size(found.files))} of {byte_size(config.cache_max_bytes)}"
    )
    nearest = next(path for path in (root, *root.parents) if path.exists())
    is_writable = nearest.is_dir() and os.access(nearest, os.W_OK)
    return ("ok", detail) if is_writable else ("warning", f"{detail}; it cannot be written, so it only serves hits")
