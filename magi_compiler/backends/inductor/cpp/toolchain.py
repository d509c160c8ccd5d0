"""Building kernels with the C++ compiler, in parallel and in the background."""

import dataclasses
import functools
import os
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from magi_compiler import cpu
from magi_compiler._torch.generated import PYTHON_LIBRARY
from magi_compiler._torch.inductor.codegen import CompilerCommand
from magi_compiler.backends.inductor import scratch
from magi_compiler.backends.inductor.cpp import bindings
from magi_compiler.backends.inductor.cpp.bindings import GeneratedKernel
from magi_compiler.errors import BackendFault, CompileError
from magi_compiler.kernels import registry
from magi_compiler.machine import cores

# Parsing torch's headers costs as much as this many kernels, so a smaller module is not worth its own process.
_KERNELS_PER_MODULE = 10
# The flags that change what floating-point arithmetic means, which some of Inductor's settings turn on.
_ARITHMETIC_FLAG = re.compile(r"-Ofast|-f.*(math|signed-zeros|fp-|excess-precision|honor-|denormal|approx-func).*")
_ERROR_AT_A_LINE = re.compile(r":\d+:\d+: (fatal |internal compiler )?error: (?!error (writing|closing))")
# The standard headers of C++17 take half as long to parse as those of C++20.
_LIGHT_FLAGS = ("-std=c++17", "-w", "-Wfatal-errors", f"-iquote{bindings.LIGHT_FOLDER}")
_EMPTY_KERNEL = GeneratedKernel("empty", (), "void kernel() {}")
_CORES_TO_SPARE = 4
_BINARY = "kernels.so"
_CTRL_C = (-signal.SIGINT, 128 + signal.SIGINT)  # exit codes, of a compiler and of a shell around it


class BuildInterrupted(CompileError):
    """A build failed, and the compiler did not blame the source. It was killed, say, so another try may succeed."""


@functools.cache
def _workers(pid: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(cores(), 16), thread_name_prefix="magi-build")


class _Header:
    """A background build of torch's precompiled header. It takes as long as two modules, so none waits for it."""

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
_kernel_libraries: "dict[tuple[CompilerCommand, Path], Future[bytes]]" = {}
_needed_torchs_header = threading.Event()


def _forget_the_parents_builds() -> None:
    """Forget the builds in a forked child, which cannot wait for its parent's processes or threads."""
    _headers.clear()
    _kernel_libraries.clear()


os.register_at_fork(after_in_child=_forget_the_parents_builds)


def is_header_worthwhile() -> bool:
    """Whether precompiling torch's header is likely to pay. A small machine waits until a kernel has needed it."""
    return cores() >= _CORES_TO_SPARE or (cores() > 1 and _needed_torchs_header.is_set())


def start_header(command: CompilerCommand) -> None:
    if command not in _headers:
        with suppress(OSError, CompileError):
            _headers[command] = _Header(command)


def abandon_headers() -> None:
    """Stop unfinished header builds. A compiler left running would stall the OpenMP threads of the first calls."""
    for command, header in list(_headers.items()):
        if not header.is_ready():
            _headers.pop(command).stop()


