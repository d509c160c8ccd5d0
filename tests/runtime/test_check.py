"""The check of pieces, against miscompiles that are planted in Inductor's lowerings or in a backend."""

import contextlib
import gc
import pickle
import re
import runpy
import warnings

import pytest
import torch
from support import Stack, close, compiled_and_eager, compiled_only, gradients, is_hit, settings
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from magi_compiler import (
    Backend,
    MagiWarning,
    backends,
    explain,
    magi_compile,
    magi_register_custom_op,
    register_backend,
    wait_for_compiles,
)
from magi_compiler import config as config_module
from magi_compiler.cache import bundle
from magi_compiler.cache.store import Store
from magi_compiler.comparison.outcome import Outcome
from magi_compiler.runtime.check import memory

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def checked(monkeypatch, tmp_path):
    monkeypatch.setattr(backends, "_registered", {})
    monkeypatch.setenv("MAGI_COMPILE_DUMP_DIR", str(tmp_path / "dump"))


@contextlib.contextmanager
def miscompiled(op, lowered_as):
    from torch._inductor.lowering import lowerings

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(lowerings, op, lowerings[lowered_as])
        yield


def with_fault(change, **more):
    """Settings for a backend that runs each piece as `change(module, *inputs)`."""

    @register_backend("faulty")
    class Faulty(Backend):
        def compile(self, piece):
            return piece.module()

        def save(self, compiled):
            return pickle.dumps(compiled)

        def load(self, saved):
            module = pickle.loads(saved)
            return lambda *inputs: change(module, *inputs)

    return settings(backend="faulty", **more)


def faithfully(module, *inputs):
    return module(*inputs)


def one_percent_off(module, *inputs):
    return tuple(each * 1.01 for each in module(*inputs))


@contextlib.contextmanager
def refusal(pattern):
    with pytest.warns(MagiWarning) as seen:
        yield seen
    messages = [str(each.message) for each in seen if each.category is MagiWarning]
    assert len(messages) == 1 and re.search(f"runs op by op, because .*{pattern}", messages[0]), messages


def test_what_another_thread_spends_on_autotuning_is_not_taken_off_the_check():
    def while_another_autotunes(module, *inputs):
        target.target.cache.tuner.seconds[0] += 1e6
        return module(*inputs)

    target = magi_compile(lambda x: x.sin() + 1, config_patch=with_fault(while_another_autotunes))
    target(torch.ones(3))
    seconds = compiled_only(target).seconds
    assert 0 < seconds["check"] < 1e6 <= seconds["autotuning"]


def test_a_miscompiled_forward_is_refused_blamed_and_reproduced(inductor, capsys):
    def function(x):
        return ((x * 2).exp() + 1).sin().sum(1) - 3

    x = torch.rand(5, 8)
    with miscompiled(aten.sin.default, aten.cos.default):
        for checks in (1, 0):
            target = magi_compile(function, dynamic_arg_dims={"x": 0})
            with refusal("first at sin, which is op 4 of 6"):
                for given in (x, x, torch.rand(70, 8)):
                    assert torch.equal(target(given), function(given))
            report = explain(target)
            assert (report.piece_checks, report.traces, report.eager_calls) == (checks, checks, 0)
            assert "form of piece 1: op by op, because it differed from eager" in str(report)
        (note,) = report.notes
        with pytest.raises(SystemExit, match="True"):
            runpy.run_path(re.search(r"The script (.*) reproduces it", note)[1])
    assert "the compile by the backend 'inductor'" in capsys.readouterr().out


def test_a_miscompiled_backward_is_refused(inductor):
    def function(x, weight):
        return (x * weight).sin() + 1

    x, weight = torch.rand(4, 8), torch.rand(8, requires_grad=True)
    with miscompiled(aten.cos.default, aten.sin.default), refusal(r"first at sin.*the gradient of input"):
        found = torch.autograd.grad(magi_compile(function)(x, weight).sum(), weight)
    close(found, torch.autograd.grad(function(x, weight).sum(), weight))
    assert weight.grad is None


