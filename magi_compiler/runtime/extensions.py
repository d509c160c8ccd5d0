"""Importing the optional extension modules that are built from `csrc/`."""

import importlib
from typing import Any

from magi_compiler.errors import warn


def load_extension(name: str, version: int, purpose: str) -> Any:
    """Import an extension module, or return None. Warns if it is present but unusable."""
    try:
        module = importlib.import_module(name)
        if module.INTERFACE_VERSION != version:
            raise ImportError("it was built for another release")
    except ImportError as error:
        if not (isinstance(error, ModuleNotFoundError) and error.name == name):
            warn(f"The native {purpose} cannot be loaded ({error}), so a slower one runs. Reinstall magi_compiler.")
        return None
    return module