def build(command: CompilerCommand, kernels: Sequence[GeneratedKernel]) -> list[tuple[list[str], "Future[bytes]"]]:
    """Start building. Returns each module's kernel keys and its future binary."""
    count = min(cores(), -(-len(kernels) // _KERNELS_PER_MODULE))
    groups = [tuple(kernels[start::count]) for start in range(count)]
    return [([k.key for k in group], _workers(os.getpid()).submit(_build_module, command, group)) for group in groups]


def _build_module(command: CompilerCommand, kernels: Sequence[GeneratedKernel]) -> bytes:
    if (binary := _build_lightly(command, kernels)) is not None:
        return binary
    _needed_torchs_header.set()
    try:
        return _build(command, bindings.module_source(kernels), ())
    except BuildInterrupted:
        raise
    except CompileError as error:
        _build(command, bindings.module_source([_EMPTY_KERNEL]), ())  # which fails too if the compiler is at fault
        cause = str(error).splitlines()[1].rpartition("error: ")[2]
        raise BackendFault(f"Inductor failed on it (its C++ does not compile: {cause})") from error


def _build_lightly(command: CompilerCommand, kernels: Sequence[GeneratedKernel]) -> bytes | None:
    """Build with our small header in place of torch's. Returns None if the compiler finds that a kernel needs more."""
    if (text := bindings.light_module_source(kernels)) is None:
        return None
    try:
        return _build(command, text, _LIGHT_FLAGS)
    except BuildInterrupted:
        raise
    except CompileError:
        return None


def build_kernel_libraries(
    command: CompilerCommand, operation: type, extensions: Collection[str] = cpu.EXTENSIONS
) -> "dict[str, Future[bytes]]":
    """Start building the source of each registered kernel of the operation. Returns the binaries by file name.

    Each gets those of the `extensions` that its source tests for, if this CPU and the compiler have them.
    """
    builds = {}
    for source in registry.sources(operation):
        asked = (name for name in sorted(cpu.features() & set(extensions)) if cpu.macro_of(name) in _all_text(source))
        flags = [f"-m{name}" for name in asked if _knows_flag(command.compiler, f"-m{name}")]
        builds[source.name] = _build_kernel_library(
            dataclasses.replace(command, flags=(*flags, *command.flags)), source
        )
    return builds


def extensions_in(command: CompilerCommand, libraries: "Mapping[str, Future[bytes]]") -> frozenset[str]:
    """The instruction sets beyond a standard level that the command's modules and these libraries were built for."""
    commands = (used for (used, _), build in list(_kernel_libraries.items()) if build in libraries.values())
    return frozenset().union(*(cpu.extensions_in(each.flags) for each in (command, *commands)))


@functools.cache
def _all_text(source: Path) -> str:
    """The source, and the headers of ours that it includes."""
    paths, texts = [source], []
    for path in paths:
        texts.append(path.read_text())
        named = ((path.parent / name).resolve() for name in re.findall(r'#include "([\w./]+)"', texts[-1]))
        paths += [each for each in named if each not in paths and each.exists()]
    return "\n".join(texts)


@functools.cache
def _knows_flag(compiler: str, flag: str) -> bool:
    with suppress(OSError, CompileError), scratch.temporary_folder() as folder:
        arguments = [compiler, flag, "-E", "-x", "c++", os.devnull, "-o", "empty.ii"]
        return _run(arguments, Path(folder), "empty.ii").returncode == 0
    return False


def _build_kernel_library(command: CompilerCommand, source: Path) -> "Future[bytes]":
    """Start building one of our kernel libraries, or reuse an earlier build unless that was interrupted.

    Inductor's arithmetic flags are left out. Our exponential, for one, rounds by adding and subtracting a constant,
    which a compiler that may reassociate would remove.
    """
    flags = tuple(flag for flag in command.flags if not _ARITHMETIC_FLAG.fullmatch(flag))
    command = dataclasses.replace(command, flags=flags)
    known = _kernel_libraries.get((command, source))
    if known is None or (known.done() and isinstance(known.exception(), BuildInterrupted)):
        extra = ("-O2", "-ffp-contract=fast", f"-I{source.parent}")  # unrolled by hand, with fused multiply-adds
        known = _workers(os.getpid()).submit(_build, command, source.read_text(), extra)
        _kernel_libraries[command, source] = known
    return known


@functools.lru_cache(maxsize=128)
def _build(command: CompilerCommand, text: str, extra_flags: tuple[str, ...]) -> bytes:
    try:
        with scratch.temporary_folder() as folder:
            result = _run_compiler(command, text, extra_flags, Path(folder))
            if result.returncode not in (0, *_CTRL_C) and not _ERROR_AT_A_LINE.search(result.stderr):
                result = _run_compiler(command, text, extra_flags, Path(folder))  # it may have run out of memory
            if result.returncode == 0:
                return Path(folder, _BINARY).read_bytes()
    except (OSError, CompileError) as error:
        raise BuildInterrupted(f"A kernel cannot be built: {error}. Check CXX, and that TMPDIR has room.") from None
    if "Python.h" in result.stderr:
        raise CompileError("A kernel cannot be built without Python's headers. Install them (Debian: python3-dev).")
    errors = [line for line in result.stderr.splitlines() if "error" in line][:5] or result.stderr.splitlines()[-5:]
    raise (CompileError if _ERROR_AT_A_LINE.search(result.stderr) else BuildInterrupted)(
        f"{command.compiler} could not build a kernel:\n"
        + "\n".join(errors or [f"It ended with the code {result.returncode}."])
        + "\nSet CXX to a compiler that supports C++20 and OpenMP, or set backend='eager'."
    )


def _run_compiler(
    command: CompilerCommand, text: str, extra_flags: tuple[str, ...], folder: Path
) -> "subprocess.CompletedProcess[str]":
    source = folder / "kernels.cpp"
    source.write_text(text)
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
        _BINARY,
        *_linking(command, folder),
    ]
    return _run(arguments, folder, _BINARY)


def _linking(command: CompilerCommand, folder: Path) -> Sequence[str]:
    """The linker's arguments, with an empty stub of the same name in place of torch's libraries.

    Reading their symbols takes as long as compiling a small module. The real ones are loaded with torch anyway.
    """
    if sys.platform != "linux" or f"-l{PYTHON_LIBRARY}" not in command.linking:
        return command.linking
    name = f"lib{PYTHON_LIBRARY}.so"
    (folder / "empty.cpp").touch()
    arguments = [command.compiler, "-shared", "-nostdlib", "empty.cpp", f"-Wl,-soname,{name}", "-o", name]
    if _run(arguments, folder, name).returncode:
        return command.linking
    others = [word for word in command.linking if not word.startswith(("-ltorch", "-lc10"))]
    return ["-Wl,--push-state,--no-as-needed", name, "-Wl,--pop-state", *others]


def _run(arguments: Sequence[str], folder: Path, output: str) -> "subprocess.CompletedProcess[str]":
    """Run the compiler. No output counts as failure, as exit codes read 0 if SIGCHLD is ignored or children reaped."""
    result = subprocess.run(
        arguments, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    if result.returncode == 0 and not (folder / output).exists():
        result.returncode = 1
    return result
