"""Whole programs in the native runner: the plans of their pieces, joined along the glue."""

import ctypes
import os
import signal
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import close, compiled_only, run, wave
from torch import Tensor, nn
from torch.nn import functional as F

from magi_compiler import explain, magi_compile, magi_register_custom_op
from magi_compiler.runtime import joined_plan, memory, plan, plan_runner

SEEN = []  # what `between` does with its operands


@magi_register_custom_op("joined::between", is_subgraph_boundary=True)
def between(x: Tensor, calls: Tensor) -> Tensor:
    for see in SEEN:
        see(x, calls)
    return (x + 1).t().contiguous().t()  # not the layout that was declared


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(64, 64)

    def forward(self, x):
        return x + self.linear(F.layer_norm(x, (64,)).flatten(0, 1)).view(x.shape).tanh()


class Layers(nn.Module):
    """Its layers are pieces with nothing between them. With `calls`, it has ops between pieces and a write too."""

    def __init__(self):
        super().__init__()
        self.table, self.layers = nn.Embedding(50, 64), nn.ModuleList(Layer() for _ in range(6))

    def forward(self, ids: Tensor, calls: Tensor | None = None):
        x, states = self.table(ids)[None], []
        for layer in self.layers:
            states.append(x := layer(x))
        if calls is None:
            return x, states[2]
        first = between(rows := x[0] * 2, calls)
        calls += 1
        return between(between(first.sin(), calls), calls) + states[0], rows, rows, len(ids) + 1


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return tmp_path_factory.mktemp("joined")


@pytest.fixture
def joined(monkeypatch):
    """Each plan that has been joined."""
    if plan_runner.native_runner() is None:
        assert not os.environ.get("CI"), "the native runner was not built"
        pytest.skip("the native runner was not built")
    found, real = [], joined_plan.join

    def join(*args):
        found.append((result := real(*args))[0].plan)
        return result

    monkeypatch.setattr(joined_plan, "join", join)
    return found


@pytest.fixture
def model(inductor, stored, joined, monkeypatch):
    """It is compiled once, and loaded by each later test."""
    monkeypatch.setenv("MAGI_COMPILE_CACHE_ROOT_DIR", str(stored))
    with torch.no_grad():
        yield magi_compile(Layers().eval(), dynamic_arg_dims={"ids": 0})
    SEEN.clear()


def check(model, rows, has_ops=False):
    ids, counts = torch.randint(50, (rows,)), [torch.zeros(()) if has_ops else None for _ in range(2)]
    expected = model.forward.original(ids, counts[0])
    close((found := model(ids, counts[1]), counts[1]), (expected, counts[0]), atol=1e-4, rtol=1e-4)
    return found


def python_calls_in(function):
    names = []
    sys.setprofile(lambda frame, event, _: names.append(frame.f_code.co_filename) if event == "call" else None)
    try:
        function()
    finally:
        sys.setprofile(None)
    return names


def test_layers_run_with_no_python_and_no_tensors_between_them(model, joined, monkeypatch):
    monkeypatch.setattr("magi_compiler.kernels.autotune.fastest", lambda named: next(n for n in named if "place" in n))
    check(model, 3)
    assert not joined  # the first result does not wait for it
    results = [check(model, rows) for rows in (3, 3, 2000, 2000, 2047, 5, 5, 2, 4095, 4095, 4096, 4096, 3)]
    copies = [[each.clone() for each in result] for result in results]
    check(model, 2000)
    close(results, copies, rtol=0, atol=0)
    (steps,) = joined
    assert compiled_only(model, traces=1).pieces >= 6
    assert {step.kind for step in steps.steps} == {plan.KERNEL, plan.SITE, plan.RETURN}
    assert len([each for each in steps.storages if each.layout >= 0 and each.place < 0]) == 2  # the results
    ids = torch.randint(50, (3,))
    assert python_calls_in(lambda: model(ids)).count("<magi_compiler graph>") == 1  # which enters the runner


def test_large_values_between_pieces_take_no_more_memory_once_joined(model, joined):
    held = []
    for _ in range(4):
        model(torch.randint(50, (20000,)))
        held.append(memory.recycler.held + sum(arena.size for arena in memory.arenas.idle))
    assert joined and held[-1] <= held[0]


def test_a_new_class_of_sizes_is_still_checked_and_a_profile_still_shows_pieces(model, joined):
    for _ in range(3):
        check(model, 16)
    checks = explain(model).piece_checks
    check(model, 17)
    assert joined and explain(model).piece_checks == checks
    check(model, 32)
    assert explain(model).piece_checks > checks
    with torch.profiler.profile() as profile:
        check(model, 16)
    assert len([event for event in profile.events() if event.name.startswith("piece ")]) == explain(model).pieces


def test_ops_between_pieces_see_what_they_would_in_eager(model, joined):
    for _ in range(2):
        check(model, 5, has_ops=True)
    seen = []
    SEEN.append(lambda x, calls: seen.append((x, calls.item(), calls._version)))
    _, rows, again, _ = check(model, 5, has_ops=True)
    assert rows is again is seen[3][0]
    assert [each[1:] for each in seen] == [(0, 0), (1, 1), (1, 1)] * 2
    assert all(x.untyped_storage().resizable() for x, *_ in seen)  # which an arena is not
    assert [step.kind for step in joined[0].steps].count(plan.GLUE) >= 2 and compiled_only(model, traces=1)


