"""A forked child that runs one function at low priority, isolated from its parent, and dies with that parent.

This file imports no torch, so that a new interpreter can watch its parent while it imports the rest.
"""

import fcntl
import gc
import logging
import multiprocessing.util
import os
import resource
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

NICENESS = 10  # at 19, a compile on a server that is always busy would take hours
STALL_SECONDS = 30
STALLED = -signal.SIGALRM  # the exit code of a child that made no progress for that long
_POLL_SECONDS = 0.1
_LOG = "log"
_SUPERVISOR = str(Path(__file__).with_name("supervisor.py"))
# What a new interpreter runs. It leaves `__main__` empty, for the work to fill.
_AFRESH = """
def start(parent, folder, work, *path):
    import pathlib, pkgutil, sys
    sys.path[:] = path
    from magi_compiler.compiler.background import process
    with process.until_exit():
        process.watch(int(parent), pathlib.Path(folder))
        pkgutil.resolve_name(work)(pathlib.Path(folder))
globals().pop("start")(*__import__("sys").argv[1:])
"""


class Child:
    """Runs `work` in a fork of this thread. The worker owns `folder`, which `close` removes.

    A program that calls `os.wait()` must not get the worker in place of a child of its own. So our own child only forks
    a supervisor and ends at once, and the supervisor forks the worker. Over a socket come the ids of those two
    processes, and later the worker's exit code.
    """

    def __init__(self, folder: Path, work: Callable[[], None]) -> None:
        self.folder = folder
        self.exit_code: int | None = None  # negative for a signal; it stays None if the supervisor was killed
        self._has_ended, self._received = False, b""
        # Python warns that the child of a threaded process may deadlock. `watch` ends one that does.
        warnings.filterwarnings("ignore", ".*multi-threaded, use of fork", DeprecationWarning, __name__)
        gc.collect(0)  # so that no collection falls due in the child before it has turned them off
        self._socket, theirs = _socket_pair()
        _sockets.add(self._socket)
        try:
            with theirs:
                if (child := os.fork()) == 0:
                    gc.disable()  # the parent's garbage has finalisers, which would remove its files or free GPU memory
                    _detach(theirs.fileno(), folder, work)
        except BaseException:
            self._socket.close()
            raise
        _reap(child)
        # Unlike atexit, this also runs as a worker of multiprocessing ends. It does not run in a forked child.
        self.close = multiprocessing.util.Finalize(None, self._close, exitpriority=0)

    def has_ended(self, wait: bool = False) -> bool:
        if not self._has_ended and (numbers := self._numbers(3, wait)) is not None:
            self._has_ended, self.exit_code = True, numbers[2] if len(numbers) > 2 else None
            if numbers and self.exit_code != 0:
                _kill_group(numbers[1])  # it may have left compilers running
            if numbers:
                _reap(numbers[0])  # it comes back to us if we are the first process of a container
        return self._has_ended

    def _numbers(self, count: int, wait: bool) -> list[int] | None:
        """The numbers received on the socket, once there are `count` or no more can come. None until then."""
        flags = 0 if wait else socket.MSG_DONTWAIT
        try:
            while self._received.count(b"\n") < count and (more := self._socket.recv(64, flags)):
                self._received += more
        except BlockingIOError:
            return None
        except OSError:  # the program has closed all its files
            pass
        return list(map(int, self._received.split()))

    def last_error_line(self) -> str:
        """The last line of the worker's standard error."""
        with suppress(OSError, IndexError):
            return (self.folder / _LOG).read_text(errors="replace").strip().splitlines()[-1]
        return ""

    def _close(self) -> None:
        if not self.has_ended():
            if numbers := self._numbers(2, wait=True):
                _kill_group(numbers[1])
            self.has_ended(wait=True)
        with suppress(OSError):
            self._socket.close()
        shutil.rmtree(self.folder, ignore_errors=True)


_sockets: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def _socket_pair() -> list[socket.socket]:
    """A socket pair that blocks whatever the default timeout, and never takes the descriptors 0 to 2."""
    first, second = socket.socketpair()
    with first, second:
        ends = [socket.socket(fileno=fcntl.fcntl(each, fcntl.F_DUPFD_CLOEXEC, 3)) for each in (first, second)]
    for each in ends:
        each.settimeout(None)
    return ends


def _close_the_parents_sockets() -> None:
    """Close inherited sockets after a fork, since a supervisor learns of its caller's death by the socket closing."""
    for each in list(_sockets):
        with suppress(OSError):
            each.close()


os.register_at_fork(after_in_child=_close_the_parents_sockets)


def _reap(child: int) -> None:
    with suppress(ChildProcessError):  # the program ignores SIGCHLD, or it is not ours
        os.waitpid(child, 0)


def _kill_group(leader: int) -> None:
    with suppress(OSError):
        os.killpg(leader, signal.SIGKILL)


