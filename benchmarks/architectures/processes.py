"""Giving each measurement a process of its own, without paying for the imports each time.

There are two servers, which import everything once and then fork for each measurement. One is for cold starts and the
other for restarts. They start separately, so they share no addresses, and only the first ever compiles.
"""

import gc
import multiprocessing
import os
import resource
import signal
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch import nn

from architectures import flops, measure, subjects
from architectures.measure import Row
from magi_compiler import CompileConfig, get_compile_config, magi_compile

_WAITING_FACTOR = 5  # a process that hangs uses no CPU, so it is stopped after this many times its limit
_built_headers: dict[Any, Any] = {}


class Server:
    def __init__(self, prepare: Callable[..., None], *arguments: Any) -> None:
        context = multiprocessing.get_context("spawn")
        self._pool = ProcessPoolExecutor(1, context, initializer=_start, initargs=(prepare, *arguments))

    def run(self, step: Callable[[Row], Row], case: Row, cache: str, seconds: int) -> Row:
        """The step's columns, or a "reason" if its process died."""
        return self._pool.submit(_forked, step, case, cache, seconds).result()

    def names(self, library: str) -> list[str]:
        return self._pool.submit(_names, library).result()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


def _start(prepare: Callable[..., None], *arguments: Any) -> None:
    torch.set_num_threads(1)  # a fork would wait for ever for OpenMP threads that its parent had started
    prepare(*arguments)


def _names(library: str) -> list[str]:
    return subjects.library(library).names()


def prepare_for_restarts(libraries: list[str]) -> None:
    for name in libraries:
        subjects.library(name).names()
    measure.use_other_models()
    gc.freeze()


def prepare_for_cold_starts(libraries: list[str], backends: list[str]) -> None:
    """Compile a small model, so that the compiler's own imports and its C++ header are ready in each fork."""
    for name in libraries:
        subjects.library(name).names()
    subjects.build("transformers/gpt2")  # for the imports that most of its models share
    if "inductor" in backends:
        _build_header()
    with tempfile.TemporaryDirectory() as cache:
        for backend in backends:
            _configure(get_compile_config(), backend, cache)
            model = magi_compile(nn.Sequential(nn.Linear(32, 32), nn.GELU()).eval())
            flops.compiled_share(model, model[0], {"input": torch.ones(8, 32)})
    gc.freeze()


def _build_header() -> None:
    from magi_compiler._torch.inductor import codegen
    from magi_compiler.backends.inductor.cpp import toolchain

    with codegen.settings({}, trust_cpu_flags=True):
        command = codegen.compiler_command()
    toolchain.start_header(command)
    toolchain._headers[command].process.wait()
    _built_headers.update(toolchain._headers)


def _configure(config: CompileConfig, backend: str, cache: str) -> None:
    config.backend, config.cache_root_dir = backend, cache


def _forked(step: Callable[[Row], Row], case: Row, cache: str, seconds: int) -> Row:
    reader, writer = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=_child, args=(writer, step, case, cache, seconds))
    child.start()
    writer.close()
    try:
        return reader.recv()
    except EOFError:
        child.join()
        if child.exitcode in (-signal.SIGXCPU, -signal.SIGALRM):
            return {"reason": f"{step.__name__} passed its limit of {seconds} s", "timed_out": True}
        return {"reason": f"{step.__name__} ended with exit code {child.exitcode}"}
    finally:
        child.join()


def _child(writer: Connection, step: Callable[[Row], Row], case: Row, cache: str, seconds: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds + 5))
    signal.alarm(seconds * _WAITING_FACTOR)
    gc.set_threshold(100_000)  # the process is short-lived
    torch.set_num_threads(1)  # this renews torch's pool after the fork, which autograd's threads would race to do
    if _built_headers:  # a fork forgets its parent's builds, but this one has ended
        from magi_compiler.backends.inductor.cpp import toolchain

        toolchain._headers.update(_built_headers)
    _configure(get_compile_config(), case["backend"], cache)
    row = step(case)
    writer.send(row | {f"{step.__name__}_cpu_seconds": round(sum(os.times()[:4]), 1)})
