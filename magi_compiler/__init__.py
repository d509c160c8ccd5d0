"""A compiler front end for PyTorch: compile once, restart at once, and get eager's answer.

The source speaks of targets, programs, variants, pieces and glue. The table at the top of docs/architecture.md
defines these.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from magi_compiler._version import __version__ as __version__

if sys.platform in ("win32", "emscripten", "wasi"):
    raise ImportError(
        f"magi_compiler does not support this system ({sys.platform}), which has no fork and no flock. It is made for "
        "Linux; on Windows, use WSL 2."
    )

if TYPE_CHECKING:
    from magi_compiler import api as api
    from magi_compiler import config as config
    from magi_compiler import errors as errors
    from magi_compiler.api import magi_compile as magi_compile
    from magi_compiler.api import magi_register_custom_op as magi_register_custom_op
    from magi_compiler.backends import register_backend as register_backend
    from magi_compiler.backends.protocol import Backend as Backend
    from magi_compiler.compiler.background.jobs import wait_for_compiles as wait_for_compiles
    from magi_compiler.config import CompileConfig as CompileConfig
    from magi_compiler.config import CompileMode as CompileMode
    from magi_compiler.config import CudaGraphMode as CudaGraphMode
    from magi_compiler.config import FSDPConfig as FSDPConfig
    from magi_compiler.config import OffloadConfig as OffloadConfig
    from magi_compiler.config import OffloadPolicy as OffloadPolicy
    from magi_compiler.config import PassConfig as PassConfig
    from magi_compiler.config import RecomputeConfig as RecomputeConfig
    from magi_compiler.config import RecomputePolicy as RecomputePolicy
    from magi_compiler.config import get_compile_config as get_compile_config
    from magi_compiler.dims import Dynamic as Dynamic
    from magi_compiler.drop_in import compile as compile
    from magi_compiler.drop_in import install as install
    from magi_compiler.drop_in import uninstall as uninstall
    from magi_compiler.errors import MagiError as MagiError
    from magi_compiler.errors import MagiWarning as MagiWarning
    from magi_compiler.passes.manager import register_pass as register_pass
    from magi_compiler.passes.manager import unregister_pass as unregister_pass
    from magi_compiler.report import Report as Report
    from magi_compiler.report import explain as explain
    from magi_compiler.runtime.program import Artifact as Artifact
    from magi_compiler.switches import can_compile as can_compile
    from magi_compiler.switches import disabled as disabled
    from magi_compiler.switches import is_enabled as is_enabled
    from magi_compiler.switches import set_enabled as set_enabled
    from magi_compiler.verification import Verification as Verification
    from magi_compiler.verification import verify as verify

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
    "FSDPConfig": "config",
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

if not TYPE_CHECKING:  # type checkers cannot read a computed list, and go by the imports above
    __all__ = [*_HOMES, "__version__"]


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from magi_compiler.runtime.garbage import uncollected

    with uncollected():
        value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted([*_HOMES, "__version__"])