def _detach(caller: int, folder: Path, work: Callable[[], None]) -> None:
    """Double-fork the supervisor, fork the worker from it, and exec `supervisor.py`. `caller` is their socket."""
    with until_exit():
        os.setpgid(0, 0)  # not a session of its own, which Linux would give a full share of the CPU
        _drop_handlers()
        _drop_files(folder, caller)
        if os.fork() != 0:
            return
        supervisor = os.getpid()
        if (worker := os.fork()) == 0:
            os.close(caller)
            return _run_worker(supervisor, folder, work)
        with suppress(OSError):  # the worker does this too, but `close` may come first
            os.setpgid(worker, worker)
        os.write(caller, b"%d\n%d\n" % (supervisor, worker))
        os.set_inheritable(caller, True)
        os.execv(sys.executable, [sys.executable, "-I", "-S", _SUPERVISOR, str(worker), str(caller)])


def _run_worker(parent: int, folder: Path, work: Callable[[], None]) -> None:
    os.setpgid(0, 0)
    _lower_priority()
    tempfile.tempdir = os.environ["TMPDIR"] = str(folder)
    watch(parent, folder)
    work()


@contextmanager
def until_exit() -> Iterator[None]:
    """Exit the process when the block ends, without returning into the parent's code or running exit handlers."""
    code = 1
    try:
        yield
        code = 0
    except BaseException:
        os.write(2, traceback.format_exc().encode(errors="replace"))
    finally:
        os._exit(code)


def start_afresh(parent: int, folder: Path, work: Callable[[Path], None]) -> NoReturn:
    """Exec a new interpreter with the same options and `sys.path`, which imports `work` and calls it."""
    options = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    path = [os.path.abspath(each) for each in sys.path]
    arguments = [str(parent), str(folder), f"{work.__module__}:{work.__qualname__}", *path]
    os.execv(sys.executable, [sys.executable, *(each for each in options if each != "-i"), "-c", _AFRESH, *arguments])


def _lower_priority() -> None:
    with suppress(OSError):
        os.nice(NICENESS)
    with suppress(OSError):  # if memory runs out, Linux is to kill this process rather than the server
        Path("/proc/self/oom_score_adj").write_text("1000")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _drop_files(folder: Path, kept: int) -> None:
    """Redirect inherited descriptors to /dev/null, so that the parent's connections and file locks are not held.

    The numbers stay taken, because inherited objects may yet write to them or close them.
    """
    inherited = os.listdir("/proc/self/fd" if sys.platform == "linux" else "/dev/fd")
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in {0, 1, 2, *map(int, inherited)} - {nothing, kept}:
        os.dup2(nothing, descriptor, inheritable=descriptor <= 2)
    os.dup2(os.open(folder / _LOG, os.O_WRONLY | os.O_CREAT, 0o600), 2)
    # Another thread may have held the lock of the old ones.
    sys.stdout, sys.stderr = (open(each, "w", buffering=1, errors="replace", closefd=False) for each in (1, 2))


def _drop_handlers() -> None:
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)) or number in (signal.SIGALRM, signal.SIGCHLD):
            signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for logger in (logging.root, *logging.root.manager.loggerDict.values()):
        if isinstance(logger, logging.Logger):
            logger.handlers = []


def watch(parent: int, folder: Path) -> None:
    """End this process if its parent ends, or if the calling thread stalls.

    A thread of the parent's may have held a lock at the fork, which is then never released. An alarm ends that wait
    even if it holds the GIL. Linux's signal on a parent's death would not do: it comes when the forking *thread* ends.
    """
    has_clocks = hasattr(time, "pthread_getcpuclockid")
    clock = time.pthread_getcpuclockid(threading.get_ident()) if has_clocks else time.CLOCK_MONOTONIC

    def run() -> None:
        used, armed = None, time.monotonic()
        while os.getppid() == parent:
            before, used = used, time.clock_gettime(clock)
            if used != before or (time.monotonic() - armed > STALL_SECONDS / 3 and _has_children()):
                signal.alarm(STALL_SECONDS)
                armed = time.monotonic()
            time.sleep(_POLL_SECONDS)
        shutil.rmtree(folder, ignore_errors=True)
        _kill_group(os.getpid())

    signal.alarm(STALL_SECONDS)
    threading.Thread(target=run, name="magi-watch", daemon=True).start()


def _has_children() -> bool:
    """Whether a child process, such as a C++ compiler, is still running. Always true on systems other than Linux."""
    if sys.platform != "linux":
        return True
    try:
        if os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None:
            return True
    except ChildProcessError:
        return False
    for status in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, ValueError):
            state, parent = (status / "stat").read_bytes().rpartition(b")")[2].split()[:2]
            if int(parent) == os.getpid() and state != b"Z":
                return True
    return False


def wait_for_lock(lock: Path) -> None:
    """Take the lock that lets one worker compile at a time. It is held until this process exits, even across exec."""
    descriptor = os.open(lock, os.O_RDWR | os.O_CREAT, 0o600)
    os.set_inheritable(descriptor, True)
    while True:
        try:
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:  # a blocking wait would look like a stall
            time.sleep(_POLL_SECONDS)
