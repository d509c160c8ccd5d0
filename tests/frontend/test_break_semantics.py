"""Python that a graph break, or a trace, could make behave differently: lifetimes, handlers, frames and generators."""

import contextlib
import copy
import gc
import itertools
import pickle
import sys
import traceback
import types
import warnings
import weakref

import pytest
import torch
from support import close, compiled_only, settings
from torch import nn

from magi_compiler import explain, get_compile_config, magi_compile
from magi_compiler.errors import CaptureError

X = torch.arange(4.0)
events = []


@pytest.fixture(autouse=True)
def quiet(cache):
    get_compile_config().fullgraph = False


@torch.compiler.disable
def watch(value):
    return weakref.ref(value)


@torch.compiler.disable
def is_alive(reference):
    return reference() is not None


class Noisy:
    def __del__(self):
        events.append("freed")


class Options:
    steps = 1


def handler_sees_its_exception(x):
    try:
        if x.sum() > 0:
            raise ValueError("too large")
    except ValueError:
        x = x * 2
        message = traceback.format_exc().splitlines()[-1]
    return x, message


def raise_again(x):
    try:
        x = x + 1
        raise
    except KeyError as error:
        return x, repr(error)


def context_of_another(x):
    try:
        raise ValueError
    except ValueError as error:
        return x + 1, type(error.__context__)


def callees_see_the_exception(x):
    try:
        print(end=""), {}["absent"]
    except KeyError:
        return raise_again(x), context_of_another(x)


def del_frees(x):
    large = x.repeat(10)
    reference, total = watch(large), large.sum()
    del large
    return total, reference() is None


def rebinding_frees(x):
    hidden, references = x.sin(), []
    for _ in range(3):
        references.append(watch(hidden))
        hidden = hidden.cos()
    return hidden, [is_alive(each) for each in references]


def unread_variables_keep_objects_alive(x):
    one, two = Options(), Options()
    references = watch(one), watch(two)
    kept, in_a_list, x = one, [two, x * 2], x + 1  # noqa: F841
    one = two = None
    return x, is_alive(references[0]), is_alive(references[1])


def consume(x):
    reference = watch(x)
    x = x + 1
    return x, is_alive(reference)


class Consumer(nn.Module):
    forward = staticmethod(consume)


def arguments_are_held_as_in_python(x, consumer=Consumer()):  # noqa: B008
    return consume(x * 2), consumer(x * 3)


def fail():
    raise KeyError


def operands_go_before_the_handler(x):
    try:
        x = torch.add(Noisy() and x * 2, fail()) + [Noisy(), fail()]
    except KeyError:
        events.append("handled")
    try:
        x = [Noisy(), fail()]
    except KeyError:
        events.append("handled")
    return x + 1


def finalisers_run_in_order(x):
    kept = Noisy()
    events.append(x.shape)
    x, kept = x * 2, copy.copy(kept)
    events.append("rebound")
    del kept
    events.append("deleted")
    return x + 1


def views_of_a_dict_stay_live(x):
    parts, options = {"a": x * 2}, Options()
    names, fields = parts.keys(), vars(options)
    print(end="")
    parts["b"], fields["steps"] = x + 1, 5
    return list(names), x * options.steps


def attributes_show_in_vars(x):
    options = Options()
    print(end="")
    fields, x = vars(options), x * 2
    print(end="")
    options.steps = 3
    return x * fields.get("steps", 0)


def local_names_are_kept(x):
    class Local:
        def method(self):
            pass

    y, shift = x * 2, lambda: 0
    print(end="")
    return y, Local.__qualname__, Local.method.__qualname__, shift.__qualname__


def unbound_local(x):
    if x.sum() < 0:
        y = x * 2
    try:
        return y + 1
    except UnboundLocalError:
        return x * 0


def finally_after_a_jump(x):
    for step in range(3):
        print(end="")
        try:
            if step == 1:
                break
        finally:
            x = x + 1
    return x * 2


def callee_is_looked_up_first(x):
    holder = types.SimpleNamespace(add=torch.sin)
    x = holder.add(setattr(holder, "add", print(end="")) or x)
    return x + 1


def deprecated(x):
    warnings.warn("use another", UserWarning, stacklevel=2)
    return x + 1


def frames_are_the_functions_own(x):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        x = deprecated(x * 2) * 3
    try:
        print(end=""), consume(None)
    except TypeError as error:
        frames = [(each.name, each.lineno) for each in traceback.extract_tb(error.__traceback__)]
    return x, [(each.filename, each.lineno) for each in seen if "another" in str(each.message)], frames[:2]


def walk(x):
    while True:
        x = x + torch.rand(4)
        yield x


def batches(x):
    with torch.no_grad():
        try:
            yield x * 2
            yield x * 3
        finally:
            events.append("closed")


def generators_run_only_when_asked(x):
    steps = walk(x * 2)
    first = torch.rand(4)
    return first, [next(walk(x))], (lambda: {"steps": steps})(), next(itertools.groupby(walk(x), id))[0] > 0


def unfinished_generator_is_closed(x):
    y = next(batches(x)) + x
    for each in batches(y):
        y = y + each
        break
    events.append("after")
    return y * 2


