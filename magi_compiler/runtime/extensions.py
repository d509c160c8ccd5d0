"""Importing the optional extension modules that are built from `csrc/`."""

import importlib
from typing import Any

from magi_compiler.errors import warn


def load_extension(name: str, version: int, purpose: str, numbered_like: Any = None) -> Any:
    """Import an extension module, or return None. Warns if it is present but unusable.

    If it exports `NUMBERS`, they must be the constants of the same names in the module `numbered_like`.
    """
    try:
        module = importlib.import_module(name)
        numbers = getattr(module, "NUMBERS", {}).items()
        if module.INTERFACE_VERSION != version or any(getattr(numbered_like, key, None) != n for key, n in numbers):
            raise ImportError("it was built for another release")
    except ImportError as error:
        if not (isinstance(error, ModuleNotFoundError) and error.name == name):
            warn(f"The native {purpose} cannot be loaded ({error}), so a slower one runs. Reinstall magi_compiler.")
        return None
    return module
