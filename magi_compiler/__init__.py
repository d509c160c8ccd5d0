"""A compiler front end for PyTorch: compile once, restart at once, and get eager's answer."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from magi_compiler._version import __version__

if sys.platform in ("win32", "emscripten", "wasi"):
    raise ImportError(
        f"magi_compiler does not support this system ({sys.platform}), which has no fork and no flock. It is made for "
        "Linux; on Windows, use WSL 2."
    )

if TYPE_CHECKING:
    from magi_compiler import api as api
    from magi_compiler import config as config
    from magi_compiler import errors as errors
    from magi_compiler.api import magi_compile, magi_register_custom_op
    from magi_compiler.backends import register_backend
    from magi_compiler.backends.protocol import Backend
    from magi_compiler.compiler.background.jobs import wait_for_compiles
    from magi_compiler.config import (
        CompileConfig,
        CompileMode,
        CudaGraphMode,
        OffloadConfig,
        OffloadPolicy,
        PassConfig,
        RecomputeConfig,
        RecomputePolicy,
        get_compile_config,
    )
    from magi_compiler.dims import Dynamic
    from magi_compiler.drop_in import compile, install, uninstall
    from magi_compiler.errors import MagiError, MagiWarning
    from magi_compiler.passes.manager import register_pass, unregister_pass
    from magi_compiler.report import Report, explain
    from magi_compiler.runtime.program import Artifact
    from magi_compiler.switches import can_compile, disabled, is_enabled, set_enabled
    from magi_compiler.verification import Verification, verify

__all__ = [
    "Artifact",
    "Backend",
    "CompileConfig",
    "CompileMode",
    "CudaGraphMode",
    "Dynamic",
    "MagiError",
    "MagiWarning",
    "OffloadConfig",
    "OffloadPolicy",
    "PassConfig",
    "RecomputeConfig",
    "RecomputePolicy",
    "Report",
    "Verification",
    "__version__",
    "can_compile",
    "compile",
    "disabled",
    "explain",
    "get_compile_config",
    "install",
    "is_enabled",
    "magi_compile",
    "magi_register_custom_op",
    "register_backend",
    "register_pass",
    "set_enabled",
    "uninstall",
    "unregister_pass",
    "verify",
    "wait_for_compiles",
]

# Names resolve on first use, so that importing the package imports neither torch nor pydantic.
_HOMES = {
    "Artifact": "runtime.program",
    "Backend": "backends.protocol",
    "CompileConfig": "config",
    "CompileMode": "config",
    "CudaGraphMode": "config",
    "Dynamic": "dims",
    "MagiError": "errors",
    "MagiWarning": "errors",
    "OffloadConfig": "config",
    "OffloadPolicy": "config",
    "PassConfig": "config",
    "RecomputeConfig": "config",
    "RecomputePolicy": "config",
    "Report": "report",
    "Verification": "verification",
    "can_compile": "switches",
    "compile": "drop_in",
    "disabled": "switches",
    "explain": "report",
    "get_compile_config": "config",
    "install": "drop_in",
    "is_enabled": "switches",
    "magi_compile": "api",
    "magi_register_custom_op": "api",
    "register_backend": "backends",
    "register_pass": "passes.manager",
    "set_enabled": "switches",
    "uninstall": "drop_in",
    "unregister_pass": "passes.manager",
    "verify": "verification",
    "wait_for_compiles": "compiler.background.jobs",
}
_SUBMODULES = ("api", "backends", "config", "dims", "errors", "ops", "passes", "report", "switches", "verification")


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted(__all__)