def context_manager_spans_a_break(x):
    manager = contextlib.contextmanager(batches)(x + 1)
    y = manager.__enter__() + x
    print(end="")
    return y, y + x


def recursion_limit(x):
    limit = sys.getrecursionlimit()
    return x + limit


def plain(value):
    """The value in a form that `==` compares. A generator is asked for one item."""
    if isinstance(value, types.GeneratorType):
        return "generator", plain(next(value))
    if isinstance(value, torch.Tensor):
        return value.tolist(), value.requires_grad
    if isinstance(value, list | tuple | dict):
        return [plain(each) for each in (value.items() if isinstance(value, dict) else value)]
    return value


def outcome(function):
    events.clear()
    torch.manual_seed(0)
    return plain(function(X.clone().requires_grad_())), list(events), torch.rand(1).item(), torch.is_grad_enabled()


@pytest.mark.parametrize(
    "function",
    [
        handler_sees_its_exception,
        callees_see_the_exception,
        del_frees,
        rebinding_frees,
        unread_variables_keep_objects_alive,
        arguments_are_held_as_in_python,
        operands_go_before_the_handler,
        finalisers_run_in_order,
        views_of_a_dict_stay_live,
        attributes_show_in_vars,
        pytest.param(
            local_names_are_kept,
            marks=pytest.mark.skipif(sys.version_info < (3, 11), reason="Dynamo may shorten a lambda's name"),
        ),
        unbound_local,
        finally_after_a_jump,
        callee_is_looked_up_first,
        frames_are_the_functions_own,
        generators_run_only_when_asked,
        unfinished_generator_is_closed,
        context_manager_spans_a_break,
        recursion_limit,
    ],
)
def test_a_split_function_does_what_python_does(function):
    compiled, expected = magi_compile(function), outcome(function)
    assert [outcome(compiled), outcome(compiled)] == [expected, expected]
    report = explain(compiled)
    assert report.breaks and report.unique_pieces > 0, report


def test_a_file_that_is_opened_in_an_argument_is_closed_after_the_call(tmp_path):
    @magi_compile
    def compiled(x, path):
        x = (x * 2).sin()
        pickle.dump(x * 2, open(path, "wb"))
        x = pickle.load(open(path, "rb"))
        return x + 1

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ResourceWarning)
        close(compiled(X, tmp_path / "saved"), (X * 2).sin() * 2 + 1)
    compiled_only(compiled)


def test_a_targets_warning_points_at_its_caller():
    compiled = magi_compile(deprecated)
    with pytest.warns(UserWarning, match="use another") as seen:
        compiled(X), compiled(X)
    assert [each.filename for each in seen] == [__file__] * 2 and compiled_only(compiled)


def descend(x, depth):
    x = x + 1
    if depth == 0 or x.sum() < 0:
        return x
    print(end="")
    return descend(x, depth - 1) * 1


def test_each_level_of_a_recursion_takes_one_frame(monkeypatch):
    expected = descend(X, 700)
    close((compiled := magi_compile(descend))(X, 700), expected)
    monkeypatch.setitem(globals(), "descend", compiled)  # as with a decorator, it now calls the target
    close(compiled(X, 700), expected)
    compiled_only(compiled)


def announce(x):
    print(end="")
    return x.sin()


def collect(x):
    found = []
    for _ in range(2):
        found.append(announce(x * 2) + 1)
    return torch.stack(found)


def route(x):
    chosen = (x > 0.5).nonzero()[:, 0]
    if len(chosen):
        x = x.index_add(0, chosen, x[chosen])
    return x * 2


@pytest.mark.parametrize("function", [collect, route])
def test_one_call_warms_the_cache(function):
    for _ in range(2):
        close((compiled := magi_compile(function))(X), function(X))
    compiled_only(compiled, traces=0)


def test_a_generator_that_needs_no_closing_is_no_break():
    def function(layer, x):
        return x.to(next(layer.parameters()).dtype) + any(size > 1 for size in x.shape) + next(walk(x)) * 0

    close((compiled := magi_compile(function, config_patch=settings(fullgraph=True)))(nn.Linear(1, 1), X), X + 1)
    compiled_only(compiled)


def test_one_graph_cannot_return_a_generator():
    with pytest.raises(CaptureError, match="A generator outlives"):
        magi_compile(lambda x: walk(x * 2), config_patch=settings(fullgraph=True))(X)


def test_a_compile_keeps_no_argument_alive():
    compiled, layer = magi_compile(lambda layer, x: layer(x) + 1), nn.Linear(4, 4)
    gc.disable()
    try:
        compiled(layer, X)
        reference = weakref.ref(layer)
        del layer
        assert reference() is None and compiled_only(compiled)
    finally:
        gc.enable()


def test_a_handler_after_a_break_finds_what_was_assigned_before_an_op_failed():
    def function(x, matrix):
        try:
            print(end="")
            x = x + 1
            x = torch.linalg.cholesky(matrix).sum() + x
        except torch.linalg.LinAlgError:
            x = x * 2
        return x

    compiled = magi_compile(function)
    for matrix in (torch.eye(2), -torch.eye(2)):
        close(compiled(X, matrix), function(X, matrix))
    compiled_only(compiled)
