"""`magi-compiler run`, which starts an unedited program with `torch.compile` replaced by this package's `compile`."""

import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from magi_compiler.errors import MagiError

_SITE = str(Path(__file__).with_name("site"))


def run(words: Sequence[str]) -> NoReturn:
    """Replace this process with the program, so that its signals, streams and exit code are its own.

    Each interpreter imports the `sitecustomize` that it finds on `PYTHONPATH`, which child processes inherit.
    """
    command = _command(words)
    known = [folder for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep) if folder != _SITE]
    path = os.pathsep.join([_SITE, *(known if any(known) else ())])
    try:
        os.execve(command[0], command, {**os.environ, "PYTHONPATH": path})
    except OSError as error:
        raise MagiError(f"{command[0]} cannot be run: {error.strerror}.") from None


def _command(words: Sequence[str]) -> list[str]:
    """The command line for a script, one of Python's own options such as `-m`, or a program such as `torchrun`."""
    first, *rest = words
    if first.startswith("-") or (os.path.exists(first) and not _is_program(first)):
        return [sys.executable, *words]
    if (program := shutil.which(first)) is None:
        raise MagiError(f"There is no script or program {first!r}. Give a file of Python, or -m and a module.")
    return [program, *rest]


def _is_program(path: str) -> bool:
    return os.path.isfile(path) and shutil.which(path) is not None and not path.endswith((".py", ".pyz"))
