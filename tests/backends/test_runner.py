"""The native runner of CPU inference pieces, beside its Python fallback and eager."""

import ctypes
import os
import re
import tempfile
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from support import close, compiled_only
from torch import Tensor, nn
from torch.nn import functional as F

from magi_compiler import explain, magi_compile, magi_register_custom_op
from magi_compiler.backends.inductor.cpp.parallel_regions import threaded_by_size
from magi_compiler.backends.inductor.load import binaries
from magi_compiler.kernels.native import NativeFunction
from magi_compiler.kernels.sites.linear import LinearSite
from magi_compiler.runtime import plan, plan_runner

KEPT, INSIDE = [], []


@magi_register_custom_op("runner::keep")
def keep(x: Tensor) -> Tensor:
    KEPT.append(x)
    while INSIDE:
        INSIDE.pop()()
    return x + 1


class Mixed(nn.Module):
    """Has fused kernels, a call site, a library's product, an op of ATen's and one of a user's, views and a write."""

    def __init__(self):
        super().__init__()
        self.table, self.linear = nn.Embedding(50, 64), nn.Linear(64, 64)
        self.scale = nn.Parameter(torch.rand(64))

    def forward(self, ids: Tensor, divisors: Tensor, calls: Tensor):
        calls += 1
        x = self.table(ids // divisors)
        h = self.linear(F.layer_norm(x, (64,))).view(-1, 8, 8)
        scores = torch.bmm(h, h.sin().transpose(1, 2)).flatten(1)
        joined = torch.cat([keep(x * 2) * self.scale, scores.cumsum(1)], 1) + x.repeat(1, 2)
        return joined[1:, 3:], joined.sum(1) * torch.tensor([0.5]), h


def inputs(rows):
    return torch.randint(50, (rows,)), torch.ones(rows, dtype=torch.long), torch.zeros(())


def check(model, rows):
    ids, divisors, calls = inputs(rows)
    with torch.no_grad():
        found = model(ids, divisors, calls)
        assert calls == 1
        close(found, model.forward.original(ids, divisors, calls), atol=1e-3)
    return found


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return tmp_path_factory.mktemp("runner")


@pytest.fixture
def plans(monkeypatch):
    """Each plan that the native runner is given."""
    if plan_runner.native_runner() is None:
        assert not os.environ.get("CI"), "the native runner was not built"
        pytest.skip("the native runner was not built")
    found, real = [], plan_runner.load_plan
    monkeypatch.setattr(plan_runner, "load_plan", lambda steps, *rest: found.append(steps) or real(steps, *rest))
    return found


@pytest.fixture
def model(inductor, stored, monkeypatch):
    """It is compiled once, for a small first call, and loaded by each later test."""
    monkeypatch.setenv("MAGI_COMPILE_CACHE_ROOT_DIR", str(stored))
    yield magi_compile(Mixed().eval(), dynamic_arg_dims={"ids": 0, "divisors": 0})
    KEPT.clear()


@pytest.fixture(params=["native", "python"])
def either(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(plan_runner, "native_runner", lambda: None)
    else:
        request.getfixturevalue("plans")


def test_all_sizes_agree_with_eager_and_outputs_stay_the_callers(model, either):
    results = [check(model, rows) for rows in (3, 4, 9000, 5, 70)]
    copies = [[each.clone() for each in result] for result in results]
    check(model, 70)
    close(results, copies, rtol=0, atol=0)
    assert all(each.untyped_storage().resizable() for result in results for each in result)
    assert all(each.untyped_storage().resizable() for each in KEPT)  # which an arena is not
    compiled_only(model, pieces=1)


def test_intermediates_share_an_arena(model, plans):
    check(model, 3)
    (steps,) = plans
    assert {step.kind for step in steps.steps} == {plan.KERNEL, plan.SITE, plan.PYTHON, plan.RETURN}
    assert len([storage for storage in steps.storages if storage.place >= 0]) > 1


def test_a_small_first_call_leaves_threading_to_each_call(model):
    check(model, 3)
    code = explain(model).variants[0].pieces[0].texts["generated code"]
    kernels = [kernel for kernel in code.split("'''")[1::2] if "ks0" in kernel]
    assert kernels
    for kernel in kernels:
        conditions = re.findall(r"in_parts\(.*ks0.* >= 16384 \?", threaded_by_size(kernel))
        assert len(conditions) == kernel.count("omp for") > 0


def test_each_thread_gets_its_own_results_and_errors(model, either):
    check(model, 3)
    check(model, 2000)  # or the check of pieces would meet the faulty operands first, and raise eager's error
    start = threading.Barrier(4)

    def serve(fault):
        start.wait()
        for _ in range(10):
            ids, divisors, calls = inputs(2000)
            if fault is None:
                check(model, 2000)
                continue
            ids[-1], divisors[-1] = (50, 1) if fault is IndexError else (1, 0)
            with torch.no_grad(), pytest.raises(fault, match="index out of bounds|ZeroDivisionError"):
                model(ids, divisors, calls)

    # Before 2.13, Inductor's kernels do not survive an integer division by zero.
    faults = [None, IndexError, None, RuntimeError if torch.__version__ >= "2.13" else None]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(serve, faults))


def test_a_call_from_inside_a_call(model, plans):
    check(model, 3)
    INSIDE.append(lambda: check(model, 40))
    check(model, 30)
    assert not INSIDE


def test_an_op_may_move_a_weight_that_it_was_not_given(model, plans):
    def move(weight):
        old = weight.data
        weight.data = old.clone()
        KEPT.append(old.fill_(torch.nan))

    check(model, 3)
    INSIDE.append(lambda: move(model.scale))
    check(model, 3)
    assert not INSIDE


def test_inputs_are_let_go_after_an_error(model, plans):
    check(model, 3)
    ids, divisors, calls = inputs(3)
    ids[0], seen = 50, weakref.ref(ids)
    idle = len(plan_runner.memory.arenas.idle)
    with torch.no_grad(), pytest.raises(IndexError):
        model(ids, divisors, calls)
    del ids
    assert seen() is None and len(plan_runner.memory.arenas.idle) == idle


@pytest.mark.parametrize("status", [1, 2], ids=["declined", "no memory"])
def test_a_site_is_asked_for_each_class_of_sizes_and_may_decline(model, plans, status, monkeypatch):
    asked, entered = [], []
    entry = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(lambda call: entered.append(1) or status)
    library = SimpleNamespace(address=lambda name: ctypes.cast(entry, ctypes.c_void_p).value, run=None)
    function = NativeFunction(library, "entry", [], None, None)
    monkeypatch.setattr(LinearSite, "function_for", lambda site, x, *others: asked.append(len(x)) or function)
    monkeypatch.setattr(LinearSite, "run", lambda site, x, weight, bias, *others: F.linear(x, weight, bias))
    if status == 2:
        with pytest.raises(MemoryError):
            check(model, 3)
        return
    for rows in (3, 5, 4, 7, 3, 8):
        check(model, rows)
    assert (asked, len(entered)) == ([3, 5, 8], 6 + explain(model).piece_checks)


def test_reductions_that_were_traced_small_are_right_at_any_size(inductor):
    def reduce(x):
        return x.sum(), x.var(), x.argmax(), x.amax(0), x.softmax(1), x.t().contiguous().exp()

    compiled = magi_compile(reduce, dynamic_arg_dims={"x": [0, 1]})
    for shape in [(3, 5), (2, 2), (700, 33), (3, 1300)]:
        x = torch.randn(shape)
        close(compiled(x), reduce(x), atol=1e-3)
    compiled_only(compiled)


def test_collapsed_loops_are_divided_among_any_number_of_threads(inductor):
    def nests(x):
        return x.transpose(0, 2).contiguous().exp(), x.softmax(2), x[:, 1:].sin().sum(2), x.sum() + x.permute(1, 0, 2)

    compiled, before = magi_compile(nests, dynamic_arg_dims={"x": [0, 1, 2]}), torch.get_num_threads()
    try:
        for threads, shape in [
            (2, (3, 5, 7)),
            (3, (5, 37, 203)),
            (7, (2, 3, 9001)),
            (5, (211, 3, 67)),
            (1, (9, 99, 35)),
        ]:
            torch.set_num_threads(threads)
            x = torch.randn(shape)
            for _ in range(2):  # the second keeps the threads in one parallel region
                close(compiled(x), nests(x), atol=1e-2)
    finally:
        torch.set_num_threads(before)
    code = compiled_only(compiled, traces=1).variants[0].pieces[0].texts["generated code"]
    assert "collapse(" in code and "collapse(" not in (rewritten := threaded_by_size(code))
    assert "omp parallel if(" in rewritten  # the whole sum's, for which the runner leaves its own


def test_a_scatter_that_was_traced_small_keeps_eagers_order(inductor):
    def scatter(x, index):
        return x.new_zeros(4, 16).index_add(0, index, x), x.new_zeros(4, 16).scatter(0, index[:, None].expand_as(x), x)

    compiled = magi_compile(scatter, dynamic_arg_dims={"x": 0, "index": 0})
    for rows in (5, 30000):
        x, index = torch.randn(rows, 16), torch.randint(4, (rows,))
        close(compiled(x, index), scatter(x, index), rtol=0, atol=0)
    compiled_only(compiled)


@pytest.mark.parametrize("under_perf", [False, True])
def test_binaries_have_names_and_stay_on_disk_only_for_perf(model, under_perf, tmp_path, monkeypatch):
    monkeypatch.setattr(binaries, "_kernels", {})
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.delenv("PERF_BUILDID_DIR", raising=False)
    monkeypatch.setenv("PYTHONPERFSUPPORT", "1" if under_perf else "0")
    check(model, 3)
    kept = [file.read_bytes() for file in tmp_path.glob("magi-fused-*.so")]
    assert any(b"cpp_fused_" in each for each in kept) if under_perf else not kept
