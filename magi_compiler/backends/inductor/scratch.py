"""A private folder for the files of a compile, which is removed when the process exits."""

import fcntl
import functools
import multiprocessing.util
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from magi_compiler.errors import CompileError

_PREFIX = "magi-compiler-scratch-"
_ABANDONED_AFTER_SECONDS = 3600


@functools.cache
def _root(pid: int) -> str:
    root = tempfile.mkdtemp(prefix=_PREFIX)
    # Unlike atexit, this also runs as a worker of multiprocessing ends. It does not run in a forked child.
    multiprocessing.util.Finalize(None, remove, [root], exitpriority=-100)
    with suppress(OSError):  # the descriptor stays open, so the lock says that this process is alive
        fcntl.flock(os.open(root, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
    _remove_abandoned(Path(root).parent)
    return root


def _remove_abandoned(parent: Path) -> None:
    """Remove the old scratch folders of dead processes, such as a pool's workers, which are killed and cannot."""
    for folder in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError):
            status = folder.lstat()
            if status.st_uid == os.getuid() and time.time() - status.st_mtime > _ABANDONED_AFTER_SECONDS:
                descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    remove(str(folder))
                finally:
                    os.close(descriptor)


def remove(folder: str) -> None:
    shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def temporary_folder() -> Iterator[str]:
    folder = new_folder()
    try:
        yield folder
    finally:
        remove(folder)


def new_folder() -> str:
    """Make an empty scratch folder, so that nothing an earlier compile left can be mistaken for a result."""
    try:
        if not os.path.isdir(_root(os.getpid())):  # a cleaner of temporary files has been here
            _root.cache_clear()
        return tempfile.mkdtemp(dir=_root(os.getpid()))
    except OSError as error:
        raise CompileError(f"There is no temporary folder to compile in: {error}. Set TMPDIR to one.") from None
