"""A compile leaves the rest of the process as it was: other threads, modes, forked children and temporary files."""

import dataclasses
import gc
import multiprocessing
import os
import random
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from support import agrees, close, compiled_only, settings, unstored
from torch import Tensor, nn

from magi_compiler import MagiError, magi_compile, magi_register_custom_op, register_backend
from magi_compiler._torch import state
from magi_compiler._torch.inductor import codegen as torch_inductor
from magi_compiler.backends.eager import EagerBackend
from magi_compiler.backends.inductor import scratch
from magi_compiler.backends.inductor.cpp import toolchain
from magi_compiler.kernels.operations import Gemm
from magi_compiler.runtime import garbage

X = torch.randn(4, 8)


class Hook:
    """What the op `hooked` calls each time that a trace or a compile meets it."""

    call = None


@pytest.fixture
def hook(monkeypatch):
    return lambda function: monkeypatch.setattr(Hook, "call", function)


def _meta(x):
    Hook.call()
    return torch.empty_like(x)


@magi_register_custom_op("isolation::hooked", infer_output_meta_fn=_meta)
def hooked(x: Tensor) -> Tensor:
    return x + 1


@contextmanager
def another_thread():
    """Yields a function that has the thread call something, and waits for the result."""
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        yield lambda function: pool.submit(function).result()


def draw():
    return torch.randint(2**62, ()).item(), random.random(), np.random.random()


def seed():
    torch.manual_seed(5), random.seed(5), np.random.seed(5)


@unstored
def test_a_compile_neither_rewinds_nor_takes_another_threads_random_numbers(backend, hook):
    drawn = []
    with another_thread() as call:
        hook(lambda: drawn.append(call(draw)))
        seed()
        compiled = magi_compile(lambda x: hooked(x))
        compiled(X)
        drawn.append(draw())
    seed()
    assert len(drawn) > 1 and drawn == [draw() for _ in drawn]
    compiled_only(compiled)


def test_the_call_that_compiles_draws_as_eager_does_beside_another_thread(backend):
    def function(x):
        return torch.rand_like(x) + random.uniform(0, 1) + random.randint(0, 99)

    compiled = magi_compile(function)
    with another_thread():
        (found, after), (expected, eager_after) = ((seed(), each(X), draw())[1:] for each in (compiled, function))
    close(found, expected)
    assert after == eager_after
    compiled_only(compiled)


def test_the_collector_resumes_if_one_pause_ends_as_another_begins(monkeypatch):
    first, is_enabled = garbage.uncollected(), gc.isenabled
    first.__enter__()
    with monkeypatch.context() as patch:
        patch.setattr(gc, "isenabled", lambda: [is_enabled(), first.__exit__(None, None, None)][0])
        with garbage.uncollected():
            pass
    assert gc.isenabled()


def test_a_compile_ends_while_other_garbage_keeps_coming():
    passes = []

    def litter(phase, info):
        if phase == "stop" and not gc.isenabled() and len(passes) < 30:
            passes.append(cycle := [])
            cycle.append(cycle)
            passes[-1] = None

    gc.callbacks.append(litter)
    try:
        magi_compile(lambda x: x + 1)(X)
    finally:
        gc.callbacks.remove(litter)
    assert 0 < len(passes) < 30 and gc.isenabled()


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_compile_that_raises_leaves_the_modes_as_they_were(error, hook):
    def fail():
        raise error

    class Failing(EagerBackend):
        def compile(self, piece):
            """As a backend does that runs a graph, and fails between entering a mode and leaving it."""
            torch.autocast("cpu", torch.float16, cache_enabled=False).__enter__()
            torch.set_grad_enabled(False)
            torch.set_default_dtype(torch.float64)
            fail()

    def function(x, op):
        with torch.no_grad(), torch.autocast("cpu", torch.float16):
            return op(x @ x.T)

    def modes():
        depth = torch.autocast_increment_nesting(), torch.autocast_decrement_nesting()
        return state.describe_state(), torch.get_autocast_dtype("cpu"), depth, gc.isenabled()

    register_backend("failing", Failing)
    hook(fail)
    before = modes()
    for op in (hooked, torch.sin):
        with pytest.raises((MagiError, error)):
            magi_compile(function, config_patch=settings(backend="failing", fullgraph=True))(X, op)
        assert modes() == before


