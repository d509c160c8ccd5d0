"""A compiler front end for PyTorch: compile once, restart at once, and get eager's answer."""

import importlib
from typing import TYPE_CHECKING, Any

from magi_compiler._version import __version__

if TYPE_CHECKING:
    from magi_compiler.api import magi_compile, magi_register_custom_op
    from magi_compiler.config import CompileConfig, CompileMode, PassConfig, get_compile_config
    from magi_compiler.dims import Dynamic
    from magi_compiler.errors import MagiError, MagiWarning
    from magi_compiler.report import Report, explain

__all__ = [
    "CompileConfig",
    "CompileMode",
    "Dynamic",
    "MagiError",
    "MagiWarning",
    "PassConfig",
    "Report",
    "__version__",
    "explain",
    "get_compile_config",
    "magi_compile",
    "magi_register_custom_op",
]

# Names resolve on first use, so that importing the package imports neither torch nor pydantic.
_HOMES = {
    "CompileConfig": "config",
    "CompileMode": "config",
    "Dynamic": "dims",
    "MagiError": "errors",
    "MagiWarning": "errors",
    "PassConfig": "config",
    "Report": "report",
    "explain": "report",
    "get_compile_config": "config",
    "magi_compile": "api",
    "magi_register_custom_op": "api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted(__all__)
