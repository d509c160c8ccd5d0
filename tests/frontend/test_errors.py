"""Bad input gets an error that names the cause, and the target still works afterwards."""

import contextlib
import inspect
import random
import runpy

import pytest
import torch
from support import Stack, close, compiled_only, settings
from torch import nn

from magi_compiler import MagiError, MagiWarning, explain, magi_compile

X = torch.randn(4, 8)


def generator(x):
    yield x


def add(x, y):
    return x + y


@pytest.mark.parametrize(
    "target, options, message",
    [
        (3, {}, "takes a class, an instance"),
        ("tag", {}, "takes a class, an instance"),
        (nn.Module(), {}, "no method 'forward'"),
        (Stack, {"method_name": "foward"}, "Did you mean 'forward'"),
        (Stack(), {"method_name": "__call__"}, "Decorate the class"),
        (generator, {}, "generator"),
        (add, {"method_name": "forward"}, "for classes and instances"),
        (add, {"enable_if": True}, "Give a function"),
        (add, {"model_tag": 3}, "Give a string"),
        (add, {"dynamic_arg_dims": {"z": 0}}, "'z'.*Its arguments are: x, y"),
        (Stack(), {"dynamic_arg_dims": {"z": 0}}, "Its arguments are: x"),
        (add, {"dynamic_arg_dims": {"x": "0"}}, "Give a dim as an int"),
        (add, {"dynamic_arg_dims": ["x"]}, "Give a dict"),
    ],
)
def test_at_decoration(target, options, message):
    with pytest.raises(MagiError, match=message):
        magi_compile(target, **options)
    with pytest.raises(MagiError, match="not decorated"):
        explain(target)


@pytest.mark.parametrize(
    "bad, message",
    [(torch.ones(8), r"dim 1 is out of range for 'x', which has shape \(8,\).*-1 to 0"), (3, "type int, not a tensor")],
)
def test_arguments_that_do_not_fit_their_dims(bad, message):
    fn = magi_compile(add, dynamic_arg_dims={"x": 1})
    for _ in range(2):
        with pytest.raises(MagiError, match=message):
            fn(bad, 1)
        close(fn(X, 1), X + 1)
    compiled_only(fn, traces=1)


def test_a_path_that_leads_nowhere():
    with pytest.raises(MagiError, match="has no 'token'. It has: tokens"):
        magi_compile(lambda batch: batch["tokens"], dynamic_arg_dims={"batch.token": 0})({"tokens": X})


def test_an_unknown_splitting_op():
    with pytest.raises(MagiError, match="'support::wav'.*Did you mean 'support::wave'"):
        magi_compile(add, config_patch=settings(splitting_ops=["support::wav"]))(X, X)


def test_an_unknown_inductor_option(inductor):
    with pytest.raises(MagiError, match="Did you mean 'max_autotune'"):
        magi_compile(add, config_patch=settings(inductor_options={"max_autotun": True}))(X, X)


def test_a_graph_break_names_the_line_and_runs_nothing(cache):
    ran = []

    def helper(x):
        if x.sum() > 0:
            return x
        return -x

    @magi_compile(config_patch=settings(fullgraph=True))
    def fn(x, branch):
        ran.append(1)
        with torch.no_grad():
            return helper(x) if branch else x + 1

    line = inspect.getsourcelines(helper)[1] + 1
    with pytest.raises(MagiError, match=rf"(?s)test_errors.py:{line} .*x.sum\(\) > 0.*magi_register_custom_op"):
        fn(X, True)
    assert not ran and torch.is_grad_enabled() and not cache.exists() and not vars(X)
    close(fn(X, False), X + 1)


class Refused(Exception):
    pass


def test_the_users_own_exceptions_come_through():
    calls = []

    @magi_compile
    def fn(x, y):
        calls.append(1)
        if x.dim() == 1:
            raise Refused("flat", 7)
        assert x.shape[0] < 100, "too many rows"
        return x @ y["w"]

    with pytest.raises(Refused) as caught:
        fn(X[0], {})
    assert caught.value.args == ("flat", 7) and caught.value.__context__ is None and len(calls) == 1
    with pytest.raises(KeyError, match="w"):
        fn(X, {})
    with pytest.raises(AssertionError, match="too many rows"):
        fn(torch.ones(100, 2), {})
    with pytest.raises(RuntimeError, match="cannot be multiplied") as caught:
        fn(X, {"w": X})
    assert not isinstance(caught.value, MagiError)
    close(fn(X, {"w": X.T}), X @ X.T)


@pytest.mark.parametrize("rows", [3, 20000])
def test_an_index_out_of_range_raises_even_in_a_threaded_kernel(inductor, rows):
    fn = magi_compile(lambda table, ids: table[ids] * 2)
    table, ids = torch.randn(10, 64), torch.zeros(rows, dtype=torch.long)
    with pytest.raises(IndexError, match="out of bounds"):
        fn(table, ids + 10)
    close(fn(table, ids), table[ids] * 2)
    compiled_only(fn, traces=1)


def test_no_compiler(project, cache):
    project.write(
        "main.py",
        """
        from magi_compiler import MagiError
        fn = magi_compile(lambda x: x.sin() + 1)
        try:
            fn(torch.ones(3))
        except MagiError as error:
            emit(fn, error=str(error))
        """,
    )
    found = project.run(MAGI_COMPILE_BACKEND="inductor", CXX="/missing/g++")
    assert "no working C++ compiler (/missing/g++" in found["error"] and "Install g++" in found["error"]
    assert not list(cache.rglob("*.piece"))


@pytest.mark.parametrize("effect", ["none", "write", "torch's generator", "Python's generator"])
def test_a_call_that_raises_is_repeated_eagerly_for_its_side_effects_unless_it_has_had_an_effect(effect, backend):
    def function(table, ids, log):
        log.append("before")
        scale = random.uniform(1, 2) if effect == "Python's generator" else 2
        table = table.add_(1) if effect == "write" else table.bernoulli() if effect == "torch's generator" else table
        result = table[ids] * scale
        log.append("after")
        return result

    _, second = (each.random() for each in [random.Random(0)] * 2)
    target, logs = magi_compile(function), []
    for index in (9, 1, 9):
        table = torch.zeros(4)
        logs.append([])
        random.seed(0)
        with pytest.raises(IndexError) if index == 9 else contextlib.nullcontext():
            target(table, torch.tensor([index]), logs[-1])
        assert table.max() <= 1 and (effect != "Python's generator" or random.random() == second)
    failed = ["before"] if effect == "none" else []
    assert logs == [failed, ["before", "after"], failed]
    compiled_only(target, traces=1)


def test_a_librarys_handler_gets_the_error_of_a_compiled_op(tmp_path):
    (path := tmp_path / "site-packages" / "lenient.py").parent.mkdir()
    path.write_text(
        "import contextlib\ndef get(x, at):\n    with contextlib.suppress(IndexError):\n        return x[at]"
    )
    target = magi_compile(runpy.run_path(str(path))["get"])
    close(target(X, torch.tensor([1])), X[1:2])
    with pytest.warns(MagiWarning, match="made a call again eagerly"):
        assert target(X, torch.tensor([99])) is None
