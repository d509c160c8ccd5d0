"""Building kernels with the C++ compiler, side by side and behind the caller's back."""

import atexit
import functools
import os
import signal
import subprocess
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from magi_compiler._torch.inductor import CompilerCommand
from magi_compiler.backends import bindings, scratch
from magi_compiler.backends.bindings import Kernel
from magi_compiler.errors import CompileError

# Parsing torch's headers costs as much as this many kernels, so a smaller module is not worth its own process.
_KERNELS_PER_MODULE = 10


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _workers(pid: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(cores(), 16), thread_name_prefix="magi-build")


class _Header:
    """A precompiled header. It takes as long as four modules to build, so no build ever waits for it."""

    def __init__(self, command: CompilerCommand) -> None:
        self.path = Path(scratch.new_folder(), "prefix.h")
        self.path.write_text(bindings.HEADER)
        flags = [flag for flag in command.flags if flag != "-shared"]
        arguments = [
            command.compiler,
            *flags,
            *command.includes,
            "-x",
            "c++-header",
            str(self.path),
            "-o",
            f"{self.path}.gch",
        ]
        self.process = subprocess.Popen(
            arguments,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        atexit.register(self._stop, os.getpid())

    def _stop(self, owner: int) -> None:
        if os.getpid() == owner and self.process.poll() is None:
            with suppress(OSError):
                os.killpg(self.process.pid, signal.SIGTERM)
            self.process.wait()

    def flags(self) -> list[str]:
        return ["-include", str(self.path)] if self.process.poll() == 0 and self.path.exists() else []


_headers: dict[CompilerCommand, _Header] = {}
_headers_lock = threading.Lock()


def start_header(command: CompilerCommand) -> None:
    with _headers_lock, suppress(OSError):
        if command not in _headers:
            _headers[command] = _Header(command)


def has_built() -> bool:
    return _build.cache_info().currsize > 0


def build(command: CompilerCommand, kernels: Sequence[Kernel]) -> list[tuple[list[str], "Future[bytes]"]]:
    """Start building. Returns each module's kernel keys and its future binary."""
    count = min(cores(), -(-len(kernels) // _KERNELS_PER_MODULE))
    groups = [tuple(kernels[start::count]) for start in range(count)]
    return [([k.key for k in group], _workers(os.getpid()).submit(_build, command, group)) for group in groups]


@functools.lru_cache(maxsize=128)
def _build(command: CompilerCommand, kernels: tuple[Kernel, ...]) -> bytes:
    folder = Path(scratch.new_folder())
    source, binary = folder / "kernels.cpp", folder / "kernels.so"
    header = _headers[command].flags() if command in _headers else []
    arguments = [
        command.compiler,
        *header,
        *command.flags,
        *command.includes,
        source.name,
        "-o",
        binary.name,
        *command.linking,
    ]
    try:
        source.write_text(bindings.module_source(kernels))
        result = subprocess.run(
            arguments, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
        )
        if result.returncode == 0:
            return binary.read_bytes()
    except OSError as error:
        raise CompileError(f"A kernel cannot be built: {error}. Check CXX, and that TMPDIR has room.") from None
    if "Python.h" in result.stderr:
        raise CompileError("A kernel cannot be built without Python's headers. Install them (Debian: python3-dev).")
    errors = [line for line in result.stderr.splitlines() if "error" in line][:5] or result.stderr.splitlines()[-5:]
    raise CompileError(
        f"{command.compiler} could not build a kernel:\n" + "\n".join(errors) + "\nSet CXX to a compiler that "
        "supports C++20 and OpenMP, or set backend='eager'."
    )
