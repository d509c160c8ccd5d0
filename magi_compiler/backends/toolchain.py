"""Building kernels with the C++ compiler, side by side and behind the caller's back."""

import functools
import os
import signal
import subprocess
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

    def is_ready(self) -> bool:
        return self.process.poll() == 0 and self.path.exists()

    def stop(self) -> None:
        if self.process.poll() is None:
            with suppress(OSError):
                os.killpg(self.process.pid, signal.SIGTERM)
            self.process.wait()


_headers: dict[CompilerCommand, _Header] = {}


def start_header(command: CompilerCommand) -> None:
    if command not in _headers:
        with suppress(OSError, CompileError):
            _headers[command] = _Header(command)


def abandon_headers() -> None:
    """Stop those that are not ready. A compiler left running would stall the OpenMP threads of the first calls."""
    for command, header in list(_headers.items()):
        if not header.is_ready():
            _headers.pop(command).stop()


def build(command: CompilerCommand, kernels: Sequence[Kernel]) -> list[tuple[list[str], "Future[bytes]"]]:
    """Start building. Returns each module's kernel keys and its future binary."""
    count = min(cores(), -(-len(kernels) // _KERNELS_PER_MODULE))
    groups = [tuple(kernels[start::count]) for start in range(count)]
    return [
        ([k.key for k in group], _workers(os.getpid()).submit(_build, command, bindings.module_source(group), ()))
        for group in groups
    ]


def build_matrix_library(command: CompilerCommand) -> "Future[bytes]":
    return _build_matrix_library(command, os.getpid())


@functools.cache
def _build_matrix_library(command: CompilerCommand, pid: int) -> "Future[bytes]":
    source = Path(__file__).with_name("matmul.cpp").read_text()
    return _workers(pid).submit(_build, command, source, ("-ffp-contract=fast",))  # Inductor's flags forbid FMA


@functools.lru_cache(maxsize=128)
def _build(command: CompilerCommand, text: str, extra_flags: tuple[str, ...]) -> bytes:
    folder = Path(scratch.new_folder())
    source, binary = folder / "kernels.cpp", folder / "kernels.so"
    ready = _headers.get(command) if text.startswith(bindings.HEADER) else None
    header = ["-include", str(ready.path)] if ready is not None and ready.is_ready() else []
    arguments = [
        command.compiler,
        *header,
        *command.flags,
        *extra_flags,
        *command.includes,
        source.name,
        "-o",
        binary.name,
        *command.linking,
    ]
    try:
        source.write_text(text)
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