def scaled(x, state):
    state.add_(x)
    return x.t() * 2, state[0]


def writes_twice(module, x, state):
    state.add_(x)
    return module(x, state)


def writes_what_it_should_read(module, x, state):
    outputs = module(x, state)
    x.zero_()
    return outputs


def raises(module, x, state):
    state.zero_()
    raise ValueError("no such kernel")


FAULTS = {
    writes_twice: r"input \d: 12 of 12 elements differ",
    writes_what_it_should_read: r"input \d: 12 of 12 elements differ",
    raises: "it raises ValueError: no such kernel",
    lambda module, *inputs: (module(*inputs)[0].double(),): "its dtype is torch.float64",
}


@pytest.mark.parametrize("fault", FAULTS, ids=FAULTS.values())
def test_a_faulty_piece_has_no_effect_on_the_call(fault):
    def in_order(module, *inputs):  # `state` comes first among the piece's inputs
        return fault(lambda x, state: module(state, x), *reversed(inputs))

    x, state = torch.rand(3, 4) + 1, torch.rand(3, 4)
    before, expected = x.clone(), state + x
    with refusal(FAULTS[fault]):
        doubled, row = magi_compile(scaled, config_patch=with_fault(in_order))(x, state)
    close((x, state, doubled, row), (before, expected, before.t() * 2, expected[0]))
    assert doubled.stride() == (1, 4) and row.data_ptr() == state.data_ptr()


def contiguously(module, *inputs):
    return tuple(each.contiguous() for each in module(*inputs))


def test_an_output_that_differs_only_in_its_strides_is_copied_into_eagers_layout():
    def function(x):
        return x.permute(2, 0, 1).sin() * 2

    patch = with_fault(contiguously)
    for checks in (1, 0):
        target = magi_compile(function, dynamic_arg_dims={"x": 0}, config_patch=patch)
        for rows in (4, 4, 7):
            x = torch.rand(rows, 3, 2, requires_grad=True)
            results = [target(x), function(x)]
            close(*([each, *torch.autograd.grad(each.square().sum(), x)] for each in results))
            assert results[0].stride() == results[1].stride()
        assert not compiled_only(target, piece_checks=checks).notes


def test_a_layout_with_gaps_is_refused_and_reproduced(monkeypatch):
    def function(x):
        return torch.empty_strided((3, 4), (8, 1)).copy_(x * 2)

    target = magi_compile(function, config_patch=with_fault(contiguously))
    with refusal("the layout of output 0"):
        assert target(torch.rand(3, 4)).stride() == (8, 1)
    monkeypatch.setenv("MAGI_COMPILE_BACKEND", "faulty")
    monkeypatch.setattr(config_module._Global, "config", None)
    with refusal("the layout of output 0"), pytest.raises(SystemExit, match="True"):
        runpy.run_path(re.search(r"The script (.*) reproduces it", explain(target).notes[0])[1])


class SharesItsGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, one, other):
        return (one + other) * 2

    @staticmethod
    def backward(ctx, gradient):
        return (doubled := gradient * 2).detach(), doubled.detach()


@pytest.mark.parametrize(
    "function, fault, pattern",
    [
        (lambda a, b: (a + b) * 2, lambda module, a, b: (SharesItsGradient.apply(a, b),), "shares memory with"),
        (lambda a, b: a * b.detach(), lambda module, a, b: (module(a, b)[0] + 0 * (a + b),), "and eager's is None"),
    ],
)
def test_gradients_that_share_memory_or_are_not_none_are_refused(function, fault, pattern):
    found = []
    for wrap in (lambda function: function, magi_compile(config_patch=with_fault(fault))):
        target, operands = wrap(function), [torch.full((4,), each, requires_grad=True) for each in (2.0, 3.0)]
        with refusal(pattern) if found else contextlib.nullcontext():
            for _ in range(2):
                target(*operands).sum().backward()
        found.append([each.grad for each in operands])
    close(*found)


