"""`compile_on_miss="background"`: a miss is answered eagerly, a worker compiles, and a later call runs compiled."""

import copy
import functools
import os
import pickle
import signal
import socket
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from support import Stack, agrees, close, compiled_and_eager, gradients, settings
from torch import nn

from magi_compiler import CompileConfig, MagiError, MagiWarning, explain, magi_compile, wait_for_compiles
from magi_compiler.compiler import driver
from magi_compiler.compiler.background import jobs, process, task
from magi_compiler.errors import CacheMissError, ConfigError

X = torch.randn(4, 8)
ON_LINUX = pytest.mark.skipif(sys.platform != "linux", reason="it needs /proc, and a worker that is a plain fork")


@pytest.fixture(scope="module", autouse=True)
def compiler_is_imported():
    """Or each worker would import it."""
    agrees(magi_compile(lambda x: x + 1, config_patch=settings(backend="eager", disable_cache=True)), X)


@pytest.fixture(autouse=True)
def background(cache, monkeypatch):
    monkeypatch.setenv("MAGI_COMPILE_COMPILE_ON_MISS", "background")
    monkeypatch.setattr(process, "NICENESS", 0)  # other tests keep the cores busy
    yield
    for job in list(jobs._State.jobs.values()):
        job.backlog.cancel(job)


@pytest.fixture
def in_worker(monkeypatch):
    """Takes a function for each later worker to call just before it compiles."""
    monkeypatch.setattr(task, "needs_new_interpreter", lambda: False)
    original = task._compile
    return lambda first: monkeypatch.setattr(task, "_compile", lambda *args: (first(), original(*args))[1])


@pytest.fixture
def gate(in_worker, tmp_path):
    """Workers wait until `open` is called. `reached` waits for one to get there, and returns its pid."""

    class Gate:
        open = (tmp_path / "open").touch

        def reached(self):
            until(lambda: list(tmp_path.glob("*.pid")))
            return int(next(tmp_path.glob("*.pid")).stem)

    in_worker(lambda: ((tmp_path / f"{os.getpid()}.pid").touch(), until((tmp_path / "open").exists)))
    return Gate()


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def wait():
    assert wait_for_compiles(600)


def counts(target):
    """Workers, programs picked up, and eager calls. This process itself has compiled nothing."""
    report = explain(target)
    assert report.traces == report.piece_compiles == 0, report
    return report.background_compiles, report.cache_hits, report.eager_calls


def settled(target, call, most_rounds):
    """Repeats the call until none of it runs eagerly, or starts a worker."""
    for _ in range(most_rounds + 1):
        workers, _, eager_calls = counts(target)
        call()
        wait()
        if counts(target)[::2] == (workers, eager_calls):
            assert explain(target).unique_pieces > 0
            return explain(target)
    pytest.fail(str(explain(target)))


@contextmanager
def one_warning(*words):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    (message,) = [str(each.message) for each in caught if each.category is MagiWarning]
    assert all(each in message for each in words), message


def test_a_miss_is_eager_and_a_later_call_is_compiled(backend):
    model, eager = compiled_and_eager(Stack(boundary=True).requires_grad_(False))
    close(model(X), eager(X))
    assert counts(model) == (1, 0, 1)
    wait()
    for x in (X, torch.randn(9, 8)):
        close(model(x), eager(x))
    assert counts(model) == (1, 1, 1) and "background compiles 1" in str(explain(model))
    assert {piece.backend for piece in explain(model).variants[0].pieces} == {backend}


def test_training():
    model, eager = compiled_and_eager(Stack(boundary=True))
    for _ in range(2):
        close(gradients(model, X), gradients(eager, X))
        for each in (model, eager):  # while the worker compiles
            torch.optim.SGD(each.parameters(), lr=0.01).step()
        wait()
    assert counts(model) == (1, 1, 1)


def test_a_stored_program_needs_no_worker():
    agrees(magi_compile(Stack(), config_patch=settings(compile_on_miss=True)).forward, X)
    agrees((model := magi_compile(Stack())).forward, X)
    assert counts(model) == (0, 1, 0) and wait_for_compiles(0)