def test_an_ops_operand_is_freed_after_its_last_use_and_after_an_error(model, joined):
    for _ in range(2):
        check(model, 5, has_ops=True)
    given, alive, idle = [], [], len(memory.arenas.idle)

    def see(x, calls):
        alive.append([each() is not None for each in given])
        given.append(weakref.ref(x))
        if len(given) == 3:
            raise KeyError("the op's own")

    SEEN.append(see)
    with pytest.raises(KeyError, match="the op's own") as raised:
        model(torch.randint(50, (5,)), torch.zeros(()))
    del raised
    assert alive[2] == [True, False]  # the first is also a result
    assert given[0]() is None and len(memory.arenas.idle) == idle
    SEEN.clear()
    check(model, 5, has_ops=True)


def test_a_call_whose_kernel_fails_is_repeated_for_eagers_own_error(model, joined):
    for _ in range(3):
        check(model, 600)
    with pytest.raises(IndexError, match="index out of range in self"):
        model(torch.arange(600))
    assert joined


def test_threads_share_a_model_whose_weights_are_being_replaced(model, joined):
    for _ in range(2):
        check(model, 600)

    def serve(_):
        for _ in range(6):
            with torch.no_grad():
                check(model, 600)
                for weight in model.parameters():
                    weight.data = weight.data.clone()
                with pytest.raises(IndexError):
                    model(torch.arange(600))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(serve, range(3)))
    assert len(joined) == 1 and explain(model).compiled_calls >= 18


SLOW_SITE = """
#include <signal.h>
#include <unistd.h>
int calls;
int entry(const void* call) { return calls++, raise(SIGINT), usleep(120000), 0; }
"""


def test_ctrl_c_stops_a_long_call_between_its_steps(model, joined, tmp_path, monkeypatch):
    (tmp_path / "site.c").write_text(SLOW_SITE)
    run("cc", "-shared", "-fPIC", "site.c", "-o", "site.so", cwd=tmp_path)
    library, choices = ctypes.CDLL(str(tmp_path / "site.so")), []
    real = plan_runner._callee
    monkeypatch.setattr(plan_runner, "_callee", lambda *args: choices.append(callee := real(*args)) or callee)
    for _ in range(3):
        check(model, 600)
    for *_, by_class in (callee for callee in choices if len(callee) > 1):
        by_class.update(dict.fromkeys(by_class, (bytes(ctypes.cast(library.entry, ctypes.c_void_p)), library)))
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            model(torch.randint(50, (600,)))
    finally:
        signal.signal(signal.SIGINT, handler)
    assert joined and ctypes.c_int.in_dll(library, "calls").value == 1


@magi_register_custom_op("joined::halves", is_subgraph_boundary=True, mutates_args=["x"])
def halves(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    x.mul_(2)
    return y / 2, y + x


def views_and_writes(x, scale):
    base = x.sin() * scale
    first, second = halves(base[1:], x[1:] + torch.tensor([1.0, 2, 3, 4]))
    x += 1
    return base, base[: len(x) // 2].t(), wave(first * base[1:]) + second, None, 2.5, len(x) // 2


def blocks(x, scale):
    y = wave(x.exp()) * scale
    with torch.autocast("cpu"):
        z = wave(y @ y.t()).relu()
    return wave(z.float() + 1).cos(), y


def toggles_grad(x, scale):
    y = x.exp()
    with torch.enable_grad():
        z = wave(y * scale) + 1
    return wave(z * 3).cos()


def depends_on_data(x, scale):
    y = wave(x.exp()) * scale
    return wave(y[y[:, 0] > 0] * 2).cos(), wave(y + 1) * 2


def under_autocast(x, scale):
    y = wave(torch.bmm(x[None], x.t()[None]).float() * scale)
    return torch.cumsum(y.float() + 1, 1)


@pytest.mark.slow
@pytest.mark.parametrize("function", [views_and_writes, blocks, toggles_grad, depends_on_data, under_autocast])
def test_each_kind_of_glue_gives_eagers_results_once_joined(function, inductor, monkeypatch):
    tried, real = [], joined_plan.join
    monkeypatch.setattr(joined_plan, "join", lambda *args: tried.append(real(*args)) or tried[-1])
    compiled = magi_compile(function, dynamic_arg_dims={"x": 0})
    for rows, mode in [(5, torch.no_grad), *[(6, torch.no_grad)] * 2, *[(7, torch.inference_mode)] * 3]:
        with mode(), torch.autocast("cpu", enabled=function is under_autocast):
            expected = function(copy := (x := torch.rand(rows, 4)).clone(), 1.5)
            close((found := compiled(x, 1.5), x), (expected, copy), atol=0.05, rtol=0.02)
        if function is views_and_writes:
            assert found[0].data_ptr() == found[1].data_ptr() and found[1].stride() == expected[1].stride()
    assert tried and all(tried) == (function is not depends_on_data) and compiled_only(compiled)