def test_each_class_of_sizes_is_checked_once_and_a_refusal_holds_for_all():
    runs = []

    def wrong_when_long(module, size, x):
        runs.append(size)
        return one_percent_off(module, size, x) if size >= 32 else module(size, x)

    function = magi_compile(lambda x: x.sin() * 2, dynamic_arg_dims={"x": 0}, config_patch=with_fault(wrong_when_long))
    for size in (4, 5, 7, 8, 15, 4):
        function(torch.rand(size))
    assert runs == [4, 4, 5, 7, 8, 8, 15, 4] and compiled_only(function, traces=1, piece_checks=2)
    with refusal("40 of 40 elements differ"):
        close(function(x := torch.rand(40) + 1), x.sin() * 2)
    runs.clear()
    function(torch.rand(4))
    assert runs == []


def test_a_size_that_depends_on_data_has_classes_too():
    def function(x):
        return checked_boundary(x[x > 0]).sin() * 2

    target = magi_compile(function, config_patch=with_fault(faithfully))
    counts = []
    for positive in (4, 5, 20):
        close(target(x := torch.arange(30.0) + positive - 29), function(x))
        counts.append(explain(target).piece_checks)
    assert counts == [2, 2, 3]


@magi_register_custom_op("check::boundary", is_subgraph_boundary=True)
def checked_boundary(x: Tensor) -> Tensor:
    return x + 1


CALLS = []


@magi_register_custom_op("check::noisy", backward_fn=lambda ctx, gradient: in_backward(gradient))
def noisy(x: Tensor) -> Tensor:
    CALLS.append("noisy")
    return x + torch.rand_like(x)


@magi_register_custom_op("check::in_backward")
def in_backward(gradient: Tensor) -> Tensor:
    CALLS.append("in_backward")
    return gradient.clone()


@magi_register_custom_op("check::record", mutates_args=["log"])
def record(x: Tensor, log: Tensor) -> None:
    CALLS.append("record")
    log += x.sum()


def with_effects(x, weight, log):
    hidden = noisy(F.dropout(x * weight, 0.5).sin())
    record(hidden.detach(), log)
    return checkpoint(lambda y: F.dropout(y, 0.25).cos(), hidden, use_reentrant=False) * torch.randn(8)


def effects_of(function):
    CALLS.clear()
    torch.manual_seed(3)
    weight, log = torch.rand(8, requires_grad=True), torch.zeros(())
    result = function(torch.rand(4, 8), weight, log)
    result.sum().backward()
    return [result, weight.grad, log, torch.rand(2)], list(CALLS)


@pytest.mark.parametrize("is_faulty", [False, True])
def test_users_ops_and_random_ops_run_once(inductor, is_faulty):
    target = magi_compile(with_effects)
    with miscompiled(aten.sin.default, aten.tanh.default if is_faulty else aten.sin.default):
        with refusal("first at sin") if is_faulty else contextlib.nullcontext():
            values, calls = effects_of(target)
    expected, expected_calls = effects_of(with_effects)
    close(values, expected)
    assert calls == expected_calls == ["noisy", "record", "in_backward"]
    assert is_faulty or (compiled_only(target).piece_checks and not explain(target).notes)


@magi_register_custom_op("check::scale", mutates_args=["target"])
def scale(target: Tensor, by: Tensor) -> None:
    target *= by


@magi_register_custom_op("check::double", mutates_args=["out"])
def double(x: Tensor, out: Tensor) -> None:
    out.copy_(x * 2)


@pytest.mark.parametrize("is_faulty", [False, True])
def test_an_error_in_what_an_op_updates_is_seen_and_a_blank_buffer_is_not_read(is_faulty):
    def function(x):
        scale(hidden := x.sin(), x)
        double(hidden, out := torch.empty_like(x))
        return out.relu()

    def change(module, x):
        for node in module.graph.nodes:
            if node.target is torch.empty_like:
                node.target, node.args = torch.full_like, (node.args[0], 1e9)
            elif node.target == "sin" and is_faulty:
                node.target = "tan"
        module.recompile()
        return module(x)

    target = magi_compile(function, config_patch=with_fault(change))
    with refusal("differ") if is_faulty else contextlib.nullcontext():
        close(target(x := torch.rand(20)), function(x))
    assert is_faulty or not compiled_only(target, piece_checks=1).notes


