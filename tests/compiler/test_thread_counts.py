"""One program serves every thread count."""

import multiprocessing
import threading
from contextlib import contextmanager

import pytest
import torch
from support import agrees, compiled_only, settings
from torch import nn
from torch.nn.attention.flex_attention import flex_attention

from magi_compiler import MagiError, backends, magi_compile, register_backend
from magi_compiler.backends.eager import EagerBackend
from magi_compiler.backends.inductor.cpp.parallel_regions import for_any_thread_count


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


class Model(nn.Linear):
    def forward(self, x: torch.Tensor):
        h = super().forward(x).tanh()
        return h * 2, (h * h).sum(), h.var()  # each thread has a partial result of its own


def test_workers_that_are_forked_after_a_warm_up_trace_nothing(inductor):
    model, x = magi_compile(Model(16, 64).requires_grad_(False)), torch.randn(2048, 16)

    def work(count):
        torch.set_num_threads(count)
        agrees(model.forward, x)
        compiled_only(model, traces=1, piece_compiles=1)  # those of the warm-up

    def serve():
        with threads(1):
            model(x)
            for count in (2, 7):
                worker = multiprocessing.get_context("fork").Process(target=work, args=(count,))
                worker.start(), worker.join(120), worker.kill()
                codes.append(worker.exitcode)

    codes, server = [], threading.Thread(target=serve)  # OpenMP has no pool for a new thread, so it may fork
    server.start(), server.join()
    assert codes == [0, 0]
    code = compiled_only(model, traces=1, piece_compiles=1).variants[0].pieces[0].texts["generated code"]
    assert "omp parallel" in code and "num_threads(" not in code


def test_a_stored_program_serves_another_count():
    def function(x):
        return x.sin() + 1

    for count, traces in ((2, 1), (3, 0)):
        with threads(count):
            agrees(fn := magi_compile(function), torch.randn(4))
        compiled_only(fn, traces=traces, cache_hits=1 - traces)


@pytest.mark.slow
def test_flex_attention_has_a_buffer_for_each_thread(inductor):
    fn = magi_compile(lambda q: flex_attention(q, q, q))
    for count in (1, 7):
        with threads(count), torch.no_grad():
            agrees(fn, torch.randn(4, 4, 64, 16))
    compiled_only(fn, traces=1)


def test_an_unknown_way_to_count_threads_is_an_error():
    with pytest.raises(MagiError, match="thread count built in"):
        for_any_thread_count("float buffers[4]; buffers[at::get_thread_num()] = 0;")


@pytest.mark.parametrize(
    "values",
    [
        {"backend": "registered"},
        {"enable_inductor_max_autotune": True},
        {"inductor_options": "max-autotune"},
        {"inductor_options": {"cpp.threads": 2}},
    ],
    ids=str,
)
def test_code_that_may_have_the_count_built_in_is_traced_for_each(values, monkeypatch):
    monkeypatch.setattr(backends, "_registered", {})
    register_backend("registered", EagerBackend)
    fn = magi_compile(lambda x: x.sin(), config_patch=settings(**values))
    for count in (2, 3, 2):
        with threads(count):
            agrees(fn, torch.randn(4))
    assert "threads: 2 -> 3" in compiled_only(fn, traces=2).reasons[1]
