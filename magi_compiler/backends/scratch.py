"""A private folder for the files of a compile, which goes when the process does."""

import atexit
import functools
import os
import shutil
import tempfile

from magi_compiler.errors import CompileError


@functools.cache
def _root(pid: int) -> str:
    root = tempfile.mkdtemp(prefix="magi-compiler-")
    atexit.register(_remove, root, pid)
    return root


def _remove(root: str, owner: int) -> None:
    if os.getpid() == owner:  # and not a forked child
        shutil.rmtree(root, ignore_errors=True)


def new_folder() -> str:
    """Empty, so that nothing an earlier compile left can be mistaken for a result."""
    try:
        if not os.path.isdir(_root(os.getpid())):  # a cleaner of temporary files has been here
            _root.cache_clear()
        return tempfile.mkdtemp(dir=_root(os.getpid()))
    except OSError as error:
        raise CompileError(f"There is no temporary folder to compile in: {error}. Set TMPDIR to one.") from None