def test_a_piece_prints_once(capfd):
    def function(x):
        aten._print("said")
        return x.sin() * 2

    (target := magi_compile(function, config_patch=with_fault(faithfully)))(torch.rand(3))
    assert compiled_only(target, piece_checks=1) and capfd.readouterr().out.count("said") == 1


def test_a_check_frees_its_tensors_without_the_garbage_collector():
    def slightly_off(module, *inputs):  # so that the judge makes its further runs too
        return tuple(each + 1e-7 for each in module(*inputs))

    patch = with_fault(slightly_off)
    target = magi_compile(lambda x: (x + 1) - 1, dynamic_arg_dims={"x": 0}, config_patch=patch)
    target(torch.rand(4, requires_grad=True))
    gc.collect()
    gc.disable()
    try:
        target((torch.rand(40) * 1e-5).requires_grad_())
        assert not [each for each in gc.get_objects() if type(each) is Outcome]
    finally:
        gc.enable()
    assert not compiled_only(target, piece_checks=2).notes


def test_a_difference_that_cannot_be_measured_is_reported(monkeypatch):
    def require_room(baseline, args, is_converted):
        if is_converted:
            raise MemoryError

    monkeypatch.setattr(memory, "require_room", require_room)
    (target := magi_compile(lambda x: x.sin() * 2, config_patch=with_fault(one_percent_off)))(torch.rand(20))
    (note,) = explain(target).notes
    assert "is unchecked, because it differs a little" in note


def test_a_piece_with_no_backward_has_its_forward_checked_and_says_so():
    x = torch.rand(20, requires_grad=True)
    (target := magi_compile(lambda x: torch.special.zeta(x + 2, 1) * 2, config_patch=with_fault(faithfully)))(x)
    (note,) = explain(target).notes
    assert "only its forward could be compared" in note and "zeta" in note
    with refusal("differ"):
        magi_compile(lambda x: torch.special.zeta(x + 2, 1) * 3, config_patch=with_fault(one_percent_off))(x)


def test_a_bad_input_does_not_leave_a_piece_with_random_ops_unchecked():
    function = magi_compile(lambda x, at: torch.rand_like(x)[at] + 1, config_patch=with_fault(one_percent_off))
    with pytest.raises(IndexError):
        function(torch.ones(4), torch.tensor([9]))
    with refusal("differ"):
        function(torch.ones(4), torch.tensor([1]))


def test_what_rounding_or_uninitialised_memory_explains_is_no_fault(inductor):
    def function(x, weight):
        scores = F.layer_norm(x * 1.3 + 0.7, (64,)) @ weight
        best = (scores / 3.1).topk(2)
        return best.indices, best.values, (scores - scores.mean()).sum(), torch.empty_like(x), x[x * 1.1 > 0.5]

    target = magi_compile(function)
    target(torch.randn(300, 64).bfloat16(), torch.randn(64, 32).bfloat16())
    assert compiled_only(target).piece_checks and not explain(target).notes


def test_a_call_on_which_eager_raises_does_so_and_leaves_the_check_for_later():
    def lenient(module, *inputs):
        return one_percent_off(module, *(each % 4 if each.dtype is torch.int64 else each for each in inputs))

    function = magi_compile(lambda table, at: table[at] * 2, config_patch=with_fault(lenient))
    with pytest.raises(IndexError):
        function(torch.ones(4), torch.tensor([9]))
    with refusal("differ"):
        close(function(torch.ones(4), torch.tensor([1])), torch.tensor([2.0]))