def compile_in_child():
    assert gc.isenabled() and not torch.compiler.is_compiling()
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    model = nn.LayerNorm(8).requires_grad_(False)
    expected = model(X)
    close(magi_compile(model)(X), expected)
    compiled_only(model)


def exit_code_of(function):
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    child.join(120)
    code = child.exitcode
    child.kill()
    return code


def test_a_child_forked_during_a_compile_can_compile(backend, hook):
    """The fork comes in Dynamo's trace, or in the middle of AOTAutograd's."""
    codes = []

    def fork_once():
        if not codes and (backend == "eager" or torch.fx._symbolic_trace.CURRENT_PATCHER is not None):
            thread = threading.Thread(target=lambda: codes.append(exit_code_of(compile_in_child)))
            thread.start(), thread.join()

    hook(fork_once)
    close(magi_compile(lambda x: hooked(x))(X), X + 1)
    assert codes == [0]


def test_a_fork_waits_for_the_compiler_to_be_imported(project):
    script = """
        import multiprocessing, threading, time
        x = torch.ones(2)
        threading.Thread(target=magi_compile(lambda x: x + 1), args=(x,)).start()
        while "torch._dynamo" not in sys.modules:
            time.sleep(0.001)
        child = multiprocessing.get_context("fork").Process(target=magi_compile(lambda x: x + 2), args=(x,))
        child.start(), child.join(120)
        print(json.dumps({"code": child.exitcode}))
        child.kill()
    """
    project.write("main.py", script)
    assert project.run()["code"] == 0


def test_a_forked_worker_removes_its_folder_and_those_of_the_dead(tmp_path, monkeypatch):
    own = Path(scratch.new_folder()).parent
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert exit_code_of(lambda: (scratch.new_folder(), os._exit(0))) == 0
    (abandoned,) = tmp_path.iterdir()
    os.utime(abandoned, (1, 1))
    assert exit_code_of(scratch.new_folder) == 0
    assert not list(tmp_path.iterdir())
    os.utime(own, (1, 1))
    scratch._remove_abandoned(own.parent)
    assert own.exists()


def test_loading_a_training_piece_leaves_no_files(inductor):
    def files():
        model = magi_compile(nn.LayerNorm(8))
        model(X).sum().backward()
        compiled_only(model)
        return set(Path(scratch._root(os.getpid())).rglob("*"))

    assert files() == files()


@pytest.mark.parametrize(
    "failure, tries, is_remembered",
    [("kill -INT $$", 1, False), ("kill -KILL $$", 2, False), ("echo 'a.cpp:1:1: error: no' >&2; exit 1", 1, True)],
)
def test_a_failed_build_is_remembered_only_if_the_source_is_at_fault(failure, tries, is_remembered, tmp_path):
    compiler = tmp_path / "c++"
    only_kernels = 'case "$*" in *empty.*) exit 1;; esac'  # neither the linker's empty library nor a probe is a try
    compiler.write_text(f"#!/bin/sh\n{only_kernels}\necho >> {tmp_path}/tries\n{failure}\nexit 130\n")
    compiler.chmod(0o755)
    with torch_inductor.settings({}, trust_cpu_flags=True):
        command = dataclasses.replace(torch_inductor.compiler_command(), compiler=str(compiler))
    assert isinstance(toolchain.build_kernel_libraries(command, Gemm)["in_place.cpp"].exception(), MagiError)
    assert len((tmp_path / "tries").read_text()) == tries
    compiler.write_text("#!/bin/sh\nprintf built > kernels.so\n")
    assert (toolchain.build_kernel_libraries(command, Gemm)["in_place.cpp"].exception() is not None) == is_remembered


def test_a_compiles_collections_skip_older_objects():
    gc.collect()  # at which Python 3.12 freezes its immortal objects
    with garbage.collected_once():
        assert not any(each is vars(gc) for each in gc.get_objects())


@pytest.mark.parametrize("is_enabled", [True, False])
def test_a_compile_leaves_the_collector_as_it_was(is_enabled):
    (gc.enable if is_enabled else gc.disable)()
    gc.freeze()
    try:
        agrees(magi_compile(lambda x: x.sin() + 1), torch.randn(3))
        assert gc.isenabled() == is_enabled and not any(each is vars(gc) for each in gc.get_objects())
    finally:
        gc.unfreeze()
        gc.enable()