def test_misses_of_one_kind_start_one_worker_and_look_nothing_up(gate, monkeypatch):
    looks, look_up = [], driver.look_up
    monkeypatch.setattr(driver, "look_up", lambda *args: looks.append(1) or look_up(*args))
    model, eager = compiled_and_eager(Stack().requires_grad_(False))
    requests = [torch.randn(rows, 8) for rows in range(2, 42)]
    with ThreadPoolExecutor(4) as pool:
        close(list(pool.map(model, requests)), list(map(eager, requests)))
    assert counts(model)[:2] == (1, 0) and len(looks) == 1
    assert not wait_for_compiles(0) and not wait_for_compiles(0.05)
    gate.open()
    wait()  # the thread that forked has ended
    eager_calls = counts(model)[2]
    close(list(map(model, requests)), list(map(eager, requests)))
    assert counts(model) == (1, 1, eager_calls)


def test_each_kind_gets_a_worker_while_there_is_room(gate, monkeypatch):
    monkeypatch.setattr(jobs, "MOST_WORKERS", 2)
    fn = magi_compile(lambda x: x + 1)
    for expected in ((2, 0, 3), (3, 2, 4), (3, 3, 4)):
        for x in (X, X[:1], X.double()):
            agrees(fn, x)
        assert counts(fn) == expected
        gate.open()
        wait()


def test_the_worker_sees_the_call_as_it_was_before(gate):
    def step(x, history):
        history.append(x.add_(1) * len(history))
        return history[-1]

    fn = magi_compile(step)
    fn(X.clone(), [X])
    gate.open()
    wait()
    close(fn(x := X.clone(), history := [X]), X + 1)
    close((x, history), (X + 1, [X, X + 1]))
    assert counts(fn) == (1, 1, 1)


def test_sizes_that_never_come_again_still_become_dynamic():
    fn = magi_compile(lambda x: x.sin())
    for rows in range(2, 7):
        agrees(fn, torch.randn(rows, 8))
        wait()
    assert counts(fn) == (2, 1, 2)


def test_a_value_that_keeps_changing_stops_at_max_variants():
    fn = magi_compile(lambda x, name: x + len(name), config_patch=settings(max_variants=2))
    with one_warning("has 2 variants", "name"):
        for name in "abcde":
            agrees(fn, X, name)
            wait()
    assert counts(fn) == (2, 0, 5)


class Noisy(nn.Linear):
    def forward(self, x):
        x = super().forward(x).tanh()
        print(end=".")
        return x * 2


def test_graph_breaks(capsys):
    model, eager = compiled_and_eager(
        nn.Sequential(*(Noisy(8, 8) for _ in range(4))), config_patch=settings(fullgraph=False)
    )
    expected, calls = eager(X), []
    report = settled(model, lambda: calls.append(close(model(X), expected)), most_rounds=4)
    assert len(report.breaks) == 1 and report.background_compiles <= 5  # the layers share their workers
    assert capsys.readouterr().out == "." * 4 * (1 + len(calls))


def small_llama():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=1, initializer_range=0.2, **sizes)
    return transformers.LlamaForCausalLM(config).eval()


@pytest.mark.slow
def test_a_model_of_diffusers():
    diffusers = pytest.importorskip("diffusers")
    model, eager = compiled_and_eager(diffusers.AutoencoderKL(block_out_channels=(32,)).eval().requires_grad_(False))
    latents = torch.randn(1, 4, 8, 8)
    settled(model, lambda: close(model.decode(latents).sample, eager.decode(latents).sample), most_rounds=1)


@pytest.mark.slow
@pytest.mark.parametrize("is_moved", [False, True], ids=["forked", "in a new interpreter"])
def test_generate(is_moved, monkeypatch):
    monkeypatch.setattr(task, "needs_new_interpreter", lambda: is_moved)
    model, eager = compiled_and_eager(small_llama())
    options = {"input_ids": torch.arange(3, 9)[None], "min_new_tokens": 5, "max_new_tokens": 5, "do_sample": False}
    expected = eager.generate(**options)
    report = settled(model, lambda: close(model.generate(**options), expected), most_rounds=2)
    assert report.background_compiles == report.cache_hits == 2 and not report.breaks


def test_a_call_that_raises_ends_its_worker():
    fn = magi_compile(lambda x: x @ X)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        fn(X)
    assert wait_for_compiles(0)
    assert not settled(fn, lambda: agrees(fn, X.T), most_rounds=1).breaks


def test_a_workers_warning_reaches_the_caller():
    fn = magi_compile(lambda x: x + torch.ones(4, 1), dynamic_arg_dims={"x": 0})
    with one_warning("is fixed to 4"):
        settled(fn, lambda: agrees(fn, X), most_rounds=1)