def test_the_check_is_hidden_from_hooks_and_from_a_checkpoint_around_the_target(inductor):
    model, eager = compiled_and_eager(Stack())
    hooked = []
    model.head.weight.register_hook(hooked.append)
    x = torch.randn(4, 8, requires_grad=True)
    for each in (model, eager):
        checkpoint(each, x, use_reentrant=False).square().sum().backward()
    close([each.grad for each in model.parameters()], [each.grad for each in eager.parameters()])
    assert len(hooked) == 1 and compiled_only(model).piece_checks >= 2 and not explain(model).notes


def test_a_piece_is_reported_as_unchecked_while_memory_is_short(monkeypatch):
    def function(x):
        return (x[:, None] * x).sum(1)

    patch, x = with_fault(faithfully), torch.rand(2500)
    with monkeypatch.context() as short:
        short.setattr(memory, "free_bytes", lambda device: 2**27)
        close((target := magi_compile(function, config_patch=patch))(x), function(x))
    assert explain(target).notes == ["Piece 1 is unchecked, because there is too little memory to run it op by op."]
    (target := magi_compile(function, config_patch=patch))(x)
    assert not compiled_only(target, traces=0, piece_checks=1).notes


def test_the_check_can_be_turned_off():
    function = magi_compile(lambda x: x * 2 + 1, config_patch=with_fault(one_percent_off, check_pieces=False))
    close(function(torch.ones(3)), torch.full((3,), 3.03))
    compiled_only(function, piece_checks=0)


def test_a_program_from_a_background_compile_is_checked():
    patch = with_fault(one_percent_off, compile_on_miss="background")
    function = magi_compile(lambda x: (x + 1).exp(), config_patch=patch)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # of a fork beside other threads
        function(x := torch.rand(3))
    wait_for_compiles(200)
    with refusal("at or before exp"):
        close(function(x), (x + 1).exp())


def test_verdicts_travel_in_a_bundle_and_a_new_check_needs_no_compiler(inductor, project, cache, tmp_path):
    project.write(
        "main.py",
        """
        model = magi_compile(nn.Sequential(nn.Linear(8, 8), nn.Tanh()), dynamic_arg_dims={"input": 0})
        counts = []
        for rows in map(int, sys.argv[1:]):
            model(torch.rand(rows, 8)).sum().backward()
            counts.append(explain(model).piece_checks)
        emit(model, counts=counts, compilers=sorted({"torch._dynamo", "torch._inductor"} & set(sys.modules)))
        """,
    )
    assert project.run("main.py", 4)["counts"] == [1]
    bundle.export_bundle(Store(cache, False), tmp_path / "bundle", [])
    bundle.import_bundle(Store(tmp_path / "other", False), tmp_path / "bundle", 2**30)
    found = project.run("main.py", 5, 40, MAGI_COMPILE_CACHE_ROOT_DIR=tmp_path / "other")
    assert is_hit(found) and (found["counts"], found["compilers"], found["notes"]) == ([0, 1], [], [])


@pytest.mark.gpu
def test_a_miscompile_is_refused_on_a_gpu(inductor):
    model, eager = compiled_and_eager(
        nn.Sequential(nn.Linear(8, 8), nn.Tanh()).cuda(), config_patch=settings(cudagraph_mode="FULL")
    )
    x = torch.rand(4, 8, device="cuda")
    with miscompiled(aten.tanh.default, aten.sin.default), refusal("first at tanh"), torch.no_grad():
        for _ in range(3):
            close(model(x), eager(x))
    model, eager = compiled_and_eager(Stack().cuda())
    close(gradients(model, x), gradients(eager, x))
    assert compiled_only(model).piece_checks and not explain(model).notes


def test_a_piece_whose_sizes_take_a_square_root_is_checked(inductor):
    def as_image(x):
        side = int(x.size(0) ** 0.5)
        return x.sin().view(side, side, 4).cos().sum(0)

    compiled, x = magi_compile(as_image, dynamic_arg_dims={"x": 0}), torch.randn(16, 4)
    torch.testing.assert_close(compiled(x), as_image(x))
    assert explain(compiled).piece_checks > 0 and not explain(compiled).notes
