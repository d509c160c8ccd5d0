"""The releases of torch that are tested, the errors for others, and telling installed files from the user's own."""

import functools
import os
import sysconfig
import types
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from magi_compiler.errors import CompileError, MagiError, warn

# The releases on which all the quick tests have run. `.ci/versions` runs them, and a test compares the two lists.
TESTED = ((2, 11), (2, 12), (2, 13), (2, 14), (2, 15), (2, 16))
_STDLIB = sysconfig.get_path("stdlib") + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep


def release() -> tuple[int, ...]:
    return tuple(int(part) for part in torch.__version__.split(".")[:2])


# Dynamo reads attributes of its empty stand-in for an object that traced code builds, and stops if one raises.
TRIPS_ON_HALF_BUILT_OBJECTS = release() < (2, 13)


def is_installed_file(filename: str) -> bool:
    return "site-packages" in filename or "dist-packages" in filename


def is_versioned_file(filename: str) -> bool:
    """Whether the file belongs to Python, torch or this package, whose versions are in every key."""
    if filename.startswith((_TORCH, _OURS, "<frozen ")):
        return True
    return filename.startswith(_STDLIB) and not is_installed_file(filename)


def is_users_file(filename: str) -> bool:
    """Whether the file belongs to neither Python, torch, this package nor any other installed package."""
    return not (is_installed_file(filename) or is_versioned_file(filename))


def is_tested() -> bool:
    return release() in TESTED


def tested_releases() -> str:
    *older, newest = ("{}.{}".format(*each) for each in TESTED)
    return f"{', '.join(older)} or {newest}"


@functools.cache
def warn_if_untested() -> None:
    if not is_tested():
        warn(
            f"magi_compiler is not tested with torch {torch.__version__}, and relies on private parts of torch. "
            f"Compare your results with eager's, install torch {tested_releases()}, or upgrade magi_compiler."
        )


_gone: list[str] = []


def private(path: str) -> Any:
    """Look up a private name of torch. If it is missing, return None, and record it for a later compile to report."""
    try:
        return functools.reduce(getattr, path.split("."), torch)
    except AttributeError:
        _gone.append(f"torch.{path}")
        return None


def lacks(what: object) -> CompileError:
    return CompileError(
        f"torch {torch.__version__} lacks a private name that magi_compiler needs: {what}. Install torch "
        f"{tested_releases()}, upgrade magi_compiler, or set on_error='eager' to run uncompiled."
    )


def _missing_name(error: BaseException | None) -> CompileError | None:
    """The error to raise if this one, or its cause, says that one of torch's names has gone."""
    while error is not None:
        if _raised_in(error).startswith("magi_compiler") and _searched(error).partition(".")[0] == "torch":
            return lacks(error)
        error = error.__cause__ or error.__context__
    return None


def _searched(error: BaseException) -> str:
    """The module that lacks a name, or that defines the class which does. Empty for any other error."""
    if isinstance(error, ImportError):
        return error.name or ""
    if not isinstance(error, AttributeError):
        return ""
    if isinstance(error.obj, types.ModuleType):
        return error.obj.__name__
    if isinstance(error.obj, type):
        return error.obj.__module__
    return "" if is_tested() else type(error.obj).__module__  # on a tested release, we were given the wrong object


def _raised_in(error: BaseException) -> str:
    trace, name = error.__traceback__, ""
    while trace is not None:
        name, trace = trace.tb_frame.f_globals.get("__name__", ""), trace.tb_next
    return name


@contextmanager
def explaining_missing_names() -> Iterator[None]:
    if _gone:
        raise lacks(_gone[0])
    try:
        yield
    except (ImportError, AttributeError, MagiError) as error:
        if (explained := _missing_name(error)) is not None:
            raise explained from error
        raise