def stays_eager(fn, workers, *words):
    with one_warning("could not be compiled in the background", "compile_on_miss=True", *words):
        for _ in range(5):
            agrees(fn, X)
            wait()
    assert counts(fn) == (workers, 0, 5)
    assert any(words[0] in note for note in explain(fn).notes)


def _fail():
    raise ValueError("the cause")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (_fail, "ValueError: the cause"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "killed by SIGKILL"),
        (lambda: (os.write(2, b"its last words"), os._exit(3)), "the code 3 and left no result. its last words"),
    ],
    ids=["raises", "is killed", "exits"],
)
def test_a_worker_that_fails_gives_one_warning(fault, cause, in_worker):
    in_worker(fault)
    stays_eager(magi_compile(lambda x: x + 1), 1, cause)


def test_a_break_under_fullgraph_gives_one_warning():
    stays_eager(magi_compile(Noisy(8, 8), config_patch=settings(fullgraph=True)).forward, 1, "as one graph", "print")


def test_a_program_that_cannot_be_stored_gives_one_warning():
    @torch.compiler.allow_in_graph
    def local(x):
        return x + 1

    stays_eager(magi_compile(lambda x: local(x)), 1, "cannot be stored", "local")


def test_a_cache_that_cannot_be_written_gives_one_warning(cache):
    cache.touch()
    stays_eager(magi_compile(lambda x: x + 1), 1, f"could not be written to the cache at {cache}")


def test_no_cache_gives_one_warning():
    stays_eager(magi_compile(lambda x: x + 1, config_patch=settings(disable_cache=True)), 0, "disable_cache is set")


def test_a_fork_that_fails_gives_one_warning(monkeypatch):
    def fork():
        raise OSError("no more processes")

    monkeypatch.setattr(os, "fork", fork)
    stays_eager(magi_compile(lambda x: x + 1), 0, "no more processes")


@pytest.mark.parametrize("error", [RuntimeError("another thread is forking"), BlockingIOError()])
def test_a_fork_that_fails_for_a_while_is_tried_again(error, monkeypatch):
    fn = magi_compile(lambda x: x + 1)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fork", Mock(side_effect=error))
        patch.setattr(jobs, "_PAUSE_SECONDS", 0)
        agrees(fn, X)
        with one_warning("No worker can be started"):
            for _ in range(4):
                agrees(fn, X)
    assert settled(fn, lambda: agrees(fn, X), most_rounds=1).background_compiles == 1


def test_a_program_that_never_fits_gives_one_warning(in_worker):
    model = magi_compile(Stack(depth=1))
    in_worker(lambda: setattr(model.layers[0], "scale", 2.0))
    stays_eager(model.forward, 4, "does not fit this process", "scale: 2.0 -> 0.5")


@ON_LINUX
def test_a_worker_that_waits_for_a_lock_of_another_thread_is_replaced(in_worker, monkeypatch):
    monkeypatch.setattr(process, "STALL_SECONDS", 1)
    fn, lock = magi_compile(lambda x: x + 1), threading.Lock()
    in_worker(lambda: (os.posix_spawnp("true", ["true"], {}), lock.acquire()))  # an ended child is no reason to wait
    with lock:
        agrees(fn, X)
    wait()
    monkeypatch.setattr(process, "STALL_SECONDS", 30)
    assert settled(fn, lambda: agrees(fn, X), most_rounds=1).background_compiles == 2


def test_a_worker_is_forked_while_other_threads_compute_and_draw(in_worker):
    def work():
        while not done.is_set():
            torch.randn(512, 512).square().sum()

    in_worker(lambda: torch.ones(2**20).sum())  # enough to wake OpenMP's threads
    torch.ones(2**20).sum()
    fn, done, other = magi_compile(lambda x: x + 1), threading.Event(), threading.Thread(target=work)
    other.start()
    try:
        close(fn(X), X + 1)
    finally:
        done.set(), other.join()
    wait()
    agrees(fn, X)
    assert counts(fn) == (1, 1, 1)


def test_a_program_that_ignores_sigchld():
    before = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        fn = magi_compile(lambda x: x + 1)
        settled(fn, lambda: agrees(fn, X), most_rounds=1)
    finally:
        signal.signal(signal.SIGCHLD, before)


def test_the_worker_is_not_among_the_programs_children(gate):
    if (program := os.fork()) == 0:  # a process with no children of pytest's
        try:
            fn = magi_compile(lambda x: x + 1)
            fn(X), gate.reached()
            with pytest.raises(ChildProcessError):
                os.waitpid(-1, os.WNOHANG)
            gate.open(), wait(), agrees(fn, X)
            os._exit(0 if counts(fn) == (1, 1, 1) else 2)
        finally:
            os._exit(1)
    assert os.waitpid(program, 0)[1] == 0


def test_a_forked_process_has_workers_of_its_own(gate):
    fn = magi_compile(lambda x: x + 1)
    fn(X)
    if (child := os.fork()) == 0:
        try:
            is_free = wait_for_compiles(0)
            agrees(fn, X), gate.open(), wait(), agrees(fn, X)
            os._exit(0 if is_free and counts(fn) == (2, 1, 2) else 2)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    wait()
    agrees(fn, X)
    assert counts(fn) == (1, 1, 1)


def resident_bytes(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


@ON_LINUX
def test_the_worker_holds_no_weights_and_no_connections_and_has_a_low_priority(gate, monkeypatch):
    monkeypatch.setattr(process, "NICENESS", 1)
    model = magi_compile(nn.Embedding(2**20, 64, _weight=torch.ones(2**20, 64)))
    ours, theirs = socket.socketpair()
    model(torch.tensor([1, 2]))
    worker = gate.reached()
    assert resident_bytes(worker) < resident_bytes("self") - 0.9 * model.weight.nbytes
    assert os.getpriority(os.PRIO_PROCESS, worker) > os.getpriority(os.PRIO_PROCESS, 0)
    with theirs:
        ours.close(), theirs.settimeout(60)
        assert theirs.recv(1) == b""
    gate.open()
    wait()
    close(model(torch.tensor([1, 2])), torch.ones(2, 64))
    assert counts(model) == (1, 1, 1)


def test_a_worker_that_reads_a_large_tensor_is_replaced_by_one_that_keeps_it(in_worker, tmp_path):
    fn, table = magi_compile(lambda x: x + 1), torch.ones(2**16)
    in_worker(lambda: (tmp_path / "read").write_text(str(table.sum().item())))
    assert settled(fn, lambda: agrees(fn, X), most_rounds=2).background_compiles == 2
    assert (tmp_path / "read").read_text() == "65536.0"


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


@ON_LINUX
def test_the_worker_dies_with_its_parent(gate):
    if (parent := os.fork()) == 0:
        try:
            magi_compile(lambda x: x + 1)(X)
            time.sleep(600)
        finally:
            os._exit(1)
    assert is_running(worker := gate.reached())
    os.kill(parent, signal.SIGKILL), os.waitpid(parent, 0)
    until(lambda: not is_running(worker))


# A script with no `if __name__ == "__main__"`, which must not run twice.
SCRIPT = """
    import dataclasses, threading
    import layers
    from magi_compiler import register_pass, wait_for_compiles
    from magi_compiler.compiler.background import process, task

    with open("runs", "a") as file:
        file.write("run ")
    process.NICENESS = 0
    task.needs_new_interpreter = lambda: os.environ["IS_MOVED"] == "True"
    layers.SHIFT, layers.Layer.gain = 3, 2.0
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)

    @magi_register_custom_op("script::wave", is_subgraph_boundary=True)
    def wave(x: Tensor) -> Tensor:
        return x.sin()

    @torch.library.custom_op("script::twice", mutates_args=())
    def twice(x: Tensor) -> Tensor:
        return x.repeat(1, 2)

    twice.register_fake(lambda x: x.new_empty(x.shape[0], 2 * x.shape[1]))
    register_pass(lambda module: None, name="idle")

    def save(ctx, inputs, output):
        ctx.save_for_backward(inputs[0])

    wave.register_autograd(lambda ctx, grad: grad * ctx.saved_tensors[0].cos(), setup_context=save)

    @dataclasses.dataclass
    class Cache:
        rows: Tensor
        steps: list

    @magi_compile
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.lock = layers.Layer(256, 256), threading.Lock()
            self.normed, self.requests = nn.utils.parametrizations.weight_norm(nn.Linear(256, 256)), (n for n in [1])
            self.last = lambda x: inlined(torch.ops.script.twice(child(x))) + offset

        def forward(self, x: Tensor, cache: Cache):
            cache.rows[len(cache.steps)] = x[0]
            cache.steps.append("done")
            return self.last(wave(self.normed(self.layer(x))))

    inlined = magi_compile(lambda x: x + 1, enable_if=lambda: False)
    child = magi_compile(nn.Tanh(), enable_if=lambda: False)
    model, offset, x = Model(), torch.randn(512), torch.randn(4, 256)
    with torch.inference_mode(), torch.autocast("cpu"):
        for _ in range(2):
            mine, eagers = Cache(torch.zeros(2, 256), []), Cache(torch.zeros(2, 256), [])
            same(model(x, mine), model.forward.original(x, eagers))
            assert torch.equal(mine.rows, eagers.rows) and mine.steps == eagers.steps
            wait_for_compiles()
    emit(model)
"""
LAYERS = """
    SHIFT = 0

    class Layer(nn.Linear):
        def forward(self, x):
            return super().forward(x) * self.gain + SHIFT
"""


@pytest.mark.parametrize(
    "is_moved", [pytest.param(False, marks=pytest.mark.slow), True], ids=["forked", "in a new interpreter"]
)
def test_a_script_with_its_own_classes_and_ops(project, is_moved):
    project.write("main.py", SCRIPT)
    project.write("layers.py", LAYERS)
    found = project.run(IS_MOVED=is_moved, GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo")
    names = ("traces", "background_compiles", "cache_hits", "eager_calls", "notes", "stderr")
    assert [found[name] for name in names] == [0, 1, 1, 1, [], ""]
    assert (project.folder / "runs").read_text() == "run "


def test_a_call_that_cannot_be_carried_gives_one_warning(monkeypatch):
    class Unpicklable:
        def __reduce__(self):
            return _fail, (), None, [1]  # the items of a list must come as an iterator

    monkeypatch.setattr(task, "needs_new_interpreter", lambda: True)
    held = Unpicklable()
    stays_eager(magi_compile(lambda x: x + (held is None)), 1, "cannot be carried to a new interpreter", "Pickling")


def test_a_break_that_a_missing_object_may_have_caused_is_not_stored(monkeypatch, cache):
    original, model = task._finish, Noisy(8, 8)
    monkeypatch.setattr(task, "needs_new_interpreter", lambda: False)
    monkeypatch.setattr(task, "_finish", lambda *args: original(*args, ["socket.socket"]))
    fn = magi_compile(lambda x: model(x))
    with one_warning("has a graph break", "could not be carried to the worker: socket.socket"):
        for _ in range(2):
            agrees(fn, X)
            wait()
    assert not list(cache.rglob("*.program"))


def test_where_there_is_a_gpu_the_worker_becomes_a_new_interpreter(monkeypatch):
    for has_gpu in (False, True):
        monkeypatch.setattr(torch.accelerator, "is_available", functools.partial(bool, has_gpu))
        assert task.needs_new_interpreter() == (has_gpu or sys.platform != "linux")


@pytest.mark.parametrize(
    ("text", "value"),
    [("Background", "background"), (" background ", "background"), ("0", False), ("Off", False), ("true", True)],
)
def test_the_setting_is_read_loosely(text, value, monkeypatch):
    monkeypatch.setenv("MAGI_COMPILE_COMPILE_ON_MISS", text)
    for config in (CompileConfig(), CompileConfig(compile_on_miss=text)):
        found = pickle.loads(pickle.dumps(copy.deepcopy(config))).compile_on_miss
        assert (found, type(found)) == (value, type(value))


def test_bad_settings():
    with pytest.raises(ConfigError, match="cannot be 'backgroud'.*True, False or 'background'"):
        CompileConfig(compile_on_miss="backgroud")
    with pytest.raises(MagiError, match="model_cpu_offload cannot be combined with compile_on_miss='background'"):
        magi_compile(Stack(), config_patch=settings(offload_config={"model_cpu_offload": True}))
    with pytest.raises(CacheMissError):
        magi_compile(Stack(), config_patch=settings(assert_cache_hit=True))(X)


@pytest.mark.parametrize("timeout", [-1, "5", float("nan")])
def test_a_bad_timeout(timeout):
    with pytest.raises(ConfigError, match="timeout cannot be .* Give a number of seconds"):
        wait_for_compiles(timeout)


def test_a_pickled_module_keeps_the_setting(monkeypatch):
    monkeypatch.delenv("MAGI_COMPILE_COMPILE_ON_MISS")
    model = pickle.loads(pickle.dumps(magi_compile(Stack(), config_patch=settings(compile_on_miss="background"))))
    assert settled(model, lambda: agrees(model.forward, X), most_rounds=1).background_compiles == 1
